//! The real calling code, against a stand-in for the library of each of NVIDIA's drivers.

use std::path::Path;

use devagent_tests::*;

const MIG_UUID: &str = "MIG-00000009-aaaa-bbbb-cccc-dddddddddddd";

for_each_nvidia_driver!(
    its_answers_are_merged_field_by_field_and_replay_from_a_snapshot,
    a_failing_library_costs_only_its_own_facts,
    gpus_are_offered_only_after_the_first_answer_or_the_deadline,
    a_lost_gpu_or_a_pending_remap_harms_only_that_gpu,
    a_card_on_which_no_job_can_run_is_not_usable,
    neither_a_failed_call_nor_a_restart_without_nvml_clears_a_fault,
    a_cards_fault_outlives_its_mig_layout,
    a_link_that_goes_down_is_a_fault,
    xids_that_cannot_be_watched_are_a_problem_until_they_can,
    a_gpu_that_has_no_events_is_left_to_the_kernel_log,
    xids_are_judged_by_class_and_only_a_reboot_or_an_operator_clears_a_latched_one,
    a_process_without_a_lease_is_a_holder,
    the_agent_lets_go_of_the_driver_on_request_and_when_it_dies,
);

fn machine(driver: u32, config: &str) -> Node {
    let mut node = Node::new("a100-mig");
    node.use_nvml_of(driver);
    node.configure(config);
    node
}

fn serve(driver: u32, config: &str) -> (Node, Background) {
    let mut node = machine(driver, config);
    let agent = node.serve();
    node.wait_until("gpu6", "healthy");
    (node, agent)
}

fn xid(node: &Node, event: &str) {
    node.write("nvml/xid", event);
    wait_for(false, || node.path("nvml/xid").exists());
}

fn its_answers_are_merged_field_by_field_and_replay_from_a_snapshot(driver: u32) {
    let node = machine(driver, "");
    let (card, instance) = (node.device("gpu0"), node.device("gpu5"));
    assert_eq!(
        json!([
            card["model"],
            card["memory_bytes"],
            card["compute_capability"]
        ]),
        json!(["NVIDIA A100 Stand-In", 40_u64 << 30, "8.0"])
    );
    assert_eq!(
        card["links"],
        json!([{"type": "nvlink", "to": "0000:b3:00.0", "count": 12}])
    );
    assert_eq!(
        json!([
            instance["uuid"],
            instance["partition"]["profile"],
            instance["shared_nodes"][0]
        ]),
        json!([MIG_UUID, "1g.5gb", "/dev/nvidia2"])
    );
    assert_eq!(
        instance["nodes"],
        json!([
            "/dev/nvidia-caps/nvidia-cap354",
            "/dev/nvidia-caps/nvidia-cap355"
        ])
    );
    assert_eq!(
        names(&node.json("devagent alloc --json --dry-run gpu:2")),
        "gpu0 gpu2"
    );
    assert_eq!(
        node.ok(
            "devagent snapshot s.tgz; env -u DEVAGENT_NVML_LIBRARY devagent --root s.tgz ls --json"
        ),
        node.ok("devagent ls --json")
    );

    node.ok("touch nvml/switched nvml/unsupported");
    let card = node.device("gpu0");
    assert_eq!(
        json!([
            card["memory_bytes"],
            card["compute_capability"],
            card["health"]["state"]
        ]),
        json!([null, "8.0", "healthy"])
    );
    assert_eq!(column(&card["links"], "type"), ["nvswitch"; 3]);
}

fn a_failing_library_costs_only_its_own_facts(driver: u32) {
    let node = machine(driver, "");
    let ids = column(&json!(node.devices()), "id");
    for (switch, timeout, why) in [
        ("hang", "1s", "no answer within 1s"),
        ("crash", "1m", "its process ended"),
    ] {
        node.configure(&format!("[nvidia]\nnvml_timeout = '{timeout}'\n"));
        node.ok(&format!("rm -f nvml/*; touch nvml/{switch}"));
        let devices = node.devices();
        assert_eq!(column(&json!(devices), "id"), ids);
        assert!(devices.iter().all(|gpu| gpu["usable"] == true
            && gpu["health"]["state"] == "unknown"
            && gpu["memory_bytes"].is_null()));
        assert_has(&node.ok("devagent doctor"), &[why]);
    }
    assert_eq!(
        node.json("devagent --nvml-library /none.so ls --json")["devices"][0]["health"]["state"],
        "healthy"
    );
    node.configure("[nvidia]\nnvml = false\n");
    node.ok("rm nvml/*; devagent ls; test ! -e nvml/pid");
}

fn gpus_are_offered_only_after_the_first_answer_or_the_deadline(driver: u32) {
    let mut node = machine(
        driver,
        &format!(
            "{FAST}[nvidia]\nnvml_timeout = '1h'\n[[export]]\nformat = 'docker'\npath = 'list'\n"
        ),
    );
    node.ok("touch nvml/hang; echo old >list");
    let _agent = node.serve();
    node.fails("devagent alloc gpu", 4, &["waiting for NVML"]);
    assert_eq!(node.read("list"), "old\n");
    node.configure(&format!("{FAST}[nvidia]\nnvml_timeout = '500ms'\n"));
    node.ok("devagent alloc --wait gpu");
    node.ok("rm nvml/hang");
    assert_eq!(node.wait_until("gpu5", "healthy")["uuid"], MIG_UUID);
}

fn a_lost_gpu_or_a_pending_remap_harms_only_that_gpu(driver: u32) {
    let (node, _agent) = serve(driver, FAST);
    node.ok("touch nvml/lost1 nvml/remap2");
    assert_has(
        node.wait_until("gpu2", "unhealthy")["health"]["reason"]
            .as_str()
            .unwrap(),
        &["remapping is pending"],
    );
    assert_eq!(
        node.wait_until("gpu1", "unhealthy")["health"]["reason"],
        "NVML reports that the GPU is lost"
    );
    assert_eq!(
        node.devices()
            .iter()
            .filter(|gpu| gpu["usable"] == true)
            .count(),
        5
    );
    node.ok("rm nvml/lost1");
    node.wait_until("gpu1", "healthy");
}

fn a_card_on_which_no_job_can_run_is_not_usable(driver: u32) {
    let node = machine(driver, "");
    for (switches, unusable, why) in [
        ("echo 8 >error1", "gpu1", "NVML cannot open it"),
        ("echo 999 >error1", "gpu1", "NVML cannot open it"),
        (
            "touch short",
            "gpu3 gpu4 gpu5 gpu6",
            "NVML does not count it",
        ),
        ("echo 1 >recovery0", "gpu0", "recovery action is a reset"),
        ("echo 2 >recovery0", "gpu0", "recovery action is a reboot"),
        (
            "echo 2 >fabric2; echo 3 >fabric1",
            "gpu2",
            "fabric registration has not finished",
        ),
        (
            "touch unsupported; echo 2 >ecc1",
            "gpu1",
            "2 uncorrected ECC errors",
        ),
        (
            "touch mismatch",
            "gpu0 gpu1 gpu2 gpu3 gpu4 gpu5 gpu6",
            "does not match the loaded driver",
        ),
    ] {
        let is_too_old = (switches.contains("recovery") && driver < 570)
            || (switches.contains("fabric") && driver < 535);
        if is_too_old {
            continue;
        }
        node.ok(&format!("cd nvml; rm -f *; {switches}"));
        let sick: Vec<Value> = node
            .devices()
            .into_iter()
            .filter(|gpu| gpu["usable"] == false)
            .collect();
        assert_eq!(
            column(&json!(sick), "name").join(" "),
            unusable,
            "{switches}"
        );
        assert_has(sick[0]["health"]["reason"].as_str().unwrap(), &[why]);
        node.fails("devagent doctor", 1, &[]);
    }
    // A card that remaps rows has repaired its errors, and a cgroup's refusal is no fault of the
    // card.
    node.ok("cd nvml; rm -f *; echo 2 >ecc0; echo 4 >error1");
    assert!(node.devices().iter().all(|gpu| gpu["usable"] == true));
}

fn neither_a_failed_call_nor_a_restart_without_nvml_clears_a_fault(driver: u32) {
    let (mut node, agent) = serve(driver, FAST);
    node.ok("touch nvml/remap2");
    node.wait_until("gpu2", "unhealthy");
    node.ok("touch nvml/failing; rm nvml/remap2");
    node.wait_until("gpu0", "unknown");
    assert_eq!(node.device("gpu2")["usable"], false);

    drop(agent);
    node.configure(&format!("{FAST}[nvidia]\nnvml = false\n"));
    let _agent = node.serve();
    node.wait_for_a_round();
    assert_eq!(node.device("gpu2")["usable"], false);
    node.ok("rm nvml/failing");
    node.configure(FAST);
    node.wait_until("gpu2", "healthy");
}

fn a_cards_fault_outlives_its_mig_layout(driver: u32) {
    let (node, _agent) = serve(driver, FAST);
    xid(&node, "3 79 -1");
    node.wait_until("gpu6", "unhealthy");
    node.ok("touch nvml/whole");
    wait_for(4, || node.devices().len());
    assert_has(
        node.device("gpu3")["health"]["reason"].as_str().unwrap(),
        &["XID 79"],
    );
}

fn a_link_that_goes_down_is_a_fault(driver: u32) {
    let (node, _agent) = serve(driver, FAST);
    node.write("nvml/down0", "5");
    assert_eq!(
        node.wait_until("gpu0", "unhealthy")["health"]["reason"],
        "it has lost 5 NVLinks"
    );
    // A card that NVML cannot open for a while comes back with the same fault.
    node.write("nvml/error0", "999");
    wait_for(true, || {
        node.device("gpu0")["health"]["reason"]
            .to_string()
            .contains("cannot open")
    });
    node.ok("rm nvml/error0");
    wait_for("it has lost 5 NVLinks", || {
        node.device("gpu0")["health"]["reason"].clone()
    });
    node.ok("rm nvml/down0");
    node.wait_until("gpu0", "healthy");
}

fn xids_that_cannot_be_watched_are_a_problem_until_they_can(driver: u32) {
    for (switch, message) in [
        ("no_set", "cannot create an event set"),
        ("deaf0", "the XIDs of GPU 0000:1a:00.0 are not watched"),
        ("no_wait", "cannot wait for events"),
    ] {
        let mut node = machine(driver, FAST);
        node.write(&format!("nvml/{switch}"), "");
        let agent = node.serve();
        agent.wait_to_say(message);
        assert_has(&node.run("devagent doctor").stdout, &[message]);
        assert_has(
            node.http().get("/metrics").as_str().unwrap(),
            &["devagent_problem_info{topic=\"xid_events\"} 1"],
        );

        node.ok(&format!("rm nvml/{switch}"));
        wait_for(false, || {
            node.http()
                .get("/metrics")
                .to_string()
                .contains("xid_events")
        });
        xid(&node, "0 79 -1");
        node.wait_until("gpu0", "unhealthy");
    }
}

fn a_gpu_that_has_no_events_is_left_to_the_kernel_log(driver: u32) {
    let mut node = machine(driver, FAST);
    node.write("nvml/eventless1", "");
    let _agent = node.serve();
    node.wait_until("gpu1", "healthy");
    assert_has(
        &node.run("devagent doctor").stdout,
        &["gpu1: NVML has no XID events for it", "kernel log"],
    );
    assert!(
        !node
            .http()
            .get("/metrics")
            .to_string()
            .contains("xid_events")
    );
}

fn xids_are_judged_by_class_and_only_a_reboot_or_an_operator_clears_a_latched_one(driver: u32) {
    let (mut node, agent) = serve(driver, &format!("{FAST}xid = {{ 74 = 'ignore' }}\n"));
    for event in [
        "0 13 -1", "0 74 -1", "0 69 -1", "1 61 -1", "3 95 9", "2 0 -1",
    ] {
        xid(&node, event);
    }
    assert_eq!(
        node.wait_until("gpu2", "unhealthy")["health"]["reason"],
        "XID 48: double-bit ECC error"
    );
    node.wait_until("gpu1", "healthy");
    let history = |gpu: &str| {
        column(
            &node.json(&format!("devagent show --json {gpu}"))["history"],
            "state",
        )
    };
    assert_eq!(
        (
            history("gpu0").len(),
            history("gpu1").len(),
            history("gpu6").len()
        ),
        (0, 2, 0)
    );
    drop(agent);
    let agent = node.serve();
    node.wait_until("gpu6", "healthy");
    assert_eq!(
        [
            node.device("gpu2")["usable"].clone(),
            node.device("gpu5")["usable"].clone()
        ],
        [false, false]
    );
    assert_eq!(node.ok("devagent forget gpu5"), "gpu5 is healthy");
    drop(agent);
    node.write("root/proc/sys/kernel/random/boot_id", "another");
    let _agent = node.serve();
    node.wait_until("gpu2", "healthy");
}

fn a_process_without_a_lease_is_a_holder(driver: u32) {
    let (node, _agent) = serve(driver, FAST);
    let (stranger, leased) = (node.spawn("exec sleep 600"), node.hold("", "gpu1"));
    node.write("nvml/process1", leased.pid().to_string());
    node.write("nvml/process0", stranger.pid().to_string());
    wait_for(stranger.pid(), || {
        node.device("gpu0")["holders"][0]["pid"].clone()
    });
    assert_eq!(column(&node.device("gpu1")["holders"], "type"), ["lease"]);
    node.fails("devagent alloc gpu0", 4, &["held by process"]);
    // NVML's list lags, so the process itself is checked.
    drop(stranger);
    node.alloc("gpu0");
}

fn the_agent_lets_go_of_the_driver_on_request_and_when_it_dies(driver: u32) {
    let (node, agent) = serve(driver, FAST);
    let is_loaded = || {
        std::fs::read_link(
            Path::new("/proc")
                .join(node.read("nvml/pid").trim())
                .join("exe"),
        )
        .is_ok()
    };
    assert!(is_loaded());
    node.ok("devagent nvml release");
    assert!(!is_loaded());
    assert_eq!(node.device("gpu5")["uuid"], MIG_UUID);
    node.ok("devagent nvml resume");
    wait_for(true, is_loaded);
    agent.signal(rustix::process::Signal::KILL);
    wait_for(false, is_loaded);
}

#[test]
fn on_a_live_root_missing_nodes_are_made_and_linked() {
    if !is_root() {
        return;
    }
    let mut node = Node::new("h100");
    node.write(
        "root/home/kubernetes/bin/nvidia/bin/nvidia-modprobe",
        "#!/bin/sh\necho \"$@\" >>/calls\nmknod /dev/nvidia-uvm c 120 999\n",
    );
    // A real sysfs with the machine's folders over it, and the programs that the script needs.
    node.write(
        "bin/live",
        "#!/bin/sh -e\nmount -t sysfs -o ro sysfs root/sys\n\
         for d in sys/*; do mount --bind $d root/$d; done\n\
         mount --rbind /usr root/usr\nexec \"$@\"\n",
    );
    node.ok(
        "mv root/sys sys; mkdir -p root/sys root/usr; ln -s usr/bin usr/lib usr/lib64 root/; \
         rm root/probes.json root/dev/nvidia-uvm",
    );
    node.configure("[nvidia]\nnvml = false\nmodprobe = false\n");
    node.fails(
        "unshare --mount live devagent alloc gpu",
        4,
        &["/dev/nvidia-uvm is missing"],
    );
    node.configure("[nvidia]\nnvml = false\n");
    node.ok("unshare --mount live devagent ls; test ! -e root/calls; \
             unshare --mount live devagent run gpu -- true; rm root/dev/nvidia-uvm");
    node.use_socket();
    let agent = node.spawn("exec unshare --mount live devagent serve --state-dir state");
    agent.wait_to_say(" serving ");
    assert_eq!(
        (
            node.read("root/calls").as_str(),
            node.ok("readlink root/dev/char/120:999").as_str()
        ),
        ("-u -c 0\n-u -c 0\n", "../nvidia-uvm")
    );
}
