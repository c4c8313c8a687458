//! Readings as short texts. What a device cannot tell is `None`.

use std::time::Duration;

use devagent_catalog::{Kind, text};
use itertools::Itertools;

use crate::cli::terminal::{self, gibibytes};
use crate::cli::words;
use crate::protocol::usage::{DeviceUsage, ProcessEntry, Usage};

pub(super) const DEMO: &str = "DEMO: made-up readings";

/// A row in the list of processes.
pub(super) struct ProcessRow<'a> {
    pub device: &'a DeviceUsage,
    pub process: &'a ProcessEntry,
}

pub(super) fn process_rows<'a>(
    devices: impl IntoIterator<Item = &'a DeviceUsage>,
) -> Vec<ProcessRow<'a>> {
    let mut rows = Vec::new();
    for device in devices {
        for process in &device.processes {
            rows.push(ProcessRow { device, process });
        }
    }
    rows
}

pub(super) fn is_nic(device: &DeviceUsage) -> bool {
    device.kind == Kind::Rdma
}

pub(super) fn memory_share(device: &DeviceUsage) -> Option<f64> {
    let used = device.memory_used_bytes?;
    let total = device.memory_bytes?;
    if total == 0 {
        return None;
    }
    Some(used as f64 / total as f64)
}

/// `66/80G`
pub(super) fn memory(device: &DeviceUsage) -> Option<String> {
    match (device.memory_used_bytes, device.memory_bytes) {
        (Some(used), Some(total)) => Some(format!("{}/{}G", gibibytes(used), gibibytes(total))),
        (Some(used), None) => Some(format!("{}G", gibibytes(used))),
        (None, Some(total)) => Some(format!("-/{}G", gibibytes(total))),
        (None, None) => None,
    }
}

pub(super) fn power(device: &DeviceUsage) -> Option<String> {
    device.power_watts.map(|watts| format!("{watts:.0}W"))
}

pub(super) fn temperature(device: &DeviceUsage) -> Option<String> {
    device
        .temperature_celsius
        .map(|degrees| format!("{degrees:.0}C"))
}

/// `12.5 Gb/s`, in the unit of a link's rate.
pub(super) fn traffic(bytes_per_second: Option<f64>) -> Option<String> {
    let bits = bytes_per_second? * 8.0;
    for (factor, unit) in [(1e12, "Tb/s"), (1e9, "Gb/s"), (1e6, "Mb/s")] {
        if bits >= factor {
            return Some(format!("{:.1} {unit}", bits / factor));
        }
    }
    Some(format!("{:.1} kb/s", bits / 1e3))
}

pub(super) fn errors(device: &DeviceUsage) -> Option<u64> {
    device.errors.values().copied().reduce(u64::saturating_add)
}

pub(super) fn is_unusable(device: &DeviceUsage) -> bool {
    !device.state.is_usable()
}

pub(super) fn has_trespass(device: &DeviceUsage) -> bool {
    // A process that is hidden from the user is only among the holders.
    device
        .processes
        .iter()
        .any(|process| process.trespass_on.is_some())
        || device
            .holders
            .iter()
            .any(|holder| holder.trespass_on.is_some())
}

/// What is out of the ordinary, the gravest first.
pub(super) fn remarks(device: &DeviceUsage) -> Vec<String> {
    let mut remarks = Vec::new();
    if is_unusable(device) {
        remarks.push(device.state.to_string());
    }
    if let Some(worst) = device.faults.first() {
        let codes = device.faults.iter().map(|fault| &fault.code).join("+");
        remarks.push(format!("{codes}: {}", worst.remedy));
    }
    if has_trespass(device) {
        remarks.push("trespass".to_owned());
    }
    if !device.warnings.is_empty() {
        remarks.push(format!(
            "degraded: {}",
            device.warnings.iter().unique().join("+")
        ));
    }
    if let Some(reasons) = &device.throttled
        && !reasons.is_empty()
    {
        remarks.push(format!("slowed: {}", reasons.iter().join("+")));
    }
    if device.suspended {
        remarks.push("asleep".to_owned());
    }
    if let Some(seconds) = device.idle_seconds
        && seconds >= 60
        && !device.holders.is_empty()
    {
        let whole_minutes = Duration::from_secs(seconds / 60 * 60);
        remarks.push(format!("idle {}", terminal::duration(whole_minutes)));
    }
    remarks
}

pub(super) fn holders(device: &DeviceUsage) -> Option<String> {
    words::non_empty(device.holders.iter().map(words::holder).join(", "))
}

/// The name of a process's user, or else the uid.
pub(super) fn user(process: &ProcessEntry) -> Option<String> {
    match &process.user {
        Some(name) => Some(name.clone()),
        None => process.uid.map(|uid| uid.to_string()),
    }
}

/// The lease, job or pod that a process belongs to.
pub(super) fn owner(process: &ProcessEntry) -> Option<String> {
    match &process.trespass_on {
        Some(lease) => Some(format!("trespass on {lease}")),
        None => process.holder.clone(),
    }
}

/// `node1: 8 GPUs, 8 NICs, 3120 W`
pub(super) fn summary(usage: &Usage) -> String {
    let devices = &usage.devices;
    let mut facts = Vec::new();
    for kind in devices.iter().map(|device| device.kind).unique() {
        let count = devices.iter().filter(|device| device.kind == kind).count();
        facts.push(text::counted(count, kind.noun()));
    }
    let total_watts: Option<f64> = devices
        .iter()
        .filter_map(|device| device.power_watts)
        .sum1();
    if let Some(watts) = total_watts {
        facts.push(format!("{watts:.0} W"));
    }

    let hostname = usage.hostname.as_deref().unwrap_or_default();
    let facts = facts.join(", ");
    let separator = if hostname.is_empty() || facts.is_empty() {
        ""
    } else {
        ": "
    };
    format!("{hostname}{separator}{facts}")
}

/// What stands in place of an empty list. `idle` is the value of `--idle`.
pub(super) fn nothing_to_show(idle: Option<Duration>) -> String {
    match idle {
        Some(idle) => format!(
            "No device has been held and idle for {}.",
            terminal::duration(idle)
        ),
        None => "There is no device to show.".to_owned(),
    }
}
