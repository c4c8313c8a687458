//! Files the reports, failures and other text of one input under the nodes that they came from.

use std::{io, slice};

use devagent_catalog::fleet::Report;
use devagent_exporters::slurm;

use crate::client::fleet::documents::{AnsibleResult, Document, Unreadable};
use crate::client::fleet::framing;
use crate::client::fleet::gathered::{Answer, Gathered, Label, excerpt};
use crate::client::fleet::limits::Budget;

const MAX_LABEL_LENGTH: usize = 253;

pub(super) struct Collector<'a> {
    gathered: &'a mut Gathered,
    /// Names the input in messages.
    source: &'a str,
    /// Stands for the node of an ansible result that has no header.
    file: &'a Label,
    pub section: Section,
    pub budget: Budget,
}

/// The lines below a header.
#[derive(Default)]
pub(super) struct Section {
    /// The nodes that the header named. The list is cleared once their report has come.
    pub labels: Vec<Label>,
    /// Whether the section ends at the first line that is not indented, as in Salt's output.
    pub is_indented: bool,
}

impl<'a> Collector<'a> {
    pub fn new(gathered: &'a mut Gathered, source: &'a str, file: &'a Label) -> Self {
        Self {
            gathered,
            source,
            file,
            section: Section::default(),
            budget: Budget::default(),
        }
    }

    /// The nodes that a line's prefix names. A line that names none belongs to the section.
    pub fn labels(&self, prefix: &str) -> Vec<Label> {
        if prefix.is_empty() || framing::is_program(prefix) {
            return self.section.labels.clone();
        }
        if prefix.len() <= MAX_LABEL_LENGTH && prefix.bytes().all(|byte| byte.is_ascii_digit()) {
            return vec![Label::Task {
                source: self.source.to_owned(),
                number: prefix.to_owned(),
            }];
        }
        if framing::names_nodes(prefix)
            && let Some(names) = slurm::expand_hostlist(prefix)
        {
            return names.iter().map(|name| node_label(name)).collect();
        }
        vec![node_label(prefix)]
    }

    /// Notes that reports are due from these nodes, which have printed `text`.
    pub fn expect_reports(&mut self, labels: &[Label], text: &str) {
        for label in labels {
            self.gathered.expect_report(label.clone(), text);
        }
    }

    pub fn fail(&mut self, labels: &[Label], reason: &str) {
        for label in labels {
            self.gathered.fail(label.clone(), reason);
        }
    }

    pub fn skip_line(&mut self, number: usize, reason: impl ToString) {
        self.gathered.skip(self.location(number), reason);
    }

    /// Records that a report is lost. If no node is named, the line's location stands for the node.
    pub fn record_loss(&mut self, number: usize, labels: &[Label], reason: &str) {
        self.skip_line(number, excerpt(reason));
        if labels.is_empty() {
            self.gathered
                .fail(Label::Node(self.location(number)), reason);
        } else {
            self.fail(labels, reason);
        }
    }

    /// Adds every document of a text that starts with one. Other text, such as a node's stderr, may
    /// follow each document.
    pub fn add_json(&mut self, number: usize, labels: &[Label], mut text: &str) -> io::Result<()> {
        loop {
            self.budget.count_item(labels.len())?;
            let (document, rest) = match self.gathered.parser.parse(text) {
                Ok(parsed) => parsed,
                Err(error) => {
                    self.add_unreadable(number, labels, text, &error);
                    return Ok(());
                }
            };

            match document {
                Document::Report(report) => self.add_report(number, labels, report),
                Document::Ansible(result) => self.add_ansible_result(number, labels, &result)?,
            }

            let Some(start) = rest.find("{\"") else {
                return Ok(());
            };
            text = &rest[start..];
        }
    }

    fn add_unreadable(&mut self, number: usize, labels: &[Label], text: &str, error: &Unreadable) {
        // Other JSON from a known node does no harm, as long as the node's report comes too.
        if matches!(error, Unreadable::NotAReport) && !labels.is_empty() {
            self.expect_reports(labels, text);
            self.skip_line(number, error);
        } else {
            self.record_loss(number, labels, &error.to_string());
        }
    }

    fn add_ansible_result(
        &mut self,
        number: usize,
        labels: &[Label],
        result: &AnsibleResult,
    ) -> io::Result<()> {
        let labels = if labels.is_empty() {
            slice::from_ref(self.file)
        } else {
            labels
        };
        self.expect_reports(labels, result.error_text());
        if result.has_failed() {
            self.fail(labels, "ansible failed");
        }

        // A result inside a result needs more escapes than the outer one, so the limits on size end
        // this recursion.
        match result.stdout.find('{') {
            Some(start) => self.add_json(number, labels, &result.stdout[start..]),
            None => Ok(()),
        }
    }

    fn add_report(&mut self, number: usize, labels: &[Label], report: Report) {
        self.budget.note_report();
        let source = self.location(number);
        if labels.is_empty() {
            self.gathered.answers.push(Answer {
                report,
                label: None,
                source,
                is_summary: false,
            });
            return;
        }

        for label in labels {
            self.gathered.answers.push(Answer {
                report: report.clone(),
                label: Some(label.clone()),
                source: source.clone(),
                is_summary: false,
            });
        }
        if labels == self.section.labels {
            self.section.labels.clear();
        }
    }

    fn location(&self, number: usize) -> String {
        format!("{}:{number}", self.source)
    }
}

fn node_label(name: &str) -> Label {
    Label::Node(name.chars().take(MAX_LABEL_LENGTH).collect())
}
