//! Keeps one device program on the root cgroup.
//!
//! systemd holds a copy of its link while the service restarts, and closes that when the service stops.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use devagent_catalog::{DeviceId, Inventory, Root};
use sd_notify::NotifyState;

use crate::confine::bpf;
use crate::confine::rules::{self, FileNumber, Rules};

const STORED_AS: &str = "device-program";
/// The second is where a system that has both versions of cgroups mounts the newer.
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
            Self::NoUnifiedCgroups => "boot with systemd.unified_cgroup_hierarchy=1, or turn leases.enforce off",
            Self::NotAtRoot => "run the agent on the host, or turn leases.enforce off",
            Self::Denied(_) => {
                "run `systemctl daemon-reload` and `systemctl restart devagent`, which gives it CAP_BPF and CAP_NET_ADMIN"
            }
            Self::Unsupported(_) => "use Linux 5.8 or newer with CONFIG_CGROUP_BPF, or turn leases.enforce off",
        }
    }
}

impl From<io::Error> for GuardError {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::PermissionDenied { Self::Denied(error) } else { Self::Unsupported(error) }
    }
}

pub struct Guard {
    root: Root,
    link: Option<OwnedFd>,
    /// What the link's program says. An inherited one's is unknown.
    in_force: Option<Rules>,
}

impl Guard {
    /// Takes over the link of the agent that ran before, if systemd has kept it. It is to be called once.
    pub fn inherit(root: &Root) -> Self {
        let stored = sd_notify::listen_fds_with_names().into_iter().flatten().find(|(_, name)| name == STORED_AS);
        #[allow(unsafe_code)]
        // SAFETY: systemd has passed this descriptor to this very process, and nothing else here takes it.
        let link = stored.map(|(link, _)| unsafe { OwnedFd::from_raw_fd(link) });
        Self { root: root.clone(), link, in_force: None }
    }

    /// It is safe to repeat. After an error no device is closed, since old rules could shut out a new holder.
    pub fn apply(
        &mut self,
        inventory: &Inventory,
        allowed_users: &BTreeMap<DeviceId, BTreeSet<u32>>,
        exempt: &[u32],
    ) -> Result<(), GuardError> {
        let rules = rules::wanted(inventory, allowed_users, exempt, |file| number_of(&self.root.locate(file)?));
        if self.in_force.as_ref() != Some(&rules) {
            self.install(&rules).inspect_err(|_| self.lift())?;
            self.in_force = Some(rules);
        }
        Ok(())
    }

    fn install(&mut self, rules: &Rules) -> Result<(), GuardError> {
        let load =
            || bpf::load(&rules::program(rules).ok_or_else(|| io::Error::other("one device has too many users"))?);
        if let Some(link) = &self.link {
            return Ok(bpf::replace(link.as_fd(), load()?.as_fd())?);
        }
        let cgroup = self.root_cgroup()?;
        let link = self.link.insert(bpf::attach(load()?.as_fd(), cgroup.as_fd())?);
        if let Err(error) =
            sd_notify::notify_with_fds(&[NotifyState::FdStore, NotifyState::FdName(STORED_AS)], &[link.as_fd()])
        {
            tracing::warn!("leased devices will be open to all while the agent restarts: {error}");
        }
        tracing::info!("leases are enforced");
        Ok(())
    }

    /// Opens every device again.
    pub fn lift(&mut self) {
        self.in_force = None;
        if self.link.take().is_some() {
            if let Err(error) = sd_notify::notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(STORED_AS)]) {
                tracing::warn!("devices stay closed until the service is stopped: {error}");
            }
            tracing::info!("leases are no longer enforced");
        }
    }

    fn root_cgroup(&self) -> Result<File, GuardError> {
        let locate =
            |mount: &str| self.root.locate(mount).filter(|_| self.root.is_live()).unwrap_or_else(|| mount.into());
        let folder = CGROUP_MOUNTS.into_iter().map(locate).find(|folder| folder.join("cgroup.controllers").exists());
        let folder = folder.ok_or(GuardError::NoUnifiedCgroups)?;
        // Every cgroup but the root has a type.
        if folder.join("cgroup.type").exists() { Err(GuardError::NotAtRoot) } else { Ok(File::open(folder)?) }
    }
}

fn number_of(file: &Path) -> Option<FileNumber> {
    let number = file.metadata().ok().filter(|found| found.file_type().is_char_device())?.rdev();
    Some((rustix::fs::major(number), rustix::fs::minor(number)))
}
