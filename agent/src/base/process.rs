//! Processes, as this program's own `/proc` shows them.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use devagent_catalog::CpuList;
use procfs_core::process::{Stat, Status};
use procfs_core::{FromRead, LoadAverage, ProcessCGroups};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// How often a process's variables are read while it is starting another program.
const ENVIRON_TRIES: usize = 100;
/// The variables are read in one call, since an `execve` between two calls would cut them short.
const ENVIRON_BUFFER: usize = 120 << 10;

pub type Variables = HashMap<String, String>;

/// The kernel gives its first PID namespace this inode.
const HOST_NAMESPACE: u64 = 0xefff_fffc;
static OWN_NAMESPACE: LazyLock<u64> = LazyLock::new(|| namespace("self").unwrap_or(0));

/// The bit of SIGKILL in a mask of signals.
const SIGKILL_BIT: u64 = 1 << 8;
const MAX_LINEAGE: usize = 256;
const MAX_PROGRAM_NAME: usize = 64;

/// Identifies one process for good: a later process with the same id has another start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    /// The start time, in clock ticks since the boot.
    pub start: u64,
    /// The PID namespace in which `pid` counts.
    namespace: u64,
}

impl Process {
    /// `None` if there is no such process, or only its zombie.
    pub fn of(pid: u32) -> Option<Self> {
        let stat = stat(pid)?;
        if has_ended(&stat) {
            return None;
        }
        Some(Self {
            pid,
            start: stat.starttime,
            namespace: *OWN_NAMESPACE,
        })
    }

    #[cfg(test)]
    pub fn made_up(pid: u32) -> Self {
        Self {
            pid,
            start: 0,
            namespace: 0,
        }
    }

    /// A process that cannot be checked counts as alive.
    pub fn is_alive(self) -> bool {
        if self.is_in_own_namespace() {
            return self.may_have_pid(self.pid) || is_hidden(self.pid);
        }

        // Only the host's PID namespace sees the processes of all the others.
        if *OWN_NAMESPACE != HOST_NAMESPACE {
            return true;
        }
        let Some(mut pids) = all() else { return true };
        pids.any(|pid| self.may_have_pid(pid) && self.may_share_namespace_with(pid))
    }

    /// Whether the process is seen to be there, and not suspended.
    pub fn is_running(self) -> bool {
        self.is_in_own_namespace()
            && stat(self.pid).is_some_and(|stat| {
                stat.starttime == self.start && !has_ended(&stat) && stat.state != 'T'
            })
    }

    fn may_have_pid(self, pid: u32) -> bool {
        match try_parse::<Stat>(pid, "stat") {
            Ok(Some(stat)) => !has_ended(&stat) && stat.starttime == self.start,
            Ok(None) => false,
            Err(_) => true,
        }
    }

    fn may_share_namespace_with(self, pid: u32) -> bool {
        namespace(pid).is_none_or(|namespace| namespace == self.namespace)
    }

    /// The process that `peer` means by `pid`. A peer in a container has its own numbers, and may
    /// name itself or an ancestor by them.
    pub fn as_seen_by(peer: u32, pid: u32) -> Option<Self> {
        let depth = namespaced_ids(peer).len();
        if depth <= 1 {
            return Self::of(pid);
        }

        for candidate in lineage(peer) {
            if namespaced_ids(candidate).get(depth - 1) == Some(&pid) {
                return Self::of(candidate);
            }
        }
        None
    }

    pub fn uptime_at_start(self) -> Duration {
        let ticks_per_second = rustix::param::clock_ticks_per_second().max(1);
        Duration::from_millis(self.start.saturating_mul(1000) / ticks_per_second)
    }

    pub fn started(self) -> SystemTime {
        SystemTime::now() - uptime().saturating_sub(self.uptime_at_start())
    }

    /// Whether `pid` means the same process to this program.
    pub fn is_in_own_namespace(self) -> bool {
        self.namespace == *OWN_NAMESPACE
    }

    /// For each name that is a mount point in `folder`, the oldest process that has the mount. That
    /// is the first process of the container that was given the mount.
    pub fn with_mounts_in(folder: &str) -> HashMap<String, Self> {
        let mut oldest = HashMap::new();
        let Some(pids) = all() else { return oldest };

        let needle = format!(" {folder}/");
        for pid in pids {
            for name in mount_names_after(&needle, pid) {
                let Some(process) = Self::of(pid) else {
                    continue;
                };
                let known = oldest.entry(name).or_insert(process);
                if (process.start, process.pid) < (known.start, known.pid) {
                    *known = process;
                }
            }
        }
        oldest
    }
}

/// The ids of all processes. `None` if `/proc` cannot be listed.
pub fn all() -> Option<impl Iterator<Item = u32>> {
    let entries = match fs::read_dir("/proc") {
        Ok(entries) => entries,
        Err(error) => {
            tracing::debug!("cannot list /proc: {error}");
            return None;
        }
    };
    // An entry that cannot be read is of a process that has just gone.
    Some(
        entries
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok()),
    )
}

/// Whether this is a process of the user, and neither a thread nor about to die of a SIGKILL.
pub fn is_lasting_process_of(pid: u32, uid: u32) -> bool {
    let Some(status) = status(pid) else {
        return false;
    };
    let is_thread = status.tgid.cast_unsigned() != pid;
    let is_users = status.ruid == uid || status.euid == uid;
    let is_being_killed = status.shdpnd & SIGKILL_BIT != 0;
    is_users && !is_thread && !is_being_killed
}

/// A process, its parent, and so on.
pub fn lineage(pid: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(pid), |&pid| parent(pid).filter(|&parent| parent != 0))
        .take(MAX_LINEAGE)
}

/// The first 15 bytes of the name of a process's program.
pub fn name(pid: u32) -> Option<String> {
    Some(stat(pid)?.comm)
}

/// The variables that a process started with. `None` if they cannot be read, as those of another
/// user's process cannot.
pub fn environment(pid: u32) -> Option<Variables> {
    for _ in 0..ENVIRON_TRIES {
        let file = fs::File::open(format!("/proc/{pid}/environ")).ok()?;
        let mut reader = BufReader::with_capacity(ENVIRON_BUFFER, file);
        if !reader.fill_buf().ok()?.is_empty() {
            return parse_environ(reader).ok();
        }

        // The file also reads as empty while the process is inside `execve`.
        let stat = stat(pid)?;
        let is_kernel_thread_or_zombie = stat.vsize == 0;
        let is_loading_program = stat.startcode == 0;
        if is_kernel_thread_or_zombie {
            break;
        } else if is_loading_program {
            std::thread::sleep(Duration::from_millis(1));
        } else if stat.env_start == stat.env_end {
            break;
        }
    }
    Some(Variables::new())
}

fn parse_environ(reader: impl BufRead) -> io::Result<Variables> {
    let mut variables = Variables::new();
    for entry in reader.split(0) {
        if let Some((name, value)) = String::from_utf8_lossy(&entry?).split_once('=') {
            variables.insert(name.to_owned(), value.to_owned());
        }
    }
    Ok(variables)
}

pub fn own_environment() -> Variables {
    let mut variables = Variables::new();
    for (name, value) in std::env::vars_os() {
        variables.insert(
            name.to_string_lossy().into_owned(),
            value.to_string_lossy().into_owned(),
        );
    }
    variables
}

/// The CPUs that a process may run on.
pub fn affinity(pid: u32) -> Option<CpuList> {
    let ranges = status(pid)?.cpus_allowed_list?;
    Some(
        ranges
            .into_iter()
            .flat_map(|(first, last)| first..=last)
            .collect(),
    )
}

/// The name of a process's program. For `devagent run` that is the command after the `--`, which it
/// is about to become. `run` asks for a lease only once it has found that command.
pub fn program(pid: u32) -> Option<String> {
    let name = name(pid)?;
    if name != "devagent" {
        return Some(name);
    }

    let Some(command) = arguments(pid)
        .into_iter()
        .skip_while(|word| word != "--")
        .nth(1)
    else {
        return Some(name);
    };
    if looks_mistyped(&command) {
        return Some(name);
    }
    let file_name = command.rsplit('/').next()?;
    Some(file_name.chars().take(MAX_PROGRAM_NAME).collect())
}

/// Whether a command is an assignment or a whole command line, either of which may contain a
/// secret. The `run` of an older release does not rule those out.
fn looks_mistyped(command: &str) -> bool {
    let is_path = command.starts_with(['/', '.']);
    !is_path && (command.contains('=') || command.contains(char::is_whitespace))
}

pub fn parent(pid: u32) -> Option<u32> {
    Some(stat(pid)?.ppid.cast_unsigned())
}

/// Whether a process is in another PID namespace than this program, as a container's processes are.
pub fn is_contained(pid: u32) -> bool {
    namespace(pid).is_some_and(|namespace| namespace != *OWN_NAMESPACE)
}

/// The user whose login has started a process, even if `sudo` has changed the uid since.
pub fn login_uid(pid: u32) -> Option<u32> {
    const UNSET: u32 = u32::MAX;
    let text = read(pid, "loginuid").ok()?;
    match text.trim().parse() {
        Ok(UNSET) | Err(_) => None,
        Ok(uid) => Some(uid),
    }
}

/// The id of the newest process, which differs once another has started.
pub fn newest() -> Option<u32> {
    match LoadAverage::from_file("/proc/loadavg") {
        Ok(load) => Some(load.latest_pid),
        Err(error) => {
            tracing::debug!("cannot read /proc/loadavg: {error}");
            None
        }
    }
}

/// A process's real uid, and then its effective one.
pub fn uids(pid: u32) -> Vec<u32> {
    let Some(status) = status(pid) else {
        return Vec::new();
    };
    vec![status.ruid, status.euid]
}

/// The groups that decide a process's access to files.
pub fn groups(pid: u32) -> Vec<u32> {
    let Some(status) = status(pid) else {
        return Vec::new();
    };
    let mut groups = vec![status.fgid];
    groups.extend(status.groups);
    groups
}

/// A process's arguments, or the title that it has put in their place.
pub fn arguments(pid: u32) -> Vec<String> {
    let Ok(text) = read(pid, "cmdline") else {
        return Vec::new();
    };
    text.split('\0')
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

/// The paths of a process's cgroups.
pub fn cgroups(pid: u32) -> Vec<String> {
    let Some(ProcessCGroups(cgroups)) = parse(pid, "cgroup") else {
        return Vec::new();
    };
    cgroups.into_iter().map(|cgroup| cgroup.pathname).collect()
}

pub fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The running kernel's id for this boot. It is empty if it cannot be read.
pub fn boot_id() -> String {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    match fs::read_to_string(PATH) {
        Ok(text) => text.trim().to_owned(),
        Err(error) => {
            tracing::debug!("cannot read {PATH}: {error}");
            String::new()
        }
    }
}

/// The time since the boot, which is not moved by setting the clock.
pub fn uptime() -> Duration {
    // The conversion fails only for a negative time.
    clock_gettime(ClockId::Boottime)
        .try_into()
        .unwrap_or_default()
}

/// Reads one of a process's files. A process can give itself a name that is not UTF-8, which must
/// not hide its other facts, so such bytes are replaced.
fn read(pid: u32, name: &str) -> io::Result<String> {
    let bytes = fs::read(format!("/proc/{pid}/{name}"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Parses one of a process's files. `None` if there is no such process. An error, such as a lack of
/// descriptors, says nothing about the process.
fn try_parse<T: FromRead>(pid: u32, name: &str) -> io::Result<Option<T>> {
    let text = match read(pid, name) {
        Ok(text) => text,
        Err(error) if means_no_process(&error) => return Ok(None),
        Err(error) => return Err(error),
    };
    let parsed = T::from_read(text.as_bytes()).map_err(io::Error::other)?;
    Ok(Some(parsed))
}

fn means_no_process(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::SRCH)
    )
}

/// Like [`try_parse`], but a file that cannot be read counts as absent.
fn parse<T: FromRead>(pid: u32, name: &str) -> Option<T> {
    match try_parse(pid, name) {
        Ok(parsed) => parsed,
        Err(error) => {
            tracing::debug!("cannot read /proc/{pid}/{name}: {error}");
            None
        }
    }
}

fn stat(pid: u32) -> Option<Stat> {
    parse(pid, "stat")
}

fn status(pid: u32) -> Option<Status> {
    parse(pid, "status")
}

/// The inode of a process's PID namespace. `None` if the process has gone, or may not be inspected.
fn namespace(pid: impl Display) -> Option<u64> {
    let metadata = fs::metadata(format!("/proc/{pid}/ns/pid")).ok()?;
    Some(metadata.ino())
}

/// A process's id in each PID namespace that it is in, from this program's namespace inwards.
fn namespaced_ids(pid: u32) -> Vec<u32> {
    let ids = status(pid)
        .and_then(|status| status.nspid)
        .unwrap_or_default();
    ids.into_iter().map(i32::cast_unsigned).collect()
}

/// A process whose first thread has exited shows as a zombie while its other threads still run.
fn has_ended(stat: &Stat) -> bool {
    matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1
}

/// Whether another user has a process of this id, which `hidepid` keeps out of `/proc`.
fn is_hidden(pid: u32) -> bool {
    let Some(id) = pid.try_into().ok().and_then(Pid::from_raw) else {
        return false;
    };
    let is_another_users = test_kill_process(id) == Err(Errno::PERM);
    is_another_users && matches!(try_parse::<Stat>(pid, "stat"), Ok(None))
}

/// The rest of each path that begins with `needle` in a process's table of mounts.
fn mount_names_after(needle: &str, pid: u32) -> Vec<String> {
    let Ok(mounts) = read(pid, "mountinfo") else {
        return Vec::new();
    };
    mounts
        .split(needle)
        .skip(1)
        .filter_map(|rest| rest.split(' ').next())
        .map(str::to_owned)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_found_while_a_process_starts_one_program_after_another() {
        let script = r#"exec sh -c "$0" "$0""#;
        let mut command = std::process::Command::new("sh");
        let mut child = command
            .args(["-c", script, script])
            .env("MARK", "1")
            .spawn()
            .unwrap();

        // Under emulation, `spawn` returns before the child has started its program.
        while name(child.id()).as_deref() != Some("sh") {
            assert_eq!(child.try_wait().unwrap(), None);
        }

        let has_mark =
            |_: &i32| environment(child.id()).is_some_and(|all| all.contains_key("MARK"));
        let found = (0..500).filter(has_mark).count();
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(found, 500);
    }

    #[test]
    fn a_name_of_any_bytes_hides_no_other_fact() {
        let thread = std::thread::spawn(|| {
            rustix::thread::set_name(c"a:b) Z \xff\n").unwrap();
            let id = rustix::thread::gettid()
                .as_raw_nonzero()
                .get()
                .cast_unsigned();

            assert!(Process::of(id).unwrap().is_alive());
            assert_eq!(uids(id)[1], own_uid());
            assert_eq!(parent(id), parent(std::process::id()));
            assert!(affinity(id).is_some());
        });
        thread.join().unwrap();
    }
}
