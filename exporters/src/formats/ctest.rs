//! `ctest`: a resource specification for `ctest --resource-spec-file`.

use std::num::NonZeroU32;

use devagent_catalog::{Device, DeviceRole, Tenancy};
use itertools::Itertools;
use serde_json::{Map, json};

use crate::quote::pretty;
use crate::render::RenderContext;

/// Ids are the ordinals that the caller's runtime gives its devices, because Kokkos reads them as such. So a device
/// that is sick or not selected keeps its number.
pub(crate) fn render(context: &mut RenderContext<'_>) -> String {
    let offered = context.schedulable();
    let mut local = Map::new();
    for (name, is_gpu) in [("gpus", true), ("npus", false)] {
        let devices = context
            .subject
            .numbering
            .iter()
            .copied()
            .filter(|device| !device.is_nic() && (device.role() == DeviceRole::Gpu) == is_gpu);
        let slots = |device: &Device| match device.tenancy() {
            Tenancy::Single(_) => 1,
            _ => context.options.slots.map(NonZeroU32::get).into_iter().chain(device.policy.slots).min().unwrap_or(1),
        };
        let numbered = devices.enumerate().filter(|(_, device)| offered.iter().any(|other| other.id == device.id));
        let resources =
            numbered.map(|(id, device)| json!({"id": id.to_string(), "slots": slots(device)})).collect_vec();
        if !resources.is_empty() {
            local.insert(name.to_owned(), resources.into());
        }
    }
    pretty(&json!({"version": {"major": 1, "minor": 0}, "local": [local]}))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, parsed, rendered};

    #[test]
    fn a_device_keeps_its_number_when_others_are_left_out() {
        let spec = parsed(&rendered(&inventory_of("h100"), "gpu2 gpu5 rdma", render));
        assert_eq!(spec["local"], json!([{"gpus": [{"id": "2", "slots": 1}, {"id": "5", "slots": 1}]}]));
    }
}
