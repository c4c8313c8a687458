//! Records what is read from a root, so that a tree can answer the same reads.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::tree::{Item, Tree};
use super::{Root, Shape, resolve};

/// Each path that was touched, with what reading it gave.
#[derive(Debug, Default)]
pub(super) struct Tape(Mutex<BTreeMap<String, Option<Item>>>);

impl Tape {
    fn paths(&self) -> MutexGuard<'_, BTreeMap<String, Option<Item>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn visit(&self, path: &str) {
        self.paths().entry(path.to_owned()).or_default();
    }

    pub fn read(&self, path: &str, result: &io::Result<Vec<u8>>) {
        let item = match result {
            Ok(bytes) => Item::File(bytes.clone()),
            // From an attempt that the watchdog gave up on.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return self.visit(path),
            Err(error) => Item::Unreadable(error.raw_os_error().unwrap_or(libc::ETIMEDOUT)),
        };
        self.paths().insert(path.to_owned(), Some(item));
    }
}

impl Root {
    /// Runs `job`, and returns with its result a tree of all that it read.
    pub(crate) fn taped<T>(&self, job: impl FnOnce(&Self) -> T) -> (T, Tree) {
        let tape = Arc::new(Tape::default());
        let result = job(&Self { tape: Some(tape.clone()), ..self.clone() });
        let mut tree = Tree::default();
        for (path, read) in tape.paths().iter() {
            let end = resolve(path, |step| {
                let shape = self.shape(step)?;
                tree.items.entry(step.to_owned()).or_insert_with(|| match &shape {
                    Shape::Directory => Item::Directory,
                    Shape::Link(target) => Item::Link(target.clone()),
                    Shape::Other(access) => Item::Node(*access),
                });
                Some(shape)
            });
            match (end, read) {
                (Some(end), Some(item)) if matches!(tree.items.get(&end), Some(Item::Node(_))) => {
                    tree.insert(&end, item.clone())
                }
                // A link that loops: keep the error in its place.
                (None, Some(item @ Item::Unreadable(_))) => {
                    if let Some((parent, name)) = path.rsplit_once('/')
                        && let Some(parent) = resolve(parent, |step| self.shape(step))
                    {
                        tree.insert(&format!("{parent}/{name}"), item.clone());
                    }
                }
                _ => {}
            }
        }
        (result, tree)
    }

    pub(crate) fn is_taped(&self) -> bool {
        self.tape.is_some()
    }
}
