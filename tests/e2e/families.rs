//! Tenstorrent, TPUs, the rest of the accel class, Grace machines, Slingshot, and accelerators that
//! no family knows.

use devagent_tests::*;

/// Each machine with a request, and the device file that the request gets on it.
const MACHINES: [(&str, &str, &str); 4] = [
    ("tenstorrent", "tenstorrent:n300:1", "/dev/tenstorrent/0"),
    ("tpu-v4", "tpu:1", "/dev/accel0"),
    ("tpu-v6e", "tpu:v6e:1", "/dev/vfio/0"),
    ("accel", "npu:1", "/dev/accel/accel1"),
];
const CARD: &str = "root/sys/class/tenstorrent/tenstorrent!0";

fn granted(node: &Node, variables: &str, request: &str) -> Value {
    node.json(&format!(
        "env {variables} devagent alloc --json --dry-run {request}"
    ))
}

/// Adds a PCI function to the node's machine, and returns its directory.
fn plug(node: &Node, address: &str, vendor: &str, device: &str, class: &str) -> String {
    let directory = format!("root/sys/devices/pci0000:00/{address}");
    for (name, value) in [("vendor", vendor), ("device", device), ("class", class)] {
        node.write(&format!("{directory}/{name}"), format!("0x{value}\n"));
    }
    node.ok(&format!(
        "ln -s ../../../devices/pci0000:00/{address} root/sys/bus/pci/devices/"
    ));
    directory
}

#[test]
fn each_family_reaches_every_export_with_nothing_to_complain_of() {
    for (demo, request, file) in MACHINES {
        let node = Node::new(demo);
        assert_eq!(granted(&node, "", request)["nodes"][0], file);
        for format in ["docker-args", "gres", "cdi", "apptainer"] {
            assert_has(&node.ok(&format!("devagent export {format}")), &[file]);
        }
        node.ok("devagent doctor --strict; devagent snapshot --anonymise all.tar.gz");
        assert_eq!(
            names(&node.json("devagent --root all.tar.gz ls --json")),
            names(&node.json("devagent ls --json"))
        );
    }
}

#[test]
fn a_tenstorrent_card_goes_by_its_address_and_tells_its_users() {
    let node = Node::new("tenstorrent");
    assert_eq!(
        granted(&node, "", "tenstorrent0 tenstorrent2")["env"],
        json!({"TT_VISIBLE_DEVICES": "0000:c1:00.0,0000:01:00.0"})
    );
    assert_eq!(
        names(&granted(
            &node,
            "TT_VISIBLE_DEVICES='0000:C, 3'",
            "tenstorrent:all"
        )),
        "tenstorrent0 tenstorrent3"
    );
    node.fails(
        "TT_VISIBLE_DEVICES= devagent alloc tenstorrent",
        3,
        &["hidden by TT_VISIBLE_DEVICES"],
    );
    assert_has(
        &node.ok("devagent export docker-args tenstorrent1"),
        &["/dev/hugepages-1G:/dev/hugepages-1G:rw"],
    );
    node.write(
        "root/proc/driver/tenstorrent/0/pids",
        format!("{0}\n{0}\n0\n", std::process::id()),
    );
    assert_eq!(names(&granted(&node, "", "tenstorrent")), "tenstorrent1");
    let usage = &node.json("devagent top --json tenstorrent0")["devices"][0];
    assert_eq!(
        json!([
            usage["power_watts"],
            usage["temperature_celsius"],
            column(&usage["processes"], "pid").len()
        ]),
        json!([14.0, 41.0, 1])
    );
}

#[test]
fn a_tenstorrent_card_is_as_well_as_its_firmware() {
    let mut node = Node::new("tenstorrent");
    node.configure(FAST);
    let _agent = node.serve();
    let beating = || {
        node.spawn(&format!(
            "for ((n = 0; ; n++)); do echo $n >beat; \
             mv beat '{CARD}/tt_heartbeat'; sleep 0.05; done"
        ))
    };
    node.write(&format!("{CARD}/tt_heartbeat"), "4712");
    assert_has(
        node.wait_until("tenstorrent0", "unhealthy")["health"]["reason"]
            .as_str()
            .unwrap(),
        &["heartbeat has stopped"],
    );
    let firmware = beating();
    node.wait_until("tenstorrent0", "healthy");
    node.write(&format!("{CARD}/tt_therm_trip_count"), "2");
    assert_has(
        node.wait_until("tenstorrent0", "unhealthy")["health"]["reason"]
            .as_str()
            .unwrap(),
        &["heat"],
    );
    node.ok("devagent forget tenstorrent0");
    node.wait_until("tenstorrent0", "healthy");
    drop(firmware);
    assert_eq!(node.device("tenstorrent1")["health"]["state"], "healthy");
}

#[test]
fn a_tpu_grant_is_one_chip_or_the_whole_node() {
    let node = Node::demo("tpu-v6e");
    let one = granted(&node, "", "tpu5");
    assert_eq!(one["nodes"], json!(["/dev/vfio/5", "/dev/vfio/vfio"]));
    assert_eq!(
        [
            &one["env"]["TPU_VISIBLE_CHIPS"],
            &one["env"]["TPU_CHIPS_PER_HOST_BOUNDS"],
            &one["env"]["TPU_HOST_BOUNDS"]
        ],
        ["5", "1,1,1", "1,1,1"]
    );
    assert_eq!(
        granted(&node, "", "tpu:8")["env"],
        json!({"TPU_VISIBLE_CHIPS": "0,1,2,3,4,5,6,7"})
    );
    for request in ["tpu:2", "tpu:4", "tpu0 tpu1"] {
        node.fails(&format!("devagent alloc {request}"), 3, &["1 or 8"]);
    }
    assert_eq!(names(&granted(&node, "TPU_VISIBLE_CHIPS=6", "tpu")), "tpu6");
    assert_has(
        &node.ok("devagent export docker-args tpu5"),
        &["TPU_VISIBLE_CHIPS=0", "IPC_LOCK"],
    );
}

#[test]
fn a_tpu_with_two_functions_is_one_chip_and_an_unbound_one_is_incomplete() {
    let node = Node::new("tpu-v6e");
    node.ok(
        "cd root/sys/bus/pci/devices; echo 0x0076 >0000:00:04.0/device; rm 0000:00:0b.0/driver",
    );
    let second = plug(&node, "0000:00:04.1", "1ae0", "0076", "120000");
    node.ok(&format!(
        "ln -s ../../../bus/pci/drivers/vfio-pci {second}/driver; \
         ln -s ../../../kernel/iommu_groups/9 {second}/iommu_group; touch root/dev/vfio/9"
    ));
    assert_eq!(node.devices().len(), 8);
    assert_eq!(
        node.device("tpu0")["nodes"],
        json!(["/dev/vfio/0", "/dev/vfio/9"])
    );
    assert_eq!(
        node.device("tpu7")["health"]["reason"],
        "no driver is bound; it needs vfio-pci"
    );
}

#[test]
fn a_cpus_own_npu_stands_in_for_no_card_of_any_kind() {
    let node = Node::new("accel");
    node.fails(
        "devagent alloc accel:5",
        3,
        &["no integrated NPU stands in"],
    );
    assert_eq!(
        granted(&node, "", "accel:intel:1")["devices"][0]["form"],
        "integrated"
    );
    assert_has(
        &node.run("devagent run accel:2 -- true").stderr,
        &["no variable keeps a program to /dev/accel/accel1"],
    );
    assert!(!node.ok("devagent export gres").contains("accel0"));

    let node = Node::new("gaudi2");
    let npu = plug(&node, "0000:00:0b.0", "1022", "17f0", "118000");
    assert_eq!(
        node.device("0000:00:0b.0")["health"]["reason"],
        "no driver is bound; it needs amdxdna"
    );
    node.ok(&format!(
        "mkdir -p {npu}/accel/accel8; touch root/dev/accel/accel8; \
         ln -s ../../{}/accel/accel8 root/sys/class/accel/",
        &npu["root/sys/".len()..]
    ));
    assert_eq!(
        json!([node.devices().len(), node.device("accel8")["model"]]),
        json!([10, "XDNA2 NPU"])
    );
    node.alloc("habana:all");
    node.fails("devagent alloc npu", 4, &[]);
    assert_eq!(names(&granted(&node, "", "accel")), "accel8");
}

#[test]
fn any_driver_of_the_accel_class_is_served_even_off_pci() {
    let node = Node::new("intel-xe");
    node.ok("cd root; at=sys/devices/platform/fdab0000.npu; \
                 mkdir -p $at/accel/accel0 sys/class/accel dev/accel; touch dev/accel/accel0
         ln -s ../../../bus/platform/drivers/rocket $at/driver; \
             ln -s ../../../fdab0000.npu $at/accel/accel0/device; \
             ln -s ../../../$at/accel/accel0 sys/class/accel/");
    let device = &granted(&node, "", "npu")["devices"][0];
    assert_eq!(
        [&device["id"], &device["model"], &device["form"]],
        ["accel-fdab0000-npu", "rocket", "integrated"]
    );
}

#[test]
fn doctor_names_an_accelerator_that_no_family_knows() {
    let node = Node::new("h100");
    for address in ["0000:00:1e.0", "0000:00:1f.0"] {
        plug(&node, address, "19e5", "d802", "120000");
    }
    assert_has(
        &node.ok("devagent doctor"),
        &["[19e5:d802] at 0000:00:1e.0 and 0000:00:1f.0", "snapshot"],
    );
    node.ok("devagent snapshot node.tar.gz");
    assert_has(
        &node.ok("devagent --root node.tar.gz doctor"),
        &["19e5:d802"],
    );
}

#[test]
fn a_grace_machine_keeps_ranks_off_its_gpus_memory_and_names_its_clique() {
    let mut node = Node::demo("gb200");
    let shape = node.json("devagent ls --json")["node"].clone();
    assert_eq!([&shape["cores"], &shape["threads_per_core"]], [144, 1]);
    assert_eq!(names(&granted(&node, "", "gpu3 rdma:1")), "gpu3 mlx5_2");
    assert_has(
        &node.ok("devagent export labels"),
        &["devagent.io/gpu.clique=7f4c1e52-9b0d-4a63-8e21-5d3c6a90b7f8.32766"],
    );
    assert_has(
        &node.ok("devagent export docker-args 0018:01:00.0"),
        &["nvidia-caps-imex-channels/channel0"],
    );
    let _agent = node.serve();
    let (_, grant) = node.http().call(
        "POST",
        "/v1/leases",
        r#"{"request": ["gpu3"], "bind": {"cpus": "0-143", "rank": 0, "size": 1}}"#,
    );
    assert_eq!(
        [&grant["binding"]["cpus"], &grant["binding"]["numa_nodes"]],
        [&json!("72-143"), &json!([1])]
    );
    assert_eq!(Node::demo("gh200").device("gpu0")["pci"], "0009:01:00.0");
}

#[test]
fn run_keeps_to_an_htcondor_slot() {
    let node = Node::demo("h100");
    let [third, sixth] = ["gpu2", "gpu5"].map(|name| node.device(name));
    let ids = format!(
        "{},{}",
        third["id"].as_str().unwrap(),
        sixth["id"].as_str().unwrap()
    );
    assert_eq!(
        names(&granted(
            &node,
            &format!("_CONDOR_AssignedGPUs={ids} CUDA_VISIBLE_DEVICES={ids}"),
            "gpu:all"
        )),
        "gpu2 gpu5"
    );
    assert_eq!(
        names(&granted(
            &node,
            &format!(
                "_CONDOR_AssignedGPUs={:.12}",
                sixth["uuid"].as_str().unwrap()
            ),
            "gpu rdma"
        )),
        "gpu5 mlx5_5"
    );
    assert_eq!(
        names(&granted(
            &node,
            "_CONDOR_AssignedGPUs=CUDA3 CUDA_VISIBLE_DEVICES=3",
            "gpu"
        )),
        "gpu3"
    );
    node.ok("devagent export htcondor >machine.ad");
    for variables in [
        "_CONDOR_AssignedGPUs=10000",
        "_CONDOR_MACHINE_AD=machine.ad",
    ] {
        node.fails(
            &format!("{variables} devagent alloc gpu"),
            3,
            &["not assigned to this HTCondor slot"],
        );
    }
}

#[test]
#[ignore = "needs a rig"]
fn a_container_and_a_slurm_job_get_exactly_their_device_of_each_family() {
    for (demo, request, file) in MACHINES {
        let node = Node::new(demo);
        let Some(rig) = Rig::up("docker", &node) else {
            return;
        };
        let listed = rig.ok(&format!(
            "devagent run {request} -- docker run --rm localhost/busybox:rig {}",
            Rig::LIST_NODES
        ));
        assert_eq!(listed.replace("\n/dev/vfio/vfio", ""), file);
        let device = granted(&node, "", request)["devices"][0].clone();
        let name = format!(
            "devagent.io/{}={}",
            device["kind"].as_str().unwrap(),
            device["name"].as_str().unwrap()
        );
        assert_eq!(
            rig.ok(&format!(
                "devagent export cdi -o /var/run/cdi; \
                 podman run --rm --device {name} localhost/busybox:rig {}",
                Rig::LIST_NODES
            )),
            listed
        );
        drop(rig);

        // From another rig's PID namespace, the leases above would count as alive.
        let node = Node::new(demo);
        let Some(rig) = crate::slurm::start(&node, true) else {
            return;
        };
        let report = rig.ok("srun --gres=npu:1 devagent run --report npu:all");
        assert_eq!(
            crate::mpi::field(&report, "devices="),
            [device["name"].as_str().unwrap()]
        );
    }
}

#[test]
#[ignore = "needs a rig"]
fn pods_get_each_family_through_the_plugin_and_through_dra() {
    let mut node = crate::kubernetes_plugin::machine("tpu-v6e", "");
    // One machine with all three. The TPUs are on the first bus, where the others have only a CPU's
    // own NPU.
    node.ok(
        "for demo in tenstorrent accel; do devagent demo $demo $demo; \
             rm -f accel/sys/bus/pci/devices/0000:00:0b.0 accel/sys/class/accel/accel0
         cp -an $demo/. root/; done; n=0; for file in $(find root/dev -type c); do rm $file; \
             mknod -m 666 $file c 120 $((n++)); done",
    );
    node.use_socket();
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let agent = rig.serve("--kubernetes plugin");
    for (resource, count) in [
        ("google.com/tpu", 8),
        ("tenstorrent.com/device", 4),
        ("qualcomm.com/qaic", 4),
    ] {
        rig.wait_for_allocatable(resource, count);
    }
    let files = rig.start_pod(
        "plugin",
        json!({"google.com/tpu": 8, "tenstorrent.com/device": 2, "qualcomm.com/qaic": 1}),
    );
    let count = |files: &[String]| {
        ["/dev/vfio/", "/dev/tenstorrent/", "/dev/accel/"]
            .map(|start| files.iter().filter(|file| file.starts_with(start)).count())
    };
    assert_eq!(count(&files), [9, 2, 1]);
    rig.ok("kubectl delete pod plugin");
    rig.ok("kill $(cat agent.pid)");
    agent.wait();

    crate::kubernetes_dra::add_classes(&rig);
    let _agent = rig.serve("--kubernetes dra");
    crate::kubernetes_claims::submit(&rig, "claims", &["all-tpu", "all-tenstorrent", "all-accel"]);
    assert_eq!(count(&rig.nodes_in("claims")), [9, 4, 4]);
}

#[test]
fn a_slingshot_virtual_function_is_as_up_as_its_netdev() {
    const FUNCTION: &str = "root/sys/class/cxi/cxi0/device";

    let node = Node::new("lab");
    node.write(&format!("{FUNCTION}/properties/link"), "0");
    node.ok(&format!("rm {FUNCTION}/sriov_totalvfs"));
    assert_eq!(node.device("cxi0")["health"]["state"], "healthy");

    node.write(&format!("{FUNCTION}/net/hsi0/operstate"), "down");
    assert_eq!(node.device("cxi0")["health"]["reason"], "hsi0 is down");
}
