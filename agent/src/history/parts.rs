//! Finds the parts of jobs' reports in the history, a page at a time, from the newest back.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::time::{Duration, SystemTime};

use devagent_catalog::{Owner, text};
use memchr::memmem::Finder;
use serde::Deserialize;

use crate::base::failure::{Code, Result, cannot};
use crate::base::time::{Moment, parse_past};
use crate::base::versioned::{self, Unreadable};
use crate::history::chronicle::Chronicle;
use crate::history::device_facts::DeviceFacts;
use crate::history::log::{Log, Position};
use crate::history::open_holds::HoldsFile;
use crate::history::query::job_needle;
use crate::history::segments::{self, Segment, VERSION};
use crate::protocol::history::{Record, RecordKind};
use crate::protocol::job_report::{JobPart, PartList, PartsQuery, Sums};
use crate::protocol::privacy::Viewer;

/// A page ends with the segment in which its parts' lines reach this size.
const PAGE_BYTES: usize = 1 << 20;

/// The parts that are not in the log, and where the log ended at that moment. A hold that ends
/// during a search is thus found once.
#[derive(Clone)]
pub struct Snapshot {
    pub parts: Vec<JobPart>,
    pub end: Position,
    pub facts: DeviceFacts,
}

pub struct PartSearch<'q> {
    since: Option<SystemTime>,
    until: Option<SystemTime>,
    job: Option<&'q str>,
    /// A line that has a part of that job has this text.
    needle: Option<Finder<'static>>,
    /// Only the segments with a lower number are read. `None` on the first page.
    before_segment: Option<u64>,
    viewer: Viewer,
    list: PartList,
    bytes: usize,
}

impl Snapshot {
    /// What the last agent has left in a history's folder. Its holds go up to when it last saw them.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let log = Log::new(folder.to_owned());
        let end = log.end()?;
        let saved = HoldsFile::load(folder).replay(&log);
        Ok(Self {
            facts: saved.facts.clone(),
            parts: Chronicle::parts_as_last_seen(saved, Moment::now().time),
            end,
        })
    }
}

impl<'q> PartSearch<'q> {
    pub fn new(query: &'q PartsQuery, viewer: Viewer) -> Result<Self> {
        let page = query.page.as_deref().map(str::parse).transpose();
        let job = query.job.as_deref();
        Ok(Self {
            since: parse_bound(query.since.as_deref())?,
            until: parse_bound(query.until.as_deref())?,
            job,
            needle: job.map(|job| Finder::new(&job_needle(job)).into_owned()),
            before_segment: page
                .map_err(|_| Code::Usage.because("page must be an answer's next"))?,
            viewer,
            list: PartList {
                schema: 1,
                own_only: viewer != Viewer::Everything,
                ..PartList::default()
            },
            bytes: 0,
        })
    }

    /// `is_abandoned` is called before each segment is read.
    pub fn run(
        mut self,
        folder: &Path,
        snapshot: Snapshot,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<PartList> {
        if self.before_segment.is_none() {
            for part in snapshot.parts {
                self.add(part);
            }
        }

        let segments = segments::list(folder).map_err(cannot("read", folder))?;
        let mut buffer = Vec::new();
        for segment in segments.iter().rev() {
            if self
                .before_segment
                .is_some_and(|limit| segment.number >= limit)
            {
                continue;
            }
            if self.has_found_lease() {
                break;
            }
            if self.bytes >= PAGE_BYTES {
                self.list.next = Some((segment.number + 1).to_string());
                break;
            }
            if is_abandoned() {
                return Err(Code::Failed.because("the search was abandoned"));
            }

            match self.read(segment, snapshot.end, &mut buffer) {
                Ok(()) => self.scan(&segment.path, &buffer, &snapshot.facts),
                // The segment was the oldest, and has just been removed to make room.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => self
                    .list
                    .warnings
                    .push(cannot("read", &segment.path)(error).message),
            }
        }
        Ok(self.list)
    }

    /// A lease has only one part.
    fn has_found_lease(&self) -> bool {
        let mut parts = self.list.parts.iter();
        self.job.is_some() && parts.any(|part| part.lease.as_deref() == self.job)
    }

    /// Reads what a segment had at the snapshot, or nothing if all of it is older than the query.
    fn read(&self, segment: &Segment, end: Position, buffer: &mut Vec<u8>) -> io::Result<()> {
        /// A file's time comes from a coarser clock than a record's.
        const SLACK: Duration = Duration::from_secs(60);

        buffer.clear();
        let file = File::open(&segment.path)?;
        let modified = file.metadata()?.modified()?;
        if self.since.is_none_or(|since| modified + SLACK >= since) {
            file.take(end.bytes_before(segment.number))
                .read_to_end(buffer)?;
        }
        Ok(())
    }

    fn scan(&mut self, path: &Path, segment: &[u8], facts: &DeviceFacts) {
        let (header, body) = segments::split_header(segment);
        if let Err(newer @ Unreadable::Newer { .. }) = versioned::version_of(header, VERSION) {
            let warning = format!("{} is left out: {newer}", path.display());
            self.list.warnings.push(warning);
            return;
        }
        if !self.could_match(body) {
            return;
        }

        let mut damaged_lines = 0;
        for line in body.split(|&byte| byte == b'\n') {
            if line.is_empty() || !self.could_match(line) {
                continue;
            }
            match segments::kind_of(line) {
                Some(RecordKind::Released) => match part_in(line, facts) {
                    Some(part) => {
                        if self.add(part) {
                            self.bytes += line.len();
                        }
                    }
                    None => damaged_lines += 1,
                },
                Some(_) => {}
                None => damaged_lines += 1,
            }
        }

        if damaged_lines > 0 {
            let count = text::counted(damaged_lines, "damaged line");
            self.list
                .warnings
                .push(format!("{} has {count}", path.display()));
        }
    }

    fn could_match(&self, text: &[u8]) -> bool {
        self.needle
            .as_ref()
            .is_none_or(|needle| needle.find(text).is_some())
    }

    /// Returns whether the part matches.
    fn add(&mut self, part: JobPart) -> bool {
        let is_in_range = self.since.is_none_or(|since| part.end >= since)
            && self.until.is_none_or(|until| part.start <= until);
        if !is_in_range || !self.viewer.sees_commands_of(part.uid) {
            return false;
        }

        let matching = match self.job {
            Some(id) if part.lease.as_deref() == Some(id) => Some(part),
            Some(id) if !part.is_of_job(id) => None,
            _ => part.without_nested(),
        };
        let is_match = matching.is_some();
        self.list.parts.extend(matching);
        is_match
    }
}

fn parse_bound(text: Option<&str>) -> Result<Option<SystemTime>> {
    let time = text
        .map(|text| parse_past(text, SystemTime::now()))
        .transpose();
    time.map_err(|error| Code::Usage.because(error))
}

/// The part in the line of a `released` record. `None` if the line is damaged.
fn part_in(line: &[u8], facts: &DeviceFacts) -> Option<JobPart> {
    #[derive(Deserialize)]
    struct Line {
        part: Option<JobPart>,
    }

    let Line { part } = serde_json::from_slice(line).ok()?;
    match part {
        Some(part) => Some(part),
        None => part_from_totals(&serde_json::from_slice(line).ok()?, facts),
    }
}

/// Earlier releases have recorded only a hold's totals. Its accelerators get equal parts of them.
fn part_from_totals(record: &Record, facts: &DeviceFacts) -> Option<JobPart> {
    let holder = record.holders.first()?;
    let usage = record.usage.as_ref()?;
    let length = Duration::try_from_secs_f64(usage.seconds).ok()?;
    // The end of a hold that no agent saw is recorded later than it was.
    let latest_start = record.time.checked_sub(length)?;
    let start = holder
        .since
        .map_or(latest_start, |since| since.min(latest_start));

    let mut part = JobPart::of_holder(holder, facts.node(), start, start + length);
    for (id, name) in record.devices.iter().zip(&record.names) {
        let mut device = facts.new_part(id);
        device.name.clone_from(name);
        device.shared = holder.shared;
        device.nested = part.lease.is_some() && holder.owner == Some(Owner::Slurm) && !device.nic;
        part.devices.push(device);
    }

    let count = part.devices.iter().filter(|device| !device.nic).count();
    let mut sums = Sums {
        energy_joules: usage.energy_joules.map(|joules| joules / count as f64),
        ..Sums::default()
    };
    match usage.mean_busy {
        Some(busy) => {
            sums.busy_seconds = usage.seconds * busy;
            sums.idle_seconds = usage.seconds * (1.0 - busy);
        }
        None => sums.unknown_seconds = usage.seconds,
    }
    for device in part.devices.iter_mut().filter(|device| !device.nic) {
        device.add_sums(sums);
        device.peak_memory_bytes = usage.peak_memory_bytes.filter(|_| count == 1);
    }
    Some(part)
}
