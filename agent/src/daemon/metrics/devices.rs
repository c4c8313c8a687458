//! The metrics that come from the inventory: what each device is, how it is, and who holds it.

use devagent_catalog::{Device, HealthState, Holder, HolderKind, Inventory};
use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::daemon::metrics::scrape::{Labels, Scrape, device_labels, printable};

const HOLDER_KINDS: [HolderKind; 4] = [
    HolderKind::Lease,
    HolderKind::Pod,
    HolderKind::Process,
    HolderKind::Job,
];

pub(super) fn add(scrape: &mut Scrape, inventory: &Inventory) {
    let devices = &inventory.devices;
    add_info(scrape, devices);
    add_health(scrape, devices);
    add_faults(scrape, devices);
    add_warnings(scrape, devices);
    scrape
        .gauge(
            "unmet_expectations",
            "The config's [[expect]] entries that are not met",
        )
        .add_unlabelled(inventory.node.unmet.len() as f64);
    add_holders(scrape, devices);
    add_trespassers(scrape, devices);
}

fn add_info(scrape: &mut Scrape, devices: &[Device]) {
    let info = scrape.gauge("device_info", "What each device is");
    for device in devices {
        let facts = [
            ("vendor", or_empty(device.vendor)),
            ("model", or_empty(device.model.as_ref())),
            ("pci", or_empty(device.pci)),
            ("driver_version", or_empty(device.driver_version.as_ref())),
            ("owner", device.policy.owner.to_string()),
            ("uuid", or_empty(device.uuid.as_ref())),
        ];
        info.add(labels(device, facts), 1.0);
    }
}

fn add_health(scrape: &mut Scrape, devices: &[Device]) {
    let usable = scrape.gauge("device_usable", "1 if the device can be handed out");
    for device in devices {
        usable.add(labels(device, []), f64::from(device.usable()));
    }

    let health = scrape.gauge("device_health", "1 for the state that the device is in");
    for device in devices {
        for state in HealthState::iter() {
            let is_in_state = device.health().state == state;
            health.add(
                labels(device, [("state", state.to_string())]),
                f64::from(is_in_state),
            );
        }
    }
}

pub(super) fn add_fault_xids(scrape: &mut Scrape, devices: &[Device]) {
    let metric = scrape.gauge("device_fault_xid", "The XID behind the device's fault");
    for device in devices {
        if let Some(xid) = device.fault_xid() {
            metric.add(labels(device, []), f64::from(xid));
        }
    }
}

fn add_faults(scrape: &mut Scrape, devices: &[Device]) {
    let info = scrape.gauge(
        "device_fault_info",
        "Each fault of a device, with its remedy",
    );
    for device in devices {
        // Prometheus refuses a scrape that has a series twice.
        let faults = device.faults().iter();
        for fault in faults.unique_by(|fault| (&fault.code, fault.remedy)) {
            let facts = [
                ("code", fault.code.to_string()),
                ("remedy", fault.remedy.to_string()),
            ];
            info.add(labels(device, facts), 1.0);
        }
    }
}

fn add_warnings(scrape: &mut Scrape, devices: &[Device]) {
    let counts = scrape.gauge("device_warnings", "How many warnings the device has");
    for device in devices {
        counts.add(labels(device, []), device.warnings.len() as f64);
    }

    let info = scrape.gauge("device_warning_info", "Each warning of a degraded device");
    for device in devices {
        for warning in device.warnings.iter().unique_by(|warning| warning.code) {
            info.add(labels(device, [("code", warning.code.to_string())]), 1.0);
        }
    }
}

fn add_holders(scrape: &mut Scrape, devices: &[Device]) {
    let counts = scrape.gauge("device_holders", "The device's holders of each type");
    for device in devices {
        let holders = &device.occupancy.holders;
        for kind in HOLDER_KINDS {
            let count = holders.iter().filter(|holder| holder.kind == kind).count();
            counts.add(labels(device, [("type", kind.to_string())]), count as f64);
        }
    }

    let info = scrape.gauge("device_holder_info", "Who holds each device");
    for device in devices {
        let holders = &device.occupancy.holders;
        for labels in holders
            .iter()
            .map(|holder| holder_labels(device, holder))
            .unique()
        {
            info.add(labels, 1.0);
        }
    }
}

fn add_trespassers(scrape: &mut Scrape, devices: &[Device]) {
    let counts = scrape.gauge(
        "device_trespassers",
        "Processes that use another user's exclusive lease",
    );
    for device in devices.iter().filter(|device| !device.is_nic()) {
        let holders = &device.occupancy.holders;
        let count = holders
            .iter()
            .filter(|holder| holder.trespass_on.is_some())
            .count();
        counts.add(labels(device, []), count as f64);
    }
}

fn labels<const N: usize>(device: &Device, more: [(&'static str, String); N]) -> Labels {
    let mut labels = device_labels(&device.name, &device.id, device.kind);
    labels.extend(more);
    labels
}

fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// No label names a lease or a process, since each new value would be a new series. The job's label
/// is `job_id`, because `job` is Prometheus's own.
fn holder_labels(device: &Device, holder: &Holder) -> Labels {
    let user = match &holder.user {
        Some(name) => name.clone(),
        None => or_empty(holder.uid),
    };
    let job = or_empty(holder.job_number());
    let (namespace, pod) = match holder.kind {
        HolderKind::Pod => holder.id.split_once('/').unwrap_or_default(),
        _ => ("", ""),
    };

    let facts = [
        ("uuid", or_empty(device.uuid.as_ref())),
        ("type", holder.kind.to_string()),
        ("user", user),
        ("job_id", job),
        ("pod", pod.to_owned()),
        ("namespace", namespace.to_owned()),
    ];
    // Two holders whose labels differ only in unprintable characters must count as one series.
    printable(labels(device, facts))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;
    use crate::daemon::metrics::CounterTypes;

    #[test]
    fn a_users_leases_share_one_series_and_a_pod_and_a_job_are_named() {
        let mut inventory = inventory_of("h100");
        let mut holders = vec![
            Holder::new(HolderKind::Pod, "ml/train".to_owned()),
            Holder::new(HolderKind::Job, "4711".to_owned()),
        ];
        for id in ["first", "second"] {
            let mut lease = Holder::new(HolderKind::Lease, id.to_owned());
            lease.uid = Some(1000);
            holders.push(lease);
        }
        inventory.devices[0].occupancy.holders = holders;

        let mut scrape = Scrape::default();
        add_holders(&mut scrape, &inventory.devices[..1]);
        let text = scrape.into_text(CounterTypes::Stated).unwrap();
        let series = text
            .lines()
            .filter(|line| line.starts_with("devagent_device_holder_info"))
            .map(|line| line.split_once(",type=").unwrap().1)
            .collect_vec();

        let expected = [
            r#""pod",user="",job_id="",pod="train",namespace="ml"} 1"#,
            r#""job",user="",job_id="4711",pod="",namespace=""} 1"#,
            r#""lease",user="1000",job_id="",pod="",namespace=""} 1"#,
        ];
        assert_eq!(series, expected);
        assert!(text.contains(r#"type="lease"} 2"#));
    }
}
