//! Reads all the reports below some folders, on several threads, and sums them.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;
use std::{panic, thread};

use itertools::Itertools;

use crate::base::failure::{Code, Result, cannot};
use crate::base::process;
use crate::base::sync::lock;
use crate::protocol::privacy::Viewer;
use crate::reports::file::{Defect, Report, Totals};
use crate::reports::folder::{Entry, Folder};
use crate::reports::layout::{EXTENSION, INDEX, Month, Name};
use crate::reports::reader::{self, Omissions};
use crate::reports::tally::{Question, Tally};

/// On a file server or a disk, each of them mostly waits.
const READERS: usize = 32;
const BATCH_FILES: usize = 256;
const MAX_DEPTH: usize = 32;

struct Batch {
    folder: Arc<Folder>,
    files: Vec<Entry>,
}

/// A report that is in two of the folders counts once.
pub fn sum(paths: &[PathBuf], question: Question, viewer: Viewer) -> Result<(Tally, Omissions)> {
    let (sender, receiver) = mpsc::sync_channel(READERS);
    let readers = Readers {
        question,
        viewer,
        batches: Mutex::new(receiver),
        counted: Mutex::default(),
        hasher: RandomState::new(),
    };

    thread::scope(|scope| {
        let mut walk = Walk {
            since: question.since,
            batches: sender,
            omissions: Omissions::default(),
        };
        let mut threads = Vec::new();
        for _ in 0..READERS {
            match thread::Builder::new().spawn_scoped(scope, || readers.read_batches()) {
                Ok(thread) => threads.push(thread),
                Err(error) if threads.is_empty() => {
                    return Err(Code::Failed.because(format!("cannot start a thread: {error}")));
                }
                // A login node may allow a user few processes.
                Err(_) => break,
            }
        }

        for path in paths {
            let top = Folder::open(path).map_err(cannot("read", path))?;
            let entries = walk.omissions.list_top(&top);
            walk.visit(top, entries.map_err(cannot("read", path))?, 0);
        }
        drop(walk.batches);

        let mut omissions = walk.omissions;
        let mut tally = Tally::new(question);
        for thread in threads {
            let (its_tally, its_omissions) = thread
                .join()
                .unwrap_or_else(|cause| panic::resume_unwind(cause));
            tally.merge(its_tally);
            omissions.merge(its_omissions);
        }
        Ok((tally, omissions))
    })
}

struct Walk {
    since: Option<SystemTime>,
    batches: SyncSender<Batch>,
    omissions: Omissions,
}

impl Walk {
    fn visit(&mut self, folder: Folder, entries: Vec<Entry>, depth: usize) {
        let (folders, mut files): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(Entry::is_folder);
        files.retain(|file| file.name.ends_with(EXTENSION) && !self.is_too_early(&file.name));

        let folder = Arc::new(folder);
        for files in &files.into_iter().chunks(BATCH_FILES) {
            // The readers end only once the sender has been dropped.
            let _ = self.batches.send(Batch {
                folder: folder.clone(),
                files: files.collect(),
            });
        }

        for entry in folders {
            // A file system that has the folder at its top keeps this to itself.
            if entry.name == "lost+found" || self.is_too_early(&entry.name) {
                continue;
            }
            if depth == MAX_DEPTH {
                let path = folder.path.join(&entry.name);
                self.omissions.add(&path, "it lies too deep");
            } else if let Some(child) = self.enter(&folder, &entry) {
                let mut entries = self.omissions.list(&child);
                if reader::is_private_folder(&entry) {
                    entries.retain(|entry| entry.name != INDEX);
                }
                self.visit(child, entries, depth + 1);
            }
        }
    }

    /// Of the private reports, a user gets to its own.
    fn enter(&mut self, parent: &Folder, entry: &Entry) -> Option<Folder> {
        let folder = self.omissions.enter(parent, &entry.name)?;
        if !reader::is_private_folder(entry) || !reader::is_closed(&folder) {
            return Some(folder);
        }
        self.omissions.own_only = true;
        self.omissions.enter_users_tree(&folder, process::own_uid())
    }

    /// Whether the name of a report or a month shows that it ends before the time range.
    fn is_too_early(&self, name: &str) -> bool {
        let Some(since) = self.since else {
            return false;
        };
        match Name::parse(name) {
            Some(Name::Report { end, .. }) => end <= since,
            _ => Month::parse(name).is_some_and(|month| month.end <= since),
        }
    }
}

struct Readers {
    question: Question,
    viewer: Viewer,
    batches: Mutex<Receiver<Batch>>,
    /// The hashes of the keys of the parts.
    counted: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

impl Readers {
    fn read_batches(&self) -> (Tally, Omissions) {
        let mut tally = Tally::new(self.question);
        let mut omissions = Omissions::default();
        let mut buffer = Vec::new();

        while let Some(Batch { folder, files }) = self.next_batch() {
            for file in files {
                if let Some(report) = omissions.read(&folder, &file, &mut buffer)
                    && let Err(defect) = self.count(&report, &mut tally, &mut omissions)
                {
                    omissions.add(&folder.path.join(&file.name), defect);
                }
            }
        }
        (tally, omissions)
    }

    fn next_batch(&self) -> Option<Batch> {
        lock(&self.batches).recv().ok()
    }

    fn count(
        &self,
        report: &Report<'_>,
        tally: &mut Tally,
        omissions: &mut Omissions,
    ) -> Result<(), Defect> {
        let totals = report.totals()?;
        if !self.viewer.sees_commands_of(totals.uid) {
            omissions.own_only = true;
            return Ok(());
        }
        if !self.question.overlaps(totals.start(), totals.end()) || !self.is_first(&totals) {
            return Ok(());
        }

        if self.question.covers(totals.start(), totals.end()) {
            tally.add_totals(&totals);
        } else {
            tally.add(&report.part()?);
        }
        Ok(())
    }

    fn is_first(&self, totals: &Totals<'_>) -> bool {
        let hash = self.hasher.hash_one(&totals.key);
        lock(&self.counted).insert(hash)
    }
}
