//! Counts the groups among devices that work together only in certain sets.

use std::collections::BTreeSet;

use devagent_catalog::{Device, Grouping};

/// The sizes that a group of these devices can have, smallest first. The list is empty if any set
/// of them will do.
pub(crate) fn sizes(devices: &[&Device]) -> Vec<u32> {
    let Some(first) = devices.first() else {
        return Vec::new();
    };

    let candidates = (1..).take(devices.len());
    match first.grouping() {
        Grouping::Aligned(sizes) => candidates.filter(|size| sizes.contains(size)).collect(),
        Grouping::Consecutive => candidates.collect(),
        Grouping::Any | Grouping::PreferAligned(_) => Vec::new(),
    }
}

/// How many groups of this size can be made of these devices at once.
pub(crate) fn count(devices: &[&Device], size: u32) -> usize {
    let must_align = devices
        .first()
        .is_some_and(|device| matches!(device.grouping(), Grouping::Aligned(_)));
    let mut unused: BTreeSet<u32> = devices
        .iter()
        .filter_map(|device| device.position())
        .collect();

    let mut groups = 0;
    while let Some(first) = unused.pop_first() {
        if must_align && first % size != 0 {
            continue;
        }
        let rest = first.saturating_add(1)..first.saturating_add(size);
        if rest.clone().all(|position| unused.contains(&position)) {
            unused.retain(|position| !rest.contains(position));
            groups += 1;
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::testing::inventory_of;

    #[test]
    fn groups_are_aligned_or_consecutive_as_the_devices_need() {
        for (machine, without, size, groups) in [
            ("trn1.32xlarge", 0, 4, 3),
            ("inf1.6xlarge", 0, 3, 1),
            ("inf1.6xlarge", 1, 3, 0),
        ] {
            let inventory = inventory_of(machine);
            let free = inventory
                .devices
                .iter()
                .filter(|device| !device.is_nic() && device.position() != Some(without))
                .collect_vec();
            assert_eq!(count(&free, size), groups, "{machine}");
        }
    }
}
