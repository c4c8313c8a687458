//! Which NICs, and which fabric, a job is better off with, wherever its accelerators are.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::model::device::Device;
use crate::model::nic::{Fabric, Nic, NicForm};

/// A port is slow if another is more than this many times as fast. Up to that factor, being near an
/// accelerator is worth more than being fast.
pub(crate) const SLOWER_BY: f64 = 2.0;

/// What counts against a NIC before its distance does. Handicaps are compared field by field, and
/// less is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Handicap {
    is_software: bool,
    is_slow: bool,
    is_virtual: bool,
}

/// How good a fabric is for a job. Ranks are compared field by field, and less is better.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FabricRank {
    handicap: Option<Handicap>,
    /// The sum of the rates, as the bits of an `f64`. A float that is not negative sorts as its
    /// bits do.
    total_gbps: Reverse<u64>,
    /// Between equals, Ethernet is the likelier to be for storage or management.
    is_ethernet: bool,
}

/// Judges NICs against the fastest of those that a caller could have.
pub(crate) struct NicRanking {
    fastest_gbps: f64,
}

impl NicRanking {
    pub fn among<'a>(nics: impl Iterator<Item = &'a Device>) -> Self {
        let hardware =
            nics.filter(|device| device.usable() && form(device) != Some(NicForm::Software));
        let fastest_gbps = hardware.filter_map(rate).fold(0.0, f64::max);
        Self { fastest_gbps }
    }

    pub fn handicap(&self, nic: &Device) -> Handicap {
        Handicap {
            is_software: form(nic) == Some(NicForm::Software),
            is_slow: rate(nic).is_some_and(|rate| rate * SLOWER_BY < self.fastest_gbps),
            is_virtual: matches!(form(nic), Some(NicForm::Vf | NicForm::Sf)),
        }
    }

    /// The handicap of the worst NIC among the best `count`.
    pub fn worst_needed(&self, nics: &[&Device], count: usize) -> Option<Handicap> {
        nics.iter()
            .map(|nic| self.handicap(nic))
            .k_smallest(count)
            .max()
    }

    /// The rank of one fabric's NICs, for a job that needs `count` of them.
    pub fn fabric(&self, nics: &[&Device], installed: &[Device], count: usize) -> FabricRank {
        let handicap = self.worst_needed(nics, count);
        let useful = nics
            .iter()
            .copied()
            .filter(|nic| Some(self.handicap(nic)) <= handicap)
            .collect_vec();
        let fabric = nics.first().and_then(|nic| nic.fabric());

        FabricRank {
            handicap,
            total_gbps: Reverse(total_gbps(&useful, installed).to_bits()),
            is_ethernet: is_ethernet(fabric),
        }
    }
}

/// The bandwidth of the `useful` NICs. Installed cards of the same model that are down or degraded
/// count in full, so that one bad cable does not put a node on another fabric than its peers.
fn total_gbps(useful: &[&Device], installed: &[Device]) -> f64 {
    let mut total = 0.0;
    for card in installed {
        if card.is_set_aside() {
            continue;
        }
        let is_impaired = !card.usable() || !card.warnings.is_empty();
        if !is_impaired && !useful.iter().any(|nic| nic.id == card.id) {
            continue;
        }

        let alike = useful.iter().copied().filter(|nic| is_alike(nic, card));
        if let Some(best) = alike.filter_map(rate).reduce(f64::max) {
            total += best;
        }
    }
    total
}

/// Whether two devices are NICs of the same model on the same fabric.
fn is_alike(a: &Device, b: &Device) -> bool {
    let (Some(nic_a), Some(nic_b)) = (&a.nic, &b.nic) else {
        return false;
    };
    a.pci_id == b.pci_id && nic_a.fabric == nic_b.fabric
}

pub(crate) fn is_ethernet(fabric: Option<Fabric>) -> bool {
    matches!(fabric, None | Some(Fabric::Roce | Fabric::Iwarp))
}

fn form(device: &Device) -> Option<NicForm> {
    device.nic.as_ref().map(|nic| nic.form)
}

fn rate(device: &Device) -> Option<f64> {
    device.nic.as_ref().and_then(Nic::rate_gbps)
}
