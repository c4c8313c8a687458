//! The variables and files that frameworks read, against the real programs where they install.

use devagent_tests::*;

/// The variables of a command that is run with these, less devagent's own.
#[track_caller]
fn seen(node: &Node, variables: &str, request: &str, prefix: &str) -> String {
    node.ok(&format!(
        "env {variables} devagent run {request} -- env | {{ grep -E '^({prefix})' || true; \
         }} | sort | xargs"
    ))
}

#[test]
#[ignore = "needs a rig"]
fn ray_counts_the_granted_amd_gpus_and_neuron_cores() {
    for (demo, request, manager, ids) in [
        (
            "mi300x",
            "gpu2 gpu5",
            "AMDGPUAcceleratorManager",
            "['0', '1']",
        ),
        (
            "trn1.32xlarge",
            "neuron4-7",
            "NeuronAcceleratorManager",
            "['8', '9', '10', '11', '12', '13', '14', '15']",
        ),
    ] {
        let mut node = Node::demo(demo);
        if !tools(&mut node) {
            return;
        }
        let program = format!(
            "from ray._private.accelerators import {manager} as m; \
             print(m.get_current_process_visible_accelerator_ids())"
        );
        assert_eq!(
            node.ok(&format!("devagent run {request} -- python3 -c '{program}'")),
            ids
        );
    }
}

#[test]
#[ignore = "needs a rig"]
fn triton_finds_libcuda_where_a_container_gets_it() {
    let mut node = Node::new("h100");
    if !is_root() || !tools(&mut node) {
        return;
    }
    node.write("root/usr/lib/x86_64-linux-gnu/libcuda.so.570.86.15", "");
    let edits = &node.json("devagent export cdi gpu0")["devices"][0]["containerEdits"];
    let mounted = column(&edits["mounts"], "containerPath")
        .into_iter()
        .filter(|path| path.starts_with("/usr/lib64/"));
    // The mounts, in a namespace whose loader cache knows nothing of them.
    let mounts = format!(
        "mkdir -p up work; mount -t overlay \
         -o lowerdir=/usr/lib64,upperdir=up,workdir=work none /usr/lib64; touch {}",
        mounted.collect::<Vec<_>>().join(" ")
    );
    node.write(
        "find.py",
        "from triton.backends.nvidia.driver import libcuda_dirs\nprint(libcuda_dirs())\n",
    );
    let find = |variables: &str| {
        format!(
            "unshare --mount sh -ec 'mount -t tmpfs none local; cd local; \
             {mounts}; {variables} python3 ../find.py'"
        )
    };
    node.fails(&find(""), 1, &["libcuda.so cannot found"]);
    let variables: Vec<&str> = edits["env"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_str)
        .collect();
    assert_eq!(node.ok(&find(&variables.join(" "))), "['/usr/lib64']");
}

#[test]
#[ignore = "needs a rig"]
fn libfabric_and_ucx_use_the_granted_nics_under_a_real_kernel() {
    if !can_run("vm") {
        return;
    }
    let node = Node::empty();
    node.ok(
        "mkdir vm; cp $BINARY $CHECKOUT/tests/{hardware,guest/lib.sh} vm/; \
         cp $CHECKOUT/tests/guest/fabrics.sh vm/run.sh",
    );
    let said = node.ok(&format!(
        "RIG_OWNER={} $CHECKOUT/tests/rigs/vm run vm",
        std::process::id()
    ));
    assert_has(
        &said,
        &["ibv_devinfo: 8 facts compared, 0 disagree", "passed"],
    );
}

#[test]
fn vllm_gets_no_runtime_core_list() {
    let node = Node::demo("trn1.32xlarge");
    let cores = |variables: &str, request: &str| seen(&node, variables, request, "NEURON");
    assert_eq!(cores("NEURON_VISIBLE_DEVICES=all", "neuron:16"), "");
    assert_eq!(
        cores("", "--neuron-variable NEURON_VISIBLE_DEVICES neuron1"),
        "NEURON_VISIBLE_DEVICES=2,3"
    );
    assert_eq!(
        cores("NEURON_VISIBLE_DEVICES=16-31", "neuron:1"),
        "NEURON_VISIBLE_DEVICES=16,17"
    );
    assert_eq!(
        cores(
            "NEURON_VISIBLE_DEVICES=0-7 NEURON_RT_VISIBLE_CORES=6-9",
            "neuron:1"
        ),
        "NEURON_RT_VISIBLE_CORES=6,7"
    );
}

#[test]
fn logical_cores_are_counted_as_the_caller_pairs_them() {
    let mut node = Node::new("trn3");
    let _agent = node.serve();
    let cores = |variables: &str, request: &str| seen(&node, variables, request, "NEURON");
    assert_eq!(
        cores("", "neuron1"),
        "NEURON_LOGICAL_NC_CONFIG=2 NEURON_RT_VISIBLE_CORES=4,5,6,7"
    );
    assert_eq!(
        cores(
            "NEURON_LOGICAL_NC_CONFIG=1 NEURON_RT_VISIBLE_CORES=8-15",
            "neuron"
        ),
        "NEURON_LOGICAL_NC_CONFIG=1 NEURON_RT_VISIBLE_CORES=8,9,10,11,12,13,14,15"
    );
    assert_eq!(
        cores("NEURON_RT_VIRTUAL_CORE_SIZE=1", "neuroncore:1"),
        "NEURON_LOGICAL_NC_CONFIG=1 NEURON_RT_VIRTUAL_CORE_SIZE=1 NEURON_RT_VISIBLE_CORES=0,1"
    );
    assert_has(
        &node.ok("NEURON_LOGICAL_NC_CONFIG=1 devagent export env neuron0"),
        &["CORES=0,1,2,3,4,5,6,7 "],
    );

    let node = Node::new("trn3");
    node.write(
        "root/opt/aws/neuron/logical_nc_config",
        "NEURON_LOGICAL_NC_CONFIG=1\n",
    );
    for format in ["docker-args", "cdi"] {
        assert_has(
            &node.ok(&format!("devagent export {format} neuron0")),
            &["NEURON_LOGICAL_NC_CONFIG=1"],
        );
    }
    let odd = node.run(
        "NEURON_LOGICAL_NC_CONFIG=2 devagent run neuroncore:1 -- printenv NEURON_LOGICAL_NC_CONFIG",
    );
    assert_has(&odd.stderr, &["not whole pairs"]);
    assert_eq!(odd.ok(), "1");
}

#[test]
fn gaudi_modules_are_in_module_order() {
    assert_eq!(
        seen(&Node::demo("gaudi2"), "", "gaudi:8", "HABANA"),
        "HABANA_VISIBLE_DEVICES=5,7,4,6,1,0,3,2 HABANA_VISIBLE_MODULES=0,1,2,3,4,5,6,7"
    );
}

#[test]
fn an_intel_mask_is_read_as_level_zero_reads_it() {
    let node = Node::new("intel-xe");
    let granted = |variables: &str| {
        names(&node.json(&format!(
            "{variables} devagent alloc --json --dry-run gpu:all"
        )))
    };
    assert_eq!(granted("ZE_AFFINITY_MASK=0"), "gpu1");
    assert_eq!(
        granted("ZE_AFFINITY_MASK=0 ZE_ENABLE_PCI_ID_DEVICE_ORDER=1"),
        "gpu0"
    );
    node.ok("for bus in 03 08; do mkdir root/sys/bus/pci/devices/0000:$bus:00.0/tile1; done");
    assert_eq!(granted("ZE_AFFINITY_MASK=1,2,3"), "gpu2");
    assert_eq!(
        granted("ZE_AFFINITY_MASK=0,1 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE"),
        "gpu1 gpu2"
    );
    assert_eq!(
        granted("ZE_AFFINITY_MASK=0.0,0.1,1.0 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE"),
        "gpu1"
    );
}

#[test]
fn indices_stand_in_for_uuids_where_they_are_certain() {
    let gpus = |demo: &str, request: &str| seen(&Node::demo(demo), "", request, "CUDA|ROCR|HIP");
    assert_eq!(
        gpus("h100", "--indices gpu2 gpu5"),
        "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=2,5"
    );
    assert_eq!(
        gpus("mi300x", "--indices gpu0"),
        "HIP_VISIBLE_DEVICES=0 ROCR_VISIBLE_DEVICES=1"
    );
    let node = Node::demo("a100-mig");
    assert_has(
        &node.run("devagent run --indices gpu0 -- true").stderr,
        &["holds UUIDs"],
    );
    assert_has(
        &node.run("devagent run gpu:1g.5gb:2 -- true").stderr,
        &["only the first of several MIG instances"],
    );
}

#[test]
fn the_task_prolog_completes_slurms_amd_variable() {
    let node = Node::demo("mi300x");
    node.configure("[[devices]]\nmatch = 'gpu'\nowner = 'slurm'\n");
    let job = "SLURM_JOB_ID=1 SLURM_JOB_GPUS=2,3 ROCR_VISIBLE_DEVICES=2,3 CUDA_VISIBLE_DEVICES=2,3";
    let lines = node.ok(&format!("{job} devagent slurm task-prolog"));
    assert_has(
        &lines,
        &[
            "unset CUDA_VISIBLE_DEVICES",
            "export HIP_VISIBLE_DEVICES=0,1",
        ],
    );
    assert!(
        !node
            .ok(&format!(
                "{job} HIP_VISIBLE_DEVICES=1 devagent slurm task-prolog"
            ))
            .contains("HIP")
    );
}

#[test]
fn containers_get_the_files_that_go_with_a_device() {
    let nvidia = "etc/ld.so.conf.d/x.conf opt/lib/libcuda.so.570.86.15 \
                  opt/more/libnvidia-nvvm70.so.4 etc/OpenCL/vendors/nvidia.icd \
                  run/nvidia-persistenced/socket dev/gdrdrv dev/nvidia-fs0 dev/nvidia-fs1 \
                  run/udev/data/b8:0 dev/nvidia-caps-imex-channels/channel0 \
                  dev/nvidia-caps-imex-channels/channel1";
    for (demo, files, device, wanted) in [
        (
            "h100",
            nvidia,
            "gpu0",
            &[
                "/opt/lib/libcuda.so.570.86.15:/usr/lib64/libcuda.so.1:ro",
                ":/usr/lib64/libnvidia-nvvm70.so.4:ro",
                ":/etc/OpenCL/vendors/nvidia.icd:ro",
                ":/run/nvidia-persistenced/socket:ro",
                ":/dev/gdrdrv:rwm",
                ":/dev/nvidia-fs1:rwm",
                ":/run/udev:ro",
                "/channel0:rwm",
            ][..],
        ),
        (
            "gaudi2",
            "etc/habanalabs/gaudinet.json",
            "accel0",
            &[":/etc/habanalabs/gaudinet.json:ro"],
        ),
    ] {
        let node = Node::new(demo);
        node.write(
            "root/etc/ld.so.conf",
            "include /etc/ld.so.conf.d/*.conf\n/opt/more\n",
        );
        for file in files.split_whitespace() {
            node.write(&format!("root/{file}"), "/opt/lib\n");
        }
        let options = node.ok(&format!("devagent export docker-args {device}"));
        assert_has(&options, wanted);
        assert!(!options.contains("channel1"), "{options}");
    }
    assert_has(
        &Node::demo("lab")
            .run("devagent export docker-args cxi0")
            .stderr,
        &["the host's network"],
    );
}

#[test]
fn the_config_adds_nodes_and_mounts() {
    let node = Node::new("h100");
    node.ok("cd root; mkdir -p etc tmp/mps; touch dev/knem0 dev/knem1 etc/topo.xml");
    node.configure(
        "[[devices]]\nmatch = 'nvidia'\nnodes = ['/dev/knem*', '/dev/absent']\n\
         mounts = ['/tmp/mps:rw', '/etc/topo.xml:/topo.xml']\n",
    );
    let options = node.ok("devagent export docker-args gpu0");
    assert_has(
        &options,
        &[
            "--device /dev/knem1:/dev/knem1:rwm",
            "/tmp/mps:/tmp/mps:rw",
            "/etc/topo.xml:/topo.xml:ro",
        ],
    );
    assert!(
        !options.contains("absent")
            && !node.ok("devagent export docker-args rdma").contains("knem")
    );
    assert_has(
        &node.ok("devagent doctor"),
        &["/dev/absent, which does not exist"],
    );
    node.configure("[[devices]]\nmatch = 'nvidia'\nmounts = ['etc']\n");
    node.fails("devagent ls", 2, &["must be an absolute path"]);
}
