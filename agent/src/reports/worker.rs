//! The short-lived process that changes the shared folder. A file server that hangs can keep a
//! process from ever ending, and that must be neither the agent nor Slurm's epilog.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use devagent_catalog::Problem;
use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

use crate::base::failure::{Code, Result, cannot};
use crate::base::program::{self, ProgramError};
use crate::base::versioned;
use crate::reports::file::Report;
use crate::reports::folder::Folder;
use crate::reports::layout::EXTENSION;
use crate::reports::removal;
pub use crate::reports::removal::interval as removal_interval;
use crate::reports::spool::make_folder;
use crate::reports::writer::{WriteError, Writer, failed_in};

pub const COMMAND: &str = "internal-reports";
/// After this long, a delivery leaves the rest of the spool to the next one.
const DELIVERY_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// The shared folder.
    pub folder: PathBuf,
    pub task: Task,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Task {
    /// Moves the spool's reports to the folder. If there are none, tries whether that would work.
    Deliver {
        spool: PathBuf,
        is_private: bool,
    },
    RemoveOlderThan(Duration),
    /// Looks at the folder's mode, and tries a write if asked to.
    Inspect {
        with_write: bool,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub trouble: Option<Trouble>,
    /// Reports are still in the spool.
    pub is_unfinished: bool,
    /// The shared folder's, after [`Task::Inspect`].
    pub mode: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Trouble {
    pub message: String,
    pub next_step: String,
}

impl From<Trouble> for Problem {
    fn from(trouble: Trouble) -> Self {
        Self::of_agent(trouble.message, trouble.next_step)
    }
}

impl Order {
    /// Has a new process carry the order out.
    pub fn send(&self, timeout: Duration) -> Outcome {
        let trouble = match self.run_process(timeout) {
            Ok(outcome) => return outcome,
            Err(ProgramError::TimedOut(_)) => no_answer(&self.folder),
            Err(error) => Trouble {
                message: format!("cannot run the process that writes the job reports: {error}"),
                next_step: "the agent keeps trying".to_owned(),
            },
        };
        Outcome::stopped_by(trouble)
    }

    fn run_process(&self, timeout: Duration) -> Result<Outcome, ProgramError> {
        let order = serde_json::to_string(self).map_err(std::io::Error::from)?;
        let answer = program::stdout_of(program::own().args([COMMAND, &order]), timeout)?;
        Ok(serde_json::from_slice(&answer).map_err(std::io::Error::from)?)
    }

    /// What that process does. An error is one of the node's own.
    pub fn carry_out(order: &str) -> Result<Outcome> {
        let order: Self =
            serde_json::from_str(order).map_err(|error| Code::Usage.because(error))?;
        rustix::process::umask(Mode::from(0o022));

        let folder = &order.folder;
        let result = match order.task {
            Task::Deliver { spool, is_private } => return deliver(&spool, folder, is_private),
            Task::RemoveOlderThan(keep) => Writer::open(folder)
                .and_then(|writer| removal::remove_old(&writer, keep))
                .map(|()| Outcome::default()),
            Task::Inspect { with_write } => inspect(folder, with_write),
        };
        Ok(result.unwrap_or_else(|error| Outcome::stopped_by(explain(&error, folder))))
    }
}

impl Outcome {
    fn stopped_by(trouble: Trouble) -> Self {
        Self {
            trouble: Some(trouble),
            is_unfinished: true,
            mode: None,
        }
    }
}

fn inspect(path: &Path, with_write: bool) -> Result<Outcome, WriteError> {
    if with_write {
        Writer::open(path)?.probe()?;
    }
    let status = Folder::open(path).and_then(|folder| folder.status());
    Ok(Outcome {
        mode: Some(status.map_err(failed_in(path))?.st_mode),
        ..Outcome::default()
    })
}

pub(super) fn deliver(spool: &Path, folder: &Path, is_private: bool) -> Result<Outcome> {
    make_folder(spool)?;
    // The lock lasts as long as the process, so those that hang do not pile up.
    let lock = File::open(spool).map_err(cannot("open", spool))?;
    if lock.try_lock().is_err() {
        return Ok(Outcome::stopped_by(no_answer(folder)));
    }

    let mut waiting = Vec::new();
    let source = Folder::open(spool).map_err(cannot("open", spool))?;
    for entry in source.list().map_err(cannot("list", spool))? {
        if entry.name.ends_with(EXTENSION) {
            waiting.push(entry.name);
        }
    }

    let writer = match open_writer(folder, waiting.is_empty(), is_private) {
        Ok(writer) => writer,
        Err(error) => return Ok(Outcome::stopped_by(explain(&error, folder))),
    };
    let start = Instant::now();
    let mut outcome = Outcome::default();
    for name in waiting {
        if start.elapsed() > DELIVERY_TIME {
            outcome.is_unfinished = true;
            break;
        }
        if deliver_one(&source, &name, &writer, is_private, &mut outcome)? == Next::Stop {
            break;
        }
    }
    Ok(outcome)
}

fn open_writer(folder: &Path, is_trial: bool, is_private: bool) -> Result<Writer, WriteError> {
    let writer = Writer::open(folder)?;
    if is_trial {
        writer.probe()?;
    }
    if is_trial && is_private {
        writer.probe_acl()?;
    }
    Ok(writer)
}

#[derive(PartialEq)]
enum Next {
    Continue,
    /// The other reports would fail in the same way.
    Stop,
}

fn deliver_one(
    spool: &Folder,
    name: &str,
    writer: &Writer,
    is_private: bool,
    outcome: &mut Outcome,
) -> Result<Next> {
    let path = spool.path.join(name);
    let mut content = Vec::new();
    if let Err(error) = spool.read(name, &mut content) {
        outcome.is_unfinished = true;
        outcome.trouble = Some(Trouble {
            message: format!("cannot read the report {}: {error}", path.display()),
            next_step: "mend or remove it; the other reports are delivered".to_owned(),
        });
        return Ok(Next::Continue);
    }
    let part = match Report::verify(&mut content).and_then(|report| report.part()) {
        Ok(part) => part,
        Err(defect) => {
            versioned::set_aside(&path)?;
            outcome.trouble = Some(Trouble {
                message: format!("the report {} is set aside: {defect}", path.display()),
                next_step: "the node's history still has that job".to_owned(),
            });
            return Ok(Next::Continue);
        }
    };

    if let Err(error) = writer.write(&part, &content, is_private) {
        outcome.trouble = Some(explain(&error, &writer.top.path));
        if !matches!(error, WriteError::NoAcl(_)) {
            outcome.is_unfinished = true;
            return Ok(next_after(&error));
        }
    }
    spool.remove(name).map_err(cannot("remove", &path))?;
    Ok(Next::Continue)
}

fn next_after(error: &WriteError) -> Next {
    let WriteError::Io { cause, .. } = error else {
        return Next::Continue;
    };
    match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::ReadOnlyFilesystem => {
            Next::Stop
        }
        _ => Next::Continue,
    }
}

fn no_answer(folder: &Path) -> Trouble {
    Trouble {
        message: format!(
            "the job reports' folder {} does not answer",
            folder.display()
        ),
        next_step: "check its file server; the reports wait on this node meanwhile".to_owned(),
    }
}

fn explain(error: &WriteError, folder: &Path) -> Trouble {
    let folder = folder.display();
    let next_step = match error {
        WriteError::Io { cause, .. } => match cause.kind() {
            ErrorKind::NotFound => format!("mount it, or make it with `install -d {folder}`"),
            ErrorKind::PermissionDenied => format!(
                "with root_squash, give the folder to the user whom root becomes, by `chown \
                 nobody` on the file server; or export {folder} with no_root_squash"
            ),
            ErrorKind::ReadOnlyFilesystem => format!(
                "mount it for writing; if it is in /home or /usr, add ReadWritePaths={folder} \
                 with `systemctl edit devagent`"
            ),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
                "make room there, or set jobs.keep; the reports wait on this node meanwhile"
                    .to_owned()
            }
            _ => "mend that; the reports wait on this node meanwhile".to_owned(),
        },
        WriteError::Foreign { .. } => {
            "remove it, or give it to root; with root_squash, to the user whom root becomes"
                .to_owned()
        }
        WriteError::TooOpen { .. } => {
            "take the others' rights away with `chmod go-w`, or with `chmod 700` if it is private"
                .to_owned()
        }
        WriteError::NoAcl(_) => format!(
            "turn on POSIX or NFSv4 ACLs for {folder}; until then only root reads the reports"
        ),
    };
    Trouble {
        message: format!("job reports: {error}"),
        next_step,
    }
}
