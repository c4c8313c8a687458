//! The NICs that have had a link. A port's counters start again at a reboot, and a port whose link
//! is down then looks as if it never had a cable.

use std::collections::BTreeMap;
use std::time::SystemTime;

use devagent_catalog::{
    Device, DeviceId, Fabric, Fault, FaultCode, Health, Inventory, LostLink, Nic, Remedy,
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct KnownLinks(BTreeMap<DeviceId, KnownLink>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct KnownLink {
    fabric: Fabric,
    port: Option<u32>,
    rate_gbps: Option<f64>,
    /// When the link was found down. This is by the wall clock, so that it outlasts a reboot.
    #[serde(
        default,
        skip_serializing_if = "Option::is_none",
        with = "humantime_serde"
    )]
    down_since: Option<SystemTime>,
    /// An operator has said that the link is down for good. That holds until it is up again.
    #[serde(default)]
    is_retired: bool,
}

impl KnownLink {
    fn of(nic: &Nic) -> Option<Self> {
        let port = nic
            .ports
            .iter()
            .find_or_first(|port| port.active == Some(true));
        Some(Self {
            fabric: nic.fabric?,
            port: port.map(|port| port.number),
            rate_gbps: nic.rate_gbps(),
            down_since: None,
            is_retired: false,
        })
    }

    /// The InfiniBand port that this NIC no longer lists. A card with an InfiniBand and an Ethernet
    /// port is listed with the second if only that seems to have a cable.
    fn port_hidden_by(&self, nic: &Nic) -> Option<u32> {
        let has_changed_fabric =
            self.fabric == Fabric::InfiniBand && nic.fabric == Some(Fabric::Roce);
        if self.is_retired || !has_changed_fabric || nic.ports.is_empty() {
            return None;
        }

        let number = self.port?;
        if nic.ports.iter().any(|port| port.number == number) {
            return None;
        }
        Some(number)
    }
}

impl KnownLinks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Remembers the links that are up, and marks the NICs that have lost theirs.
    pub fn complete(&mut self, inventory: &mut Inventory, now: SystemTime, is_settling: bool) {
        for device in &mut inventory.devices {
            if !device.is_physical() {
                continue;
            }
            self.report_hidden_port(device);
            if let Some(nic) = &mut device.nic {
                self.remember(&device.id, nic);
                self.mark_if_lost(&device.id, nic, now);
            }
        }

        if !is_settling {
            self.0.retain(|id, _| inventory.device(id).is_some());
        }
    }

    /// Makes a NIC unhealthy if its InfiniBand port is down, instead of listing its Ethernet port.
    fn report_hidden_port(&self, device: &mut Device) {
        let (Some(nic), Some(link)) = (&mut device.nic, self.0.get(&device.id)) else {
            return;
        };
        let Some(port) = link.port_hidden_by(nic) else {
            return;
        };

        nic.ports.clear();
        device.set_health(Health::faulty(Fault::new(
            FaultCode::LinkDown,
            Remedy::Inspect,
            format!("its InfiniBand port {port} is down"),
            "that port is ACTIVE again, or `devagent forget` acknowledges it",
        )));
    }

    fn remember(&mut self, id: &DeviceId, nic: &Nic) {
        let is_first_seen_lost = nic.lost_link.is_some() && !self.0.contains_key(id);
        if (nic.has_active_port() || is_first_seen_lost)
            && let Some(link) = KnownLink::of(nic)
        {
            self.0.insert(id.clone(), link);
        }
    }

    fn mark_if_lost(&mut self, id: &DeviceId, nic: &mut Nic, now: SystemTime) {
        let Some(link) = self.0.get_mut(id) else {
            return;
        };
        if link.is_retired || nic.has_active_port() {
            nic.lost_link = None;
            return;
        }

        // A port whose state cannot be read is not known to be down. The clock may have been set
        // back since the link went.
        if nic.ports.iter().all(|port| port.active == Some(false)) {
            link.down_since = Some(link.down_since.map_or(now, |since| since.min(now)));
        }

        // Without its driver, a card's fabric is only a guess.
        if nic.ports.is_empty() {
            nic.fabric = Some(link.fabric);
        }
        if nic.fabric == Some(link.fabric) {
            nic.lost_link = Some(LostLink {
                rate_gbps: link.rate_gbps,
                since: link.down_since,
            });
        }
    }

    /// Accepts a NIC as uncabled until it has a link again: it drains no node, and jobs may take
    /// another fabric in its place. Returns `false` if the NIC has lost no link.
    pub fn retire(&mut self, device: &Device) -> bool {
        let (Some(nic), Some(link)) = (&device.nic, self.0.get_mut(&device.id)) else {
            return false;
        };
        if nic.lost_link.is_some() {
            link.is_retired = true;
        }
        link.is_retired
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::base::testing::inventory_of;

    const NIC: usize = 8;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    /// The first NIC as it is published after a scan in which its port has this state.
    fn observe(links: &mut KnownLinks, active: Option<bool>, seconds: u64) -> Device {
        let mut inventory = inventory_of("h100");
        inventory.devices[NIC].nic.as_mut().unwrap().ports[0].active = active;
        links.complete(&mut inventory, at(seconds), false);
        inventory.devices.remove(NIC)
    }

    fn down_since(links: &mut KnownLinks, seconds: u64) -> Option<SystemTime> {
        observe(links, Some(false), seconds).nic?.lost_link?.since
    }

    #[test]
    fn a_link_is_down_from_when_it_is_found_so_until_it_is_up() {
        let mut links = KnownLinks::default();
        assert_eq!(down_since(&mut links, 0), None);
        observe(&mut links, Some(true), 10);
        observe(&mut links, None, 20);
        assert_eq!(down_since(&mut links, 30), Some(at(30)));

        let saved = serde_json::to_string(&links).unwrap();
        links = serde_json::from_str(&saved).unwrap();
        assert_eq!(down_since(&mut links, 500), Some(at(30)));
        assert_eq!(down_since(&mut links, 5), Some(at(5)));

        observe(&mut links, Some(true), 510);
        assert_eq!(down_since(&mut links, 520), Some(at(520)));
    }

    #[test]
    fn a_retired_link_counts_again_once_it_has_been_up() {
        let mut links = KnownLinks::default();
        let up = observe(&mut links, Some(true), 0);
        assert!(!links.retire(&up));

        let down = observe(&mut links, Some(false), 10);
        assert!(links.retire(&down));
        assert_eq!(down_since(&mut links, 20), None);

        observe(&mut links, Some(true), 30);
        assert_eq!(down_since(&mut links, 40), Some(at(40)));
    }
}
