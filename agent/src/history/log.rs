//! The history's files.
//!
//! Every record goes into the main series of segments, whose oldest segment is removed to make
//! room. That segment's records, apart from those of holds, are first copied to a subfolder for
//! their class. There, only newer records of the same class can push them out.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::base::failure::{Code, Result, cannot};
use crate::base::versioned::{self, Unreadable};
use crate::history::class::Class;
pub use crate::history::segments::VERSION;
use crate::history::segments::{self, Series};
use crate::protocol::history::Record;
use crate::protocol::job_report::JobPart;

const MAX_SEGMENT_BYTES: u64 = 1 << 20;
/// This much is left free on the disk, so that the history never takes the room that the ledger
/// needs.
const SPARE_BYTES: u64 = 16 << 20;

/// A place between two records of the main series.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Position {
    segment: u64,
    offset: u64,
}

pub struct Log {
    main: Series,
    kept: [KeptSeries; 3],
}

/// The records of one class that have outlasted their segment of the main series.
struct KeptSeries {
    class: Class,
    series: Series,
}

pub fn folder_in(state_dir: &Path) -> PathBuf {
    state_dir.join("history")
}

pub(super) fn kept_folder(folder: &Path, class: Class) -> PathBuf {
    folder.join(class.to_string())
}

/// The size of one segment, where all segments together may have `bound` bytes.
fn segment_size(bound: u64) -> u64 {
    MAX_SEGMENT_BYTES.min(bound / 8)
}

/// The most that one class's subfolder takes of the history's bound.
fn kept_bound(bound: u64) -> u64 {
    bound / 8
}

impl Position {
    const START: Self = Self {
        segment: 0,
        offset: 0,
    };

    /// The most bytes of a segment that lie before this place.
    pub(super) fn bytes_before(self, segment: u64) -> u64 {
        match segment.cmp(&self.segment) {
            Ordering::Less => u64::MAX,
            Ordering::Equal => self.offset,
            Ordering::Greater => 0,
        }
    }
}

impl Log {
    pub fn new(folder: PathBuf) -> Self {
        let kept = Class::KEPT.map(|class| KeptSeries {
            class,
            series: Series::new(kept_folder(&folder, class)),
        });
        Self {
            main: Series::new(folder),
            kept,
        }
    }

    /// Creates the folder, and fails if its disk is nearly full.
    pub fn prepare(&self) -> Result<()> {
        let folder = &self.main.folder;
        self.main
            .create_folder()
            .map_err(cannot("create", folder))?;

        let disk = rustix::fs::statvfs(folder).map_err(cannot("examine", folder))?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let size = disk.f_blocks.saturating_mul(disk.f_frsize);
        if free < SPARE_BYTES.min(size / 2) {
            let message = format!("the disk of {} is nearly full", folder.display());
            return Err(Code::Failed.because(message));
        }
        Ok(())
    }

    /// Moves the records to the disk, and keeps all segments together within `bound` bytes. After a
    /// failure, the records that were not written are left in the list.
    pub fn append(&mut self, records: &mut Vec<Record>, bound: u64) -> Result<()> {
        self.prepare()?;
        self.write(records, bound)
            .map_err(cannot("write into", &self.main.folder))
    }

    fn write(&mut self, records: &mut Vec<Record>, bound: u64) -> io::Result<()> {
        let mut lines = records.iter().map(to_line).collect::<Result<Vec<_>, _>>()?;
        let size = segment_size(bound);

        while !lines.is_empty() {
            let mut written = self.main.continue_segment(&lines, size)?;
            if written == 0 {
                self.make_room(bound)?;
                written = self.main.start_segment(&lines, size)?;
            }
            lines.drain(..written);
            records.drain(..written);
        }
        Ok(())
    }

    /// Applies a bound that may have been lowered. With 0, no segment is left.
    pub fn keep_within(&mut self, bound: u64) -> Result<()> {
        self.shrink_to(bound)
            .map_err(cannot("make room in", &self.main.folder))
    }

    fn shrink_to(&mut self, bound: u64) -> io::Result<()> {
        for kept in &self.kept {
            kept.series.shrink_to(kept_bound(bound))?;
        }

        if bound == 0 {
            return self.main.shrink_to(0);
        }
        if self.main.size()? + self.kept_size()? > bound {
            self.make_room(bound)?;
        }
        Ok(())
    }

    fn kept_size(&self) -> io::Result<u64> {
        self.kept.iter().map(|kept| kept.series.size()).sum()
    }

    /// Removes the oldest segments of the main series until one more segment fits.
    fn make_room(&mut self, bound: u64) -> io::Result<()> {
        let mut main_size = self.main.size()?;
        for segment in segments::list(&self.main.folder)? {
            if main_size + self.kept_size()? + segment_size(bound) <= bound {
                break;
            }

            main_size = main_size.saturating_sub(segment.size()?);
            match fs::read(&segment.path) {
                Ok(bytes) => self.keep_all_but_holds(&bytes, kept_bound(bound))?,
                Err(error) => {
                    tracing::warn!("{} is removed unread: {error}", segment.path.display())
                }
            }
            // If the agent is killed just before this, the kept records are in both places. A
            // search still gives each of them once.
            fs::remove_file(&segment.path)?;
        }
        Ok(())
    }

    fn keep_all_but_holds(&mut self, segment: &[u8], class_bound: u64) -> io::Result<()> {
        let (header, body) = segments::split_header(segment);
        if is_newer_format(header) {
            return Ok(());
        }

        let mut lines_by_class = HashMap::<Class, Vec<Vec<u8>>>::new();
        for line in body.split(|&byte| byte == b'\n') {
            if let Some(class) = segments::kind_of(line).map(Class::of)
                && Class::KEPT.contains(&class)
            {
                lines_by_class.entry(class).or_default().push(line.to_vec());
            }
        }

        for kept in &mut self.kept {
            if let Some(lines) = lines_by_class.get(&kept.class) {
                kept.append(lines, class_bound)?;
            }
        }
        Ok(())
    }

    /// The number of the segment that is being written.
    pub fn current_segment(&self) -> Option<u64> {
        self.main.current_number()
    }

    /// The place after the last record.
    pub fn end(&self) -> Result<Position> {
        let folder = &self.main.folder;
        let segments = segments::list(folder).map_err(cannot("read", folder))?;
        let Some(last) = segments.last() else {
            return Ok(Position::START);
        };

        let offset = last.size().map_err(cannot("examine", &last.path))?;
        Ok(Position {
            segment: last.number,
            offset,
        })
    }

    /// Visits the records of the main series that follow a position, or all of them, oldest first.
    pub fn replay(&self, start: Option<Position>, mut visit: impl FnMut(Record)) -> Result<()> {
        let start = start.unwrap_or(Position::START);
        let folder = &self.main.folder;

        for segment in segments::list(folder).map_err(cannot("read", folder))? {
            let first_offset = match segment.number.cmp(&start.segment) {
                Ordering::Less => continue,
                Ordering::Equal => start.offset,
                Ordering::Greater => 0,
            };
            let bytes = fs::read(&segment.path).map_err(cannot("read", &segment.path))?;
            replay_segment(&bytes, first_offset, &mut visit);
        }
        Ok(())
    }
}

impl KeptSeries {
    fn append(&mut self, mut lines: &[Vec<u8>], bound: u64) -> io::Result<()> {
        let size = segment_size(bound);
        while !lines.is_empty() {
            let mut written = self.series.continue_segment(lines, size)?;
            if written == 0 {
                self.series.shrink_to(bound - size)?;
                written = self.series.start_segment(lines, size)?;
            }
            lines = &lines[written..];
        }
        Ok(())
    }
}

/// A job's part comes last, where [`segments::without_part`] finds it.
fn to_line(record: &Record) -> serde_json::Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        record: &'a Record,
        #[serde(skip_serializing_if = "Option::is_none")]
        part: Option<&'a JobPart>,
    }

    let part = record.part.as_deref();
    serde_json::to_vec(&Line { record, part })
}

/// Visits the records whose lines start at `first_offset` or later. Damaged lines are skipped, and
/// left for a search to report.
fn replay_segment(segment: &[u8], first_offset: u64, visit: &mut impl FnMut(Record)) {
    let (header, body) = segments::split_header(segment);
    if is_newer_format(header) {
        return;
    }

    let mut offset = header.len() as u64;
    for line in body.split(|&byte| byte == b'\n') {
        if offset >= first_offset
            && let Ok(record) = serde_json::from_slice(line)
        {
            visit(record);
        }
        offset += line.len() as u64 + 1;
    }
}

fn is_newer_format(header: &[u8]) -> bool {
    matches!(
        versioned::version_of(header, VERSION),
        Err(Unreadable::Newer { .. })
    )
}
