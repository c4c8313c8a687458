//! Which devices a request gets, and the environment that comes with them.

use devagent_tests::*;

#[track_caller]
fn choice(node: &Node, request: &str) -> String {
    names(&node.json(&format!("devagent alloc --json --dry-run {request}")))
}

#[track_caller]
fn environment(node: &Node, variables: &str, request: &str) -> Value {
    node.json(&format!(
        "env {variables} devagent alloc --json --dry-run {request}"
    ))["env"]
        .clone()
}

#[test]
fn trainium_goes_in_aligned_groups() {
    let node = Node::demo("trn1.32xlarge");
    node.fails(
        "devagent alloc neuron:2",
        3,
        &["aligned groups", "1, 4, 8, 16"],
    );
    node.fails("devagent alloc neuron1 neuron2", 3, &["grouping rule"]);
    node.alloc("neuron1");
    assert_eq!(choice(&node, "neuron:4"), "neuron4 neuron5 neuron6 neuron7");
    // A single device comes from the group that is already broken.
    assert_eq!(choice(&node, "neuron"), "neuron0");
    for device in ["neuron5", "neuron9", "neuron13"] {
        node.alloc(device);
    }
    node.fails(
        "devagent alloc neuron:4",
        4,
        &["no such group of 4 is free"],
    );
}

#[test]
fn cores_are_consecutive_and_fill_a_device_first() {
    let node = Node::demo("inf1.6xlarge");
    let cores = |count: u32| {
        let grant = node.json(&format!("devagent alloc --json neuroncore:{count}"));
        grant["env"]["NEURON_RT_VISIBLE_CORES"].clone()
    };
    assert_eq!(
        [cores(1), cores(2), cores(8), cores(2)],
        ["0", "2,3", "4,5,6,7,8,9,10,11", "12,13"]
    );
    node.fails("devagent alloc neuron", 4, &["held by"]);
    node.fails("devagent alloc neuroncore:5", 3, &["whole devices"]);
    node.fails(
        "devagent alloc --shared neuroncore:1",
        3,
        &["cannot be shared"],
    );
}

#[test]
fn gaudi_follows_module_ids() {
    let node = Node::demo("hl205");
    let env = environment(&node, "", "habana:hl205:2");
    assert_eq!(env["HABANA_VISIBLE_MODULES"], "4,5");
    assert_eq!(env["HABANA_VISIBLE_DEVICES"], "1,0");
    assert_eq!(environment(&node, "", "accel5")["HLS_MODULE_ID"], "0");
    node.fails("devagent alloc gaudi:3", 3, &["1, 2, 4, 8"]);
    node.fails("devagent alloc --shared gaudi", 3, &["cannot be shared"]);
}

#[test]
fn nics_are_the_nearest_and_are_shared() {
    let node = Node::demo("h100");
    assert_eq!(choice(&node, "gpu5 rdma"), "gpu5 mlx5_5");
    node.alloc("mlx5_5");
    let grant = node.json("devagent alloc --json gpu5,rdma:1");
    assert_eq!(
        (names(&grant).as_str(), &grant["cpus"]),
        ("gpu5 mlx5_5", &json!("56-111,168-223"))
    );
    assert_eq!(
        [
            &grant["env"]["NCCL_IB_HCA"],
            &grant["env"]["UCX_NET_DEVICES"]
        ],
        ["=mlx5_5:1", "mlx5_5:1"]
    );
    assert_eq!(
        grant["env"]["CUDA_VISIBLE_DEVICES"],
        grant["devices"][0]["uuid"]
    );
    assert_has(
        grant["reason"].as_str().unwrap(),
        &["under one PCIe switch"],
    );

    let node = Node::demo("trn1.32xlarge");
    node.alloc("rdmap16s25");
    assert_eq!(
        environment(&node, "", "neuron0 efa")["FI_EFA_IFACE"],
        "rdmap16s26"
    );
}

#[test]
fn variables_never_stack() {
    let node = Node::demo("mi300x");
    let seen = node.ok("ROCR_VISIBLE_DEVICES=2,3 HIP_VISIBLE_DEVICES=1 devagent run gpu -- env");
    assert_has(
        &seen,
        &[
            &format!(
                "ROCR_VISIBLE_DEVICES={} ",
                node.device("gpu3")["uuid"].as_str().unwrap()
            ),
            "HIP_VISIBLE_DEVICES=0 ",
        ],
    );
    // The CPU's own graphics is the last choice.
    let env = environment(&Node::demo("intel-xe"), "", "gpu");
    assert_eq!(
        [&env["ZE_AFFINITY_MASK"], &env["ZE_FLAT_DEVICE_HIERARCHY"]],
        ["1", "COMPOSITE"]
    );
}

#[test]
fn inherited_limits_only_narrow() {
    let node = Node::demo("h100");
    let uuid = node.device("gpu6")["uuid"].as_str().unwrap().to_owned();
    for (list, wanted) in [
        ("5,2", "gpu2 gpu5"),
        (&uuid[..12], "gpu6"),
        ("3,-1,4", "gpu3"),
    ] {
        assert_eq!(
            names(&node.json(&format!(
                "CUDA_VISIBLE_DEVICES={list} devagent alloc --json --dry-run gpu:all"
            ))),
            wanted
        );
    }
    for list in ["", "NoDevFiles", "-1"] {
        node.fails(
            &format!("CUDA_VISIBLE_DEVICES={list} devagent alloc gpu"),
            3,
            &["hidden by CUDA_VISIBLE_DEVICES"],
        );
    }
    let node = Node::demo("trn1.32xlarge");
    assert_eq!(
        environment(&node, "NEURON_RT_VISIBLE_CORES=5", "neuroncore:1")["NEURON_RT_VISIBLE_CORES"],
        "5"
    );
    assert_has(
        &node.ok("NEURON_RT_VISIBLE_CORES=5 devagent export env neuron"),
        &["NEURON_RT_VISIBLE_CORES=5 "],
    );
}

#[test]
fn owners_keep_their_devices() {
    let node = Node::demo("h100");
    node.configure(
        "[[devices]]\nmatch = 'gpu'\nowner = 'kubernetes'\n[[devices]]\nmatch = 'gpu7'\n\
         owner = 'local'\n[[devices]]\nmatch = 'gpu6'\nowner = 'slurm'\n",
    );
    assert_eq!(choice(&node, "gpu:all"), "gpu7");
    node.fails(
        "devagent alloc gpu0",
        3,
        &["the owner of gpu0 is kubernetes"],
    );
    node.fails("devagent alloc gpu6", 3, &["only inside a job"]);
    node.fails(
        "SLURM_JOB_ID=1 SLURM_JOB_GPUS= devagent alloc gpu6",
        3,
        &["not given to this Slurm job"],
    );
    assert_eq!(
        names(&node.json("SLURM_JOB_ID=1 SLURM_JOB_GPUS=0 devagent alloc --json gpu6")),
        "gpu6"
    );
}

#[test]
fn a_few_nics_are_spread_over_the_devices_sockets() {
    assert_eq!(
        choice(&Node::demo("trn1.32xlarge"), "neuron0-3 efa:2"),
        "neuron0 neuron1 neuron2 neuron3 rdmap16s25 rdmap160s25"
    );
    assert!(choice(&Node::demo("h100"), "gpu:8 rdma:2").ends_with("mlx5_0 mlx5_4"));
}

#[test]
fn what_is_replaced_or_misspelt_is_said() {
    let node = Node::demo("trn3");
    assert_has(
        &node.run("FI_EFA_IFACE=all devagent run efa -- true").stderr,
        &["FI_EFA_IFACE=all is replaced with rdmap16s25"],
    );
    assert_has(
        &node.run("devagent export env neuron0 neuron5").stderr,
        &["break the grouping rule"],
    );
    node.fails("devagent alloc neuron --wait 30s", 2, &["--wait=30s"]);
    node.fails("devagent alloc trainium3:2", 2, &["\"neuron:trainium3:2\""]);
    node.fails(
        "NEURON_RT_VISIBLE_CORES=0-3,8-11 devagent alloc neuron:2",
        3,
        &["no such group of 2 is in the caller's scope"],
    );
}
