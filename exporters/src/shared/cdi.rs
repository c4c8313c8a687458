//! Container Device Interface specs, which the `cdi` format and the DRA driver both write.

use devagent_catalog::Mount;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::quote::{pretty, without_empty};
use crate::shared::bundle::{Bundle, access};
use crate::shared::domain::DOMAIN;

/// The oldest version that allows a name to start with a digit, and the newest that Podman 4 reads.
const VERSION: &str = "0.5.0";

pub(crate) fn file_name(class: &str, grant: Option<&str>) -> String {
    match grant {
        Some(grant) => format!("{DOMAIN}-{class}_{grant}.json"),
        None => format!("{DOMAIN}-{class}.json"),
    }
}

/// The text of a spec that has one CDI device for each name and bundle.
pub(crate) fn spec(class: &str, devices: &[(String, Bundle)]) -> String {
    let devices = devices
        .iter()
        .map(|(name, bundle)| json!({"name": name, "containerEdits": container_edits(bundle)}));
    pretty(&json!({
        "cdiVersion": VERSION,
        "kind": format!("{DOMAIN}/{class}"),
        "devices": devices.collect_vec(),
    }))
}

/// Device files are given by path alone. The engine looks up their numbers, which can change with
/// each boot.
fn container_edits(bundle: &Bundle) -> Value {
    let nodes = bundle.nodes.iter().map(|node| json!({"path": node}));
    without_empty(json!({
        "deviceNodes": nodes.collect_vec(),
        "env": bundle.env_entries(),
        "mounts": bundle.mounts.iter().map(mount_entry).collect_vec(),
    }))
}

fn mount_entry(mount: &Mount) -> Value {
    let may_be_device = mount.host.starts_with("/dev/");
    let restriction = if may_be_device { "noexec" } else { "nodev" };
    json!({
        "hostPath": mount.host,
        "containerPath": mount.container,
        "options": [access(mount), "nosuid", restriction, "bind"],
    })
}
