//! Chooses which devices Slurm gets, under which names and types, and in which order.

use devagent_catalog::{Device, DeviceRole, Owner, Selector};
use itertools::Itertools;

use crate::formats::slurm::types::{self, Naming};
use crate::render::{RenderContext, RenderError};
use crate::settings::slurm::{GresOverride, SlurmSettings};

pub(super) const GPU: &str = "gpu";
pub(super) const NPU: &str = "npu";
/// The name of partitions beside whole cards, if the config keeps them apart. Under the name `gpu`,
/// Slurm would give one to a job that asks for any GPU.
pub(super) const SLICE: &str = "slice";
pub(super) const SHARD: &str = "shard";

/// One device as Slurm knows it.
pub(super) struct Entry<'a> {
    pub device: &'a Device,
    pub name: String,
    pub gres_type: String,
    /// The type under [`Naming::Chip`].
    pub chip_type: String,
}

impl Entry<'_> {
    pub fn has_same_type(&self, other: &Entry<'_>) -> bool {
        self.name == other.name && self.gres_type == other.gres_type
    }
}

/// Slurm's devices in the order of its indices: names together, types together, and otherwise as
/// the runtime counts.
pub(super) fn list<'a>(
    context: &mut RenderContext<'a>,
    naming: Naming,
) -> Result<Vec<Entry<'a>>, RenderError> {
    let devices = select_devices(context)?;
    let in_runtime_order = devices
        .iter()
        .copied()
        .sorted_by_key(|device| (device.family, device.runtime_order()));

    let mut entries = Vec::new();
    for device in in_runtime_order {
        // An unhealthy device stays, because a shorter file aborts running jobs. A device without
        // its files would stop slurmd.
        if !has_its_files(device) {
            context.warn_unusable(device);
            continue;
        }

        let chip_type = gres_type(context, device, Naming::Chip)?;
        let gres_type = gres_type(context, device, naming)?;
        let name = match configured_name(context, device) {
            Some(name) => name,
            None => default_name(device, &devices, &context.settings.slurm),
        };
        entries.push(Entry {
            device,
            name: name.to_owned(),
            gres_type,
            chip_type,
        });
    }

    if entries.is_empty() {
        let mut message = "no accelerator has its device files".to_owned();
        if let Some(warning) = context.warnings.last() {
            message += &format!(": {warning}");
        }
        return Err(RenderError(message));
    }
    Ok(group_by_name_and_type(entries))
}

/// A NIC or a lesser device is selected only if the config gives it a name.
fn select_devices<'a>(context: &mut RenderContext<'a>) -> Result<Vec<&'a Device>, RenderError> {
    let mut devices = context
        .subject
        .devices()
        .filter(|device| !device.is_set_aside())
        .filter(|device| !device.is_nic() || configured_name(context, device).is_some())
        .collect_vec();

    let owner = choose_owner(context, &devices)?;
    devices.retain(|device| device.serves(owner));
    devices.retain(|device| {
        configured_name(context, device).is_some() || !context.leave_out_if_lesser(device)
    });
    Ok(devices)
}

/// The owner whose devices are listed: Slurm or, if it has none, the local one.
fn choose_owner(
    context: &mut RenderContext<'_>,
    devices: &[&Device],
) -> Result<Owner, RenderError> {
    if devices.is_empty() {
        let message = "there are no devices to give to Slurm: no accelerator was found";
        return Err(RenderError(message.to_owned()));
    }

    let dedicated = devices
        .iter()
        .filter(|device| device.policy.dedicated)
        .collect_vec();
    let owners = dedicated
        .iter()
        .map(|device| device.policy.owner)
        .collect_vec();
    if dedicated.is_empty() || owners.contains(&Owner::Slurm) {
        return Ok(Owner::Slurm);
    }
    if owners.contains(&Owner::Local) {
        context.warn(
            "no device's owner is slurm, so the local ones are listed; installing \
             /etc/slurm/gres.conf makes them Slurm's",
        );
        return Ok(Owner::Local);
    }

    let first = dedicated[0];
    Err(RenderError(format!(
        "no device is Slurm's to use: the owner of {} is {}",
        first.name, first.policy.owner
    )))
}

fn has_its_files(device: &Device) -> bool {
    let is_missing_one = device
        .nodes
        .iter()
        .any(|node| device.missing_nodes.contains(node));
    !device.nodes.is_empty() && !is_missing_one
}

/// The config's entries that match a device. The last comes first, since later entries win.
fn matching_overrides<'a>(
    context: &RenderContext<'a>,
    device: &Device,
) -> impl Iterator<Item = &'a GresOverride> {
    let inventory = context.subject.inventory;
    let overrides = &context.settings.slurm.overrides;
    overrides.iter().rev().filter(move |entry| {
        Selector::parse(&entry.selector, inventory).is_ok_and(|selector| selector.matches(device))
    })
}

fn configured_name<'a>(context: &RenderContext<'a>, device: &Device) -> Option<&'a str> {
    let name = matching_overrides(context, device).find_map(|entry| entry.name.as_ref())?;
    Some(&name.0)
}

fn default_name(device: &Device, selected: &[&Device], settings: &SlurmSettings) -> &'static str {
    if device.role() != DeviceRole::Gpu {
        return NPU;
    }
    if settings.partitions_apart && device.is_partition_beside_card(selected.iter().copied()) {
        return SLICE;
    }
    GPU
}

fn gres_type(
    context: &RenderContext<'_>,
    device: &Device,
    naming: Naming,
) -> Result<String, RenderError> {
    let configured = matching_overrides(context, device).find_map(|entry| entry.gres_type.as_ref());
    if let Some(word) = configured {
        return Ok(word.0.clone());
    }
    if let Some(detected) = types::detect(device, &context.subject.inventory.devices, naming) {
        return Ok(detected);
    }

    let cause = match device.notes.first() {
        Some(note) => format!(" ({})", note.message),
        None => String::new(),
    };
    Err(RenderError(format!(
        "the model of {} could not be read{cause}; set `model` or `gres_type` for it in the config",
        device.name
    )))
}

/// Brings the entries of each name together, and within a name those of each type. Names and types
/// keep the order in which they first appear.
fn group_by_name_and_type(mut entries: Vec<Entry<'_>>) -> Vec<Entry<'_>> {
    let first_seen = entries
        .iter()
        .map(|entry| (entry.name.clone(), entry.gres_type.clone()))
        .unique()
        .collect_vec();
    entries.sort_by_cached_key(|entry| {
        let name_rank = first_seen.iter().position(|(name, _)| *name == entry.name);
        let type_rank = first_seen
            .iter()
            .position(|(name, gres_type)| *name == entry.name && *gres_type == entry.gres_type);
        (name_rank, type_rank)
    });
    entries
}
