//! Counts each user's idle device time since the agent's start, for the metrics.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use devagent_catalog::{Holder, HolderKind, Inventory, text};
use itertools::Itertools;

use crate::base::sync::lock;
use crate::protocol::privacy::Viewer;
use crate::protocol::usage::Interval;

/// A user who has held nothing for this long loses its series.
const MAX_ABSENCE: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub(super) struct IdleTime(Mutex<HashMap<Tenant, Count>>);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Tenant {
    User(u32),
    Namespace(String),
}

struct Count {
    seconds: f64,
    user_name: Option<String>,
    last_held: Instant,
}

impl Tenant {
    /// A process that has no lease holds nothing.
    fn of(holder: &Holder) -> Option<Self> {
        match holder.kind {
            HolderKind::Lease | HolderKind::Job => holder.uid.map(Self::User),
            HolderKind::Pod => {
                let (namespace, _) = holder.id.split_once('/')?;
                Some(Self::Namespace(namespace.to_owned()))
            }
            HolderKind::Process | HolderKind::Unrecognised => None,
        }
    }
}

impl IdleTime {
    /// A device counts once for a user who holds it twice, and is split equally among users.
    pub fn add(&self, interval: &Interval, inventory: &Inventory) {
        let now = Instant::now();
        let mut counts = lock(&self.0);
        for device in inventory.devices.iter().filter(|device| !device.is_nic()) {
            let Some(busy) = interval.devices.get(&device.id).and_then(|work| work.busy) else {
                continue;
            };
            let holders = device.occupancy.holders.iter();
            let tenants = holders
                .filter_map(|holder| Some((Tenant::of(holder)?, holder)))
                .unique_by(|(tenant, _)| tenant.clone())
                .collect_vec();

            let seconds = (1.0 - busy) * interval.measured_seconds() / tenants.len() as f64;
            for (tenant, holder) in tenants {
                let count = counts.entry(tenant).or_insert(Count {
                    seconds: 0.0,
                    user_name: None,
                    last_held: now,
                });
                count.seconds += seconds;
                count.last_held = now;
                if count.user_name.is_none() {
                    count.user_name.clone_from(&holder.user);
                }
            }
        }
        counts.retain(|_, count| now - count.last_held < MAX_ABSENCE);
    }

    /// The seconds by user and namespace, one of which is empty.
    pub fn seen_by(&self, viewer: Viewer) -> BTreeMap<(String, String), f64> {
        let mut series = BTreeMap::new();
        for (tenant, count) in lock(&self.0).iter() {
            let labels = match tenant {
                Tenant::User(uid) if viewer.sees_commands_of(Some(*uid)) => {
                    let name = count.user_name.clone().unwrap_or_else(|| uid.to_string());
                    (text::printable(&name), String::new())
                }
                Tenant::Namespace(name) if viewer != Viewer::WithoutPods => {
                    (String::new(), text::printable(name))
                }
                Tenant::User(_) | Tenant::Namespace(_) => continue,
            };
            *series.entry(labels).or_default() += count.seconds;
        }
        series
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;
    use crate::protocol::usage::Work;

    fn holder(kind: HolderKind, uid: u32) -> Holder {
        let mut holder = Holder::new(kind, "ml/train".to_owned());
        holder.uid = Some(uid);
        holder
    }

    #[test]
    fn a_device_counts_once_and_only_while_its_load_is_known() {
        use HolderKind::{Job, Lease, Pod, Process};

        let mut inventory = inventory_of("h100");
        let mut interval = Interval {
            // The agent was stopped for most of this time.
            seconds: 600.0,
            period: Duration::from_secs(5),
            ..Interval::default()
        };
        let uses = [
            (Some(0.25), vec![holder(Job, 1), holder(Lease, 1)]),
            (Some(0.0), vec![holder(Lease, 1), holder(Lease, 2)]),
            (Some(0.5), vec![holder(Pod, 0), holder(Process, 3)]),
            (None, vec![holder(Lease, 4)]),
        ];
        for (device, (busy, holders)) in inventory.devices.iter_mut().zip(uses) {
            device.occupancy.holders = holders;
            let work = Work {
                busy,
                ..Work::default()
            };
            interval.devices.insert(device.id.clone(), work);
        }
        let idle_time = IdleTime::default();
        idle_time.add(&interval, &inventory);

        let seen = |viewer| {
            let series = idle_time.seen_by(viewer).into_iter();
            series
                .map(|((user, namespace), seconds)| format!("{user}{namespace} {seconds}"))
                .join(", ")
        };
        assert_eq!(seen(Viewer::Everything), "ml 4, 1 10, 2 4");
        assert_eq!(seen(Viewer::WithoutIdentities(Some(2))), "ml 4, 2 4");
        assert_eq!(seen(Viewer::WithoutPods), "");
    }
}
