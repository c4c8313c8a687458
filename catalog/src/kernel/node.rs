//! The node itself: `/sys/devices/system/cpu`, memory, host name and DMI.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::kernel::cpus::Cpus;
use crate::model::cpu_list::CpuList;
use crate::model::inventory::Node;
use crate::model::problem::Problem;
use crate::root::Root;
use crate::text;

const EC2: &str = "Amazon EC2";

pub(crate) fn read(root: &Root) -> Node {
    with_cpus(read_without_cpus(root), &Cpus::read(root))
}

pub(crate) fn read_without_cpus(root: &Root) -> Node {
    let dmi = root.sys("class/dmi/id");
    let product = dmi.join("product_name").text();
    let vendor = dmi.join("sys_vendor").text();
    let is_instance = |name: &String| name.contains('.') && vendor.as_deref() == Some(EC2);
    // sysinfo reads fixed paths, so it speaks only for this process's own machine, and a snapshot cannot record it.
    let (hostname, memory_bytes) =
        if root.is_host() && !root.has_read_log() { from_sysinfo() } else { (hostname(root), memory(root)) };
    Node {
        hostname,
        memory_bytes,
        is_virtual: is_virtual(root, vendor.as_deref().unwrap_or_default(), product.as_deref().unwrap_or_default()),
        instance_type: product.clone().filter(is_instance),
        product,
        recorded: !root.is_live(),
        notes: Vec::from_iter(windows_gpus(root)),
        ..Node::default()
    }
}

fn is_virtual(root: &Root, vendor: &str, product: &str) -> bool {
    const SIGNS: [&str; 11] = [
        "QEMU",
        "KVM",
        "VMware",
        "Xen",
        "HVM domU",
        "Virtual",
        "Bochs",
        "OpenStack",
        "Compute Engine",
        "Cloud Hypervisor",
        "Cloud ECS",
    ];
    if vendor == EC2 {
        return !product.contains(".metal");
    }
    // A hypervisor can pass the host's DMI on, but x86 has a flag for it. The first CPU's flags are in the first page.
    let has_flag = || {
        let head = root.proc("cpuinfo").head(4096).unwrap_or_default();
        String::from_utf8_lossy(&head)
            .lines()
            .any(|line| line.starts_with("flags") && line.split_whitespace().any(|flag| flag == "hypervisor"))
    };
    SIGNS.iter().any(|sign| vendor.contains(sign) || product.contains(sign)) || has_flag()
}

fn windows_gpus(root: &Root) -> Option<Problem> {
    root.dev("dxg").exists().then(|| {
        Problem::note(
            "GPUs are not listed under WSL2, where Windows keeps their drivers and Linux has only /dev/dxg",
            "start programs without devagent here",
        )
    })
}

fn from_sysinfo() -> (Option<String>, Option<u64>) {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    (System::host_name().ok(), system.ok().map(|system| system.total_memory()).filter(|&bytes| bytes > 0))
}

fn hostname(root: &Root) -> Option<String> {
    // A host's procfs that is mounted in a container still gives the container's name.
    let file = || root.at("/etc/hostname").text();
    let first = if root.is_host() { None } else { file() };
    first.or_else(|| root.proc("sys/kernel/hostname").text())
}

fn memory(root: &Root) -> Option<u64> {
    let meminfo = root.proc("meminfo").contents().ok()?;
    text::field(&meminfo, ':', "MemTotal")?.strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
}

fn with_cpus(node: Node, cpus: &Cpus<'_>) -> Node {
    let (sockets, cores) = (cpus.sockets(), cpus.cores());
    let count = |groups: &[CpuList]| u32::try_from(groups.len()).ok().filter(|&count| count > 0);
    Node {
        sockets: count(&sockets),
        cores: count(&cores),
        cpus: Some(cpus.online.len()).filter(|&count| count > 0),
        threads_per_core: cores.iter().map(CpuList::len).max(),
        socket_cpus: sockets,
        ..node
    }
}
