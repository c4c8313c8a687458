//! Tells a rolling upgrade from odd nodes: a version that many nodes of a design share is no
//! difference. An InfiniBand subnet counts as a version.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use serde::Serialize;

use crate::fleet::cards::CardType;
use crate::fleet::facts::Fact;
use crate::fleet::report::Report;
use crate::text;

/// So many nodes with one version are no accident, however large the design is.
const MANY_NODES: usize = 20;

/// The nodes of a design that are at one stage of an upgrade.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct VersionGroup {
    /// Only those in which the groups differ, as in `"gpu driver_version": "570.86.15"`.
    pub versions: BTreeMap<String, String>,
    pub nodes: Vec<String>,
}

/// A version of one type of card, or with no type, of the machine.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Topic<'a> {
    card_type: Option<CardType<'a>>,
    fact: &'a str,
}

/// For each topic that is being upgraded, the two or more versions that many nodes have.
pub(super) struct Rollout<'a>(BTreeMap<Topic<'a>, HashSet<String>>);

impl<'a> Topic<'a> {
    fn of_machine(report: &'a Report) -> impl Iterator<Item = Self> {
        let facts = report
            .machine
            .facts
            .keys()
            .filter(|fact| Fact::may_have_stages(fact));
        facts.map(|fact| Self {
            card_type: None,
            fact,
        })
    }

    fn of_cards(report: &'a Report) -> Vec<Self> {
        let mut topics = Vec::new();
        for card in report.present_cards() {
            for fact in card.facts.keys().filter(|fact| Fact::may_have_stages(fact)) {
                let card_type = Some(CardType::of(card));
                topics.push(Self { card_type, fact });
            }
        }
        topics.into_iter().unique().collect()
    }

    /// The node's version. Cards that have several give each with its count.
    fn version(self, report: &Report) -> Option<String> {
        let Some(card_type) = self.card_type else {
            return report.machine.facts.get(self.fact).cloned();
        };

        let counted = report
            .present_cards()
            .filter(|card| CardType::of(card) == card_type)
            .filter_map(|card| card.facts.get(self.fact))
            .sorted()
            .dedup_with_count()
            .collect_vec();
        match counted[..] {
            [] => None,
            [(_, version)] => Some(version.clone()),
            _ => Some(
                counted
                    .iter()
                    .map(|(count, version)| format!("{count}x {version}"))
                    .join(" + "),
            ),
        }
    }

    fn name(self) -> String {
        match self.card_type {
            Some(card_type) => format!("{} {}", card_type.kind, self.fact),
            None => self.fact.to_owned(),
        }
    }
}

/// Whether a version that `count` of `total` nodes have is meant to be there.
fn is_widespread(count: usize, total: usize) -> bool {
    match count {
        0 | 1 => false,
        2 => 2 * count >= total,
        _ => count >= MANY_NODES || 10 * count >= total,
    }
}

impl<'a> Rollout<'a> {
    /// The nodes of a batch have identical devices.
    pub fn of(batches: &[Vec<&'a Report>]) -> Self {
        let mut tallies = HashMap::<Topic<'a>, HashMap<String, usize>>::new();
        for batch in batches {
            let of_cards = Topic::of_cards(batch[0]).into_iter();
            let mut votes = of_cards
                .map(|topic| (topic, batch[0], batch.len()))
                .collect_vec();
            for &report in batch {
                votes.extend(Topic::of_machine(report).map(|topic| (topic, report, 1)));
            }

            for (topic, report, count) in votes {
                if let Some(version) = topic.version(report) {
                    *tallies
                        .entry(topic)
                        .or_default()
                        .entry(version)
                        .or_default() += count;
                }
            }
        }

        let mut rollout = BTreeMap::new();
        for (topic, mut tally) in tallies {
            let total = tally.values().sum();
            tally.retain(|_, count| is_widespread(*count, total));
            if tally.len() > 1 {
                rollout.insert(topic, tally.into_keys().collect());
            }
        }
        Self(rollout)
    }

    /// Whether the node's value for this fact is one of the stages of an upgrade.
    pub fn explains(
        &self,
        report: &Report,
        card_type: Option<CardType<'a>>,
        fact: &'a str,
    ) -> bool {
        let topic = Topic { card_type, fact };
        self.0.get(&topic).is_some_and(|stages| {
            topic
                .version(report)
                .is_some_and(|version| stages.contains(&version))
        })
    }

    pub fn groups(&self, batches: &[Vec<&'a Report>]) -> Vec<VersionGroup> {
        let mut nodes_by_versions = BTreeMap::<_, Vec<String>>::new();
        for report in batches.iter().flatten() {
            if let Some(versions) = self.stage_of(report) {
                let nodes = nodes_by_versions.entry(versions).or_default();
                nodes.push(report.name().to_owned());
            }
        }

        let mut groups = Vec::new();
        for (versions, mut nodes) in nodes_by_versions {
            nodes.sort_by(|a, b| text::natural(a, b));
            groups.push(VersionGroup { versions, nodes });
        }
        groups.sort_by_key(|group| Reverse(group.nodes.len()));
        groups
    }

    /// `None` for a node that tells none of the versions, or that has an odd one.
    fn stage_of(&self, report: &Report) -> Option<BTreeMap<String, String>> {
        let mut versions = BTreeMap::<String, String>::new();
        for (topic, stages) in &self.0 {
            let Some(version) = topic.version(report) else {
                continue;
            };
            if !stages.contains(&version) {
                return None;
            }

            // Two types of card can be of one kind.
            let listed = versions.entry(topic.name()).or_default();
            if listed.is_empty() {
                *listed = version;
            } else if *listed != version {
                *listed = format!("{listed} and {version}");
            }
        }
        (!versions.is_empty()).then_some(versions)
    }
}
