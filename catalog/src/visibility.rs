//! Visibility variables, in both directions: writing those that confine a process to its devices,
//! and reading those that a caller has inherited.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::family::environment::{Environment, Inherited, Preferences, Site, View, Visibility};
use crate::family::registry::specs;
use crate::model::device::{Device, DeviceId};
use crate::model::family::Family;
use crate::model::health::HealthState;
use crate::model::held::Held;
use crate::model::inventory::Inventory;

impl Environment {
    /// The variables for a rank that sees all of `shown` and is to use `own`. Lists keep the order
    /// of `shown`.
    pub fn new(
        inventory: &Inventory,
        shown: &[Held<'_>],
        own: &[Held<'_>],
        site: Site<'_>,
        preferences: &Preferences,
    ) -> Self {
        let mut environment = Self::default();
        for family in shown.iter().map(|held| held.device.family).unique() {
            let accessible = in_runtime_order(inventory, family, |device| match site {
                Site::Host { hidden } => !hidden.contains(&device.id),
                Site::Container { .. } => shown.iter().any(|held| held.device.id == device.id),
            });
            let held = shown
                .iter()
                .filter(|held| held.device.family == family)
                .collect();
            let view = View {
                inventory,
                held,
                accessible,
                site,
                preferences,
                own,
            };
            family.rules().expose(&view, &mut environment);
        }

        environment
            .unset
            .retain(|name| !environment.set.contains_key(name));
        environment
    }

    /// Adds what frameworks need beside the index variable that a scheduler has set for `devices`.
    pub fn complete_indices(
        &mut self,
        inventory: &Inventory,
        devices: &[&Device],
        variables: &dyn Fn(&str) -> Option<String>,
    ) {
        for family in devices.iter().map(|device| device.family).unique() {
            let inherited = Inherited::new(inventory, family, &[], variables);
            family.rules().complete_indices(&inherited, self);
        }
        self.unset.retain(|name| !self.set.contains_key(name));
    }
}

/// The devices that a caller can open and that its visibility variables leave it, as its runtimes
/// number them.
pub fn visible(
    inventory: &Inventory,
    hidden: &[DeviceId],
    variables: &dyn Fn(&str) -> Option<String>,
) -> Vec<Visibility> {
    specs()
        .flat_map(|spec| spec.family.visible(inventory, hidden, variables))
        .collect()
}

impl Family {
    /// This family's part of [`visible`]. It reads no other family's variables.
    pub fn visible(
        self,
        inventory: &Inventory,
        hidden: &[DeviceId],
        variables: &dyn Fn(&str) -> Option<String>,
    ) -> Vec<Visibility> {
        let inherited = Inherited::new(inventory, self, hidden, variables);
        let mut visible = match self.rules().inherit(&inherited) {
            Some(limited) => limited,
            None => inherited
                .accessible
                .iter()
                .map(|device| Visibility::whole(device))
                .collect(),
        };

        // With no limit, the devices that no runtime finds are in scope too: they may come back.
        if visible.len() == inherited.accessible.len() {
            for device in &inventory.devices {
                if device.family == self
                    && !is_found_by_runtime(device)
                    && !hidden.contains(&device.id)
                {
                    visible.push(Visibility::whole(device));
                }
            }
        }
        visible
    }

    /// Why a caller's variables could mean other devices of this family than [`Self::visible`]
    /// gives.
    pub fn ambiguity(
        self,
        inventory: &Inventory,
        hidden: &[DeviceId],
        variables: &dyn Fn(&str) -> Option<String>,
    ) -> Option<String> {
        let inherited = Inherited::new(inventory, self, hidden, variables);
        self.rules().ambiguity(&inherited)
    }
}

impl Preferences {
    /// What a caller's variables ask for.
    pub fn of_caller(inventory: &Inventory, variables: &dyn Fn(&str) -> Option<String>) -> Self {
        let mut chosen = BTreeMap::new();
        for family in inventory
            .devices
            .iter()
            .map(|device| device.family)
            .unique()
        {
            let inherited = Inherited::new(inventory, family, &[], variables);
            for (name, value) in family.rules().preferences(&inherited) {
                chosen.insert(name.to_owned(), value);
            }
        }
        Self {
            indices: false,
            variables: chosen,
        }
    }
}

/// Whether a runtime finds the device and gives it a number, be it healthy or not.
fn is_found_by_runtime(device: &Device) -> bool {
    device.sysfs.is_some() && device.health().state != HealthState::Missing
}

/// The devices of a family that its runtime finds and can open, in the order of their numbers.
fn in_runtime_order(
    inventory: &Inventory,
    family: Family,
    can_open: impl Fn(&Device) -> bool,
) -> Vec<&Device> {
    inventory
        .devices
        .iter()
        .filter(|device| device.family == family && is_found_by_runtime(device) && can_open(device))
        .sorted_by_key(|device| device.runtime_order())
        .collect()
}

impl<'a> Inherited<'a> {
    fn new(
        inventory: &'a Inventory,
        family: Family,
        hidden: &[DeviceId],
        variables: &'a dyn Fn(&str) -> Option<String>,
    ) -> Self {
        let accessible = in_runtime_order(inventory, family, |device| !hidden.contains(&device.id));
        Self {
            inventory,
            accessible,
            variables,
        }
    }
}
