//! One card, from `/proc/driver/nvidia` and from NVML's answer.

use itertools::Itertools;

use crate::family::nvidia::labels;
use crate::family::nvidia::report::{NvmlGpu, NvmlReport, Query};
use crate::family::rules::Scan;
use crate::kernel::pci;
use crate::model::device::{Device, LinkKind, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Vendor};
use crate::model::health::Health;
use crate::model::problem::Problem;
use crate::root::Root;
use crate::text;

pub(super) const DRIVER: &str = "nvidia";

/// Whether the driver has the card and lets it be opened.
pub(super) fn is_driven(card: &Device) -> bool {
    card.family == Family::Nvidia && card.sysfs.is_some()
}

pub(super) fn from_procfs(scan: &Scan<'_>, function: &pci::Function<'_>) -> Device {
    let mut card = scan.pci.gpu(&SPEC, function);
    if card.is_set_aside() {
        return card;
    }
    if card.driver.as_deref() != Some(DRIVER) {
        card.set_health(pci::unclaimed(&card, &[DRIVER]));
        return card;
    }
    card.driver_version = card.driver_version.take().or_else(|| banner_version(scan.root));
    let file = scan.root.proc(format_args!("driver/nvidia/gpus/{}/information", function.address));
    let information = file.read().unwrap_or_else(|error| {
        // A card that the driver has not started yet has no such file, which its health tells.
        if error.kind() != std::io::ErrorKind::NotFound {
            card.notes.push(Problem::note(format!("cannot read {}: {error}", file.path()), "read `dmesg`"));
        }
        String::new()
    });
    // What the driver does not know yet is question marks, or `Unknown`.
    let field = |key: &str| {
        text::field(&information, ':', key).filter(|value| !["", "Unknown"].contains(value) && !value.contains('?'))
    };
    card.model = field("Model").map(str::to_owned);
    card.vitals.vbios_version = field("Video BIOS").map(str::to_owned);
    card.vitals.firmware_version = field("GPU Firmware").filter(|version| *version != "N/A").map(str::to_owned);
    card.uuid = field("GPU UUID").filter(|uuid| is_uuid(uuid)).map(str::to_owned);
    card.numbers
        .extend(field("Device Minor").and_then(|minor| minor.parse().ok()).map(|minor| (Numbering::Minor, minor)));
    if field("GPU Excluded") == Some("Yes") {
        card.set_health(Health::incomplete(
            "the driver excludes it (NVreg_ExcludedGpus)",
            "the driver is loaded without that",
        ));
    } else {
        card.sysfs = Some(function.directory.path().to_owned());
    }
    card
}

fn is_uuid(text: &str) -> bool {
    text.len() > 4 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-/".contains(&byte))
}

/// `NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.90.07  Fri May 31 …`
fn banner_version(root: &Root) -> Option<String> {
    let is_version = |word: &&str| word.contains('.') && word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    root.proc("driver/nvidia/version").text()?.split_whitespace().find(is_version).map(str::to_owned)
}

/// The position of each card that NVML answered for, with its NVML index and the answer.
///
/// NVML gives no address for a GPU that it cannot reach. It counts in PCI order, so those answers go to the cards that
/// are left, if the numbers agree.
pub(super) fn match_answers<'a>(report: &'a NvmlReport, cards: &[Device]) -> Vec<(usize, u32, &'a NvmlGpu)> {
    let (placed, unplaced): (Vec<_>, Vec<_>) = (0..).zip(&report.gpus).partition(|(_, gpu)| gpu.pci.is_some());
    let card_of = |gpu: &NvmlGpu| cards.iter().position(|card| card.pci == gpu.pci);
    let mut answers = placed.into_iter().filter_map(|(index, gpu)| Some((card_of(gpu)?, index, gpu))).collect_vec();
    let left =
        cards.iter().positions(is_driven).filter(|card| answers.iter().all(|(other, ..)| other != card)).collect_vec();
    if left.len() == unplaced.len() {
        answers.extend(left.into_iter().zip(unplaced).map(|(card, (index, gpu))| (card, index, gpu)));
    }
    answers
}

pub(super) fn merge(card: &mut Device, index: u32, gpu: &NvmlGpu) {
    card.numbers.insert(Numbering::NvmlIndex, index);
    card.numbers.extend(gpu.minor.map(|minor| (Numbering::Minor, minor)));
    card.uuid = gpu.uuid.clone().filter(|uuid| is_uuid(uuid)).or(card.uuid.take());
    card.model = gpu.name.clone().filter(|name| !name.is_empty()).or(card.model.take());
    card.memory_bytes = gpu.memory_bytes;
    card.compute_capability = gpu.compute_capability.map(|(major, minor)| format!("{major}.{minor}"));
    card.architecture = gpu.compute_capability.map(|(major, minor)| format!("sm_{major}{minor}"));
    card.links.clone_from(&gpu.links);
    card.note_vendor_fact(labels::CUDA_VERSION, gpu.cuda_version.as_ref());
    card.note_vendor_fact(labels::MIG_CAPABLE, gpu.is_mig_capable.then_some(true));
    card.note_vendor_fact(labels::CLIQUE, gpu.clique.as_ref());
    card.vitals.live_links = live_links(gpu);
    let causes = [
        (gpu.power_brake, "the hardware power brake"),
        (gpu.hardware_slowdown, "the board's protection against heat or too much power"),
    ];
    card.vitals.slowdown = causes.into_iter().find(|(is_on, _)| *is_on).map(|(_, cause)| cause.to_owned());
}

/// A recording of the first release has only the peers. Through a switch, each link leads to every peer.
fn live_links(gpu: &NvmlGpu) -> Option<u32> {
    let (switched, direct): (Vec<_>, Vec<_>) = gpu.links.iter().partition(|link| link.kind == LinkKind::NvSwitch);
    let to_peers =
        switched.iter().map(|link| link.count).max().unwrap_or(0) + direct.iter().map(|link| link.count).sum::<u32>();
    let is_known = gpu.pci.is_some() && gpu.mig.is_none() && !gpu.failed.contains_key(&Query::Links);
    is_known.then(|| u32::try_from(gpu.links_up).ok().filter(|&count| count > 0).unwrap_or(to_peers))
}

pub(super) fn shared_nodes(root: &Root) -> Vec<String> {
    let optional = Some(root.dev("nvidia-uvm-tools")).filter(|node| node.exists());
    [root.dev("nvidiactl"), root.dev("nvidia-uvm")].into_iter().chain(optional).map(|node| node.into_path()).collect()
}

pub(super) const SPEC: FamilySpec = FamilySpec {
    selector_words: &["nvidia"],
    node_folders: &["/dev/nvidia-caps", "/dev/nvidia-caps-imex-channels"],
    slurm_env_flag: Some("nvidia_gpu_env"),
    is_plain_gpu: true,
    dra_driver: Some("gpu.nvidia.com"),
    ..FamilySpec::new(Family::Nvidia, Kind::Gpu, Some(Vendor::Nvidia), DeviceRole::Gpu)
};
