//! The limits that this process has inherited. They only ever narrow what it may be given.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use devagent_catalog::text::by_remark;
use devagent_catalog::{Barrier, Device, DeviceId, Family, Inventory, Owner, Visibility};
use itertools::Itertools;
use rustix::fs::{Access, access};

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::caller::ctest::Groups;
use crate::caller::htcondor::Slot;
use crate::caller::job;
use crate::caller::launcher::Ranks;
use crate::config::global::Global;
use crate::protocol::leases::BatchJob;
use crate::slurm::jobs::has_slurm;
use crate::slurm::node::{SlurmNode, has_gpu_variables};
use crate::slurm::share::SlurmCaller;
use crate::slurm::{step, tools};

/// Who will open the devices.
#[derive(Clone, Copy, PartialEq)]
pub enum User {
    Caller,
    /// An engine with its own rights, for which the caller's file permissions say nothing.
    Container,
}

/// What to make of a device that the agent has closed because another user has leased it.
#[derive(Clone, Copy, PartialEq)]
pub enum Leased {
    Hidden,
    /// The caller may wait for it.
    Busy,
}

pub struct Scope {
    /// In the order in which the caller's runtimes number them.
    pub within: Vec<Visibility>,
    /// Those that it cannot open.
    pub hidden: Vec<DeviceId>,
    /// The variables that were read as limits.
    pub obeyed: Vec<String>,
    /// Set where Slurm could not be asked, so that none of its devices counts as the caller's.
    pub slurm_error: Option<String>,
    /// The variables in which Slurm has put indices that mean other devices to their runtime.
    pub misleading: Vec<&'static str>,
    pub job: Option<BatchJob>,
    /// Why each of the other devices is not in its scope.
    reasons: Vec<(DeviceId, String)>,
    /// The families whose variables could mean other devices than those in `within`, and why.
    ambiguities: Vec<(Family, String)>,
}

/// Why the caller cannot open a device.
fn barrier(global: &Global, inventory: &Inventory, device: &Device, user: User, leased: Leased) -> Option<Barrier> {
    let is_real = !inventory.node.recorded;
    let may_be_leased = leased == Leased::Busy && inventory.node.enforces_leases && device.policy.owner == Owner::Local;
    // A recorded machine's files stand in only for a device that the caller's own /dev does not have.
    let is_in_own_dev = !is_real && device.nodes.first().is_some_and(|file| Path::new(file).exists());

    for node in device.nodes.iter().filter(|node| !device.missing_nodes.contains(node)) {
        // The caller's own file is the one that its runtime opens.
        let mut file = PathBuf::from(node);
        let mut barrier = Barrier::of(&file);
        if let Some(root) = &global.root
            && barrier == Some(Barrier::Absent)
            && !is_in_own_dev
        {
            file = root.join(node.trim_start_matches('/'));
            barrier = Barrier::of(&file);
        }
        let counts = match barrier {
            // The agent's program lets a question about mere existence through, which a job's own cgroup does not.
            Some(Barrier::Cgroup) => !may_be_leased || access(&file, Access::EXISTS).is_err(),
            Some(Barrier::Absent) => is_real,
            Some(Barrier::Permission) => is_real && user == User::Caller,
            None => false,
        };
        if counts {
            return barrier;
        }
    }
    None
}

impl Scope {
    /// What the kernel and Slurm leave the caller, whatever its visibility variables say.
    pub fn granted(
        global: &Global,
        inventory: &Inventory,
        slurm: Option<&SlurmCaller<'_>>,
        user: User,
        leased: Leased,
    ) -> Self {
        let barriers = inventory
            .devices
            .iter()
            .filter_map(|device| Some((device.id.clone(), barrier(global, inventory, device, user, leased)?)))
            .collect_vec();
        let hidden = barriers.iter().map(|(id, _)| id.clone()).collect_vec();
        let why = |barrier: Barrier| match barrier {
            Barrier::Cgroup if inventory.node.enforces_leases => {
                "leased by another user, or denied by the caller's device cgroup"
            }
            Barrier::Cgroup => "denied by the caller's device cgroup",
            Barrier::Permission => "closed to this user (see `devagent doctor`)",
            Barrier::Absent => "not in the caller's /dev",
        };
        let reasons = barriers.into_iter().map(|(id, error)| (id, why(error).to_owned())).collect();
        let mut scope = Self {
            within: devagent_catalog::visible(inventory, &hidden, &|_| None),
            hidden,
            obeyed: Vec::new(),
            slurm_error: None,
            misleading: Vec::new(),
            job: None,
            reasons,
            ambiguities: Vec::new(),
        };
        scope.keep("from a newer release of the agent than this command", |id| {
            inventory.device(id).is_some_and(Device::is_recognised)
        });
        if let Some(share) = slurm.map(|slurm| slurm.share(inventory)) {
            scope.keep(share.error.as_deref().unwrap_or("not given to this Slurm job or step"), |device| {
                !share.foreign.contains(device)
            });
            scope.slurm_error = share.error;
            scope.misleading = share.misleading;
        }
        scope
    }

    /// The same, narrowed by the visibility variables.
    pub fn of(global: &Global, inventory: &Inventory, variables: &Variables, user: User, leased: Leased) -> Self {
        let restored = has_slurm(inventory).then(|| step::with_slurm_variables(variables));
        let variables = restored.as_ref().unwrap_or(variables);
        let node = || {
            // Whoever needs the config reports what is wrong with it.
            let configured = global.config_file().load().ok().and_then(|config| config.slurm.gres_conf);
            SlurmNode::find(
                global.root.as_deref(),
                configured.as_deref(),
                inventory.node.hostname.as_deref(),
                variables,
            )
        };
        let mut scope = Self::granted(
            global,
            inventory,
            SlurmCaller::new(global, variables, tools::DEADLINE, node).as_ref(),
            user,
            leased,
        );
        scope.job = job::batch_job(variables);
        scope.obeyed.extend(scope.misleading.iter().map(|name| (*name).to_owned()));
        let mut misleading = scope.misleading.clone();
        if let Some(slot) = Slot::of(variables) {
            scope.keep("not assigned to this HTCondor slot", |id| {
                inventory.device(id).is_some_and(|device| slot.allows(device, inventory))
            });
            let copies = variables.iter().filter(|(_, value)| slot.is_copy(value, inventory)).map(|(name, _)| name);
            scope.obeyed.extend(copies.clone().cloned());
            misleading.extend(copies.map(String::as_str));
        }
        // A Slurm job that was given no GPU has its indices from its user.
        let is_from_scheduler = has_gpu_variables(variables) || scope.job.as_ref().is_some_and(|job| !job.is_slurm());
        let mut within = Vec::new();
        for sample in inventory.devices.iter().unique_by(|device| device.family).sorted_by_key(|device| device.family) {
            let read = RefCell::new(Vec::new());
            let variable = |name: &str| {
                if misleading.contains(&name) {
                    return None;
                }
                read.borrow_mut().extend(variables.get_key_value(name));
                // A scheduler's indices count in the driver's order, whether or not a prolog has told the runtime so.
                let implied = sample.order_variables().iter().find(|(other, _)| *other == name);
                let implied = implied.filter(|_| is_from_scheduler).map(|(_, value)| *value);
                variables.get(name).map(String::as_str).or(implied).map(str::to_owned)
            };
            let mut visible = sample.family.visible(inventory, &scope.hidden, &variable);
            visible.retain(|one| scope.within.iter().any(|other| other.device == one.device));
            if !is_from_scheduler && let Some(why) = sample.family.ambiguity(inventory, &scope.hidden, &variable) {
                scope.ambiguities.push((sample.family, why));
            }
            let read = read.into_inner().into_iter().unique().collect_vec();
            let why = format!("hidden by {}", read.iter().map(|(name, value)| format!("{name}={value}")).join(" "));
            let is_of_family =
                |id: &DeviceId| inventory.device(id).is_some_and(|device| device.family == sample.family);
            scope.keep(&why, |id| visible.iter().any(|one| one.device == *id) || !is_of_family(id));
            scope.obeyed.extend(read.into_iter().map(|(name, _)| name.clone()));
            within.extend(visible);
        }
        Self { within, ..scope }
    }

    /// Fails if it is not known which of the devices of interest the caller's variables mean.
    pub fn require_unambiguous(&self, inventory: &Inventory, matters: impl Fn(&Device) -> bool) -> Result<()> {
        for (family, why) in &self.ambiguities {
            if inventory.devices.iter().any(|device| device.family == *family && matters(device)) {
                return Err(Code::Never.because(why));
            }
        }
        Ok(())
    }

    pub fn keep(&mut self, why: &str, is_kept: impl Fn(&DeviceId) -> bool) {
        let lost = self.within.extract_if(.., |one| !is_kept(&one.device));
        self.reasons.extend(lost.map(|one| (one.device, why.to_owned())));
    }

    /// Keeps to the test's resource groups, if CTest gave it any.
    pub fn keep_to_ctest(&mut self, inventory: &Inventory, variables: &Variables, ranks: &Ranks) -> Option<Groups> {
        let groups = Groups::read(inventory, &self.within, variables, ranks)?;
        self.keep("not in the test's CTest resource groups", |id| {
            inventory.device(id).is_some_and(|device| groups.allows(device))
        });
        Some(groups)
    }

    /// `gpu2-7 hidden by CUDA_VISIBLE_DEVICES=0,1`, for the devices of interest.
    pub fn explain(&self, inventory: &Inventory, matters: impl Fn(&Device) -> bool) -> Vec<String> {
        let why = |device: &Device| self.reasons.iter().find(|(id, _)| *id == device.id).map(|(_, why)| why.clone());
        let lost = inventory
            .devices
            .iter()
            .filter(|device| matters(device))
            .filter_map(|device| Some((why(device)?, device.name.as_str())));
        by_remark(lost).iter().map(|(names, why)| format!("{names}: {why}")).collect()
    }
}
