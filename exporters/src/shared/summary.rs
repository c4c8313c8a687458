//! A node's report in at most 512 bytes, with no space or quote in it, for Slurm's `Extra` and a Node's annotation.
//!
//! Sections are parted by `;`, and their fields by `,`. The first is `1,PRODUCT,CPUS,GIB`, where 1 is the version. Then:
//!
//! - `s,KIND,DESIGN,COUNT,LABEL,FACT=VALUE…` is a sort of device, with the facts that most of them have;
//! - `d,SORT,NAME/NAME…,STATE,REASON,CODE/CODE…,FACT=VALUE…` is those devices of a sort that are otherwise, or have warnings;
//! - `u,SELECTOR,MESSAGE` is an unmet expectation.
//!
//! A reader passes over the sections that it does not know.

use std::sync::Arc;

use devagent_catalog::fleet::{DeviceReport, Facts, Machine, Report};
use devagent_catalog::{HealthState, Problem, ProblemCode, UnmetExpectation};
use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use strum::IntoEnumIterator;

pub const LIMIT: usize = 512;
const VERSION: &str = "1";
/// More devices than any node has.
const MOST_DEVICES: usize = 1024;
/// Stands in the place of an expectation's selector where some devices' troubles did not fit.
const CUT: &str = "summary";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b' ').remove(b'.').remove(b'-').remove(b'_').remove(b':');
const SHORT_NAMES: [(&str, &str); 10] = [
    ("pcie_link", "w"),
    ("pcie_speed", "s"),
    ("link_rate", "r"),
    ("fabric", "t"),
    ("peer_links", "l"),
    ("memory", "m"),
    ("partitions", "p"),
    ("driver_version", "d"),
    ("firmware_version", "f"),
    ("vbios_version", "v"),
];

#[derive(Debug, thiserror::Error)]
pub enum SummaryError {
    #[error("its summary is from a newer release")]
    Newer,
    #[error("its summary is damaged")]
    Damaged,
}

fn escape(text: &str, most: usize) -> String {
    utf8_percent_encode(&text[..text.floor_char_boundary(most)], ESCAPED).to_string().replace(' ', "+")
}

fn unescape(field: &str) -> String {
    percent_decode_str(&field.replace('+', " ")).decode_utf8_lossy().into_owned()
}

fn fact_fields<'a>(facts: impl Iterator<Item = (&'a String, &'a String)>) -> impl Iterator<Item = String> {
    facts.map(|(name, value)| {
        let name = SHORT_NAMES.iter().find(|(long, _)| long == name).map_or(name.as_str(), |(_, short)| short);
        format!("{name}={}", escape(value, 64))
    })
}

/// For each fact, the value that most of these devices have.
fn usual_facts(devices: &[&DeviceReport]) -> Facts {
    let runs = devices.iter().flat_map(|device| &device.facts).sorted().dedup_with_count();
    runs.sorted().map(|(_, (name, value))| (name.clone(), value.clone())).collect()
}

/// The sections in the order in which they matter. Texts are cut to `room` bytes.
fn sections(report: &Report, room: usize) -> Vec<String> {
    let number = |number: Option<u64>| number.map(|number| number.to_string()).unwrap_or_default();
    let machine = &report.machine;
    let product = escape(machine.product.as_deref().unwrap_or_default(), 40);
    let mut sorts =
        vec![[VERSION.to_owned(), product, number(machine.cpus.map(u64::from)), number(machine.memory_gib)].join(",")];
    let mut odd = Vec::new();
    let by_sort = report.devices.iter().map(Arc::as_ref).into_group_map_by(|device| (&device.kind, &device.design));
    for (at, ((kind, design), devices)) in by_sort.into_iter().sorted_by_key(|(sort, _)| *sort).enumerate() {
        let usual = usual_facts(&devices);
        let count = devices.iter().filter(|device| !device.repeats_card).count();
        let label = devices.iter().find_map(|device| device.label.as_deref()).unwrap_or_default();
        let head =
            format!("s,{},{},{count},{}", escape(kind, 16), escape(design, 24), escape(label, room.clamp(16, 40)));
        sorts.push([head].into_iter().chain(fact_fields(usual.iter())).join(","));
        let oddity = |device: &DeviceReport| {
            let state = if device.is_faulty() { device.state.to_string() } else { String::new() };
            let codes = device.warnings.iter().map(|warning| warning.code).join("/");
            let facts = fact_fields(device.facts.iter().filter(|(name, value)| usual.get(*name) != Some(value)));
            [state, escape(device.reason.as_deref().unwrap_or_default(), room), codes]
                .into_iter()
                .chain(facts)
                .join(",")
        };
        // A card is named once for each way in which its partitions are odd.
        let oddities = devices.iter().map(|device| (oddity(device), *device)).filter(|(oddity, _)| oddity != ",,");
        let oddities = oddities.unique_by(|(oddity, device)| (oddity.clone(), device.slot.clone().ok_or(&device.name)));
        for (oddity, devices) in oddities.into_group_map() {
            let names = devices.iter().map(|device| escape(&device.name, 32)).join("/");
            odd.push((!devices[0].is_faulty(), format!("d,{at},{names},{oddity}")));
        }
    }
    let unmet =
        report.unmet.iter().map(|unmet| format!("u,{},{}", escape(&unmet.selector, 32), escape(&unmet.message, room)));
    sorts.into_iter().chain(odd.into_iter().sorted().map(|(_, section)| section)).chain(unmet).collect()
}

/// Texts are shortened until all fits. If it still does not, the last sections give way to a remark that says so.
pub fn encode(report: &Report) -> String {
    let whole =
        [120, 60, 30, 12].into_iter().map(|room| sections(report, room).join(";")).find(|text| text.len() <= LIMIT);
    whole.unwrap_or_else(|| {
        let remark = format!(";u,{CUT},{}", escape("more differs than a summary holds", LIMIT));
        let mut text = sections(report, 12).join(";");
        text.truncate(text[..LIMIT - remark.len()].rfind(';').unwrap_or(0));
        text + &remark
    })
}

fn read_facts(fields: &[&str]) -> impl Iterator<Item = (String, String)> {
    fields.iter().filter_map(|field| field.split_once('=')).map(|(name, value)| {
        (
            SHORT_NAMES.iter().find(|(_, short)| *short == name).map_or(name, |(long, _)| long).to_owned(),
            unescape(value),
        )
    })
}

/// The devices that are like most of their sort are named by their kind.
pub fn decode(text: &str) -> Result<Report, SummaryError> {
    let known = |field: &str| Some(unescape(field)).filter(|text| !text.is_empty());
    let mut sections = text.trim().split(';').map(|section| section.split(',').collect_vec());
    let mut machine = Machine::default();
    match sections.next().unwrap_or_default()[..] {
        [VERSION, product, cpus, gibibytes, ..] if text.len() <= 8 * LIMIT => {
            machine.product = known(product);
            machine.cpus = cpus.parse().ok();
            machine.memory_gib = gibibytes.parse().ok();
        }
        [version, _, ..] if version.parse::<u32>().is_ok_and(|version| version > 1) => return Err(SummaryError::Newer),
        _ => return Err(SummaryError::Damaged),
    }
    let mut report = Report::new(None, machine, Vec::new());
    let mut sorts: Vec<(DeviceReport, usize)> = Vec::new();
    for section in sections {
        match section[..] {
            ["s", kind, design, count, label, ref facts @ ..] => {
                let mut device = DeviceReport::new(unescape(kind), unescape(kind), unescape(design));
                device.label = known(label);
                device.facts = read_facts(facts).collect();
                let room = MOST_DEVICES - sorts.iter().map(|(_, count)| count).sum::<usize>();
                sorts.push((device, count.parse().ok().filter(|count| *count <= room).ok_or(SummaryError::Damaged)?));
            }
            ["d", sort, names, state, reason, codes, ref facts @ ..] => {
                let (usual, left) =
                    sort.parse().ok().and_then(|at: usize| sorts.get_mut(at)).ok_or(SummaryError::Damaged)?;
                let mut odd = usual.clone();
                let named_state = || {
                    HealthState::iter().find(|other| other.to_string() == state).unwrap_or(HealthState::Unrecognised)
                };
                odd.state = if state.is_empty() { odd.state } else { named_state() };
                odd.reason = known(reason);
                odd.facts.extend(read_facts(facts));
                let warning = |code: &str| {
                    Problem::warning(
                        code.parse().unwrap_or(ProblemCode::Unrecognised),
                        format!("it has the warning {}", unescape(code)),
                    )
                };
                odd.warnings = codes.split_terminator('/').map(warning).collect();
                for name in names.split('/') {
                    let mut device = odd.clone();
                    device.name = unescape(name);
                    device.repeats_card = *left == 0;
                    *left = left.saturating_sub(1);
                    report.devices.push(Arc::new(device));
                }
            }
            ["u", selector, message, ..] => {
                report.unmet.push(UnmetExpectation::new(unescape(selector), unescape(message), false))
            }
            ["s" | "d" | "u", ..] => return Err(SummaryError::Damaged),
            _ => {}
        }
    }
    report.devices.extend(sorts.into_iter().flat_map(|(device, count)| std::iter::repeat_n(Arc::new(device), count)));
    Ok(report)
}

#[cfg(test)]
mod tests {
    use devagent_catalog::Health;
    use devagent_catalog::fleet::compare;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{inventory_of, seeded};

    #[test]
    fn summaries_compare_as_reports_do() {
        let mut inventories = vec![inventory_of("h100"); 5];
        inventories[1].devices[3].vitals.pcie[0].width = 4;
        inventories[2].devices[9].set_health(Health::unhealthy("port 1; \"DOWN\", 100% + é", ""));
        let reports = inventories.iter().map(Report::of).collect_vec();
        let [whole, brief] =
            [compare(&reports), compare(&reports.iter().map(|report| decode(&encode(report)).unwrap()).collect_vec())];
        let facts = |all: &devagent_catalog::fleet::Comparison| {
            (
                all.groups[0].summary.clone(),
                all.differences[0].device.clone(),
                all.differences.len(),
                all.faults[0].reason.clone(),
            )
        };
        assert_eq!(facts(&brief), facts(&whole));
    }

    #[test]
    fn any_node_fits_and_no_text_is_a_danger() {
        let usual = inventory_of("lab");
        proptest!(seeded(), |(reasons in prop::collection::vec(".{0,200}", 0..12), junk in "1,a,,(;[sdu](,[0-9a%/=]{0,5}){0,7}){0,5}")| {
            let mut inventory = usual.clone();
            inventory.devices.iter_mut().zip(reasons).for_each(|(device, reason)| device.set_health(Health::unhealthy(reason, "")));
            let text = encode(&Report::of(&inventory));
            prop_assert!(text.len() <= LIMIT && !text.contains([' ', '"', '\\', '\'', '|']) && decode(&text).is_ok(), "{text}");
            prop_assert!(decode(&junk).map_or(0, |report| report.devices.len()) <= 2 * MOST_DEVICES);
        });
    }
}
