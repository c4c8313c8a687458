//! Finds those whom a reset or a reboot would harm, though they hold no device. Whatever cannot be
//! seen counts as being there.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use devagent_catalog::{Device, Inventory, Root, text};
use rustix::io::Errno;

use crate::base::process;
use crate::base::program::{self, ProgramError};
use crate::machine::probe_process;

/// The daemons by which batch systems start jobs on a node, by the first 15 bytes of their names.
const BATCH_DAEMONS: [&str; 14] = [
    "slurmd",
    "slurmstepd",
    "kubelet",
    "kubelite",
    "k3s-agent",
    "k3s-server",
    "pbs_mom",
    "sge_execd",
    "sbatchd",
    "condor_master",
    "condor_startd",
    "flux-broker",
    "nomad",
    "raylet",
];
/// Lower uids are the system's own.
const FIRST_USER: u32 = 1000;
const NO_PROCESSES: &str = "the node's processes cannot be listed";
const WHO_TIMEOUT: Duration = Duration::from_secs(10);

/// Whether the vendor's daemons count as users, and the process that the agent has for NVML.
#[derive(Clone, Copy, PartialEq)]
pub enum Daemons {
    Counted,
    Ignored,
}

/// A device's file, by what it is and not by its name, which differs in a container.
struct DeviceFile<'a> {
    device: &'a Device,
    path: PathBuf,
    identity: Identity,
}

impl DeviceFile<'_> {
    /// The agent's pod has the host's `/dev` under another folder.
    fn is_named(&self, name: &Path) -> bool {
        let in_dev = name.strip_prefix("/dev");
        self.path == name || in_dev.is_ok_and(|it| self.path.ends_with(Path::new("dev").join(it)))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Identity {
    Device(u64),
    File(u64, u64),
}

impl Identity {
    fn of(metadata: &Metadata) -> Self {
        if metadata.file_type().is_char_device() {
            return Self::Device(metadata.rdev());
        }
        Self::File(metadata.dev(), metadata.ino())
    }
}

/// Says which process has one of these accelerators open or mapped.
pub fn find_opener(
    devices: &[&Device],
    inventory: &Inventory,
    root: &Root,
    daemons: Daemons,
) -> Option<String> {
    let files = files_of(devices, inventory, root);
    let Some(pids) = process::all() else {
        return Some(NO_PROCESSES.to_owned());
    };

    for pid in pids.filter(|&pid| pid != std::process::id()) {
        let device = match opened_by(pid, &files) {
            Ok(Some(device)) => device,
            Ok(None) => continue,
            Err(error) if has_gone(&error) => continue,
            Err(error) => return Some(format!("cannot see what pid {pid} has open: {error}")),
        };
        match daemon_name(pid, device) {
            Some(_) if daemons == Daemons::Ignored => {}
            Some(name) => return Some(format!("{name} has {} open", device.name)),
            None => return Some(format!("pid {pid} has {} open", device.name)),
        }
    }
    None
}

fn files_of<'a>(devices: &[&'a Device], inventory: &Inventory, root: &Root) -> Vec<DeviceFile<'a>> {
    let mut files = Vec::new();
    for device in devices.iter().filter(|device| !device.is_nic()) {
        for file in device.card_files(inventory) {
            if let Some(path) = root.locate(file)
                && let Ok(metadata) = path.metadata()
            {
                let identity = Identity::of(&metadata);
                files.push(DeviceFile {
                    device,
                    path,
                    identity,
                });
            }
        }
    }
    files
}

fn has_gone(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || Errno::from_io_error(error) == Some(Errno::SRCH)
}

fn opened_by<'a>(pid: u32, files: &[DeviceFile<'a>]) -> io::Result<Option<&'a Device>> {
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        match opened_as(&entry?.path(), files) {
            Ok(None) => {}
            Err(error) if has_gone(&error) => {}
            found => return found,
        }
    }

    // A mapping keeps a file open after its descriptor is closed.
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    for line in String::from_utf8_lossy(&maps).lines() {
        let Some(start) = line.find('/') else {
            continue;
        };
        let mapped = Path::new(&line[start..]);
        if let Some(file) = files.iter().find(|file| file.is_named(mapped)) {
            return Ok(Some(file.device));
        }
    }
    Ok(None)
}

fn opened_as<'a>(descriptor: &Path, files: &[DeviceFile<'a>]) -> io::Result<Option<&'a Device>> {
    // A look at any other file could wait for a file server that is down.
    let target = fs::read_link(descriptor)?;
    let is_candidate = target.starts_with("/dev")
        || files
            .iter()
            .any(|it| it.path.file_name() == target.file_name());
    if !is_candidate {
        return Ok(None);
    }

    let identity = Identity::of(&descriptor.metadata()?);
    let file = files.iter().find(|file| file.identity == identity);
    Ok(file.map(|file| file.device))
}

/// Any user can give a process any name, so only the system's own count.
fn daemon_name(pid: u32, device: &Device) -> Option<&'static str> {
    let uid = *process::uids(pid).first()?;
    let arguments = process::arguments(pid);
    if uid == process::own_uid() && arguments.iter().any(|word| word == probe_process::COMMAND) {
        return Some("devagent's NVML");
    }
    if uid >= FIRST_USER {
        return None;
    }
    let name = process::name(pid)?;
    let mut daemons = device.vendor_daemons().iter().copied();
    daemons.find(|daemon| *daemon == name)
}

/// Why a node that has no scheduler may not be rebooted, though its devices are unused.
pub fn why_no_reboot(root: &Root) -> Option<String> {
    let Some(pids) = process::all() else {
        return Some(NO_PROCESSES.to_owned());
    };
    for pid in pids {
        let name = process::name(pid).unwrap_or_default();
        // Flux numbers its brokers.
        if BATCH_DAEMONS.contains(&name.as_str()) || name.starts_with("flux-broker-") {
            let name = text::printable(&name);
            return Some(format!("{name} is running, and may have jobs"));
        }
    }

    match has_login(root) {
        Ok(true) => Some("somebody is logged in".to_owned()),
        Ok(false) => None,
        Err(error) => Some(format!("cannot tell who is logged in: {error}")),
    }
}

/// logind knows the sessions that have no terminal too, and `who` those of a node with no logind.
fn has_login(root: &Root) -> Result<bool, ProgramError> {
    if let Some(folder) = root.locate("/run/systemd/sessions")
        && has_session(&folder)?
    {
        return Ok(true);
    }

    match program::stdout_of(&mut Command::new("who"), WHO_TIMEOUT) {
        Ok(logins) => Ok(!logins.is_empty()),
        Err(ProgramError::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}

fn has_session(folder: &Path) -> io::Result<bool> {
    if !folder.try_exists()? {
        return Ok(false);
    }

    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // Each session also has a named pipe there.
        if !entry.file_type()?.is_file() {
            continue;
        }
        let session = fs::read_to_string(entry.path())?;
        if session.lines().any(|line| line.starts_with("CLASS=user")) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sessions_that_cannot_be_listed_are_not_taken_for_none() {
        let folder = tempfile::tempdir().unwrap();
        assert!(!has_session(&folder.path().join("absent")).unwrap());

        let session = folder.path().join("1");
        fs::write(&session, "CLASS=user\n").unwrap();
        assert!(has_session(folder.path()).unwrap());
        assert!(has_session(&session).is_err());
    }
}
