//! The state of one try at a request, and what every kind of term asks of it.

use itertools::Itertools;

use crate::model::device::Device;
use crate::model::form::DeviceForm;
use crate::model::inventory::Inventory;
use crate::place::offer::{Offer, Units};
use crate::place::outcome::Wish;
use crate::select::request::Term;
use crate::text;
use crate::topology::Distance;

/// A device's place in the inventory.
pub(super) type Index = usize;

pub(super) fn is_integrated(device: &Device) -> bool {
    device.form == Some(DeviceForm::Integrated)
}

/// One try at a request, term by term.
pub(super) struct Attempt<'a, 'w> {
    pub(super) inventory: &'a Inventory,
    pub(super) offers: Vec<Offer>,
    pub(super) wish: Wish<'w>,
    pub(super) assumes_idle_node: bool,
    pub(super) taken: Vec<(Index, Option<Vec<u32>>)>,
    pub(super) reasons: Vec<String>,
    pub(super) warnings: Vec<String>,
}

impl<'a, 'w> Attempt<'a, 'w> {
    pub(super) fn device(&self, index: Index) -> &'a Device {
        &self.inventory.devices[index]
    }

    /// The devices that a term may choose among. Unless it names them, it keeps to the best grade of each role, busy or
    /// sick as those devices may be.
    pub(super) fn in_scope(&self, term: &Term) -> Vec<Index> {
        let mut matching = self.matching(term);
        if !term.selector.is_named() {
            let devices = matching.iter().map(|&index| self.device(index));
            let grades = devices.filter_map(|device| Some((device.kind.role(), device.grade_to_wait_for()?)));
            let best = grades.sorted().dedup_by(|a, b| a.0 == b.0).collect_vec();
            let is_outranked = |device: &Device| {
                best.iter().any(|&(role, grade)| role == device.kind.role() && Some(grade) < device.grade())
            };
            matching.retain(|&index| !is_outranked(self.device(index)));
        }
        matching
    }

    fn matching(&self, term: &Term) -> Vec<Index> {
        let is_on_offer = |device: &Device, offer: &Offer| {
            !offer.scope.is_empty() && !device.is_set_aside() && device.is_recognised()
        };
        let pairs = self.inventory.devices.iter().zip(&self.offers);
        pairs.positions(|(device, offer)| is_on_offer(device, offer) && term.selector.matches(device)).collect()
    }

    /// Tells a caller who has counted the node's devices why the term has fewer.
    pub(super) fn passed_over(&self, term: &Term) -> Option<String> {
        let in_scope = self.in_scope(term);
        let left = self.matching(term).into_iter().filter(|index| !in_scope.contains(index));
        let sort = |index: Index| self.device(index).form_noun().unwrap_or_else(|| "partition".to_owned());
        let sorts = left.map(sort).unique().collect_vec();
        (!sorts.is_empty())
            .then(|| format!("no {} stands in, unless asked for by name or model", text::listed(sorts, "or")))
    }

    pub(super) fn is_free(&self, index: Index) -> bool {
        self.offers[index].available() == Units::all(self.device(index))
    }

    pub(super) fn distance(&self, a: Index, b: Index) -> Distance {
        Distance::between(&self.inventory.node, self.device(a), self.device(b))
    }

    pub(super) fn cpu_cost(&self, index: Index) -> u32 {
        self.wish.near_cpus.map_or(0, |cpus| Distance::to_cpus(&self.inventory.node, self.device(index), cpus).cost())
    }

    /// The sets of candidates within which a term may choose: it never mixes vendors, fabrics, or cards and a CPU's own
    /// graphics.
    pub(super) fn pools(&self, candidates: &[Index]) -> Vec<Vec<Index>> {
        let key = |&index: &Index| {
            let device = self.device(index);
            (device.family, device.vendor, device.nic.as_ref().map(|nic| nic.fabric), is_integrated(device))
        };
        let keys = candidates.iter().map(key).unique().collect_vec();
        keys.into_iter()
            .map(|wanted| candidates.iter().copied().filter(|index| key(index) == wanted).collect())
            .collect()
    }

    /// Why no pool has `count` free devices.
    pub(super) fn why_short(&self, pools: &[Vec<Index>], count: usize) -> String {
        let free = |pool: &&Vec<Index>| pool.iter().filter(|&&index| self.is_free(index)).count();
        let Some(pool) = pools.iter().max_by_key(free) else { return "nothing matches".to_owned() };
        let kind = self.device(pool[0]).kind;
        let alike = if pools.len() > 1 { " of one vendor and type" } else { "" };
        if !self.assumes_idle_node {
            return format!(
                "{} of {}{alike} free, {count} needed",
                free(&pool),
                text::counted(pool.len(), kind.noun())
            );
        }
        let has_more = self
            .inventory
            .devices
            .iter()
            .zip(&self.offers)
            .any(|(device, offer)| device.kind == kind && offer.scope != Units::all(device));
        let place = if has_more { "the caller's scope" } else { "this node" };
        match free(&pool) {
            0 => format!("{place} has no {} that fits", kind.noun()),
            free => format!("{place} has only {}{alike} to match", text::counted(free, kind.noun())),
        }
    }

    pub(super) fn why_none(&self, term: &Term) -> String {
        let devices = &self.inventory.devices;
        let matching = devices.iter().filter(|device| term.selector.matches(device)).collect_vec();
        if !self.in_scope(term).is_empty() {
            "other terms take every device that matches".to_owned()
        } else if matching.iter().any(|device| !device.is_set_aside()) {
            "no device that matches is in the caller's scope".to_owned()
        } else if let Some(device) = matching.first() {
            format!("{} is not for jobs: {}", device.name, device.health().reason.as_deref().unwrap_or_default())
        } else if let Some(note) = self.inventory.node.notes.first() {
            format!("no device matches; {}", note.message)
        } else if devices.is_empty() {
            "this node has no devices".to_owned()
        } else {
            let sorts = devices
                .iter()
                .map(|device| [Some(device.kind.to_string()), device.model.clone()].into_iter().flatten().join(" "));
            format!("no device matches; this node has {}", text::listed(sorts.unique(), "and"))
        }
    }
}
