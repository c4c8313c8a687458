//! What an AMD card is doing: the files of its PCI function, and KFD's files for each process.
//!
//! Two files are never read: `pcie_bw` sleeps for a second, and reading `xgmi_error` clears it.

use crate::family::amd::ras;
use crate::family::rules::Sampling;
use crate::kernel::hwmon::Hwmon;
use crate::model::device::{Device, Numbering};
use crate::model::sample::{Effort, ProcessUse, Sample, Throttle};
use crate::root::Entry;
use crate::text;

/// The unit of the energy counter in `gpu_metrics`.
const JOULES_PER_STEP: f64 = 15.259e-6;
const XGMI_LINKS: usize = 8;
const THROTTLE_BITS: [(u64, Throttle); 3] = [
    (0xffff, Throttle::Power),
    (0xffff << 16, Throttle::Current),
    (0xffff << 32, Throttle::Thermal),
];

/// The offsets of the values in one revision of the `gpu_metrics` table.
struct MetricsLayout {
    energy: usize,
    throttle_bits: Option<usize>,
    /// The table has each link's received kilobytes here, and then each link's sent kilobytes.
    link_traffic: Option<usize>,
}

impl MetricsLayout {
    /// Gives `None` for a revision whose offsets are not known.
    fn of(table: &[u8]) -> Option<Self> {
        let revision = table.get(2..4)?;
        match revision {
            [1, 3] => Some(Self {
                energy: 24,
                throttle_bits: Some(112),
                link_traffic: None,
            }),
            [1, 4] => Some(Self {
                energy: 24,
                throttle_bits: None,
                link_traffic: Some(104),
            }),
            [1, 5] => Some(Self {
                energy: 88,
                throttle_bits: None,
                link_traffic: Some(176),
            }),
            _ => None,
        }
    }
}

pub(super) fn take(
    sampling: &Sampling<'_>,
    function: &Entry<'_>,
    devices: &[&Device],
) -> Vec<Sample> {
    let card = read_card(function, sampling.effort);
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

fn read_card(function: &Entry<'_>, effort: Effort) -> Sample {
    let hwmon = Hwmon::of(function);
    let mut card = Sample {
        busy: read_busy(function),
        memory_used_bytes: function.join("mem_info_vram_used").parse(),
        power_watts: hwmon.watts(),
        temperature_celsius: hwmon.celsius(&["edge", "junction"]),
        clock_mhz: hwmon.megahertz("freq1_input"),
        memory_clock_mhz: hwmon.megahertz("freq2_input"),
        ..Sample::default()
    };

    if let Ok(table) = function.join("gpu_metrics").head(512) {
        decode_metrics(&table, &mut card);
    }
    if effort == Effort::Full {
        read_errors(function, &mut card);
    }
    card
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
        let Some(counts) = file.text() else { continue };

        for (key, name) in [("ce", "ecc_corrected"), ("ue", "ecc_uncorrected")] {
            if let Some(count) = text::field(&counts, ':', key)
                && let Ok(count) = count.parse::<u64>()
            {
                let total = card.errors.entry(name.to_owned()).or_default();
                *total = total.saturating_add(count);
            }
        }
    }
}

fn decode_metrics(table: &[u8], card: &mut Sample) {
    let Some(layout) = MetricsLayout::of(table) else {
        return;
    };

    // A chip that has no energy counter leaves it at 0.
    if let Some(steps) = value_at(table, layout.energy)
        && steps > 0
    {
        card.energy_joules = Some(steps as f64 * JOULES_PER_STEP);
    }
    if let Some(offset) = layout.throttle_bits
        && let Some(bits) = value_at(table, offset)
    {
        card.throttled = Some(Throttle::from_bits(bits, &THROTTLE_BITS));
    }
    if let Some(offset) = layout.link_traffic {
        card.received_bytes = link_traffic_bytes(table, offset);
        card.sent_bytes = link_traffic_bytes(table, offset + XGMI_LINKS * size_of::<u64>());
    }
}

/// Reads one 64-bit value of the table. The driver writes all ones where it has no value.
fn value_at(table: &[u8], offset: usize) -> Option<u64> {
    let bytes = table.get(offset..)?.first_chunk()?;
    match u64::from_le_bytes(*bytes) {
        u64::MAX => None,
        value => Some(value),
    }
}

/// Adds up the counters of all links, each of which is in kilobytes.
fn link_traffic_bytes(table: &[u8], offset: usize) -> Option<u64> {
    let kilobytes = (0..XGMI_LINKS)
        .filter_map(|link| value_at(table, offset + link * size_of::<u64>()))
        .reduce(u64::saturating_add)?;
    kilobytes.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes a table that has only these values, each given with its offset.
    fn decoded(revision: u8, values: &[(usize, u64)]) -> Sample {
        let mut table = vec![0xff; 360];
        table[2..4].copy_from_slice(&[1, revision]);
        for &(offset, value) in values {
            table[offset..offset + 8].copy_from_slice(&value.to_le_bytes());
        }

        let mut sample = Sample::default();
        decode_metrics(&table, &mut sample);
        sample
    }

    #[test]
    fn only_known_revisions_are_decoded() {
        let old = decoded(3, &[(24, 1 << 16), (112, 1 << 33)]);
        assert_eq!(old.energy_joules.map(f64::round), Some(1.0));
        assert_eq!(old.throttled, Some(vec![Throttle::Thermal]));

        let new = decoded(5, &[(176, 1), (184, 2), (240, 5)]);
        assert_eq!(new.energy_joules, None);
        assert_eq!(new.received_bytes, Some(3072));
        assert_eq!(new.sent_bytes, Some(5120));

        assert_eq!(decoded(9, &[(24, 1), (88, 1)]), Sample::default());
    }
}
