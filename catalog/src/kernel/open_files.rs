//! Which processes have a device file open.
//!
//! Finding out takes a look at every descriptor of a process, which is too costly to do for all of
//! them in each round. So a process is searched when it is new, and again when there is a sign that
//! it may have opened a file.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use itertools::Itertools;

use crate::model::sample::ProcessUse;
use crate::root::shape::Stamp;
use crate::root::{Entry, Root};

/// For each file, the pid and the descriptor of everyone who has it open. `None` if nobody has
/// looked.
#[derive(Clone, Debug, Default)]
pub(crate) struct OpenFiles(Option<HashMap<String, Vec<(u32, u32)>>>);

/// What is known of each process's use of some files.
#[derive(Debug, Default)]
pub(crate) struct Search {
    files: HashSet<String>,
    processes: BTreeMap<u32, Searched>,
}

#[derive(Clone, Debug)]
struct Searched {
    time: Instant,
    signs: Signs,
    descriptor_count: u32,
    /// Its descriptors of the files that are looked for.
    found: Vec<(u32, String)>,
}

/// What can be seen of a process without a look at its descriptors.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Signs {
    /// From Linux 6.2 on, the size of the folder of descriptors is their number.
    descriptors: Option<Stamp>,
    activity: Option<Activity>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Activity {
    start_time: u64,
    /// The sum of its page faults and its CPU ticks, which grows while it runs.
    work: u64,
}

/// How a process's signs differ from those at its last search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Change {
    /// It is new, or its pid has passed to another process.
    New,
    Descriptors,
    HasRun,
    Nothing,
}

impl Change {
    fn between(before: Signs, now: Signs) -> Self {
        if let (Some(before), Some(now)) = (before.activity, now.activity)
            && before.start_time != now.start_time
        {
            Self::New
        } else if before.descriptors != now.descriptors {
            Self::Descriptors
        } else if before.activity != now.activity {
            Self::HasRun
        } else {
            Self::Nothing
        }
    }

    /// How long after its last search a process is searched again. It has `own` descriptors, and
    /// all processes with this change have `all`. The wait grows with those numbers, which bounds
    /// the share of time that is spent searching.
    fn wait(self, own: u32, all: u32) -> Duration {
        match self {
            Self::New => Duration::ZERO,
            Self::Descriptors => Duration::from_micros(500) * own,
            Self::HasRun => Duration::from_micros(200) * all,
            Self::Nothing => Duration::from_millis(5) * all,
        }
    }
}

impl Search {
    /// Brings the search for the other processes that have one of `files` open up to date. Only
    /// root sees other users' processes.
    pub fn renewed(&self, root: &Root, files: &HashSet<String>, now: Instant) -> Self {
        let is_of_use = files.is_subset(&self.files);
        let mut renewed = Self {
            files: if is_of_use { &self.files } else { files }.clone(),
            processes: BTreeMap::new(),
        };

        let mut known = Vec::new();
        let mut descriptor_counts = HashMap::<Change, u32>::new();
        for (pid, process) in root.at("/proc").numbered("") {
            if root.is_live() && pid == std::process::id() {
                continue;
            }
            let signs = Signs::of(&process);
            if is_of_use && let Some(last) = self.processes.get(&pid) {
                let change = Change::between(last.signs, signs);
                let count = descriptor_counts.entry(change).or_default();
                *count = count.saturating_add(last.descriptor_count);
                known.push((pid, process, signs, last, change));
            } else {
                renewed.search(pid, &process, signs, now);
            }
        }

        for (pid, process, signs, last, change) in known {
            let all = descriptor_counts.get(&change).copied().unwrap_or(0);
            let is_due = now >= last.time + change.wait(last.descriptor_count, all);
            if is_due || last.has_closed_a_file(&process) {
                renewed.search(pid, &process, signs, now);
            } else {
                renewed.processes.insert(pid, last.clone());
            }
        }
        renewed
    }

    fn search(&mut self, pid: u32, process: &Entry<'_>, signs: Signs, time: Instant) {
        let mut searched = Searched {
            time,
            signs,
            descriptor_count: 0,
            found: Vec::new(),
        };
        for entry in process.join("fd").list_unsorted() {
            searched.descriptor_count += 1;
            if let Some(file) = entry.link()
                && self.files.contains(&file)
                && let Ok(descriptor) = entry.name().parse()
            {
                searched.found.push((descriptor, file));
            }
        }
        self.processes.insert(pid, searched);
    }

    pub fn open_files(&self) -> OpenFiles {
        let mut open = HashMap::<String, Vec<(u32, u32)>>::new();
        for (&pid, searched) in &self.processes {
            for (descriptor, file) in &searched.found {
                open.entry(file.clone())
                    .or_default()
                    .push((pid, *descriptor));
            }
        }
        OpenFiles(Some(open))
    }
}

impl Searched {
    fn has_closed_a_file(&self, process: &Entry<'_>) -> bool {
        self.found.iter().any(|(descriptor, file)| {
            process
                .join(format_args!("fd/{descriptor}"))
                .link()
                .as_ref()
                != Some(file)
        })
    }
}

impl Signs {
    fn of(process: &Entry<'_>) -> Self {
        Self {
            descriptors: process.join("fd").stamp(),
            activity: process
                .join("stat")
                .text()
                .as_deref()
                .and_then(parse_activity),
        }
    }
}

/// Reads the text of `/proc/PID/stat`. The command's name before the fields may hold anything.
fn parse_activity(stat: &str) -> Option<Activity> {
    // These are the places of `minflt`, `majflt`, `utime`, `stime` and `starttime` after the name.
    const WORK_FIELDS: [usize; 4] = [7, 9, 11, 12];
    const START_FIELD: usize = 19;

    let (_, rest) = stat.rsplit_once(')')?;
    let fields = rest.split_whitespace().take(START_FIELD + 1).collect_vec();
    let mut work = 0_u64;
    for place in WORK_FIELDS {
        work = work.wrapping_add(fields.get(place)?.parse().ok()?);
    }
    Some(Activity {
        start_time: fields.get(START_FIELD)?.parse().ok()?,
        work,
    })
}

impl OpenFiles {
    /// The pid and the descriptor of everyone who has one of `files` open.
    pub fn descriptors(&self, files: &[String]) -> Option<Vec<(u32, u32)>> {
        let open = self.0.as_ref()?;
        let mut descriptors = Vec::new();
        for file in files {
            if let Some(of_file) = open.get(file) {
                descriptors.extend_from_slice(of_file);
            }
        }
        Some(descriptors)
    }

    /// A device's processes. If the device has only one, all of the `used` memory is that
    /// process's.
    pub fn users(&self, files: &[String], used: Option<u64>) -> Option<Vec<ProcessUse>> {
        let descriptors = self.descriptors(files)?;
        let pids = descriptors
            .iter()
            .map(|&(pid, _)| pid)
            .unique()
            .collect_vec();

        let memory_bytes = if pids.len() == 1 { used } else { None };
        let users = pids
            .into_iter()
            .map(|pid| ProcessUse { pid, memory_bytes })
            .collect();
        Some(users)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;

    const DEVICE: &str = "/dev/accel0";

    /// A `/proc` with the processes 1 to 50, which have 40 descriptors each.
    struct Machine {
        folder: TempDir,
        search: Search,
        start: Instant,
    }

    impl Machine {
        fn new() -> Self {
            let mut machine = Self {
                folder: TempDir::new().unwrap(),
                search: Search::default(),
                start: Instant::now(),
            };
            for pid in 1..=50 {
                for descriptor in 0..40 {
                    machine.open(pid, descriptor, "/dev/null");
                }
                machine.set_stat(pid, 0, 100);
            }
            assert!(machine.users_at(0).is_empty());
            machine
        }

        /// Opens a file in place of another, and leaves no sign of that on the folder.
        fn open(&self, pid: u32, descriptor: u32, file: &str) {
            let folder = self.folder.path().join(format!("proc/{pid}/fd"));
            fs::create_dir_all(&folder).unwrap();
            let link = folder.join(descriptor.to_string());
            if link.is_symlink() {
                fs::remove_file(&link).unwrap();
            }
            symlink(file, link).unwrap();
            self.set_folder_time(pid, 0);
        }

        fn set_folder_time(&self, pid: u32, seconds: u64) {
            let folder = fs::File::open(self.folder.path().join(format!("proc/{pid}/fd")));
            let time = std::time::UNIX_EPOCH + Duration::from_secs(seconds);
            folder.unwrap().set_modified(time).unwrap();
        }

        fn set_stat(&self, pid: u32, ticks: u32, start: u32) {
            let stat =
                format!("{pid} (a) b) S 1 1 1 0 -1 0 9 0 0 0 {ticks} 0 0 0 20 0 1 0 {start} 0");
            fs::write(self.folder.path().join(format!("proc/{pid}/stat")), stat).unwrap();
        }

        fn users_at(&mut self, seconds: u64) -> Vec<u32> {
            let root = Root::open(self.folder.path()).unwrap();
            let files = [DEVICE.to_owned()];
            let now = self.start + Duration::from_secs(seconds);
            self.search = self.search.renewed(&root, &files.clone().into(), now);
            let users = self.search.open_files().users(&files, None).unwrap();
            users.iter().map(|user| user.pid).collect()
        }
    }

    #[test]
    fn a_process_is_searched_when_it_is_new_or_shows_a_change() {
        let mut machine = Machine::new();
        for pid in [1, 2, 3, 4, 99] {
            machine.open(pid, 5, DEVICE);
        }
        machine.set_stat(1, 0, 777);
        machine.set_folder_time(2, 1);
        machine.set_stat(3, 1, 100);

        assert_eq!(machine.users_at(0), [1, 99]);
        assert_eq!(machine.users_at(1), [1, 2, 3, 99]);
        assert_eq!(machine.users_at(11), [1, 2, 3, 4, 99]);
    }

    #[test]
    fn a_process_that_closes_the_file_or_ends_goes_at_once() {
        let mut machine = Machine::new();
        machine.open(98, 5, DEVICE);
        machine.open(99, 5, DEVICE);
        assert_eq!(machine.users_at(0), [98, 99]);

        machine.open(98, 5, "/dev/null");
        fs::remove_dir_all(machine.folder.path().join("proc/99")).unwrap();
        assert!(machine.users_at(0).is_empty());
    }
}
