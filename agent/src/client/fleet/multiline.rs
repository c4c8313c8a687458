//! Collects JSON documents of several lines, as `ls --json` prints. The lines of several nodes'
//! documents may be interleaved.

use std::collections::HashMap;
use std::io;

use itertools::Itertools;

use crate::client::fleet::gathered::Label;
use crate::client::fleet::limits::MAX_UNFINISHED_BYTES;
use crate::client::fleet::nesting::Nesting;

pub(super) struct OpenDocument {
    pub first_line: usize,
    pub labels: Vec<Label>,
    pub text: String,
    nesting: Nesting,
}

/// The documents that have begun and not ended.
#[derive(Default)]
pub(super) struct OpenDocuments {
    /// The key is the label that comes before each of the document's lines. It may be empty.
    by_prefix: HashMap<String, OpenDocument>,
    bytes: usize,
}

/// What a line has done to the open document with its prefix.
pub(super) enum Progress {
    /// There is no such document, or the line does not look like a part of one.
    Unrelated,
    Continued,
    Completed,
}

impl OpenDocuments {
    /// Starts a document whose opening brace has been read. No other may be open for the prefix.
    pub fn open(&mut self, prefix: &str, first_line: usize, labels: Vec<Label>) {
        let text = "{".to_owned();
        let mut nesting = Nesting::default();
        nesting.find_end(text.as_bytes());

        self.bytes += prefix.len() + text.len();
        let document = OpenDocument {
            first_line,
            labels,
            text,
            nesting,
        };
        self.by_prefix.insert(prefix.to_owned(), document);
    }

    /// Adds a line's text to the document that it continues, if there is one.
    pub fn append(&mut self, prefix: &str, text: &str) -> io::Result<Progress> {
        let Some(document) = self.by_prefix.get_mut(prefix) else {
            return Ok(Progress::Unrelated);
        };
        if !text.starts_with([' ', '\t', '}', '"', ']']) {
            return Ok(Progress::Unrelated);
        }

        document.text += text;
        self.bytes += text.len();
        if self.bytes > MAX_UNFINISHED_BYTES {
            return Err(io::Error::other(
                "its unfinished documents are longer than 64 MiB",
            ));
        }

        match document.nesting.find_end(text.as_bytes()) {
            Some(_) => Ok(Progress::Completed),
            None => Ok(Progress::Continued),
        }
    }

    pub fn remove(&mut self, prefix: &str) -> Option<OpenDocument> {
        let document = self.by_prefix.remove(prefix)?;
        self.bytes -= prefix.len() + document.text.len();
        Some(document)
    }

    /// The documents that are still open, in the order in which they began.
    pub fn into_unfinished(self) -> impl Iterator<Item = OpenDocument> {
        self.by_prefix
            .into_values()
            .sorted_by_key(|document| document.first_line)
    }
}
