//! Checks that the devices which Kubernetes has chosen for a container can work together.

use devagent_catalog::{Held, text};
use itertools::Itertools;

use crate::shared::resources::broken_runtime_rule;

/// Says how this set breaks a grouping rule, if it does.
pub(crate) fn violation(held: &[Held<'_>]) -> Option<String> {
    if has_valid_units(held) {
        return broken_runtime_rule(held);
    }

    let cores = text::listed(held.iter().map(describe_units), "and");
    Some(format!(
        "cores {cores} break the grouping rule: cores are consecutive in one device, or whole \
         devices"
    ))
}

fn has_valid_units(held: &[Held<'_>]) -> bool {
    match held {
        [one] => one
            .unit_indices()
            .iter()
            .tuple_windows()
            .all(|(unit, next)| unit + 1 == *next),
        several => several.iter().all(Held::is_whole),
    }
}

fn describe_units(held: &Held<'_>) -> String {
    let units = held.unit_indices().iter().join(",");
    format!("{units} of {}", held.device.name)
}
