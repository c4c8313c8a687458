//! Removes the reports that are older than the site wants them. It removes nothing but files whose
//! names are devagent's, and the folders that this empties.

use std::io::{self, ErrorKind};
use std::time::{Duration, SystemTime};

use crate::base::id::new_id;
use crate::reports::folder::Folder;
use crate::reports::layout::{self, INDEX, Month, Name, PRIVATE};
use crate::reports::writer::{WriteError, Writer, failed_in};

/// Its time tells all nodes when one of them last began a removal.
const MARKER: &str = ".removal";

/// How often a removal is due in the whole cluster.
pub fn interval(keep: Duration) -> Duration {
    (keep / 10).clamp(Duration::from_secs(1), Duration::from_secs(6 * 3600))
}

pub fn remove_old(writer: &Writer, keep: Duration) -> Result<(), WriteError> {
    let top = &writer.top;
    let Some(now) = take_turn(top, interval(keep)).map_err(failed_in(&top.path))? else {
        return Ok(());
    };
    let Some(cutoff) = now.checked_sub(keep) else {
        return Ok(());
    };
    Removal { writer, cutoff }.clear_tree(top)
}

/// Returns the time, unless another node has just had its turn. That is the earlier of this node's
/// and the file server's, so that one wrong clock cannot empty the folder.
fn take_turn(top: &Folder, interval: Duration) -> io::Result<Option<SystemTime>> {
    let now = SystemTime::now();
    match top.status_of(MARKER) {
        Ok(marker) => {
            let since_epoch = Duration::from_secs(marker.st_mtime.try_into().unwrap_or_default());
            let age = now.duration_since(SystemTime::UNIX_EPOCH + since_epoch);
            if age.is_ok_and(|age| age < interval) {
                return Ok(None);
            }
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }

    let draft = format!("{MARKER}-{}", new_id());
    let servers_time = top.create(&draft)?.metadata()?.modified()?;
    top.rename(&draft, MARKER)?;
    Ok(Some(now.min(servers_time)))
}

struct Removal<'a> {
    writer: &'a Writer,
    cutoff: SystemTime,
}

impl Removal<'_> {
    /// Looks for months in the top folder, and on the way to the private ones.
    fn clear_tree(&self, tree: &Folder) -> Result<(), WriteError> {
        let is_top = tree.path == self.writer.top.path;
        for entry in tree.list().map_err(failed_in(&tree.path))? {
            let name = entry.name.as_str();
            let leads_on = if is_top {
                name == PRIVATE
            } else {
                name == INDEX || name.parse::<u32>().is_ok()
            };

            if let Some(month) = Month::parse(name) {
                if month.start < self.cutoff {
                    self.clear_month(tree, name, month.end <= self.cutoff)?;
                }
            } else if leads_on && let Some(folder) = self.enter(tree, name)? {
                self.clear_tree(&folder)?;
            }
        }
        Ok(())
    }

    /// The names that only point to reports have no time, and go once their whole month is over.
    fn clear_month(&self, parent: &Folder, name: &str, is_over: bool) -> Result<(), WriteError> {
        let Some(folder) = self.enter(parent, name)? else {
            return Ok(());
        };

        for entry in folder.list().map_err(failed_in(&folder.path))? {
            if layout::is_overflow(&entry.name) {
                self.clear_month(&folder, &entry.name, is_over)?;
            }
            let is_old = match Name::parse(&entry.name) {
                Some(Name::Report { end, .. }) => end <= self.cutoff,
                Some(Name::Alias { .. } | Name::Owner { .. }) => is_over,
                None => false,
            };
            if is_old && entry.is_file() {
                let removal = folder.remove(&entry.name);
                removal.map_err(failed_in(&folder.path))?;
            }
        }

        if is_over {
            let removal = parent.remove_if_empty(name);
            removal.map_err(failed_in(&parent.path))?;
        }
        Ok(())
    }

    /// `None` for what has gone meanwhile, is no folder, or is not devagent's.
    fn enter(&self, parent: &Folder, name: &str) -> Result<Option<Folder>, WriteError> {
        let folder = match parent.child(name) {
            Ok(folder) => folder,
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            Err(error) => return Err(failed_in(&parent.path)(error)),
        };

        match self.writer.check(&folder) {
            Ok(()) => Ok(Some(folder)),
            Err(WriteError::Foreign { .. } | WriteError::TooOpen { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
