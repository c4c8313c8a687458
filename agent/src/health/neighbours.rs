//! The last neighbour of each port. A scheduler must not lose a node's place whenever one of its
//! links is down.

use std::time::{Duration, SystemTime};

use devagent_catalog::{DeviceId, Inventory, Neighbour, Port};
use serde::{Deserialize, Serialize};

/// How long a link may be up with no word of its switch. LLDP takes half a minute to speak, and
/// lldpd may be restarted. After this, the cable may lead anywhere.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct KnownNeighbours(Vec<KnownNeighbour>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct KnownNeighbour {
    device: DeviceId,
    port: u32,
    neighbour: Neighbour,
    /// Since when the link has been up with no neighbour.
    #[serde(
        default,
        skip_serializing_if = "Option::is_none",
        with = "humantime_serde"
    )]
    silent_since: Option<SystemTime>,
}

impl KnownNeighbours {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Remembers the neighbours that are known, and gives the other ports their last.
    pub fn complete(&mut self, inventory: &mut Inventory, now: SystemTime, is_settling: bool) {
        // A recording has all of its answers at once, so there is none to wait for.
        let may_be_late = !inventory.node.recorded;
        for device in inventory
            .devices
            .iter_mut()
            .filter(|device| device.is_physical())
        {
            for port in device.nic.iter_mut().flat_map(|nic| &mut nic.ports) {
                match &port.neighbour {
                    Some(neighbour) => self.remember(&device.id, port.number, neighbour),
                    None => port.neighbour = self.recall(&device.id, port, now, may_be_late),
                }
            }
        }

        if !is_settling {
            self.0
                .retain(|known| inventory.device(&known.device).is_some());
        }
    }

    fn position(&self, device: &DeviceId, port: u32) -> Option<usize> {
        self.0
            .iter()
            .position(|known| known.device == *device && known.port == port)
    }

    fn remember(&mut self, device: &DeviceId, port: u32, neighbour: &Neighbour) {
        let known = KnownNeighbour {
            device: device.clone(),
            port,
            neighbour: neighbour.clone(),
            silent_since: None,
        };
        match self.position(device, port) {
            Some(index) => self.0[index] = known,
            None => self.0.push(known),
        }
    }

    fn recall(
        &mut self,
        device: &DeviceId,
        port: &Port,
        now: SystemTime,
        may_be_late: bool,
    ) -> Option<Neighbour> {
        let index = self.position(device, port.number)?;
        let known = &mut self.0[index];
        if port.active != Some(true) {
            known.silent_since = None;
            return Some(known.neighbour.clone());
        }

        // The clock may have been set back since the silence began.
        let since = known.silent_since.unwrap_or(now).min(now);
        known.silent_since = Some(since);
        if since + SILENCE_TIMEOUT <= now {
            self.0.remove(index);
            return None;
        }
        if may_be_late {
            Some(known.neighbour.clone())
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;

    /// The switch that the first NIC of a live node is published with.
    fn observe(known: &mut KnownNeighbours, is_up: bool, heard: &str, seconds: u64) -> String {
        let mut inventory = inventory_of("h100");
        inventory.node.recorded = false;
        let port = &mut inventory.devices[8].nic.as_mut().unwrap().ports[0];
        port.active = Some(is_up);
        if !heard.is_empty() {
            port.neighbour = Some(Neighbour {
                switch: heard.to_owned(),
                name: None,
                port: None,
            });
        }

        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        known.complete(&mut inventory, now, false);
        let neighbour = inventory.devices[8].ports()[0].neighbour.clone();
        neighbour
            .map(|neighbour| neighbour.switch)
            .unwrap_or_default()
    }

    #[test]
    fn a_neighbour_outlasts_a_dead_link_but_not_a_long_silence() {
        let mut known = KnownNeighbours::default();
        assert_eq!(observe(&mut known, true, "a", 0), "a");
        known = serde_json::from_str(&serde_json::to_string(&known).unwrap()).unwrap();
        assert_eq!(observe(&mut known, false, "", 9000), "a");
        assert_eq!(observe(&mut known, true, "", 9010), "a");
        assert_eq!(observe(&mut known, true, "b", 9040), "b");

        assert_eq!(observe(&mut known, true, "", 9100), "b");
        assert_eq!(observe(&mut known, true, "", 9400), "");
        assert!(known.is_empty());
    }
}
