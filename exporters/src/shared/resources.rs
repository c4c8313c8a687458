//! Extended resources: the name under which each device is offered, and how many times.

use devagent_catalog::{Device, Fabric, Grouping, Held, Inventory, Kind, Selector, Tenancy, place};
use strum::IntoEnumIterator;

use crate::settings::kubernetes::{KubernetesSettings, NicPool, PartitionStrategy};

pub(crate) const NIC_SLOTS: u32 = 64;
const PARTITION: &str = "partition";

/// How a device is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Division {
    Slots(u32),
    Units(u32),
}

impl KubernetesSettings {
    /// `served` are all the devices that the node offers.
    pub(crate) fn resource(&self, device: &Device, served: &[&Device]) -> String {
        let class = device.class();
        // A pod that asks for a card must not get a part of one.
        let namesakes = served.iter().copied().filter(|other| other.class() == class);
        let name = match device.unit_class() {
            _ if self.counts_as_card(device, served) => {
                format!("{}/{}", class.split('/').next().unwrap_or_default(), device.kind)
            }
            Some(unit_class) if self.neuron_cores => unit_class.to_owned(),
            _ if device.is_partition_beside_card(namesakes) => partition_class(device),
            _ => class,
        };
        self.renamed(name)
    }

    /// Whether it is a partition that the `single` strategy offers under the name of a card. Beside a whole card or
    /// another profile it is not, since a pod could then get less than it meant.
    pub(crate) fn counts_as_card(&self, device: &Device, served: &[&Device]) -> bool {
        let profile = |device: &Device| device.partition.as_ref().map(|partition| partition.profile.clone());
        let mut kin = served
            .iter()
            .filter(|other| other.family == device.family && !other.is_passed_over(served.iter().copied()));
        self.mig_strategy == PartitionStrategy::Single
            && device.partition.is_some()
            && kin.all(|other| profile(other) == profile(device))
    }

    /// The first of the config's pools that has this NIC.
    pub(crate) fn pool_of(&self, device: &Device, inventory: &Inventory) -> Option<&NicPool> {
        let has = |pool: &&NicPool| {
            pool.selector
                .split(',')
                .any(|term| Selector::parse(term.trim(), inventory).is_ok_and(|selector| selector.matches(device)))
        };
        self.pools.iter().filter(|_| device.is_nic() && !device.is_set_aside()).find(has)
    }

    /// Every name under which a pod might hold this device, given to it by us or by a vendor's plugin or DRA driver.
    pub(crate) fn possible_resources(&self, device: &Device) -> Vec<String> {
        let class = device.class();
        // Vendors' plugins also offer partitions and shares under these names, and Neuron under a retired one.
        let domain = class.split('/').next().unwrap_or_default();
        let plain =
            (!device.is_nic()).then(|| [format!("{domain}/gpu"), format!("{class}.shared"), format!("{class}device")]);
        let of_partition = device.partition.as_ref().map(|_| partition_class(device));
        let names = [Some(class.clone()), device.unit_class().map(str::to_owned), of_partition].into_iter().flatten();
        let vendors = plain.into_iter().flatten().chain(device.dra_driver().map(str::to_owned));
        names.flat_map(|name| [self.renamed(name.clone()), name]).chain(vendors).collect()
    }

    /// The DeviceClass that has it under DRA, less the domain.
    pub(crate) fn device_class(&self, device: &Device) -> String {
        match self.division(device) {
            Division::Units(_) => class_of_units(device.kind),
            _ if device.partition.is_some() => PARTITION.to_owned(),
            Division::Slots(_) => device.kind.to_string(),
        }
    }

    fn renamed(&self, name: String) -> String {
        self.rename.get(&name).map_or(name, |name| name.0.clone())
    }

    pub(crate) fn division(&self, device: &Device) -> Division {
        let is_efa = device.nic.as_ref().is_some_and(|nic| nic.fabric == Some(Fabric::Efa));
        let slots = match device.tenancy() {
            Tenancy::Single(_) if self.neuron_cores && device.unit_class().is_some() => {
                return Division::Units(device.units.unwrap_or(0));
            }
            Tenancy::Single(_) => 1,
            // Pods expect an EFA to themselves, as under the vendor's plugin.
            Tenancy::Shared if is_efa => 1,
            Tenancy::Shared => device.policy.slots.unwrap_or(NIC_SLOTS),
            Tenancy::Shareable => device.policy.slots.unwrap_or(1),
        };
        Division::Slots(slots)
    }
}

fn class_of_units(kind: Kind) -> String {
    format!("{kind}core")
}

/// Every DeviceClass that a device can be in, less the domain.
pub fn device_classes() -> Vec<String> {
    let of_units = Kind::iter().filter(|kind| kind.has_units()).map(class_of_units);
    Kind::iter().map(|kind| kind.to_string()).chain(of_units).chain([PARTITION.to_owned()]).collect()
}

/// `amd.com/cpx_nps4`, as the vendor's plugin names partitions beside whole cards.
fn partition_class(device: &Device) -> String {
    let class = device.class();
    let domain = class.split('/').next().unwrap_or_default();
    let profile = device.partition.as_ref().and_then(|partition| partition.profile.as_deref()).map(crate::quote::label);
    format!("{domain}/{}", profile.as_deref().filter(|profile| !profile.is_empty()).unwrap_or("partition"))
}

/// The rule by which a runtime would reject this set. Manifests that ask for three Gaudi cards run under the vendor's
/// plugin, and so they do here.
pub(crate) fn runtime_objection(held: &[Held<'_>]) -> Option<String> {
    let strict: Vec<Held<'_>> =
        held.iter().filter(|held| !matches!(held.device.grouping(), Grouping::PreferAligned(_))).cloned().collect();
    place::broken_rule(&strict)
}
