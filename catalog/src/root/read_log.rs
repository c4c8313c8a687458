//! Records what is read from a root, so that a tree can answer the same reads.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::root::shape::{Shape, resolve};
use crate::root::source::Source;
use crate::root::tree::{Item, Tree};

/// Each path that was touched, with the result of reading it if it was read.
#[derive(Debug, Default)]
pub(super) struct ReadLog(Mutex<BTreeMap<String, Option<Item>>>);

impl ReadLog {
    fn paths(&self) -> MutexGuard<'_, BTreeMap<String, Option<Item>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record_visit(&self, path: &str) {
        self.paths().entry(path.to_owned()).or_default();
    }

    pub fn record_read(&self, path: &str, result: &io::Result<Vec<u8>>) {
        let item = match result {
            Ok(bytes) => Item::File(bytes.clone()),
            // This read belongs to an attempt that the watchdog has abandoned.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.record_visit(path);
                return;
            }
            Err(error) => Item::Unreadable(error.raw_os_error().unwrap_or(libc::ETIMEDOUT)),
        };
        self.paths().insert(path.to_owned(), Some(item));
    }

    /// Adds a part of a file to what is kept of it. The bytes that were not read are kept as zeros.
    pub fn record_part(&self, path: &str, offset: usize, part: &[u8]) {
        let mut paths = self.paths();
        let item = paths.entry(path.to_owned()).or_default();
        if let Item::File(bytes) = item.get_or_insert(Item::File(Vec::new()))
            && !part.is_empty()
        {
            let end = offset + part.len();
            bytes.resize(bytes.len().max(end), 0);
            bytes[offset..end].copy_from_slice(part);
        }
    }

    /// A tree of the recorded paths, with the directories and links that lead to them in `source`.
    pub fn to_tree(&self, source: &Source) -> Tree {
        let mut tree = Tree::default();
        for (path, item) in self.paths().iter() {
            let target = resolve(path, |step| copy_shape(source, &mut tree, step));
            let Some(item) = item else {
                continue;
            };

            if let Some(target) = target {
                // Until its content is filled in here, a file is in the tree as a node.
                if matches!(tree.items.get(&target), Some(Item::Node(_))) {
                    tree.insert(&target, item.clone());
                }
            } else if matches!(item, Item::Unreadable(_))
                && let Some(link) = resolve_parent(source, path)
            {
                // The path is a link that loops, so the error is kept in the link's place.
                tree.insert(&link, item.clone());
            }
        }
        tree
    }
}

/// Looks up what is at a link-free path, and adds that to the tree unless the tree has the path.
fn copy_shape(source: &Source, tree: &mut Tree, path: &str) -> Option<Shape> {
    let shape = source.shape(path)?;
    if !tree.items.contains_key(path) {
        let item = match &shape {
            Shape::Directory => Item::Directory,
            Shape::Link(target) => Item::Link(target.clone()),
            Shape::Other(access) => Item::Node(*access),
        };
        tree.items.insert(path.to_owned(), item);
    }
    Some(shape)
}

/// Follows the links in all but the last part of a path.
fn resolve_parent(source: &Source, path: &str) -> Option<String> {
    let (parent, name) = path.rsplit_once('/')?;
    let parent = resolve(parent, |step| source.shape(step))?;
    Some(format!("{parent}/{name}"))
}
