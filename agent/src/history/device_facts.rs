//! What a report says of the node and of each device itself. It is saved with the open holds, so
//! that a report can be made with no scan.

use std::collections::BTreeMap;

use devagent_catalog::{DeviceId, Inventory, Kind};
use serde::{Deserialize, Serialize};

use crate::protocol::job_report::DevicePart;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceFacts {
    node: Option<String>,
    devices: BTreeMap<DeviceId, Facts>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Facts {
    name: String,
    kind: Kind,
    model: Option<String>,
    memory_bytes: Option<u64>,
}

impl DeviceFacts {
    pub fn of(inventory: &Inventory) -> Self {
        let mut devices = BTreeMap::new();
        for device in &inventory.devices {
            let facts = Facts {
                name: device.name.clone(),
                kind: device.kind,
                model: device.model.clone(),
                memory_bytes: device.memory_bytes,
            };
            devices.insert(device.id.clone(), facts);
        }
        Self {
            node: inventory.node.hostname.clone(),
            devices,
        }
    }

    pub fn node(&self) -> String {
        match &self.node {
            Some(name) => name.clone(),
            None => rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned(),
        }
    }

    /// A part with no figures. A device that is not listed goes by its id, which starts with its
    /// kind.
    pub fn new_part(&self, id: &DeviceId) -> DevicePart {
        let mut part = DevicePart::new(id.clone(), id.to_string());
        part.nic = id.as_str().starts_with(&format!("{}-", Kind::Rdma));
        self.fill_in(&mut part);
        part
    }

    /// What a failed device no longer tells of itself is kept.
    pub fn fill_in(&self, part: &mut DevicePart) {
        let Some(facts) = self.devices.get(&part.id) else {
            return;
        };
        part.name.clone_from(&facts.name);
        part.kind = Some(facts.kind);
        part.nic = facts.kind == Kind::Rdma;
        part.model = facts.model.clone().or(part.model.take());
        part.memory_bytes = facts.memory_bytes.or(part.memory_bytes);
    }
}
