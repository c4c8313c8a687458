//! Counts a node's cards by their type.

use std::collections::BTreeMap;

use crate::fleet::report::{DeviceReport, Report};
use crate::model::family::Kind;

/// At most this many nodes are searched for the name of a type of card.
const NODES_SEARCHED_FOR_LABEL: usize = 16;

/// Cards of one type are alike, whatever their names and addresses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct CardType<'a> {
    pub kind: &'a str,
    design: &'a str,
}

/// How many cards of each type a node has.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct CardCounts<'a>(BTreeMap<CardType<'a>, usize>);

#[derive(Default)]
pub(super) struct Totals {
    pub accelerators: usize,
    pub nics: usize,
}

impl<'a> CardType<'a> {
    pub fn of(device: &'a DeviceReport) -> Self {
        Self {
            kind: &device.kind,
            design: &device.design,
        }
    }

    pub fn is_nic(self) -> bool {
        self.kind == Kind::Rdma.to_string()
    }

    /// What people call this type, according to the first of these nodes whose driver has named
    /// it. The label of a faulty device is used only if no other device has one.
    pub fn label(self, nodes: &[&Report]) -> String {
        let searched = nodes.iter().take(NODES_SEARCHED_FOR_LABEL);
        let mut fallback = None;
        for device in searched.flat_map(|report| &report.devices) {
            if CardType::of(device) == self
                && let Some(label) = &device.label
            {
                if !device.is_faulty() {
                    return label.clone();
                }
                fallback.get_or_insert(label);
            }
        }

        match fallback {
            Some(label) => label.clone(),
            None => format!("{} {}", self.kind, self.design),
        }
    }
}

impl<'a> CardCounts<'a> {
    pub fn of(cards: impl Iterator<Item = &'a DeviceReport>) -> Self {
        let mut counts = BTreeMap::new();
        for card in cards {
            *counts.entry(CardType::of(card)).or_default() += 1;
        }
        Self(counts)
    }

    /// The types of which there are cards, in order.
    pub fn types(&self) -> impl Iterator<Item = CardType<'a>> {
        self.0.keys().copied()
    }

    pub fn count(&self, card_type: CardType<'a>) -> usize {
        self.0.get(&card_type).copied().unwrap_or(0)
    }

    pub fn totals(&self) -> Totals {
        self.excess_over(&Self::default())
    }

    /// How many of these cards have no counterpart in `other`.
    pub fn excess_over(&self, other: &Self) -> Totals {
        let mut totals = Totals::default();
        for (&card_type, count) in &self.0 {
            let excess = count.saturating_sub(other.count(card_type));
            if card_type.is_nic() {
                totals.nics += excess;
            } else {
                totals.accelerators += excess;
            }
        }
        totals
    }
}

impl Totals {
    pub fn sum(&self) -> usize {
        self.accelerators + self.nics
    }
}
