//! What `ls` finds and how it shows it, on good machines and on damaged ones.

use devagent_tests::*;

#[test]
fn each_family_has_its_facts() {
    let gib = |count: u64| count << 30;
    for (demo, count, name, facts) in [
        (
            "trn1.32xlarge",
            24,
            "neuron2",
            json!({
                "model": "Trainium1",
                "pci": "0000:a0:1c.0",
                "numa_node": 1,
                "cpus": "32-63,96-127",
                "units": 2,
                "memory_bytes": gib(32),
            }),
        ),
        (
            "trn3",
            24,
            "neuron1",
            json!({
                "model": "Trainium3",
                "cores": 8,
                "units": 4,
                "memory_bytes": gib(144),
                "driver_version": "2.31.7.0",
            }),
        ),
        (
            "inf1.6xlarge",
            4,
            "neuron1",
            json!({
                "id": "neuron-1",
                "model": "Inferentia",
                "units": 4,
                "memory_bytes": gib(8),
                "nodes": ["/dev/neuron1"],
            }),
        ),
        (
            "hl205",
            9,
            "accel5",
            json!({
                "model": "HL205",
                "pci": "0000:33:00.0",
                "module_id": 0,
                "nodes": ["/dev/accel/accel5", "/dev/accel/accel_controlD5"],
            }),
        ),
        (
            "gaudi2",
            9,
            "accel1",
            json!({
                "architecture": "gaudi2",
                "module_id": 4,
                "rdma_device": "hbl_1",
                "shared_nodes": [],
            }),
        ),
        (
            "gaudi3",
            9,
            "accel1",
            json!({
                "model": "HL-325L",
                "nodes": [
                    "/dev/accel/accel1",
                    "/dev/accel/accel_controlD1",
                    "/dev/infiniband/uverbs7",
                ],
            }),
        ),
        (
            "goya",
            2,
            "hl1",
            json!({
                "architecture": "goya",
                "pci": "0000:3b:00.0",
                "nodes": ["/dev/hl1", "/dev/hl_controlD1"],
            }),
        ),
        // Its BMC and its four NVSwitches are not counted.
        (
            "h100",
            16,
            "gpu3",
            json!({
                "id": "gpu-0000-5c-00-0",
                "nodes": ["/dev/nvidia2"],
                "compute_capability": "9.0",
            }),
        ),
        (
            "a100-mig",
            7,
            "gpu3",
            json!({
                "pci": "0000:b4:00.0",
                "nodes": ["/dev/nvidia-caps/nvidia-cap291", "/dev/nvidia-caps/nvidia-cap292"],
            }),
        ),
        (
            "mi300x-cpx",
            18,
            "gpu1",
            json!({
                "pci": "0000:18:00.0",
                "memory_bytes": gib(24),
                "shared_nodes": ["/dev/kfd"],
                "architecture": "gfx942",
            }),
        ),
        (
            "intel-xe",
            3,
            "gpu1",
            json!({
                "driver": "xe",
                "memory_bytes": null,
                "nodes": ["/dev/dri/renderD129", "/dev/dri/card2"],
            }),
        ),
        (
            "lab",
            14,
            "gpu1",
            json!({"driver": "vfio-pci", "usable": false, "nodes": []}),
        ),
        (
            "lab",
            14,
            "mlx5_1",
            json!({
                "pci": "0000:3b:00.2",
                "nic": {
                    "fabric": "roce",
                    "form": "vf",
                    "ports": [{"number": 1, "active": true, "rate_gbps": 100.0, "netdev": "eth1",
                               "neighbour": null}],
                },
            }),
        ),
        (
            "lab",
            14,
            "rxe0",
            json!({
                "pci": null,
                "numa_node": null,
                "usable": true,
                "shared_nodes": ["/dev/infiniband/rdma_cm"],
            }),
        ),
        (
            "lab",
            14,
            "cxi0",
            json!({"vendor": "hpe", "nodes": ["/dev/cxi0"], "shared_nodes": []}),
        ),
    ] {
        let devices = Node::demo(demo).devices();
        assert_eq!(devices.len(), count, "{demo}");
        let device = devices
            .iter()
            .find(|device| device["name"] == name)
            .unwrap();
        for (key, value) in facts.as_object().unwrap() {
            assert_eq!(&device[key], value, "{key} of {name} on {demo}");
        }
    }
    let node = Node::demo("trn1.32xlarge").json("devagent ls --json")["node"].clone();
    assert_eq!(
        json!([
            node["instance_type"],
            node["sockets"],
            node["cores"],
            node["cpus"],
            node["memory_bytes"]
        ]),
        json!(["trn1.32xlarge", 2, 64, 128, gib(512)])
    );
}

#[test]
fn every_demo_reads_the_same_from_a_folder_and_from_a_snapshot() {
    let node = Node::empty();
    for demo in node
        .ok("devagent demo | tail -n +2 | cut -d' ' -f1")
        .lines()
    {
        let direct = node.ok(&format!("devagent --demo {demo} ls --json"));
        node.ok(&format!(
            "devagent demo {demo} {demo}; devagent --root {demo} snapshot {demo}.tgz"
        ));
        assert_eq!(
            node.ok(&format!("devagent --root {demo} ls --json")),
            direct,
            "{demo}"
        );
        assert_eq!(
            node.ok(&format!("devagent --root {demo}.tgz ls --json")),
            direct,
            "{demo}"
        );
        let table = node.ok(&format!("devagent --demo {demo} ls"));
        assert!(
            table
                .lines()
                .all(|line| line.len() <= 80 && !line.contains('\x1b')),
            "{table}"
        );
    }
}

#[test]
fn the_table_gives_reasons_and_has_colour_only_on_a_terminal() {
    let node = Node::demo("lab");
    assert_has(
        &node.ok("devagent ls"),
        &[
            "4 GPUs, 10 NICs on demo-lab: 4 unusable",
            "gpu1 incomplete: bound to vfio-pci",
            "gpu3 incomplete: no driver is bound",
            "mlx5_4 unhealthy: port 1 is DOWN",
        ],
    );
    assert_has(
        &node.ok("devagent ls --wide gpu0"),
        &["OWNER CPUS DRIVER ID NODES", "gpu-0000-1a-00-0 /dev/nvidia"],
    );
    assert!(
        node.ok("TERM=xterm script -qec 'devagent ls' /dev/null")
            .contains("\x1b[32mhealthy")
    );
    assert!(
        !node
            .ok("TERM=xterm NO_COLOR=1 script -qec 'devagent ls' /dev/null")
            .contains('\x1b')
    );
}

#[test]
fn selectors_match_kinds_models_and_names() {
    let node = Node::demo("lab");
    let select = |terms: &str| names(&node.json(&format!("devagent ls --json {terms}")));
    assert_eq!(select("gpu:l40s"), "gpu0");
    assert_eq!(select("gpu:l40"), "");
    assert_eq!(
        select("1b:00.0,gpu-0000-1c-00-0 infiniband"),
        "gpu1 gpu2 mlx4_0 mlx5_4"
    );
    assert_has(
        &node.ok("devagent ls neuron"),
        &["No device matches neuron"],
    );
}

#[test]
fn a_node_with_no_devices_is_normal() {
    let node = Node::empty();
    assert_has(
        &node.ok("mkdir -p bare/sys; devagent --root bare ls"),
        &["No accelerators", "--demo"],
    );
    assert_eq!(
        node.json("devagent --root bare ls --json")["devices"],
        json!([])
    );
    node.fails(
        "devagent --root bare alloc gpu",
        3,
        &["this node has no devices"],
    );
    // The machine that runs the tests, whatever it has.
    assert_eq!(
        node.json("devagent --root / ls --json")["node"]["recorded"],
        false
    );
}

#[test]
fn bad_input_gets_one_line_with_the_nearest_spelling() {
    let node = Node::new("h100");
    node.write("key.toml", "[[devices]]\nmatch = 'gpu'\nonwer = 'slurm'\n");
    node.write("value.toml", "[[export]]\nformat = 'gress'\npath = '/x'\n");
    node.write("kind.toml", "[[devices]]\nmatch = 'gpus'\n");
    node.write("slots.toml", "[[devices]]\nmatch = 'gpu'\nslots = 32769\n");
    for (arguments, words) in [
        (
            "--config slots.toml ls",
            ["slots.toml:3", "from 1 to 32768"],
        ),
        ("--root rot ls", ["rot", "root"]),
        ("--demo h10 ls", ["h10", "\"h100\""]),
        ("ls gpus", ["gpus", "\"gpu\""]),
        ("show gpu9", ["gpu9", "did you mean"]),
        ("alloc nuron:2", ["nuron", "\"neuron\""]),
        ("alloc gpu:0", ["gpu:0", "from 1 up"]),
        ("export dokcer", ["dokcer", "\"docker\""]),
        ("--config key.toml ls", ["key.toml:3", "\"owner\""]),
        ("--config value.toml ls", ["gress", "\"gres\""]),
        ("--config kind.toml serve --socket s", ["gpus", "\"gpu\""]),
        ("--config none.toml ls", ["none.toml", "No such file"]),
    ] {
        let output = node.fails(&format!("devagent {arguments}"), 2, &words);
        assert_eq!(
            (output.stderr.lines().count(), output.stdout.as_str()),
            (1, ""),
            "{output}"
        );
    }
}

#[test]
fn a_closed_pipe_is_quiet_and_a_full_disk_is_not() {
    let node = Node::demo("mi300x-cpx");
    let output = node.run(
        "mkfifo pipe; exec 3<>pipe 4>pipe 3<&-; devagent ls --json >&4; \
         devagent --help >&4; PBS_JOBID=1 devagent alloc gpu >&4",
    );
    assert_eq!((output.status, output.stderr.as_str()), (0, ""));
    node.fails("devagent alloc gpu >/dev/full", 1, &["No space left"]);
    assert_eq!(node.leases().len(), 0);
}

#[test]
fn a_config_reads_the_same_with_a_bom_and_crlf() {
    let node = Node::demo("h100");
    node.configure(
        "\u{feff}[[devices]]\r\nmatch = 'gpu'\r\nowner = 'none'\r\n\r\n\
         [[devices]]\r\nmatch = 'gpu1'\r\nowner = 'slurm'\r\n",
    );
    assert_eq!(
        column(&json!(node.devices()), "owner")[..3],
        ["none", "slurm", "none"]
    );
}

#[test]
fn a_bad_attribute_harms_only_its_own_device() {
    let node = Node::new("gaudi2");
    let status = |card: u32| format!("root/sys/class/accel/accel{card}/device/status");
    let damage = [
        ": >$f",
        "head -c 99 /dev/urandom >$f",
        "truncate -s 1G $f",
        "mkdir $f",
        "ln -s nowhere $f",
        "ln -s status $f",
        "mkfifo $f",
    ];
    for (card, damage) in (0..).zip(damage) {
        node.ok(&format!("f={}; rm $f; {damage}", status(card)));
    }
    let devices = node.devices();
    let states: Vec<&Value> = devices
        .iter()
        .map(|device| &device["health"]["state"])
        .collect();
    assert_eq!(
        json!(states),
        json!([["unknown"; 7].as_slice(), &["healthy"; 2]].concat())
    );
    assert!(
        devices
            .iter()
            .all(|device| device["usable"] == true && device["pci"].is_string())
    );
}

#[test]
fn a_missing_node_is_named() {
    let node = Node::new("h100");
    node.ok("rm root/dev/nvidia2");
    assert_eq!(
        node.device("gpu3")["health"]["reason"],
        "/dev/nvidia2 is missing"
    );
    assert_eq!(
        names(&node.json("devagent alloc --json gpu:all")),
        "gpu0 gpu1 gpu2 gpu4 gpu5 gpu6 gpu7"
    );
}
