//! Devices that come and go under a running agent.

use devagent_tests::*;

/// With it, only an event can bring a change to light.
const NO_TIMERS: &str =
    "[health]\npoll = '1day'\nrescan = '1day'\n[[export]]\nformat = 'cdi'\npath = 'cdi'\n";

#[test]
fn a_driver_that_loads_later_reaches_the_api_and_the_files() {
    let mut node = Node::new("hl205");
    node.configure(NO_TIMERS);
    node.ok("mv root/sys/class/accel class; mv root/dev/accel nodes");
    let _agent = node.serve();
    assert_eq!(node.ok("ls cdi"), "devagent.io-rdma.json");
    node.ok("mv class root/sys/class/accel; mkdir root/dev/accel; mv nodes/* root/dev/accel/");
    wait_for(9, || {
        node.devices()
            .iter()
            .filter(|device| device["usable"] == true)
            .count()
    });
    wait_for(true, || {
        node.read("cdi/devagent.io-habana.json")
            .matches("\"name\"")
            .count()
            == 9
    });
    node.ok("rm root/dev/accel/*");
    wait_for("devagent.io-rdma.json", || node.ok("ls cdi"));
}

#[test]
fn a_late_node_is_noticed_even_with_inotify_exhausted() {
    let mut node = Node::new("h100");
    if !node
        .run("unshare --user --map-root-user true")
        .stderr
        .is_empty()
    {
        return skip("user namespaces cannot be made");
    }
    node.configure("[health]\npoll = '20ms'\nrescan = '1day'\n");
    node.ok("mv root/dev/nvidia-uvm .; mv root/sys/class/infiniband .");
    node.use_socket();
    let agent = node.spawn(
        "exec unshare --user --map-root-user sh -c 'echo 0 >/proc/sys/user/max_inotify_instances; \
         exec devagent serve --state-dir state'",
    );
    agent
        .wait_to_say("cannot watch for new device files")
        .wait_to_say(" serving ");
    assert_eq!(
        node.device("gpu0")["health"]["reason"],
        "/dev/nvidia-uvm is missing"
    );
    node.ok("mv nvidia-uvm root/dev/; mv infiniband root/sys/class/");
    node.wait_until("gpu0", "healthy");
    node.wait_until("mlx5_0", "healthy");
}

#[test]
fn a_renamed_nic_keeps_its_id_and_its_lease() {
    let mut node = Node::new("hl205");
    node.configure(FAST);
    let _agent = node.serve();
    let (id, lease) = (node.device("mlx5_0")["id"].clone(), node.alloc("mlx5_0"));
    node.ok(
        "cd root/sys/class; echo ibp75s0 >infiniband_verbs/uverbs0/ibdev; \
         mv infiniband/mlx5_0 infiniband/ibp75s0",
    );
    let nic = node.wait_until("ibp75s0", "healthy");
    assert_eq!(
        (&nic["id"], &nic["holders"][0]["id"], node.devices().len()),
        (&id, &json!(lease), 9)
    );
}

#[test]
fn a_storm_of_events_causes_few_scans() {
    let mut node = Node::new("h100");
    node.configure(NO_TIMERS);
    let _agent = node.serve();
    for number in 0..3000 {
        let path = node.path(format!("root/dev/storm{number}"));
        std::fs::write(&path, "")
            .and_then(|()| std::fs::remove_file(&path))
            .unwrap();
    }
    node.ok("rm root/dev/nvidia0");
    node.wait_until("gpu1", "incomplete");
    let scans = node.http().metric("devagent_scans_total");
    assert!(scans < 60, "{scans} scans for 6000 events");
}

#[test]
#[ignore = "needs a rig"]
fn soft_roce_appears_goes_down_recovers_and_vanishes_under_a_real_kernel() {
    if !can_run("vm") {
        return;
    }
    let node = Node::empty();
    node.ok("mkdir vm; cp $BINARY $CHECKOUT/tests/guest/lib.sh vm/; \
             cp $CHECKOUT/tests/guest/hotplug.sh vm/run.sh");
    assert_has(
        &node.ok(&format!(
            "RIG_OWNER={} $CHECKOUT/tests/rigs/vm run vm",
            std::process::id()
        )),
        &["passed with udevd", "passed without udevd"],
    );
}
