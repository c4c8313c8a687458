//! Chooses units: a run within one device, or whole devices.

use itertools::Itertools;

use crate::model::device::Device;
use crate::place::attempt::{Attempt, Index, Taken};
use crate::place::offer::Units;
use crate::place::rule;
use crate::place::shortage::Shortage;
use crate::select::request::Term;
use crate::text;

/// The order of preference among runs of units. Compared field by field, and less is better.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RunRank {
    is_not_included: bool,
    cpu_cost: u32,
    /// Devices that are already in use are filled first, so that whole ones stay free.
    available_units: u32,
    is_unaligned: bool,
    groups_broken: usize,
}

/// Consecutive units of one device.
struct Run {
    index: Index,
    first: u32,
}

impl Attempt<'_, '_> {
    pub(super) fn take_units(
        &mut self,
        candidates: &[Index],
        count: u32,
        nic_terms: &[&Term],
    ) -> Result<String, Shortage> {
        let Some(per_device) = candidates
            .iter()
            .find_map(|&index| self.device(index).units)
        else {
            return Err(Shortage::UnknownUnits);
        };
        if count < per_device {
            return self.take_run(candidates, count);
        }
        if !is_valid_count(self.device(candidates[0]), count, per_device) {
            return Err(self.invalid_unit_count(candidates, per_device));
        }

        let taken_before = self.taken.len();
        let reason = self.take_devices(candidates, (count / per_device) as usize, nic_terms)?;
        for taken in &mut self.taken[taken_before..] {
            taken.units = Some((0..per_device).collect());
        }
        Ok(reason)
    }

    fn invalid_unit_count(&self, candidates: &[Index], per_device: u32) -> Shortage {
        let device = self.device(candidates[0]);
        let units_in_scope = candidates
            .iter()
            .map(|&index| self.offers[index].scope.count())
            .sum();
        let valid_counts =
            (1..=units_in_scope).filter(|&count| is_valid_count(device, count, per_device));
        Shortage::GroupingRule(format!(
            "more than {} take whole devices, and {}; counts that would work here: {}",
            text::counted(per_device as usize, "core"),
            rule::describe(device),
            valid_counts.format(", ")
        ))
    }

    /// Takes `count` consecutive units of one device.
    fn take_run(&mut self, candidates: &[Index], count: u32) -> Result<String, Shortage> {
        let free_groups = self.free_groups(candidates);
        let best = self
            .free_runs(candidates, count)
            .into_iter()
            .min_by_key(|run| RunRank {
                is_not_included: !self.is_included(run.index),
                cpu_cost: self.cpu_cost(run.index),
                available_units: self.offers[run.index].available().count(),
                is_unaligned: run.first % count != 0,
                groups_broken: free_groups
                    .iter()
                    .filter(|group| group.contains(&run.index))
                    .count(),
            });
        let Some(Run { index, first }) = best else {
            return Err(Shortage::NoRunOfUnits(count));
        };

        self.taken.push(Taken {
            index,
            units: Some((first..first + count).collect()),
        });
        Ok(format!("consecutive cores of {}", self.device(index).name))
    }

    /// Every run of `count` available units.
    fn free_runs(&self, candidates: &[Index], count: u32) -> Vec<Run> {
        let mut runs = Vec::new();
        for &index in candidates {
            let available = self.offers[index].available();
            for first in available.indices() {
                if available.contains(Units::run(first, count)) {
                    runs.push(Run { index, first });
                }
            }
        }
        runs
    }
}

/// Whether `count` units are a part of one device, or a number of whole devices that the grouping
/// rule allows.
fn is_valid_count(device: &Device, count: u32, per_device: u32) -> bool {
    if count < per_device {
        return true;
    }
    count.is_multiple_of(per_device)
        && rule::allows_count(device.grouping(), (count / per_device) as usize)
}
