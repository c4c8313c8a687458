//! Which device files the cgroup of another process denies it.
//!
//! Under cgroup v1, a cgroup that denies by default lists what it allows. One that allows by
//! default, as Slurm's does, lists nothing, so a child process joins it and tries the files. Under
//! cgroup v2 the rules are a BPF program, which the agent has no right to read.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use devagent_catalog::Barrier;
use itertools::Itertools;
use procfs_core::{FromRead, ProcessCGroups};
use rustix::fs::{Access, access, major, minor};

use crate::base::failure::{Result, cannot};
use crate::base::program;

/// The command of the child process, which calls [`try_files_in`].
pub const TRY_FILES: &str = "internal-try-files";
const HIERARCHY: &str = "/sys/fs/cgroup/devices";
const ALLOWS_BY_DEFAULT: &str = "a *:* rwm";
const TIMEOUT: Duration = Duration::from_secs(2);

/// A character device, as the agent finds it.
struct DeviceFile<'a> {
    /// Its path on the machine.
    name: &'a str,
    path: PathBuf,
    major: u32,
    minor: u32,
}

impl<'a> DeviceFile<'a> {
    /// A file that the host lacks is looked for under `root`.
    fn find(name: &'a str, root: Option<&Path>) -> Option<Self> {
        let mut path = PathBuf::from(name);
        if let Some(root) = root
            && !path.exists()
        {
            path = root.join(name.trim_start_matches('/'));
        }

        let metadata = path.metadata().ok()?;
        if !metadata.file_type().is_char_device() {
            return None;
        }
        Some(Self {
            name,
            path,
            major: major(metadata.rdev()),
            minor: minor(metadata.rdev()),
        })
    }

    /// Whether a rule such as `c 195:* rwm` lets a process read and write the file.
    fn is_allowed_by(&self, rule: &str) -> bool {
        let Some((kind, major, minor, rights)) = rule.split([' ', ':']).collect_tuple() else {
            return false;
        };
        matches!(kind, "a" | "c")
            && (major == "*" || major.parse() == Ok(self.major))
            && (minor == "*" || minor.parse() == Ok(self.minor))
            && rights.contains("rw")
    }
}

/// Those of the files that the process is denied. `None` if that cannot be learnt.
pub fn denied_to<'a>(
    pid: u32,
    names: impl Iterator<Item = &'a str>,
    root: Option<&Path>,
) -> Option<HashSet<String>> {
    let folder = folder_of(pid)?;
    let files = names
        .filter_map(|name| DeviceFile::find(name, root))
        .collect_vec();
    if files.is_empty() || folder == Path::new(HIERARCHY) {
        return Some(HashSet::new());
    }

    let rules = match fs::read_to_string(folder.join("devices.list")) {
        Ok(rules) => rules,
        Err(error) => {
            tracing::debug!("cannot read the rules of {folder:?}: {error}");
            return None;
        }
    };
    if rules.trim() == ALLOWS_BY_DEFAULT {
        return ask_child(&folder.join("tasks"), &files);
    }
    let denied = files
        .iter()
        .filter(|file| !rules.lines().any(|rule| file.is_allowed_by(rule)));
    Some(denied.map(|file| file.name.to_owned()).collect())
}

/// The process's cgroup in the v1 hierarchy of devices.
fn folder_of(pid: u32) -> Option<PathBuf> {
    let ProcessCGroups(cgroups) = ProcessCGroups::from_file(format!("/proc/{pid}/cgroup")).ok()?;
    let cgroup = cgroups
        .into_iter()
        .find(|cgroup| cgroup.controllers == ["devices"])?;

    // A cgroup outside the agent's namespace has a path that leads out of the hierarchy.
    if cgroup.pathname.starts_with("/..") {
        return None;
    }
    Some(Path::new(HIERARCHY).join(cgroup.pathname.trim_start_matches('/')))
}

fn ask_child(tasks: &Path, files: &[DeviceFile<'_>]) -> Option<HashSet<String>> {
    if let Err(error) = access(tasks, Access::WRITE_OK) {
        tracing::debug!("cannot join the cgroup of {tasks:?}: {error}");
        return None;
    }

    let mut command = program::own();
    command.arg(TRY_FILES).arg("--").arg(tasks);
    command.args(files.iter().map(|file| &file.path));
    let answer = match program::stdout_of(&mut command, TIMEOUT) {
        Ok(answer) => answer,
        Err(error) => {
            tracing::debug!("cannot try the device files in {tasks:?}: {error}");
            return None;
        }
    };

    let denied = files.iter().zip(answer).filter(|(_, mark)| *mark == b'-');
    Some(denied.map(|(file, _)| file.name.to_owned()).collect())
}

/// Moves this process into a cgroup. Returns a `-` for each file that it is then denied, and a `+`
/// for each other.
pub fn try_files_in(tasks: &Path, files: &[PathBuf]) -> Result<String> {
    // The id 0 stands for the writer.
    File::options()
        .write(true)
        .open(tasks)
        .and_then(|mut file| file.write_all(b"0"))
        .map_err(cannot("write", tasks))?;

    let marks = files.iter().map(|file| match Barrier::of(file) {
        Some(Barrier::Cgroup) => '-',
        _ => '+',
    });
    Ok(marks.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_must_allow_reading_and_writing_of_that_character_device() {
        let null = DeviceFile::find("/dev/null", None).unwrap();
        for rule in ["c 1:3 rwm", "c 1:* rw", "a *:* rwm"] {
            assert!(null.is_allowed_by(rule), "{rule}");
        }
        for rule in ["c *:* m", "b 1:3 rwm", "c 1:30 rwm", "c 1:3 r", ""] {
            assert!(!null.is_allowed_by(rule), "{rule}");
        }
    }
}
