//! The files of each prepared claim: a CDI spec, and beside it a list of what the claim holds.
//!
//! That list is needed because the kubelet's own list of what pods hold comes later, and leaves out
//! init containers.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::atomic_file::{self, Durability};
use crate::kubernetes::blocking;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::shared::domain::DOMAIN;

/// Container engines read only `.json` and `.yaml`, so they pass over a file with this extension.
const HOLDS_EXTENSION: &str = "held";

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

fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }

    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    atomic_file::replace(path, text.as_bytes(), 0o644, Durability::Process)
}

pub(super) async fn remove(spec_path: &Path) -> io::Result<()> {
    for path in [spec_path, &spec_path.with_extension(HOLDS_EXTENSION)] {
        if let Err(error) = tokio::fs::remove_file(path).await
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}

/// Reads what all prepared claims hold.
#[derive(Default)]
pub(super) struct HoldReader {
    /// The errors of the last read. The files are read at each poll, so only a new error is logged.
    last_errors: BTreeSet<String>,
}

impl HoldReader {
    /// The holds in a file that cannot be read are left out.
    pub async fn read(&mut self, folder: &Path) -> Vec<PodAllocation> {
        let owned_folder = folder.to_owned();
        let mut scan = Scan::default();
        match blocking::run(move || Scan::of(&owned_folder)).await {
            Ok(done) => scan = done,
            Err(error) => scan.add_error(folder, &error),
        }

        for error in scan.errors.difference(&self.last_errors) {
            tracing::warn!("{error}");
        }
        self.last_errors = scan.errors;
        scan.holds
    }
}

/// The outcome of one pass over the folder.
#[derive(Default)]
struct Scan {
    holds: Vec<PodAllocation>,
    errors: BTreeSet<String>,
}

impl Scan {
    fn of(folder: &Path) -> io::Result<Self> {
        let mut scan = Self::default();
        for entry in folder.read_dir()? {
            match entry {
                Ok(entry) => scan.add_file(&entry.path()),
                Err(error) => scan.add_error(folder, &error),
            }
        }
        Ok(scan)
    }

    fn add_file(&mut self, path: &Path) {
        if !is_holds_file(path) {
            return;
        }
        match read_holds(path) {
            Ok(holds) => self.holds.extend(holds),
            Err(error) => self.add_error(path, &error),
        }
    }

    /// Absence is no error: the folder is made with the first claim, and a claim can be unprepared
    /// while the folder is being read.
    fn add_error(&mut self, path: &Path, error: &io::Error) {
        if error.kind() != io::ErrorKind::NotFound {
            let message = format!("cannot read what prepared claims hold from {path:?}: {error}");
            self.errors.insert(message);
        }
    }
}

fn is_holds_file(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension == HOLDS_EXTENSION)
        && path
            .file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with(DOMAIN))
}

fn read_holds(path: &Path) -> io::Result<Vec<PodAllocation>> {
    Ok(serde_json::from_slice(&fs::read(path)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_an_error_and_the_others_are_still_read() {
        let folder = tempfile::tempdir().unwrap();
        let holds = r#"[{"pod": "a/b", "resource": "devagent.io", "id": "gpu", "container": ""}]"#;
        for (name, text) in [
            ("devagent.io-claim_good.held", holds),
            ("devagent.io-claim_damaged.held", "[{"),
            ("devagent.io-claim_good.json", "{}"),
            ("example.com-claim.held", "x"),
        ] {
            fs::write(folder.path().join(name), text).unwrap();
        }

        let scan = Scan::of(folder.path()).unwrap();
        assert_eq!(scan.holds.len(), 1);
        assert_eq!(scan.errors.len(), 1);
        assert!(scan.errors.first().unwrap().contains("claim_damaged.held"));
    }

    #[test]
    fn a_missing_folder_is_no_error() {
        let folder = tempfile::tempdir().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let mut reader = HoldReader::default();

        assert!(
            runtime
                .block_on(reader.read(&folder.path().join("cdi")))
                .is_empty()
        );
        assert!(reader.last_errors.is_empty());
    }
}
