//! Finds one job's parts in the shared folder. It lists a few folders for each month, however many
//! reports there are.

use std::collections::BTreeSet;
use std::path::Path;

use crate::base::failure::{Code, Result, cannot};
use crate::base::process;
use crate::protocol::job_report::{JobPart, whole_job};
use crate::protocol::privacy::Viewer;
use crate::reports::folder::{Entry, Folder};
use crate::reports::layout::{self, INDEX, Month, Name, PRIVATE};
use crate::reports::reader::{self, Omissions};

/// All parts are in memory at once.
const MAX_PARTS: usize = 20_000;

#[derive(Debug, Default)]
pub struct Found {
    /// Of every job that has had the id.
    pub parts: Vec<JobPart>,
    pub omissions: Omissions,
}

pub fn job(path: &Path, id: &str, viewer: Viewer) -> Result<Found> {
    let top = Folder::open(path).map_err(cannot("read", path))?;
    let mut search = Search {
        id,
        found: Found::default(),
        is_too_large: false,
        aliases: BTreeSet::new(),
        owners: BTreeSet::new(),
    };

    let entries = search.found.omissions.list_top(&top);
    let entries = entries.map_err(cannot("read", path))?;
    search.look_in_tree(&top, &entries);
    if entries.iter().any(reader::is_private_folder) {
        search.look_in_private(&top);
    }
    if search.is_too_large {
        return Err(Code::Usage.because(format!(
            "job {id} has more than {MAX_PARTS} reports; name one of its tasks, as in {id}_1"
        )));
    }

    let mut found = search.found;
    found.parts.retain(|part| viewer.sees_commands_of(part.uid));
    // This does not depend on the id, so that it tells nothing about other users' jobs.
    found.omissions.own_only |= viewer != Viewer::Everything;
    Ok(found)
}

struct Search<'a> {
    id: &'a str,
    found: Found,
    is_too_large: bool,
    /// The jobs whose number is the id.
    aliases: BTreeSet<String>,
    /// The users who have private reports under the id.
    owners: BTreeSet<u32>,
}

impl Search<'_> {
    fn look_in_private(&mut self, top: &Folder) {
        let Some(private) = self.found.omissions.enter(top, PRIVATE) else {
            return;
        };
        if reader::is_closed(&private) {
            self.found.omissions.own_only = true;
            self.owners.insert(process::own_uid());
        } else if let Some(index) = self.found.omissions.enter(&private, INDEX) {
            let entries = self.found.omissions.list(&index);
            self.look_in_months(&index, &entries, whole_job(&layout::job_word(self.id)));
        }

        for uid in std::mem::take(&mut self.owners) {
            if let Some(tree) = self.found.omissions.enter_users_tree(&private, uid) {
                let entries = self.found.omissions.list(&tree);
                self.look_in_tree(&tree, &entries);
            }
        }
    }

    fn look_in_tree(&mut self, tree: &Folder, entries: &[Entry]) {
        self.look_in_months(tree, entries, &layout::job_word(self.id));
        for job in std::mem::take(&mut self.aliases) {
            self.look_in_months(tree, entries, &job);
        }
    }

    fn look_in_months(&mut self, tree: &Folder, entries: &[Entry], word: &str) {
        // The files of one task share three folders, and those of a whole array only two.
        let overflow = layout::overflow(word);
        let way = if whole_job(word) == word {
            &overflow[..2]
        } else {
            &overflow[..3]
        };

        for entry in entries {
            if Month::parse(&entry.name).is_some()
                && let Some(month) = self.found.omissions.enter(tree, &entry.name)
            {
                self.look_in(&month, word, way);
            }
        }
    }

    /// Follows `way` down, and from its end looks into every folder.
    fn look_in(&mut self, folder: &Folder, word: &str, way: &[String]) {
        for entry in self.found.omissions.list(folder) {
            if self.is_too_large {
                return;
            }
            if entry.name.starts_with(word) && !layout::is_overflow(&entry.name) {
                self.take(folder, &entry, word);
            } else if layout::is_overflow(&entry.name)
                && way.first().is_none_or(|next| *next == entry.name)
                && let Some(child) = self.found.omissions.enter(folder, &entry.name)
            {
                self.look_in(&child, word, way.get(1..).unwrap_or_default());
            }
        }
    }

    fn take(&mut self, folder: &Folder, entry: &Entry, word: &str) {
        match Name::parse(&entry.name) {
            Some(Name::Report { job, .. }) if job == word || whole_job(job) == word => {
                self.read(folder, entry);
            }
            Some(Name::Alias { number, job }) if number == word => {
                self.aliases.insert(job.to_owned());
            }
            Some(Name::Owner { job, uid }) if job == word => {
                self.owners.insert(uid);
            }
            _ => {}
        }
    }

    fn read(&mut self, folder: &Folder, entry: &Entry) {
        let Found { parts, omissions } = &mut self.found;
        let mut buffer = Vec::new();
        let Some(report) = omissions.read(folder, entry, &mut buffer) else {
            return;
        };
        match report.part() {
            Ok(part) if part.is_of_job(self.id) => parts.push(part),
            Ok(_) => {}
            Err(defect) => omissions.add(&folder.path.join(&entry.name), defect),
        }
        self.is_too_large = parts.len() > MAX_PARTS;
    }
}
