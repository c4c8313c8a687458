//! The few things that a report says in words. Each needs figures that leave no doubt, since a
//! remark that is wrong once is not read again.

use devagent_catalog::text;
use itertools::Itertools;

use crate::history::report::device::DeviceReport;

const MAX_REMARKS: usize = 3;
/// A remark names devices on at most this many nodes, and counts the others.
const MAX_PLACES: usize = 3;

/// A device is judged only if it was read this often, and for this share of the time.
const MIN_READINGS: u32 = 3;
const MIN_KNOWN_SHARE: f64 = 0.8;

/// A device is slower than its fellows if it was slowed for this much more of the time, or if its
/// clock was below this share of theirs while both were this busy.
const MIN_EXTRA_SLOWED_SHARE: f64 = 0.2;
const MAX_CLOCK_SHARE: f64 = 0.85;
const MIN_BUSY_FOR_CLOCK: f64 = 0.5;

/// A job would fit a smaller device if it stays below these on one that has at least this size.
const MAX_FITTING_MEMORY_SHARE: f64 = 0.25;
const MAX_FITTING_BUSY: f64 = 0.5;
const MIN_LARGE_BYTES: u64 = 15 << 30;

/// The gravest comes first.
pub(super) fn of(devices: &[DeviceReport]) -> Vec<String> {
    let names = Names::new(devices);
    let remarks = [
        fault(devices, &names),
        never_used(devices, &names),
        slower(devices, &names),
        fits_smaller(devices),
    ];
    remarks.into_iter().flatten().take(MAX_REMARKS).collect()
}

/// Names devices with as much as tells them apart in this report.
struct Names {
    has_nodes: bool,
    has_jobs: bool,
    has_runs: bool,
}

impl Names {
    fn new(devices: &[DeviceReport]) -> Self {
        Self {
            has_nodes: !devices.iter().map(|device| &device.node).all_equal(),
            has_jobs: !devices.iter().map(|device| &device.job).all_equal(),
            has_runs: !devices.iter().map(|device| device.run).all_equal(),
        }
    }

    /// `gpu1-3 on n1 and gpu0 on n2`
    fn list(&self, devices: &[&DeviceReport]) -> String {
        let mut items = Vec::new();
        let mut others = 0;
        for (place, group) in &devices.iter().chunk_by(|device| self.place(device)) {
            if items.len() < MAX_PLACES {
                items.push(text::folded(group.map(|device| device.name.as_str())) + &place);
            } else {
                others += group.count();
            }
        }
        if others > 0 {
            items.push(format!("{others} more"));
        }
        text::listed(items, "and")
    }

    fn place(&self, device: &DeviceReport) -> String {
        let mut place = String::new();
        if self.has_nodes {
            place += &format!(" on {}", device.node);
        }
        if self.has_jobs {
            place += &format!(" of {}", device.job);
        }
        if self.has_runs {
            place += &format!(" in run {}", device.run);
        }
        place
    }
}

fn fault(devices: &[DeviceReport], names: &Names) -> Option<String> {
    let faulty = devices
        .iter()
        .filter(|device| !device.faults.is_empty())
        .collect_vec();
    let first = faulty
        .iter()
        .flat_map(|device| &device.faults)
        .min_by_key(|fault| fault.since)?;
    let what = if faulty.len() == 1 {
        "a hardware fault"
    } else {
        "hardware faults, first"
    };
    Some(format!(
        "{} had {what}: {}.",
        names.list(&faulty),
        first.reason
    ))
}

fn is_well_known(device: &DeviceReport) -> bool {
    let known = device.busy_seconds + device.idle_seconds;
    !device.nic && device.readings >= MIN_READINGS && known >= MIN_KNOWN_SHARE * device.held_seconds
}

/// A device that has failed may have been of no use to the job.
fn never_used(devices: &[DeviceReport], names: &Names) -> Option<String> {
    let unused = devices
        .iter()
        .filter(|device| is_well_known(device) && !device.used && device.faults.is_empty())
        .collect_vec();
    let verb = match unused.len() {
        0 => return None,
        1 => "was",
        _ => "were",
    };
    Some(format!("{} {verb} never used.", names.list(&unused)))
}

/// Compares each device with the median of those of its model that worked in the same run.
fn slower(devices: &[DeviceReport], names: &Names) -> Option<String> {
    let working = devices
        .iter()
        .filter(|device| is_well_known(device) && device.used);
    let fellowships = working.into_group_map_by(|device| (&device.job, device.run, &device.model));

    let mut slow = Vec::new();
    for fellows in fellowships.values().filter(|fellows| fellows.len() > 1) {
        let usual_share = sorted(fellows.iter().filter_map(|device| device.slowed_share));
        let usual_clock = sorted(fellows.iter().filter_map(|device| busy_clock(device)));
        // Of two in the middle, the better one is taken, so that one of a pair can stand out.
        let share = usual_share
            .get(usual_share.len().saturating_sub(1) / 2)
            .copied();
        let clock = usual_clock.get(usual_clock.len() / 2).copied();
        for &device in fellows {
            slow.extend(why_slower(device, share, clock).map(|why| (device, why)));
        }
    }

    slow.sort_by_key(|(device, _)| (&device.job, device.run, &device.node, &device.name));
    let (first, why) = slow.first()?;
    if slow.len() == 1 {
        return Some(format!(
            "{} was slower than the others: it {why}.",
            names.list(&[first])
        ));
    }
    let all = slow.iter().map(|(device, _)| *device).collect_vec();
    Some(format!(
        "{} were slower than the others: the first {why}.",
        names.list(&all)
    ))
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    values.sorted_by(f64::total_cmp).collect()
}

/// A device with little to do lowers its clock by itself.
fn busy_clock(device: &DeviceReport) -> Option<f64> {
    device
        .mean_clock_mhz
        .filter(|_| device.mean_busy >= Some(MIN_BUSY_FOR_CLOCK))
}

fn why_slower(
    device: &DeviceReport,
    usual_share: Option<f64>,
    usual_mhz: Option<f64>,
) -> Option<String> {
    if let (Some(share), Some(usual)) = (device.slowed_share, usual_share)
        && share >= usual + MIN_EXTRA_SLOWED_SHARE
    {
        let reasons = device.slowed_by.join(", ");
        return Some(format!(
            "was slowed for {:.0}% of the time ({reasons})",
            share * 100.0
        ));
    }

    let (mhz, usual) = (busy_clock(device)?, usual_mhz?);
    (mhz < usual * MAX_CLOCK_SHARE)
        .then(|| format!("ran at {mhz:.0} MHz, against their {usual:.0}"))
}

/// A job that keeps a device busy would only take longer on a smaller one.
fn fits_smaller(devices: &[DeviceReport]) -> Option<String> {
    let mut memory_share: f64 = 0.0;
    let mut busy: f64 = 0.0;
    for device in devices.iter().filter(|device| !device.nic) {
        if !is_well_known(device) || device.shared {
            return None;
        }
        if device.used {
            let size = device
                .memory_bytes
                .filter(|&size| size >= MIN_LARGE_BYTES)?;
            // A program that works and has no memory is one whose memory the driver does not tell.
            let peak = device.peak_memory_bytes.filter(|&peak| peak > 0)?;
            memory_share = memory_share.max(peak as f64 / size as f64);
            busy = busy.max(device.mean_busy?);
        }
    }

    if memory_share == 0.0 || memory_share > MAX_FITTING_MEMORY_SHARE || busy >= MAX_FITTING_BUSY {
        return None;
    }
    Some(format!(
        "It would fit a smaller device: it used at most {:.0}% of the memory, and was {:.0}% busy.",
        (memory_share * 100.0).ceil(),
        busy * 100.0
    ))
}
