//! Sums device time by user, account, node or model.

use std::collections::{BTreeMap, HashMap};
use std::time::SystemTime;

use devagent_catalog::text;
use serde::Serialize;

use crate::base::users;
use crate::protocol::job_report::{JobPart, Sums};
use crate::reports::file::Totals;

/// The row of what has no user, account or model.
const NO_NAME: &str = "(none)";
const SECONDS_PER_HOUR: f64 = 3600.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum By {
    User,
    Account,
    Node,
    Model,
}

#[derive(Clone, Copy, Debug)]
pub struct Question {
    pub by: By,
    pub since: Option<SystemTime>,
    pub until: Option<SystemTime>,
}

impl Question {
    pub(super) fn overlaps(&self, start: SystemTime, end: SystemTime) -> bool {
        self.since.is_none_or(|since| since < end) && self.until.is_none_or(|until| start < until)
    }

    pub(super) fn covers(&self, start: SystemTime, end: SystemTime) -> bool {
        self.since.is_none_or(|since| since <= start) && self.until.is_none_or(|until| end <= until)
    }
}

/// In device hours. The held hours are the sum of the other three.
#[derive(Debug, PartialEq, Serialize)]
pub struct Row {
    pub name: String,
    pub held_hours: f64,
    pub busy_hours: f64,
    pub idle_hours: f64,
    pub unknown_hours: f64,
    /// `None` if no device has told its energy.
    pub energy_joules: Option<f64>,
}

/// A user's name can be missing from some reports, as it is while a node's directory service is
/// slow, so the uid is kept beside it.
#[derive(PartialEq, Eq, Hash)]
struct Group {
    name: Option<String>,
    uid: Option<u32>,
}

pub struct Tally {
    question: Question,
    groups: HashMap<Group, Sums>,
    /// How many parts have counted.
    pub parts: usize,
}

impl Tally {
    pub fn new(question: Question) -> Self {
        Self {
            question,
            groups: HashMap::new(),
            parts: 0,
        }
    }

    /// Adds what lies in the question's time range.
    pub fn add(&mut self, part: &JobPart) {
        let Question { since, until, .. } = self.question;
        if self.question.overlaps(part.start, part.end) {
            self.add_totals(&Totals::of(part, since, until));
        }
    }

    pub(super) fn add_totals(&mut self, totals: &Totals<'_>) {
        self.parts += 1;
        for (model, sums) in &totals.models {
            let (name, uid) = match self.question.by {
                By::User => (totals.user.as_deref(), totals.uid),
                By::Account => (totals.account.as_deref(), None),
                By::Node => (Some(&*totals.node), None),
                By::Model => (model.as_deref(), None),
            };
            let name = name.map(str::to_owned);
            *self.groups.entry(Group { name, uid }).or_default() += *sums;
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.parts += other.parts;
        for (group, sums) in other.groups {
            *self.groups.entry(group).or_default() += sums;
        }
    }

    /// The most idle hours come first.
    pub fn rows(&self) -> Vec<Row> {
        let mut names_of_uids = HashMap::new();
        for group in self.groups.keys() {
            if let (Some(uid), Some(name)) = (group.uid, &group.name) {
                let first = names_of_uids.entry(uid).or_insert(name);
                *first = name.min(first);
            }
        }

        let mut named: BTreeMap<String, Sums> = BTreeMap::new();
        for (group, sums) in &self.groups {
            let name = match (&group.name, group.uid) {
                (Some(name), _) => name.clone(),
                (None, Some(uid)) => match names_of_uids.get(&uid) {
                    Some(&name) => name.clone(),
                    None => users::name(uid).unwrap_or_else(|| uid.to_string()),
                },
                (None, None) => NO_NAME.to_owned(),
            };
            *named.entry(name).or_default() += *sums;
        }

        let mut rows: Vec<Row> = named
            .into_iter()
            .map(|(name, sums)| Row::new(name, sums))
            .collect();
        rows.sort_by(|a, b| {
            let by_waste = b.idle_hours.total_cmp(&a.idle_hours);
            by_waste.then_with(|| text::natural(&a.name, &b.name))
        });
        rows
    }

    pub fn total(&self) -> Row {
        let mut total = Sums::default();
        for sums in self.groups.values() {
            total += *sums;
        }
        Row::new("Total".to_owned(), total)
    }
}

impl Row {
    fn new(name: String, sums: Sums) -> Self {
        Self {
            name,
            held_hours: sums.held_seconds() / SECONDS_PER_HOUR,
            busy_hours: sums.busy_seconds / SECONDS_PER_HOUR,
            idle_hours: sums.idle_seconds / SECONDS_PER_HOUR,
            unknown_hours: sums.unknown_seconds / SECONDS_PER_HOUR,
            energy_joules: sums.energy_joules,
        }
    }
}
