//! The ledger's files. A grant is saved before it is acknowledged, so it survives any kill. The files are not synced to
//! the disk, because no lease outlives the boot.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::base::failure::{Code, Failure, Result};
use crate::base::journal::{self, Edits, Journal, journal_path};
use crate::base::versioned::{self, RECOVERY, Unreadable};
use crate::base::{files, process};
use crate::leases::copy::LedgerCopy;
use crate::leases::format::{self, Stored};
use crate::leases::ledger::change::Change;
use crate::leases::ledger::state::Ledger;
use crate::protocol::events::Event;
use devagent_catalog::Problem;

const FILE: &str = "ledger.json";
/// How long it is reported that the files were lost, so that a scrape of the metrics sees it.
const MISHAP_NOTICE: Duration = Duration::from_secs(120);
/// The most that is read of a file that a user has written.
const USERS_FILE_LIMIT: u64 = 16 << 20;
/// A reader that has no lock may meet a write, which looks like damage.
const UNLOCKED_TRIES: usize = 3;

pub struct Store {
    path: PathBuf,
    copy: LedgerCopy,
    boot: String,
    may_write: bool,
    /// No agent has run since the boot, so whatever the files hold is over.
    pub is_first_of_boot: bool,
    /// `None` until it is loaded.
    journal: Option<Journal>,
    /// What is in force though it could not be saved.
    unsaved: Edits,
    write_error: Option<Failure>,
    copy_error: Option<Failure>,
    /// What has last happened to the files with no loss, and when.
    mishap: Option<(Instant, String)>,
}

/// What is found at the place of a ledger.
enum Found {
    Nothing,
    Current(Stored),
    /// With what can be read of it. A loss of power can cut a file short, and ends its leases too.
    OfEarlierBoot(Option<Ledger>),
    Unreadable(Unreadable),
}

fn is_older_than_boot(path: &Path) -> bool {
    let age = path.metadata().and_then(|file| file.modified()).map(|modified| modified.elapsed().unwrap_or_default());
    age.is_ok_and(|age| age > process::uptime())
}

/// `read` gives a file's content.
fn find(path: &Path, boot: &str, read: impl Fn(&Path) -> Result<Option<Vec<u8>>>) -> Found {
    let journal = journal_path(path);
    let lines = read(&journal);
    let base = read(path);
    let its_boot = base.as_ref().ok().and_then(|base| format::boot_of(base.as_ref()?));
    let decoded = match (base, lines) {
        (Ok(Some(base)), Ok(lines)) => format::decode(path.to_owned(), &base, &lines.unwrap_or_default()),
        (Ok(None), Ok(Some(lines))) if journal::has_edits(&lines) => Err(Unreadable::Journal("is there without it")),
        (Ok(None), Ok(_)) => return Found::Nothing,
        (Err(failure), _) | (_, Err(failure)) => Err(failure.into()),
    };

    let is_old = || [path, &journal].iter().all(|file| is_older_than_boot(file) || !file.exists());
    match decoded {
        Ok(stored) if stored.boot == boot => Found::Current(stored),
        Ok(stored) => Found::OfEarlierBoot(Some(stored.ledger)),
        Err(_) if its_boot.as_ref().map_or_else(is_old, |its_boot| its_boot != boot) => Found::OfEarlierBoot(None),
        Err(problem) => Found::Unreadable(problem),
    }
}

impl Store {
    pub fn new(folder: &Path, copy: LedgerCopy, boot: String) -> Self {
        Self {
            path: folder.join(FILE),
            copy,
            boot,
            may_write: true,
            is_first_of_boot: false,
            journal: None,
            unsaved: Edits::new(),
            write_error: None,
            copy_error: None,
            mishap: None,
        }
    }

    /// Reading needs no lock.
    pub fn read_only(self) -> Self {
        Self { may_write: false, ..self }
    }

    pub fn exists_in(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    /// The ledger, and the ends of an earlier boot's leases. If neither it nor its copy can be read, the files stay where
    /// they are and stop all leasing, since they may list devices that are in use.
    pub fn load(&mut self) -> Result<(Ledger, Vec<Event>)> {
        let mut result = self.load_once();
        for _ in 1..UNLOCKED_TRIES {
            if result.is_err() && !self.may_write {
                result = self.load_once();
            }
        }
        result
    }

    fn load_once(&mut self) -> Result<(Ledger, Vec<Event>)> {
        let original = match find(&self.path, &self.boot, files::read) {
            Found::Current(Stored { journal, ledger, .. }) => {
                self.journal = Some(journal);
                return Ok((ledger, Vec::new()));
            }
            Found::Unreadable(problem @ Unreadable::Newer { .. }) => return Err(self.unusable(&problem)),
            other => other,
        };

        let copy = self.find_copy();
        let is_over = self.is_first_of_boot || matches!(copy, Found::OfEarlierBoot(_));
        let mut events = Vec::new();
        match (original, copy) {
            (_, Found::Current(stored)) => return self.restore(stored).map(|ledger| (ledger, events)),
            (Found::OfEarlierBoot(Some(ledger)), _) => events = ledger.end_by_reboot(),
            (Found::Unreadable(problem), _) if !is_over => return Err(self.unusable(&problem)),
            (Found::Nothing, Found::Unreadable(problem)) if !is_over && !self.copy.is_in_shared_folder() => {
                return Err(self.unusable(&problem));
            }
            (Found::Nothing, _) => {}
            _ => drop(self.set_aside(&self.path)?),
        }
        self.journal = Some(format::empty(self.path.clone(), &self.boot));
        Ok((Ledger::default(), events))
    }

    fn find_copy(&self) -> Found {
        if self.copy.is_in_shared_folder() {
            return find_users(self.copy.path(), process::own_uid(), &self.boot);
        }
        find(self.copy.path(), &self.boot, files::read)
    }

    fn unusable(&self, problem: &Unreadable) -> Failure {
        let effect = "It may list devices that are in use, so nothing is leased";
        let advice =
            if self.copy.is_in_shared_folder() { RECOVERY.replace("root", "its user") } else { RECOVERY.to_owned() };
        Code::Failed.because(format!("cannot use the ledger {}: {problem}. {effect}; {advice}", self.path.display()))
    }

    fn restore(&mut self, copy: Stored) -> Result<Ledger> {
        let kept = self.set_aside(&self.path)?;
        let kept = kept.first().map(|path| format!(", and is kept as {}", path.display())).unwrap_or_default();
        self.mishap = Some((Instant::now(), format!("the ledger {} was damaged{kept}", self.path.display())));
        self.journal = Some(Journal::new(self.path.clone(), copy.journal.entries().clone()));
        // The copy is written anew only after this, so that one of the two is always whole.
        if self.may_write {
            self.write_error = self.journal.as_mut().and_then(|journal| journal.write(&Edits::new()).err());
        }
        Ok(copy.ledger)
    }

    /// Returns the names under which a ledger's files are kept.
    fn set_aside(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let mut kept = Vec::new();
        if self.may_write {
            kept.extend(versioned::set_aside(path)?);
            kept.extend(versioned::set_aside(&journal_path(path))?);
        }
        Ok(kept)
    }

    /// Gives up the ledger and its copy, and with them their leases. Returns the names under which they are kept.
    pub fn abandon(&mut self) -> Result<Vec<PathBuf>> {
        self.journal = None;
        self.copy.start_afresh();
        Ok([self.set_aside(&self.path)?, self.set_aside(self.copy.path())?].concat())
    }

    /// Saves changes that must not take effect otherwise.
    pub fn save(&mut self, changes: &[Change]) -> Result<()> {
        let Some(journal) = self.journal.as_mut().filter(|_| self.may_write) else { return Ok(()) };
        if journal.has_vanished() {
            let folder = self.path.parent().unwrap_or(&self.path).display();
            let what = format!("the ledger vanished from the state folder {folder} while the agent was running");
            self.mishap = Some((Instant::now(), what));
        }
        let mut edits = self.unsaved.clone();
        edits.extend(format::edits(changes));
        edits.retain(|key, value| value.is_some() || journal.entries().contains_key(key));
        self.write_error = journal.write(&edits).err();
        if let Some(failure) = &self.write_error {
            return Err(failure.clone());
        }
        self.unsaved.clear();
        self.copy_error = self.copy.follow(journal, &edits).err();
        Ok(())
    }

    /// Saves changes that have taken effect. If that fails, the next save includes them.
    pub fn save_or_defer(&mut self, changes: &[Change]) {
        if !changes.is_empty() && self.save(changes).is_err() {
            self.unsaved.extend(format::edits(changes));
            self.unsaved.retain(|key, value| {
                value.is_some() || self.journal.as_ref().is_some_and(|journal| journal.entries().contains_key(key))
            });
        }
    }

    /// Why the last write failed, if it did.
    pub fn write_error(&self) -> Option<&Failure> {
        self.write_error.as_ref()
    }

    /// Why the copy lacks the last write, if it does.
    pub fn copy_error(&self) -> Option<&Failure> {
        self.copy_error.as_ref()
    }

    /// Differs once another process has written.
    pub fn stamp(&self) -> Option<[u64; 2]> {
        self.journal.as_ref()?.stamp()
    }

    /// Catches up with what could not be saved, and says what is wrong with the state folder. `mode` is the copy's.
    pub fn check(&mut self, mode: u32) -> Vec<Problem> {
        let folder = self.path.parent().unwrap_or(&self.path).to_owned();
        let is_full = rustix::fs::statvfs(&folder).is_ok_and(|disk| disk.f_blocks > 0 && disk.f_bavail == 0);
        let failure = [self.copy.set_mode(mode).err(), self.save(&[]).err(), self.copy_error.clone()];
        let trouble = match failure.into_iter().flatten().next() {
            Some(failure) => Some(failure.message),
            None => is_full.then(|| format!("the disk of the state folder {} is full", folder.display())),
        };
        let unwritable = trouble.map(|message| {
            Problem::of_agent(
                message,
                "make room there; a lease that cannot be saved is refused, but `release` still works",
            )
        });

        self.mishap.take_if(|(since, _)| since.elapsed() > MISHAP_NOTICE);
        let mishap = self.mishap.as_ref().map(|(_, what)| {
            Problem::of_agent(what, "find what did that; the agent has written its state again, and no lease is lost")
        });
        unwritable.into_iter().chain(mishap).collect()
    }

    /// Removes a user's ledger once nothing is left in it.
    pub fn remove(self) -> Result<()> {
        [self.copy.path(), &journal_path(&self.path), &self.path].into_iter().try_for_each(files::remove)
    }
}

fn find_users(path: &Path, uid: u32, boot: &str) -> Found {
    let is_public = !path.ends_with(FILE);
    find(path, boot, |file| {
        // A public copy has no journal, and anyone could make a file of that name.
        if is_public && file != path {
            return Ok(None);
        }
        files::read_users_file(file, uid, USERS_FILE_LIMIT)
    })
}

/// The ledger that a user keeps in `folder`, or else its public copy at `copy`, if either is of this boot.
pub fn read_users_ledger(folder: Option<&Path>, copy: &Path, uid: u32, boot: &str) -> Result<Option<Ledger>> {
    let mut failure = None;
    for path in folder.map(|folder| folder.join(FILE)).into_iter().chain([copy.to_owned()]) {
        match find_users(&path, uid, boot) {
            Found::Current(stored) => return Ok(Some(stored.ledger)),
            Found::Unreadable(problem) => {
                failure.get_or_insert(
                    Code::Failed.because(format!("cannot use the ledger {}: {problem}", path.display())),
                );
            }
            Found::Nothing | Found::OfEarlierBoot(_) => {}
        }
    }
    failure.map_or(Ok(None), Err)
}
