//! `ctest`: a resource specification for `ctest --resource-spec-file`.

use std::num::NonZeroU32;

use devagent_catalog::{Device, Kind, Tenancy};
use itertools::Itertools;
use serde_json::{Map, json};

use crate::format::{Job, pretty};

/// Ids are the ordinals that the caller's runtime gives its devices, because Kokkos reads them as such. So a device
/// that is sick or not selected keeps its number.
pub(crate) fn render(job: &mut Job<'_>) -> String {
    let offered = job.schedulable();
    let mut local = Map::new();
    for (name, is_gpu) in [("gpus", true), ("npus", false)] {
        let devices = job
            .subject
            .numbering
            .iter()
            .copied()
            .filter(|device| !device.is_nic() && (device.kind == Kind::Gpu) == is_gpu);
        let slots = |device: &Device| match device.tenancy() {
            Tenancy::Single(_) => 1,
            _ => job.options.slots.map(NonZeroU32::get).into_iter().chain(device.slots).min().unwrap_or(1),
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
