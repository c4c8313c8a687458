//! `flux` and `flux-config`: this node as Flux's R, and as a `[[resource.config]]` entry.
//!
//! Flux knows only cores and GPUs. Other accelerators pose as GPUs where the node has none, and
//! each kind and model is a property.

use devagent_catalog::{CpuList, Device, DeviceRole, Inventory};
use itertools::Itertools;
use serde_json::json;

use crate::quote::{self, pretty};
use crate::render::{RenderContext, RenderError};

struct Resources<'a> {
    host: &'a str,
    cores: CpuList,
    gpus: CpuList,
    properties: Vec<String>,
}

pub(crate) fn resource_set(context: &mut RenderContext<'_>) -> Result<String, RenderError> {
    let Resources {
        host,
        cores,
        gpus,
        properties,
    } = resources(context)?;

    let mut execution =
        json!({"R_lite": [{"rank": "0", "children": {"core": cores}}], "nodelist": [host]});
    if !gpus.is_empty() {
        execution["R_lite"][0]["children"]["gpu"] = json!(gpus);
        execution["properties"] = properties.into_iter().map(|name| (name, "0")).collect();
    }
    Ok(pretty(&json!({"version": 1, "execution": execution})))
}

pub(crate) fn config(context: &mut RenderContext<'_>) -> Result<String, RenderError> {
    let Resources {
        host,
        cores,
        gpus,
        properties,
    } = resources(context)?;

    let mut text = format!("[[resource.config]]\nhosts = \"{host}\"\ncores = \"{cores}\"\n");
    if !gpus.is_empty() {
        let properties = properties.iter().map(|name| quote::string(name)).join(", ");
        text += &format!("gpus = \"{gpus}\"\nproperties = [{properties}]\n");
    }
    Ok(text)
}

fn resources<'a>(context: &mut RenderContext<'a>) -> Result<Resources<'a>, RenderError> {
    let inventory = context.subject.inventory;
    let Some(cores) = inventory.node.cores else {
        return Err(RenderError("the node's cores are unknown".to_owned()));
    };

    let offered = context.schedulable();
    Ok(Resources {
        host: context.node_name()?,
        cores: (0..cores).collect(),
        gpus: gpu_ids(inventory, &offered),
        properties: properties(&offered),
    })
}

/// The ids of the offered devices of one family, which is a family of GPUs if there is one. Flux
/// puts the ids into the runtime's variable as they are, so they count over the whole node.
fn gpu_ids(inventory: &Inventory, offered: &[&Device]) -> CpuList {
    let first = offered
        .iter()
        .min_by_key(|device| (device.role() != DeviceRole::Gpu, device.family));
    let Some(first) = first else {
        return CpuList::default();
    };

    let numbering = inventory
        .devices
        .iter()
        .filter(|device| device.family == first.family && device.sysfs.is_some())
        .sorted_by_key(|device| device.runtime_order());
    (0..)
        .zip(numbering)
        .filter(|(_, device)| offered.iter().any(|other| other.id == device.id))
        .map(|(id, _)| id)
        .collect()
}

fn properties(offered: &[&Device]) -> Vec<String> {
    let mut names = Vec::new();
    for device in offered {
        names.push(device.kind.to_string());
        if let Some(model) = device.label_model().and_then(quote::short_model) {
            names.push(model);
        }
    }
    names.into_iter().unique().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, parsed, rendered};

    #[test]
    fn other_accelerators_pose_as_gpus() {
        let inventory = inventory_of("goya");
        let set = parsed(&rendered(&inventory, "all", resource_set).unwrap());
        assert_eq!(
            set["execution"]["R_lite"][0]["children"],
            json!({"core": "0-15", "gpu": "0-1"})
        );

        let entry = rendered(&inventory, "hl1", config).unwrap();
        assert!(entry.ends_with("gpus = \"1\"\nproperties = [\"habana\", \"hl1000\"]\n"));
    }
}
