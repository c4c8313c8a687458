//! The NICs that have had a link. A port's counters start again at a reboot, and a port whose link
//! is down then looks as if it never had a cable.

use std::collections::BTreeMap;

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
    pub fn complete(&mut self, inventory: &mut Inventory, is_settling: bool) {
        for device in &mut inventory.devices {
            if !device.is_physical() {
                continue;
            }
            self.report_hidden_port(device);
            if let Some(nic) = &mut device.nic {
                self.remember(&device.id, nic);
                self.mark_if_lost(&device.id, nic);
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

    fn mark_if_lost(&self, id: &DeviceId, nic: &mut Nic) {
        let Some(link) = self.0.get(id) else { return };
        if link.is_retired || nic.has_active_port() {
            nic.lost_link = None;
            return;
        }

        // Without its driver, a card's fabric is only a guess.
        if nic.ports.is_empty() {
            nic.fabric = Some(link.fabric);
        }
        if nic.fabric == Some(link.fabric) {
            nic.lost_link = Some(LostLink::new(link.rate_gbps));
        }
    }

    /// Lets jobs take another fabric in place of this NIC's. Returns `false` if the NIC has lost no
    /// link, or if there is no other fabric.
    pub fn retire(&mut self, device: &Device, inventory: &Inventory) -> bool {
        let (Some(nic), Some(link)) = (&device.nic, self.0.get_mut(&device.id)) else {
            return false;
        };
        if nic.lost_link.is_none() {
            return false;
        }

        let mut all_nics = inventory
            .devices
            .iter()
            .filter_map(|other| other.nic.as_ref());
        let has_other_fabric =
            nic.ports.is_empty() || all_nics.any(|other| other.fabric != nic.fabric);
        if !has_other_fabric {
            return false;
        }

        link.is_retired = true;
        true
    }
}
