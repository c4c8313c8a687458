//! Descriptions of devices and holders that several commands print.

use std::time::SystemTime;

use devagent_catalog::{
    Device, DeviceForm, Fault, FaultCode, HealthState, Holder, HolderKind, Nic, NicForm, Problem,
    ProblemCode, Remedy, text,
};
use itertools::Itertools;

use crate::cli::terminal;
use crate::protocol::events;

pub fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

/// A device's model, with a NIC's fabric or a partition's profile.
pub fn model(device: &Device) -> Option<String> {
    match &device.nic {
        Some(nic) => nic_model(device, nic),
        None => accelerator_model(device),
    }
}

fn accelerator_model(device: &Device) -> Option<String> {
    let model = device.model.clone().or_else(|| vendor_and_pci_id(device))?;
    if let Some(partition) = &device.partition
        && let Some(profile) = &partition.profile
        && !model.contains(profile)
    {
        return Some(format!("{model} {profile}"));
    }
    Some(model)
}

fn nic_model(device: &Device, nic: &Nic) -> Option<String> {
    let mut parts = Vec::new();
    if let Some(model) = &device.model {
        parts.push(model.clone());
    }
    if let Some(fabric) = nic.fabric {
        let fabric = fabric.to_string();
        let is_in_model = device
            .model
            .as_ref()
            .is_some_and(|model| model.contains(&fabric));
        if !is_in_model {
            parts.push(fabric);
        }
    }
    if matches!(nic.form, NicForm::Vf | NicForm::Sf) {
        parts.push(nic.form.to_string().to_ascii_uppercase());
    }

    non_empty(parts.join(" ")).or_else(|| vendor_and_pci_id(device))
}

/// What stands in for a model that is unknown.
fn vendor_and_pci_id(device: &Device) -> Option<String> {
    let vendor = device.vendor?;
    match device.pci_id {
        Some(id) => Some(format!("{vendor} [{id}]")),
        None => Some(vendor.to_string()),
    }
}

/// An accelerator's memory, or a NIC's rate.
pub fn capacity(device: &Device) -> Option<String> {
    if let Some(bytes) = device.memory_bytes {
        return Some(terminal::size(bytes));
    }
    let rate = device.nic.as_ref()?.rate_gbps()?;
    Some(format!("{rate} Gb/s"))
}

/// A device's driver, with its version where that is known.
pub fn driver(device: &Device) -> Option<String> {
    let driver = device.driver.as_ref()?;
    match &device.driver_version {
        Some(version) => Some(format!("{driver} {version}")),
        None => Some(driver.clone()),
    }
}

/// `(xid-79; remedy: reboot)`, which follows a fault's state and reason.
pub fn code_and_remedy(code: &FaultCode, remedy: Remedy) -> String {
    match code {
        // The state is the same word.
        FaultCode::Missing | FaultCode::Incomplete => format!("(remedy: {remedy})"),
        _ => format!("({code}; remedy: {remedy})"),
    }
}

/// `unhealthy: port 1 is DOWN (link-down; remedy: inspect)`
pub fn fault(fault: &Fault) -> String {
    let label = code_and_remedy(&fault.code, fault.remedy);
    format!("{} {label}", events::describe(fault))
}

/// Whether a device's faults or its cordon already say what its summary says.
pub fn is_summary_redundant(device: &Device) -> bool {
    let state = device.health().state;
    if state == HealthState::Cordoned {
        return device.cordon.is_some();
    }
    device
        .faults()
        .iter()
        .any(|fault| HealthState::of_fault(&fault.code) == state)
}

/// All that there is to say of a device's health. Each entry is a state and its reason.
pub fn health(device: &Device) -> Vec<String> {
    let mut entries = Vec::new();
    let summary = device.health();
    if let Some(reason) = &summary.reason
        && !is_summary_redundant(device)
    {
        entries.push(format!("{}: {reason}", summary.state));
    }
    if let Some(cordon) = &device.cordon {
        entries.push(format!("{}: {}", HealthState::Cordoned, cordon.reason));
    }
    entries.extend(device.faults().iter().map(fault));
    entries
}

/// Whether this is the note in which a device's family says what to do about this fault.
fn is_advice_on(note: &Problem, fault: &Fault) -> bool {
    note.code == ProblemCode::Health && note.message == fault.reason
}

/// Whether [`advice`] already gives this note of the device.
pub fn is_advice_on_a_fault(note: &Problem, device: &Device) -> bool {
    device
        .faults()
        .iter()
        .any(|fault| is_advice_on(note, fault))
}

/// The most specific way to apply a fault's remedy.
pub fn advice(device: &Device, fault: &Fault) -> String {
    if let Some(note) = device.notes.iter().find(|note| is_advice_on(note, fault)) {
        return note.next_step.clone();
    }
    match fault.code {
        FaultCode::Incomplete => advice_if_incomplete(device),
        FaultCode::LinkDown => "check the cable, the switch and the subnet manager".to_owned(),
        FaultCode::Repeats => format!(
            "{}, since resets and reboots have not helped (`devagent history --type fault` has \
             the evidence)",
            fault.remedy.next_step()
        ),
        _ => fault.remedy.next_step().to_owned(),
    }
}

pub fn advice_if_incomplete(device: &Device) -> String {
    if let Some(advice) = device.repair_advice() {
        return advice;
    }
    let advice = if device.is_passed_through() {
        "nothing, if a virtual machine is to have it"
    } else if device.missing_nodes.is_empty() {
        "install and load the driver, and read `dmesg` if it does not bind"
    } else {
        "load the driver's modules and check its udev rules"
    };
    advice.to_owned()
}

/// `node1 (p5.48xlarge)`, or as much of that as is known.
pub fn host(hostname: Option<&str>, model: Option<&str>) -> String {
    match (hostname, model) {
        (Some(hostname), Some(model)) => format!("{hostname} ({model})"),
        (Some(hostname), None) => hostname.to_owned(),
        (None, Some(model)) => format!("({model})"),
        (None, None) => String::new(),
    }
}

/// `8 GPUs, 2 NICs, 2 switch managers`. The devices that are set aside come last.
pub fn device_counts(devices: &[Device]) -> String {
    if devices.is_empty() {
        return "no devices".to_owned();
    }
    let sorted = devices.iter().sorted_by_key(|device| device.is_set_aside());
    let nouns = sorted.map(noun).collect_vec();

    let mut counts = Vec::new();
    for noun in nouns.iter().unique() {
        let count = nouns.iter().filter(|other| *other == noun).count();
        counts.push(text::counted(count, noun));
    }
    counts.join(", ")
}

fn noun(device: &Device) -> String {
    match device.form {
        Some(form @ (DeviceForm::VirtualFunction | DeviceForm::SwitchManager)) => form.to_string(),
        _ => device.kind.noun().to_owned(),
    }
}

/// `alice:job 4711`. The user comes first, since that is whom to ask.
pub fn holder(holder: &Holder) -> String {
    let id = match holder.kind {
        HolderKind::Process => format!("pid {}", holder.id),
        HolderKind::Job => format!("job {}", holder.id),
        _ => holder.id.clone(),
    };
    match &holder.user {
        Some(user) => format!("{user}:{id}"),
        None => id,
    }
}

/// `job 4711 (train) of alice`
pub fn holder_in_full(holder: &Holder) -> String {
    let mut description = format!("{} {}", holder.kind, holder.id);
    let remarks = match (&holder.command, &holder.note) {
        (Some(command), Some(note)) => format!("{command}, {note}"),
        (Some(remark), None) | (None, Some(remark)) => remark.clone(),
        (None, None) => String::new(),
    };
    if !remarks.is_empty() {
        description += &format!(" ({remarks})");
    }
    if let Some(user) = events::user_of(holder) {
        description += &format!(" of {user}");
    }
    if let Some(job) = &holder.job {
        description += &format!(" in job {job}");
    }
    description
}

/// Lists the devices of a lease, each given as its name and the cores that are held of it. If only
/// the first is held in part, it reads `neuron0 (cores 0,1)`. Otherwise the bare names are folded.
pub fn held<'a>(devices: impl IntoIterator<Item = (&'a str, Option<&'a Vec<u32>>)>) -> String {
    let (names, cores): (Vec<_>, Vec<_>) = devices.into_iter().unzip();
    if let [Some(first_cores), other_cores @ ..] = cores.as_slice()
        && other_cores.iter().all(Option::is_none)
    {
        let noun = if first_cores.len() == 1 {
            "core"
        } else {
            "cores"
        };
        let mut list = format!("{} ({noun} {})", names[0], first_cores.iter().join(","));
        for name in &names[1..] {
            list += &format!(", {name}");
        }
        return list;
    }
    text::folded(names)
}

/// How long ago something happened, as in `2h 5m`. A time in the future counts as now.
pub fn age(since: SystemTime) -> String {
    terminal::duration(since.elapsed().unwrap_or_default())
}

/// Lays out rows of a label and its text. A row without text is left out, and a label that is the
/// same as the one above it is left blank.
pub fn rows<'a>(rows: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    let mut filled = Vec::new();
    for (label, text) in rows {
        if let Some(text) = text
            && !text.is_empty()
        {
            filled.push((label, text));
        }
    }
    let width = filled
        .iter()
        .map(|(label, _)| label.len())
        .max()
        .unwrap_or(0)
        + 2;

    let mut lines = String::new();
    let mut previous_label = "";
    for (label, text) in filled {
        let shown = if label == previous_label { "" } else { label };
        lines += &terminal::wrapped(&format!("{shown:width$}"), width, &text);
        previous_label = label;
    }
    lines
}
