//! A root in memory: a demo machine or a snapshot.

use std::collections::BTreeMap;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::{fs, io};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::root::shape::{Access, FILE_LIMIT, Shape, resolve};
use crate::root::watchdog;

/// Linux sets this major aside for local use, so no driver is behind it.
const SPARE_MAJOR: u32 = 120;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Item {
    Directory,
    File(Vec<u8>),
    Link(String),
    /// A device node.
    Node(Access),
    /// A file whose read fails with this errno.
    Unreadable(i32),
}

/// Files by their link-free host paths.
#[derive(Clone, Debug, Default)]
pub struct Tree {
    pub(crate) items: BTreeMap<String, Item>,
}

impl Tree {
    /// Adds an item, and the directories above it.
    pub(crate) fn insert(&mut self, path: &str, item: Item) {
        let mut above = path;
        while let Some((parent, _)) = above.rsplit_once('/')
            && !parent.is_empty()
            && !self.items.contains_key(parent)
        {
            self.items.insert(parent.to_owned(), Item::Directory);
            above = parent;
        }
        self.items.insert(path.to_owned(), item);
    }

    /// Writes the tree into a folder. Device nodes become character devices with no driver behind
    /// them where that is permitted, and empty files elsewhere.
    pub fn write_to(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder)?;

        let mut minor = 0;
        for (path, item) in &self.items {
            let path = folder.join(path.trim_start_matches('/'));
            match item {
                Item::Directory => fs::create_dir(path)?,
                Item::File(bytes) => fs::write(path, bytes)?,
                Item::Link(target) => symlink(target, path)?,
                Item::Unreadable(_) => {}
                Item::Node(_) => {
                    write_node(&path, minor)?;
                    minor += 1;
                }
            }
        }
        Ok(())
    }

    /// What is at a path that has no links in it.
    fn shape_of_resolved(&self, path: &str) -> Option<Shape> {
        let shape = match self.items.get(path)? {
            Item::Directory => Shape::Directory,
            Item::Link(target) => Shape::Link(target.clone()),
            Item::Node(access) => Shape::Other(*access),
            Item::File(_) | Item::Unreadable(_) => Shape::Other(Access::default()),
        };
        Some(shape)
    }

    fn resolve(&self, path: &str) -> Option<String> {
        resolve(path, |step| self.shape_of_resolved(step))
    }

    pub(super) fn shape(&self, path: &str) -> Option<Shape> {
        let (parent, name) = path.rsplit_once('/')?;
        let parent = self.resolve(parent)?;
        self.shape_of_resolved(&format!("{parent}/{name}"))
    }

    pub(crate) fn exists(&self, path: &str) -> bool {
        self.resolve(path).is_some()
    }

    pub(super) fn access(&self, path: &str) -> Option<Access> {
        let path = self.resolve(path)?;
        match self.shape_of_resolved(&path)? {
            Shape::Other(access) => Some(access),
            Shape::Directory | Shape::Link(_) => Some(Access::default()),
        }
    }

    pub(super) fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let item = self.resolve(path).and_then(|path| self.items.get(&path));
        let errno = match item {
            Some(Item::File(bytes)) if bytes.len() <= FILE_LIMIT => return Ok(bytes.clone()),
            Some(Item::Unreadable(libc::ETIMEDOUT)) => return Err(watchdog::timed_out()),
            Some(Item::Unreadable(errno)) => *errno,
            Some(Item::File(_)) => libc::EFBIG,
            Some(Item::Directory) => libc::EISDIR,
            Some(Item::Node(_)) => libc::ENXIO,
            Some(Item::Link(_)) | None => libc::ENOENT,
        };
        Err(io::Error::from_raw_os_error(errno))
    }

    pub(super) fn head(&self, path: &str, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = self.read(path)?;
        bytes.truncate(count);
        Ok(bytes)
    }

    pub(super) fn is_denied(&self, path: &str) -> bool {
        self.read(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
    }

    pub(super) fn list(&self, path: &str) -> Vec<String> {
        let Some(directory) = self.resolve(path) else {
            return Vec::new();
        };
        let prefix = directory + "/";

        // The paths are sorted, so all that is below the directory comes in one run.
        let mut names = Vec::new();
        for (path, _) in self.items.range(prefix.clone()..) {
            let Some(name) = path.strip_prefix(&prefix) else {
                break;
            };
            if !name.contains('/') {
                names.push(name.to_owned());
            }
        }
        names
    }
}

fn write_node(path: &Path, minor: u32) -> io::Result<()> {
    let number = makedev(SPARE_MAJOR, minor);
    if mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), number).is_err() {
        fs::write(path, "")?;
    }
    fs::set_permissions(path, fs::Permissions::from_mode(0o666))
}
