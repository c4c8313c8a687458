//! Asks the host's lldpd what it has heard.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use devagent_catalog::{LldpTable, Root};

use crate::base::program::{self, ProgramError};
use crate::machine::host_program;

const CLIENT: &str = "lldpcli";
const USUAL_FOLDERS: &str = "/usr/sbin:/usr/bin:/usr/local/sbin:/usr/local/bin:/sbin";
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub(super) enum LldpError {
    #[error("{CLIENT} is not installed")]
    NoClient,
    #[error("{CLIENT} has failed: {0}")]
    Program(#[from] ProgramError),
    #[error("the answer of {CLIENT} is garbled: {0}")]
    Garbled(#[from] serde_json::Error),
}

pub(super) fn read_table(root: &Root) -> Result<LldpTable, LldpError> {
    let mut command = client(root).ok_or(LldpError::NoClient)?;
    let table = program::stdout_of(command.args(["-f", "json0", "show", "neighbors"]), TIMEOUT)?;
    Ok(LldpTable::parse(&table)?)
}

/// An agent in a container runs the host's own client, which knows its daemon's protocol.
fn client(root: &Root) -> Option<Command> {
    let mut folders: Vec<PathBuf> = Vec::new();
    if root.is_host() {
        folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    }
    folders.extend(env::split_paths(USUAL_FOLDERS));

    let path = folders
        .iter()
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(CLIENT).to_string_lossy().into_owned())
        .find(|path| root.exists(path))?;
    host_program::command(root, &path)
}
