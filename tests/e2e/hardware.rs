//! `tests/hardware`, against stand-ins that print what the vendors' tools do.

use devagent_tests::*;

const HARDWARE: &str = "$CHECKOUT/tests/hardware $BINARY";

/// Makes `tool` a program that prints the file `said`, or `said.ARGUMENT` where one is named after
/// its first argument.
fn stand_in(node: &Node, tool: &str, said: &str) {
    node.write("said", said);
    // The query for readings starts with its format.
    node.ok("touch said.-f said.--format=csv,noheader,nounits");
    node.write(
        &format!("bin/{tool}"),
        "#!/bin/sh\ncat \"said.$1\" 2>/dev/null || cat said\n",
    );
}

#[track_caller]
fn assert_disagrees(node: &Node, line: &str, words: &[&str]) {
    assert_has(&node.fails(line, 1, &[]).stdout, words);
}

#[test]
fn nvidia_smi_and_cuda_are_compared() {
    if !has_program("python3") {
        return;
    }
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    let uuid =
        |prefix: &str, number: u32| format!("{prefix}-{number:08}-aaaa-bbbb-cccc-dddddddddddd");
    let row = |(gpu, bus): (u32, &str)| {
        let mode = if gpu == 3 { "Enabled" } else { "Disabled" };
        format!(
            "00000000:{bus}:00.0, {}, NVIDIA A100 Stand-In, 40960, 570.86.15, 8.0, {mode}\n",
            uuid("GPU", gpu)
        )
    };
    stand_in(
        &node,
        "nvidia-smi",
        &(0..)
            .zip(["1A", "1B", "B3", "B4"])
            .map(row)
            .collect::<String>(),
    );
    node.write(
        "said.-L",
        format!("  MIG 3g.20gb     Device  0: (UUID: {})\n", uuid("MIG", 2)),
    );
    node.ok("cc -shared -fPIC -Wall -Werror -o libcuda.so.1 $CHECKOUT/tests/stand-ins/cuda.c");
    node.set("LD_LIBRARY_PATH", node.path("").display());
    node.set(
        "CUDA_STAND_IN",
        column(&json!(node.devices()), "uuid").join(","),
    );
    assert_has(
        &node.ok(HARDWARE),
        &[
            "nvidia-smi: 42 facts compared, 0 disagree",
            "CUDA: 16 facts compared, 0 disagree",
            "devagent ls: ",
            " ms, nvidia-smi -L: ",
            "devagent top --once: ",
            " ms, nvidia-smi: ",
        ],
    );

    node.write(
        "said.--format=csv,noheader,nounits",
        "00000000:1A:00.0, 0, 0, 251.10, 80\n00000000:1B:00.0, [N/A], 0, 249, 61\n",
    );
    assert_disagrees(
        &node,
        HARDWARE,
        &[
            "1 disagree",
            "gpu0 temperature_celsius: devagent has 61.0, readings has 80",
        ],
    );

    node.ok("sed -i '1s/40960/81920/; 2d' said");
    assert_disagrees(
        &node,
        HARDWARE,
        &[
            "gpu0 memory_bytes: devagent has 42949672960, nvidia-smi has 85899345920",
            "gpu1 listed",
        ],
    );
    // A driver that counts in another order.
    node.ok("touch nvml/whole");
    node.set(
        "CUDA_STAND_IN",
        [1, 0, 2, 3].map(|gpu| uuid("GPU", gpu)).join(","),
    );
    assert_disagrees(
        &node,
        HARDWARE,
        &[
            "--indices gpu0 GPUs: devagent has ['00000000-",
            "CUDA has ['00000001-",
        ],
    );
}

#[test]
fn each_other_tool_is_compared() {
    if !has_program("python3") {
        return;
    }
    let neuron = |number: u32, peers: &[u32]| {
        json!({
            "neuron_device": number,
            "bdf": format!("00:{:x}.0", 0x1c + number),
            "numa_node": "0",
            "nc_count": 4,
            "memory_size": 8_u64 << 30,
            "connected_to": peers,
        })
    };
    let neurons = json!([
        neuron(0, &[1]),
        neuron(1, &[0, 2]),
        neuron(2, &[1, 3]),
        neuron(3, &[2])
    ])
    .to_string();
    let amd = |(gpu, bus): (u32, &str)| {
        json!({
            "gpu": gpu,
            "bdf": format!("0000:{bus}:00.0"),
            "kfd_id": 4001 + gpu,
            "node_id": 1 + gpu,
            "partition_id": 0,
            "asic": {"target_graphics_version": "gfx942"},
            "vram": {"size": {"value": 196_592, "unit": "MB"}},
        })
    };
    let amds: Value = (0..)
        .zip(["3a", "18", "4b", "5c", "9a", "ba", "ca", "da"])
        .map(amd)
        .collect();
    let goyas =
        "0, N/A, 0000:af:00.0, HL-1000, 16384 MiB\n1, N/A, 0000:3b:00.0, HL-1000, 16384 MiB\n";
    let nic = "hca_id:\tmlx5_0\n\t\tport:\t1\n\t\t\tstate:\t\t\tPORT_ACTIVE (4)\n\
               \t\t\tlink_layer:\t\tInfiniBand\n\t\t\tactive_width:\t\t4X (2)\n\
               \t\t\tactive_speed:\t\t50.0 Gbps (64)\n";
    for (demo, tool, said, change, disagreement) in [
        (
            "inf1.6xlarge",
            "neuron-ls",
            neurons.as_str(),
            "s/00:1d/00:2d/",
            "neuron1 pci: devagent has '0000:00:1d.0'",
        ),
        (
            "mi300x",
            "amd-smi",
            &amds.to_string(),
            "s/gfx942/gfx950/",
            "gpu1 architecture: devagent has 'gfx942'",
        ),
        (
            "goya",
            "hl-smi",
            goyas,
            "s/^1,/7,/",
            "hl1 index: devagent has 1, hl-smi has 7",
        ),
        (
            "hl205",
            "ibv_devinfo",
            nic,
            "s/4X/2X/",
            "mlx5_0:1 rate_gbps: devagent has 200.0, ibv_devinfo has 100.0",
        ),
    ] {
        let node = Node::new(demo);
        stand_in(&node, tool, said);
        let agreed = node.ok(HARDWARE);
        assert!(
            agreed
                .lines()
                .any(|line| line.starts_with(tool) && line.ends_with(" 0 disagree")),
            "{agreed}"
        );
        assert_disagrees(
            &node,
            &format!("sed -i '{change}' said; {HARDWARE}"),
            &[disagreement],
        );
    }
}

#[test]
fn a_tool_that_fails_or_is_absent_is_named() {
    if !has_program("python3") {
        return;
    }
    let node = Node::new("inf1.6xlarge");
    assert_has(
        &node.ok(HARDWARE),
        &[
            "neuron-ls: skipped: it is not installed",
            "a snapshot: 37 facts compared, 0 disagree",
        ],
    );
    stand_in(&node, "neuron-ls", "no JSON");
    assert_disagrees(&node, HARDWARE, &["not in the expected form"]);
    node.fails(
        "$CHECKOUT/tests/hardware /nowhere",
        2,
        &["cannot list the devices"],
    );
}
