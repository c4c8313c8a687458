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

/// With `per_holder`, a device that several pods or jobs hold has a series for each of them.
pub fn metrics(
    inventory: &Inventory,
    samples: &Samples,
    facts: &CardFacts,
    per_holder: bool,
) -> Vec<Metric> {
    let node_name = std::env::var("NODE_NAME").ok();
    let node_name = node_name.as_deref().filter(|name| !name.is_empty());
    let card_uuid = |pci| facts.uuids.get(&pci).cloned();

    let mut devices = Vec::new();
    for device in &inventory.devices {
        let Some(sample) = samples.get(&device.id) else {
            continue;
        };
        let Some(labels) = dcgm_labels(inventory, device, node_name, &card_uuid) else {
            continue;
        };
        let last_xid = device.pci.and_then(|pci| facts.last_xids.get(&pci));
        devices.push(SampledDevice {
            device,
            sample,
            xid: device.fault_xid().or(last_xid.copied()),
            label_sets: label_sets(labels, &device.occupancy.holders, per_holder),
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

/// One series for a shared device keeps sums right. It names the first holder by its labels, so
/// that it stays the same series from scrape to scrape.
fn label_sets(device_labels: Labels, holders: &[Holder], per_holder: bool) -> Vec<Labels> {
    let holders = holders.iter().filter_map(holder_labels).sorted().dedup();
    let mut sets = holders
        .map(|labels| [device_labels.clone(), labels].concat())
        .collect_vec();
    if sets.is_empty() {
        return vec![device_labels];
    }

    if !per_holder {
        sets.truncate(1);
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
        HolderKind::Job => Some(vec![("hpc_job", holder.job_number()?.to_owned())]),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_device_has_one_series_unless_each_holder_is_asked_for() {
        let holders = ["ml/b", "ml/a"].map(|id| Holder::new(HolderKind::Pod, id.to_owned()));
        let of_pod = |pod: &str| vec![("namespace", "ml".to_owned()), ("pod", pod.to_owned())];

        assert_eq!(label_sets(Labels::new(), &holders, false), [of_pod("a")]);
        assert_eq!(
            label_sets(Labels::new(), &holders, true),
            [of_pod("a"), of_pod("b")]
        );
        assert_eq!(label_sets(Labels::new(), &[], false), [Labels::new()]);
    }
}
