//! What a family reads and writes when it deals with visibility variables.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::device::{Device, DeviceId};
use crate::model::held::Held;
use crate::model::inventory::Inventory;

/// Where the holder runs.
#[derive(Clone, Copy, Debug)]
pub enum Site<'a> {
    /// The holder sees all of the node's devices, except the `hidden` ones, which it cannot open.
    Host { hidden: &'a [DeviceId] },
    /// The holder has only the granted device files. `vendor_runtime` leaves the driver's libraries
    /// to the vendor's container runtime.
    Container { vendor_runtime: bool },
}

/// The changes to a holder's variables that confine it to its devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Environment {
    pub set: BTreeMap<String, String>,
    /// Variables that would stack on those in `set`, or contradict them.
    pub unset: BTreeSet<String>,
    /// The variables in `set` whose values are the same for any set of the node's devices.
    pub constant: BTreeSet<String>,
    /// What the holder should know about using these devices in this way.
    pub warnings: Vec<String>,
}

/// How a caller wants its variables written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Preferences {
    /// Numbers in place of UUIDs.
    pub indices: bool,
    /// Those of the caller's own variables that change what is written, such as
    /// `NEURON_LOGICAL_NC_CONFIG`.
    pub variables: BTreeMap<String, String>,
}

/// A device, or some of its units, that a caller may choose.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Visibility {
    pub device: DeviceId,
    pub units: Option<Vec<u32>>,
}

/// One family's part of a grant.
pub(crate) struct View<'a> {
    pub inventory: &'a Inventory,
    /// The family's granted devices, all of which the holder is to see.
    pub held: Vec<&'a Held<'a>>,
    /// The devices that the holder's runtime will find, in the runtime's order.
    pub accessible: Vec<&'a Device>,
    pub site: Site<'a>,
    pub preferences: &'a Preferences,
    /// The granted devices that the holder is to use. A rank may also see those of its peers.
    pub(crate) own: &'a [Held<'a>],
}

/// A caller's variables, and the devices of one family that the caller can open.
pub(crate) struct Inherited<'a> {
    pub inventory: &'a Inventory,
    pub accessible: Vec<&'a Device>,
    pub(crate) variables: &'a dyn Fn(&str) -> Option<String>,
}

/// Applies a list of indices and UUID prefixes as CUDA and ROCr do: the first bad entry ends the
/// list. That rule also covers an empty list, `-1` and Slurm's `NoDevFiles`.
pub(crate) fn pick<'a>(list: &str, devices: &[&'a Device]) -> Vec<&'a Device> {
    list.split(',')
        .map_while(|entry| find_listed(entry.trim(), devices))
        .unique_by(|device| &device.id)
        .collect()
}

/// The device that an entry names, by its index or by a prefix that only its UUID has.
fn find_listed<'a>(entry: &str, devices: &[&'a Device]) -> Option<&'a Device> {
    if let Ok(index) = entry.parse::<usize>() {
        return devices.get(index).copied();
    }
    if entry.len() <= "GPU-".len() {
        return None;
    }

    let prefix = entry.to_ascii_lowercase();
    let matching = devices
        .iter()
        .filter(|device| has_uuid_prefix(device, &prefix));
    matching.copied().exactly_one().ok()
}

fn has_uuid_prefix(device: &Device, lowercase_prefix: &str) -> bool {
    let Some(uuid) = &device.uuid else {
        return false;
    };
    uuid.to_ascii_lowercase().starts_with(lowercase_prefix)
}

impl Visibility {
    pub fn whole(device: &Device) -> Self {
        Self {
            device: device.id.clone(),
            units: None,
        }
    }
}

impl<'a> View<'a> {
    pub fn devices(&self) -> impl Iterator<Item = &'a Device> {
        self.held.iter().map(|held| held.device)
    }

    /// Whether the holder is to use this device, and does not just see it.
    pub fn is_own(&self, device: &Device) -> bool {
        self.own.iter().any(|held| held.device.id == device.id)
    }

    /// The devices that the holder is to use.
    pub fn own_devices(&self) -> impl Iterator<Item = &'a Device> {
        self.devices().filter(|device| self.is_own(device))
    }

    /// The number that the holder's runtime gives the device.
    pub fn index(&self, device: &Device) -> Option<usize> {
        self.accessible
            .iter()
            .position(|other| other.id == device.id)
    }

    /// The UUIDs, if every device has one. They mean the same everywhere, unlike indices.
    pub fn uuids(&self) -> Option<Vec<&'a str>> {
        self.devices()
            .map(|device| device.uuid.as_deref())
            .collect()
    }
}

impl<'a> Inherited<'a> {
    pub fn variable(&self, name: &str) -> Option<String> {
        (self.variables)(name)
    }
}

impl Environment {
    pub(crate) fn set(&mut self, name: &str, value: impl Display) {
        self.set.insert(name.to_owned(), value.to_string());
    }

    pub(crate) fn set_all(&mut self, variables: &[(&str, &str)]) {
        for (name, value) in variables {
            self.set(name, value);
        }
    }

    pub(crate) fn set_constant(&mut self, name: &str, value: impl Display) {
        self.set(name, value);
        self.constant.insert(name.to_owned());
    }

    /// An empty list unsets the variable, because to most runtimes an empty value means something
    /// else.
    pub(crate) fn set_list(&mut self, name: &str, items: impl IntoIterator<Item = impl Display>) {
        let list = items.into_iter().join(",");
        if list.is_empty() {
            self.unset(name);
        } else {
            self.set(name, list);
        }
    }

    pub(crate) fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    pub(crate) fn unset(&mut self, name: &str) {
        self.unset.insert(name.to_owned());
    }
}

impl Preferences {
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }
}
