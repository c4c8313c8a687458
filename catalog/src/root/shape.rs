//! What every kind of root has in common: the things that a path can lead to, and how links are
//! followed.

use std::io;
use std::time::SystemTime;

/// The most that any one file may hold. The largest real one, NVIDIA's table of MIG minors, has
/// about 110 KiB.
pub(super) const FILE_LIMIT: usize = 1 << 20;
/// The file in which a recording has the answers of the drivers' ioctls and libraries.
pub(crate) const PROBES_FILE: &str = "/probes.json";
/// A path that leads through more links than this counts as a loop.
const LINK_LIMIT: usize = 40;

/// What is at a path, without following a link there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Directory,
    Link(String),
    Other(Access),
}

/// Who may open a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Access {
    /// The node's group, if that group may open it and others may not.
    pub group: Option<u32>,
}

/// What shows that a file or a directory has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(super) size: u64,
    pub(super) modified: SystemTime,
}

pub(crate) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

/// Follows `path` link by link without leaving the root. `shape_at` says what is at each link-free
/// path on the way.
pub(super) fn resolve(
    path: &str,
    mut shape_at: impl FnMut(&str) -> Option<Shape>,
) -> Option<String> {
    // This is a stack, with the next name on top.
    let mut remaining: Vec<String> = path.rsplit('/').map(str::to_owned).collect();
    let mut resolved = String::new();
    let mut links = 0;

    while let Some(name) = remaining.pop() {
        if name.is_empty() || name == "." {
            continue;
        }
        if name == ".." {
            resolved.truncate(resolved.rfind('/').unwrap_or(0));
            continue;
        }

        let next = format!("{resolved}/{name}");
        let Shape::Link(target) = shape_at(&next)? else {
            resolved = next;
            continue;
        };

        links += 1;
        if links > LINK_LIMIT {
            return None;
        }
        if target.starts_with('/') {
            resolved.clear();
        }
        remaining.extend(target.rsplit('/').map(str::to_owned));
    }
    Some(resolved)
}
