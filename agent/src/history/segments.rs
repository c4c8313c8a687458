//! A folder of numbered segments. Each segment has a header line with its format version, and then
//! one line of JSON for each record.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::protocol::history::RecordKind;

pub const VERSION: u32 = 1;
/// Every record's line starts with this, and goes on with the record's time.
pub(super) const LINE_START: &[u8] = b"{\"time\":\"";
/// All records' times are written with this many bytes.
const TIME_BYTES: usize = "2026-12-24T18:00:00.000Z".len();

pub(super) struct Segment {
    pub number: u64,
    pub path: PathBuf,
}

/// Writes the segments of one folder.
pub(super) struct Series {
    pub folder: PathBuf,
    /// The segment that is being written.
    current: Option<Segment>,
}

/// Lists a folder's segments, oldest first. A folder that does not exist has none.
pub(super) fn list(folder: &Path) -> io::Result<Vec<Segment>> {
    let entries = match folder.read_dir() {
        Ok(entries) => entries,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };

    let mut segments = Vec::new();
    for entry in entries {
        let entry = entry?;
        if let Some(stem) = entry.file_name().to_string_lossy().strip_suffix(".jsonl")
            && let Ok(number) = stem.parse()
        {
            segments.push(Segment {
                number,
                path: entry.path(),
            });
        }
    }
    segments.sort_by_key(|segment| segment.number);
    Ok(segments)
}

/// Splits a segment into its header and the rest. The rest starts with the header's line break.
pub(super) fn split_header(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(memchr::memchr(b'\n', bytes).unwrap_or(bytes.len()))
}

/// The type of a line's record, or `None` if the line is damaged.
pub(super) fn kind_of(line: &[u8]) -> Option<RecordKind> {
    #[derive(Deserialize)]
    struct Typed {
        #[serde(rename = "type")]
        kind: RecordKind,
    }

    // Most lines are about holds, so those are recognised without parsing.
    let after_time = line
        .get(LINE_START.len() + TIME_BYTES..)
        .unwrap_or_default();
    if after_time.starts_with(b"\",\"type\":\"held\"") {
        return Some(RecordKind::Held);
    }
    if after_time.starts_with(b"\",\"type\":\"released\"") {
        return Some(RecordKind::Released);
    }

    let typed: Typed = serde_json::from_slice(line).ok()?;
    Some(typed.kind)
}

/// The start of a line, up to the job's part if it has one.
pub(super) fn without_part(line: &[u8]) -> &[u8] {
    let start = memchr::memmem::find(line, b",\"part\":{");
    &line[..start.unwrap_or(line.len())]
}

impl Segment {
    pub fn size(&self) -> io::Result<u64> {
        Ok(self.path.metadata()?.len())
    }
}

impl Series {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            current: None,
        }
    }

    pub fn current_number(&self) -> Option<u64> {
        self.current.as_ref().map(|segment| segment.number)
    }

    /// The bytes of all segments together.
    pub fn size(&self) -> io::Result<u64> {
        list(&self.folder)?.iter().map(Segment::size).sum()
    }

    pub fn create_folder(&self) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)
    }

    /// Writes and syncs as many of the first lines as fit the current segment, and returns how many
    /// those were. A segment that a crash has cut short, or that is of another version, takes none.
    pub fn continue_segment(&mut self, lines: &[Vec<u8>], segment_size: u64) -> io::Result<usize> {
        if self.current.is_none() {
            self.current = list(&self.folder)?.pop();
        }
        let Some(segment) = &self.current else {
            return Ok(0);
        };
        let file = match File::options().read(true).append(true).open(&segment.path) {
            Ok(file) => file,
            // Unless the file is only gone, starting the next segment fails too, and reports why.
            Err(error) => {
                tracing::debug!("cannot continue {}: {error}", segment.path.display());
                return Ok(0);
            }
        };

        let length = file.metadata()?.len();
        let is_intact = has_text_at(&file, 0, &header()) && has_text_at(&file, length - 1, "\n");
        if !is_intact {
            return Ok(0);
        }

        let count = lines_that_fit(lines, segment_size.saturating_sub(length));
        append_all_or_none(file, length, &lines[..count])?;
        Ok(count)
    }

    /// Writes and syncs as many of the first lines as fit a new segment, but at least one, and
    /// returns how many those were.
    pub fn start_segment(&mut self, lines: &[Vec<u8>], segment_size: u64) -> io::Result<usize> {
        self.create_folder()?;
        let newest = list(&self.folder)?.last().map(|segment| segment.number);
        let number = newest
            .max(self.current_number())
            .unwrap_or(0)
            .saturating_add(1);
        let path = self.folder.join(format!("{number:08}.jsonl"));

        let mut file = File::options()
            .create_new(true)
            .append(true)
            .mode(0o600)
            .open(&path)?;
        self.current = Some(Segment { number, path });
        let header = header();
        file.write_all(header.as_bytes())?;
        File::open(&self.folder)?.sync_all()?;

        let length = header.len() as u64;
        let count = lines_that_fit(lines, segment_size.saturating_sub(length)).max(1);
        append_all_or_none(file, length, &lines[..count])?;
        Ok(count)
    }

    /// Removes the oldest segments until the rest have at most this many bytes. With 0, even empty
    /// segments are removed.
    pub fn shrink_to(&self, max_bytes: u64) -> io::Result<()> {
        let mut total = 0;
        for segment in list(&self.folder)?.iter().rev() {
            total += segment.size()?;
            if total > max_bytes || max_bytes == 0 {
                fs::remove_file(&segment.path)?;
            }
        }
        Ok(())
    }
}

fn header() -> String {
    format!("{{\"version\":{VERSION}}}\n")
}

fn has_text_at(file: &File, offset: u64, text: &str) -> bool {
    let mut bytes = vec![0; text.len()];
    file.read_exact_at(&mut bytes, offset).is_ok() && bytes == text.as_bytes()
}

/// How many of the first lines, each with its line break, fit into `room` bytes.
fn lines_that_fit(lines: &[Vec<u8>], room: u64) -> usize {
    let mut total = 0;
    for (count, line) in lines.iter().enumerate() {
        total += line.len() as u64 + 1;
        if total > room {
            return count;
        }
    }
    lines.len()
}

/// After a failure, the file is cut back to its old length, so that a retry repeats no line.
fn append_all_or_none(mut file: File, old_length: u64, lines: &[Vec<u8>]) -> io::Result<()> {
    if lines.is_empty() {
        return Ok(());
    }

    let mut text = lines.join(&b'\n');
    text.push(b'\n');
    let result = file.write_all(&text).and_then(|()| file.sync_data());
    if result.is_err() {
        file.set_len(old_length)?;
    }
    result
}
