//! What is known of one job on this node.

use std::mem;
use std::time::{Duration, SystemTime};

use devagent_catalog::{DeviceId, Holder, HolderKind, Inventory};
use devagent_exporters::slurm::JobLabel;
use itertools::Itertools;

use crate::base::process::{Process, Variables};
use crate::base::time::Moment;
use crate::base::users;
use crate::occupancy::slurm_report::JobHold;
use crate::slurm::faults;
use crate::slurm::gres::{self, GPU, SLURM_JOB_GPUS, SLURM_STEP_GPUS};
use crate::slurm::jobs::label;
use crate::slurm::node::SlurmNode;
use crate::slurm::report::{self, Indices, JobReport};
use crate::slurm::step::StepKind;

/// The least waits before each further question to a controller that has not answered. The last
/// one is repeated.
const RETRIES: [Duration; 3] = [
    Duration::from_secs(20),
    Duration::from_secs(120),
    Duration::from_secs(900),
];
const NAME_LIMIT: usize = 64;

pub(super) struct Job {
    pub since: SystemTime,
    /// The uptime at which the job was first seen.
    pub found: Duration,
    /// The variables of its script have been read, and those name all of its `gpu` devices.
    pub has_all_gpus: bool,
    pub query: Query,
    pub label: JobLabel,
    /// The label is from variables that the job may have inherited.
    pub has_doubtful_label: bool,
    identity: Option<Identity>,
    /// Slurm's numbers of its devices, until they have been resolved.
    indices: Indices,
    /// These stay the job's, whatever gres.conf says later.
    devices: Vec<DeviceId>,
}

struct Identity {
    uid: u32,
    /// The job's name, and not the user's.
    name: String,
}

/// Whether the controller is to be asked for a job's devices.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Query {
    Due {
        uptime: Duration,
        failures: usize,
    },
    Asked {
        failures: usize,
    },
    /// All of the job's devices are known.
    Settled,
}

impl Query {
    /// The next try after a failure at the uptime `now`. The wait is random, so that nodes do not
    /// ask together.
    pub fn retry(now: Duration, earlier_failures: usize) -> Self {
        let least = RETRIES[earlier_failures.min(RETRIES.len() - 1)];
        Self::Due {
            uptime: now + least.mul_f64(1.0 + fastrand::f64()),
            failures: earlier_failures + 1,
        }
    }
}

fn shortened(name: &str) -> String {
    name.chars().take(NAME_LIMIT).collect()
}

impl Job {
    pub fn new(since: SystemTime, found: Duration) -> Self {
        Self {
            since,
            found,
            has_all_gpus: false,
            query: Query::Due {
                uptime: found,
                failures: 0,
            },
            label: JobLabel::default(),
            has_doubtful_label: false,
            identity: None,
            indices: Vec::new(),
            devices: Vec::new(),
        }
    }

    /// A job whose devices an earlier agent has found.
    pub fn of_hold(hold: &JobHold, now: Moment) -> Self {
        let holder = &hold.holder;
        let name = holder.command.clone().unwrap_or_default();
        Self {
            query: Query::Settled,
            label: JobLabel {
                id: holder.number.as_ref().map(|_| holder.id.clone()),
                account: holder.account.clone(),
                restarts: holder.restarts.unwrap_or(0),
            },
            identity: holder.uid.map(|uid| Identity { uid, name }),
            devices: hold.devices.clone(),
            ..Self::new(holder.since.unwrap_or(now.time), now.uptime)
        }
    }

    pub fn is_settled(&self) -> bool {
        self.query == Query::Settled
    }

    /// `stepd` is the job's oldest slurmstepd.
    pub fn hold(&self, id: u64, stepd: Option<Process>) -> JobHold {
        let mut holder = Holder::new(HolderKind::Job, id.to_string());
        if let Some(shown) = &self.label.id {
            holder.number = Some(mem::replace(&mut holder.id, shown.clone()));
        }
        holder.account = self.label.account.as_deref().map(shortened);
        holder.restarts = Some(self.label.restarts).filter(|&count| count > 0);
        holder.since = Some(self.since);
        if let Some(identity) = &self.identity {
            holder.uid = Some(identity.uid);
            holder.user = users::name(identity.uid);
            holder.command = Some(shortened(&identity.name));
        }
        JobHold {
            holder,
            devices: self.devices.clone(),
            stepd,
            is_complete: self.is_settled(),
        }
    }

    /// Takes the user and the variables of one of the job's tasks.
    pub fn take_task(&mut self, id: u64, step: StepKind, uid: Option<u32>, variables: &Variables) {
        if self.identity.is_none() {
            let name = variables.get("SLURM_JOB_NAME").cloned().unwrap_or_default();
            self.identity = uid.map(|uid| Identity { uid, name });
            self.label = label::from_variables(id, variables);
            self.has_doubtful_label = label::may_be_inherited(id, variables);
        }

        // A step on another node inherits the job's variable from the first node, so for a step
        // only its own variable counts.
        let variable = if step == StepKind::Script {
            self.has_all_gpus = true;
            SLURM_JOB_GPUS
        } else {
            SLURM_STEP_GPUS
        };
        if let Some(indices) = variables
            .get(variable)
            .and_then(|list| gres::parse_indices(list))
        {
            self.indices
                .extend(indices.into_iter().map(|index| (GPU.to_owned(), index)));
        }
    }

    pub fn take_report(&mut self, report: JobReport) {
        self.indices.extend(report.indices);
        if let Some((uid, name)) = report.owner {
            self.identity = Some(Identity { uid, name });
        }
        if let Some(label) = report.label {
            self.label = label;
            self.has_doubtful_label = false;
        }
        self.query = Query::Settled;
    }

    /// Turns the job's indices into devices, once the node's devices are known. The indices are
    /// kept for another try until each of them has a device.
    pub fn resolve_indices(&mut self, inventory: &Inventory, node: &SlurmNode) {
        if self.indices.is_empty() || faults::is_settling(inventory) {
            return;
        }

        let all = node.gres(inventory, &Variables::new());
        let mut devices = Vec::new();
        for name in self.indices.iter().map(|(name, _)| name).unique() {
            let named = all.iter().filter(|gres| gres.name == *name).collect_vec();
            let indices = report::indices_named(&self.indices, name);
            devices.extend(gres::devices_at(inventory, node, &named, &indices));
        }

        if devices.len() == self.indices.len() {
            self.indices.clear();
        }
        for device in devices {
            if !self.devices.contains(&device.id) {
                self.devices.push(device.id.clone());
            }
        }
    }
}
