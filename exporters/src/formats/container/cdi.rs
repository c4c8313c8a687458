//! `cdi`: Container Device Interface specs, one for each kind.

use std::collections::BTreeMap;

use devagent_catalog::{Device, Held, Kind};
use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::render::{RenderContext, Subject};
use crate::settings::containers::DriverFiles;
use crate::shared::bundle::Bundle;
use crate::shared::cdi::{file_name, spec};

/// The name of the entry that has every device of a spec.
const ALL: &str = "all";

/// The specs by their file names. `None` is a spec that must no longer exist.
pub(crate) fn render(context: &mut RenderContext<'_>) -> BTreeMap<String, Option<String>> {
    let subject = context.subject;
    let usable = context.usable();

    let mut files = BTreeMap::new();
    let mut warnings = Vec::new();
    for kind in Kind::iter() {
        if is_deselected(subject, kind) {
            continue;
        }

        let held = usable
            .iter()
            .filter(|held| held.device.kind == kind)
            .cloned()
            .collect_vec();
        let entries = match subject.grant {
            Some(grant) => vec![(grant.to_owned(), bundle(subject, &held))],
            None => node_entries(subject, &held),
        };
        for (_, bundle) in &entries {
            warnings.extend_from_slice(&bundle.warnings);
        }

        // An engine rejects a spec with no devices.
        let class = kind.to_string();
        let text = if held.is_empty() {
            None
        } else {
            Some(spec(&class, &entries))
        };
        files.insert(file_name(&class, subject.grant), text);
    }

    context.warnings.extend(warnings.into_iter().unique());
    files
}

/// Whether the node has devices of this kind and none of them is selected. Their spec is then left
/// alone, since another export may have written it.
fn is_deselected(subject: &Subject<'_>, kind: Kind) -> bool {
    let is_selected = subject.devices().any(|device| device.kind == kind);
    !is_selected
        && subject
            .inventory
            .devices
            .iter()
            .any(|device| device.kind == kind)
}

/// A spec cannot name a runtime or another spec, so it always mounts the driver's files itself.
fn bundle(subject: &Subject<'_>, held: &[Held<'_>]) -> Bundle {
    Bundle::new(
        subject.inventory,
        held,
        DriverFiles::Mounts,
        subject.preferences,
    )
}

/// An entry for each device, and one for all of them.
fn node_entries(subject: &Subject<'_>, held: &[Held<'_>]) -> Vec<(String, Bundle)> {
    let mut entries = Vec::new();
    for one in held {
        let bundle = combinable_bundle(subject, std::slice::from_ref(one));
        entries.push((device_name(one.device), bundle));
    }

    // Nobody has asked for all of the devices yet, so what is wrong with that set deserves no
    // warning.
    let mut all = combinable_bundle(subject, held);
    all.warnings.clear();
    entries.push((ALL.to_owned(), all));
    entries
}

/// A bundle that a container can be given together with others. Engines overwrite a repeated
/// variable, so the variables that list devices are left out.
fn combinable_bundle(subject: &Subject<'_>, held: &[Held<'_>]) -> Bundle {
    let mut bundle = bundle(subject, held);
    bundle.env.retain(|name, _| bundle.constant.contains(name));
    for (name, value) in held.iter().filter_map(|held| held.device.runtime_switch()) {
        bundle.env.insert(name.to_owned(), value.to_owned());
    }
    bundle
}

/// The device's name if CDI allows it, or else its id. One bad name would void the whole file, and
/// users may name a software NIC anything.
fn device_name(device: &Device) -> String {
    let name = &device.name;
    let is_valid = name != ALL
        && name.trim_matches(|c: char| !c.is_ascii_alphanumeric()) == name
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if is_valid {
        name.clone()
    } else {
        device.id.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, parsed, rendered};

    #[test]
    fn a_selection_touches_no_spec_of_the_nodes_other_kinds() {
        let files = rendered(&inventory_of("hl205"), "accel3", render);
        assert!(!files.contains_key("devagent.io-rdma.json"));
        assert_eq!(files["devagent.io-gpu.json"], None);
        let spec = parsed(files["devagent.io-habana.json"].as_ref().unwrap());
        assert_eq!(
            [&spec["devices"][0]["name"], &spec["devices"][1]["name"]],
            ["accel3", "all"]
        );
        assert!(spec["devices"][0]["containerEdits"]["env"].is_null());
    }
}
