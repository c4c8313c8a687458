//! Runs the vendor's own report for a ticket.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{fs, io};

use devagent_catalog::Device;

use crate::base::{executable, files, program};

/// The archive is made in memory.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// The files that the report has left, with their names. One that hangs on a dead card has often
/// written much by then, and that is kept.
pub(super) fn report(
    device: &Device,
    timeout: Duration,
    gaps: &mut Vec<String>,
) -> Vec<(String, Vec<u8>)> {
    let Some(words) = device.vendor_report() else {
        gaps.push("the vendor's report: devagent knows no command for it".to_owned());
        return Vec::new();
    };
    match run(words, timeout, gaps) {
        Ok(files) => files,
        Err(error) => {
            gaps.push(format!("the report of {}: {error}", words[0]));
            Vec::new()
        }
    }
}

fn run(
    words: &[&str],
    timeout: Duration,
    gaps: &mut Vec<String>,
) -> io::Result<Vec<(String, Vec<u8>)>> {
    let name = words[0];
    executable::find(name.as_ref(), std::env::var_os("PATH").as_deref())?;
    let folder = tempfile::tempdir()?;
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", "exec \"$@\" >output.txt 2>&1", "sh"])
        .args(words)
        .current_dir(folder.path());

    match program::run_in_group(command, &[], timeout, &AtomicBool::new(false))?.status {
        Ok(status) if status.success() => {}
        Ok(status) => gaps.push(format!("the end of {name}'s report: {status}")),
        Err(error) => gaps.push(format!("the end of {name}'s report: {error}")),
    }
    read_files(folder.path(), gaps)
}

fn read_files(folder: &Path, gaps: &mut Vec<String>) -> io::Result<Vec<(String, Vec<u8>)>> {
    let mut found = Vec::new();
    for entry in files::list_folder(folder) {
        let metadata = entry.metadata()?;
        let name = format!("vendor/{}", entry.file_name().display());
        if metadata.len() > MAX_FILE_BYTES {
            gaps.push(format!("{name}: it is over {} MiB", MAX_FILE_BYTES >> 20));
        } else if metadata.is_file() {
            found.push((name, fs::read(entry.path())?));
        }
    }
    Ok(found)
}
