//! Turns a summary back into a report.

use std::sync::Arc;

use devagent_catalog::fleet::{DeviceReport, Facts, FaultReport, Machine, Report};
use devagent_catalog::{HealthState, Problem, ProblemCode, Remedy, UnmetExpectation};
use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::shared::summary::fields::{LIMIT, MAX_FAULTS, VERSION, long_fact_name, unescape};

/// More devices than any node has.
pub(super) const MAX_DEVICES: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum SummaryError {
    #[error("its summary is from a newer release")]
    Newer,
    #[error("its summary is damaged")]
    Damaged,
}

/// The devices of one kind and design.
struct Sort {
    /// What most of the devices are like.
    usual: DeviceReport,
    /// How many of the cards no `d` section has named yet.
    unnamed: usize,
}

/// A summary names only the devices that deviate from their sort. In the report, the others have
/// their kind as their name.
pub fn decode(text: &str) -> Result<Report, SummaryError> {
    let mut sections = text
        .trim()
        .split(';')
        .map(|section| section.split(',').collect_vec());
    let machine = parse_machine(&sections.next().unwrap_or_default())?;
    if text.len() > 8 * LIMIT {
        return Err(SummaryError::Damaged);
    }

    let mut report = Report::new(None, machine, Vec::new());
    let mut sorts = Vec::new();
    for section in sections {
        match section.as_slice() {
            ["s", fields @ ..] => sorts.push(parse_sort(fields, &sorts)?),
            ["d", fields @ ..] => report.devices.extend(parse_deviation(fields, &mut sorts)?),
            ["u", fields @ ..] => report.unmet.push(parse_unmet(fields)?),
            _ => {}
        }
    }

    for sort in sorts {
        report
            .devices
            .extend(std::iter::repeat_n(Arc::new(sort.usual), sort.unnamed));
    }
    Ok(report)
}

fn parse_machine(fields: &[&str]) -> Result<Machine, SummaryError> {
    match *fields {
        [VERSION, product, cpus, memory_gib, ref facts @ ..] => Ok(Machine {
            product: optional_text(product),
            cpus: cpus.parse().ok(),
            memory_gib: memory_gib.parse().ok(),
            facts: parse_facts(facts),
        }),
        [version, _, ..] if version.parse::<u32>().is_ok_and(|version| version > 1) => {
            Err(SummaryError::Newer)
        }
        _ => Err(SummaryError::Damaged),
    }
}

fn parse_sort(fields: &[&str], earlier: &[Sort]) -> Result<Sort, SummaryError> {
    let [kind, design, count, label, facts @ ..] = fields else {
        return Err(SummaryError::Damaged);
    };

    let count: usize = count.parse().map_err(|_| SummaryError::Damaged)?;
    let earlier_count: usize = earlier.iter().map(|sort| sort.unnamed).sum();
    if count > MAX_DEVICES - earlier_count {
        return Err(SummaryError::Damaged);
    }

    let mut usual = DeviceReport::new(unescape(kind), unescape(kind), unescape(design));
    usual.label = optional_text(label);
    usual.facts = parse_facts(facts);
    Ok(Sort {
        usual,
        unnamed: count,
    })
}

/// The devices that a `d` section names. They are taken off their sort's count.
fn parse_deviation(
    fields: &[&str],
    sorts: &mut [Sort],
) -> Result<Vec<Arc<DeviceReport>>, SummaryError> {
    let [sort_index, names, state, reason, codes, rest @ ..] = fields else {
        return Err(SummaryError::Damaged);
    };
    let sort_index: usize = sort_index.parse().map_err(|_| SummaryError::Damaged)?;
    let sort = sorts.get_mut(sort_index).ok_or(SummaryError::Damaged)?;

    let mut template = sort.usual.clone();
    if !state.is_empty() {
        template.state = parse_state(state);
    }
    template.reason = optional_text(reason);
    template.faults = rest
        .iter()
        .filter_map(|field| parse_fault(field, reason))
        .take(MAX_FAULTS)
        .collect();
    template.facts.extend(parse_facts(rest));
    template.warnings = codes.split_terminator('/').map(parse_warning).collect();

    let mut devices = Vec::new();
    for name in names.split('/') {
        let mut device = template.clone();
        device.name = unescape(name);
        device.repeats_card = sort.unnamed == 0;
        sort.unnamed = sort.unnamed.saturating_sub(1);
        devices.push(Arc::new(device));
    }
    Ok(devices)
}

fn parse_unmet(fields: &[&str]) -> Result<UnmetExpectation, SummaryError> {
    let [selector, message, ..] = fields else {
        return Err(SummaryError::Damaged);
    };
    Ok(UnmetExpectation::new(
        unescape(selector),
        unescape(message),
        false,
    ))
}

fn parse_facts(fields: &[&str]) -> Facts {
    fields
        .iter()
        .filter_map(|field| field.split_once('='))
        .map(|(name, value)| (long_fact_name(name).to_owned(), unescape(value)))
        .collect()
}

/// `None` for a field that is no fault.
fn parse_fault(field: &str, device_reason: &str) -> Option<FaultReport> {
    let mut parts = field.split('/');
    let code = parts.next()?;
    let remedy = parts.next()?;
    Some(FaultReport {
        code: unescape(code).into(),
        remedy: serde_json::from_value(remedy.into()).unwrap_or(Remedy::Unrecognised),
        reason: optional_text(parts.next().unwrap_or(device_reason)),
    })
}

fn parse_state(field: &str) -> HealthState {
    HealthState::iter()
        .find(|state| state.to_string() == field)
        .unwrap_or(HealthState::Unrecognised)
}

fn parse_warning(code: &str) -> Problem {
    let message = format!("it has the warning {}", unescape(code));
    Problem::warning(
        serde_json::from_value(code.into()).unwrap_or(ProblemCode::Unrecognised),
        message,
    )
}

fn optional_text(field: &str) -> Option<String> {
    if field.is_empty() {
        None
    } else {
        Some(unescape(field))
    }
}
