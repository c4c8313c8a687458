//! Takes the lease under which a device is tested.

use std::cell::OnceCell;

use devagent_catalog::{Device, HealthState, Holder, Inventory, Owner};

use crate::base::failure::{Code, Result};
use crate::base::id::new_id;
use crate::base::process::{self, Variables};
use crate::caller::scope::Scope;
use crate::client::backend::Backend;
use crate::client::notice::Notify;
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::protocol::leases::{BatchJob, Grant, LEASE_VARIABLE, LeaseRequest};
use crate::slurm::drain::NodeState;
use crate::slurm::maintenance;
use crate::slurm::node::SlurmNode;

pub(super) struct Leaser<'a> {
    pub global: &'a Global,
    pub config: &'a Config,
    pub inventory: &'a Inventory,
    pub variables: &'a Variables,
    pub scope: &'a Scope,
    pub notify: Notify,
    /// Whether Slurm can start a job on the node, once the controller has been asked.
    pub slurm_state: OnceCell<Result<NodeState>>,
}

impl Leaser<'_> {
    /// The failure's message says why the device is not tested.
    pub fn take(&self, backend: &mut Backend, device: &Device) -> Result<Grant> {
        self.check_reach(device)?;
        let mut holders = device.occupancy.holders.iter();
        if let Some(holder) = holders.find(|holder| !self.is_callers(holder)) {
            return Err(Code::Busy.because(format!("{} {} holds it", holder.kind, holder.id)));
        }

        let mut request = LeaseRequest {
            terms: vec![device.id.to_string()],
            pid: Some(std::process::id()),
            hidden: self.scope.hidden.clone(),
            token: Some(new_id()),
            note: Some("devagent test".to_owned()),
            ..LeaseRequest::default()
        };
        let is_in_slurm_job = self.scope.job.as_ref().is_some_and(BatchJob::is_slurm);
        let is_jobs = is_in_slurm_job && device.policy.owner == Owner::Slurm;
        if device.usable() && (device.serves(Owner::Local) || is_jobs) {
            request.within = Some(vec![device.id.clone()]);
            request.job = self.scope.job.clone();
            request.parent = self.variables.get(LEASE_VARIABLE).cloned();
        } else {
            self.check_maintenance(backend, device)?;
            request.maintenance = true;
        }
        backend.take(self.global, &request, None, self.notify)
    }

    /// Fails for a device that is gone, or outside the limits that the caller has inherited.
    fn check_reach(&self, device: &Device) -> Result<()> {
        if device.health().state == HealthState::Missing {
            return Err(Code::Never.because("it is missing"));
        }

        let mut within = self.scope.within.iter();
        match within.find(|visible| visible.device == device.id) {
            Some(visible) if visible.units.is_none() => Ok(()),
            Some(_) => Err(Code::Never.because("only a part of it is yours")),
            None => {
                let limits = self
                    .scope
                    .explain(self.inventory, |other| other.id == device.id);
                Err(Code::Never.because(limits.join("; ")))
            }
        }
    }

    /// A job, or the command of a lease, may test what it holds.
    fn is_callers(&self, holder: &Holder) -> bool {
        let job = self.scope.job.as_ref();
        self.variables.get(LEASE_VARIABLE) == Some(&holder.id)
            || (holder.owner == Some(Owner::Slurm)
                && job.is_some_and(|job| holder.job_number() == Some(job.id())))
    }

    /// An agent checks by itself who is asking, and what Kubernetes can hand out.
    fn check_maintenance(&self, backend: &Backend, device: &Device) -> Result<()> {
        let owner = device.policy.owner;
        if matches!(backend, Backend::Local(_)) {
            if process::own_uid() != 0 {
                return Err(
                    Code::Forbidden.because("only root can test a device that cannot be leased")
                );
            }
            if owner == Owner::Kubernetes && device.policy.dedicated {
                return Err(Code::Never
                    .because("Kubernetes owns it, and only the agent can keep pods off it"));
            }
        }
        if owner != Owner::Slurm || !device.policy.dedicated {
            return Ok(());
        }

        let node = SlurmNode::of_slurmd(
            self.global.root.as_deref(),
            self.config.slurm.gres_conf.as_deref(),
            self.inventory.node.hostname.as_deref(),
        );
        match self.why_slurm_may_use(&node, device) {
            Ok(None) => Ok(()),
            Ok(Some(reason)) => Err(Code::Busy.because(reason)),
            Err(failure) => Err(Code::Failed.because(format!(
                "Slurm owns it, and does not say whether a job may get it: {failure}"
            ))),
        }
    }

    fn why_slurm_may_use(&self, node: &SlurmNode, device: &Device) -> Result<Option<String>> {
        let state = self.slurm_state.get_or_init(|| NodeState::ask(node));
        if !state.as_ref().map_err(Clone::clone)?.is_out() {
            let reason = "Slurm can hand it out; drain the node first, or test it in a job";
            return Ok(Some(reason.to_owned()));
        }
        maintenance::why_in_use(node, std::slice::from_ref(&device.id), self.inventory)
    }
}
