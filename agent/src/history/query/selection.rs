//! The devices that a query's selectors mean, whether or not those are still there.

use devagent_catalog::{Inventory, PciAddress, Selector, text};
use itertools::Itertools;
use serde_json::json;

use crate::base::failure::Failure;
use crate::protocol::history::Record;

#[derive(Default)]
pub(super) struct Selection {
    ids: Vec<String>,
    /// The ids of one kind of device start alike, and so do the ids of one card's partitions after
    /// their kind.
    id_prefixes: Vec<String>,
    names: Vec<String>,
    /// What is wrong with a selector that means nothing now. This is an error only if no record
    /// matches, since the selector may have meant something once.
    pub parse_failure: Option<Failure>,
}

impl Selection {
    pub fn new(selectors: &str, inventory: &Inventory) -> Self {
        let mut selection = Self::default();
        for term in selectors.split([',', ' ']).filter(|term| !term.is_empty()) {
            selection.add_present_devices(term, inventory);
            selection.add_past_devices(term);
        }

        selection.ids = selection.ids.into_iter().unique().collect();
        selection
    }

    fn add_present_devices(&mut self, term: &str, inventory: &Inventory) {
        let selector = match Selector::parse(term, inventory) {
            Ok(selector) => selector,
            Err(error) => {
                self.parse_failure = Some(error.into());
                return;
            }
        };

        for device in &inventory.devices {
            if selector.matches(device) {
                self.ids.push(device.id.to_string());
            }
        }
    }

    /// The term may be the PCI address, the kind, the id or the name of a device that is gone.
    fn add_past_devices(&mut self, term: &str) {
        let term = term.to_ascii_lowercase();
        let id_prefix = match term.parse::<PciAddress>() {
            Ok(address) => text::words(&address.to_string()).join("-"),
            Err(_) => format!("{term}-"),
        };

        self.id_prefixes.push(id_prefix);
        self.ids.push(term.clone());
        self.names.push(term);
    }

    pub fn matches(&self, record: &Record) -> bool {
        record.devices.iter().any(|id| self.matches_id(id.as_str()))
            || record.names.iter().any(|name| self.names.contains(name))
    }

    fn matches_id(&self, id: &str) -> bool {
        if self.ids.iter().any(|selected| selected == id) || self.has_selected_prefix(id) {
            return true;
        }
        id.split_once('-')
            .is_some_and(|(_kind, rest)| self.has_selected_prefix(rest))
    }

    fn has_selected_prefix(&self, text: &str) -> bool {
        self.id_prefixes
            .iter()
            .any(|prefix| text.starts_with(prefix))
    }

    /// Texts of which the line of a matching record has at least one.
    pub fn needles(&self) -> Vec<String> {
        let mut needles = Vec::new();
        for id in &self.ids {
            // The search for a prefix also finds the ids that contain it.
            if !self.id_prefixes.iter().any(|prefix| id.contains(prefix)) {
                needles.push(json!(id).to_string());
            }
        }
        for name in &self.names {
            needles.push(json!(name).to_string());
        }
        needles.extend_from_slice(&self.id_prefixes);

        needles.into_iter().unique().collect()
    }
}
