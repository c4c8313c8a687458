//! The series that stand in for dcgm-exporter's.

use std::collections::BTreeMap;

use devagent_catalog::nvidia::{DCGM_SERIES, dcgm_labels, dcgm_value};
use devagent_catalog::{Device, Holder, HolderKind, Inventory, PciAddress, Sample, Samples};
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

/// A device that has a sample, with what all of its series share.
struct SampledDevice<'a> {
    device: &'a Device,
    sample: &'a Sample,
    /// A later XID, such as that of a job's clean-up, does not hide the one that broke the device.
    xid: Option<u32>,
    label_sets: Vec<Labels>,
}

pub fn metrics(inventory: &Inventory, samples: &Samples, facts: &CardFacts) -> Vec<Metric> {
    let mut devices = Vec::new();
    for device in &inventory.devices {
        let Some(sample) = samples.get(&device.id) else {
            continue;
        };
        let last_xid = device.pci.and_then(|pci| facts.last_xids.get(&pci));
        devices.push(SampledDevice {
            device,
            sample,
            xid: device.fault_xid().or(last_xid.copied()),
            label_sets: label_sets(inventory, device, facts),
        });
    }

    let mut metrics = Vec::new();
    for &(name, help) in DCGM_SERIES {
        let series = devices
            .iter()
            .flat_map(|device| device.series(name))
            .collect();
        metrics.push(Metric {
            name: format!("DCGM_FI_{name}"),
            help,
            series,
        });
    }
    metrics
}

impl SampledDevice<'_> {
    /// The device's series in the metric of this name.
    fn series(&self, name: &str) -> Vec<(Labels, f64)> {
        let is_partition = self.device.partition.is_some();
        let Some(value) = dcgm_value(name, self.sample, is_partition, self.xid) else {
            return Vec::new();
        };

        let mut series = Vec::new();
        for labels in &self.label_sets {
            let mut labels = labels.clone();
            if name == "DEV_XID_ERRORS" {
                labels.push(("err_code", self.xid.unwrap_or(0).to_string()));
            }
            series.push((labels, value));
        }
        series
    }
}

/// A device that several pods or jobs hold has a series for each of them.
fn label_sets(inventory: &Inventory, device: &Device, facts: &CardFacts) -> Vec<Labels> {
    let Some(device_labels) = dcgm_labels(inventory, device, &|pci| facts.uuids.get(&pci).cloned())
    else {
        return Vec::new();
    };

    let holders = device
        .occupancy
        .holders
        .iter()
        .filter_map(holder_labels)
        .unique();
    let sets = holders
        .map(|labels| [device_labels.clone(), labels].concat())
        .collect_vec();
    if sets.is_empty() {
        return vec![device_labels];
    }
    sets
}

/// `None` for a holder that is neither a pod nor a job.
fn holder_labels(holder: &Holder) -> Option<Labels> {
    match holder.kind {
        HolderKind::Pod => {
            let (namespace, pod) = holder.id.split_once('/')?;
            let mut labels = Labels::new();
            if let Some(container) = &holder.command {
                labels.push(("container", container.clone()));
            }
            labels.push(("namespace", namespace.to_owned()));
            labels.push(("pod", pod.to_owned()));
            Some(labels)
        }
        HolderKind::Job => Some(vec![("hpc_job", holder.id.clone())]),
        _ => None,
    }
}
