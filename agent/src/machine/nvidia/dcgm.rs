//! The series that stand in for dcgm-exporter's.

use std::collections::BTreeMap;

use devagent_catalog::nvidia::{DCGM_SERIES, dcgm_labels, dcgm_value};
use devagent_catalog::{Device, HolderKind, Inventory, PciAddress, Samples};
use itertools::Itertools;

pub type Labels = Vec<(&'static str, String)>;

/// What those series need of each card beyond the inventory.
#[derive(Clone, Default)]
pub struct CardFacts {
    pub(super) uuids: BTreeMap<PciAddress, String>,
    pub(super) last_xids: BTreeMap<PciAddress, u32>,
}

pub struct Metric {
    pub name: String,
    pub help: &'static str,
    pub series: Vec<(Labels, f64)>,
}

/// A device that several pods or jobs hold has a series for each.
fn label_sets(inventory: &Inventory, device: &Device, facts: &CardFacts) -> Vec<Labels> {
    let Some(own) = dcgm_labels(inventory, device, &|pci| facts.uuids.get(&pci).cloned()) else { return Vec::new() };
    let of_holders = device.occupancy.holders.iter().filter_map(|holder| match holder.kind {
        HolderKind::Pod => {
            let (namespace, pod) = holder.id.split_once('/')?;
            let container = holder.command.clone().map(|name| ("container", name));
            Some(container.into_iter().chain([("namespace", namespace.to_owned()), ("pod", pod.to_owned())]).collect())
        }
        HolderKind::Job => Some(vec![("hpc_job", holder.id.clone())]),
        _ => None,
    });
    let sets = of_holders.unique().map(|more: Labels| [own.clone(), more].concat()).collect_vec();
    if sets.is_empty() { vec![own] } else { sets }
}

pub fn metrics(inventory: &Inventory, samples: &Samples, facts: &CardFacts) -> Vec<Metric> {
    let devices = inventory
        .devices
        .iter()
        .filter_map(|device| Some((device, samples.get(&device.id)?, label_sets(inventory, device, facts))));
    let devices = devices.collect_vec();
    let metric = |&(name, help): &(&str, &'static str)| {
        let series = devices.iter().flat_map(|(device, sample, label_sets)| {
            let last_xid = device.pci.and_then(|pci| facts.last_xids.get(&pci)).copied();
            let value = dcgm_value(name, sample, device.partition.is_some(), last_xid);
            let code = (name == "DEV_XID_ERRORS").then(|| ("err_code", last_xid.unwrap_or(0).to_string()));
            label_sets
                .iter()
                .filter_map(move |labels| Some((labels.iter().cloned().chain(code.clone()).collect(), value?)))
        });
        Metric { name: format!("DCGM_FI_{name}"), help, series: series.collect() }
    };
    DCGM_SERIES.iter().map(metric).collect()
}
