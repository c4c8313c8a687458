//! `cdi`: Container Device Interface specs, one for each kind.

use std::collections::BTreeMap;

use devagent_catalog::{Device, Held, Kind};
use itertools::Itertools;
use serde_json::{Value, json};
use strum::IntoEnumIterator;

use super::{Bundle, without_empty};
use crate::format::{Job, pretty};
use crate::{ContainerSettings, DOMAIN};

/// The oldest version that allows a name to start with a digit, and the newest that Podman 4 reads.
const VERSION: &str = "0.5.0";

pub(crate) fn render(job: &mut Job<'_>) -> BTreeMap<String, Option<String>> {
    let (usable, inventory) = (job.usable(), job.subject.inventory);
    let mut warnings = Vec::new();
    // A spec cannot name a runtime or another spec, so it always mounts the driver's files itself.
    let mut bundle = |held: &[Held<'_>]| {
        let mut bundle = Bundle::new(inventory, held, &ContainerSettings::default());
        warnings.append(&mut bundle.warnings);
        bundle
    };
    let file = |kind: Kind| {
        let held = usable.iter().filter(|held| held.device.kind == kind).cloned().collect_vec();
        let devices = match job.subject.grant {
            Some(grant) => vec![(grant.to_owned(), bundle(&held))],
            None => {
                // Engines overwrite a repeated variable, so those of two devices would not add up.
                let mut without_lists = |held: &[Held<'_>]| {
                    let switches = held.iter().filter_map(|held| held.device.runtime_switch());
                    Bundle {
                        env: switches.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(),
                        ..bundle(held)
                    }
                };
                let each = held.chunks(1).map(|one| (device_name(one[0].device), without_lists(one))).collect_vec();
                each.into_iter().chain([("all".to_owned(), without_lists(&held))]).collect()
            }
        };
        // An engine rejects a spec with no devices.
        (file_name(&kind.to_string(), job.subject.grant), (!held.is_empty()).then(|| spec(&kind.to_string(), &devices)))
    };
    let files = Kind::iter().map(file).collect();
    job.warnings.extend(warnings.into_iter().unique());
    files
}

pub(crate) fn file_name(class: &str, grant: Option<&str>) -> String {
    format!("{DOMAIN}-{class}{}.json", grant.map(|grant| format!("_{grant}")).unwrap_or_default())
}

/// One bad name would void the whole file, and users may name a software NIC anything.
fn device_name(device: &Device) -> String {
    let name = &device.name;
    let is_valid = name != "all"
        && name.trim_matches(|c: char| !c.is_ascii_alphanumeric()) == name
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if is_valid { name.clone() } else { device.id.to_string() }
}

/// Nodes go by path alone: the engine looks up their numbers, which can change with each boot.
pub(crate) fn spec(class: &str, devices: &[(String, Bundle)]) -> String {
    let device = |(name, bundle): &(String, Bundle)| -> Value {
        let options = ["ro", "nosuid", "nodev", "bind"];
        let mounts = bundle
            .mounts
            .iter()
            .map(|mount| json!({"hostPath": mount.host, "containerPath": mount.container, "options": options}));
        let nodes = bundle.nodes.iter().map(|node| json!({"path": node}));
        let edits =
            json!({"deviceNodes": nodes.collect_vec(), "env": bundle.env_entries(), "mounts": mounts.collect_vec()});
        json!({"name": name, "containerEdits": without_empty(edits)})
    };
    pretty(
        &json!({"cdiVersion": VERSION, "kind": format!("{DOMAIN}/{class}"), "devices": devices.iter().map(device).collect_vec()}),
    )
}
