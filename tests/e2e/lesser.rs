//! No lesser device stands in for a real card, and what is not for jobs is not offered.

use devagent_tests::*;

#[track_caller]
fn choice(node: &Node, request: &str) -> String {
    names(&node.json(&format!("devagent alloc --json --dry-run {request}")))
}

/// The h100 demo, in which gpu0 is a display adapter.
fn with_display_adapter() -> Node {
    let node = Node::new("h100");
    let mut probes: Value = serde_json::from_str(&node.read("root/probes.json")).unwrap();
    probes["nvml"]["gpus"][0]["name"] = json!("NVIDIA T400 4GB");
    probes["nvml"]["gpus"][0]["memory_bytes"] = json!(4_u64 << 30);
    node.write("root/probes.json", probes.to_string());
    node.ok("echo 0x030000 >root/sys/bus/pci/devices/0000:18:00.0/class");
    node
}

#[test]
fn a_plain_request_waits_for_whole_cards() {
    let node = Node::demo("a100-mig");
    node.fails(
        "devagent alloc gpu:4",
        3,
        &["only 3 GPUs", "no partition stands in"],
    );
    assert_eq!(choice(&node, "gpu:all"), "gpu0 gpu1 gpu2");
    node.alloc("gpu:3");
    node.fails("devagent alloc gpu:a100:1", 4, &["0 of 3 GPUs free"]);
    assert_eq!(
        [choice(&node, "gpu:2g.10gb"), choice(&node, "gpu5")],
        ["gpu4", "gpu5"]
    );
    assert_eq!(choice(&Node::demo("mi300x-cpx"), "gpu"), "gpu0");
}

#[test]
fn a_display_adapter_is_granted_only_by_name_or_where_it_is_all_that_the_caller_has() {
    let node = with_display_adapter();
    assert_has(&node.ok("devagent ls"), &["gpu0 display adapter"]);
    assert_eq!(
        [choice(&node, "gpu"), choice(&node, "gpu:t400")],
        ["gpu1", "gpu0"]
    );
    let first = |order: &str| {
        names(&node.json(&format!(
            "{order} CUDA_VISIBLE_DEVICES=0 devagent alloc --json --dry-run gpu"
        )))
    };
    assert_eq!(
        [first("CUDA_DEVICE_ORDER=PCI_BUS_ID"), first("")],
        ["gpu0", "gpu1"]
    );
    node.configure(
        "[[devices]]\nmatch = 'gpu:t400'\nlesser = false\n\
         [[devices]]\nmatch = 'gpu1'\nlesser = true\n",
    );
    assert_eq!(
        choice(&node, "gpu:all"),
        "gpu0 gpu2 gpu3 gpu4 gpu5 gpu6 gpu7"
    );
}

#[test]
fn an_index_among_unlike_cards_is_refused_unless_a_scheduler_set_it() {
    let node = Node::new("h100");
    let mut probes: Value = serde_json::from_str(&node.ok("cat root/probes.json")).unwrap();
    probes["nvml"]["gpus"][0]["name"] = json!("NVIDIA L40S");
    node.write("root/probes.json", probes.to_string());

    let cause = [
        "CUDA_VISIBLE_DEVICES=0 is ambiguous",
        "gpu0 (NVIDIA L40S)",
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
    ];
    for (command, status) in [
        ("alloc gpu", 3),
        ("export env", 3),
        ("run gpu -- true", 125),
        ("run --report", 125),
    ] {
        node.fails(
            &format!("CUDA_VISIBLE_DEVICES=0 devagent {command}"),
            status,
            &cause,
        );
    }
    node.ok("CUDA_VISIBLE_DEVICES=0 devagent run rdma -- true");
    for variable in [
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
        "PBS_JOBID=1",
        "LSB_JOBID=1",
        "SLURM_JOB_GPUS=0",
    ] {
        let grant = node.json(&format!(
            "{variable} CUDA_VISIBLE_DEVICES=0 devagent alloc --json --dry-run gpu"
        ));
        assert_eq!(names(&grant), "gpu0", "{variable}");
    }
}

#[test]
fn a_display_adapter_does_not_stand_in_for_cards_that_have_gone() {
    let mut node = with_display_adapter();
    node.configure(FAST);
    let _agent = node.serve();
    node.ok("for bus in 3a 4b 5c 9a ba ca da; do rm \
             root/sys/bus/pci/{devices,drivers/nvidia}/0000:$bus:00.0; done; touch root/dev/x");
    node.wait_until("gpu7", "missing");
    node.fails("devagent alloc gpu", 4, &["no display adapter stands in"]);
}

#[test]
fn a_cpus_graphics_is_granted_only_where_there_is_no_card() {
    let node = Node::new("intel-xe");
    node.alloc("gpu:2");
    node.fails("devagent alloc gpu", 4, &["no integrated GPU stands in"]);
    node.ok("rm root/sys/bus/pci/{devices,drivers/xe}/0000:0[38]:00.0");
    assert_eq!(
        node.json("devagent alloc --json gpu")["devices"][0]["form"],
        "integrated"
    );

    // KFD's first node becomes a Ryzen's graphics. The others stay gfx942, as an MI300A is.
    let node = Node::new("mi300x");
    node.ok("sed -i s/90402/100306/ root/sys/class/kfd/kfd/topology/nodes/1/properties");
    assert_eq!(
        choice(&node, "gpu:all"),
        "gpu0 gpu2 gpu3 gpu4 gpu5 gpu6 gpu7"
    );
}

#[test]
fn schedulers_count_only_real_cards() {
    let node = with_display_adapter();
    let gres = node.run("devagent export gres");
    assert_has(
        &gres.stderr,
        &[
            "gpu0 is left out: no display adapter",
            "gpu0 shifts the runtime's numbers",
        ],
    );
    assert_eq!(gres.ok().matches("Flags=no_gpu_env").count(), 7);
    assert_has(
        &node.ok("devagent export pod"),
        &["nvidia.com/gpu: \"7\"", "NVIDIA-H100-80GB-HBM3"],
    );
    assert_has(&node.ok("devagent export labels"), &["gpu.count=7"]);
    assert_has(&node.ok("devagent export torchx"), &["gpu=7"]);
    assert_has(&node.ok("devagent export flux-config"), &["gpus = \"1-7\""]);

    let node = Node::demo("a100-mig");
    assert_has(
        &node.run("devagent export gres").stderr,
        &["slurm.partitions_apart"],
    );
    node.configure("slurm.partitions_apart = true");
    assert_has(
        &node.ok("devagent export slurm-node"),
        &[
            "GresTypes=gpu,slice",
            "Gres=gpu:a100:3,slice:a100_3g.20gb:1,slice:a100_2g.10gb:1,slice:a100_1g.5gb:2",
        ],
    );
    let node = Node::new("mi300x");
    node.ok("echo DPX >root/sys/bus/pci/devices/0000:da:00.0/current_compute_partition");
    assert_has(
        &node.ok("devagent export pod"),
        &["amd.com/dpx_nps1: \"1\"", "amd.com/gpu: \"7\""],
    );
}

#[test]
fn a_card_without_its_driver_renames_no_partition() {
    let node = Node::new("mi300x-cpx");
    node.ok("rm root/sys/bus/pci/devices/0000:18:00.0/driver; devagent alloc gpu");
    assert_has(
        &node.ok("devagent export slurm-node"),
        &["Gres=gpu:mi300x_cpx_nps1:8"],
    );
    assert_has(
        &Node::demo("a100-mig").ok("devagent export flux-config"),
        &["gpus = \"0-2\""],
    );
}

#[test]
#[ignore = "needs a rig"]
fn the_kubelet_is_not_offered_a_display_adapter() {
    let mut node = with_display_adapter();
    node.use_socket();
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let _agent = rig.serve("--kubernetes plugin");
    rig.wait_for_allocatable("nvidia.com/gpu", 7);
}

#[test]
fn a_virtual_function_is_called_one_and_is_no_fault() {
    let node = Node::new("h100");
    node.ok(
        "cd root/sys/bus/pci/devices; ln -s /sys/bus/pci/devices/0000:18:00.0 0000:3a:00.0/physfn",
    );
    let function = node.device("0000:3a:00.0");
    assert_eq!(
        json!([function["form"], function["usable"]]),
        json!(["virtual_function", false])
    );
    assert_eq!(node.device("gpu1")["pci"], "0000:4b:00.0");
    assert_has(
        &node.ok("devagent ls"),
        &["7 GPUs, 8 NICs, 1 virtual function on demo-h100: 1 not for jobs"],
    );
    node.fails("devagent alloc 0000:3a:00.0", 3, &["not for jobs"]);
    node.fails("devagent alloc gpu:8", 3, &["only 7 GPUs"]);
    node.ok("devagent doctor");
}

#[test]
fn a_switch_manager_is_no_nic_and_its_snapshot_has_no_serial() {
    let node = Node::new("h100");
    node.write(
        "root/sys/bus/pci/devices/0000:19:00.0/vpd",
        b"\x82\xffSN\x08MT123456VA\x20MLX:SMDL=SW_MNG:MODL=C7010Z\x78",
    );
    assert_eq!(node.device("mlx5_0")["form"], "switch_manager");
    assert!(!choice(&node, "gpu0 rdma:all").contains("mlx5_0"));
    assert_eq!(node.ok("devagent export docker rdma | grep -c uverbs"), "7");
    node.ok("devagent snapshot --anonymise s.tgz; test $(zgrep -ac MT123456 s.tgz) = 0");
    assert_has(
        &node.ok("devagent --root s.tgz ls"),
        &["7 NICs, 1 switch manager"],
    );
}
