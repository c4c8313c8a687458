//! `repairs.json` in the state folder.

use std::path::{Path, PathBuf};

use crate::base::failure::{Code, Result};
use crate::base::files::{self, Durability};
use crate::base::versioned::{self, Leftovers, Unreadable};
use crate::repair::state::Repairs;

const VERSION: u32 = 1;

pub struct Store {
    path: PathBuf,
    /// What the file holds.
    saved: Vec<u8>,
    leftovers: Leftovers,
}

impl Store {
    /// A damaged file is set aside. The fences and the faults are not in it, so they stay.
    pub fn open(state_dir: &Path) -> Result<(Self, Repairs)> {
        let mut store = Self {
            path: state_dir.join("repairs.json"),
            saved: Vec::new(),
            leftovers: Leftovers::default(),
        };
        let Some(bytes) = files::read(&store.path)? else {
            return Ok((store, Repairs::default()));
        };

        match versioned::decode(&bytes, VERSION) {
            Ok((repairs, leftovers)) => {
                store.saved = bytes;
                store.leftovers = leftovers;
                Ok((store, repairs))
            }
            Err(problem @ Unreadable::Newer { .. }) => {
                let path = store.path.display();
                Err(Code::Failed.because(format!("cannot use {path}: {problem}")))
            }
            Err(problem) => {
                // The file is replaced in one step, since an absent one means that all is known.
                let kept = store.path.with_added_extension("damaged");
                files::replace(&kept, &bytes, 0o600, Durability::Power)?;
                tracing::warn!("{} is kept, since {problem}", kept.display());

                let repairs = Repairs::after_loss();
                store.save(&repairs)?;
                Ok((store, repairs))
            }
        }
    }

    pub fn save(&mut self, repairs: &Repairs) -> Result<()> {
        let content = versioned::encode(repairs, VERSION, &self.leftovers);
        if content != self.saved {
            files::replace(&self.path, &content, 0o600, Durability::Power)?;
            self.saved = content;
        }
        Ok(())
    }
}
