//! Snapshots: everything that a scan read, as a `.tar.gz` that replays to the same inventory.

mod anonymise;
mod capture;
mod neighbours;
mod ticket;

pub use self::anonymise::{anonymise, mentions};
pub use self::capture::capture;
pub use self::ticket::{pack_files, remove_processes};
pub use crate::root::archive::{SnapshotError, pack};
