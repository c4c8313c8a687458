//! The readings that hang or are slow, as problems of the agent.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{DeviceId, Inventory, Problem, Samples};
use itertools::Itertools;

const NEXT_STEP: &str = "the other readings go on; if this lasts, look for the driver's errors in \
                         the kernel's log";

/// What was overdue in the last round.
#[derive(Default)]
pub struct Overdue(BTreeMap<DeviceId, Vec<String>>);

impl Overdue {
    /// Takes a round's samples, and returns a problem for each device with an overdue reading. The
    /// round before counts too, because a slow file answers in every second round.
    pub fn follow(&mut self, inventory: &Inventory, samples: &Samples) -> Vec<Problem> {
        let mut before = std::mem::take(&mut self.0);
        let mut problems = Vec::new();
        for device in &inventory.devices {
            let mut names = BTreeSet::from_iter(before.remove(&device.id).unwrap_or_default());
            if let Some(sample) = samples.get(&device.id)
                && !sample.overdue.is_empty()
            {
                names.extend(sample.overdue.iter().cloned());
                self.0.insert(device.id.clone(), sample.overdue.clone());
            }

            if !names.is_empty() {
                let message = format!(
                    "readings of {} hang or are slow: {}",
                    device.name,
                    names.iter().join(", ")
                );
                problems.push(Problem::of_agent(message, NEXT_STEP));
            }
        }
        problems
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::Sample;

    use super::*;
    use crate::base::testing::inventory_of;

    #[test]
    fn a_reading_is_named_until_it_has_come_in_two_rounds() {
        let inventory = inventory_of("h100");
        let mut sample = Sample::default();
        sample.overdue = vec!["power".to_owned(), "clocks".to_owned()];
        let late = Samples::from([(inventory.devices[1].id.clone(), sample)]);

        let mut overdue = Overdue::default();
        let problems = overdue.follow(&inventory, &late);
        assert_eq!(
            problems
                .iter()
                .map(|problem| &problem.message)
                .collect_vec(),
            ["readings of gpu1 hang or are slow: clocks, power"]
        );
        assert_eq!(overdue.follow(&inventory, &Samples::new()), problems);
        assert!(overdue.follow(&inventory, &Samples::new()).is_empty());
    }
}
