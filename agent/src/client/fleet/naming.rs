//! Chooses each node's name, from the host name in its report and the label under which it came.

use std::collections::HashMap;
use std::net::IpAddr;

use devagent_catalog::fleet::Report;

use crate::client::fleet::gathered::{Answer, Gathered, Label};

const MAX_NAME_BYTES: usize = 253;

#[derive(Default)]
pub(super) struct Naming<'a> {
    /// For each host name in a report, the labels under which it came.
    host_names: LabelsByName<'a>,
    /// For each bare name, the labels that end in it.
    bare_names: LabelsByName<'a>,
}

/// Names and labels match whatever their case.
#[derive(Default)]
struct LabelsByName<'a>(HashMap<String, Labels<'a>>);

#[derive(Clone, Copy)]
enum Labels<'a> {
    One(&'a str),
    Several,
}

impl<'a> Naming<'a> {
    pub fn new(gathered: &'a Gathered) -> Self {
        let mut naming = Self::default();
        for answer in &gathered.answers {
            let Some(label) = answer.node_label() else {
                continue;
            };
            naming.bare_names.insert(bare_name(label), label);
            if let Some(host) = distinctive_host_name(&answer.report) {
                naming.host_names.insert(host, label);
            }
        }

        for label in gathered.mentions.keys() {
            if let Label::Node(label) = label {
                naming.bare_names.insert(bare_name(label), label);
            }
        }
        naming
    }

    /// The node's host name, unless its label tells it from the other nodes better. Returns `None`
    /// if the answer has neither.
    pub fn name_of_answer(&self, answer: &Answer) -> Option<String> {
        if let Some(host) = distinctive_host_name(&answer.report)
            && !self.is_ambiguous(host, answer)
        {
            return Some(host.to_owned());
        }

        match &answer.label {
            Some(label) => Some(self.name_of_label(label)),
            None => host_name(&answer.report).map(str::to_owned),
        }
    }

    pub fn name_of_label(&self, label: &Label) -> String {
        let label = match label {
            Label::Task { number, .. } => return format!("task{number}"),
            Label::Node(label) => label,
        };

        let name = bare_name(label);
        let is_shared = self.bare_names.has_other_label(name, label);
        if is_shared || name.is_empty() || label.starts_with('[') {
            return label.clone();
        }
        name.to_owned()
    }

    /// Whether the host name could be taken for that of a node with another label.
    fn is_ambiguous(&self, host: &str, answer: &Answer) -> bool {
        let Some(label) = answer.node_label() else {
            return false;
        };
        self.host_names.has_other_label(host, label) || self.bare_names.has_other_label(host, label)
    }
}

impl<'a> LabelsByName<'a> {
    fn insert(&mut self, name: &str, label: &'a str) {
        let labels = self
            .0
            .entry(name.to_lowercase())
            .or_insert(Labels::One(label));
        if labels.has_other_user(label) {
            *labels = Labels::Several;
        }
    }

    fn has_other_label(&self, name: &str, label: &str) -> bool {
        let labels = self.0.get(&name.to_lowercase());
        labels.is_some_and(|labels| labels.has_other_user(label))
    }
}

impl Labels<'_> {
    fn has_other_user(self, label: &str) -> bool {
        match self {
            Self::One(only) => !only.eq_ignore_ascii_case(label),
            Self::Several => true,
        }
    }
}

/// A name in lower case and without its domain, since `n1` and `N1.example.com` are one node.
pub(super) fn short_name(name: &str) -> String {
    match name.split_once('.') {
        Some((host, _)) if name.parse::<IpAddr>().is_err() => host.to_lowercase(),
        _ => name.to_lowercase(),
    }
}

/// A label without its folders, user and port.
pub(super) fn bare_name(label: &str) -> &str {
    let name = label.rsplit(['/', '@']).next().unwrap_or(label);
    match name.split_once(':') {
        Some((host, port)) if label.contains('@') && port.parse::<u16>().is_ok() => host,
        _ => name,
    }
}

/// The name that a node gives itself, unless that is empty or too long for a host's name.
fn host_name(report: &Report) -> Option<&str> {
    let name = report.node.as_deref();
    name.filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()))
}

/// The host name, unless it is `localhost`, which any node may be called.
fn distinctive_host_name(report: &Report) -> Option<&str> {
    host_name(report).filter(|name| short_name(name) != "localhost")
}
