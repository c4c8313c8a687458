//! Checks and describes the families' grouping rules.

use itertools::Itertools;

use crate::model::device::Device;
use crate::model::family::Grouping;
use crate::model::held::Held;
use crate::text;

/// A device's rule in words: `trn1 devices go in aligned groups of 1, 4, 8 or 16`
pub(super) fn describe(device: &Device) -> String {
    let name = device
        .architecture
        .clone()
        .unwrap_or_else(|| device.kind.to_string());
    match device.grouping() {
        Grouping::Any => format!("{name} devices go in any set"),
        Grouping::Consecutive => format!("{name} devices must have consecutive numbers"),
        Grouping::Aligned([1]) => {
            format!("{name} devices go one at a time on a node that lacks a full set of them")
        }
        Grouping::Aligned(sizes) => format!(
            "{name} devices go in aligned groups of {}",
            text::listed(sizes, "or")
        ),
        Grouping::PreferAligned(sizes) => {
            format!("{name} devices go in sets of {}", text::listed(sizes, "or"))
        }
    }
}

pub(super) fn allows_count(grouping: Grouping, count: usize) -> bool {
    match grouping {
        Grouping::Any | Grouping::Consecutive => true,
        Grouping::Aligned(sizes) | Grouping::PreferAligned(sizes) => {
            sizes.iter().any(|&size| size as usize == count)
        }
    }
}

/// Whether these positions, in ascending order, are consecutive. Unless the rule allows any run,
/// they must also start at a multiple of their number.
pub(super) fn is_run(grouping: Grouping, positions: &[u32]) -> bool {
    let is_consecutive = positions
        .iter()
        .tuple_windows()
        .all(|(a, b)| a.checked_add(1) == Some(*b));
    let is_aligned = positions
        .first()
        .is_some_and(|&first| (first as usize).is_multiple_of(positions.len()));
    is_consecutive && (is_aligned || grouping == Grouping::Consecutive)
}

/// Whether a set of `count` devices is valid only if it is a run.
pub(super) fn needs_run(grouping: Grouping, count: usize) -> bool {
    matches!(grouping, Grouping::Consecutive | Grouping::Aligned(_)) && count > 1
}

/// Says how a set that a scheduler has chosen falls short of a group. Unlike [`broken_rule`], it
/// also checks the alignment that a family only prefers.
pub fn broken_group(held: &[Held<'_>]) -> Option<String> {
    if let Some(rule) = broken_rule(held) {
        return Some(rule);
    }

    let cards = held
        .iter()
        .map(|held| held.device)
        .filter(|card| matches!(card.grouping(), Grouping::PreferAligned(_)))
        .collect_vec();
    let grouping = cards.first()?.grouping();

    // Nothing can be said of a set in which some card's position is unknown.
    let mut positions = Vec::new();
    for card in &cards {
        positions.push(card.position()?);
    }
    positions.sort_unstable();
    if is_run(grouping, &positions) {
        return None;
    }

    Some(format!(
        "{} are modules {}, which are not an aligned group",
        list_names(&cards),
        text::listed(&positions, "and")
    ))
}

/// Says in one line which hard rule this set breaks, if any.
pub fn broken_rule(held: &[Held<'_>]) -> Option<String> {
    for family in held.iter().map(|held| held.device.family).unique() {
        let devices = held
            .iter()
            .map(|held| held.device)
            .filter(|device| device.family == family)
            .unique_by(|device| &device.id)
            .collect_vec();
        if !is_valid_set(&devices) {
            return Some(format!(
                "{} break the grouping rule: {}",
                list_names(&devices),
                describe(devices[0])
            ));
        }
    }
    None
}

/// Whether one or more devices of one family keep to its hard rule.
fn is_valid_set(devices: &[&Device]) -> bool {
    let grouping = devices[0].grouping();
    if !allows_count(grouping, devices.len()) {
        return false;
    }
    if !needs_run(grouping, devices.len()) {
        return true;
    }

    let positions = devices
        .iter()
        .filter_map(|device| device.position())
        .sorted()
        .collect_vec();
    is_run(grouping, &positions)
}

fn list_names(devices: &[&Device]) -> String {
    text::listed(devices.iter().map(|device| &device.name), "and")
}
