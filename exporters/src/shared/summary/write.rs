//! Turns a report into a summary.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use devagent_catalog::HealthState;
use devagent_catalog::fleet::{DeviceReport, Fact, Facts, FaultReport, Machine, Report};
use itertools::Itertools;

use crate::shared::summary::fields::{
    LIMIT, MAX_FAULTS, VERSION, escape, escape_name, short_fact_name,
};

/// The lengths to which free texts are cut, in the order in which they are tried.
const TEXT_LIMITS: [usize; 4] = [120, 60, 30, SHORTEST_TEXT];
const SHORTEST_TEXT: usize = 12;
/// Stands in the place of an expectation's selector, in the remark that some sections did not fit.
const TRUNCATED: &str = "summary";

/// These differ among a well node's devices, or change with a job or a subnet manager, when every
/// node would write its summary again.
const OMITTED_FACTS: [Fact; 6] = [
    Fact::NumaNode,
    Fact::NearestAccelerator,
    Fact::NicsOnSwitch,
    Fact::Subnet,
    Fact::PowerLimit,
    Fact::Governor,
];
/// A summary has these only while they take no room from a fault's reason.
const OPTIONAL_FACTS: [Fact; 6] = [
    Fact::Kernel,
    Fact::Bios,
    Fact::Iommu,
    Fact::PeerMemory,
    Fact::Mtu,
    Fact::NearestNic,
];

/// A `d` section. In the derived order, those of faulty devices come first, and then those of
/// devices that are only cordoned.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DeviationSection {
    is_healthy: bool,
    is_only_cordoned: bool,
    text: String,
}

/// The [`OPTIONAL_FACTS`] give way first, and then texts are shortened until the summary fits. If it
/// still does not, the last sections give way to a remark that says so.
pub fn encode(report: &Report) -> String {
    let mut report = report.clone();
    remove_facts(&mut report, &OMITTED_FACTS);
    let mut summary = sections(&report, TEXT_LIMITS[0]).join(";");
    if summary.len() <= LIMIT {
        return summary;
    }

    remove_facts(&mut report, &OPTIONAL_FACTS);
    for text_limit in TEXT_LIMITS {
        summary = sections(&report, text_limit).join(";");
        if summary.len() <= LIMIT {
            return summary;
        }
    }

    let message = escape("more differs than a summary holds", LIMIT);
    let remark = format!(";u,{TRUNCATED},{message}");
    let end_of_last_section = summary[..LIMIT - remark.len()].rfind(';').unwrap_or(0);
    summary.truncate(end_of_last_section);
    summary + &remark
}

fn remove_facts(report: &mut Report, facts: &[Fact]) {
    for fact in facts {
        report.machine.facts.remove(fact.name());
        for device in &mut report.devices {
            Arc::make_mut(device).facts.remove(fact.name());
        }
    }
}

/// The sections, with the most important first. Free texts are cut to `text_limit` bytes.
fn sections(report: &Report, text_limit: usize) -> Vec<String> {
    let mut sorts: BTreeMap<_, Vec<&DeviceReport>> = BTreeMap::new();
    for device in &report.devices {
        sorts
            .entry((&device.kind, &device.design))
            .or_default()
            .push(device);
    }

    let mut sections = vec![machine_section(&report.machine)];
    let mut deviations = Vec::new();
    for (sort_index, devices) in sorts.values().enumerate() {
        let usual = usual_facts(devices);
        sections.push(sort_section(devices, &usual, text_limit));
        deviations.extend(deviation_sections(sort_index, devices, &usual, text_limit));
    }

    deviations.sort();
    sections.extend(deviations.into_iter().map(|section| section.text));

    for unmet in &report.unmet {
        let selector = escape(&unmet.selector, 32);
        let message = escape(&unmet.message, text_limit);
        sections.push(format!("u,{selector},{message}"));
    }
    sections
}

fn machine_section(machine: &Machine) -> String {
    let product = escape(machine.product.as_deref().unwrap_or_default(), 40);
    let cpus = number_field(machine.cpus.map(u64::from));
    let memory_gib = number_field(machine.memory_gib);

    let mut fields = vec![VERSION.to_owned(), product, cpus, memory_gib];
    fields.extend(
        machine
            .facts
            .iter()
            .map(|(name, value)| fact_field(name, value)),
    );
    fields.join(",")
}

/// For each fact, the value that most of these devices have.
fn usual_facts(devices: &[&DeviceReport]) -> Facts {
    let counts = devices
        .iter()
        .flat_map(|device| &device.facts)
        .sorted()
        .dedup_with_count();

    // The values come in rising order of their counts, so the commonest is inserted last.
    let mut usual = Facts::new();
    for (_, (name, value)) in counts.sorted() {
        usual.insert(name.clone(), value.clone());
    }
    usual
}

/// The `s` section for one or more devices of the same kind and design.
fn sort_section(devices: &[&DeviceReport], usual: &Facts, text_limit: usize) -> String {
    let cards = devices.iter().filter(|device| !device.repeats_card).count();
    let label = devices.iter().find_map(|device| device.label.as_deref());

    let mut fields = vec![
        "s".to_owned(),
        escape(&devices[0].kind, 16),
        escape(&devices[0].design, 24),
        cards.to_string(),
        escape_name(label.unwrap_or_default(), text_limit.clamp(16, 40)),
    ];
    fields.extend(usual.iter().map(|(name, value)| fact_field(name, value)));
    fields.join(",")
}

/// One `d` section for each way in which devices deviate from their sort.
fn deviation_sections(
    sort_index: usize,
    devices: &[&DeviceReport],
    usual: &Facts,
    text_limit: usize,
) -> Vec<DeviationSection> {
    let mut by_deviation: BTreeMap<String, Vec<&DeviceReport>> = BTreeMap::new();
    let mut named_cards = HashSet::new();
    for &device in devices {
        let Some(deviation) = deviation_fields(device, usual, text_limit) else {
            continue;
        };
        // A card is named once for each way in which its partitions deviate.
        let card = device.slot.as_ref().unwrap_or(&device.name);
        if named_cards.insert((card, deviation.clone())) {
            by_deviation.entry(deviation).or_default().push(device);
        }
    }

    let mut sections = Vec::new();
    for (deviation, devices) in by_deviation {
        let names = devices
            .iter()
            .map(|device| escape(&device.name, 32))
            .join("/");
        sections.push(DeviationSection {
            is_healthy: !devices[0].is_faulty(),
            is_only_cordoned: devices[0].state == HealthState::Cordoned
                && devices[0].faults.is_empty(),
            text: format!("d,{sort_index},{names},{deviation}"),
        });
    }
    sections
}

/// `STATE,REASON,CODE/CODE…,FAULT…,FACT=VALUE…`, or `None` if there is nothing to say of the device.
fn deviation_fields(device: &DeviceReport, usual: &Facts, text_limit: usize) -> Option<String> {
    let state = if device.is_faulty() {
        device.state.to_string()
    } else {
        String::new()
    };
    let reason = escape(device.reason.as_deref().unwrap_or_default(), text_limit);
    let codes = device.warnings.iter().map(|warning| warning.code).join("/");

    let mut fields = vec![state, reason, codes];
    for fault in device.faults.iter().take(MAX_FAULTS) {
        fields.push(fault_field(fault, device, text_limit));
    }
    for (name, value) in &device.facts {
        if usual.get(name) != Some(value) {
            fields.push(fact_field(name, value));
        }
    }

    if fields.iter().all(String::is_empty) {
        return None;
    }
    Some(fields.join(","))
}

fn fault_field(fault: &FaultReport, device: &DeviceReport, text_limit: usize) -> String {
    let field = format!("{}/{}", escape(&fault.code.to_string(), 32), fault.remedy);
    if fault.reason == device.reason {
        return field;
    }

    // A code says more than the first few letters of a reason.
    let reason = match &fault.reason {
        Some(reason) if text_limit > SHORTEST_TEXT => escape(reason, text_limit),
        _ => String::new(),
    };
    format!("{field}/{reason}")
}

fn fact_field(name: &str, value: &str) -> String {
    format!("{}={}", short_fact_name(name), escape(value, 64))
}

fn number_field(number: Option<u64>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}
