//! The files of the claims that are prepared: a CDI spec, and beside it a list of what the claim holds.
//!
//! The kubelet's own list of what pods hold comes later, and leaves out init containers.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use crate::atomic_file::{self, Durability};
use crate::kubernetes::blocking;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::shared::domain::DOMAIN;

/// Container engines read only `.json` and `.yaml`.
const HELD: &str = "held";

fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    atomic_file::replace(path, text.as_bytes(), 0o644, Durability::Process)
}

pub(super) async fn write(spec_path: PathBuf, spec: String, held: Vec<PodAllocation>) -> io::Result<()> {
    blocking::run(move || {
        write_if_changed(&spec_path.with_extension(HELD), &serde_json::to_string(&held)?)
            .and_then(|()| write_if_changed(&spec_path, &spec))
    })
    .await
}

pub(super) async fn remove(spec_path: &Path) -> io::Result<()> {
    for path in [spec_path, &spec_path.with_extension(HELD)] {
        tokio::fs::remove_file(path)
            .await
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}

/// What all prepared claims hold. The folder is made with the first of them.
pub(super) async fn held(folder: PathBuf) -> Vec<PodAllocation> {
    let read = move || {
        let is_own = |path: &PathBuf| {
            path.extension().is_some_and(|end| end == HELD)
                && path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DOMAIN))
        };
        let files = folder.read_dir()?.flatten().map(|entry| entry.path()).filter(is_own);
        Ok(files
            .filter_map(|path| serde_json::from_slice::<Vec<PodAllocation>>(&fs::read(path).ok()?).ok())
            .flatten()
            .collect())
    };
    blocking::run(read).await.unwrap_or_default()
}
