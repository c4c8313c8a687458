//! Compares cards with those in the same slots of other nodes, which finds two that have changed
//! places. On such a node, a list such as `NCCL_IB_HCA` means other cards, or other rails.

use std::collections::HashMap;

use itertools::{Itertools, izip};

use crate::fleet::cards::CardType;
use crate::fleet::comparison::Difference;
use crate::fleet::facts::Fact;
use crate::fleet::report::{DeviceReport, Report};

/// What belongs to a slot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Topic {
    NicName,
    Subnet,
    NumaNode,
}

const TOPICS: [Topic; 3] = [Topic::NicName, Topic::Subnet, Topic::NumaNode];

/// The commonest order of the values, among the nodes that are alike but for that order.
pub(super) struct Slots<'a>(HashMap<Likeness<'a>, Vec<&'a str>>);

/// Nodes whose cards are in other slots, or that have lost one, count their cards differently anyway.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Likeness<'a> {
    topic: Topic,
    slots: Vec<&'a str>,
    /// The comparison of facts finds other values. It has no names, so this is empty for those.
    sorted_values: Vec<&'a str>,
}

/// A node's values for one topic, in the order of their slots.
struct Layout<'a> {
    topic: Topic,
    slots: Vec<&'a str>,
    values: Vec<&'a str>,
    names: Vec<&'a str>,
}

impl Topic {
    fn name(self) -> &'static str {
        match self {
            Self::NicName => "name",
            Self::Subnet => Fact::Subnet.name(),
            Self::NumaNode => Fact::NumaNode.name(),
        }
    }

    fn value<'a>(self, card: &'a DeviceReport, slot: &str) -> Option<&'a str> {
        if self == Self::NicName {
            // A NIC that has no driver goes by its address, which is no name.
            return (CardType::of(card).is_nic() && card.name != slot).then_some(&card.name);
        }
        card.facts.get(self.name()).map(String::as_str)
    }
}

impl<'a> Layout<'a> {
    fn of(report: &'a Report, topic: Topic) -> Self {
        let mut cards = Vec::new();
        for card in report.present_cards() {
            if let Some(slot) = card.slot.as_deref()
                && let Some(value) = topic.value(card, slot)
            {
                cards.push((slot, value, card.name.as_str()));
            }
        }

        let (slots, values, names) = cards.into_iter().sorted().multiunzip();
        Self {
            topic,
            slots,
            values,
            names,
        }
    }

    fn likeness(&self) -> Likeness<'a> {
        let sorted_values = match self.topic {
            Topic::NicName => Vec::new(),
            Topic::Subnet | Topic::NumaNode => self.values.iter().copied().sorted().collect(),
        };
        Likeness {
            topic: self.topic,
            slots: self.slots.clone(),
            sorted_values,
        }
    }

    fn differences_from(&self, usual: &[&str]) -> Vec<Difference> {
        let mut differences = Vec::new();
        for (slot, value, name, usual) in izip!(&self.slots, &self.values, &self.names, usual) {
            if value != usual {
                differences.push(Difference {
                    detail: Some(format!("at {slot}")),
                    ..Difference::new(name, self.topic.name(), value, usual)
                });
            }
        }
        differences
    }
}

impl<'a> Slots<'a> {
    pub fn usual(batches: &[Vec<&'a Report>]) -> Self {
        let mut votes = HashMap::<_, usize>::new();
        for (batch, topic) in batches.iter().cartesian_product(TOPICS) {
            let layout = Layout::of(batch[0], topic);
            *votes.entry((layout.likeness(), layout.values)).or_default() += batch.len();
        }

        // The commonest is inserted last. Of two that are as common, that is the one in order.
        let rising = votes
            .into_iter()
            .sorted_by(|(a, m), (b, n)| m.cmp(n).then_with(|| b.cmp(a)));
        Self(rising.map(|(layout, _)| layout).collect())
    }

    pub fn differences(&self, report: &'a Report) -> Vec<Difference> {
        let mut differences = Vec::new();
        for topic in TOPICS {
            let layout = Layout::of(report, topic);
            if let Some(usual) = self.0.get(&layout.likeness()) {
                differences.extend(layout.differences_from(usual));
            }
        }
        differences
    }
}
