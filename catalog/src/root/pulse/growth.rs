//! Counters that mean something only by how they grow from one read to the next.

use std::sync::PoisonError;

use crate::root::Entry;

impl Entry<'_> {
    /// How much one of this file's counters has grown since the last call. `None` for a first
    /// count, and for one that has fallen.
    pub fn growth(&self, counter: &str, count: u64) -> Option<u64> {
        let last_counts = &self.root.pulses.last_counts;
        let mut last_counts = last_counts.lock().unwrap_or_else(PoisonError::into_inner);
        let last = last_counts.insert(format!("{} {counter}", self.path), count)?;
        count.checked_sub(last)
    }
}
