//! `devices.json` in the state folder.

use std::fs;
use std::path::{Path, PathBuf};

use super::Memory;
use crate::failure::{Result, cannot};
use crate::files::{self, Durability};
use crate::versioned::{self, Unreadable};

const VERSION: u32 = 1;

pub(super) struct Store {
    path: PathBuf,
    saved: Memory,
    damage: Option<String>,
    write_error: Option<String>,
}

impl Store {
    /// A damaged file is moved aside and reported: refusing to start would take every device from the node.
    pub fn open(state_dir: &Path) -> Result<(Self, Memory)> {
        let path = state_dir.join("devices.json");
        let mut damage = None;
        let memory = match files::read(&path)?.map(|bytes| versioned::decode(&bytes, VERSION)) {
            None => Memory::default(),
            Some(Ok(memory)) => memory,
            Some(Err(problem @ Unreadable::Newer { .. })) => {
                return Err(cannot("use", &path)(std::io::Error::other(problem)));
            }
            Some(Err(problem)) => {
                let kept = versioned::spare_name(&path);
                fs::rename(&path, &kept).map_err(cannot("set aside", &path))?;
                let message = format!(
                    "{}: {problem}. It is kept as {}; the cordons and faults in it are not in force",
                    path.display(),
                    kept.display()
                );
                damage = Some(message);
                Memory::default()
            }
        };
        Ok((Self { path, saved: memory.clone(), damage, write_error: None }, memory))
    }

    pub fn save(&mut self, memory: &Memory) -> Result<()> {
        if *memory != self.saved {
            files::replace(&self.path, &versioned::encode(memory, VERSION), 0o644, Durability::Power)?;
            self.saved = memory.clone();
        }
        Ok(())
    }

    /// Health must be published even when it cannot be saved. The next call tries again.
    pub fn save_or_note(&mut self, memory: &Memory) {
        self.write_error = self.save(memory).err().map(|failure| failure.message);
    }

    pub fn is_behind(&self) -> bool {
        self.write_error.is_some()
    }

    pub fn problems(&self) -> impl Iterator<Item = &String> {
        self.damage.iter().chain(&self.write_error)
    }
}
