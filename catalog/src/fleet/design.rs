//! Sorts nodes into designs. A node that has lost a few devices stays with the nodes that it was
//! built like.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;

use crate::fleet::cards::CardCounts;
use crate::fleet::report::Report;

/// A node is tried against this many of its product's largest designs, so that the work grows only
/// in proportion to the number of nodes.
const MAX_CANDIDATES: usize = 64;

/// Nodes that were built alike.
pub(super) struct Design<'a> {
    pub product: Option<&'a str>,
    pub cards: CardCounts<'a>,
    /// The nodes that have exactly this product and these cards come first.
    pub nodes: Vec<&'a Report>,
    /// How many nodes have exactly this product and these cards.
    exact_nodes: usize,
}

/// The designs that have been found so far, starting with the one that has the most exact nodes.
#[derive(Default)]
struct Designs<'a> {
    all: Vec<Design<'a>>,
    /// Indices into `all`.
    by_product: HashMap<Option<&'a str>, Vec<usize>>,
}

/// The largest design comes first.
pub(super) fn designs(reports: &[Report]) -> Vec<Design<'_>> {
    let mut designs = Designs::default();
    for design in exact_designs(reports) {
        designs.add(design);
    }

    designs
        .all
        .sort_by_key(|design| Reverse(design.nodes.len()));
    designs.all
}

/// One design for each distinct product and set of cards, starting with the most common.
fn exact_designs(reports: &[Report]) -> Vec<Design<'_>> {
    // A card that an agent reports as missing is still part of the node's design.
    let groups = reports.iter().into_group_map_by(|report| {
        (
            report.machine.product.as_deref(),
            CardCounts::of(report.cards()),
        )
    });

    let mut designs = Vec::new();
    for ((product, cards), nodes) in groups {
        designs.push(Design {
            product,
            cards,
            exact_nodes: nodes.len(),
            nodes,
        });
    }
    designs.sort_by_cached_key(|design| {
        (
            Reverse(design.exact_nodes),
            Reverse(design.cards.totals().sum()),
            design.cards.clone(),
            design.product,
        )
    });
    designs
}

impl<'a> Designs<'a> {
    /// Adds the nodes to the first design that admits them. If none does, they stay a design of
    /// their own.
    fn add(&mut self, design: Design<'a>) {
        for index in self.candidates(design.product) {
            if self.all[index].admits(&design) {
                self.all[index].nodes.extend(design.nodes);
                return;
            }
        }

        self.by_product
            .entry(design.product)
            .or_default()
            .push(self.all.len());
        self.all.push(design);
    }

    /// The designs to try for nodes of this product, in order. A product that is unknown on either
    /// side does not keep two designs apart.
    fn candidates(&self, product: Option<&'a str>) -> Vec<usize> {
        let mut candidates = self.largest_of(product).to_vec();
        if product.is_some() {
            candidates.extend(self.largest_of(None));
        } else {
            candidates.extend(0..self.all.len().min(MAX_CANDIDATES));
        }
        candidates
    }

    fn largest_of(&self, product: Option<&'a str>) -> &[usize] {
        match self.by_product.get(&product) {
            Some(indices) => &indices[..indices.len().min(MAX_CANDIDATES)],
            None => &[],
        }
    }
}

impl<'a> Design<'a> {
    /// Puts nodes with identical devices into one batch, so that work is done once for all of them.
    /// The reader of the reports gives equal devices one allocation, so comparing pointers is enough.
    pub fn batches(&self) -> Vec<Vec<&'a Report>> {
        self.nodes
            .iter()
            .copied()
            .into_group_map_by(|report| report.devices.iter().map(Arc::as_ptr).collect_vec())
            .into_values()
            .sorted_by(|a, b| a[0].node.cmp(&b[0].node))
            .collect()
    }

    /// Whether the other's nodes are likelier to be odd members of this design than a design of
    /// their own.
    fn admits(&self, other: &Self) -> bool {
        self.is_close_to(other) || self.explains_losses_of(other)
    }

    /// Whether the two have nearly the same cards.
    fn is_close_to(&self, other: &Self) -> bool {
        let own = self.cards.totals();
        let theirs = other.cards.totals();
        let lost = self.cards.excess_over(&other.cards);
        let gained = other.cards.excess_over(&self.cards);

        let shares_no_accelerator =
            theirs.accelerators > 0 && gained.accelerators == theirs.accelerators;
        let accelerators = own.accelerators.max(theirs.accelerators);
        let changed_accelerators = lost.accelerators.max(gained.accelerators);
        let has_like_accelerators =
            changed_accelerators <= 1 || 2 * changed_accelerators < accelerators;
        if shares_no_accelerator || !has_like_accelerators {
            return false;
        }

        let changed_nics = lost.nics.max(gained.nics);
        if changed_nics == 0 && theirs.accelerators > 0 {
            return true;
        }

        let has_few_nodes = other.exact_nodes <= (self.exact_nodes / 3).max(2);
        let has_like_nics = changed_nics <= (own.nics / 2).max(1);
        has_few_nodes && has_like_nics
    }

    /// Whether the other's nodes are rare ones of this product that have only lost cards. They may
    /// have lost many, since a whole baseboard, or all NICs, can drop off the bus.
    fn explains_losses_of(&self, other: &Self) -> bool {
        if self.product.is_none() || self.product != other.product {
            return false;
        }

        let is_lone = other.exact_nodes == 1 && self.exact_nodes >= 3;
        let is_rare = 10 * other.exact_nodes <= self.exact_nodes + other.exact_nodes;
        (is_lone || is_rare) && other.cards.excess_over(&self.cards).sum() == 0
    }
}
