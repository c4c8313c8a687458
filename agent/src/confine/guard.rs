//! Keeps one device program on the root cgroup.
//!
//! systemd holds a copy of the program's link while the service restarts, and closes the copy when
//! the service stops.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use devagent_catalog::{DeviceId, Inventory, Root};
use sd_notify::NotifyState;

use crate::confine::rules::{self, DeviceNumber, Rules};
use crate::confine::{bpf, program};

/// The name under which systemd stores the link.
const LINK_NAME: &str = "device-program";
/// The second is where a system that has both versions of cgroups mounts v2.
const CGROUP_MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];

#[derive(Debug, thiserror::Error)]
pub enum GuardError {
    #[error("this system has no cgroup v2")]
    NoUnifiedCgroups,
    #[error("the agent runs in a container that does not see the root cgroup")]
    NotAtRoot,
    #[error("the agent may not load a device program: {0}")]
    Denied(io::Error),
    #[error("the kernel does not take the device program: {0}")]
    Unsupported(io::Error),
}

impl GuardError {
    pub fn next_step(&self) -> &'static str {
        match self {
            Self::NoUnifiedCgroups => {
                "boot with systemd.unified_cgroup_hierarchy=1, or turn leases.enforce off"
            }
            Self::NotAtRoot => "run the agent on the host, or turn leases.enforce off",
            Self::Denied(_) => {
                "run `systemctl daemon-reload` and `systemctl restart devagent`, which gives it \
                 CAP_BPF and CAP_NET_ADMIN"
            }
            Self::Unsupported(_) => {
                "use Linux 5.8 or newer with CONFIG_CGROUP_BPF, or turn leases.enforce off"
            }
        }
    }
}

impl From<io::Error> for GuardError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::PermissionDenied {
            Self::Denied(error)
        } else {
            Self::Unsupported(error)
        }
    }
}

pub struct Guard {
    root: Root,
    link: Option<OwnedFd>,
    /// The rules of the link's program. Those of an inherited link are unknown.
    in_force: Option<Rules>,
}

impl Guard {
    /// Takes over the link of the agent that ran before, if systemd has kept it. Call this only
    /// once.
    pub fn inherit(root: &Root) -> Self {
        Self {
            root: root.clone(),
            link: take_stored_link(),
            in_force: None,
        }
    }

    /// Closes each leased device to all but its allowed users. A repeated call does no harm.
    ///
    /// After an error no device is closed, since the old rules could shut out a new holder.
    pub fn apply(
        &mut self,
        inventory: &Inventory,
        allowed_users: &BTreeMap<DeviceId, BTreeSet<u32>>,
        exempt: &[u32],
    ) -> Result<(), GuardError> {
        let rules = rules::wanted(inventory, allowed_users, exempt, |file| {
            device_number(&self.root.locate(file)?)
        });
        if self.in_force.as_ref() == Some(&rules) {
            return Ok(());
        }

        if let Err(error) = self.install(&rules) {
            self.lift();
            return Err(error);
        }
        self.in_force = Some(rules);
        Ok(())
    }

    fn install(&mut self, rules: &Rules) -> Result<(), GuardError> {
        if let Some(link) = &self.link {
            let program = load_program(rules)?;
            bpf::replace(link.as_fd(), program.as_fd())?;
            return Ok(());
        }

        let cgroup = self.open_root_cgroup()?;
        let program = load_program(rules)?;
        let link = bpf::attach(program.as_fd(), cgroup.as_fd())?;

        let store = [NotifyState::FdStore, NotifyState::FdName(LINK_NAME)];
        if let Err(error) = sd_notify::notify_with_fds(&store, &[link.as_fd()]) {
            tracing::warn!("leased devices will be open to all while the agent restarts: {error}");
        }
        self.link = Some(link);
        tracing::info!("leases are enforced");
        Ok(())
    }

    /// Opens every device again.
    pub fn lift(&mut self) {
        self.in_force = None;
        if self.link.take().is_none() {
            return;
        }

        let remove = [NotifyState::FdStoreRemove, NotifyState::FdName(LINK_NAME)];
        if let Err(error) = sd_notify::notify(&remove) {
            tracing::warn!("devices stay closed until the service is stopped: {error}");
        }
        tracing::info!("leases are no longer enforced");
    }

    fn open_root_cgroup(&self) -> Result<File, GuardError> {
        for mount in CGROUP_MOUNTS {
            // A recording has no cgroups of its own, so the host's are used.
            let folder = match self.root.locate(mount) {
                Some(folder) if self.root.is_live() => folder,
                _ => PathBuf::from(mount),
            };
            if !folder.join("cgroup.controllers").exists() {
                continue;
            }
            // Every cgroup but the root has a type.
            if folder.join("cgroup.type").exists() {
                return Err(GuardError::NotAtRoot);
            }
            return Ok(File::open(folder)?);
        }
        Err(GuardError::NoUnifiedCgroups)
    }
}

/// The link that systemd has passed to this process, if any.
fn take_stored_link() -> Option<OwnedFd> {
    let mut descriptors = match sd_notify::listen_fds_with_names() {
        Ok(descriptors) => descriptors,
        Err(error) => {
            tracing::debug!("cannot take the descriptors that systemd has kept: {error}");
            return None;
        }
    };
    let (link, _) = descriptors.find(|(_, name)| name == LINK_NAME)?;

    #[allow(unsafe_code)]
    // SAFETY: systemd has passed this descriptor to this very process, and nothing else here takes
    // it.
    let link = unsafe { OwnedFd::from_raw_fd(link) };
    Some(link)
}

fn load_program(rules: &Rules) -> io::Result<OwnedFd> {
    let Some(instructions) = program::compile(rules) else {
        return Err(io::Error::other("one device has too many users"));
    };
    bpf::load(&instructions)
}

/// `None` if the file is not a character device, or cannot be examined.
fn device_number(file: &Path) -> Option<DeviceNumber> {
    let metadata = match file.metadata() {
        Ok(metadata) => metadata,
        Err(error) => {
            tracing::debug!("{file:?} stays open to all, since it cannot be examined: {error}");
            return None;
        }
    };
    if !metadata.file_type().is_char_device() {
        return None;
    }

    let number = metadata.rdev();
    Some(DeviceNumber {
        major: rustix::fs::major(number),
        minor: rustix::fs::minor(number),
    })
}
