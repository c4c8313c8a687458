//! Which records a query asks for. A line is parsed only if its text could match, so that searching
//! a million lines takes a fraction of a second.

use std::cmp::Ordering;
use std::time::SystemTime;

use devagent_catalog::{Holder, HolderKind, Inventory};
use memchr::memmem::Finder;
use serde_json::json;

use crate::base::failure::{Code, Failure, Result};
use crate::base::time::parse_past;
use crate::history::class::Class;
use crate::history::query::selection::Selection;
use crate::history::segments::LINE_START;
use crate::protocol::history::{HistoryQuery, Record, RecordKind, stamp};
use crate::protocol::job_report::names_job;

/// Looking for more texts than this in a line takes longer than parsing the line.
const MAX_NEEDLES: usize = 48;

pub(super) struct Filter<'q> {
    /// An empty list asks for all kinds.
    kinds: Vec<RecordKind>,
    /// The two times are written as in a line, so that they can be compared as text.
    since: Option<String>,
    until: Option<String>,
    selection: Option<Selection>,
    user: Option<&'q str>,
    job: Option<&'q str>,
    /// A line that matches passes each of these.
    prefilters: Vec<Prefilter>,
}

/// Passes a line that has at least one of several texts in it.
struct Prefilter(Vec<Finder<'static>>);

impl<'q> Filter<'q> {
    pub fn new(query: &'q HistoryQuery, inventory: &Inventory, now: SystemTime) -> Result<Self> {
        let selection = query
            .select
            .as_ref()
            .map(|selectors| Selection::new(selectors, inventory));

        Ok(Self {
            kinds: query.kinds()?,
            since: parse_bound(query.since.as_deref(), now)?,
            until: parse_bound(query.until.as_deref(), now)?,
            user: query.user.as_deref(),
            job: query.job.as_deref(),
            prefilters: prefilters(query, selection.as_ref()),
            selection,
        })
    }

    pub fn wants_kind(&self, kind: RecordKind) -> bool {
        self.kinds.is_empty() || self.kinds.contains(&kind)
    }

    /// Whether the query asks for any kind of this class.
    pub fn wants_class(&self, class: Class) -> bool {
        self.kinds.is_empty() || self.kinds.iter().any(|&kind| Class::of(kind) == class)
    }

    /// What is wrong with a selector that means nothing now.
    pub fn selector_failure(&self) -> Option<&Failure> {
        self.selection.as_ref()?.parse_failure.as_ref()
    }

    /// Checks a line's time, and looks for the texts that a matching line must have.
    pub fn could_match(&self, line: &[u8]) -> bool {
        let Some(rest) = line.strip_prefix(LINE_START) else {
            // The line may be damaged, which parsing it will show.
            return true;
        };

        if let Some(since) = &self.since
            && compare_time(rest, since).is_lt()
        {
            return false;
        }
        if let Some(until) = &self.until
            && compare_time(rest, until).is_gt()
        {
            return false;
        }
        self.prefilters
            .iter()
            .all(|prefilter| prefilter.passes(line))
    }

    /// Checks a parsed record's users, jobs and devices.
    pub fn matches(&self, record: &Record) -> bool {
        if let Some(user) = self.user
            && !involves_user(record, user)
        {
            return false;
        }
        if let Some(job) = self.job
            && !record.holders.iter().any(|holder| is_of_job(holder, job))
        {
            return false;
        }
        match &self.selection {
            Some(selection) => selection.matches(record),
            None => true,
        }
    }
}

impl Prefilter {
    fn new(needles: &[String]) -> Self {
        let finders = needles
            .iter()
            .map(|needle| Finder::new(needle).into_owned());
        Self(finders.collect())
    }

    fn passes(&self, line: &[u8]) -> bool {
        self.0.iter().any(|finder| finder.find(line).is_some())
    }
}

fn parse_bound(text: Option<&str>, now: SystemTime) -> Result<Option<String>> {
    let Some(text) = text else {
        return Ok(None);
    };
    let time = parse_past(text, now).map_err(|error| Code::Usage.because(error))?;
    Ok(Some(stamp(time)))
}

/// A text that a line has if it names this job. The quote is left open, since the id in the line may
/// go on, as that of an array's task does.
pub fn job_needle(job: &str) -> String {
    let mut needle = json!(job).to_string();
    needle.pop();
    needle
}

fn prefilters(query: &HistoryQuery, selection: Option<&Selection>) -> Vec<Prefilter> {
    let mut prefilters = Vec::new();
    if let Some(job) = &query.job {
        prefilters.push(Prefilter::new(&[job_needle(job)]));
    }
    if let Some(user) = &query.user {
        let as_name = json!(user).to_string();
        let as_uid = format!("\"uid\":{user},");
        prefilters.push(Prefilter::new(&[as_name, as_uid]));
    }
    if let Some(selection) = selection {
        let needles = selection.needles();
        if needles.len() <= MAX_NEEDLES {
            prefilters.push(Prefilter::new(&needles));
        }
    }
    prefilters
}

/// Compares the time with which `text` starts to a bound.
fn compare_time(text: &[u8], bound: &str) -> Ordering {
    let time = text.get(..bound.len()).unwrap_or(text);
    time.cmp(bound.as_bytes())
}

/// Whether the user, who is given by name or by uid, is a holder or the operator who acted.
fn involves_user(record: &Record, user: &str) -> bool {
    let name = Some(user);
    let uid = user.parse::<u32>().ok();

    for holder in &record.holders {
        if holder.user.as_deref() == name || (uid.is_some() && holder.uid == uid) {
            return true;
        }
    }

    let Some(actor) = &record.by else {
        return false;
    };
    actor.user.as_deref() == name || actor.login.as_deref() == name || Some(actor.uid) == uid
}

/// Whether the holder is this job or pod, or a lease that was taken in this job.
fn is_of_job(holder: &Holder, job: &str) -> bool {
    let id = match holder.kind {
        HolderKind::Job | HolderKind::Pod => Some(&holder.id),
        _ => holder.job.as_ref(),
    };
    id.is_some_and(|id| names_job(job, id, holder.number.as_deref()))
}
