//! Writes files so that a reader, a crash or a full disk never leaves half of one.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use devagent_exporters::slurm::GresConf;
use devagent_exporters::{Body, Format};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::failure::{Code, Result, cannot};

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// Survives the process.
    Process,
    /// Survives a loss of power.
    Power,
}

/// Replaces a file atomically, keeping its mode and owner. A new file gets `mode`. A link is followed.
pub fn replace(path: &Path, content: &[u8], mode: u32, durability: Durability) -> Result<()> {
    let write = || -> io::Result<()> {
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return fs::write(path, content);
        }
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        folder.metadata()?;
        // The readers of CDI and NFD folders pass over a name like this.
        let mut file = tempfile::Builder::new().prefix(".devagent-").suffix(".tmp").tempfile_in(folder)?;
        if let Some(old) = &old {
            // Only root may give a file away; anyone else who may replace it becomes its owner.
            fchown(file.as_file(), Some(old.uid()), Some(old.gid())).unwrap_or_default();
        }
        file.as_file().set_permissions(old.map_or(Permissions::from_mode(mode), |old| old.permissions()))?;
        file.as_file_mut().write_all(content)?;
        if durability == Durability::Power {
            file.as_file().sync_all()?;
        }
        // ext4 writes a file out when a plain rename replaces another, which would add a millisecond to every lease.
        let exchange = || renameat_with(CWD, file.path(), CWD, &path, RenameFlags::EXCHANGE);
        if durability == Durability::Power || exchange().is_err() {
            file.persist(&path)?;
        }
        if durability == Durability::Power { File::open(folder)?.sync_all() } else { Ok(()) }
    };
    write().map_err(cannot("write", path))
}

/// A file's content, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some).map_err(cannot("read", path)),
    }
}

/// Takes an exclusive lock that lasts as long as the file is open. `waiting` is called if another process has it.
pub fn lock(path: &Path, waiting: impl FnOnce()) -> Result<File> {
    let file = File::options().create(true).append(true).mode(0o600).open(path).map_err(cannot("open", path))?;
    if file.try_lock().is_err() {
        waiting();
        file.lock().map_err(cannot("lock", path))?;
    }
    Ok(file)
}

/// One file that differs from its export. `None` is a file that does not, or should not, exist.
pub struct Change {
    pub path: PathBuf,
    old: Option<String>,
    new: Option<String>,
}

impl Change {
    /// The files at `path` that differ from `body`.
    pub fn all(path: &Path, body: Body) -> Result<Vec<Self>> {
        let files = match body {
            Body::Text(text) => vec![(path.to_owned(), Some(text))],
            Body::Folder(files) => files.into_iter().map(|(name, text)| (path.join(name), text)).collect(),
        };
        let mut changes = Vec::new();
        for (path, new) in files {
            // A terminal or a pipe has no content to compare.
            let is_stream = path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
            let old =
                if is_stream { None } else { read(&path)?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()) };
            if old != new {
                changes.push(Self { path, old, new });
            }
        }
        Ok(changes)
    }

    pub fn difference(&self) -> String {
        let [old, new] = [&self.old, &self.new].map(|text| text.as_deref().unwrap_or_default());
        let name = self.path.display();
        similar::TextDiff::from_lines(old, new)
            .unified_diff()
            .header(&format!("{name}"), &format!("{name} (current)"))
            .to_string()
    }

    /// Refuses to harm a gres.conf, unless forced to.
    pub fn apply(&self, format: Format, force: bool) -> Result<()> {
        let Some(new) = &self.new else { return fs::remove_file(&self.path).map_err(cannot("remove", &self.path)) };
        let parse = |text: &str| GresConf::parse(text, &|_| None);
        let harm = self
            .old
            .as_ref()
            .filter(|_| format == Format::Gres && !force)
            .and_then(|old| parse(old).harm_from(&parse(new)));
        if let Some(harm) = harm {
            let path = self.path.display();
            let advice = "That can abort running jobs: drain the node, then use `devagent export gres -o` with --force";
            return Err(Code::Failed.because(format!("{path} is left as it is, because {harm}. {advice}")));
        }
        if let Some(folder) = self.path.parent().filter(|_| format == Format::Cdi) {
            fs::create_dir_all(folder).map_err(cannot("create", folder))?;
        }
        replace(&self.path, new.as_bytes(), 0o644, Durability::Power)
    }
}
