//! Writes the ticket of a card that is given up, while the evidence is fresh.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use devagent_catalog::text;

use crate::base::failure::{Code, Result, cannot};
use crate::base::program;
use crate::config::global::Global;
use crate::repair::plan::Card;
use crate::repair::test_run::own_command;

const TIMEOUT: Duration = Duration::from_secs(120);

/// Returns the ticket's path. It replaces that of the slot's last failure, so tickets do not pile up.
pub fn write(global: &Global, state_dir: &Path, card: &Card<'_>) -> Result<PathBuf> {
    let folder = state_dir.join("tickets");
    fs::create_dir_all(&folder).map_err(cannot("create", &folder))?;
    let path = folder.join(format!("{}.tar.gz", card.id));

    let mut command = own_command(global);
    command
        .args(["ticket", card.main_device().id.as_str(), "--output"])
        .arg(&path);
    let output =
        program::run(&mut command, TIMEOUT).map_err(|error| Code::Failed.because(error))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(Code::Failed.because(text::printable(stderr.trim())));
    }
    Ok(path)
}
