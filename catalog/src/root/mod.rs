//! The one way to the machine's files.
//!
//! Paths are always the host's (`/sys/class/drm`), whether the files are the running system's, a
//! folder's or a tree's in memory.

pub(crate) mod archive;
pub(crate) mod barrier;
mod folder;
mod part;
pub(crate) mod pulse;
mod read_log;
pub(crate) mod shape;
mod source;
pub(crate) mod tree;
mod watchdog;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

use self::archive::SnapshotError;
use self::folder::Folder;
use self::pulse::{Heartbeat, Pulses};
use self::read_log::ReadLog;
use self::shape::{Access, PROBES_FILE, Shape, Stamp, invalid};
use self::source::Source;
use self::tree::Tree;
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

impl RootError {
    fn unreadable(path: &Path, cause: io::Error) -> Self {
        Self::Unreadable {
            path: path.to_owned(),
            cause,
        }
    }
}

/// A machine's `/sys`, `/proc` and `/dev`. Clones are cheap and read the same files.
#[derive(Clone, Debug)]
pub struct Root {
    source: Arc<Source>,
    live: bool,
    watchdog: Arc<Watchdog>,
    pulses: Arc<Pulses>,
    /// This is set in the clone that a guarded job reads through.
    attempt: Option<Arc<Attempt>>,
    /// This is set in the clone that a snapshot is taken through.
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
        let metadata = path
            .metadata()
            .map_err(|cause| RootError::unreadable(path, cause))?;
        if metadata.is_file() {
            let tree = archive::load(path).map_err(|cause| RootError::Snapshot {
                path: path.to_owned(),
                cause,
            })?;
            return Ok(tree.into());
        }

        let folder = Folder::open(path).map_err(|cause| RootError::unreadable(path, cause))?;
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

    /// Whether this is a demo or a snapshot, packed or not, and so certainly another machine than
    /// this one.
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

    /// How often a file could not be opened because this process had no descriptor to spare. A scan
    /// during which the count grows has missed devices that are there.
    pub fn descriptor_shortages(&self) -> u64 {
        match &*self.source {
            Source::Folder(folder) => folder.descriptor_shortages(),
            Source::Tree(_) => 0,
        }
    }

    /// Where this process finds a host path.
    pub fn locate(&self, host_path: &str) -> Option<PathBuf> {
        let folder = self.folder()?;
        Some(folder.join(host_path.trim_start_matches('/')))
    }

    /// An id that changes at each boot of the machine.
    pub fn boot_id(&self) -> Option<String> {
        self.guarded(|root| root.proc("sys/kernel/random/boot_id").text())
    }

    /// Whether a host path exists. Under a root, a device node counts as present even if it is a
    /// plain file.
    pub fn exists(&self, host_path: &str) -> bool {
        self.at(host_path).exists()
    }

    /// Runs `job` so that no read can hold it up for long: one that blocks fails with `TimedOut`
    /// instead. The job may be started several times.
    pub(crate) fn guarded<T: Send + 'static>(
        &self,
        job: impl Fn(&Self) -> T + Send + Sync + 'static,
    ) -> T {
        let finish = self.start_guarded(job);
        finish()
    }

    /// Like [`Self::guarded`], but the job runs beside the caller until the returned function is
    /// called.
    pub(crate) fn start_guarded<T: Send + 'static>(
        &self,
        job: impl Fn(&Self) -> T + Send + Sync + 'static,
    ) -> Box<dyn FnOnce() -> T + '_> {
        // No read of a tree can block.
        if matches!(*self.source, Source::Tree(_)) {
            return Box::new(move || job(self));
        }

        let root = self.clone();
        let finish = self.watchdog.start(
            move |attempt| {
                job(&Self {
                    attempt,
                    ..root.clone()
                })
            },
            |path| self.source.inode(path),
        );
        Box::new(finish)
    }

    /// The paths that this guarded job has gone without so far, because their reads block.
    pub(crate) fn blocked_reads(&self) -> Vec<String> {
        match &self.attempt {
            Some(attempt) => attempt.skipped(),
            None => Vec::new(),
        }
    }

    /// Runs `job`, and returns its result with a tree of all that it read.
    pub(crate) fn with_read_log<T>(&self, job: impl FnOnce(&Self) -> T) -> (T, Tree) {
        let read_log = Arc::new(ReadLog::default());
        let result = job(&Self {
            read_log: Some(read_log.clone()),
            ..self.clone()
        });
        (result, read_log.to_tree(&self.source))
    }

    pub(crate) fn has_read_log(&self) -> bool {
        self.read_log.is_some()
    }

    pub(crate) fn at(&self, host_path: impl Into<String>) -> Entry<'_> {
        Entry {
            root: self,
            path: host_path.into(),
        }
    }

    pub(crate) fn sys(&self, path: impl Display) -> Entry<'_> {
        self.at(format!("/sys/{path}"))
    }

    pub(crate) fn proc(&self, path: impl Display) -> Entry<'_> {
        self.at(format!("/proc/{path}"))
    }

    pub(crate) fn dev(&self, path: impl Display) -> Entry<'_> {
        self.at(format!("/dev/{path}"))
    }

    /// The host paths that exist and that `pattern` matches. Its last part may have one `*`.
    pub fn find(&self, pattern: &str) -> Vec<String> {
        self.matching(pattern)
            .into_iter()
            .map(Entry::into_path)
            .collect()
    }

    /// Like [`Self::find`], but with an entry for each path.
    pub(crate) fn matching(&self, pattern: &str) -> Vec<Entry<'_>> {
        let (folder, name) = pattern.rsplit_once('/').unwrap_or_default();
        let Some((prefix, suffix)) = name.split_once('*') else {
            let entry = self.at(pattern);
            return if entry.exists() {
                vec![entry]
            } else {
                Vec::new()
            };
        };

        let mut entries = self.at(folder).list();
        entries.retain(|entry| match entry.name().strip_prefix(prefix) {
            Some(rest) => rest.ends_with(suffix),
            None => false,
        });
        entries
    }
}

impl From<Tree> for Root {
    fn from(tree: Tree) -> Self {
        Self::new(Source::Tree(tree), false)
    }
}

impl<'r> Entry<'r> {
    /// Compares a heartbeat's count, which was just read from this file, with the earlier ones.
    pub fn beat(&self, count: u64) -> Heartbeat {
        self.root
            .pulses
            .observe(&self.path, count, self.root.live, Instant::now())
    }

    pub fn join(&self, name: impl Display) -> Entry<'r> {
        Entry {
            root: self.root,
            path: format!("{}/{name}", self.path),
        }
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
        let root = self.root;
        let Some(attempt) = &root.attempt else {
            return operation();
        };
        root.watchdog.watch(
            attempt,
            &self.path,
            || root.source.inode(&self.path),
            operation,
        )
    }

    /// A whole text file.
    pub fn contents(&self) -> io::Result<String> {
        let result = self.watched(|| self.root.source.read(&self.path));
        self.record_read(&result);
        into_text(result?)
    }

    /// The first bytes of a file of any size and content.
    pub fn head(&self, count: usize) -> io::Result<Vec<u8>> {
        let result = self.watched(|| self.root.source.head(&self.path, count));
        self.record_read(&result);
        result
    }

    /// Whether a device cgroup or the node's mode keeps this process from a node. The node is not
    /// opened.
    pub fn is_denied(&self) -> bool {
        let is_denied = self.root.source.is_denied(&self.path);
        if is_denied {
            self.record_read(&Err(io::Error::from_raw_os_error(libc::EPERM)));
        }
        is_denied
    }

    /// An attribute's one value, which may be empty.
    pub fn read(&self) -> io::Result<String> {
        let text = self.contents()?;
        if text.len() > VALUE_LIMIT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(text.trim().to_owned())
    }

    /// An attribute's value, if it has one.
    pub fn text(&self) -> Option<String> {
        match self.read() {
            Ok(text) if !text.is_empty() => Some(text),
            _ => None,
        }
    }

    pub fn parse<T: FromStr>(&self) -> Option<T> {
        self.text()?.parse().ok()
    }

    /// A value such as `0x10de`.
    pub fn hex<T: TryFrom<u32>>(&self) -> Option<T> {
        let text = self.text()?;
        let digits = text.strip_prefix("0x")?;
        let value = u32::from_str_radix(digits, 16).ok()?;
        T::try_from(value).ok()
    }

    /// A directory's entries in natural order. There are none if it cannot be read.
    pub fn list(&self) -> Vec<Entry<'r>> {
        let mut entries = self.list_unsorted();
        let name_start = self.path.len() + 1;
        entries
            .sort_unstable_by(|a, b| text::natural(&a.path[name_start..], &b.path[name_start..]));
        entries
    }

    pub fn list_unsorted(&self) -> Vec<Entry<'r>> {
        let names = self.root.source.list(&self.path);
        let mut entries = Vec::with_capacity(names.len());
        for name in names {
            let entry = self.join(name);
            entry.record_visit();
            entries.push(entry);
        }
        entries
    }

    /// Why a directory that is there cannot be listed.
    pub fn list_error(&self) -> Option<io::Error> {
        self.root.source.list_error(&self.path)
    }

    /// The entries that are called `prefix` and a number, with their numbers.
    pub fn numbered(&self, prefix: &str) -> Vec<(u32, Entry<'r>)> {
        let mut numbered = Vec::new();
        for entry in self.list() {
            if let Some(number) = text::number_after(prefix, entry.name()) {
                numbered.push((number, entry));
            }
        }
        numbered
    }

    /// The target of a symbolic link, as written.
    pub fn link(&self) -> Option<String> {
        self.record_visit();
        match self.root.source.shape(&self.path)? {
            Shape::Link(target) => Some(target),
            Shape::Directory | Shape::Other(_) => None,
        }
    }

    pub fn exists(&self) -> bool {
        self.record_visit();
        self.root.source.exists(&self.path)
    }

    /// Who may open a node, or `None` if there is no such node.
    pub fn access(&self) -> Option<Access> {
        self.record_visit();
        self.root.source.access(&self.path)
    }

    /// `None` in a tree in memory, which never changes.
    pub fn stamp(&self) -> Option<Stamp> {
        self.root.source.stamp(&self.path)
    }

    /// Logs a read, and keeps it for a snapshot. Callers therefore need not log a failed read.
    fn record_read(&self, result: &io::Result<Vec<u8>>) {
        match result {
            Ok(bytes) => tracing::trace!("read {} bytes of {:?}", bytes.len(), self.path),
            // Most drivers lack some of the files that are looked for.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                tracing::trace!("there is no {:?}", self.path);
            }
            Err(error) => tracing::debug!("cannot read {:?}: {error}", self.path),
        }

        if let Some(read_log) = &self.root.read_log {
            read_log.record_read(&self.path, result);
        }
    }

    fn record_visit(&self) {
        if let Some(read_log) = &self.root.read_log {
            read_log.record_visit(&self.path);
        }
    }
}

/// A file's bytes as text. Some kernels end their lists with NUL bytes, which are no part of it.
fn into_text(bytes: Vec<u8>) -> io::Result<String> {
    const NOT_TEXT: &str = "it is not text";

    let mut text = String::from_utf8(bytes).map_err(|_| invalid(NOT_TEXT))?;
    if let Some(end) = text.find('\0') {
        let is_padding = text[end..].chars().all(|c| c == '\0' || c == '\n');
        if !is_padding {
            return Err(invalid(NOT_TEXT));
        }
        text.truncate(end);
    }
    Ok(text)
}
