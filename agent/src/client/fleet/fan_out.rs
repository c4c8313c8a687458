//! Interprets the lines that a fan-out tool such as clush or ansible prints. A label before a line,
//! or a header above it, may say which node wrote the line.

use std::{io, mem};

use crate::client::fleet::collector::{Collector, Section};
use crate::client::fleet::documents::Unreadable;
use crate::client::fleet::framing::{self, Frame, Header};
use crate::client::fleet::gathered::{Label, excerpt};
use crate::client::fleet::multiline::{OpenDocuments, Progress};

const BYTE_ORDER_MARK: char = '\u{feff}';
const ESCAPE: char = '\x1b';
/// The prefix of the lines that have no label.
const NO_PREFIX: &str = "";

pub(super) struct FanOut<'a> {
    pub collector: Collector<'a>,
    banner: Banner,
    /// The first line of ansible's explanation of a failure, until a header says which node failed.
    explanation: Option<PendingLine>,
    open_documents: OpenDocuments,
}

/// A line whose meaning depends on what follows it.
struct PendingLine {
    number: usize,
    text: String,
}

/// How much has been read of a header of `clush -b`, which is a title between two rules.
#[derive(Default)]
enum Banner {
    #[default]
    Outside,
    AfterRule,
    /// The line is a title only if another rule follows it.
    AfterTitle(PendingLine),
}

impl<'a> FanOut<'a> {
    pub fn new(collector: Collector<'a>) -> Self {
        Self {
            collector,
            banner: Banner::Outside,
            explanation: None,
            open_documents: OpenDocuments::default(),
        }
    }

    pub fn handle_line(&mut self, number: usize, line: &[u8]) -> io::Result<()> {
        let mut line = String::from_utf8_lossy(line);
        if line.contains(ESCAPE) {
            line = anstream::adapter::strip_str(&line).to_string().into();
        }
        // The input may be files that were concatenated, each of which began with such a mark.
        let line = line.trim_start_matches(BYTE_ORDER_MARK).trim_end();
        let frame = framing::parse_frame(line);

        match mem::take(&mut self.banner) {
            Banner::Outside => {}
            Banner::AfterRule => {
                if frame.is_none() && framing::node_list(line).is_some() {
                    let text = line.to_owned();
                    self.banner = Banner::AfterTitle(PendingLine { number, text });
                    return Ok(());
                }
            }
            Banner::AfterTitle(title) => {
                if frame == Some(Frame::Rule) {
                    return self.handle_title(&title);
                }
                self.handle_output(title.number, &title.text)?;
            }
        }

        match frame {
            None => self.handle_output(number, line),
            Some(Frame::Header(header)) => self.handle_header(number, &header),
            Some(Frame::Failure { nodes, reason }) => self.handle_failure(nodes, reason),
            Some(Frame::Rule) => {
                self.banner = Banner::AfterRule;
                self.collector.budget.count_item(1)
            }
            Some(Frame::Explanation) => {
                let text = excerpt(line);
                self.explanation = Some(PendingLine { number, text });
                self.collector.budget.count_item(1)
            }
        }
    }

    /// Deals with what the end of the input has left unfinished.
    pub fn finish(mut self) -> io::Result<()> {
        if let Banner::AfterTitle(title) = mem::take(&mut self.banner) {
            self.handle_title(&title)?;
        }
        if let Some(line) = self.explanation {
            self.collector.record_loss(line.number, &[], &line.text);
        }

        let reason = Unreadable::Truncated.to_string();
        for document in self.open_documents.into_unfinished() {
            self.collector
                .record_loss(document.first_line, &document.labels, &reason);
        }
        Ok(())
    }

    fn handle_title(&mut self, title: &PendingLine) -> io::Result<()> {
        let nodes = framing::node_list(&title.text).unwrap_or(&title.text);
        self.handle_header(title.number, &Header::naming(nodes))
    }

    fn handle_failure(&mut self, nodes: &str, reason: &str) -> io::Result<()> {
        let labels = self.collector.labels(nodes);
        self.collector.budget.count_item(labels.len())?;
        self.collector.fail(&labels, reason);
        self.collector.budget.count_item(1)
    }

    fn handle_header(&mut self, number: usize, header: &Header<'_>) -> io::Result<()> {
        self.close_document(NO_PREFIX)?;
        // An explanation that no failed node follows is about a node that stays unnamed.
        if let Some(line) = self.explanation.take()
            && header.failure.is_none()
        {
            self.collector.record_loss(line.number, &[], &line.text);
        }

        self.collector.section = Section::default();
        let labels = self.collector.labels(header.nodes);
        self.collector.budget.count_item(labels.len())?;
        self.collector.expect_reports(&labels, "");
        if let Some(reason) = header.failure {
            self.collector.fail(&labels, reason);
        }
        self.collector.section.labels.clone_from(&labels);

        self.handle_output_in_header(number, labels, header.output)
    }

    fn handle_output_in_header(
        &mut self,
        number: usize,
        labels: Vec<Label>,
        output: &str,
    ) -> io::Result<()> {
        if output.starts_with("{\\n") || output.starts_with("{\\r") {
            // `ansible -o` spells out the line breaks of `ls --json`.
            let json = output.replace("\\n", " ").replace("\\r", " ");
            self.collector.add_json(number, &labels, &json)
        } else if output == "{" {
            self.open_document(number, NO_PREFIX, labels)
        } else if let Some(start) = json_start(output) {
            self.collector.add_json(number, &labels, &output[start..])
        } else {
            self.collector.expect_reports(&labels, output);
            Ok(())
        }
    }

    /// Handles a line that a node, and not the tool, may have written.
    fn handle_output(&mut self, number: usize, line: &str) -> io::Result<()> {
        let section = &mut self.collector.section;
        if section.is_indented && !line.starts_with([' ', '\t']) {
            section.labels.clear();
        }

        let (prefix, text) = framing::split_label(line);
        if let Some(start) = json_start(line) {
            let (before, json) = line.split_at(start);
            // A prefix with no colon, such as that of `kubectl logs`, also tells nodes apart.
            let prefix = if prefix.is_empty() {
                before.trim()
            } else {
                prefix
            };
            let labels = self.collector.labels(prefix);
            return self.collector.add_json(number, &labels, json);
        }

        match self.open_documents.append(prefix, text)? {
            Progress::Continued => return Ok(()),
            Progress::Completed => return self.close_document(prefix),
            Progress::Unrelated => {}
        }

        if text.trim_start() == "{" {
            let labels = self.collector.labels(prefix);
            self.open_document(number, prefix, labels)
        } else if line.is_empty() || self.explanation.is_some() {
            self.collector.budget.count_item(1)
        } else if framing::names_nodes(prefix) {
            self.handle_labelled_text(number, prefix, text)
        } else {
            self.handle_unlabelled_text(number, line)
        }
    }

    fn handle_labelled_text(&mut self, number: usize, prefix: &str, text: &str) -> io::Result<()> {
        let labels = self.collector.labels(prefix);
        self.collector.budget.count_item(labels.len())?;
        if framing::shows_failed_run(text) {
            self.collector.fail(&labels, text);
        } else {
            self.collector.expect_reports(&labels, text);
        }

        if text.is_empty() {
            // Salt puts a node's name on a line of its own, and indents the node's output.
            self.collector.section = Section {
                labels,
                is_indented: true,
            };
        } else {
            let reason = format!("it is not a report: {prefix}: {}", excerpt(text));
            self.collector.skip_line(number, reason);
        }
        Ok(())
    }

    fn handle_unlabelled_text(&mut self, number: usize, line: &str) -> io::Result<()> {
        let labels = self.collector.labels(NO_PREFIX);
        self.collector.budget.count_item(labels.len())?;

        let reason = format!("it is not a report: {}", excerpt(line));
        if labels.is_empty() && !line.starts_with("Stderr: ") && framing::shows_loss(line) {
            self.collector.record_loss(number, &[], &reason);
        } else {
            self.collector.expect_reports(&labels, line);
            self.collector.skip_line(number, reason);
        }
        Ok(())
    }

    fn open_document(&mut self, number: usize, prefix: &str, labels: Vec<Label>) -> io::Result<()> {
        self.close_document(prefix)?;
        self.collector.budget.count_item(labels.len())?;
        self.open_documents.open(prefix, number, labels);
        Ok(())
    }

    /// Parses the document that is open for this prefix, whether or not it is complete.
    fn close_document(&mut self, prefix: &str) -> io::Result<()> {
        let Some(document) = self.open_documents.remove(prefix) else {
            return Ok(());
        };
        self.collector
            .add_json(document.first_line, &document.labels, &document.text)
    }
}

/// The offset of the opening brace, if the line's first quote starts the first key of an object.
fn json_start(line: &str) -> Option<usize> {
    let (before_key, _) = line.split_once('"')?;
    let before_brace = before_key.trim_end().strip_suffix('{')?;
    Some(before_brace.len())
}
