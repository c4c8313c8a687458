//! The limits that this process has inherited. They only ever narrow what it may be given.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use devagent_catalog::{Barrier, Device, DeviceId, Family, Inventory, Owner, Visibility, text};
use itertools::Itertools;
use rustix::fs::{Access, access};

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::caller::ctest::Groups;
use crate::caller::htcondor::Slot;
use crate::caller::job;
use crate::caller::launcher::Ranks;
use crate::config::global::Global;
use crate::protocol::leases::{BatchJob, LEASE_VARIABLE};
use crate::slurm::host::RealHost;
use crate::slurm::node::SlurmNode;
use crate::slurm::share::{Share, SlurmCaller};
use crate::slurm::{gres, step, tools};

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
    /// The caller may wait for the device.
    Busy,
}

impl Leased {
    /// For a request. The indices that a parent lease has written count only the devices that its
    /// holder can open.
    pub fn under(variables: &Variables) -> Self {
        if variables.contains_key(LEASE_VARIABLE) {
            Self::Hidden
        } else {
            Self::Busy
        }
    }
}

#[derive(Default)]
pub struct Scope {
    /// The devices that the caller may use, in the order in which its runtimes number them.
    pub within: Vec<Visibility>,
    /// The devices that the caller cannot open.
    pub hidden: Vec<DeviceId>,
    /// The variables that were read as limits.
    pub obeyed: Vec<String>,
    /// Set where Slurm could not be asked, so that none of its devices counts as the caller's.
    pub slurm_error: Option<String>,
    /// The variables in which Slurm has put indices that mean other devices to their runtime.
    pub misleading: Vec<&'static str>,
    pub job: Option<BatchJob>,
    exclusions: Vec<Exclusion>,
    ambiguities: Vec<Ambiguity>,
}

/// Why a device is not in the scope.
struct Exclusion {
    device: DeviceId,
    reason: String,
}

/// Why a family's variables could mean other devices than those in the scope.
struct Ambiguity {
    family: Family,
    reason: String,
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
        Self::behind(inventory, slurm, |device| {
            barrier(global, inventory, device, user, leased)
        })
    }

    /// What Slurm and these barriers leave a process.
    pub(super) fn behind(
        inventory: &Inventory,
        slurm: Option<&SlurmCaller<'_>>,
        barrier_to: impl Fn(&Device) -> Option<Barrier>,
    ) -> Self {
        let mut scope = Self::default();
        for device in &inventory.devices {
            if let Some(barrier) = barrier_to(device) {
                let reason = describe(barrier, inventory).to_owned();
                scope.hidden.push(device.id.clone());
                scope.exclusions.push(Exclusion {
                    device: device.id.clone(),
                    reason,
                });
            }
        }

        scope.within = devagent_catalog::visible(inventory, &scope.hidden, &|_| None);
        scope.keep(
            "from a newer release of the agent than this command",
            |id| inventory.device(id).is_some_and(Device::is_recognised),
        );
        if let Some(slurm) = slurm {
            scope.keep_to_slurm(slurm.share(inventory));
        }
        scope
    }

    /// What this process is granted, narrowed by its environment.
    pub fn of(
        global: &Global,
        inventory: &Inventory,
        variables: &Variables,
        user: User,
        leased: Leased,
    ) -> Self {
        let variables = if gres::slurm_owns_devices(inventory) {
            &step::with_slurm_variables(&RealHost, variables)
        } else {
            variables
        };
        let slurm = SlurmCaller::new(global.root.as_deref(), variables, tools::TIMEOUT, || {
            find_slurm_node(global, inventory, variables)
        });
        let mut scope = Self::granted(global, inventory, slurm.as_ref(), user, leased);
        scope.keep_to_environment(inventory, variables);
        scope
    }

    /// Keeps to an HTCondor slot and to the visibility variables.
    pub(super) fn keep_to_environment(&mut self, inventory: &Inventory, variables: &Variables) {
        self.job = job::batch_job(variables);

        // These variables have been obeyed already, and a runtime would take them for other
        // devices.
        let mut ignored: Vec<&str> = self.misleading.clone();
        if let Some(slot) = Slot::of(variables) {
            self.keep("not assigned to this HTCondor slot", |id| {
                inventory
                    .device(id)
                    .is_some_and(|device| slot.allows(device, inventory))
            });
            for (name, value) in variables {
                if slot.is_copy(value, inventory) {
                    ignored.push(name);
                }
            }
        }
        self.obeyed
            .extend(ignored.iter().map(|&name| name.to_owned()));

        self.keep_to_variables(inventory, variables, &ignored);
    }

    fn keep_to_slurm(&mut self, share: Share) {
        let reason = share
            .error
            .as_deref()
            .unwrap_or("not given to this Slurm job or step");
        self.keep(reason, |device| !share.foreign.contains(device));
        self.hidden.extend(share.denied);
        self.slurm_error = share.error;
        self.misleading = share.misleading;
    }

    /// Keeps to each family's visibility variables, and takes the order that they give.
    fn keep_to_variables(
        &mut self,
        inventory: &Inventory,
        variables: &Variables,
        ignored: &[&str],
    ) {
        // A Slurm job that was given no GPU has its indices from its user.
        let is_from_scheduler = gres::has_gpu_variables(variables)
            || self.job.as_ref().is_some_and(|job| !job.is_slurm());
        let one_of_each_family = inventory
            .devices
            .iter()
            .unique_by(|device| device.family)
            .sorted_by_key(|device| device.family);

        let mut within = Vec::new();
        for device in one_of_each_family {
            // A scheduler's indices count in the driver's order, whether or not a prolog has told
            // the runtime so.
            let defaults = if is_from_scheduler {
                device.order_variables()
            } else {
                &[]
            };
            let reader = VariableReader {
                variables,
                ignored,
                defaults,
                read: RefCell::default(),
            };

            let family = device.family;
            let visible = self.visible(family, inventory, &reader);
            if !is_from_scheduler
                && let Some(reason) =
                    family.ambiguity(inventory, &self.hidden, &|name| reader.get(name))
            {
                self.ambiguities.push(Ambiguity { family, reason });
            }

            self.keep(&format!("hidden by {}", reader.assignments()), |id| {
                visible.iter().any(|one| one.device == *id)
                    || inventory
                        .device(id)
                        .is_none_or(|device| device.family != family)
            });
            self.obeyed.extend(reader.read.into_inner());
            within.extend(visible);
        }
        self.within = within;
    }

    /// The devices of one family that are in the scope, and that its variables leave the caller.
    fn visible(
        &self,
        family: Family,
        inventory: &Inventory,
        reader: &VariableReader<'_>,
    ) -> Vec<Visibility> {
        let mut visible = family.visible(inventory, &self.hidden, &|name| reader.get(name));
        visible.retain(|one| self.within.iter().any(|other| other.device == one.device));
        visible
    }

    /// Fails if it is not known which of the devices of interest the caller's variables mean.
    pub fn require_unambiguous(
        &self,
        inventory: &Inventory,
        matters: impl Fn(&Device) -> bool,
    ) -> Result<()> {
        for Ambiguity { family, reason } in &self.ambiguities {
            if inventory
                .devices
                .iter()
                .any(|device| device.family == *family && matters(device))
            {
                return Err(Code::Never.because(reason));
            }
        }
        Ok(())
    }

    /// Takes all other devices out of the scope, for this reason.
    pub fn keep(&mut self, reason: &str, is_kept: impl Fn(&DeviceId) -> bool) {
        for lost in self.within.extract_if(.., |one| !is_kept(&one.device)) {
            self.exclusions.push(Exclusion {
                device: lost.device,
                reason: reason.to_owned(),
            });
        }
    }

    /// Keeps to the test's resource groups, if CTest gave it any.
    pub fn keep_to_ctest(
        &mut self,
        inventory: &Inventory,
        variables: &Variables,
        ranks: &Ranks,
    ) -> Option<Groups> {
        let groups = Groups::read(inventory, &self.within, variables, ranks)?;
        self.keep("not in the test's CTest resource groups", |id| {
            inventory
                .device(id)
                .is_some_and(|device| groups.allows(device))
        });
        Some(groups)
    }

    /// Lines such as `gpu2-7: hidden by CUDA_VISIBLE_DEVICES=0,1`, for the devices of interest.
    pub fn explain(&self, inventory: &Inventory, matters: impl Fn(&Device) -> bool) -> Vec<String> {
        let mut remarks = Vec::new();
        for device in inventory.devices.iter().filter(|device| matters(device)) {
            if let Some(exclusion) = self
                .exclusions
                .iter()
                .find(|exclusion| exclusion.device == device.id)
            {
                remarks.push((exclusion.reason.clone(), device.name.as_str()));
            }
        }

        let lines = text::by_remark(remarks.into_iter());
        lines
            .iter()
            .map(|(names, reason)| format!("{names}: {reason}"))
            .collect()
    }
}

/// Hands the caller's variables to a family, and notes which of them the family has read.
struct VariableReader<'a> {
    variables: &'a Variables,
    /// These count as not set.
    ignored: &'a [&'a str],
    /// Names, and the values that they have if the caller has not set them.
    defaults: &'a [(&'a str, &'a str)],
    /// The names of the caller's variables that have been read, in that order.
    read: RefCell<Vec<String>>,
}

impl VariableReader<'_> {
    fn get(&self, name: &str) -> Option<String> {
        if self.ignored.contains(&name) {
            return None;
        }
        let Some(value) = self.variables.get(name) else {
            let (_, default) = self.defaults.iter().find(|(other, _)| *other == name)?;
            return Some((*default).to_owned());
        };

        let mut read = self.read.borrow_mut();
        if !read.iter().any(|other| other == name) {
            read.push(name.to_owned());
        }
        Some(value.clone())
    }

    /// `A=1 B=2`, for the variables that have been read.
    fn assignments(&self) -> String {
        let read = self.read.borrow();
        read.iter()
            .map(|name| format!("{name}={}", self.variables[name]))
            .join(" ")
    }
}

fn find_slurm_node(global: &Global, inventory: &Inventory, variables: &Variables) -> SlurmNode {
    let configured = match global.config_file().load() {
        Ok(config) => config.slurm.gres_conf,
        // Whoever needs the config reports what is wrong with it.
        Err(_) => None,
    };
    SlurmNode::find(
        global.root.as_deref(),
        configured.as_deref(),
        inventory.node.hostname.as_deref(),
        variables,
    )
}

/// Why the caller cannot open a device.
fn barrier(
    global: &Global,
    inventory: &Inventory,
    device: &Device,
    user: User,
    leased: Leased,
) -> Option<Barrier> {
    let is_real = !inventory.node.recorded;
    let may_be_leased = leased == Leased::Busy
        && inventory.node.enforces_leases
        && device.policy.owner == Owner::Local;
    // A recorded machine's files stand in only for a device that the caller's own /dev does not
    // have.
    let is_in_own_dev = !is_real
        && device
            .nodes
            .first()
            .is_some_and(|file| Path::new(file).exists());

    for node in device
        .nodes
        .iter()
        .filter(|node| !device.missing_nodes.contains(node))
    {
        // The caller's own file comes first, since that is the one which its runtime opens.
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
            // The agent's BPF program lets a question about mere existence through. A job's own
            // cgroup does not, and that tells the two apart.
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

fn describe(barrier: Barrier, inventory: &Inventory) -> &'static str {
    match barrier {
        Barrier::Cgroup if inventory.node.enforces_leases => {
            "leased by another user, or denied by the caller's device cgroup"
        }
        Barrier::Cgroup => "denied by the caller's device cgroup",
        Barrier::Permission => "closed to this user (see `devagent doctor`)",
        Barrier::Absent => "not in the caller's /dev",
    }
}
