//! The files of each prepared claim: a CDI spec, and beside it a list of what the claim holds.
//!
//! That list is needed because the kubelet's own list of what pods hold comes later, and leaves out
//! init containers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::atomic_file;
use crate::kubernetes::blocking;
use crate::kubernetes::dra::claim_error::ClaimError;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::shared::cdi;
use crate::shared::domain::DOMAIN;

pub(super) const CDI_CLASS: &str = "claim";
/// Container engines read only `.json` and `.yaml`, so they pass over a file with this extension.
const HOLDS_EXTENSION: &str = "held";

pub(super) fn spec_path(folder: &Path, uid: &str) -> PathBuf {
    folder.join(cdi::file_name(CDI_CLASS, Some(uid)))
}

/// The UIDs of the prepared claims.
pub(super) fn uids(folder: &Path) -> io::Result<Vec<String>> {
    let names = file_names(folder)?;
    let uids = names.iter().filter_map(|name| uid_of_holds_file(name));
    Ok(uids.map(str::to_owned).collect())
}

pub(super) async fn write(
    spec_path: PathBuf,
    spec: String,
    holds: Vec<PodAllocation>,
) -> io::Result<()> {
    blocking::run(move || {
        let holds_path = spec_path.with_extension(HOLDS_EXTENSION);
        write_if_changed(&holds_path, &serde_json::to_string(&holds)?)?;
        write_if_changed(&spec_path, &spec)
    })
    .await
}

pub(super) fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }

    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    atomic_file::replace_in_shared_folder(path, text.as_bytes(), 0o644)
}

pub(super) async fn remove(spec_path: &Path) -> Result<(), ClaimError> {
    remove_file(spec_path).await?;
    remove_file(&spec_path.with_extension(HOLDS_EXTENSION)).await
}

pub(super) async fn remove_file(path: &Path) -> Result<(), ClaimError> {
    match tokio::fs::remove_file(path).await {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(ClaimError::file("remove", path, error))
        }
        _ => Ok(()),
    }
}

/// Reads what all prepared claims hold.
#[derive(Default)]
pub(super) struct HoldReader {
    /// What each file had when it could last be read.
    holds: BTreeMap<PathBuf, Vec<PodAllocation>>,
    /// The errors of the last read. The files are read at each poll, so only a new error is logged.
    last_errors: BTreeSet<String>,
}

/// Each file's holds, or why it cannot be read.
type Files = Vec<(PathBuf, io::Result<Vec<PodAllocation>>)>;

impl HoldReader {
    /// A file that cannot be read keeps its last holds. Only a file that has gone frees them.
    pub async fn read(&mut self, folder: &Path) -> Vec<PodAllocation> {
        let owned_folder = folder.to_owned();
        let files = blocking::run(move || read_folder(&owned_folder)).await;

        let errors = match files {
            Ok(files) => self.update(files),
            Err(error) => BTreeSet::from([describe(folder, &error)]),
        };
        for error in errors.difference(&self.last_errors) {
            tracing::warn!("{error}");
        }
        self.last_errors = errors;
        self.holds.values().flatten().cloned().collect()
    }

    /// Returns the errors.
    fn update(&mut self, files: Files) -> BTreeSet<String> {
        let mut earlier = std::mem::take(&mut self.holds);
        let mut errors = BTreeSet::new();
        for (path, result) in files {
            let holds = match result {
                Ok(holds) => holds,
                // The claim was unprepared while the folder was being read.
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                Err(error) => {
                    errors.insert(describe(&path, &error));
                    earlier.remove(&path).unwrap_or_default()
                }
            };
            self.holds.insert(path, holds);
        }
        errors
    }
}

fn describe(path: &Path, error: &io::Error) -> String {
    format!("cannot read what prepared claims hold from {path:?}: {error}")
}

fn read_folder(folder: &Path) -> io::Result<Files> {
    let mut files = Files::new();
    for name in file_names(folder)? {
        if uid_of_holds_file(&name).is_some() {
            let path = folder.join(name);
            let holds = read_holds(&path);
            files.push((path, holds));
        }
    }
    Ok(files)
}

pub(super) fn file_names(folder: &Path) -> io::Result<Vec<String>> {
    let entries = match folder.read_dir() {
        // The folder is made with the first claim.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        result => result?,
    };
    entries
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

fn uid_of_holds_file(name: &str) -> Option<&str> {
    name.strip_prefix(&format!("{DOMAIN}-{CDI_CLASS}_"))?
        .strip_suffix(&format!(".{HOLDS_EXTENSION}"))
}

fn read_holds(path: &Path) -> io::Result<Vec<PodAllocation>> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_damaged_file_keeps_its_holds_until_it_is_removed() {
        let folder = tempfile::tempdir().unwrap();
        let holds = r#"[{"pod": "a/b", "resource": "devagent.io", "id": "gpu", "container": ""}]"#;
        let claim = folder.path().join("devagent.io-claim_1.held");
        fs::write(&claim, holds).unwrap();
        fs::write(folder.path().join("devagent.io-claim_1.json"), "{}").unwrap();
        fs::write(folder.path().join("example.com-claim.held"), "x").unwrap();
        let mut reader = HoldReader::default();
        assert_eq!(reader.read(folder.path()).await.len(), 1);
        assert!(reader.last_errors.is_empty());

        fs::write(&claim, "[{").unwrap();
        assert_eq!(reader.read(folder.path()).await.len(), 1);
        assert!(reader.last_errors.first().unwrap().contains("claim_1.held"));

        fs::remove_file(&claim).unwrap();
        assert!(reader.read(folder.path()).await.is_empty());
    }

    #[tokio::test]
    async fn a_missing_folder_is_no_error() {
        let folder = tempfile::tempdir().unwrap();
        let mut reader = HoldReader::default();

        assert!(reader.read(&folder.path().join("cdi")).await.is_empty());
        assert!(reader.last_errors.is_empty());
    }
}
