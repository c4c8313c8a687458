//! The one way to the machine's files.
//!
//! Paths are always the host's (`/sys/class/drm`), whether the files are the running system's, a folder's or a tree's
//! in memory.

pub(crate) mod archive;
pub(crate) mod barrier;
mod folder;
pub(crate) mod pulse;
mod read_log;
pub(crate) mod shape;
pub(crate) mod tree;
mod watchdog;

use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

use self::archive::SnapshotError;
use self::folder::Folder;
use self::pulse::{Beat, Pulses};
use self::read_log::ReadLog;
use self::shape::{Access, FILE_LIMIT, PROBES_FILE, Shape, invalid, resolve};
use self::tree::{Item, Tree};
use self::watchdog::{Attempt, Watchdog};
use crate::text;

/// The most that an attribute with one value may hold: a page.
const VALUE_LIMIT: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub enum RootError {
    #[error("cannot read the root {path:?}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot read the snapshot {path:?}: {cause}")]
    Snapshot { path: PathBuf, cause: SnapshotError },
}

#[derive(Debug)]
enum Source {
    Folder(Folder),
    Tree(Tree),
}

/// A machine's `/sys`, `/proc` and `/dev`. Clones are cheap and read the same files.
#[derive(Clone, Debug)]
pub struct Root {
    source: Arc<Source>,
    live: bool,
    watchdog: Arc<Watchdog>,
    pulses: Arc<Pulses>,
    attempt: Option<Arc<Attempt>>,
    read_log: Option<Arc<ReadLog>>,
}

/// A path under a root.
#[derive(Clone, Debug)]
pub(crate) struct Entry<'r> {
    root: &'r Root,
    path: String,
}

impl Root {
    /// Opens a folder, `/` included, or a snapshot.
    pub fn open(path: &Path) -> Result<Self, RootError> {
        let unreadable = |cause| RootError::Unreadable { path: path.to_owned(), cause };
        if path.metadata().map_err(unreadable)?.is_file() {
            let tree = archive::load(path).map_err(|cause| RootError::Snapshot { path: path.to_owned(), cause })?;
            return Ok(tree.into());
        }
        let folder = Folder::open(path).map_err(unreadable)?;
        let live = folder.has_real_sysfs() && !folder.exists(PROBES_FILE);
        Ok(Self::new(Source::Folder(folder), live))
    }

    fn new(source: Source, live: bool) -> Self {
        Self {
            source: Arc::new(source),
            live,
            watchdog: Arc::default(),
            pulses: Arc::default(),
            attempt: None,
            read_log: None,
        }
    }

    /// Whether this is the running kernel's view, so that drivers and libraries can be asked too.
    pub fn is_live(&self) -> bool {
        self.live
    }

    /// Whether it is a demo or a snapshot, packed or not, and so certainly another machine than this one.
    pub fn is_replay(&self) -> bool {
        self.folder().is_none() || self.exists(archive::MANIFEST)
    }

    /// Whether this process's own `/` is the machine.
    pub fn is_host(&self) -> bool {
        self.live && self.folder() == Some(Path::new("/"))
    }

    /// The folder behind this root, unless it is in memory.
    pub fn folder(&self) -> Option<&Path> {
        match &*self.source {
            Source::Folder(folder) => Some(folder.path()),
            Source::Tree(_) => None,
        }
    }

    /// How often a file could not be opened because this process had no descriptor to spare. A scan during which this
    /// grows has missed devices that are there.
    pub fn descriptor_shortages(&self) -> u64 {
        match &*self.source {
            Source::Folder(folder) => folder.lacks.load(std::sync::atomic::Ordering::Relaxed),
            Source::Tree(_) => 0,
        }
    }

    /// Where this process finds a host path.
    pub fn locate(&self, host_path: &str) -> Option<PathBuf> {
        Some(self.folder()?.join(host_path.trim_start_matches('/')))
    }

    /// Changes at each boot of the machine.
    pub fn boot_id(&self) -> Option<String> {
        self.guarded(|root| root.proc("sys/kernel/random/boot_id").text())
    }

    /// Under a root, a device node counts as present even if it is a plain file.
    pub fn exists(&self, host_path: &str) -> bool {
        self.at(host_path).exists()
    }

    /// Runs `job` so that no read can hold it up for long: one that blocks fails with `TimedOut` instead. The job may
    /// be started several times.
    pub(crate) fn guarded<T: Send + 'static>(&self, job: impl Fn(&Self) -> T + Send + Sync + 'static) -> T {
        self.start_guarded(job)()
    }

    /// The same, but the job runs beside the caller until the returned function is called.
    pub(crate) fn start_guarded<T: Send + 'static>(
        &self,
        job: impl Fn(&Self) -> T + Send + Sync + 'static,
    ) -> Box<dyn FnOnce() -> T + '_> {
        if matches!(*self.source, Source::Tree(_)) {
            return Box::new(move || job(self));
        }
        let root = self.clone();
        Box::new(
            self.watchdog.start(move |attempt| job(&Self { attempt, ..root.clone() }), |path| self.at(path).inode()),
        )
    }

    pub(crate) fn at(&self, host_path: impl Into<String>) -> Entry<'_> {
        Entry { root: self, path: host_path.into() }
    }

    pub(crate) fn sys(&self, path: impl std::fmt::Display) -> Entry<'_> {
        self.at(format!("/sys/{path}"))
    }

    pub(crate) fn proc(&self, path: impl std::fmt::Display) -> Entry<'_> {
        self.at(format!("/proc/{path}"))
    }

    pub(crate) fn dev(&self, path: impl std::fmt::Display) -> Entry<'_> {
        self.at(format!("/dev/{path}"))
    }

    /// The host paths that exist and that `pattern` matches. Its last part may have one `*`.
    pub fn find(&self, pattern: &str) -> Vec<String> {
        self.matching(pattern).into_iter().map(Entry::into_path).collect()
    }

    /// The files that a path matches, whose last part may have one `*`.
    pub(crate) fn matching(&self, pattern: &str) -> Vec<Entry<'_>> {
        let (folder, name) = pattern.rsplit_once('/').unwrap_or_default();
        let Some((start, end)) = name.split_once('*') else {
            return Vec::from_iter(Some(self.at(pattern)).filter(Entry::exists));
        };
        let matches = |entry: &Entry<'_>| entry.name().strip_prefix(start).is_some_and(|rest| rest.ends_with(end));
        self.at(folder).list().into_iter().filter(matches).collect()
    }

    fn shape(&self, path: &str) -> Option<Shape> {
        match &*self.source {
            Source::Folder(folder) => folder.shape(path),
            Source::Tree(tree) => tree.shape(path),
        }
    }
}

impl From<Tree> for Root {
    fn from(tree: Tree) -> Self {
        Self::new(Source::Tree(tree), false)
    }
}

impl<'r> Entry<'r> {
    /// Takes the count that was just read from this file, which should move, and compares it with the earlier ones.
    pub fn beat(&self, count: u64) -> Beat {
        self.root.pulses.observe(&self.path, count, self.root.live, Instant::now())
    }

    pub fn join(&self, name: impl std::fmt::Display) -> Entry<'r> {
        Entry { root: self.root, path: format!("{}/{name}", self.path) }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn into_path(self) -> String {
        self.path
    }

    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Runs an operation on this path that may block in a driver.
    pub fn watched(&self, operation: impl FnOnce() -> io::Result<Vec<u8>>) -> io::Result<Vec<u8>> {
        match &self.root.attempt {
            Some(attempt) => self.root.watchdog.watch(attempt, &self.path, || self.inode(), operation),
            None => operation(),
        }
    }

    /// A whole text file. Some kernels end their lists with NUL bytes, which are no part of the text.
    pub fn contents(&self) -> io::Result<String> {
        let bytes = match &*self.root.source {
            Source::Folder(folder) => self.watched(|| folder.read(&self.path, FILE_LIMIT)),
            Source::Tree(tree) => tree.read(&self.path),
        };
        self.note_read(&bytes);
        let mut text = String::from_utf8(bytes?).map_err(|_| invalid("it is not text"))?;
        if let Some(end) = text.find('\0') {
            if text[end..].contains(|c: char| c != '\0' && c != '\n') {
                return Err(invalid("it is not text"));
            }
            text.truncate(end);
        }
        Ok(text)
    }

    /// The first bytes of a file of any size and content.
    pub fn head(&self, count: usize) -> io::Result<Vec<u8>> {
        let bytes = match &*self.root.source {
            Source::Folder(folder) => self.watched(|| folder.head(&self.path, count)),
            Source::Tree(tree) => tree.read(&self.path).map(|bytes| bytes.into_iter().take(count).collect()),
        };
        self.note_read(&bytes);
        bytes
    }

    /// Whether a device cgroup or its mode keeps this process from a node. The node is not opened.
    pub fn is_denied(&self) -> bool {
        let is_denied = match &*self.root.source {
            Source::Folder(folder) => folder.is_denied(&self.path),
            Source::Tree(tree) => tree.read(&self.path).is_err_and(|e| e.kind() == io::ErrorKind::PermissionDenied),
        };
        if is_denied {
            self.note_read(&Err(io::Error::from_raw_os_error(libc::EPERM)));
        }
        is_denied
    }

    /// An attribute's one value, which may be empty.
    pub fn read(&self) -> io::Result<String> {
        let text = self.contents()?;
        if text.len() > VALUE_LIMIT { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(text.trim().to_owned()) }
    }

    /// An attribute's value, if it has one.
    pub fn text(&self) -> Option<String> {
        self.read().ok().filter(|text| !text.is_empty())
    }

    pub fn parse<T: FromStr>(&self) -> Option<T> {
        self.text()?.parse().ok()
    }

    /// A value such as `0x10de`.
    pub fn hex<T: TryFrom<u32>>(&self) -> Option<T> {
        u32::from_str_radix(self.text()?.strip_prefix("0x")?, 16).ok()?.try_into().ok()
    }

    /// A directory's entries in natural order; none if it cannot be read.
    pub fn list(&self) -> Vec<Entry<'r>> {
        let mut entries = self.list_unsorted();
        let name = self.path.len() + 1..;
        entries.sort_unstable_by(|a, b| text::natural(&a.path[name.clone()], &b.path[name.clone()]));
        entries
    }

    pub fn list_unsorted(&self) -> Vec<Entry<'r>> {
        let names = match &*self.root.source {
            Source::Folder(folder) => folder.list(&self.path),
            Source::Tree(tree) => tree.list(&self.path),
        };
        names.iter().map(|name| self.join(name)).inspect(Self::note_visit).collect()
    }

    /// Why a directory that is there cannot be listed.
    pub fn list_error(&self) -> Option<io::Error> {
        match &*self.root.source {
            Source::Folder(folder) => folder.open_error(&self.path),
            Source::Tree(_) => None,
        }
    }

    /// The entries that are called `prefix` and a number, with their numbers.
    pub fn numbered(&self, prefix: &str) -> Vec<(u32, Entry<'r>)> {
        self.list().into_iter().filter_map(|entry| Some((text::number_after(prefix, entry.name())?, entry))).collect()
    }

    /// The target of a symbolic link, as written.
    pub fn link(&self) -> Option<String> {
        self.note_visit();
        match self.root.shape(&self.path)? {
            Shape::Link(target) => Some(target),
            _ => None,
        }
    }

    pub fn exists(&self) -> bool {
        self.note_visit();
        match &*self.root.source {
            Source::Folder(folder) => folder.exists(&self.path),
            Source::Tree(tree) => tree.exists(&self.path),
        }
    }

    /// `None` if there is no such node.
    pub fn access(&self) -> Option<Access> {
        self.note_visit();
        match &*self.root.source {
            Source::Folder(folder) => folder.access(&self.path),
            Source::Tree(tree) => tree.access(&self.path),
        }
    }

    fn inode(&self) -> Option<u64> {
        match &*self.root.source {
            Source::Folder(folder) => folder.inode(&self.path),
            Source::Tree(_) => None,
        }
    }

    fn note_read(&self, result: &io::Result<Vec<u8>>) {
        match result {
            Ok(bytes) => tracing::trace!("read {} bytes of {:?}", bytes.len(), self.path),
            // Most drivers lack some of the files that are looked for.
            Err(error) if error.kind() == io::ErrorKind::NotFound => tracing::trace!("there is no {:?}", self.path),
            Err(error) => tracing::debug!("cannot read {:?}: {error}", self.path),
        }
        if let Some(read_log) = &self.root.read_log {
            read_log.read(&self.path, result);
        }
    }

    fn note_visit(&self) {
        if let Some(read_log) = &self.root.read_log {
            read_log.visit(&self.path);
        }
    }
}

impl Root {
    /// Runs `job`, and returns with its result a tree of all that it read.
    pub(crate) fn with_read_log<T>(&self, job: impl FnOnce(&Self) -> T) -> (T, Tree) {
        let read_log = Arc::new(ReadLog::default());
        let result = job(&Self { read_log: Some(read_log.clone()), ..self.clone() });
        let mut tree = Tree::default();
        for (path, read) in read_log.paths().iter() {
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

    pub(crate) fn has_read_log(&self) -> bool {
        self.read_log.is_some()
    }
}
