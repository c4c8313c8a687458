//! `flux` and `flux-config`: this node as Flux's R, and as a `[[resource.config]]` entry.
//!
//! Flux knows only cores and GPUs. Other accelerators pose as GPUs where the node has none, and each kind and model is
//! a property.

use devagent_catalog::{CpuList, Kind};
use itertools::Itertools;
use serde_json::{Map, Value, json};

use crate::format::{Job, RenderError, pretty};
use crate::quote;

struct Resources<'a> {
    host: &'a str,
    cores: CpuList,
    gpus: CpuList,
    properties: Vec<String>,
}

fn resources<'a>(job: &mut Job<'a>) -> Result<Resources<'a>, RenderError> {
    let inventory = job.subject.inventory;
    let cores = inventory.node.cores.ok_or_else(|| RenderError("the node's cores are unknown".to_owned()))?;
    let offered = job.schedulable();
    let family =
        offered.iter().min_by_key(|device| (device.kind != Kind::Gpu, device.family)).map(|device| device.family);
    // Flux puts the ids into CUDA_VISIBLE_DEVICES as they are, so they count over the whole node.
    let numbered = inventory.devices.iter().filter(|device| Some(device.family) == family && device.sysfs.is_some());
    let numbered = (0..).zip(numbered.sorted_by_key(|device| device.runtime_order()));
    let gpus =
        numbered.filter(|(_, device)| offered.iter().any(|other| other.id == device.id)).map(|(id, _)| id).collect();
    let names = offered
        .iter()
        .flat_map(|device| [Some(device.kind.to_string()), device.model.as_deref().and_then(quote::short_model)]);
    Ok(Resources {
        host: job.node_name()?,
        cores: (0..cores).collect(),
        gpus,
        properties: names.flatten().unique().collect(),
    })
}

pub(crate) fn resource_set(job: &mut Job<'_>) -> Result<String, RenderError> {
    let Resources { host, cores, gpus, properties } = resources(job)?;
    let mut execution = json!({"R_lite": [{"rank": "0", "children": {"core": cores}}], "nodelist": [host]});
    if !gpus.is_empty() {
        execution["R_lite"][0]["children"]["gpu"] = json!(gpus);
        execution["properties"] =
            properties.into_iter().map(|name| (name, Value::from("0"))).collect::<Map<_, _>>().into();
    }
    Ok(pretty(&json!({"version": 1, "execution": execution})))
}

pub(crate) fn config(job: &mut Job<'_>) -> Result<String, RenderError> {
    let Resources { host, cores, gpus, properties } = resources(job)?;
    let mut text = format!("[[resource.config]]\nhosts = \"{host}\"\ncores = \"{cores}\"\n");
    if !gpus.is_empty() {
        text += &format!(
            "gpus = \"{gpus}\"\nproperties = [{}]\n",
            properties.iter().map(|name| quote::string(name)).join(", ")
        );
    }
    Ok(text)
}
