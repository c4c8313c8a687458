//! Finds the NICs whose names differ from those in the same slots of other nodes. A list such as
//! `NCCL_IB_HCA` means other cards on such a node.

use std::collections::HashMap;

use itertools::Itertools;

use crate::fleet::cards::CardType;
use crate::fleet::comparison::Difference;
use crate::fleet::report::{DeviceReport, Report};

/// For each set of slots, the commonest names. Nodes whose NICs are in other slots, or that have
/// lost one, count their NICs differently anyway.
pub(super) struct NicNames<'a>(HashMap<Vec<&'a str>, Vec<&'a str>>);

/// A node's NICs, in the order of their slots.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Layout<'a> {
    slots: Vec<&'a str>,
    names: Vec<&'a str>,
}

impl<'a> Layout<'a> {
    fn of(report: &'a Report) -> Self {
        let nics = report.present_cards().filter_map(slot_and_name);
        let (slots, names) = nics.sorted().unzip();
        Self { slots, names }
    }
}

/// A NIC that has no driver goes by its address, which is no name.
fn slot_and_name(card: &DeviceReport) -> Option<(&str, &str)> {
    let slot = card.slot.as_deref()?;
    (CardType::of(card).is_nic() && card.name != slot).then_some((slot, &card.name))
}

impl<'a> NicNames<'a> {
    pub fn usual(batches: &[Vec<&'a Report>]) -> Self {
        let mut votes = HashMap::<Layout<'a>, usize>::new();
        for batch in batches {
            *votes.entry(Layout::of(batch[0])).or_default() += batch.len();
        }

        // The commonest is inserted last. Of two that are as common, that is the one in order.
        let rising = votes
            .into_iter()
            .sorted_by(|(a, m), (b, n)| m.cmp(n).then_with(|| b.cmp(a)));
        Self(
            rising
                .map(|(layout, _)| (layout.slots, layout.names))
                .collect(),
        )
    }

    pub fn differences(&self, report: &'a Report) -> Vec<Difference> {
        let Layout { slots, names } = Layout::of(report);
        let Some(usual_names) = self.0.get(&slots) else {
            return Vec::new();
        };

        let mut differences = Vec::new();
        for ((slot, name), usual) in slots.iter().zip(&names).zip(usual_names) {
            if name != usual {
                differences.push(Difference {
                    detail: Some(format!("at {slot}")),
                    ..Difference::new(name, "name", name, usual)
                });
            }
        }
        differences
    }
}
