//! A set of JSON entries that survives any kill, and in which a change costs the same however many
//! entries there are.
//!
//! The base, `NAME.json`, holds the entries as they were at some time. The journal, `NAME.journal`,
//! has a line for each change since, and is folded into the base once it is as long as the base.
//! Neither file is synced to the disk. Entries stay as the text that was read, so what a newer
//! release has put into them is kept.
//!
//! The journal's second line is its seal: the length and the digest of all that has been
//! acknowledged. The seal distinguishes a last write that a kill tore, which is no loss, from files
//! that were cut short or changed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::base::digest::Digest;
use crate::base::failure::{Result, cannot};
use crate::base::files::{self, Durability};
use crate::base::id::new_id;
use crate::base::versioned::Unreadable;

#[cfg(test)]
mod tests;

pub type Entries = BTreeMap<String, Box<RawValue>>;
/// New values of entries. `None` removes an entry.
pub type Edits = BTreeMap<String, Option<Box<RawValue>>>;

/// The key of the pair's id. The journal's first line repeats that id, which shows that the two
/// files belong together.
const PAIR_KEY: &str = "journal";
/// The key of an entry that repeats the pair's id if the journal has a seal. The first release with
/// a journal wrote no seal.
const SEALED_KEY: &str = "sealed";
/// A journal is not folded for its length until it is longer than this.
const MIN_FOLD_LENGTH: u64 = 256 << 10;
/// The disk space that is reserved for each entry, so that it can be removed while the disk is
/// full.
const RESERVE_PER_ENTRY: u64 = 128;
const RESERVE_STEP: u64 = 16 << 10;

pub struct Journal {
    path: PathBuf,
    mode: u32,
    /// What the files hold.
    entries: Entries,
    /// `None` until both files are known to be there and to belong together.
    files: Option<FileState>,
}

#[derive(Clone, Copy)]
struct FileState {
    base_length: u64,
    /// The offset at which the journal's last whole line ends.
    journal_length: u64,
    /// The offset up to which the journal has disk space.
    reserved: u64,
    seal: Option<Seal>,
}

#[derive(Clone, Copy)]
struct Seal {
    offset: u64,
    /// The digest of the base, and of the journal's lines after the seal.
    digest: Digest,
}

/// A seal's line. It always has the same length, so that it can be written in place.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SealLine {
    seal: String,
}

/// A journal's whole lines, each with its newline.
struct Lines<'a> {
    pair_id: &'a [u8],
    seal: Option<&'a [u8]>,
    /// The length that the seal states.
    sealed_length: Option<u64>,
    edits: Vec<&'a [u8]>,
}

pub fn raw(value: &impl Serialize) -> Box<RawValue> {
    // Serialising fails only for a map whose keys are not text, and the state has none.
    serde_json::value::to_raw_value(value).unwrap_or_default()
}

/// Whether a journal has more than its first line and its seal.
pub fn has_edits(journal: &[u8]) -> bool {
    journal
        .split(|&byte| byte == b'\n')
        .skip(1)
        .any(|line| !line.is_empty() && sealed_length(line).is_none())
}

pub fn journal_path(path: &Path) -> PathBuf {
    path.with_extension("journal")
}

impl Journal {
    /// Nothing is written before the first [`Self::write`], which then replaces both files.
    pub fn new(path: PathBuf, entries: Entries) -> Self {
        Self {
            path,
            mode: 0o600,
            entries,
            files: None,
        }
    }

    /// Gives the files this mode, now and whenever they are made.
    pub fn set_mode(&mut self, mode: u32) -> Result<()> {
        self.mode = mode;
        files::set_mode(&self.path, mode)?;
        files::set_mode(&journal_path(&self.path), mode)
    }

    /// Parses the content of the two files. The caller must read the journal first: if the files
    /// are replaced between the two reads, the newer base has all of the older journal's edits.
    pub fn parse(path: PathBuf, base: &[u8], journal: &[u8]) -> Result<Self, Unreadable> {
        let mut parsed = Self::new(path, serde_json::from_slice(base)?);
        if !parsed.entries.contains_key(PAIR_KEY) && journal.is_empty() {
            return Ok(parsed);
        }

        let lines = Lines::split(journal)?;
        if !parsed.is_paired_with(&lines) {
            parsed.check_already_folded(&lines)?;
            return Ok(parsed);
        }

        let expects_seal = parsed.text_of(SEALED_KEY) == parsed.text_of(PAIR_KEY);
        if expects_seal && lines.seal.is_none() {
            return Err(Unreadable::Journal("has lost its seal"));
        }

        parsed.replay(base, &lines)?;
        Ok(parsed)
    }

    fn is_paired_with(&self, lines: &Lines<'_>) -> bool {
        let Some(pair_id) = self.text_of(PAIR_KEY) else {
            return false;
        };
        lines.pair_id == format!("{pair_id}\n").as_bytes()
    }

    /// A kill in the middle of a fold leaves the journal from before the fold. The base must then
    /// have all of that journal's edits.
    fn check_already_folded(&self, lines: &Lines<'_>) -> Result<(), Unreadable> {
        let mut edits = Edits::new();
        for line in &lines.edits {
            edits.extend(serde_json::from_slice::<Edits>(line)?);
        }

        for (key, value) in &edits {
            if value.as_deref().map(RawValue::get) != self.text_of(key) {
                return Err(Unreadable::Journal("does not belong to it"));
            }
        }
        Ok(())
    }

    /// Applies the journal's edits. If there is a seal, it must match at the end of some line,
    /// though not of the last: a kill may have come between a line and its seal.
    fn replay(&mut self, base: &[u8], lines: &Lines<'_>) -> Result<(), Unreadable> {
        let seal_offset = lines.pair_id.len() as u64;
        let mut length = seal_offset + lines.seal.unwrap_or_default().len() as u64;
        let mut digest = Digest::new(base);
        let mut is_intact = lines.seal.is_none() || lines.seal_matches(length, digest);

        for line in &lines.edits {
            self.apply(serde_json::from_slice(line)?);
            length += line.len() as u64;
            digest = digest.with(line);
            if lines.seal_matches(length, digest) {
                is_intact = true;
            }
        }
        if !is_intact {
            return Err(Unreadable::Journal(
                "has been cut short, or one of the two files has been changed",
            ));
        }

        let seal = if lines.seal.is_some() {
            Some(Seal {
                offset: seal_offset,
                digest,
            })
        } else {
            None
        };
        self.files = Some(FileState {
            base_length: base.len() as u64,
            journal_length: length,
            reserved: 0,
            seal,
        });
        Ok(())
    }

    fn text_of(&self, key: &str) -> Option<&str> {
        self.entries.get(key).map(|value| value.get())
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    fn apply(&mut self, edits: Edits) {
        for (key, value) in edits {
            match value {
                Some(value) => self.entries.insert(key, value),
                None => self.entries.remove(&key),
            };
        }
    }

    /// Whether files that were there are gone, or have been cut short.
    pub fn has_vanished(&self) -> bool {
        let Some(state) = self.files else {
            return false;
        };
        is_gone_or_shorter(&self.path, state.base_length)
            || is_gone_or_shorter(&journal_path(&self.path), state.journal_length)
    }

    /// A value that differs once anyone has written. `None` while there is no journal.
    pub fn stamp(&self) -> Option<[u64; 2]> {
        let metadata = journal_path(&self.path).metadata().ok()?;
        Some([metadata.ino(), metadata.len()])
    }

    /// Saves all of the edits or none. Files that have vanished are made again.
    pub fn write(&mut self, edits: &Edits) -> Result<()> {
        if self.has_vanished() {
            self.files = None;
        }
        if self.is_fold_due(edits)
            && let Err(failure) = self.fold()
        {
            // A long journal serves as well, and a full disk is reported below.
            tracing::debug!("the journal is not folded: {failure}");
        }

        let state = match self.files {
            Some(state) => state,
            None => self.fold()?,
        };
        let path = journal_path(&self.path);
        let state = self
            .append(&path, state, edits)
            .map_err(cannot("write", &path))?;

        self.files = Some(state);
        self.apply(edits.clone());
        Ok(())
    }

    fn is_fold_due(&self, edits: &Edits) -> bool {
        let Some(state) = self.files else {
            return false;
        };
        let is_long = state.journal_length > state.base_length.max(MIN_FOLD_LENGTH);
        state.seal.is_none() || (is_long && sets_an_entry(edits))
    }

    /// Writes the edits as one line, and then the seal that acknowledges it.
    fn append(&self, path: &Path, mut state: FileState, edits: &Edits) -> io::Result<FileState> {
        let file = File::options().write(true).open(path)?;
        if file.metadata()?.len() > state.journal_length {
            // This cuts off a torn line, and the reserved space with it.
            file.set_len(state.journal_length)?;
            state.reserved = 0;
        }

        let line = edits_line(edits)?;
        let end = state.journal_length + line.len() as u64;

        // Any write but a removal must leave room for the removal of all entries.
        let needed = end + RESERVE_PER_ENTRY * (self.entries.len() + edits.len()) as u64;
        if needed > state.reserved && (edits.is_empty() || sets_an_entry(edits)) {
            state.reserved = needed.next_multiple_of(RESERVE_STEP);
            reserve_space(&file, state.journal_length, state.reserved)?;
        }
        if edits.is_empty() {
            return Ok(state);
        }

        file.write_all_at(&line, state.journal_length)?;
        state.journal_length = end;
        if let Some(seal) = &mut state.seal {
            seal.digest = seal.digest.with(&line);
            file.write_all_at(seal_line(end, seal.digest).as_bytes(), seal.offset)?;
        }
        Ok(state)
    }

    /// Writes all entries into the base, and starts an empty journal.
    fn fold(&mut self) -> Result<FileState> {
        if let Some(folder) = self.path.parent() {
            fs::create_dir_all(folder).map_err(cannot("create", folder))?;
        }

        let pair_id = raw(&new_id());
        let first_line = format!("{pair_id}\n");
        self.entries.insert(SEALED_KEY.to_owned(), pair_id.clone());
        self.entries.insert(PAIR_KEY.to_owned(), pair_id);
        let base = raw(&self.entries);
        let base = base.get().as_bytes();

        let seal = Seal {
            offset: first_line.len() as u64,
            digest: Digest::new(base),
        };
        let journal_length = seal.offset + seal_line(0, seal.digest).len() as u64;
        let journal = first_line + &seal_line(journal_length, seal.digest);
        self.replace_files(base, journal.as_bytes())?;

        let state = FileState {
            base_length: base.len() as u64,
            journal_length,
            reserved: 0,
            seal: Some(seal),
        };
        self.files = Some(state);
        Ok(state)
    }

    /// A kill between the two files must leave a journal that adds nothing to the base. The base
    /// therefore goes first only if it has all edits of the journal that is on the disk.
    fn replace_files(&mut self, base: &[u8], journal: &[u8]) -> Result<()> {
        let journal_path = journal_path(&self.path);
        if self.files.is_some() {
            files::replace(&self.path, base, self.mode, Durability::Process)?;
            self.files = None;
            files::replace(&journal_path, journal, self.mode, Durability::Process)
        } else {
            files::replace(&journal_path, journal, self.mode, Durability::Process)?;
            files::replace(&self.path, base, self.mode, Durability::Process)
        }
    }
}

impl<'a> Lines<'a> {
    fn split(journal: &'a [u8]) -> Result<Self, Unreadable> {
        // A line without its newline was never acknowledged.
        let mut lines = journal
            .split_inclusive(|&byte| byte == b'\n')
            .filter(|line| line.ends_with(b"\n"))
            .peekable();

        let Some(pair_id) = lines.next() else {
            return Err(Unreadable::Journal("is missing or empty"));
        };
        // The id is compared as text, but a line that is no JSON string is damage.
        serde_json::from_slice::<String>(pair_id)?;

        let seal = lines.next_if(|line| serde_json::from_slice::<SealLine>(line).is_ok());
        Ok(Self {
            pair_id,
            seal,
            sealed_length: seal.and_then(sealed_length),
            edits: lines.collect(),
        })
    }

    fn seal_matches(&self, length: u64, digest: Digest) -> bool {
        // The lengths are compared first, so that a seal is not formatted for each line.
        self.sealed_length == Some(length)
            && self.seal == Some(seal_line(length, digest).as_bytes())
    }
}

fn seal_line(length: u64, digest: Digest) -> String {
    let seal = format!("{length:016x} {digest}");
    format!("{}\n", raw(&SealLine { seal }))
}

/// The length that a seal states. `None` for a line that is no seal.
fn sealed_length(line: &[u8]) -> Option<u64> {
    let SealLine { seal } = serde_json::from_slice(line).ok()?;
    let (length, _digest) = seal.split_once(' ')?;
    u64::from_str_radix(length, 16).ok()
}

/// The journal's line for these edits. It is empty if there are none.
fn edits_line(edits: &Edits) -> io::Result<Vec<u8>> {
    if edits.is_empty() {
        return Ok(Vec::new());
    }
    let mut line = serde_json::to_vec(edits)?;
    line.push(b'\n');
    Ok(line)
}

fn sets_an_entry(edits: &Edits) -> bool {
    edits.values().any(Option::is_some)
}

/// Allocates disk space without lengthening the file, on a file system that can do so.
fn reserve_space(file: &File, start: u64, end: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, start, end - start) {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn is_gone_or_shorter(path: &Path, length: u64) -> bool {
    match path.metadata() {
        Ok(metadata) => metadata.len() < length,
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    }
}
