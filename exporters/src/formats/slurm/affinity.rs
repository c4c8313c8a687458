//! What steers Slurm's choice among a node's devices, in each [`Form`] of gres.conf: the order of
//! the lines, `Cores=` and `Links=`.

use devagent_catalog::topology::Distance;
use devagent_catalog::{CpuList, Device, Grouping};
use itertools::Itertools;

use crate::formats::slurm::entries::Entry;
use crate::formats::slurm::form::Form;
use crate::formats::slurm::model::Model;

/// In `Links=`, this value marks the line's own device.
const OWN_DEVICE: i64 = -1;
const MAX_LINK_COUNT: u32 = 1000;

impl<'a> Model<'a> {
    /// The entries in the order of a form's lines. The types keep their places, so `Gres=` is the
    /// same for every form.
    pub fn in_order(&self, form: Form) -> Vec<&Entry<'a>> {
        let mut entries = self.entries.iter().collect_vec();
        if form != Form::GroupOrder {
            return entries;
        }

        for same_type in entries.chunk_by_mut(|a, b| a.has_same_type(b)) {
            if same_type.iter().all(|entry| self.has_groups(entry.device)) {
                same_type.sort_by_key(|entry| (entry.device.family, entry.device.position()));
            }
        }
        entries
    }

    /// The value of `Cores=`. Slurm takes devices from each socket on which a job has cores, so the
    /// value is left out where that would split a group.
    pub fn cores_in(&self, form: Form, device: &Device) -> Option<CpuList> {
        let would_split_group = match form {
            Form::GroupOrder => {
                self.has_groups(device) && self.spans_sockets(self.family_of(device))
            }
            Form::GroupLinks => self.is_in_split_group(device),
            Form::Hardware => false,
        };
        if would_split_group {
            None
        } else {
            self.cores(device)
        }
    }

    /// The value of `Links=`. Slurm needs it on all lines of a name or on none.
    pub fn links_in(&self, form: Form, entry: &Entry<'_>) -> Option<String> {
        match form {
            Form::GroupOrder if self.name_has_groups(&entry.name) => None,
            Form::GroupOrder | Form::Hardware => self.hardware_links(entry),
            Form::GroupLinks => self
                .group_links(entry)
                .or_else(|| self.hardware_links(entry)),
        }
    }

    /// The listed devices of a device's family, including itself.
    fn family_of(&self, device: &Device) -> impl Iterator<Item = &'a Device> {
        let family = device.family;
        self.entries
            .iter()
            .map(|entry| entry.device)
            .filter(move |other| other.family == family)
    }

    /// Whether it matters which devices of this family a job gets, if it asks for several and not
    /// for all.
    fn has_groups(&self, device: &Device) -> bool {
        if device.position().is_none() {
            return false;
        }

        let count = self.family_of(device).count();
        match device.grouping() {
            Grouping::Consecutive => count > 2,
            Grouping::Aligned(sizes) | Grouping::PreferAligned(sizes) => sizes
                .iter()
                .any(|&size| (2..count).contains(&(size as usize))),
            Grouping::Any => false,
        }
    }

    fn name_has_groups(&self, name: &str) -> bool {
        self.named(name).any(|entry| self.has_groups(entry.device))
    }

    /// Whether the smallest group that the device's runtime insists on spans sockets, on a node
    /// that has another group to choose.
    fn is_in_split_group(&self, device: &Device) -> bool {
        let Grouping::Aligned(sizes) = device.grouping() else {
            return false;
        };
        let Some(&size) = sizes.iter().find(|&&size| size > 1) else {
            return false;
        };

        let own_group = group_index(device, size);
        let (members, others): (Vec<_>, Vec<_>) = self
            .family_of(device)
            .partition(|other| group_index(other, size) == own_group);
        !others.is_empty() && self.spans_sockets(members)
    }

    fn spans_sockets(&self, devices: impl IntoIterator<Item = &'a Device>) -> bool {
        !devices
            .into_iter()
            .map(|device| self.cores(device))
            .all_equal()
    }

    /// The cores of the device's socket, by Slurm's logical numbers, which count socket after
    /// socket and have no threads. From 24.11, `Cores=` must be exactly one socket's.
    fn cores(&self, device: &Device) -> Option<CpuList> {
        let socket = self.inventory.node.socket_of(device.cpus.as_ref()?)?;
        let per_socket = self.cpu_shape()?.cores_per_socket;
        let first = socket * per_socket;
        Some((first..first + per_socket).collect())
    }

    /// The number of links to each device of the same name. `None` if none of them has a link.
    fn hardware_links(&self, entry: &Entry<'_>) -> Option<String> {
        if self
            .named(&entry.name)
            .all(|other| other.device.links.is_empty())
        {
            return None;
        }

        let mut counts = self
            .named(&entry.name)
            .map(|other| self.link_count(entry.device, other.device));
        Some(counts.join(","))
    }

    fn link_count(&self, device: &Device, other: &Device) -> i64 {
        match Distance::between(&self.inventory.node, device, other) {
            Distance::Same => OWN_DEVICE,
            Distance::Link { count, .. } => i64::from(count.min(MAX_LINK_COUNT)),
            _ => 0,
        }
    }

    /// A weight for each device of the same name, in place of the number of links. `None` if the
    /// device has no groups.
    fn group_links(&self, entry: &Entry<'_>) -> Option<String> {
        let device = entry.device;
        if device.position().is_none() || device.grouping() == Grouping::Any {
            return None;
        }

        let mut weights = self
            .named(&entry.name)
            .map(|other| group_weight(device, other.device));
        Some(weights.join(","))
    }
}

/// Which of the aligned groups of this size the device is in.
fn group_index(device: &Device, size: u32) -> Option<u32> {
    Some(device.position()? / size)
}

/// The smaller the group that two devices share, the higher the weight: 63 for a pair, 15 for a
/// group of four and 3 for a group of eight.
fn group_weight(device: &Device, other: &Device) -> i64 {
    if other.id == device.id {
        return OWN_DEVICE;
    }
    if other.family != device.family {
        return 0;
    }

    for (size, weight) in [(2, 63), (4, 15), (8, 3)] {
        if group_index(other, size) == group_index(device, size) {
            return weight;
        }
    }
    0
}
