//! The state of one attempt at a request, and the queries that every kind of term makes of it.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::model::device::Device;
use crate::model::family::{Family, Vendor};
use crate::model::form::DeviceForm;
use crate::model::inventory::Inventory;
use crate::model::nic::Fabric;
use crate::place::offer::{Offer, Units};
use crate::place::outcome::PlacementOptions;
use crate::select::request::Term;
use crate::text;
use crate::topology::Distance;

/// A device's position in the inventory.
pub(super) type Index = usize;

/// The state of the node that an attempt assumes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NodeState {
    /// The devices are as busy and as healthy as they are now.
    Actual,
    /// Every device in scope is free and healthy.
    Ideal,
}

/// A device that an attempt has given to a term.
pub(super) struct Taken {
    pub(super) index: Index,
    /// `None` for the whole device.
    pub(super) units: Option<Vec<u32>>,
}

/// One attempt at a request, term by term.
pub(super) struct Attempt<'a, 'w> {
    pub(super) inventory: &'a Inventory,
    /// One offer for each of the inventory's devices.
    pub(super) offers: &'w [Offer],
    pub(super) wish: PlacementOptions<'w>,
    pub(super) node_state: NodeState,
    pub(super) taken: Vec<Taken>,
    /// Why each term that was served got its devices.
    pub(super) reasons: Vec<String>,
    pub(super) warnings: Vec<String>,
}

/// What all the devices of a pool have in common.
#[derive(PartialEq, Eq)]
struct PoolKey {
    family: Family,
    vendor: Option<Vendor>,
    /// `None` for an accelerator, and `Some(None)` for a NIC whose fabric is unknown.
    fabric: Option<Option<Fabric>>,
    is_integrated: bool,
}

impl PoolKey {
    fn of(device: &Device) -> Self {
        Self {
            family: device.family,
            vendor: device.vendor,
            fabric: device.nic.as_ref().map(|nic| nic.fabric),
            is_integrated: is_integrated(device),
        }
    }
}

pub(super) fn is_integrated(device: &Device) -> bool {
    device.form == Some(DeviceForm::Integrated)
}

impl<'a> Attempt<'a, '_> {
    pub(super) fn device(&self, index: Index) -> &'a Device {
        &self.inventory.devices[index]
    }

    pub(super) fn take_whole(&mut self, indices: &[Index]) {
        for &index in indices {
            self.taken.push(Taken { index, units: None });
        }
    }

    pub(super) fn taken_indices(&self) -> impl Iterator<Item = Index> {
        self.taken.iter().map(|taken| taken.index)
    }

    /// The devices that a term may choose among. Unless the term names them, it keeps to the best
    /// grade of each role, however busy or unhealthy the devices of that grade are.
    pub(super) fn in_scope(&self, term: &Term) -> Vec<Index> {
        let mut matching = self.matching(term);
        if term.selector.is_named() {
            return matching;
        }

        let mut best_grades = BTreeMap::new();
        for &index in &matching {
            let device = self.device(index);
            if let Some(grade) = device.grade_to_wait_for() {
                let best = best_grades.entry(device.kind.role()).or_insert(grade);
                *best = grade.min(*best);
            }
        }

        matching.retain(|&index| {
            let device = self.device(index);
            match best_grades.get(&device.kind.role()) {
                Some(&best) => device.grade() <= Some(best),
                None => true,
            }
        });
        matching
    }

    /// The devices on offer that a term's selector matches, whatever their grade.
    fn matching(&self, term: &Term) -> Vec<Index> {
        let mut matching = Vec::new();
        for (index, (device, offer)) in self.inventory.devices.iter().zip(self.offers).enumerate() {
            let is_on_offer =
                !offer.scope.is_empty() && !device.is_set_aside() && device.is_recognised();
            if is_on_offer && term.selector.matches(device) {
                matching.push(index);
            }
        }
        matching
    }

    /// Whether the whole device can be taken now.
    pub(super) fn is_free(&self, index: Index) -> bool {
        self.offers[index].available() == Units::all(self.device(index))
    }

    pub(super) fn free_among(&self, indices: &[Index]) -> Vec<Index> {
        indices
            .iter()
            .copied()
            .filter(|&index| self.is_free(index))
            .collect()
    }

    /// The devices that are usable in the state of the node that this attempt assumes.
    pub(super) fn usable_among(&self, indices: &[Index]) -> Vec<Index> {
        let mut usable = indices.to_vec();
        if self.node_state == NodeState::Actual {
            usable.retain(|&index| self.device(index).usable());
        }
        usable
    }

    pub(super) fn is_wholly_in_scope(&self, index: Index) -> bool {
        self.offers[index].scope == Units::all(self.device(index))
    }

    /// Whether the caller wishes this device to be among those chosen.
    pub(super) fn is_included(&self, index: Index) -> bool {
        self.wish.include.contains(&self.device(index).id)
    }

    pub(super) fn is_degraded(&self, index: Index) -> bool {
        let device = self.device(index);
        !device.warnings.is_empty() || device.vitals.leaked_memory_bytes.is_some()
    }

    pub(super) fn distance(&self, a: Index, b: Index) -> Distance {
        Distance::between(&self.inventory.node, self.device(a), self.device(b))
    }

    /// The cost of a device's distance from the caller's CPUs, or 0 if those are not known.
    pub(super) fn cpu_cost(&self, index: Index) -> u32 {
        match self.wish.near_cpus {
            Some(cpus) => Distance::to_cpus(&self.inventory.node, self.device(index), cpus).cost(),
            None => 0,
        }
    }

    /// Divides candidates into the pools within which a term may choose. A term never mixes
    /// vendors, fabrics, or cards and a CPU's own graphics.
    pub(super) fn pools(&self, candidates: &[Index]) -> Vec<Vec<Index>> {
        let mut pools: Vec<Vec<Index>> = Vec::new();
        for &index in candidates {
            let key = PoolKey::of(self.device(index));
            match pools
                .iter_mut()
                .find(|pool| PoolKey::of(self.device(pool[0])) == key)
            {
                Some(pool) => pool.push(index),
                None => pools.push(vec![index]),
            }
        }
        pools
    }

    /// Says why a term has fewer devices than a caller would count on the node. `None` if no device
    /// was passed over for its grade.
    pub(super) fn why_passed_over(&self, term: &Term) -> Option<String> {
        let in_scope = self.in_scope(term);
        let mut forms = Vec::new();
        for index in self.matching(term) {
            if !in_scope.contains(&index) {
                let form = self.device(index).form_noun();
                forms.push(form.unwrap_or_else(|| "partition".to_owned()));
            }
        }
        if forms.is_empty() {
            return None;
        }

        let forms = text::listed(forms.iter().unique(), "or");
        Some(format!(
            "no {forms} stands in, unless asked for by name or model"
        ))
    }

    /// Says why no pool has `count` free devices.
    pub(super) fn why_too_few(&self, pools: &[Vec<Index>], count: usize) -> String {
        let Some(pool) = pools.iter().max_by_key(|pool| self.free_among(pool).len()) else {
            return "nothing matches".to_owned();
        };
        let free = self.free_among(pool).len();
        let kind = self.device(pool[0]).kind;
        let alike = if pools.len() > 1 {
            " of one vendor and type"
        } else {
            ""
        };

        if self.node_state == NodeState::Actual {
            let total = text::counted(pool.len(), kind.noun());
            return format!("{free} of {total}{alike} free, {count} needed");
        }

        let has_more_out_of_scope = self
            .inventory
            .devices
            .iter()
            .zip(self.offers)
            .any(|(device, offer)| device.kind == kind && offer.scope != Units::all(device));
        let subject = if has_more_out_of_scope {
            "the caller's scope"
        } else {
            "this node"
        };
        if free == 0 {
            return format!("{subject} has no {} that fits", kind.noun());
        }
        let total = text::counted(free, kind.noun());
        format!("{subject} has only {total}{alike} to match")
    }

    /// Says why a term has no candidate at all.
    pub(super) fn why_none(&self, term: &Term) -> String {
        if !self.in_scope(term).is_empty() {
            return "other terms take every device that matches".to_owned();
        }

        let devices = &self.inventory.devices;
        let matching = devices
            .iter()
            .filter(|device| term.selector.matches(device))
            .collect_vec();
        if matching.iter().any(|device| !device.is_set_aside()) {
            return "no device that matches is in the caller's scope".to_owned();
        }
        if let Some(device) = matching.first() {
            let reason = device.health().reason.as_deref().unwrap_or_default();
            return format!("{} is not for jobs: {reason}", device.name);
        }

        if let Some(note) = self.inventory.node.notes.first() {
            return format!("no device matches; {}", note.message);
        }
        if devices.is_empty() {
            return "this node has no devices".to_owned();
        }
        let models = text::listed(devices.iter().map(kind_and_model).unique(), "and");
        format!("no device matches; this node has {models}")
    }
}

fn kind_and_model(device: &Device) -> String {
    match &device.model {
        Some(model) => format!("{} {model}", device.kind),
        None => device.kind.to_string(),
    }
}
