//! Finds the usual values of the devices' facts, and the devices that have other values.

use std::collections::{BTreeMap, HashMap};
use std::iter;

use itertools::Itertools;

use crate::fleet::cards::{CardCounts, CardType};
use crate::fleet::comparison::Difference;
use crate::fleet::facts::Fact;
use crate::fleet::report::{DeviceReport, Report};
use crate::text;

/// One fact of one type of card.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Topic<'a> {
    card_type: CardType<'a>,
    fact: &'a str,
}

/// One device's value for a topic.
#[derive(Clone, Copy)]
struct Entry<'a> {
    value: &'a str,
    device: &'a DeviceReport,
}

/// For each topic, the devices that have a value for it, sorted by that value.
#[derive(Default)]
pub(super) struct FactTable<'a>(BTreeMap<Topic<'a>, Vec<Entry<'a>>>);

/// For one topic, the votes for each sorted list of values that some node has.
type Tally<'a> = HashMap<Vec<&'a str>, Votes<'a>>;

struct Votes<'a> {
    count: usize,
    first_node: &'a Report,
}

impl<'a> FactTable<'a> {
    /// If the node does not have the `usual_cards`, what only follows from that is left out.
    pub fn of(report: &'a Report, usual_cards: &CardCounts<'a>) -> Self {
        let has_usual_cards = CardCounts::of(report.present_cards()) == *usual_cards;
        let mut table = Self::default();
        for device in report.present_cards() {
            for (fact, value) in &device.facts {
                if !has_usual_cards && Fact::is_about_other_cards(fact) {
                    continue;
                }
                let topic = Topic {
                    card_type: CardType::of(device),
                    fact,
                };
                table
                    .0
                    .entry(topic)
                    .or_default()
                    .push(Entry { value, device });
            }
        }

        for entries in table.0.values_mut() {
            entries.sort_by_key(|entry| entry.value);
        }
        table
    }

    /// For each topic, the values that most nodes have. The nodes of a batch have identical
    /// devices.
    pub fn usual(batches: &[Vec<&'a Report>], usual_cards: &CardCounts<'a>) -> Self {
        let mut tallies = HashMap::<Topic<'a>, Tally<'a>>::new();
        for batch in batches {
            let first_node = batch[0];
            for (topic, entries) in Self::of(first_node, usual_cards).0 {
                let tally = tallies.entry(topic).or_default();
                let votes = tally.entry(values(&entries).collect()).or_insert(Votes {
                    count: 0,
                    first_node,
                });
                votes.count += batch.len();
            }
        }

        let mut usual = Self::default();
        for (topic, tally) in tallies {
            if let Some(node) = winner(&tally)
                && let Some(entries) = Self::of(node, usual_cards).0.remove(&topic)
            {
                usual.0.insert(topic, entries);
            }
        }
        usual
    }

    pub fn retain(&mut self, is_kept: impl Fn(CardType<'a>, &'a str) -> bool) {
        self.0
            .retain(|topic, _| is_kept(topic.card_type, topic.fact));
    }

    pub fn differences_from(&self, usual: &Self) -> Vec<Difference> {
        let mut differences = Vec::new();
        for (topic, own_entries) in &self.0 {
            if let Some(usual_entries) = usual.0.get(topic)
                && values(own_entries).ne(values(usual_entries))
            {
                differences.extend(differences_in(topic.fact, own_entries, usual_entries));
            }
        }
        differences
    }
}

fn values<'a>(entries: &[Entry<'a>]) -> impl Iterator<Item = &'a str> {
    entries.iter().map(|entry| entry.value)
}

/// A node that has the most common list of values. Of two lists that are as common, the one whose
/// node has no warning is likelier to be right, then the longer one, and then the higher one.
fn winner<'a>(tally: &Tally<'a>) -> Option<&'a Report> {
    let (_, votes) = tally.iter().max_by_key(|(values, votes)| {
        let has_no_warning = votes
            .first_node
            .devices
            .iter()
            .all(|device| device.warnings.is_empty());
        // A longer text is taken for a higher number, so that `x16` beats `x4`.
        let magnitudes = values
            .iter()
            .map(|value| (value.len(), *value))
            .sorted()
            .collect_vec();
        (votes.count, has_no_warning, values.len(), magnitudes)
    })?;
    Some(votes.first_node)
}

/// Pairs the node's values with equal usual ones. The devices that are left over differ.
fn differences_in(fact: &str, own: &[Entry<'_>], usual: &[Entry<'_>]) -> Vec<Difference> {
    let mut unpaired = values(usual).counts();
    let mut odd = Vec::new();
    for entry in in_pairing_order(own, usual) {
        match unpaired.get_mut(entry.value) {
            Some(count) if *count > 0 => *count -= 1,
            _ => odd.push(entry),
        }
    }
    odd.sort_by(|a, b| text::natural(&a.device.name, &b.device.name));

    let mut missing_values = unpaired
        .iter()
        .sorted()
        .flat_map(|(value, count)| iter::repeat_n(*value, *count));
    let mut differences = Vec::new();
    for Entry { value, device } in odd {
        if let Some(missing) = missing_values.next() {
            differences.push(Difference::new(&device.name, fact, value, missing));
            continue;
        }

        // This card is an extra one. If its value is a usual one, only the count of cards differs.
        if !unpaired.contains_key(value)
            && let Some(first) = usual.first()
        {
            differences.push(Difference::new(&device.name, fact, value, first.value));
        }
    }
    differences
}

/// Puts the devices that are least likely to be odd first: those with the usual value for their
/// address, and then those with no warning.
fn in_pairing_order<'a>(own: &[Entry<'a>], usual: &[Entry<'_>]) -> Vec<Entry<'a>> {
    let usual_by_slot: HashMap<_, _> = usual
        .iter()
        .map(|entry| (&entry.device.slot, entry.value))
        .collect();

    let mut entries = own.to_vec();
    entries.sort_by_key(|entry| {
        let is_unusual_for_slot = usual_by_slot.get(&entry.device.slot) != Some(&entry.value);
        let has_warning = !entry.device.warnings.is_empty();
        (is_unusual_for_slot, has_warning)
    });
    entries
}
