//! One search: it reads segments from their last line back, and adds the records that match to its
//! answer.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::mem;
use std::path::Path;

use devagent_catalog::text;

use crate::base::failure::{Code, Result, cannot};
use crate::base::versioned::{self, Unreadable};
use crate::history::class::Class;
use crate::history::query::answer::Answer;
use crate::history::query::filter::Filter;
use crate::history::segments::{self, VERSION};
use crate::protocol::history::{HistoryList, Record};
use crate::protocol::privacy::Viewer;

pub(super) struct Search<'a> {
    filter: Filter<'a>,
    viewer: Viewer,
    is_abandoned: &'a dyn Fn() -> bool,
    pub answer: Answer,
    /// Holds each segment in turn, so that the memory is allocated only once.
    buffer: Vec<u8>,
}

/// What reading a segment has shown of it.
#[derive(PartialEq)]
pub(super) enum Content {
    /// The segment was read to its start, and every line of it is about a hold.
    OnlyHolds,
    Other,
}

impl<'a> Search<'a> {
    pub fn new(
        filter: Filter<'a>,
        limit: Option<usize>,
        viewer: Viewer,
        is_abandoned: &'a dyn Fn() -> bool,
    ) -> Self {
        Self {
            filter,
            viewer,
            is_abandoned,
            answer: Answer::new(limit),
            buffer: Vec::new(),
        }
    }

    pub fn wants(&self, class: Class) -> bool {
        self.filter.wants_class(class) && self.answer.has_room_for(class)
    }

    /// Fails only if the search has been abandoned. A segment that cannot be read gives a warning.
    pub fn read_segment(&mut self, path: &Path) -> Result<Content> {
        if (self.is_abandoned)() {
            return Err(Code::Failed.because("the search was abandoned"));
        }

        let mut bytes = mem::take(&mut self.buffer);
        let content = match read_into(path, &mut bytes) {
            Ok(()) => self.scan(path, &bytes),
            // The segment was the oldest, and has just been removed to make room.
            Err(error) if error.kind() == ErrorKind::NotFound => Content::Other,
            Err(error) => {
                let failure = cannot("read", path)(error);
                self.answer.warnings.push(failure.message);
                Content::Other
            }
        };
        self.buffer = bytes;
        Ok(content)
    }

    pub fn finish(self) -> Result<HistoryList> {
        let list = self.answer.into_list();
        if list.events.is_empty()
            && let Some(failure) = self.filter.selector_failure()
        {
            return Err(failure.clone());
        }
        Ok(list)
    }

    fn scan(&mut self, path: &Path, segment: &[u8]) -> Content {
        let (header, mut body) = segments::split_header(segment);
        let mut damaged_lines = 0;
        match versioned::version_of(header, VERSION) {
            Ok(_) => {}
            Err(Unreadable::Damaged(_)) if header.is_empty() => {}
            Err(Unreadable::Damaged(_)) => damaged_lines += 1,
            Err(newer) => {
                let warning = format!("{} is left out: {newer}", path.display());
                self.answer.warnings.push(warning);
                return Content::Other;
            }
        }

        let mut content = Content::OnlyHolds;
        while let Some(line) = pop_last_line(&mut body) {
            if self.answer.is_complete() {
                content = Content::Other;
                break;
            }
            match self.scan_line(line) {
                Some(Class::Holds) => {}
                Some(_) => content = Content::Other,
                None => damaged_lines += 1,
            }
        }

        if damaged_lines > 0 {
            let count = text::counted(damaged_lines, "damaged line");
            self.answer
                .warnings
                .push(format!("{} has {count}", path.display()));
            return Content::Other;
        }
        content
    }

    /// Adds the line's record to the answer if it matches. Returns the record's class, or `None` if
    /// the line is damaged.
    fn scan_line(&mut self, line: &[u8]) -> Option<Class> {
        let kind = segments::kind_of(line)?;
        let class = Class::of(kind);
        if !self.filter.wants_kind(kind) || !self.filter.could_match(line) || !self.wants(class) {
            return Some(class);
        }

        let record: Record = serde_json::from_slice(line).ok()?;
        // Hiding comes before matching, or else a search would give away what is hidden.
        if let Some(record) = self.viewer.redact_record(record)
            && self.filter.matches(&record)
        {
            self.answer.add(record, segments::without_part(line));
        }
        Some(class)
    }
}

fn read_into(path: &Path, bytes: &mut Vec<u8>) -> io::Result<()> {
    bytes.clear();
    File::open(path)?.read_to_end(bytes)?;
    Ok(())
}

/// Cuts the last line that is not empty off a segment's body, in which a line break comes before
/// every line.
fn pop_last_line<'t>(body: &mut &'t [u8]) -> Option<&'t [u8]> {
    loop {
        let line_break = memchr::memrchr(b'\n', body)?;
        let line = &body[line_break + 1..];
        *body = &body[..line_break];
        if !line.is_empty() {
            return Some(line);
        }
    }
}
