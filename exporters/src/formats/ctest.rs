//! `ctest`: a resource specification for `ctest --resource-spec-file`.

use devagent_catalog::{Device, DeviceRole, Tenancy};
use serde_json::{Map, Value, json};

use crate::quote::pretty;
use crate::render::{Options, RenderContext};

pub(crate) fn render(context: &mut RenderContext<'_>) -> String {
    let offered = context.schedulable();
    let accelerators = context
        .subject
        .numbering
        .iter()
        .copied()
        .filter(|device| !device.is_nic());
    let (gpus, npus): (Vec<_>, Vec<_>) =
        accelerators.partition(|device| device.role() == DeviceRole::Gpu);

    let mut local = Map::new();
    for (name, numbering) in [("gpus", gpus), ("npus", npus)] {
        let resources = resources(&numbering, &offered, context.options);
        if !resources.is_empty() {
            local.insert(name.to_owned(), resources.into());
        }
    }
    pretty(&json!({"version": {"major": 1, "minor": 0}, "local": [local]}))
}

/// Ids are the ordinals that the caller's runtime gives its devices, because Kokkos reads them as
/// such. A device that is unhealthy or not selected therefore keeps its number.
fn resources(numbering: &[&Device], offered: &[&Device], options: &Options) -> Vec<Value> {
    let mut resources = Vec::new();
    for (id, device) in numbering.iter().enumerate() {
        if offered.iter().any(|other| other.id == device.id) {
            resources.push(json!({"id": id.to_string(), "slots": slots(device, options)}));
        }
    }
    resources
}

fn slots(device: &Device, options: &Options) -> u32 {
    if matches!(device.tenancy(), Tenancy::Single(_)) {
        return 1;
    }
    match (options.slots, device.policy.slots) {
        (Some(requested), Some(configured)) => requested.get().min(configured),
        (Some(requested), None) => requested.get(),
        (None, configured) => configured.unwrap_or(1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, parsed, rendered};

    #[test]
    fn a_device_keeps_its_number_when_others_are_left_out() {
        let spec = parsed(&rendered(&inventory_of("h100"), "gpu2 gpu5 rdma", render));
        assert_eq!(
            spec["local"],
            json!([{"gpus": [{"id": "2", "slots": 1}, {"id": "5", "slots": 1}]}])
        );
    }
}
