//! Lists the GPUs: each card's PCI function, joined with its agents in KFD's topology.

mod names;

use std::io::ErrorKind;

use itertools::Itertools;

use self::names::Names;
use crate::family::amd::kfd::{Agent, Topology};
use crate::family::amd::labels;
use crate::family::rules::Scan;
use crate::family::serial;
use crate::kernel::{drm, pci};
use crate::model::device::{Device, DeviceId, Link, LinkKind, Numbering, Partition, Peer};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Vendor};
use crate::model::form::DeviceForm;
use crate::model::health::Health;
use crate::model::pci::PciAddress;
use crate::model::problem::Problem;
use crate::root::{Entry, Root};

const DRIVER: &str = "amdgpu";
const VENDOR: u16 = 0x1002;
/// The vendor id of AMD's CPUs and their other functions.
const CPU_VENDOR: u16 = 0x1022;

const VGA_CLASS: u32 = 0x0300;
const OTHER_DISPLAY_CLASS: u32 = 0x0380;
const ACCELERATOR_CLASS: u32 = 0x1200;

/// The device ids of the Rage XL, the Radeon 7000 and the ES1000, which are the displays of older
/// BMCs.
const BMC_DISPLAYS: [u16; 3] = [0x4752, 0x5159, 0x515e];

/// The graphics of Ryzen and Athlon CPUs.
const INTEGRATED_TARGETS: [&str; 13] = [
    "gfx801", "gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103",
    "gfx1150", "gfx1151", "gfx1152", "gfx1153",
];

pub(super) const SPEC: FamilySpec = FamilySpec {
    selector_words: &["amd"],
    node_folders: &["/dev/dri"],
    udev_subsystems: &["drm", "kfd"],
    slurm_env_flag: Some("amd_gpu_env"),
    dra_driver: Some("gpu.amd.com"),
    ..FamilySpec::new(Family::Amd, Kind::Gpu, Some(Vendor::Amd), DeviceRole::Gpu)
};

/// A card's partition modes, such as `CPX` for compute and `NPS4` for memory.
struct PartitionModes {
    compute: Option<String>,
    memory: Option<String>,
}

impl PartitionModes {
    fn read(directory: &Entry<'_>) -> Self {
        Self {
            compute: directory.join("current_compute_partition").text(),
            memory: directory.join("current_memory_partition").text(),
        }
    }

    fn divides_card(&self) -> bool {
        matches!(self.compute.as_deref(), Some("DPX" | "TPX" | "QPX" | "CPX"))
    }

    /// A name such as `cpx_nps4`.
    fn profile(&self) -> Option<String> {
        let compute = self.compute.as_ref()?;
        let memory = self.memory.as_ref()?;
        Some(format!("{compute}_{memory}").to_ascii_lowercase())
    }
}

pub(super) fn discover(scan: &Scan<'_>) -> Vec<Device> {
    let functions = scan.pci.find(VENDOR, &[DRIVER], is_gpu);
    if functions.is_empty() {
        return Vec::new();
    }
    let addresses = functions
        .iter()
        .map(|function| function.address)
        .collect_vec();
    let topology = Topology::read(scan.root, &addresses);

    let names = Names::default();
    let mut devices = Vec::new();
    for function in &functions {
        for mut device in describe(scan, &topology, function) {
            if device.form.is_none() && is_integrated(scan, function, &device) {
                device.form = Some(DeviceForm::Integrated);
                count_shared_memory(&function.directory, &mut device);
            }
            if is_named_after_chip(&device)
                && let Some(name) = names.find(scan, function)
            {
                device.show_model(name);
            }
            devices.push(device);
        }
    }

    drop_duplicate_uuids(&mut devices);
    devices
}

/// No card under the radeon driver can compute.
fn is_gpu(function: &pci::Function<'_>) -> bool {
    matches!(
        function.class(),
        Some(VGA_CLASS | OTHER_DISPLAY_CLASS | ACCELERATOR_CLASS)
    ) && !is_bmc_display(function)
        && function.driver().as_deref() != Some("radeon")
}

fn is_bmc_display(function: &pci::Function<'_>) -> bool {
    function
        .id()
        .is_some_and(|id| BMC_DISPLAYS.contains(&id.device))
}

/// Whether the device is a CPU's graphics. An MI300A is part of its CPU too, but is a real card.
fn is_integrated(scan: &Scan<'_>, function: &pci::Function<'_>, device: &Device) -> bool {
    if let Some(target) = device.architecture.as_deref() {
        if INTEGRATED_TARGETS.contains(&target) {
            return true;
        }
        if target.starts_with("gfx9") {
            return false;
        }
    }
    function.class() != Some(ACCELERATOR_CLASS) && shares_slot_with_cpu(scan, function.address)
}

/// A CPU's graphics shares its slot with that CPU's security processor and USB controllers.
fn shares_slot_with_cpu(scan: &Scan<'_>, address: PciAddress) -> bool {
    [2, 3].into_iter().any(|function| {
        let sibling = scan.pci.function(PciAddress {
            function,
            ..address
        });
        sibling.vendor() == Some(CPU_VENDOR)
    })
}

/// A CPU's graphics works in its VRAM, which the firmware sets aside, and in the part of the
/// machine's memory that the driver calls GTT. KFD gives one or the other, depending on the kernel.
fn count_shared_memory(directory: &Entry<'_>, device: &mut Device) {
    if device.memory_bytes.is_some()
        && let Some(vram) = total_vram(directory)
        && let Some(gtt) = directory.join("mem_info_gtt_total").parse()
    {
        device.show_memory(vram.saturating_add(gtt));
    }
}

fn is_named_after_chip(device: &Device) -> bool {
    device.model.is_some() && device.model == device.architecture
}

/// Older kernels give every partition of a card the same UUID, which then selects none of them.
fn drop_duplicate_uuids(devices: &mut [Device]) {
    let duplicates = devices
        .iter()
        .filter_map(|device| device.uuid.clone())
        .duplicates()
        .collect_vec();
    for device in devices {
        if device
            .uuid
            .as_ref()
            .is_some_and(|uuid| duplicates.contains(uuid))
        {
            device.uuid = None;
        }
    }
}

/// Returns the partitions of a card that is divided, and any other card as one device.
fn describe(scan: &Scan<'_>, topology: &Topology<'_>, function: &pci::Function<'_>) -> Vec<Device> {
    let mut card = scan.pci.gpu(&SPEC, function);
    if card.is_set_aside() {
        return vec![card];
    }
    if card.driver.as_deref() != Some(DRIVER) {
        if function.has_virtual_functions() {
            card.set_aside(
                DeviceForm::VirtualHost,
                "it is divided into virtual functions",
            );
        } else {
            card.set_health(pci::health_without_driver(&card, &[DRIVER]));
        }
        return vec![card];
    }

    let directory = &function.directory;
    card.model = directory.join("product_name").text();
    card.serial = read_serial(directory);
    card.sysfs = Some(directory.path().to_owned());
    card.shared_nodes.push(scan.root.dev("kfd").into_path());

    let agents = topology.agents_of(function.address);
    let Some(first_agent) = agents.first() else {
        describe_without_agent(scan.root, topology, directory, &mut card);
        return vec![card];
    };
    card.links = topology
        .xgmi_peers(first_agent)
        .into_iter()
        .map(xgmi_link)
        .collect();

    let modes = PartitionModes::read(directory);
    note_label_facts(scan.root, directory, &modes, &mut card);

    if agents.len() == 1 && !modes.divides_card() {
        describe_agent(scan.root, first_agent, &mut card);
        if card.memory_bytes.is_none() {
            card.memory_bytes = total_vram(directory);
        }
        return vec![card];
    }
    agents
        .iter()
        .map(|agent| describe_partition(scan.root, &card, agent, &modes))
        .collect()
}

/// Only server cards have a board's serial, and the chip's id stands in on the others. The driver
/// has both in memory, so neither read wakes the card.
fn read_serial(directory: &Entry<'_>) -> Option<String> {
    let of_board = match directory.join("serial_number").read() {
        Ok(text) => serial::parse(&text),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        // With the chip's id for this one scan, the card would pass for another.
        Err(error) => {
            tracing::debug!("cannot read the serial of {}: {error}", directory.path());
            return None;
        }
    };
    of_board.or_else(|| serial::parse(&directory.join("unique_id").text()?))
}

/// Fills in what is known of a card that KFD's topology does not show.
fn describe_without_agent(
    root: &Root,
    topology: &Topology<'_>,
    directory: &Entry<'_>,
    card: &mut Device,
) {
    drm::attach(root, card, &directory.join("drm"));

    if topology.has_hidden_nodes {
        card.notes.push(Problem::note(
            "this process's device cgroup hides its KFD facts",
            "ask an agent, or run outside the job",
        ));
    } else {
        // KFD skips some small cards, and only their size tells that they are display adapters.
        card.memory_bytes = total_vram(directory);
        card.set_health(Health::incomplete(
            "KFD's topology has no readable node for it",
            "KFD lists it",
        ));
    }
}

fn total_vram(directory: &Entry<'_>) -> Option<u64> {
    directory.join("mem_info_vram_total").parse()
}

fn xgmi_link(peer: PciAddress) -> Link {
    Link {
        kind: LinkKind::Xgmi,
        to: Peer::Pci(peer),
        count: 1,
    }
}

fn note_label_facts(root: &Root, directory: &Entry<'_>, modes: &PartitionModes, card: &mut Device) {
    let source_version = root.sys("module/amdgpu/srcversion").text();
    let can_divide_compute = directory.join("available_compute_partition").exists();
    let can_divide_memory = directory.join("available_memory_partition").exists();

    card.set_vendor_fact(labels::PARTITIONING, modes.profile());
    card.set_vendor_fact(labels::SOURCE_VERSION, source_version);
    card.set_vendor_fact(labels::CAN_DIVIDE_COMPUTE, Some(can_divide_compute));
    card.set_vendor_fact(labels::CAN_DIVIDE_MEMORY, Some(can_divide_memory));
}

fn describe_partition(
    root: &Root,
    card: &Device,
    agent: &Agent<'_>,
    modes: &PartitionModes,
) -> Device {
    let mut device = card.clone();
    device.id = DeviceId::new(
        Kind::Gpu,
        format_args!("{} p{}", agent.address, agent.partition),
    );
    device.partition = Some(Partition {
        index: agent.partition,
        profile: modes.profile(),
    });
    describe_agent(root, agent, &mut device);
    device
}

fn describe_agent(root: &Root, agent: &Agent<'_>, device: &mut Device) {
    device.architecture = agent.target();
    if device.model.is_none() {
        device.model = agent.target();
    }
    device.uuid = agent.unique_id.map(|id| format!("GPU-{id:016x}"));
    device.memory_bytes = agent.memory_bytes();
    device.set_vendor_fact(labels::SIMD_COUNT, agent.simd_count);
    device.set_vendor_fact(labels::CU_COUNT, agent.compute_units());

    device.numbers.insert(Numbering::KfdNode, agent.node);
    if let Some(gpu_id) = agent.gpu_id() {
        device.numbers.insert(Numbering::KfdGpuId, gpu_id);
    }

    let minor = agent.render_minor;
    let drm_folder = root.sys(format_args!("class/drm/renderD{minor}/device/drm"));
    if !drm::attach(root, device, &drm_folder) {
        let render_node = root.dev(format_args!("dri/renderD{minor}"));
        device.numbers.insert(Numbering::Render, minor);
        device.nodes.insert(0, render_node.into_path());
    }
}
