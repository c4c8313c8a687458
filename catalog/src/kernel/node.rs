//! The node itself: `/sys/devices/system/cpu`, memory, host name and DMI.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::kernel::cpus::Cpus;
use crate::model::cpu_list::CpuList;
use crate::model::inventory::Node;
use crate::model::problem::Problem;
use crate::root::Root;
use crate::text;

const EC2: &str = "Amazon EC2";
/// Words in the DMI vendor or product of a virtual machine.
const HYPERVISOR_NAMES: [&str; 11] = [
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

pub(crate) fn read(root: &Root) -> Node {
    let node = read_without_cpus(root);
    let cpus = Cpus::read(root);
    let sockets = cpus.sockets();
    let cores = cpus.cores();
    let bios = root.sys("class/dmi/id/bios_version").text();

    Node {
        settings_are_unrecorded: bios.is_none() && root.folder().is_none(),
        kernel: release(root),
        bios,
        governor: root
            .sys("devices/system/cpu/cpu0/cpufreq/scaling_governor")
            .text(),
        sockets: count_if_known(&sockets),
        cores: count_if_known(&cores),
        cpus: if cpus.online.is_empty() {
            None
        } else {
            Some(cpus.online.len())
        },
        threads_per_core: cores.iter().map(CpuList::len).max(),
        socket_cpus: sockets,
        ..node
    }
}

/// The kernel's release, as `uname -r` prints it.
pub(crate) fn release(root: &Root) -> Option<String> {
    root.proc("sys/kernel/osrelease").text()
}

/// The number of sockets or cores. If none were found, that number is unknown.
fn count_if_known(groups: &[CpuList]) -> Option<u32> {
    if groups.is_empty() {
        return None;
    }
    u32::try_from(groups.len()).ok()
}

pub(crate) fn read_without_cpus(root: &Root) -> Node {
    let dmi = root.sys("class/dmi/id");
    let product = dmi.join("product_name").text();
    let vendor = dmi.join("sys_vendor").text().unwrap_or_default();
    let mut node = Node {
        recorded: !root.is_live(),
        ..Node::default()
    };

    // sysinfo reads fixed paths, so it describes only this process's own machine, and a snapshot
    // cannot record what it reads.
    if root.is_host() && !root.has_read_log() {
        node.hostname = hostname_from_sysinfo();
        node.memory_bytes = memory_from_sysinfo();
    } else {
        node.hostname = hostname_from_files(root);
        node.memory_bytes = memory_from_files(root);
    }

    let product_name = product.as_deref().unwrap_or_default();
    node.is_virtual = is_virtual(root, &vendor, product_name);
    if vendor == EC2 && product_name.contains('.') {
        node.instance_type = Some(product_name.to_owned());
    }
    node.product = product;

    if root.dev("dxg").exists() {
        node.notes.push(Problem::note(
            "GPUs are not listed under WSL2, where Windows keeps their drivers and Linux has only \
             /dev/dxg",
            "start programs without devagent here",
        ));
    }
    node
}

fn is_virtual(root: &Root, vendor: &str, product: &str) -> bool {
    if vendor == EC2 {
        return !product.contains(".metal");
    }
    if HYPERVISOR_NAMES
        .iter()
        .any(|name| vendor.contains(name) || product.contains(name))
    {
        return true;
    }

    // A hypervisor can pass the host's DMI on, but x86 has a flag that shows it.
    has_hypervisor_flag(root)
}

fn has_hypervisor_flag(root: &Root) -> bool {
    // The first CPU's flags are in the first page.
    let Ok(head) = root.proc("cpuinfo").head(4096) else {
        return false;
    };
    String::from_utf8_lossy(&head)
        .lines()
        .filter(|line| line.starts_with("flags"))
        .flat_map(str::split_whitespace)
        .any(|flag| flag == "hypervisor")
}

fn hostname_from_sysinfo() -> Option<String> {
    match System::host_name() {
        Ok(hostname) => Some(hostname),
        Err(error) => {
            tracing::debug!("cannot read the host name: {error}");
            None
        }
    }
}

fn memory_from_sysinfo() -> Option<u64> {
    let only_ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    match System::new_with_specifics(only_ram) {
        Ok(system) if system.total_memory() > 0 => Some(system.total_memory()),
        Ok(_) => None,
        Err(error) => {
            tracing::debug!("cannot read the size of the memory: {error}");
            None
        }
    }
}

fn hostname_from_files(root: &Root) -> Option<String> {
    // A host's procfs that is mounted in a container still gives the container's name.
    if !root.is_host()
        && let Some(hostname) = root.at("/etc/hostname").text()
    {
        return Some(hostname);
    }
    root.proc("sys/kernel/hostname").text()
}

pub(crate) fn memory_from_files(root: &Root) -> Option<u64> {
    let meminfo = root.proc("meminfo").contents().ok()?;
    let total = text::field(&meminfo, ':', "MemTotal")?;
    let kibibytes: u64 = total.strip_suffix(" kB")?.parse().ok()?;
    kibibytes.checked_mul(1024)
}
