//! The ledger's files. A grant is saved before it is acknowledged, so it survives any kill. The
//! files are not synced to the disk, because no lease outlives the boot.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use devagent_catalog::Problem;

use crate::base::failure::{Code, Failure, Result};
use crate::base::journal::{self, Edits, Journal, journal_path};
use crate::base::versioned::{self, RECOVERY, Unreadable};
use crate::base::{files, process};
use crate::leases::copy::LedgerCopy;
use crate::leases::format::{self, Stored};
use crate::leases::ledger::change::Change;
use crate::leases::ledger::state::Ledger;
use crate::protocol::events::Event;

const FILE: &str = "ledger.json";
/// How long a repair of the files is reported, so that a scrape of the metrics sees it.
const REPAIR_NOTICE: Duration = Duration::from_secs(120);
/// The most that is read of a file that a user has written.
const USERS_FILE_LIMIT: u64 = 16 << 20;
/// A reader that has no lock may meet a write, which looks like damage. It tries this often.
const UNLOCKED_TRIES: usize = 3;

pub struct Store {
    path: PathBuf,
    copy: LedgerCopy,
    boot: String,
    may_write: bool,
    /// No agent has run since the boot, so whatever the files hold is over.
    pub is_first_of_boot: bool,
    /// `None` until the ledger is loaded.
    journal: Option<Journal>,
    /// What is in force though it could not be saved.
    unsaved: Edits,
    write_error: Option<Failure>,
    copy_error: Option<Failure>,
    last_repair: Option<Repair>,
}

/// The files were damaged or removed, and have been written again with no loss.
struct Repair {
    cause: String,
    time: Instant,
}

impl Repair {
    fn now(cause: String) -> Self {
        Self {
            cause,
            time: Instant::now(),
        }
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
            last_repair: None,
        }
    }

    /// A store that changes no file, and so needs no lock.
    pub fn read_only(self) -> Self {
        Self {
            may_write: false,
            ..self
        }
    }

    pub fn exists_in(folder: &Path) -> bool {
        folder.join(FILE).exists()
    }

    fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Returns the ledger, and the ends of an earlier boot's leases. If neither the ledger nor its
    /// copy can be read, the files stay where they are and stop all leasing, since they may list
    /// devices that are in use.
    pub fn load(&mut self) -> Result<(Ledger, Vec<Event>)> {
        if !self.may_write {
            for _ in 1..UNLOCKED_TRIES {
                if let Ok(loaded) = self.load_once() {
                    return Ok(loaded);
                }
            }
        }
        self.load_once()
    }

    fn load_once(&mut self) -> Result<(Ledger, Vec<Event>)> {
        let original = match find(&self.path, &self.boot, files::read) {
            Found::Current(Stored {
                journal, ledger, ..
            }) => {
                self.journal = Some(journal);
                return Ok((ledger, Vec::new()));
            }
            Found::Unreadable(problem @ Unreadable::Newer { .. }) => {
                return Err(self.unusable(&problem));
            }
            other => other,
        };

        match self.find_copy() {
            Found::Current(copy) => Ok((self.restore(copy)?, Vec::new())),
            copy => Ok((Ledger::default(), self.start_empty(original, &copy)?)),
        }
    }

    fn find_copy(&self) -> Found {
        if self.copy.is_in_shared_folder() {
            find_public_copy(self.copy.path(), process::own_uid(), &self.boot)
        } else {
            find(self.copy.path(), &self.boot, files::read)
        }
    }

    /// Starts an empty ledger where neither the original nor the copy is current, unless one of
    /// them may hold leases of this boot. Returns the ends of an earlier boot's leases.
    fn start_empty(&mut self, original: Found, copy: &Found) -> Result<Vec<Event>> {
        let may_hold_leases = !self.is_first_of_boot && !matches!(copy, Found::OfEarlierBoot(_));
        let mut events = Vec::new();
        match original {
            Found::OfEarlierBoot(Some(ledger)) => events = ledger.end_by_reboot(),
            Found::Unreadable(problem) if may_hold_leases => return Err(self.unusable(&problem)),
            Found::Nothing => {
                if let Found::Unreadable(problem) = copy
                    && may_hold_leases
                    && !self.copy.is_in_shared_folder()
                {
                    return Err(self.unusable(problem));
                }
            }
            _ => {
                self.set_aside(&self.path)?;
            }
        }

        self.journal = Some(format::empty(self.path.clone(), &self.boot));
        Ok(events)
    }

    fn unusable(&self, problem: &Unreadable) -> Failure {
        let advice = if self.copy.is_in_shared_folder() {
            RECOVERY.replace("root", "its user")
        } else {
            RECOVERY.to_owned()
        };
        Code::Failed.because(format!(
            "cannot use the ledger {}: {problem}. It may list devices that are in use, so nothing \
             is leased; {advice}",
            self.path.display()
        ))
    }

    /// Replaces a damaged ledger with its copy.
    fn restore(&mut self, copy: Stored) -> Result<Ledger> {
        let mut cause = format!("the ledger {} was damaged", self.path.display());
        if let Some(kept) = self.set_aside(&self.path)?.first() {
            cause += &format!(", and is kept as {}", kept.display());
        }
        self.last_repair = Some(Repair::now(cause));

        // The copy is written anew only after this, so that one of the two is always whole.
        let mut journal = Journal::new(self.path.clone(), copy.journal.entries().clone());
        if self.may_write {
            self.write_error = journal.write(&Edits::new()).err();
        }
        self.journal = Some(journal);
        Ok(copy.ledger)
    }

    /// Renames a ledger's files. Returns the names under which they are kept.
    fn set_aside(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let mut kept = Vec::new();
        if self.may_write {
            for file in [path, &journal_path(path)] {
                if let Some(new_name) = versioned::set_aside(file)? {
                    kept.push(new_name);
                }
            }
        }
        Ok(kept)
    }

    /// Gives up the ledger and its copy, and with them their leases. Returns the names under which
    /// the files are kept.
    pub fn abandon(&mut self) -> Result<Vec<PathBuf>> {
        self.journal = None;
        self.copy.invalidate();

        let mut kept = self.set_aside(&self.path)?;
        kept.extend(self.set_aside(self.copy.path())?);
        Ok(kept)
    }

    /// Saves changes that must not take effect unless they are saved.
    pub fn save(&mut self, changes: &[Change]) -> Result<()> {
        if !self.may_write {
            return Ok(());
        }
        if self.journal.as_ref().is_some_and(Journal::has_vanished) {
            self.last_repair = Some(Repair::now(format!(
                "the ledger vanished from the state folder {} while the agent was running",
                self.folder().display()
            )));
        }

        let edits = self.pending_edits(changes);
        let Some(journal) = &mut self.journal else {
            return Ok(());
        };
        if let Err(failure) = journal.write(&edits) {
            self.write_error = Some(failure.clone());
            return Err(failure);
        }

        self.write_error = None;
        self.unsaved.clear();
        self.copy_error = self.copy.update(journal, &edits).err();
        Ok(())
    }

    /// Saves changes that have taken effect. If that fails, the next save includes them.
    pub fn save_or_defer(&mut self, changes: &[Change]) {
        if !changes.is_empty() && self.save(changes).is_err() {
            self.unsaved = self.pending_edits(changes);
        }
    }

    /// The unsaved edits and those for `changes`, less the removals of entries that were never
    /// saved.
    fn pending_edits(&self, changes: &[Change]) -> Edits {
        let mut edits = self.unsaved.clone();
        edits.extend(format::edits(changes));
        edits.retain(|key, value| value.is_some() || self.has_saved(key));
        edits
    }

    fn has_saved(&self, key: &str) -> bool {
        self.journal
            .as_ref()
            .is_some_and(|journal| journal.entries().contains_key(key))
    }

    /// Why the last write failed, if it did.
    pub fn write_error(&self) -> Option<&Failure> {
        self.write_error.as_ref()
    }

    /// Why the copy lacks the last write, if it does.
    pub fn copy_error(&self) -> Option<&Failure> {
        self.copy_error.as_ref()
    }

    /// A value that differs once another process has written.
    pub fn stamp(&self) -> Option<[u64; 2]> {
        self.journal.as_ref()?.stamp()
    }

    /// Catches up with what could not be saved, and says what is wrong with the state folder.
    pub fn check(&mut self, copy_mode: u32) -> Vec<Problem> {
        let mut problems = Vec::new();
        if let Err(failure) = self.catch_up(copy_mode) {
            problems.push(Problem::of_agent(
                failure.message,
                "make room there; a lease that cannot be saved is refused, but `release` still \
                 works",
            ));
        }

        if let Some(repair) = &self.last_repair
            && repair.time.elapsed() <= REPAIR_NOTICE
        {
            problems.push(Problem::of_agent(
                &repair.cause,
                "find what did that; the agent has written its state again, and no lease is lost",
            ));
        }
        problems
    }

    /// Writes what is unsaved. It also fails if the disk is full, since a later write then may.
    fn catch_up(&mut self, copy_mode: u32) -> Result<()> {
        let is_full = rustix::fs::statvfs(self.folder())
            .is_ok_and(|disk| disk.f_blocks > 0 && disk.f_bavail == 0);

        // The save is tried even if the mode cannot be set.
        let mode_result = self.copy.set_mode(copy_mode);
        let save_result = self.save(&[]);
        mode_result?;
        save_result?;

        if let Some(failure) = &self.copy_error {
            return Err(failure.clone());
        }
        if is_full {
            let folder = self.folder().display();
            return Err(
                Code::Failed.because(format!("the disk of the state folder {folder} is full"))
            );
        }
        Ok(())
    }

    /// Removes a user's ledger once nothing is left in it.
    pub fn remove(self) -> Result<()> {
        files::remove(self.copy.path())?;
        files::remove(&journal_path(&self.path))?;
        files::remove(&self.path)
    }
}

/// What is found at the place of a ledger.
enum Found {
    Nothing,
    Current(Stored),
    /// A ledger of an earlier boot, with its content if that can be read. A loss of power can cut a
    /// file short, but it ends the file's leases too.
    OfEarlierBoot(Option<Ledger>),
    Unreadable(Unreadable),
}

/// Looks for a ledger at `path`. `read` gives a file's content, or `None` if there is no such file.
fn find(path: &Path, boot: &str, read: impl Fn(&Path) -> Result<Option<Vec<u8>>>) -> Found {
    // The journal is read first. If both files are replaced in between, the newer base has all of
    // it.
    let lines = read(&journal_path(path));
    let base = read(path);

    let decoded = match (&base, &lines) {
        (Ok(Some(base)), Ok(lines)) => {
            format::decode(path.to_owned(), base, lines.as_deref().unwrap_or_default())
        }
        (Ok(None), Ok(Some(lines))) if journal::has_edits(lines) => {
            Err(Unreadable::Journal("is there without it"))
        }
        (Ok(None), Ok(_)) => return Found::Nothing,
        (Err(failure), _) | (_, Err(failure)) => Err(failure.clone().into()),
    };

    match decoded {
        Ok(stored) if stored.boot == boot => Found::Current(stored),
        Ok(stored) => Found::OfEarlierBoot(Some(stored.ledger)),
        Err(_) if is_of_earlier_boot(path, &base, boot) => Found::OfEarlierBoot(None),
        Err(problem) => Found::Unreadable(problem),
    }
}

/// Dates a damaged ledger by the boot that its base names, or else by the age of its files.
fn is_of_earlier_boot(path: &Path, base: &Result<Option<Vec<u8>>>, boot: &str) -> bool {
    if let Ok(Some(base)) = base
        && let Some(its_boot) = format::boot_of(base)
    {
        return its_boot != boot;
    }
    [path, &journal_path(path)]
        .iter()
        .all(|file| is_older_than_boot(file) || !file.exists())
}

fn is_older_than_boot(path: &Path) -> bool {
    let Ok(modified) = path.metadata().and_then(|file| file.modified()) else {
        return false;
    };
    modified.elapsed().is_ok_and(|age| age > process::uptime())
}

fn find_private_ledger(path: &Path, uid: u32, boot: &str) -> Found {
    find(path, boot, |file| {
        files::read_users_file(file, uid, USERS_FILE_LIMIT)
    })
}

fn find_public_copy(path: &Path, uid: u32, boot: &str) -> Found {
    find(path, boot, |file| {
        // A public copy has no journal, and anyone could make a file of that name.
        if file != path {
            return Ok(None);
        }
        files::read_users_file(file, uid, USERS_FILE_LIMIT)
    })
}

/// The ledger that a user keeps in `folder`, or else its public copy at `copy`, if either is of
/// this boot.
pub fn read_users_ledger(
    folder: Option<&Path>,
    copy: &Path,
    uid: u32,
    boot: &str,
) -> Result<Option<Ledger>> {
    let mut private = Ok(None);
    if let Some(folder) = folder {
        let path = folder.join(FILE);
        private = current_ledger(find_private_ledger(&path, uid, boot), &path);
    }
    if let Ok(Some(_)) = private {
        return private;
    }

    match current_ledger(find_public_copy(copy, uid, boot), copy) {
        Ok(Some(ledger)) => Ok(Some(ledger)),
        // If both are damaged, the failure names the ledger itself.
        public => private.and(public),
    }
}

fn current_ledger(found: Found, path: &Path) -> Result<Option<Ledger>> {
    match found {
        Found::Current(stored) => Ok(Some(stored.ledger)),
        Found::Nothing | Found::OfEarlierBoot(_) => Ok(None),
        Found::Unreadable(problem) => Err(Code::Failed.because(format!(
            "cannot use the ledger {}: {problem}",
            path.display()
        ))),
    }
}
