//! The limits of a process that calls the API, as the agent finds them from outside.
//!
//! The caller chooses its variables. No file is opened, and no program is run, by a path in them.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use devagent_catalog::{Barrier, Device, Inventory, Preferences};

use crate::base::failure::{Code, Failure, Result};
use crate::base::process::{self, Variables};
use crate::caller::launcher::Ranks;
use crate::caller::limits::Limits;
use crate::caller::scope::Scope;
use crate::caller::{device_cgroup, htcondor, job};
use crate::protocol::leases::{BindRequest, LeaseRequest};
use crate::slurm::gres;
use crate::slurm::host::RealHost;
use crate::slurm::node::SlurmNode;
use crate::slurm::share::{Cgroup, SlurmCaller};
use crate::slurm::step::{self, SLURM_JOB_ID};

/// How long Slurm's controller may take to say which devices a job has.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(5);
const READ_AND_WRITE: u32 = 0o6;

pub struct Peer<'a> {
    pub uid: u32,
    /// `None` for a process in a PID namespace that the agent cannot see into.
    pub pid: Option<u32>,
    /// Its word is taken for the job that it runs in.
    pub is_trusted: bool,
    pub inventory: &'a Inventory,
    /// The folder from which the machine is read.
    pub root: Option<&'a Path>,
    /// The gres.conf that the config names.
    pub gres_conf: Option<&'a Path>,
}

/// Says what a caller must send whose limits the agent cannot find, for this reason.
fn cannot_see(why: &str) -> Failure {
    Code::Usage.because(format!(
        "the agent cannot tell which devices the caller may use, because {why}; send the caller's \
         environment as `variables`, or the ids of its devices as `within`"
    ))
}

impl Peer<'_> {
    /// Completes a request as the `devagent` command would have, in the caller's place.
    pub fn complete(&self, request: &mut LeaseRequest) -> Result<Limits> {
        let inventory = self.inventory;
        let mut variables = self.variables(request)?;
        let has_empty_slot = htcondor::drop_machine_ad(&mut variables);

        let mut scope = self.granted(&variables);
        if has_empty_slot {
            scope.keep("this HTCondor slot is assigned no device", |id| {
                inventory.device(id).is_some_and(Device::is_nic)
            });
        }
        scope.keep_to_environment(inventory, &variables);
        let limits = Limits::new(scope, request, inventory, &variables, &Ranks::default())?;
        limits.add_to(request, inventory);

        if request.preferences.variables.is_empty() {
            let inherited = Preferences::of_caller(inventory, &|name| variables.get(name).cloned());
            request.preferences.variables = inherited.variables;
        }
        if let Some(cpus) = self.pid.and_then(job::bound_cpus) {
            if request.ranks.is_some() && request.bind.is_none() {
                request.bind = Some(BindRequest::within(cpus.clone()));
            }
            request.near_cpus.get_or_insert(cpus);
        }
        Ok(limits)
    }

    /// Those that the request carries, or else those that the process started with.
    fn variables(&self, request: &mut LeaseRequest) -> Result<Variables> {
        let mut variables = match (request.variables.take(), self.pid) {
            (Some(sent), _) => sent.into_iter().collect(),
            (None, Some(pid)) => process::environment(pid)
                .ok_or_else(|| cannot_see("it cannot read the caller's variables"))?,
            (None, None) => return Err(cannot_see("the caller is in another PID namespace")),
        };

        if gres::slurm_owns_devices(self.inventory) {
            if let Some(pid) = self.pid {
                variables = step::with_slurm_variables_of(&RealHost, pid, &variables);
            }
            if let Some(job) = request.job.as_ref().filter(|job| job.is_slurm()) {
                variables
                    .entry(SLURM_JOB_ID.to_owned())
                    .or_insert_with(|| job.id().to_owned());
            }
        }
        Ok(variables)
    }

    /// What the kernel and Slurm leave the caller.
    fn granted(&self, variables: &Variables) -> Scope {
        let inventory = self.inventory;
        let Some(pid) = self.pid else {
            let mut scope = Scope::behind(inventory, None, |_| None);
            scope.keep("the agent cannot see the caller's Slurm job", |id| {
                inventory
                    .device(id)
                    .is_some_and(|device| !gres::is_slurms(device))
            });
            return scope;
        };

        let files = inventory.devices.iter().flat_map(|device| &device.nodes);
        let denied = device_cgroup::denied_to(pid, files.map(String::as_str), self.root);
        let slurm = self.slurm_caller(pid, variables, denied.as_ref());
        let opener = Opener {
            uid: self.uid,
            groups: process::groups(pid),
            root: PathBuf::from(format!("/proc/{pid}/root")),
            denied: denied.as_ref(),
            is_real: !inventory.node.recorded,
        };
        Scope::behind(inventory, slurm.as_ref(), |device| opener.barrier(device))
    }

    /// `None` outside a job. Anyone can set Slurm's variables, and that must not make the agent ask
    /// the controller. The ledger gives such a caller none of Slurm's devices.
    fn slurm_caller<'v>(
        &'v self,
        pid: u32,
        variables: &'v Variables,
        denied: Option<&'v HashSet<String>>,
    ) -> Option<SlurmCaller<'v>> {
        variables.get(SLURM_JOB_ID)?;
        let is_believed = self.is_trusted && gres::slurm_owns_devices(self.inventory);
        if !is_believed && step::slurm_step(pid).is_none() {
            return None;
        }

        let hostname = self.inventory.node.hostname.as_deref();
        let caller = SlurmCaller::new(self.root, variables, CONTROLLER_TIMEOUT, || {
            SlurmNode::of_slurmd(self.root, self.gres_conf, hostname)
        })?;
        Some(caller.of_process(pid, denied.map_or(Cgroup::Unreadable, Cgroup::Denies)))
    }
}

/// What decides whether the caller can open a device file.
struct Opener<'a> {
    uid: u32,
    groups: Vec<u32>,
    /// The root of its own mounts.
    root: PathBuf,
    /// What its cgroup denies it, if that is known.
    denied: Option<&'a HashSet<String>>,
    /// The caller has none of a recorded machine's files, and needs none.
    is_real: bool,
}

impl Opener<'_> {
    fn barrier(&self, device: &Device) -> Option<Barrier> {
        let mut files = device
            .nodes
            .iter()
            .filter(|file| !device.missing_nodes.contains(file));
        files.find_map(|file| self.barrier_to(file))
    }

    fn barrier_to(&self, file: &str) -> Option<Barrier> {
        if self.denied.is_some_and(|denied| denied.contains(file)) {
            return Some(Barrier::Cgroup);
        }
        if !self.is_real {
            return None;
        }

        let path = self.root.join(file.trim_start_matches('/'));
        match fs::metadata(&path) {
            Ok(metadata) if self.has_mode(&metadata) || has_acl(&path) => None,
            Ok(_) => Some(Barrier::Permission),
            Err(error) if error.kind() == ErrorKind::NotFound => Some(Barrier::Absent),
            Err(error) => {
                tracing::debug!("cannot look at {path:?}: {error}");
                None
            }
        }
    }

    fn has_mode(&self, file: &Metadata) -> bool {
        let rights = if self.uid == file.uid() {
            file.mode() >> 6
        } else if self.groups.contains(&file.gid()) {
            file.mode() >> 3
        } else {
            file.mode()
        };
        self.uid == 0 || rights & READ_AND_WRITE == READ_AND_WRITE
    }
}

/// logind gives the user at the screen a GPU by an ACL, which the file's mode does not show.
fn has_acl(path: &Path) -> bool {
    rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0_u8; 0][..]).is_ok()
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::PermissionsExt;

    use serde_json::{Value, json};

    use super::*;
    use crate::base::testing::inventory_of;

    fn complete_unseen(request: Value) -> Result<LeaseRequest> {
        let peer = Peer {
            uid: 1000,
            pid: None,
            is_trusted: false,
            inventory: &inventory_of("h100"),
            root: None,
            gres_conf: None,
        };
        let mut request = serde_json::from_value(request).unwrap();
        peer.complete(&mut request)?;
        Ok(request)
    }

    #[test]
    fn a_caller_that_cannot_be_seen_must_send_its_variables() {
        let failure = complete_unseen(json!({"request": ["gpu"]})).unwrap_err();
        assert_eq!(failure.code, Code::Usage);
        assert!(failure.message.contains("`variables`"), "{failure}");

        let request = complete_unseen(json!({"request": ["gpu"], "variables": {}})).unwrap();
        assert_eq!(request.within, None);
    }

    #[test]
    fn a_slots_machine_ad_is_not_opened_and_gives_no_accelerator() {
        let variables = json!({"_CONDOR_MACHINE_AD": "/dev/zero"});
        let request = complete_unseen(json!({"request": ["gpu"], "variables": variables})).unwrap();
        let within = request.within.unwrap();
        assert!(!within.is_empty());
        assert!(within.iter().all(|id| !id.as_str().starts_with("gpu")));
    }

    #[test]
    fn a_file_must_be_in_the_callers_dev_and_open_to_it() {
        let root = tempfile::tempdir().unwrap();
        let file = root.path().join("card");
        fs::write(&file, "").unwrap();
        fs::set_permissions(&file, Permissions::from_mode(0o664)).unwrap();
        let metadata = file.metadata().unwrap();

        let mut opener = Opener {
            uid: metadata.uid() + 1,
            groups: Vec::new(),
            root: root.path().to_owned(),
            denied: None,
            is_real: true,
        };
        assert_eq!(opener.barrier_to("/other"), Some(Barrier::Absent));
        assert_eq!(opener.barrier_to("/card"), Some(Barrier::Permission));
        opener.groups.push(metadata.gid());
        assert_eq!(opener.barrier_to("/card"), None);
    }
}
