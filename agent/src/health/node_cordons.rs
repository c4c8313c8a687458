//! The cordons in a Kubernetes Node's annotation. An operator's own cordons are kept apart from
//! them.

use std::collections::BTreeMap;

use devagent_catalog::{Cordon, Device, DeviceId, Inventory, PciAddress, Selector};
use serde::{Deserialize, Serialize};

use crate::protocol::events::Event;
use crate::protocol::history::RecordKind;

const REASON: &str = "the Node's annotation devagent.io/cordon names it";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct NodeCordons {
    /// The selectors in the annotation, as last seen. They hold until the API server answers again.
    #[serde(rename = "node_cordons")]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    terms: Vec<String>,
    /// What each term that names devices meant when it first matched. A name can pass to another
    /// card when any card is divided anew.
    #[serde(rename = "node_cordon_targets")]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    targets: BTreeMap<String, Vec<Target>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Target {
    id: DeviceId,
    pci: Option<PciAddress>,
}

impl Target {
    /// A device that is no longer listed passes its cordon on to whatever its card has become.
    fn covers(&self, device: &Device, inventory: &Inventory) -> bool {
        let is_on_same_card = self.pci.is_some() && device.pci == self.pci;
        device.id == self.id || (is_on_same_card && inventory.device(&self.id).is_none())
    }
}

impl NodeCordons {
    pub fn mark(device: &mut Device) {
        let cordon = Cordon {
            reason: REASON.to_owned(),
            by: None,
            since: None,
        };
        device.set_cordon(cordon, "the annotation no longer names it");
    }

    /// Takes the annotation's selectors. Returns an event for each device that they cordon or free.
    pub fn replace(&mut self, terms: Vec<String>, inventory: &Inventory) -> Vec<Event> {
        let before = self.devices(inventory);
        self.targets.retain(|term, _| terms.contains(term));
        self.terms = terms;
        let after = self.devices(inventory);

        let mut events = Vec::new();
        for device in &inventory.devices {
            let (kind, reason) = match (before.contains(&device.id), after.contains(&device.id)) {
                (false, true) => (RecordKind::Cordoned, Some(REASON.to_owned())),
                (true, false) => (RecordKind::Uncordoned, None),
                _ => continue,
            };
            events.push(Event::OperatorActed {
                kind,
                device: device.id.clone(),
                name: device.name.clone(),
                reason,
                by: None,
            });
        }
        events
    }

    /// Binds each new term that names devices to those devices. The names must be final.
    pub fn bind(&mut self, inventory: &Inventory) {
        for term in &self.terms {
            if !self.targets.contains_key(term)
                && let Ok(selector) = Selector::parse(term, inventory)
                && selector.is_named()
            {
                let targets = self.matching(term, inventory).into_iter();
                let targets = targets.map(|device| Target {
                    id: device.id.clone(),
                    pci: device.pci,
                });
                self.targets.insert(term.clone(), targets.collect());
            }
        }
    }

    /// The devices that the annotation cordons.
    pub fn devices(&self, inventory: &Inventory) -> Vec<DeviceId> {
        self.terms
            .iter()
            .flat_map(|term| self.matching(term, inventory))
            .map(|device| device.id.clone())
            .collect()
    }

    /// The terms that cordon any device.
    pub fn terms_in_force(&self, inventory: &Inventory) -> Vec<String> {
        let mut terms = self.terms.clone();
        terms.retain(|term| !self.matching(term, inventory).is_empty());
        terms
    }

    fn matching<'a>(&self, term: &str, inventory: &'a Inventory) -> Vec<&'a Device> {
        let devices = inventory.devices.iter();
        if let Some(targets) = self.targets.get(term) {
            return devices
                .filter(|device| {
                    targets
                        .iter()
                        .any(|target| target.covers(device, inventory))
                })
                .collect();
        }
        match Selector::parse(term, inventory) {
            Ok(selector) => devices.filter(|device| selector.matches(device)).collect(),
            // The Node gets an Event about such a term.
            Err(_) => Vec::new(),
        }
    }
}
