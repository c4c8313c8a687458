//! Keeps one report for each node, and lists the nodes that have given none.

use std::collections::{HashMap, HashSet};
use std::mem;

use devagent_catalog::fleet::Report;
use devagent_catalog::text;
use itertools::Itertools;
use serde::Serialize;

use crate::client::fleet::gathered::{Answer, Gathered, Label, Mention, Skipped};
use crate::client::fleet::naming::Naming;
use crate::client::fleet::silent::silent_nodes;

const UNNAMED: &str = "it does not name its node";
const CONFLICTING: &str =
    "reports that differ have this name; label each with its node, or give only the latest";

pub struct RollCall {
    /// One report for each node, under a name that no other report has.
    pub reports: Vec<Report>,
    pub unreadable: Vec<UnreadableNode>,
    pub silent: Vec<String>,
    pub down: Vec<String>,
    pub skipped: Vec<Skipped>,
    pub skipped_count: usize,
}

#[derive(Serialize)]
pub struct UnreadableNode {
    /// The node's name. If the input does not name the node, this is a file, or a file and a line.
    pub node: String,
    pub reason: String,
}

/// One report for each name, whatever the name's case.
struct UniqueReports {
    reports: Vec<Report>,
    by_name: HashMap<String, Slot>,
}

struct Slot {
    index: usize,
    /// Whether the latest answer under this name was a scheduler's summary.
    is_summary: bool,
}

enum Insertion {
    First,
    Duplicate,
    /// The two reports could be from two nodes, one of which would go unseen.
    Conflict,
}

impl RollCall {
    /// `expected` has the nodes that should have answered.
    pub fn new(mut gathered: Gathered, expected: Vec<String>) -> Self {
        let silent = silent_nodes(&gathered, expected);

        let naming = Naming::new(&gathered);
        let mut unreadable = unreadable_labels(&gathered, &naming);
        let names = gathered
            .answers
            .iter()
            .map(|answer| naming.name_of_answer(answer))
            .collect_vec();
        drop(naming);

        let mut unique = UniqueReports::with_capacity(names.len());
        for (mut answer, name) in mem::take(&mut gathered.answers).into_iter().zip(names) {
            let source = mem::take(&mut answer.source);
            let Some(name) = name else {
                unreadable.push(UnreadableNode::new(source, UNNAMED));
                continue;
            };

            let insertion = unique.insert(&name, answer);
            if !matches!(insertion, Insertion::First) {
                gathered.skip(source, format_args!("{name} is given twice"));
            }
            if matches!(insertion, Insertion::Conflict) {
                unreadable.push(UnreadableNode::new(name, CONFLICTING));
            }
        }

        unreadable
            .sort_by(|a, b| text::natural(&a.node, &b.node).then_with(|| a.reason.cmp(&b.reason)));
        unreadable.dedup_by(|a, b| a.node == b.node);
        Self {
            reports: unique.reports,
            unreadable,
            silent: sorted_and_unique(silent),
            down: sorted_and_unique(gathered.down),
            skipped: gathered.skipped,
            skipped_count: gathered.skipped_count,
        }
    }
}

impl UnreadableNode {
    fn new(node: String, reason: impl Into<String>) -> Self {
        Self {
            node,
            reason: reason.into(),
        }
    }
}

impl UniqueReports {
    fn with_capacity(capacity: usize) -> Self {
        Self {
            reports: Vec::with_capacity(capacity),
            by_name: HashMap::with_capacity(capacity),
        }
    }

    /// Of two reports with one name, the later one is kept, unless only the earlier one has a
    /// fault.
    fn insert(&mut self, name: &str, answer: Answer) -> Insertion {
        let Answer {
            mut report,
            is_summary,
            ..
        } = answer;
        report.node = Some(name.to_owned());

        let key = name.to_lowercase();
        let Some(slot) = self.by_name.get_mut(&key) else {
            let index = self.reports.len();
            self.by_name.insert(key, Slot { index, is_summary });
            self.reports.push(report);
            return Insertion::First;
        };

        let earlier = &mut self.reports[slot.index];
        // A summary is shortened, so it always differs from the whole report.
        let is_conflict = !slot.is_summary && differ(earlier, &report);
        slot.is_summary = is_summary;
        // The tasks of one node may each have read their own devices.
        let readings = [
            mem::take(&mut report.readings),
            mem::take(&mut earlier.readings),
        ];
        if has_fault(&report) || !has_fault(earlier) {
            *earlier = report;
        }
        earlier.readings = readings
            .into_iter()
            .flatten()
            .unique_by(|reading| reading.device.clone())
            .collect();

        if is_conflict {
            Insertion::Conflict
        } else {
            Insertion::Duplicate
        }
    }
}

fn differ(a: &Report, b: &Report) -> bool {
    a.machine != b.machine || a.unmet != b.unmet || a.devices != b.devices || a.cabling != b.cabling
}

fn has_fault(report: &Report) -> bool {
    !report.unmet.is_empty() || report.devices.iter().any(|device| device.is_faulty())
}

fn sorted_and_unique(mut names: Vec<String>) -> Vec<String> {
    names.sort_by(|a, b| text::natural(a, b));
    names.dedup();
    names
}

/// The labels that have failed, or that came with no report.
fn unreadable_labels(gathered: &Gathered, naming: &Naming<'_>) -> Vec<UnreadableNode> {
    let answered: HashSet<&Label> = gathered
        .answers
        .iter()
        .filter_map(|answer| answer.label.as_ref())
        .collect();

    let mut nodes = Vec::new();
    for (label, Mention { text, failure }) in &gathered.mentions {
        if failure.is_none() && answered.contains(label) {
            continue;
        }

        let reason = match (failure, text) {
            (Some(failure), Some(text)) => format!("{failure}; {text}"),
            (Some(reason), None) | (None, Some(reason)) => reason.clone(),
            (None, None) => "it printed nothing".to_owned(),
        };
        nodes.push(UnreadableNode::new(naming.name_of_label(label), reason));
    }
    nodes
}
