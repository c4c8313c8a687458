//! Extended resources: the name under which each device is offered, and how many times.

use devagent_catalog::{Device, Fabric, Grouping, Held, Inventory, Kind, Selector, Tenancy, place};
use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::quote;
use crate::settings::kubernetes::{KubernetesSettings, NicPool, PartitionStrategy};

/// How many pods may share a NIC, unless the config says otherwise.
pub(crate) const NIC_SLOTS: u32 = 64;
const PARTITION: &str = "partition";

/// How a device is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Division {
    Slots(u32),
    Units(u32),
}

impl KubernetesSettings {
    /// The name under which a device is offered. `served` are all the devices that the node offers.
    pub(crate) fn resource(&self, device: &Device, served: &[&Device]) -> String {
        self.renamed(&self.default_resource(device, served))
    }

    fn default_resource(&self, device: &Device, served: &[&Device]) -> String {
        let class = device.resource_name();
        if self.counts_as_card(device, served) {
            return format!("{}/{}", domain_of(&class), device.kind);
        }
        if self.neuron_cores
            && let Some(unit_resource_name) = device.unit_resource_name()
        {
            return unit_resource_name.to_owned();
        }

        // A pod that asks for a card must not get a part of one.
        let same_class = served
            .iter()
            .copied()
            .filter(|other| other.resource_name() == class);
        if device.is_partition_beside_card(same_class) {
            return partition_class(device);
        }
        class
    }

    /// Whether the device is a partition that the `single` strategy offers under the name of a
    /// card. That is not done beside a whole card or another profile, since a pod could then get
    /// less than it meant.
    pub(crate) fn counts_as_card(&self, device: &Device, served: &[&Device]) -> bool {
        if self.mig_strategy != PartitionStrategy::Single {
            return false;
        }
        let Some(own) = &device.partition else {
            return false;
        };

        served
            .iter()
            .filter(|other| other.family == device.family)
            .filter(|other| !other.is_passed_over(served.iter().copied()))
            .all(|other| {
                other
                    .partition
                    .as_ref()
                    .is_some_and(|partition| partition.profile == own.profile)
            })
    }

    /// The first of the config's pools that has this NIC.
    pub(crate) fn pool_of(&self, device: &Device, inventory: &Inventory) -> Option<&NicPool> {
        if !device.is_nic() || device.is_set_aside() {
            return None;
        }
        self.pools
            .iter()
            .find(|pool| is_selected(device, &pool.selector, inventory))
    }

    /// The name under which virtual machines are offered this device, if it is bound to vfio and
    /// the config names it.
    pub(crate) fn vfio_resource(&self, device: &Device, inventory: &Inventory) -> Option<&str> {
        if !device.is_passed_through() {
            return None;
        }
        let entry = self
            .vfio
            .iter()
            .find(|entry| is_selected(device, &entry.selector, inventory))?;
        Some(&entry.name.0)
    }

    /// Every name under which a pod might hold this device, whether it has the device from devagent
    /// or from a vendor's plugin or DRA driver.
    pub(crate) fn possible_resources(&self, device: &Device) -> Vec<String> {
        let class = device.resource_name();
        let mut default_names = vec![class.clone()];
        if let Some(unit_resource_name) = device.unit_resource_name() {
            default_names.push(unit_resource_name.to_owned());
        }
        if device.partition.is_some() {
            default_names.push(partition_class(device));
        }

        let mut names = Vec::new();
        for name in default_names {
            names.push(self.renamed(&name));
            names.push(name);
        }

        // Vendors' plugins also offer partitions and shares under the first two of these names. The
        // third is a name that Neuron has retired.
        if !device.is_nic() {
            names.push(format!("{}/gpu", domain_of(&class)));
            names.push(format!("{class}.shared"));
            names.push(format!("{class}device"));
        }
        if let Some(driver) = device.dra_driver() {
            names.push(driver.to_owned());
        }
        names
    }

    /// The DeviceClass that the device is in under DRA, without the domain.
    pub(crate) fn device_class(&self, device: &Device) -> String {
        match self.division(device) {
            Division::Units(_) => class_of_units(device.kind),
            Division::Slots(_) if device.partition.is_some() => PARTITION.to_owned(),
            Division::Slots(_) => device.kind.to_string(),
        }
    }

    fn renamed(&self, name: &str) -> String {
        match self.rename.get(name) {
            Some(new_name) => new_name.0.clone(),
            None => name.to_owned(),
        }
    }

    pub(crate) fn division(&self, device: &Device) -> Division {
        let offers_units = self.neuron_cores && device.unit_resource_name().is_some();
        match device.tenancy() {
            Tenancy::Single(_) if offers_units => Division::Units(device.units.unwrap_or(0)),
            Tenancy::Single(_) => Division::Slots(1),
            // Pods expect an EFA to themselves, as under the vendor's plugin.
            Tenancy::Shared if is_efa(device) => Division::Slots(1),
            Tenancy::Shared => Division::Slots(device.policy.slots.unwrap_or(NIC_SLOTS)),
            Tenancy::Shareable => Division::Slots(device.policy.slots.unwrap_or(1)),
        }
    }
}

pub(crate) fn is_efa(device: &Device) -> bool {
    device.fabric() == Some(Fabric::Efa)
}

/// A term that cannot be resolved on this node matches nothing.
fn is_selected(device: &Device, selectors: &str, inventory: &Inventory) -> bool {
    selectors.split(',').any(|term| {
        Selector::parse(term.trim(), inventory).is_ok_and(|selector| selector.matches(device))
    })
}

/// `amd.com` for `amd.com/gpu`.
fn domain_of(class: &str) -> &str {
    class.split('/').next().unwrap_or_default()
}

fn class_of_units(kind: Kind) -> String {
    format!("{kind}core")
}

/// Every DeviceClass that a device can be in, without the domain.
pub fn device_classes() -> Vec<String> {
    let mut classes = Kind::iter().map(|kind| kind.to_string()).collect_vec();
    classes.extend(
        Kind::iter()
            .filter(|kind| kind.has_units())
            .map(class_of_units),
    );
    classes.push(PARTITION.to_owned());
    classes
}

/// `amd.com/cpx_nps4`, as the vendor's plugin names partitions beside whole cards.
fn partition_class(device: &Device) -> String {
    let profile = device
        .partition
        .as_ref()
        .and_then(|partition| partition.profile.as_deref());
    let label = quote::label(profile.unwrap_or_default());
    let name = if label.is_empty() { PARTITION } else { &label };
    format!("{}/{name}", domain_of(&device.resource_name()))
}

/// The rule by which a runtime would reject this set of devices. A grouping that is only preferred
/// does not count: manifests that ask for three Gaudi cards run under the vendor's plugin, and so
/// they do here.
pub(crate) fn broken_runtime_rule(held: &[Held<'_>]) -> Option<String> {
    let mut strict = held.to_vec();
    strict.retain(|held| !matches!(held.device.grouping(), Grouping::PreferAligned(_)));
    place::broken_rule(&strict)
}
