//! AMD GPUs under amdgpu. KFD says which GPUs and partitions are real; spare render nodes exist beside them.

mod kfd;
mod labels;
mod ras;
mod readings;

use itertools::Itertools;

use self::kfd::{Agent, Topology};
use crate::family::environment::{Environment, Inherited, Site, View, Visibility, pick};
use crate::family::rules::{Labelling, Labels, Rules, Sampling, Scan, process_holder};
use crate::kernel::{drm, pci};
use crate::model::device::{Device, DeviceId, Link, LinkKind, Numbering, Partition, Peer};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Tenancy, Vendor};
use crate::model::form::DeviceForm;
use crate::model::health::Health;
use crate::model::pci::PciAddress;
use crate::model::problem::Problem;
use crate::model::sample::Sample;
use crate::root::{Entry, Root};

const VENDOR: u16 = 0x1002;
/// The vendor id of AMD's CPUs and their other functions.
const CPU_VENDOR: u16 = 0x1022;
const ACCELERATOR_CLASS: u32 = 0x1200;
/// The graphics of Ryzen and Athlon CPUs.
const INTEGRATED_TARGETS: [&str; 13] = [
    "gfx801", "gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx1150",
    "gfx1151", "gfx1152", "gfx1153",
];
const DRIVER: &str = "amdgpu";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
/// Each of these selects among the GPUs that ROCr left. HIP reads the second only without the first.
const STACKED: [&str; 3] = [HIP, "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

const SPEC: FamilySpec = FamilySpec {
    selector_words: &["amd"],
    node_folders: &["/dev/dri"],
    udev_subsystems: &["drm", "kfd"],
    slurm_env_flag: Some("amd_gpu_env"),
    dra_driver: Some("gpu.amd.com"),
    ..FamilySpec::new(Family::Amd, Kind::Gpu, Some(Vendor::Amd), DeviceRole::Gpu)
};

pub(super) struct Amd;

impl Rules for Amd {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let functions = scan.pci.find(VENDOR, &[DRIVER], is_gpu);
        if functions.is_empty() {
            return Vec::new();
        }
        let topology =
            Topology::read(scan.root, |address| functions.iter().any(|function| function.address == address));
        let mut devices = Vec::new();
        for function in &functions {
            for mut device in describe(scan, &topology, function) {
                if device.form.is_none() && is_integrated(scan, function, &device) {
                    device.form = Some(DeviceForm::Integrated);
                }
                devices.push(device);
            }
        }
        // Older kernels give every partition of a card the same UUID, which then selects none of them.
        for uuid in devices.iter().filter_map(|device| device.uuid.clone()).duplicates().collect_vec() {
            for device in &mut devices {
                device.uuid.take_if(|own| *own == uuid);
            }
        }
        devices
    }

    fn check(&self, directory: &Entry<'_>, _device: &mut Device) -> Option<Health> {
        Some(ras::check(directory))
    }

    fn read_vitals(&self, directory: &Entry<'_>, device: &mut Device) {
        device.vitals.vbios_version = directory.join("vbios_version").text();
        device.vitals.live_links =
            device.number(Numbering::KfdNode).map(|_| device.links.iter().map(|link| link.count).sum());
    }

    fn find_users(&self, root: &Root, devices: &mut [Device]) {
        let mut gpus = devices.iter_mut().filter(|device| device.family == Family::Amd).peekable();
        let users = if gpus.peek().is_some() { kfd::users(root) } else { Vec::new() };
        for gpu in gpus {
            let own = users.iter().filter(|&&(_, gpu_id)| Some(gpu_id) == gpu.number(Numbering::KfdGpuId));
            gpu.processes = own.map(|&(pid, _)| process_holder(root, pid)).collect();
        }
    }

    fn anonymise(&self, file_name: &str, text: &str, alias: &mut dyn FnMut(&str) -> usize) -> Option<String> {
        let line = |line: &str| match line.split_once(' ') {
            Some((key @ ("unique_id" | "hive_id"), id)) if id != "0" => format!("{key} {}\n", alias(id)),
            _ => format!("{line}\n"),
        };
        (file_name == "properties").then(|| text.lines().map(line).collect())
    }

    fn sample(&self, sampling: &Sampling<'_>, directory: &Entry<'_>, devices: &[&Device]) -> Vec<Sample> {
        readings::take(sampling, directory, devices)
    }

    fn vendor_labels(&self, labelling: &Labelling<'_>) -> Labels {
        labels::of(labelling)
    }

    fn class(&self, _device: &Device) -> String {
        "amd.com/gpu".to_owned()
    }

    fn vendor_id(&self, device: &Device) -> Option<String> {
        device.pci.filter(|_| device.partition.is_none()).map(|address| address.to_string())
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Shareable
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        device.number(Numbering::KfdNode).map(u64::from)
    }

    fn index_variable(&self) -> Option<&'static str> {
        Some(ROCR)
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        // In a container the render nodes alone decide, and the host's numbers would be wrong.
        if let Site::Container { .. } = view.site {
            return;
        }
        match view.uuids().filter(|_| !view.preferences.indices) {
            Some(uuids) => environment.set_list(ROCR, uuids),
            None => environment.set_list(ROCR, view.devices().filter_map(|device| view.index(device))),
        }
        for variable in STACKED {
            environment.unset(variable);
        }
        // Ray refuses ROCr's variable without HIP's. This also keeps HIP from reading an NVIDIA GPU's variable.
        environment.set_list(HIP, 0..view.held.len());
    }

    fn complete_indices(&self, inherited: &Inherited<'_>, environment: &mut Environment) {
        let Some(list) = inherited.variable(ROCR) else { return };
        // Slurm's copies of the list would select a second time. Any other value is the user's own choice.
        let stacked = stacked_variables(inherited);
        if stacked.clone().all(|name| inherited.variable(name).is_none_or(|other| other == list)) {
            stacked.for_each(|name| environment.unset(name));
            environment.set_list(HIP, 0..list.split_terminator(',').count());
        }
    }

    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        let rocr = inherited.variable(ROCR);
        let mut visible =
            rocr.as_ref().map_or_else(|| inherited.accessible.clone(), |list| pick(list, &inherited.accessible));
        let mut stacked = stacked_variables(inherited);
        // Slurm sets all of them to one list by default, and means that list once.
        if let Some(list) = stacked.find_map(|name| inherited.variable(name)).filter(|list| Some(list) != rocr.as_ref())
        {
            visible = pick(&list, &visible);
        }
        Some(visible.into_iter().map(Visibility::whole).collect())
    }
}

/// Beside an NVIDIA GPU, CUDA's variable is about that one.
fn stacked_variables(inherited: &Inherited<'_>) -> impl Iterator<Item = &'static str> + Clone + use<> {
    let has_nvidia = inherited.inventory.devices.iter().any(|device| device.family == Family::Nvidia);
    STACKED.into_iter().filter(move |name| !(has_nvidia && name.starts_with("CUDA")))
}

/// A CPU's graphics shares its slot with that CPU's security processor and USB controllers. An MI300A is part of its
/// CPU too, but is a real card.
fn is_integrated(scan: &Scan<'_>, function: &pci::Function<'_>, device: &Device) -> bool {
    let is_of_cpu = |number: u8| {
        scan.pci.function(PciAddress { function: number, ..function.address }).vendor() == Some(CPU_VENDOR)
    };
    match device.architecture.as_deref() {
        Some(target) if INTEGRATED_TARGETS.contains(&target) => true,
        Some(target) if target.starts_with("gfx9") => false,
        _ => function.class() != Some(ACCELERATOR_CLASS) && [2, 3].into_iter().any(is_of_cpu),
    }
}

fn is_gpu(function: &pci::Function<'_>) -> bool {
    // Rage XL, Radeon 7000 and ES1000 are the displays of older BMCs, and no card under radeon can compute.
    matches!(function.class(), Some(0x0300 | 0x0380 | ACCELERATOR_CLASS))
        && !function.id().is_some_and(|id| matches!(id.device, 0x4752 | 0x5159 | 0x515e))
        && function.driver().as_deref() != Some("radeon")
}

fn describe(scan: &Scan<'_>, topology: &Topology<'_>, function: &pci::Function<'_>) -> Vec<Device> {
    let mut card = scan.pci.gpu(&SPEC, function);
    if card.is_set_aside() {
        return vec![card];
    }
    let directory = &function.directory;
    if card.driver.as_deref() != Some(DRIVER) {
        if function.has_virtual_functions() {
            card.set_aside(DeviceForm::VirtualHost, "it is divided into virtual functions");
        } else {
            card.set_health(pci::unclaimed(&card, &[DRIVER]));
        }
        return vec![card];
    }
    card.model = directory.join("product_name").text();
    card.sysfs = Some(directory.path().to_owned());
    card.shared_nodes.push(scan.root.dev("kfd").into_path());
    let agents = topology.agents.iter().filter(|agent| agent.address == function.address).collect_vec();
    let Some(first) = agents.first() else {
        drm::attach(scan.root, &mut card, &directory.join("drm"));
        if topology.has_hidden {
            card.notes.push(Problem::note(
                "this process's device cgroup hides its KFD facts",
                "ask an agent, or run outside the job",
            ));
        } else {
            // KFD skips some small cards, and only their size tells that they are display adapters.
            card.memory_bytes = directory.join("mem_info_vram_total").parse();
            card.set_health(Health::incomplete("KFD's topology has no readable node for it", "KFD lists it"));
        }
        return vec![card];
    };
    let link = |peer: PciAddress| Link { kind: LinkKind::Xgmi, to: Peer::Pci(peer), count: 1 };
    card.links = topology.xgmi_peers(first).into_iter().map(link).collect();
    let [compute, memory] =
        ["compute", "memory"].map(|what| directory.join(format_args!("current_{what}_partition")).text());
    let is_divided =
        agents.len() > 1 || compute.as_deref().is_some_and(|mode| matches!(mode, "DPX" | "TPX" | "QPX" | "CPX"));
    let profile = compute.zip(memory).map(|(compute, memory)| format!("{compute}_{memory}").to_ascii_lowercase());
    card.note_vendor_fact(labels::PARTITIONING, profile.as_ref());
    card.note_vendor_fact(labels::SOURCE_VERSION, scan.root.sys("module/amdgpu/srcversion").text());
    for (name, what) in labels::CAN_DIVIDE.into_iter().zip(["compute", "memory"]) {
        card.note_vendor_fact(name, Some(directory.join(format_args!("available_{what}_partition")).exists()));
    }
    let part = |agent: &&Agent<'_>| {
        let mut device = card.clone();
        if is_divided {
            device.id = DeviceId::new(Kind::Gpu, format_args!("{} p{}", function.address, agent.partition));
            device.partition = Some(Partition { index: agent.partition, profile: profile.clone() });
        }
        describe_agent(scan.root, agent, &mut device);
        if !is_divided && device.memory_bytes.is_none() {
            device.memory_bytes = directory.join("mem_info_vram_total").parse();
        }
        device
    };
    agents.iter().map(part).collect()
}

fn describe_agent(root: &Root, agent: &Agent<'_>, device: &mut Device) {
    device.architecture = agent.target();
    device.model = device.model.take().or_else(|| device.architecture.clone());
    device.uuid = agent.unique_id.map(|id| format!("GPU-{id:016x}"));
    device.memory_bytes = agent.memory_bytes();
    device.note_vendor_fact(labels::SIMD_COUNT, agent.simd_count);
    device.note_vendor_fact(
        labels::CU_COUNT,
        agent.simd_count.zip(agent.simd_per_cu).and_then(|(count, each)| count.checked_div(each)),
    );
    device.numbers.insert(Numbering::KfdNode, agent.node);
    device.numbers.extend(agent.gpu_id().map(|id| (Numbering::KfdGpuId, id)));
    if !drm::attach(root, device, &root.sys(format_args!("class/drm/renderD{}/device/drm", agent.render_minor))) {
        device.numbers.insert(Numbering::Render, agent.render_minor);
        device.nodes.insert(0, root.dev(format_args!("dri/renderD{}", agent.render_minor)).into_path());
    }
}
