//! The limits that keep an endless or huge input from taking all memory or time.

use std::io;

pub(super) const MAX_LINE_BYTES: usize = 1 << 20;
/// The most that is kept of the lines, or of the documents, that have begun and not ended.
pub(super) const MAX_UNFINISHED_BYTES: usize = 64 << 20;
const MAX_ITEMS: usize = 1 << 20;
const MAX_BYTES_WITHOUT_REPORT: usize = 2 * MAX_UNFINISHED_BYTES;

/// How much of its limits one input has used.
#[derive(Default)]
pub(super) struct Budget {
    /// Lines and documents. One that stands for several nodes counts once for each node.
    items: usize,
    bytes_since_report: usize,
}

impl Budget {
    pub fn count_bytes(&mut self, bytes: usize) {
        self.bytes_since_report += bytes;
    }

    pub fn note_report(&mut self) {
        self.bytes_since_report = 0;
    }

    /// Counts a line or a document that stands for this many nodes, and fails if the input has
    /// passed a limit.
    pub fn count_item(&mut self, nodes: usize) -> io::Result<()> {
        self.items += nodes.max(1);
        if self.items > MAX_ITEMS {
            return Err(io::Error::other(
                "it has more than a million reports and other lines",
            ));
        }
        if self.bytes_since_report > MAX_BYTES_WITHOUT_REPORT {
            return Err(io::Error::other(
                "it goes on for more than 128 MiB with no report",
            ));
        }
        Ok(())
    }
}
