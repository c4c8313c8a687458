//! Lets the ranks of one launch on this node exchange one line each, through the user's own folder.
//!
//! No process can tell how another will be bound before that one has started, so the first rank to
//! arrive waits a moment for the others.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::base::failure::{Result, cannot};
use crate::base::files::{self, Durability};
use crate::base::process::Process;
use crate::base::{digest, private_folder};

/// How long a rank that needs the others' lines waits for them to start.
pub const TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// One rank's part in a roll call.
pub struct RollCall {
    /// The process that has started the ranks. The roll call's files last as long as it does.
    pub starter: Process,
    /// What tells this roll call from others among the same processes.
    pub subject: String,
    pub rank: u32,
    /// How many ranks take part.
    pub size: NonZeroU32,
}

impl RollCall {
    /// Publishes this rank's line, and returns the line of each rank. `None` if some rank has
    /// published none within `timeout`.
    pub fn exchange(&self, line: &str, timeout: Duration) -> Option<BTreeMap<u32, String>> {
        match self.try_exchange(line, timeout) {
            Ok(lines) => lines,
            Err(failure) => {
                tracing::debug!("the ranks cannot hold a roll call: {:?}", failure.message);
                None
            }
        }
    }

    /// The ranks that take part, for a roll call in which they have nothing else to exchange.
    pub fn list_ranks(&self) -> Option<Vec<u32>> {
        Some(self.exchange("", TIMEOUT)?.into_keys().collect())
    }

    fn try_exchange(&self, line: &str, timeout: Duration) -> Result<Option<BTreeMap<u32, String>>> {
        let folder = self.make_folder()?;
        let own_file = folder.join(self.rank.to_string());
        files::replace(&own_file, line.as_bytes(), 0o600, Durability::Process)?;

        let Some(ranks) = self.wait_for_ranks(&folder, timeout)? else {
            return Ok(None);
        };
        let mut lines = BTreeMap::new();
        for rank in ranks {
            let file = folder.join(rank.to_string());
            let line = fs::read_to_string(&file).map_err(cannot("read", &file))?;
            lines.insert(rank, line);
        }
        Ok(Some(lines))
    }

    /// The first rank to arrive makes the folder, and removes those of launches that have ended.
    fn make_folder(&self) -> Result<PathBuf> {
        let launches = private_folder::make("launches")?;
        let Process { pid, start, .. } = self.starter;
        let folder = launches.join(format!("{pid}-{start}-{}", digest::of(&self.subject)));
        if fs::create_dir(&folder).is_ok() {
            remove_ended_launches(&launches);
        }
        Ok(folder)
    }

    /// `None` if a rank is late, or if more ranks arrive than were expected.
    fn wait_for_ranks(&self, folder: &Path, timeout: Duration) -> Result<Option<Vec<u32>>> {
        // Once one rank has gone ahead without the lines, the others must do the same, and need not
        // wait.
        let given_up = folder.join("given-up");
        let expected = self.size.get() as usize;
        let start = Instant::now();
        let mut pause = FIRST_PAUSE;
        loop {
            let present = present_ranks(folder)?;
            if given_up.exists() || present.len() > expected {
                return Ok(None);
            }
            if present.len() == expected {
                return Ok(Some(present));
            }
            if start.elapsed() >= timeout {
                fs::write(&given_up, "").map_err(cannot("write", &given_up))?;
                return Ok(None);
            }

            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

/// Each rank's file is named by its number.
fn present_ranks(folder: &Path) -> Result<Vec<u32>> {
    let mut ranks = Vec::new();
    for entry in folder.read_dir().map_err(cannot("read", folder))?.flatten() {
        if let Ok(rank) = entry.file_name().to_string_lossy().parse() {
            ranks.push(rank);
        }
    }
    Ok(ranks)
}

fn remove_ended_launches(launches: &Path) {
    let Ok(entries) = launches.read_dir() else {
        return;
    };
    for entry in entries.flatten() {
        if !is_starter_running(&entry.file_name().to_string_lossy()) {
            // Another launch may be removing the same folder.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// The name of a roll call's folder begins with the pid and the start time of its starter.
fn is_starter_running(folder_name: &str) -> bool {
    let mut parts = folder_name.split('-');
    let (Some(pid), Some(start)) = (parts.next(), parts.next()) else {
        return false;
    };
    let Ok(pid) = pid.parse() else { return false };
    Process::of(pid).is_some_and(|starter| starter.start.to_string() == start)
}
