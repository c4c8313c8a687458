//! Devices that are bound to vfio, as KubeVirt's launcher gets them from a real kubelet.

use devagent_tests::*;

use crate::kubernetes_plugin::{machine, wait_for_shortage};

const GPU: &str = "nvidia.com/gpu";
const FOR_MACHINES: &str = "example.com/l40s-vm";
const RESCAN: &str = "rescan = '200ms'\n";
const PCI: &str = "root/sys/bus/pci";

fn bind(node: &Node, address: &str, driver: &str) {
    node.ok(&format!(
        "device=$(realpath {PCI}/devices/{address}); rm -f {PCI}/drivers/*/{address}
         ln -srfn {PCI}/drivers/{driver} $device/driver; ln -sr $device {PCI}/drivers/{driver}/"
    ));
}

/// Puts a function into an IOMMU group, and makes the group's device file.
fn add_to_group(rig: &Rig<'_>, address: &str, number: u32) {
    rig.ok(&format!(
        "device=$(realpath {PCI}/devices/{address}); group=root/sys/kernel/iommu_groups/{number}
         mkdir -p $group/devices; ln -sr $device $group/devices/; ln -sr $group $device/iommu_group
         for folder in /dev/vfio root/dev/vfio; do
             mkdir -p $folder
             [ -e $folder/vfio ] || mknod $folder/vfio c 120 200
             [ -e $folder/{number} ] || mknod $folder/{number} c 120 2{number}
         done"
    ));
}

fn addresses_in(rig: &Rig<'_>, pod: &str) -> String {
    rig.ok(&format!(
        "kubectl exec {pod} -- env | sed -n s/^PCI_RESOURCE_EXAMPLE_COM_L40S-VM=//p"
    ))
}

/// The lab's GPUs are under NVIDIA's driver, under vfio, under nouveau and under none.
#[test]
#[ignore = "needs a rig"]
fn whole_iommu_groups_go_to_virtual_machines_and_to_nobody_else_meanwhile() {
    let node = machine("lab", RESCAN);
    let Some(rig) = Rig::up("k8s", &node) else {
        return;
    };
    let _agent = rig.serve("--kubernetes plugin");
    let [gpu0, gpu1, gpu2, gpu3] = ["gpu0", "gpu1", "gpu2", "gpu3"]
        .map(|name| node.device(name)["pci"].as_str().unwrap().to_owned());
    let offer_as = |name: &str| {
        node.configure(&format!(
            "{FAST}{RESCAN}[[kubernetes.vfio]]\nname = '{name}'\nmatch = 'nvidia'\n"
        ));
    };
    let wait_for_reason = |name: &str, words: &str| {
        wait_for_text(words, || node.device(name)["withheld"].to_string());
    };
    rig.wait_for_allocatable(GPU, 1);
    assert_eq!(node.device("gpu1")["withheld"], Value::Null);

    let findings = || rig.run("devagent doctor").stdout;
    assert_has(&findings(), &["bound to vfio-pci"]);

    offer_as(GPU);
    wait_for_reason("gpu1", "containers ask for that name");
    offer_as(FOR_MACHINES);
    wait_for_reason("gpu1", "in no IOMMU group");
    for (address, number) in [(&gpu0, 10), (&gpu1, 11), (&gpu2, 12), (&gpu3, 12)] {
        add_to_group(&rig, address, number);
    }
    bind(&node, &gpu3, "vfio-pci");
    wait_for_reason("gpu3", "in IOMMU group 12 too, and is bound to nouveau");
    rig.wait_for_allocatable(FOR_MACHINES, 1);

    // Two cards in one group are one token, which a cordon of either withdraws.
    bind(&node, &gpu2, "vfio-pci");
    rig.wait_for_allocatable(FOR_MACHINES, 2);
    assert_eq!(node.device("gpu1")["vfio_resource"], FOR_MACHINES);
    assert!(!findings().contains("vfio-pci"), "{}", findings());
    node.ok("devagent cordon gpu3");
    rig.wait_for_allocatable(FOR_MACHINES, 1);
    node.ok("devagent uncordon gpu3");
    rig.wait_for_allocatable(FOR_MACHINES, 2);
    assert_eq!(
        rig.start_pod("both", json!({FOR_MACHINES: 2})),
        ["/dev/vfio/11", "/dev/vfio/12", "/dev/vfio/vfio"]
    );
    assert_eq!(addresses_in(&rig, "both"), format!("{gpu1},{gpu2}"));
    wait_for("default/both", || {
        node.device("gpu3")["holders"][0]["id"].clone()
    });

    // A card is given to vfio under a container that has it.
    rig.start_pod("container", json!({GPU: 1}));
    bind(&node, &gpu0, "vfio-pci");
    node.ok(&format!("mv root/proc/driver/nvidia/gpus/{gpu0} procfs"));
    wait_for_reason("gpu0", "pod default/container holds nvidia.com/gpu");
    rig.submit("machine", json!({FOR_MACHINES: 1}));
    wait_for_shortage(&rig, "machine", FOR_MACHINES);
    rig.ok("kubectl delete pod container");
    assert_eq!(rig.nodes_in("machine"), ["/dev/vfio/10", "/dev/vfio/vfio"]);
    assert_eq!(addresses_in(&rig, "machine"), gpu0);

    // It is taken back under the virtual machine's pod.
    node.ok(&format!("mv procfs root/proc/driver/nvidia/gpus/{gpu0}"));
    bind(&node, &gpu0, "nvidia");
    wait_for_reason("gpu0", "nvidia.com/gpu is withheld: pod default/machine");
    rig.wait_for_allocatable(GPU, 0);
    rig.ok("kubectl delete pod machine");
    rig.wait_for_allocatable(GPU, 1);
}
