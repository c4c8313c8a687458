//! `holders.json` in the state folder: the last [`Sightings`], for the next agent and for commands
//! that run without an agent.
//!
//! The file is not synced to the disk, because no holder outlives the boot.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::base::failure::Result;
use crate::base::files::{self, Durability};
use crate::base::versioned::{self, Leftovers, Unreadable};
use crate::occupancy::sightings::Sightings;

const VERSION: u32 = 1;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub boot: String,
    /// The root or the demo that the agent served.
    pub machine: String,
    pub sightings: Sightings,
}

pub struct Store {
    path: PathBuf,
    /// What the last save wrote. `None` if that failed, or if there has been none.
    written: Option<FileState>,
}

#[derive(PartialEq)]
struct FileState {
    content: Vec<u8>,
    mode: u32,
}

impl Store {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            path: state_dir.join("holders.json"),
            written: None,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn load(&self) -> Result<Option<Saved>, Unreadable> {
        let Some(bytes) = files::read(&self.path)? else {
            return Ok(None);
        };
        let (saved, _) = versioned::decode(&bytes, VERSION)?;
        Ok(Some(saved))
    }

    /// Whether the last save has failed, or the file is gone.
    pub fn needs_save(&self) -> bool {
        self.written.is_none() || !self.path.exists()
    }

    /// Writes the file, unless it already has this content and this mode.
    pub fn save(&mut self, saved: &Saved, mode: u32) -> Result<()> {
        let wanted = FileState {
            content: versioned::encode(saved, VERSION, &Leftovers::default()),
            mode,
        };
        if self.written.as_ref() == Some(&wanted) && !self.needs_save() {
            return Ok(());
        }

        self.written = None;
        files::set_mode(&self.path, mode)?;
        files::replace(&self.path, &wanted.content, mode, Durability::Process)?;
        self.written = Some(wanted);
        Ok(())
    }
}
