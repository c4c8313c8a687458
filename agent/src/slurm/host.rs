//! The host that Slurm runs on: its processes, its clock, its device files and its programs.
//!
//! Slurm's config files are not part of this. A test writes those into a temporary folder.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use devagent_catalog::Barrier;

use crate::base::failure::{Code, Result};
use crate::base::process::{self, Process, Variables};
use crate::base::time::Moment;
use crate::base::{private_folder, program};

pub type Pids<'a> = Box<dyn Iterator<Item = u32> + 'a>;

/// What is asked about processes means the same as in [`process`].
pub trait Host: Send + Sync {
    fn now(&self) -> Moment;
    fn sleep(&self, time: Duration);

    fn own_pid(&self) -> u32;
    /// `None` if the processes cannot be listed.
    fn pids(&self) -> Option<Pids<'_>>;
    fn newest_pid(&self) -> Option<u32>;
    /// A process, its parent, and so on.
    fn lineage(&self, pid: u32) -> Pids<'_>;
    fn parent(&self, pid: u32) -> Option<u32>;
    fn name(&self, pid: u32) -> Option<String>;
    fn real_uid(&self, pid: u32) -> Option<u32>;
    fn executable(&self, pid: u32) -> Option<PathBuf>;
    /// Its arguments, or the title that it has put in their place.
    fn arguments(&self, pid: u32) -> Vec<String>;
    fn environment(&self, pid: u32) -> Option<Variables>;
    fn cgroups(&self, pid: u32) -> Vec<String>;

    fn process(&self, pid: u32) -> Option<Process>;
    fn is_alive(&self, process: Process) -> bool;
    fn started(&self, process: Process) -> SystemTime;

    fn has_device_file(&self, file: &str) -> bool;
    /// Whether a device cgroup denies this process a device file. A file that the host lacks is
    /// looked for under `root`.
    fn is_denied(&self, file: &str, root: Option<&Path>) -> bool;

    fn has_program(&self, path: &Path) -> bool;
    /// Fails only if the program cannot be started, or does not end in time.
    fn run(&self, command: &mut Command, timeout: Duration) -> Result<Output>;

    /// Makes the folder in which this user's commands remember the controller's answers.
    fn cache_folder(&self) -> Result<PathBuf>;
}

pub fn real() -> Arc<dyn Host> {
    Arc::new(RealHost)
}

pub struct RealHost;

impl Host for RealHost {
    fn now(&self) -> Moment {
        Moment::now()
    }

    fn sleep(&self, time: Duration) {
        thread::sleep(time);
    }

    fn own_pid(&self) -> u32 {
        std::process::id()
    }

    fn pids(&self) -> Option<Pids<'_>> {
        Some(Box::new(process::all()?))
    }

    fn newest_pid(&self) -> Option<u32> {
        process::newest()
    }

    fn lineage(&self, pid: u32) -> Pids<'_> {
        Box::new(process::lineage(pid))
    }

    fn parent(&self, pid: u32) -> Option<u32> {
        process::parent(pid)
    }

    fn name(&self, pid: u32) -> Option<String> {
        process::name(pid)
    }

    fn real_uid(&self, pid: u32) -> Option<u32> {
        process::uids(pid).first().copied()
    }

    fn executable(&self, pid: u32) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{pid}/exe")).ok()
    }

    fn arguments(&self, pid: u32) -> Vec<String> {
        process::arguments(pid)
    }

    fn environment(&self, pid: u32) -> Option<Variables> {
        process::environment(pid)
    }

    fn cgroups(&self, pid: u32) -> Vec<String> {
        process::cgroups(pid)
    }

    fn process(&self, pid: u32) -> Option<Process> {
        Process::of(pid)
    }

    fn is_alive(&self, process: Process) -> bool {
        process.is_alive()
    }

    fn started(&self, process: Process) -> SystemTime {
        process.started()
    }

    fn has_device_file(&self, file: &str) -> bool {
        Path::new(file).exists()
    }

    fn is_denied(&self, file: &str, root: Option<&Path>) -> bool {
        let barrier = match (Barrier::of(Path::new(file)), root) {
            (Some(Barrier::Absent), Some(root)) => Barrier::under(root, file),
            (barrier, _) => barrier,
        };
        barrier == Some(Barrier::Cgroup)
    }

    fn has_program(&self, path: &Path) -> bool {
        path.is_file()
    }

    fn run(&self, command: &mut Command, timeout: Duration) -> Result<Output> {
        program::run(command, timeout).map_err(|error| Code::Failed.because(error))
    }

    fn cache_folder(&self) -> Result<PathBuf> {
        private_folder::make("slurm")
    }
}
