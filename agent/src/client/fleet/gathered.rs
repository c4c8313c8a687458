//! The reports that have been read so far, the nodes that the input names, and what was skipped.

use std::collections::HashMap;

use devagent_catalog::fleet::Report;
use serde::Serialize;

use crate::client::fleet::documents::Parser;

/// This many of the skipped lines are listed. The rest are only counted.
const MAX_SKIPPED_LISTED: usize = 1000;
const MAX_EXCERPT_CHARS: usize = 160;

/// What the tool that gathered a report calls the place from which the report came.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Label {
    /// A name or an address by which one node was asked, or the path of a file with one node's
    /// answer.
    Node(String),
    /// A task's number. One node may run several tasks.
    Task { source: String, number: String },
}

pub(super) struct Answer {
    pub report: Report,
    pub label: Option<Label>,
    /// A file and a line, or a node.
    pub source: String,
    /// Whether the report is the shortened copy that a scheduler keeps.
    pub is_summary: bool,
}

/// What the input says about a label, apart from its report.
#[derive(Default)]
pub(super) struct Mention {
    /// The first text that came under the label. It is harmless if a report came too.
    pub text: Option<String>,
    /// The first failure. It makes the node unreadable even if a report came too.
    pub failure: Option<String>,
}

#[derive(Default)]
pub struct Gathered {
    pub(super) answers: Vec<Answer>,
    pub(super) mentions: HashMap<Label, Mention>,
    /// The nodes that their scheduler cannot reach.
    pub(super) down: Vec<String>,
    /// The nodes that a scheduler lists with no summary that can be read.
    pub(super) without_summary: Vec<String>,
    pub(super) skipped: Vec<Skipped>,
    pub(super) skipped_count: usize,
    pub(super) parser: Parser,
}

#[derive(Serialize)]
pub struct Skipped {
    /// A file and a line, or a node.
    pub source: String,
    pub reason: String,
}

pub(super) fn excerpt(text: &str) -> String {
    text.trim().chars().take(MAX_EXCERPT_CHARS).collect()
}

impl Answer {
    /// The label's text, unless there is no label or it is a task's number.
    pub fn node_label(&self) -> Option<&str> {
        match &self.label {
            Some(Label::Node(label)) => Some(label),
            Some(Label::Task { .. }) | None => None,
        }
    }
}

impl Gathered {
    pub(super) fn skip(&mut self, source: impl ToString, reason: impl ToString) {
        self.skipped_count += 1;
        self.warn(source, reason);
    }

    /// Gives a reason that is about no line of the input, and so is not counted as one.
    pub(super) fn warn(&mut self, source: impl ToString, reason: impl ToString) {
        if self.skipped.len() < MAX_SKIPPED_LISTED {
            self.skipped.push(Skipped {
                source: source.to_string(),
                reason: reason.to_string(),
            });
        }
    }

    /// Notes that a report is due from `label`. If none comes, `text` is given as the reason.
    pub(super) fn expect_report(&mut self, label: Label, text: &str) {
        let mention = self.mentions.entry(label).or_default();
        if mention.text.is_none() && !text.trim().is_empty() {
            mention.text = Some(excerpt(text));
        }
    }

    pub(super) fn fail(&mut self, label: Label, reason: &str) {
        let mention = self.mentions.entry(label).or_default();
        if mention.failure.is_none() {
            mention.failure = Some(excerpt(reason));
        }
    }
}
