//! One card, from `/proc/driver/nvidia` and from NVML's answer.

use std::io::ErrorKind;

use crate::family::nvidia::report::{NvmlGpu, Query};
use crate::family::nvidia::{labels, warnings};
use crate::family::rules::Scan;
use crate::family::serial;
use crate::kernel::{node, pci};
use crate::model::device::{Device, LinkKind, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Vendor};
use crate::model::health::Health;
use crate::model::inventory::Inventory;
use crate::model::pci::PciAddress;
use crate::model::problem::Problem;
use crate::root::{Entry, Root};
use crate::text;

pub(super) const DRIVER: &str = "nvidia";
/// The oldest branch of the driver that is supported.
pub const OLDEST_DRIVER: u32 = 470;

pub(super) const SPEC: FamilySpec = FamilySpec {
    selector_words: &["nvidia"],
    node_folders: &["/dev/nvidia-caps", "/dev/nvidia-caps-imex-channels"],
    slurm_env_flag: Some("nvidia_gpu_env"),
    is_plain_gpu: true,
    dra_driver: Some("gpu.nvidia.com"),
    ..FamilySpec::new(
        Family::Nvidia,
        Kind::Gpu,
        Some(Vendor::Nvidia),
        DeviceRole::Gpu,
    )
};

/// Whether the driver has the card and lets it be opened.
pub(super) fn is_driven(card: &Device) -> bool {
    card.family == Family::Nvidia && card.sysfs.is_some()
}

pub(super) fn driven_devices(inventory: &Inventory) -> impl Iterator<Item = &Device> {
    inventory.devices.iter().filter(|device| is_driven(device))
}

/// Whether any GPU is under the driver, so that NVML has something to say.
pub fn is_present(inventory: &Inventory) -> bool {
    inventory.devices.iter().any(is_driven)
}

/// Whether the device is under a driver that is older than [`OLDEST_DRIVER`].
pub fn has_unsupported_driver(device: &Device) -> bool {
    let version = device.driver_version.as_deref().unwrap_or_default();
    let Some((branch, _)) = version.split_once('.') else {
        return false;
    };
    is_driven(device)
        && branch
            .parse()
            .is_ok_and(|branch: u32| branch < OLDEST_DRIVER)
}

/// A read of this file wakes the card.
pub(super) fn information_file(root: &Root, address: PciAddress) -> Entry<'_> {
    root.proc(format_args!("driver/nvidia/gpus/{address}/information"))
}

pub(super) fn from_procfs(scan: &Scan<'_>, function: &pci::Function<'_>) -> Device {
    let mut card = scan.pci.gpu(&SPEC, function);
    if card.is_set_aside() {
        return card;
    }
    if card.driver.as_deref() != Some(DRIVER) {
        card.set_health(pci::health_without_driver(&card, &[DRIVER]));
        return card;
    }
    if card.driver_version.is_none() {
        card.driver_version = version_in_banner(scan.root);
    }

    let kept = scan
        .nvml
        .and_then(|report| report.kept_information.get(&function.address));
    let information = match kept {
        Some(information) => information.clone(),
        None => read_information(&information_file(scan.root, function.address), &mut card),
    };
    merge_information(&mut card, &information);

    if known_field(&information, "GPU Excluded") == Some("Yes") {
        card.set_health(Health::incomplete(
            "the driver excludes it (NVreg_ExcludedGpus)",
            "the driver is loaded without that",
        ));
    } else {
        card.sysfs = Some(function.directory.path().to_owned());
    }
    card
}

/// The banner is like `NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.90.07  Fri May 31 …`.
fn version_in_banner(root: &Root) -> Option<String> {
    let banner = root.proc("driver/nvidia/version").text()?;
    let version = banner.split_whitespace().find(|word| is_version(word))?;
    Some(version.to_owned())
}

fn is_version(word: &str) -> bool {
    word.contains('.')
        && word
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.')
}

/// A file that cannot be read counts as empty, and the card gets a note on it.
fn read_information(file: &Entry<'_>, card: &mut Device) -> String {
    match file.read() {
        Ok(information) => information,
        // A card that the driver has not started yet has no such file. The card's health says so.
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        Err(error) => {
            let problem = format!("cannot read {}: {error}", file.path());
            card.notes.push(Problem::note(problem, "read `dmesg`"));
            String::new()
        }
    }
}

fn merge_information(card: &mut Device, information: &str) {
    card.model = known_field(information, "Model").map(str::to_owned);
    card.vitals.vbios_version = known_field(information, "Video BIOS").map(str::to_owned);
    card.vitals.firmware_version = known_field(information, "GPU Firmware")
        .filter(|version| *version != "N/A")
        .map(str::to_owned);
    card.uuid = known_field(information, "GPU UUID")
        .filter(|uuid| is_uuid(uuid))
        .map(str::to_owned);
    card.procfs_uuid.clone_from(&card.uuid);

    if let Some(minor) = known_field(information, "Device Minor")
        && let Ok(minor) = minor.parse()
    {
        card.numbers.insert(Numbering::Minor, minor);
    }
}

/// For a value that it does not know yet, the driver writes question marks or `Unknown`.
fn known_field<'a>(information: &'a str, key: &str) -> Option<&'a str> {
    let value = text::field(information, ':', key)?;
    if value.is_empty() || value == "Unknown" || value.contains('?') {
        return None;
    }
    Some(value)
}

fn is_uuid(text: &str) -> bool {
    text.len() > 4
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-/".contains(&byte))
}

/// NVML's values replace those from procfs, where NVML has them.
pub(super) fn merge_answer(root: &Root, card: &mut Device, nvml_index: u32, gpu: &NvmlGpu) {
    card.numbers.insert(Numbering::NvmlIndex, nvml_index);
    if let Some(minor) = gpu.minor {
        card.numbers.insert(Numbering::Minor, minor);
    }
    if let Some(uuid) = &gpu.uuid
        && is_uuid(uuid)
    {
        card.uuid = Some(uuid.clone());
    }
    card.serial = gpu.serial.as_deref().and_then(serial::parse);
    if let Some(name) = &gpu.name
        && !name.is_empty()
    {
        card.model = Some(name.clone());
    }

    card.vitals.shares_host_memory = gpu.shares_host_memory;
    card.memory_bytes = if gpu.shares_host_memory {
        node::memory_from_files(root)
    } else {
        gpu.memory_bytes
    };
    card.compute_capability = gpu
        .compute_capability
        .map(|(major, minor)| format!("{major}.{minor}"));
    card.architecture = gpu
        .compute_capability
        .map(|(major, minor)| format!("sm_{major}{minor}"));
    card.links.clone_from(&gpu.links);
    card.vitals.live_links = live_links(gpu);
    card.vitals.slowdown = slowdown_cause(gpu).map(str::to_owned);
    card.vitals.settings.power_limit_watts = gpu.power_limit_watts;
    warnings::add_to_card(card, gpu);

    card.set_vendor_fact(labels::CUDA_VERSION, gpu.cuda_version.as_ref());
    card.set_vendor_fact(labels::CLIQUE, gpu.clique.as_ref());
    if gpu.is_mig_capable {
        card.set_vendor_fact(labels::MIG_CAPABLE, Some(true));
    }
}

fn slowdown_cause(gpu: &NvmlGpu) -> Option<&'static str> {
    if gpu.power_brake {
        Some("the hardware power brake")
    } else if gpu.hardware_slowdown {
        Some("the board's protection against heat or too much power")
    } else {
        None
    }
}

/// How many of the card's NVLinks are up, where that is known.
fn live_links(gpu: &NvmlGpu) -> Option<u32> {
    if gpu.pci.is_none() || gpu.mig.is_some() || gpu.has_failed(Query::Links) {
        return None;
    }
    if let Ok(count @ 1..) = u32::try_from(gpu.links_up) {
        return Some(count);
    }

    // A recording by devagent's first release has no count, but only the peers.
    let mut switched = 0;
    let mut direct = 0;
    for link in &gpu.links {
        if link.kind == LinkKind::NvSwitch {
            // Through a switch, each link leads to every peer.
            switched = link.count.max(switched);
        } else {
            direct += link.count;
        }
    }
    Some(switched + direct)
}
