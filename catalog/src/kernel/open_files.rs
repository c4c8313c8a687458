//! Which processes have a device file open. Finding out takes a look at every descriptor of every
//! process.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use crate::model::sample::ProcessUse;
use crate::root::Root;

/// For each file, the pid and the descriptor of everyone who has it open. `None` if nobody has
/// looked.
#[derive(Clone, Debug, Default)]
pub(crate) struct OpenFiles(Option<HashMap<String, Vec<(u32, u32)>>>);

impl OpenFiles {
    /// Looks for the other processes that have one of `files` open. Only root sees other users'
    /// processes.
    pub fn find(root: &Root, files: &HashSet<String>) -> Self {
        let mut open = HashMap::<String, Vec<(u32, u32)>>::new();
        for (pid, process) in root.at("/proc").numbered("") {
            if root.is_live() && pid == std::process::id() {
                continue;
            }
            for (descriptor, entry) in process.join("fd").numbered("") {
                if let Some(file) = entry.link()
                    && files.contains(&file)
                {
                    open.entry(file).or_default().push((pid, descriptor));
                }
            }
        }
        Self(Some(open))
    }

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
