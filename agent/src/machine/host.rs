//! The machine that a command looks at.

use std::path::{Path, PathBuf};

use devagent_catalog::{Root, RootError, demo, text};

use crate::base::failure::{Code, Result};
use crate::base::{files, process, users};
use crate::config::global::Global;

#[derive(Clone, Debug)]
pub struct Machine {
    pub root: Root,
    /// The library that the probe process is to load in place of the driver's own.
    pub(super) library: Option<PathBuf>,
    /// Distinguishes this machine from the others that one user may look at.
    pub key: String,
}

impl Machine {
    pub fn open(global: &Global) -> Result<Self> {
        let root = open_root(global)?;
        if root.is_live()
            && !root.is_host()
            && let Some(passwd) = root.locate("/etc/passwd")
        {
            users::read_only_from(passwd);
        }
        Ok(Self {
            root,
            library: global.nvml_library.clone(),
            key: Self::key_of(global),
        })
    }

    pub fn key_of(global: &Global) -> String {
        if let Some(name) = &global.demo {
            return format!("demo {name}");
        }
        let path = root_path(global);
        match path.canonicalize() {
            Ok(canonical) => canonical.display().to_string(),
            Err(_) => path.display().to_string(),
        }
    }

    /// The key by which the node's own users know the machine. A DaemonSet sees the same machine at
    /// `/host`.
    pub fn key_for_users(&self) -> String {
        if self.root.is_live() {
            "/".to_owned()
        } else {
            self.key.clone()
        }
    }

    /// What is odd about the root that the user has named.
    pub fn warning(&self) -> Option<String> {
        if self.root.exists("/sys") {
            return None;
        }
        Some(format!(
            "{} has no sys folder, so it is not a machine's root",
            self.key
        ))
    }

    /// An id that changes when either this kernel or the machine under the root boots.
    pub fn boot(&self) -> String {
        let own = process::boot_id();
        match self.root.boot_id() {
            Some(of_root) if of_root != own => format!("{own} {of_root}"),
            _ => own,
        }
    }
}

fn root_path(global: &Global) -> &Path {
    global.root.as_deref().unwrap_or(Path::new("/"))
}

fn open_root(global: &Global) -> Result<Root> {
    if let Some(name) = &global.demo {
        let tree = demo::tree(name).map_err(|error| Code::Usage.because(error))?;
        return Ok(tree.into());
    }
    let path = root_path(global);
    Root::open(path).map_err(|error| Code::Usage.because(with_suggestion(&error, path)))
}

fn with_suggestion(error: &RootError, path: &Path) -> String {
    match similar_root(path) {
        Some(similar) => format!("{error}; did you mean {similar:?}?"),
        None => error.to_string(),
    }
}

/// For a path that does not exist, the root beside it that has the most similar name.
fn similar_root(path: &Path) -> Option<PathBuf> {
    if path.exists() {
        return None;
    }
    let name = path.file_name()?.to_str()?;
    let parent = path.parent()?;

    let mut roots = Vec::new();
    // The parent of a bare name is the empty path, which cannot be listed.
    for entry in files::list_folder(&parent.join(".")) {
        if entry.path().join("sys").is_dir()
            && let Ok(name) = entry.file_name().into_string()
        {
            roots.push(name);
        }
    }

    let nearest = text::nearest(name, roots.iter().map(String::as_str))?;
    Some(parent.join(nearest))
}
