//! `devices.json` in the state folder, and the copy that stands in for it when it is damaged.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::base::failure::{Code, Result};
use crate::base::files::{self, Durability};
use crate::base::versioned::{self, Leftovers, RECOVERY, Unreadable};
use crate::health::migration;
use crate::health::saved::SavedHealth;

const VERSION: u32 = 2;

pub struct Store {
    path: PathBuf,
    copy: PathBuf,
    /// What both files hold. `None` if they are to be written again.
    saved: Option<SavedHealth>,
    /// The stamps of the two files when they were last read or written.
    stamps: [Option<Stamp>; 2],
    leftovers: Leftovers,
    /// Those of the two files that cannot be read.
    damaged: Vec<PathBuf>,
    /// Why the cordons and faults are unknown. Nothing is written meanwhile, so that a restart
    /// finds the same damage.
    loss: Option<String>,
    write_error: Option<String>,
}

#[derive(Default)]
struct Content {
    health: SavedHealth,
    leftovers: Leftovers,
}

/// What shows that a file has been written.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    length: u64,
    modified: SystemTime,
}

impl Store {
    /// Reads the saved health. It changes no file.
    pub fn open(state_dir: &Path) -> Result<(Self, SavedHealth)> {
        let mut store = Self {
            path: state_dir.join("devices.json"),
            copy: state_dir.join("devices.copy.json"),
            saved: None,
            stamps: [None; 2],
            leftovers: Leftovers::default(),
            damaged: Vec::new(),
            loss: None,
            write_error: None,
        };
        store.stamps = store.current_stamps();

        let content = store.load()?;
        store.leftovers = content.leftovers;
        Ok((store, content.health))
    }

    /// Reads both files, and notes which of them are damaged, and whether their content is lost.
    fn load(&mut self) -> Result<Content> {
        let original = read(&self.path);
        let copy = read(&self.copy);
        if original.is_err() {
            self.damaged.push(self.path.clone());
        }
        if copy.is_err() {
            self.damaged.push(self.copy.clone());
        }

        let path = self.path.display();
        match (original, copy) {
            (Err(problem @ Unreadable::Newer { .. }), _) => {
                Err(Code::Failed.because(format!("cannot use {path}: {problem}")))
            }
            (Ok(Some(mut original)), Ok(Some(copy))) => {
                if original.health == copy.health {
                    self.saved = Some(original.health.clone());
                }
                merge_copy(&mut original.health, copy.health);
                Ok(original)
            }
            (Ok(Some(content)), _) | (_, Ok(Some(content))) => Ok(content),
            (Ok(None), Ok(None)) => Ok(Content::default()),
            (Err(problem), _) | (_, Err(problem)) => {
                self.loss = Some(format!(
                    "cannot use {path}: {problem}. It has the cordons and faults, so no device is \
                     handed out; {RECOVERY}"
                ));
                Ok(Content::default())
            }
        }
    }

    /// Why no device may be handed out.
    pub fn loss(&self) -> Option<&String> {
        self.loss.as_ref()
    }

    /// Goes on without what was lost. Returns the names under which the damaged files are kept.
    pub fn recover(&mut self) -> Result<Vec<PathBuf>> {
        let mut kept = Vec::new();
        for path in &self.damaged {
            if let Some(name) = versioned::set_aside(path)? {
                kept.push(name);
            }
        }
        self.damaged.clear();
        self.loss = None;
        Ok(kept)
    }

    pub fn save(&mut self, health: &SavedHealth) -> Result<()> {
        if let Some(loss) = &self.loss {
            return Err(Code::Failed.because(loss));
        }
        if self.saved.as_ref() == Some(health) && !self.was_changed() {
            return Ok(());
        }

        for kept in self.recover()? {
            tracing::warn!(
                "a damaged file is kept as {}; nothing is lost, since it had a copy",
                kept.display()
            );
        }

        let content = versioned::encode(health, VERSION, &self.leftovers);
        // If a write fails, the next save must write both files again.
        self.saved = None;
        for path in [&self.path, &self.copy] {
            files::replace(path, &content, 0o644, Durability::Power)?;
        }
        self.saved = Some(health.clone());
        self.stamps = self.current_stamps();
        Ok(())
    }

    /// Keeps a failure for [`Self::problem`], since health must be published even when it cannot be
    /// saved. The next call tries again.
    pub fn save_or_note(&mut self, health: &SavedHealth) {
        self.write_error = match self.save(health) {
            Ok(()) => None,
            Err(failure) => Some(failure.message),
        };
    }

    /// Whether the files have to be written again.
    pub fn needs_save(&self) -> bool {
        self.write_error.is_some() || self.was_changed()
    }

    /// Whether something else has written or removed one of the files.
    fn was_changed(&self) -> bool {
        self.current_stamps() != self.stamps
    }

    fn current_stamps(&self) -> [Option<Stamp>; 2] {
        [stamp(&self.path), stamp(&self.copy)]
    }

    /// Why the last [`Self::save_or_note`] has failed.
    pub fn problem(&self) -> Option<&String> {
        self.write_error.as_ref()
    }

    pub fn is_of_this_boot(health: &SavedHealth, boot: &str) -> bool {
        health.boot == boot
    }

    /// Whether an agent has saved `health` in a boot before this one, and none has saved it since.
    pub fn is_of_earlier_boot(health: &SavedHealth, boot: &str) -> bool {
        !health.boot.is_empty() && health.boot != boot
    }
}

/// `None` if there is no such file.
fn read(path: &Path) -> Result<Option<Content>, Unreadable> {
    let Some(bytes) = files::read(path)? else {
        return Ok(None);
    };
    if versioned::version_of(&bytes, VERSION)? == 1 {
        let mut file = serde_json::from_slice(&bytes)?;
        migration::from_version_1(&mut file);
        return Ok(Some(Content {
            health: serde_json::from_value(file)?,
            leftovers: Leftovers::default(),
        }));
    }

    let (health, leftovers) = versioned::decode(&bytes, VERSION)?;
    Ok(Some(Content { health, leftovers }))
}

/// `None` if there is no such file, or if it cannot be reached.
fn stamp(path: &Path) -> Option<Stamp> {
    let metadata = path.metadata().ok()?;
    Some(Stamp {
        length: metadata.len(),
        modified: metadata.modified().ok()?,
    })
}

/// Two readable files differ after a kill, or if one was changed. A device that either of them
/// keeps out of service stays out.
fn merge_copy(health: &mut SavedHealth, copy: SavedHealth) {
    health.cordons.merge(copy.cordons);
    for (card, fence) in copy.fences {
        health.fences.entry(card).or_insert(fence);
    }
    for (slot, card) in copy.cards.in_slots {
        let own = health.cards.in_slots.entry(slot).or_default();
        if own.past.is_clean() && !card.past.is_clean() {
            *own = card;
        }
    }
    if copy.boot == health.boot {
        for (device, record) in copy.records {
            health.records.entry(device).or_insert(record);
        }
    }
}
