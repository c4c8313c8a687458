//! Radeons and vGPUs have their products' names, and nothing that a site relies on moves with them.

use devagent_tests::*;

const CARD: &str = "root/sys/bus/pci/devices/0000:18:00.0";
const PCI_IDS: &str = "1002  Vendor\n\
                       \t74a1  Chip [Radeon RX 7900 XT/7900 XTX]\n\
                       \t\t1111 2222  Maker RX 7900 XT OC\n";

/// The mi300x demo, with cards of another chip that the driver does not name.
fn unnamed_cards(target: u32) -> Node {
    let node = Node::new("mi300x");
    node.ok(&format!(
        "rm root/sys/bus/pci/devices/*/product_name
         sed -i 's/version 90402/version {target}/' \
             root/sys/class/kfd/kfd/topology/nodes/*/properties"
    ));
    node
}

/// Gives all cards a revision that libdrm's list has a name for.
fn name_by_libdrm(node: &Node, name: &str) {
    node.ok("for card in root/sys/bus/pci/devices/*; do echo 0xc8 >$card/revision; done");
    node.write(
        "root/usr/share/libdrm/amdgpu.ids",
        format!("1.0.0\n74A1,\tC8,\t{name}\n"),
    );
}

fn for_schedulers(node: &Node) -> String {
    node.ok("devagent export labels; devagent export flux-config; \
             devagent export htcondor | grep -v ^Device_")
}

#[test]
fn a_radeon_is_named_as_exactly_as_the_databases_allow() {
    let node = unnamed_cards(110_000);
    assert_eq!(node.device("gpu0")["model"], "gfx1100");
    let before = for_schedulers(&node);

    node.write("root/usr/share/misc/pci.ids", PCI_IDS);
    node.ok(&format!(
        "echo 0x1111 >{CARD}/subsystem_vendor; echo 0x2222 >{CARD}/subsystem_device"
    ));
    assert_eq!(node.device("gpu0")["model"], "AMD Radeon RX 7900 XT");
    assert_eq!(
        node.device("gpu1")["model"],
        "AMD Radeon RX 7900 XT/7900 XTX"
    );
    node.fails(
        "devagent alloc --dry-run gpu:7900xtx",
        3,
        &["no device matches"],
    );
    assert_has(
        &node.ok("devagent export slurm-dynamic"),
        &["gpu:rx7900_xt:1", "gpu:gfx1100:7"],
    );
    assert_has(
        &node.ok("devagent snapshot node.tar.gz; devagent --root node.tar.gz show gpu0"),
        &["AMD Radeon RX 7900 XT"],
    );

    name_by_libdrm(&node, "AMD Radeon RX 7900 XTX");
    assert_eq!(node.device("gpu1")["model"], "AMD Radeon RX 7900 XTX");
    assert_eq!(for_schedulers(&node), before);

    node.configure(
        "[[devices]]\nmatch = 'gpu:gfx1100'\nslots = 2\n\
         [[expect]]\nmatch = 'gpu:gfx1100'\ncount = 8",
    );
    node.ok("devagent alloc --dry-run gpu:gfx1100:8; devagent alloc --dry-run gpu:7900xtx:8");
    assert_eq!(node.device("gpu1")["slots"], 2);
    assert!(!node.run("devagent doctor").stdout.contains("gfx1100"));
}

#[test]
fn an_apu_has_its_vram_and_its_gtt_and_stays_a_lesser_device() {
    let node = unnamed_cards(110_003);
    let before = for_schedulers(&node);
    node.write(
        &format!("{CARD}/mem_info_vram_total"),
        (2_u64 << 30).to_string(),
    );
    node.write(
        &format!("{CARD}/mem_info_gtt_total"),
        (30_u64 << 30).to_string(),
    );

    let apu = node.device("gpu0");
    assert_eq!(apu["memory_bytes"], 32_u64 << 30);
    assert_eq!(apu["form"], "integrated");
    assert_eq!(for_schedulers(&node), before);
}

#[test]
fn slurms_formats_keep_the_installed_types_until_they_are_forced() {
    let mut node = unnamed_cards(110_000);
    let all = "for format in gres slurm-node slurm-dynamic; do devagent export $format; done";
    let installed = "root/etc/slurm/gres.conf";
    node.ok(&format!(
        "mkdir -p root/etc/slurm; devagent export gres -o {installed}"
    ));
    let (old_file, old_exports) = (node.read(installed), node.ok(all));

    name_by_libdrm(&node, "AMD Radeon RX 7900 XTX");
    assert_eq!(node.ok(all), old_exports);
    node.ok(&format!(
        "devagent export gres -o {installed} --check; devagent export gres -o {installed}"
    ));
    assert_eq!(node.read(installed), old_file);
    assert_has(
        &node.ok("devagent export slurm-dynamic --force"),
        &["Gres=gpu:rx7900_xtx:8"],
    );

    node.write(installed, old_file.trim_end().rsplit_once('\n').unwrap().0);
    node.configure(&format!(
        "[[export]]\nformat = 'gres'\npath = '{installed}'\n\
         [[export]]\nformat = 'slurm-dynamic'\npath = 'dynamic'"
    ));
    let _agent = node.serve();
    wait_for(old_file, || node.read(installed));
    wait_for_text("Gres=gpu:gfx1100:8", || node.read("dynamic"));
    assert_eq!(node.ok(all), old_exports);

    node.ok(&format!("devagent export gres -o {installed} --force"));
    assert_has(
        &node.ok(all),
        &["Type=rx7900_xtx ", "Gres=gpu:rx7900_xtx:8"],
    );
    wait_for_text("Gres=gpu:rx7900_xtx:8", || node.read("dynamic"));
}

#[test]
fn a_vgpu_keeps_its_type_in_the_file_that_is_replaced() {
    let node = Node::new("h100");
    node.ok("sed -i 's/NVIDIA H100 80GB HBM3/NVIDIA A16-2Q/g' root/probes.json");
    let new = node.ok("devagent export gres");
    assert_has(&new, &["Type=a16_2q "]);

    node.write("gres.conf", new.replace("a16_2q", "a16") + "\n");
    node.ok("devagent export gres -o gres.conf; devagent export gres -o gres.conf --check");
    assert_has(&node.read("gres.conf"), &["Type=a16 "]);
    assert_eq!(
        node.ok("devagent export gres -o gres.conf --force; cat gres.conf"),
        new
    );
}

#[test]
fn a_vgpus_node_line_moves_beside_no_installed_file_and_keeps_its_feature() {
    let node = Node::new("h100");
    node.ok("sed -i 's/NVIDIA H100 80GB HBM3/NVIDIA L4-2Q/g' root/probes.json");
    let new = node.ok("devagent export slurm-node");
    assert_has(
        &new,
        &["Feature=nvidia,l4_2q,l4,sm_90,", "Gres=gpu:l4_2q:8"],
    );

    for gres_conf in [
        "Name=gpu File=/dev/nvidia[0-7]",
        "AutoDetect=nvml",
        "Name=gpu Type=L4 File=/dev/nvidia[0-7]",
    ] {
        node.write("root/etc/slurm/gres.conf", gres_conf);
        assert_has(
            &node.ok("devagent export slurm-node"),
            &["Feature=nvidia,l4,sm_90,", "Gres=gpu:l4:8"],
        );
        assert_eq!(node.ok("devagent export slurm-node --force"), new);
    }
}

#[test]
fn a_card_has_one_size_in_every_view() {
    let node = Node::new("h100");
    let mut probes: Value = serde_json::from_str(&node.read("root/probes.json")).unwrap();
    probes["nvml"]["gpus"][0]["memory_bytes"] = json!(23_028_u64 << 20);
    node.write("root/probes.json", probes.to_string());

    assert_has(&node.ok("devagent ls gpu0"), &["22 GiB"]);
    assert_has(&node.ok("devagent show gpu0"), &["22 GiB"]);
    assert_has(&node.ok("devagent top --once"), &["/22G"]);
}
