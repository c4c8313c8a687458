//! Collects the records that a search finds, within the limits of one answer.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use crate::history::class::Class;
use crate::protocol::history::{HistoryList, Record};

/// How many records of each class an answer has if the query gives no limit.
const DEFAULT_LIMIT: usize = 10_000;

#[derive(Default)]
pub(super) struct Answer {
    /// The query's own limit, which is for all classes together.
    limit: Option<usize>,
    /// Newest first.
    records: Vec<Record>,
    quotas: HashMap<Class, Quota>,
    /// The lines so far, apart from those of holds. A search meets a line twice while it is being
    /// moved to its class's folder.
    seen_lines: HashSet<Vec<u8>>,
    /// The index from which the records are not in the order of their times.
    unordered_from: Option<usize>,
    /// The time of the newest record that matches and is left out.
    omitted_until: Option<SystemTime>,
    pub warnings: Vec<String>,
}

/// How much an answer has of one class so far.
#[derive(Default)]
struct Quota {
    records: usize,
    bytes: usize,
    /// Whether a record has had to be left out.
    is_exceeded: bool,
}

/// The most that one answer takes from the files.
fn max_bytes(class: Class) -> usize {
    match class {
        Class::Holds => 8 << 20,
        Class::Notices | Class::Faults | Class::Acts => 2 << 20,
    }
}

impl Answer {
    pub fn new(limit: Option<usize>) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub fn has_room_for(&self, class: Class) -> bool {
        !self
            .quotas
            .get(&class)
            .is_some_and(|quota| quota.is_exceeded)
    }

    /// Whether the query's own limit is reached, it is known that more records match, and no record
    /// that is still to come can be newer.
    pub fn is_complete(&self) -> bool {
        let Some(limit) = self.limit else {
            return false;
        };
        self.records.len() >= limit && self.omitted_until.is_some() && self.unordered_from.is_none()
    }

    /// Notes that from now on a record may be newer than one that was added before it. All of these
    /// records must be older than those that the answer has already.
    pub fn expect_unordered_records(&mut self) {
        self.unordered_from = Some(self.records.len());
    }

    /// Adds a record that matches, if there is room for it. `line` is the record as it is stored.
    pub fn add(&mut self, record: Record, line: &[u8]) {
        let class = Class::of(record.kind);
        if class != Class::Holds {
            let is_new = self.seen_lines.insert(line.to_vec());
            if !is_new {
                return;
            }
        }

        let quota = self.quotas.entry(class).or_default();
        let max_records = self.limit.unwrap_or(DEFAULT_LIMIT);
        if quota.records >= max_records || quota.bytes > max_bytes(class) {
            quota.is_exceeded = true;
            self.note_omitted(record.time);
            return;
        }

        quota.records += 1;
        quota.bytes += line.len();
        self.records.push(record);
    }

    pub fn into_list(mut self) -> HistoryList {
        if let Some(start) = self.unordered_from {
            self.records[start..].sort_by_key(|record| Reverse(record.time));
        }
        if let Some(limit) = self.limit
            && limit < self.records.len()
        {
            self.note_omitted(self.records[limit].time);
            self.records.truncate(limit);
        }

        self.records.reverse();
        HistoryList {
            schema: 1,
            events: self.records,
            truncated: self.omitted_until.is_some(),
            omitted_until: self.omitted_until,
            warnings: self.warnings,
        }
    }

    fn note_omitted(&mut self, time: SystemTime) {
        self.omitted_until = self.omitted_until.max(Some(time));
    }
}
