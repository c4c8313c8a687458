//! Finds the nodes that should have given a report and have not.

use std::collections::HashSet;

use crate::client::fleet::gathered::{Answer, Gathered};
use crate::client::fleet::naming::{bare_name, short_name};

/// A set of names, which match whatever their case, and with or without a domain.
#[derive(Default)]
struct NameSet {
    full: HashSet<String>,
    short: HashSet<String>,
}

impl NameSet {
    fn insert(&mut self, name: &str) {
        self.full.insert(name.to_lowercase());
        self.short.insert(short_name(name));
    }

    fn contains(&self, name: &str) -> bool {
        let lowercase = name.to_lowercase();
        self.full.contains(&lowercase)
            || self.full.contains(&short_name(name))
            || self.short.contains(&lowercase)
    }
}

/// Those of the expected nodes, and of a scheduler's nodes with no summary, for which no report has
/// come. Each report answers for only one node.
pub(super) fn silent_nodes(gathered: &Gathered, mut expected: Vec<String>) -> Vec<String> {
    expected.extend_from_slice(&gathered.without_summary);
    if expected.is_empty() {
        return expected;
    }

    let mut asked = NameSet::default();
    for name in &expected {
        asked.insert(name);
    }

    let mut answered = NameSet::default();
    for answer in &gathered.answers {
        let names = possible_names(answer);
        if let Some(name) = names.iter().find(|name| asked.contains(name)) {
            answered.insert(name);
        }
    }

    expected.retain(|name| !answered.contains(name));
    expected
}

/// The names by which an answer's node may have been asked, starting with the likeliest.
fn possible_names(answer: &Answer) -> Vec<&str> {
    let mut names = Vec::new();
    if let Some(label) = answer.node_label() {
        names.push(label);
        names.push(bare_name(label));
    }
    if let Some(host) = &answer.report.node {
        names.push(host);
    }
    // A node's answer may be a file in a folder that is named after the node.
    if let Some(label) = answer.node_label()
        && let Some(folder) = label.rsplit('/').nth(1)
    {
        names.push(folder);
    }
    names
}
