//! Folders in which each file is a counter.

use crate::model::fault::Counts;
use crate::root::Entry;

/// Reads those of the named counters that the folder has.
pub(crate) fn read(folder: &Entry<'_>, names: &[&str]) -> Counts {
    let mut counts = Counts::new();
    for &name in names {
        if let Some(count) = folder.join(name).parse() {
            counts.insert(name.to_owned(), count);
        }
    }
    counts
}
