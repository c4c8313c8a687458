//! The files that have the open holds, and the place in the log up to which they are current.
//!
//! `open.json` is synced, and seldom written. `recent.json` is written after each round of readings
//! and not synced, so that an agent which is killed loses none of them.

use std::path::{Path, PathBuf};

use crate::base::failure::Result;
use crate::base::files::{self, Durability};
use crate::base::versioned::{self, Leftovers, Unreadable};
use crate::history::chronicle::Saved;
use crate::history::log::{Log, VERSION};

pub struct HoldsFile {
    path: PathBuf,
    recent_path: PathBuf,
    /// What `open.json` has.
    pub content: Saved,
    leftovers: Leftovers,
}

impl HoldsFile {
    /// Without the file, the open holds are found in the log, and lose only their sums so far.
    pub fn load(folder: &Path) -> Self {
        let path = folder.join("open.json");
        let (content, leftovers) = read(&path).unwrap_or_else(|problem| {
            tracing::warn!("{} is not used: {problem}", path.display());
            Default::default()
        });
        Self {
            path,
            recent_path: folder.join("recent.json"),
            content,
            leftovers,
        }
    }

    /// Finds the holds that are open, from those that were last saved and the records written since.
    pub fn replay(&self, log: &Log) -> Saved {
        let mut open_holds = self.newest();
        let position = open_holds.position;
        let mut newest = None;
        let result = log.replay(position, |record| {
            newest = Some(record.time);
            open_holds.replay(record);
        });
        if let Err(failure) = result {
            tracing::warn!("the history may repeat or lack the holds of the last agent: {failure}");
        }

        // Without a saved position, the log may have holds that lost their ends long before its last
        // record.
        if let Some(time) = newest
            && position.is_some()
        {
            open_holds.note_leases_alive(time);
        }
        open_holds
    }

    fn newest(&self) -> Saved {
        match read(&self.recent_path) {
            Ok((recent, _))
                if recent.position.is_some() && recent.position >= self.content.position =>
            {
                return recent;
            }
            Ok(_) => {}
            // A power cut may leave it so.
            Err(problem) => tracing::debug!("{:?} is not used: {problem}", self.recent_path),
        }
        self.content.clone()
    }

    pub fn save(&mut self, saved: &Saved) -> Result<()> {
        let bytes = versioned::encode(saved, VERSION, &self.leftovers);
        files::replace(&self.path, &bytes, 0o600, Durability::Power)?;
        self.content = saved.clone();
        files::remove(&self.recent_path)
    }

    pub fn save_recent(&self, saved: &Saved) -> Result<()> {
        let bytes = versioned::encode(saved, VERSION, &Leftovers::default());
        files::replace(&self.recent_path, &bytes, 0o600, Durability::Process)
    }

    pub fn remove(&mut self) -> Result<()> {
        self.content = Saved::default();
        files::remove(&self.recent_path)?;
        files::remove(&self.path)
    }
}

fn read(path: &Path) -> Result<(Saved, Leftovers), Unreadable> {
    match files::read(path)? {
        Some(bytes) => versioned::decode(&bytes, VERSION),
        None => Ok(Default::default()),
    }
}
