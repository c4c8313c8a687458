//! What an AMD card is doing: the files of its PCI function, and KFD's files for each process.
//!
//! Two files are never read: `pcie_bw` sleeps for a second, and reading `xgmi_error` clears it.

use crate::family::amd::metrics::Metrics;
use crate::family::amd::ras::{self, BlockErrors};
use crate::family::amd::throttling;
use crate::family::rules::{Sampling, complete_sum};
use crate::kernel::hwmon::Hwmon;
use crate::kernel::power::may_sleep;
use crate::model::device::{Device, Numbering};
use crate::model::form::DeviceForm;
use crate::model::sample::{Effort, ProcessUse, Sample};
use crate::root::Entry;

pub(super) fn take(
    sampling: &Sampling<'_>,
    function: &Entry<'_>,
    devices: &[&Device],
) -> Vec<Sample> {
    let Some(first) = devices.first() else {
        return Vec::new();
    };
    let card = read_card(function, first, sampling.effort);
    let kfd = sampling.root.sys("class/kfd/kfd/proc");
    let kfd_processes = if kfd.exists() {
        Some(kfd.numbered(""))
    } else {
        None
    };

    let mut samples = Vec::new();
    for (position, device) in devices.iter().enumerate() {
        let processes = match (&kfd_processes, device.number(Numbering::KfdGpuId)) {
            (Some(all), Some(gpu_id)) => Some(processes_on(gpu_id, all)),
            _ => None,
        };

        if device.partition.is_none() {
            samples.push(Sample {
                processes,
                ..card.clone()
            });
        } else {
            let is_first = position == 0;
            samples.push(Sample {
                memory_used_bytes: processes.as_deref().map(total_memory),
                processes,
                ..card.for_partition(is_first)
            });
        }
    }
    samples
}

fn read_card(function: &Entry<'_>, device: &Device, effort: Effort) -> Sample {
    let mut card = Sample {
        memory_used_bytes: read_memory_used(function, device),
        ..Sample::default()
    };

    // The driver counts the memory by itself. Each of the other reads delays the card's going to
    // sleep, so a card that nobody holds or watches is spared them.
    if effort == Effort::Cheap && may_sleep(function) {
        return card;
    }

    let hwmon = Hwmon::of(function);
    card.busy = read_busy(function);
    card.power_watts = hwmon.watts();
    card.temperature_celsius = hwmon.celsius(&["edge", "junction"]);
    card.clock_mhz = hwmon.megahertz("freq1_input");
    card.memory_clock_mhz = hwmon.megahertz("freq2_input");

    read_metrics(function, &hwmon, is_instinct(device), &mut card);
    if effort == Effort::Full {
        read_errors(function, &mut card);
    }
    card
}

/// A CPU's graphics also works in the machine's memory, which the driver calls GTT.
fn read_memory_used(function: &Entry<'_>, device: &Device) -> Option<u64> {
    let vram = function.join("mem_info_vram_used").parse();
    if device.form != Some(DeviceForm::Integrated) {
        return vram;
    }
    complete_sum([vram, function.join("mem_info_gtt_used").parse()])
}

/// Of the chips whose `gpu_metrics` is decoded, only those of Instinct cards are of this
/// generation.
fn is_instinct(device: &Device) -> bool {
    device
        .architecture
        .as_deref()
        .is_some_and(|target| target.starts_with("gfx9"))
}

fn read_metrics(function: &Entry<'_>, hwmon: &Hwmon<'_>, is_instinct: bool, card: &mut Sample) {
    let file = function.join("gpu_metrics");
    let Ok(table) = file.head(u16::MAX.into()) else {
        return;
    };
    let Some(metrics) = Metrics::decode(&table, is_instinct) else {
        return;
    };

    card.energy_joules = metrics.energy_joules;
    card.received_bytes = metrics.received_bytes;
    card.sent_bytes = metrics.sent_bytes;
    card.throttled = throttling::from_bits(&metrics, hwmon, is_instinct)
        .or_else(|| throttling::from_counters(&metrics, &file));
}

fn read_busy(function: &Entry<'_>) -> Option<f64> {
    let percent: u8 = function.join("gpu_busy_percent").parse()?;
    if percent > 100 {
        return None;
    }
    Some(f64::from(percent) / 100.0)
}

/// The processes that have memory on a GPU. A process also has a file for each GPU that it does not
/// use.
fn processes_on(gpu_id: u32, all: &[(u32, Entry<'_>)]) -> Vec<ProcessUse> {
    let mut processes = Vec::new();
    for (pid, folder) in all {
        if let Some(bytes) = folder.join(format_args!("vram_{gpu_id}")).parse::<u64>()
            && bytes > 0
        {
            processes.push(ProcessUse {
                pid: *pid,
                memory_bytes: Some(bytes),
            });
        }
    }
    processes
}

fn total_memory(processes: &[ProcessUse]) -> u64 {
    processes
        .iter()
        .filter_map(|process| process.memory_bytes)
        .fold(0, u64::saturating_add)
}

fn read_errors(function: &Entry<'_>, card: &mut Sample) {
    if let Some(replays) = function.join("pcie_replay_count").parse() {
        card.errors.insert("pcie_replays".to_owned(), replays);
    }

    for file in function.join("ras").list() {
        if ras::block_of(&file).is_none() {
            continue;
        }
        let Some(text) = file.text() else { continue };

        let errors = BlockErrors::parse(&text);
        for (name, count) in [
            ("ecc_corrected", errors.corrected),
            ("ecc_uncorrected", errors.uncorrected),
            ("ecc_deferred", errors.deferred),
        ] {
            if let Some(count) = count {
                let total = card.errors.entry(name.to_owned()).or_default();
                *total = total.saturating_add(count);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::Root;
    use crate::root::tree::{Item, Tree};
    use crate::tests::inventory_of;

    fn read(form: Option<DeviceForm>, power_control: &str, effort: Effort) -> Sample {
        let mut tree = Tree::default();
        for (name, text) in [
            ("power/control", power_control),
            ("gpu_busy_percent", "25"),
            ("hwmon/hwmon0/power1_input", "9000000"),
            ("mem_info_vram_used", "300"),
            ("mem_info_gtt_used", "40"),
        ] {
            tree.insert(&format!("/card/{name}"), Item::File(text.into()));
        }
        let mut device = inventory_of("mi300x").devices.remove(0);
        device.form = form;
        read_card(&Root::from(tree).at("/card"), &device, effort)
    }

    #[test]
    fn the_sensors_of_a_card_that_may_sleep_are_read_only_while_it_is_held_or_watched() {
        let only_memory = Sample {
            memory_used_bytes: Some(300),
            ..Sample::default()
        };
        assert_eq!(read(None, "auto", Effort::Cheap), only_memory);
        assert_eq!(read(None, "auto", Effort::Held).busy, Some(0.25));
        assert_eq!(read(None, "auto", Effort::Full).power_watts, Some(9.0));
        assert_eq!(read(None, "on", Effort::Cheap).busy, Some(0.25));
    }

    #[test]
    fn a_cpus_graphics_uses_the_machines_memory_too() {
        let sample = read(Some(DeviceForm::Integrated), "on", Effort::Cheap);
        assert_eq!(sample.memory_used_bytes, Some(340));
    }
}
