//! The file by which kured learns that a node needs a reboot. A package manager writes it too.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};

use devagent_catalog::Root;

use crate::base::failure::{Code, Result, cannot};
use crate::base::files;

/// kured calls it `/var/run/reboot-required`. A reboot empties the folder.
const PATH: &str = "/run/reboot-required";
/// A file with any other content is not the agent's to remove.
const CONTENT: &[u8] = b"devagent needs a reboot to repair a device\n";

pub(super) fn raise(root: &Root) -> Result<()> {
    let Some(path) = root.locate(PATH) else {
        return Err(Code::Failed.because("the machine has no files to write"));
    };
    let created = File::create_new(&path);
    match created.and_then(|mut file| file.write_all(CONTENT)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        written => written.map_err(cannot("write", &path)),
    }
}

pub(super) fn lower(root: &Root) -> Result<()> {
    if let Some(path) = root.locate(PATH)
        && files::read(&path)?.as_deref() == Some(CONTENT)
    {
        fs::remove_file(&path).map_err(cannot("remove", &path))?;
    }
    Ok(())
}
