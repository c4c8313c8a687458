//! Lists the GPUs: finds the cards, gives each its answer from NVML, and divides those in MIG mode.

use itertools::Itertools;

use crate::family::nvidia::card::{self, DRIVER, is_driven};
use crate::family::nvidia::health::{self, Evidence};
use crate::family::nvidia::libraries::Libraries;
use crate::family::nvidia::report::{self, GpuProcess, NvmlGpu, NvmlReport};
use crate::family::nvidia::{mig, mounts, nodes, peer_memory, warnings};
use crate::family::rules::{Scan, process_holder};
use crate::kernel::pci;
use crate::model::device::{Device, Numbering};
use crate::model::form::DeviceForm;
use crate::model::holder::Holder;
use crate::model::mount::Extras;
use crate::model::settings::Settings;
use crate::root::Root;

const VENDOR: u16 = 0x10de;
const VGA_CLASS: u32 = 0x0300;
const CONTROLLER_3D_CLASS: u32 = 0x0302;

/// What NVML has said of one card.
#[derive(Clone, Copy)]
struct Answer<'a> {
    nvml_index: u32,
    gpu: &'a NvmlGpu,
}

/// What all cards under the driver have in common.
#[derive(Default)]
struct Installation {
    mismatched_libcuda: Option<String>,
    extras: Extras,
    shared_nodes: Vec<String>,
    settings: Settings,
}

impl Installation {
    fn read(root: &Root, cards: &[Device]) -> Self {
        let mut installation = Self::default();

        let driver_version = cards
            .iter()
            .filter(|card| is_driven(card))
            .find_map(|card| card.driver_version.as_deref());
        if let Some(version) = driver_version {
            installation.mismatched_libcuda = Libraries::find(root, version).mismatched_version;
            installation.extras = mounts::extras(root);
            installation.settings = peer_memory::read(root);
        }

        installation.shared_nodes = nodes::shared_nodes(root);
        installation
    }

    fn add_to(&self, card: &mut Device) {
        if let Some(minor) = card.number(Numbering::Minor) {
            card.nodes.push(format!("/dev/nvidia{minor}"));
        }
        card.shared_nodes.clone_from(&self.shared_nodes);
        card.policy.extras = self.extras.clone();
        card.vitals.settings.has_peer_memory = self.settings.has_peer_memory;
        card.vitals.settings.has_dma_buf = self.settings.has_dma_buf;
    }
}

pub(super) fn discover(scan: &Scan<'_>) -> Vec<Device> {
    let functions = scan.pci.find(VENDOR, &[DRIVER], is_gpu);
    if functions.is_empty() {
        return Vec::new();
    }

    let report: Option<NvmlReport> = match scan.nvml {
        Some(report) => Some(report.clone()),
        None => scan.recording.section(report::SECTION),
    };
    let cards = functions
        .iter()
        .map(|function| card::from_procfs(scan, function))
        .collect_vec();
    let answers = match_answers(report.as_ref(), &cards);
    let installation = Installation::read(scan.root, &cards);

    let mut devices = Vec::new();
    for (mut card, answer) in cards.into_iter().zip(answers) {
        if let Some(answer) = answer {
            card::merge_answer(scan.root, &mut card, answer.nvml_index, answer.gpu);
        }
        let gpu = answer.map(|answer| answer.gpu);

        if is_driven(&card) {
            installation.add_to(&mut card);
            let evidence = Evidence {
                report: report.as_ref(),
                gpu,
                mismatched_libcuda: installation.mismatched_libcuda.as_deref(),
            };
            health::assess(scan.root, &mut card, &evidence);
        }
        if gpu.is_some_and(|gpu| gpu.hosts_vgpus) {
            card.set_aside(
                DeviceForm::VirtualHost,
                "it hosts vGPUs for virtual machines, and runs no job itself",
            );
        }

        for mut device in mig::divide(scan.root, card, gpu) {
            if let Some(gpu) = gpu {
                device.processes = holders(scan.root, &device, &gpu.processes);
                warnings::add_to_device(&mut device, gpu);
            }
            devices.push(device);
        }
    }
    devices
}

/// NVSwitches have the same vendor, and the class 0x0680.
fn is_gpu(function: &pci::Function<'_>) -> bool {
    matches!(function.class(), Some(VGA_CLASS | CONTROLLER_3D_CLASS))
}

/// Returns NVML's answer for each of `cards`, in their order.
///
/// NVML gives no address for a GPU that it cannot reach. It counts in PCI order, so those answers
/// go to the cards that are left, if there are as many of each.
fn match_answers<'a>(report: Option<&'a NvmlReport>, cards: &[Device]) -> Vec<Option<Answer<'a>>> {
    let mut answers = vec![None; cards.len()];
    let Some(report) = report else { return answers };

    let mut without_address = Vec::new();
    for (nvml_index, gpu) in (0..).zip(&report.gpus) {
        let answer = Answer { nvml_index, gpu };
        if gpu.pci.is_none() {
            without_address.push(answer);
        } else if let Some(position) = cards.iter().position(|card| card.pci == gpu.pci)
            && answers[position].is_none()
        {
            answers[position] = Some(answer);
        }
    }

    let unanswered = cards
        .iter()
        .positions(is_driven)
        .filter(|&position| answers[position].is_none())
        .collect_vec();
    if unanswered.len() == without_address.len() {
        for (position, answer) in unanswered.into_iter().zip(without_address) {
            answers[position] = Some(answer);
        }
    }
    answers
}

/// Those of a card's processes that run on `device`, which is the card or one of its instances.
fn holders(root: &Root, device: &Device, processes: &[GpuProcess]) -> Vec<Holder> {
    processes
        .iter()
        .filter(|process| runs_on(process, device))
        .map(|process| process.pid)
        .unique()
        .map(|pid| process_holder(root, pid))
        .collect()
}

fn runs_on(process: &GpuProcess, device: &Device) -> bool {
    if device.partition.is_none() {
        return true;
    }
    process.gpu_instance == device.number(Numbering::GpuInstance)
        && process.compute_instance == device.number(Numbering::ComputeInstance)
}
