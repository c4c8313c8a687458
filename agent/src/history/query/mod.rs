//! Finds records, from the newest back. This file chooses the segments that a search reads.

mod answer;
mod filter;
mod search;
mod selection;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use devagent_catalog::Inventory;

use self::filter::Filter;
pub(super) use self::filter::job_needle;
use self::search::{Content, Search};
use crate::base::failure::{Result, cannot};
use crate::base::sync::lock;
use crate::history::class::Class;
use crate::history::log;
use crate::history::segments::{self, Segment};
use crate::protocol::history::{HistoryList, HistoryQuery};
use crate::protocol::privacy::Viewer;

/// Searches one history's folder.
pub struct Reader {
    pub folder: PathBuf,
    /// The segments that had only holds when they were last read, by their numbers. A search that
    /// wants no more holds skips them.
    only_holds: Mutex<HashMap<u64, FileStamp>>,
}

/// Changes when a file is written to.
#[derive(Clone, Copy, PartialEq)]
struct FileStamp {
    length: u64,
    modified: SystemTime,
}

impl Reader {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            only_holds: Mutex::default(),
        }
    }

    /// `inventory` gives the selectors their meaning. `is_abandoned` is called before each segment
    /// is read.
    pub fn search(
        &self,
        query: &HistoryQuery,
        inventory: &Inventory,
        viewer: Viewer,
        is_abandoned: &dyn Fn() -> bool,
    ) -> Result<HistoryList> {
        let filter = Filter::new(query, inventory, SystemTime::now())?;
        let mut search = Search::new(filter, query.limit, viewer, is_abandoned);

        self.search_main(&mut search)?;
        if !search.answer.is_complete() {
            self.search_kept(&mut search)?;
        }
        search.finish()
    }

    fn search_main(&self, search: &mut Search<'_>) -> Result<()> {
        let segments = list_segments(&self.folder)?;
        if let Some(oldest) = segments.first() {
            lock(&self.only_holds).retain(|&number, _| number >= oldest.number);
        }

        for segment in segments.iter().rev() {
            if search.answer.is_complete() {
                break;
            }
            self.search_main_segment(search, segment)?;
        }
        Ok(())
    }

    fn search_main_segment(&self, search: &mut Search<'_>, segment: &Segment) -> Result<()> {
        let Ok(stamp) = FileStamp::of(&segment.path) else {
            // The attempt to read the segment reports what is wrong with it.
            search.read_segment(&segment.path)?;
            return Ok(());
        };

        let has_only_holds = lock(&self.only_holds).get(&segment.number) == Some(&stamp);
        if has_only_holds && !search.wants(Class::Holds) {
            return Ok(());
        }
        if search.read_segment(&segment.path)? == Content::OnlyHolds {
            lock(&self.only_holds).insert(segment.number, stamp);
        }
        Ok(())
    }

    /// Searches the classes' own folders, one after another. All of their records are older than
    /// those of the main series.
    fn search_kept(&self, search: &mut Search<'_>) -> Result<()> {
        search.answer.expect_unordered_records();
        for class in Class::KEPT {
            let segments = list_segments(&log::kept_folder(&self.folder, class))?;
            for segment in segments.iter().rev() {
                if search.wants(class) {
                    search.read_segment(&segment.path)?;
                }
            }
        }
        Ok(())
    }
}

impl FileStamp {
    fn of(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self {
            length: metadata.len(),
            modified: metadata.modified()?,
        })
    }
}

fn list_segments(folder: &Path) -> Result<Vec<Segment>> {
    segments::list(folder).map_err(cannot("read", folder))
}
