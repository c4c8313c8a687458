//! Writes the ticket of a card that is given up, while the evidence is fresh.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::base::failure::{Code, Result, cannot};
use crate::base::program;
use crate::config::global::Global;
use crate::repair::plan::Card;

const TIMEOUT: Duration = Duration::from_secs(120);

/// Returns the ticket's path. It replaces that of the slot's last failure, so tickets do not pile up.
pub fn write(global: &Global, state_dir: &Path, card: &Card<'_>) -> Result<PathBuf> {
    let folder = state_dir.join("tickets");
    fs::create_dir_all(&folder).map_err(cannot("create", &folder))?;
    let path = folder.join(format!("{}.tar.gz", card.id));

    let mut command = global.own_command();
    command
        .args(["ticket", card.main_device().id.as_str(), "--output"])
        .arg(&path);
    program::stdout_of(&mut command, TIMEOUT).map_err(|error| Code::Failed.because(error))?;
    Ok(path)
}
