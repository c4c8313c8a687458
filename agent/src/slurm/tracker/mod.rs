//! The agent's view of Slurm over time, and what it has to ask of the controller. The tracker never
//! waits for the controller: it returns requests, and is handed their answers.
//!
//! Slurm hands out whatever gres.conf lists. So while another owner has such a device, the tracker
//! keeps the node drained, and that owner gets the device only once the drain is in force.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::{DeviceId, Inventory, Owner, Root};

use crate::base::failure::{Failure, Result};
use crate::base::process::Variables;
use crate::config::keys::Config;
use crate::occupancy::owners::Owners;
use crate::occupancy::slurm_report::SlurmReport;
use crate::slurm::controller::{Answer, ReachedState, Request, WantedState};
use crate::slurm::host::Host;
use crate::slurm::node::SlurmNode;
use crate::slurm::watch::SlurmWatch;
use crate::slurm::{drain, faults};

/// How often a slurmd is looked for on a node that has no sign of Slurm.
const SEARCH_INTERVAL: Duration = Duration::from_secs(30);
/// How often a drain is checked.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);
/// The same while the controller fails, or while only the controller can tell of a job's end.
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// What the rest of the agent knows at one moment.
pub struct AgentState<'a> {
    /// With the config's owners, and without the leases.
    pub inventory: &'a Inventory,
    pub owners: &'a Owners,
    pub config: &'a Config,
    /// Makes the inventory as users see it, with all of its holders. It gives `None` while the
    /// ledger has yet to follow this generation of owners.
    pub with_leases: &'a dyn Fn() -> Option<Inventory>,
}

pub struct Update {
    /// `None` if the report is the same as the last.
    pub report: Option<SlurmReport>,
    pub requests: Vec<Request>,
}

pub struct SlurmTracker {
    host: Arc<dyn Host>,
    watch: SlurmWatch,
    last_report: Option<SlurmReport>,
    /// The uptime at which slurmd was last looked for.
    searched_at: Option<Duration>,
    /// A request for a state of the node has not been answered yet.
    is_setting_state: bool,
    last_attempt: Option<Attempt>,
    /// The generation of owners for which the node is known to be drained.
    drained_for: Option<u64>,
    /// The agent has drained the node, and has yet to undo that.
    has_drained: bool,
}

/// An answered request for a state of the node.
struct Attempt {
    wanted: WantedState,
    /// An uptime.
    answered_at: Duration,
    failure: Option<Failure>,
}

impl AgentState<'_> {
    /// Whether a device is another owner's, or some owner has yet to let go of it.
    fn may_be_contested(&self, id: &DeviceId) -> bool {
        let has_other_owner = self
            .inventory
            .device(id)
            .is_some_and(|device| device.policy.owner != Owner::Slurm);
        has_other_owner
            || self
                .owners
                .former()
                .iter()
                .any(|former| former.device == *id)
    }
}

impl SlurmTracker {
    /// `last` is what an earlier agent knew.
    pub fn new(host: Arc<dyn Host>, root: Root, last: &SlurmReport) -> Self {
        Self {
            watch: SlurmWatch::on_host(host.clone(), root, last),
            host,
            last_report: None,
            searched_at: None,
            is_setting_state: false,
            last_attempt: None,
            drained_for: None,
            has_drained: last.has_drained,
        }
    }

    pub fn look(&mut self, agent: &AgentState<'_>) -> Update {
        let AgentState {
            inventory,
            owners,
            config,
            ..
        } = *agent;
        let now = self.host.now().uptime;
        if self
            .searched_at
            .is_none_or(|searched_at| now > searched_at + SEARCH_INTERVAL)
        {
            self.searched_at = Some(now);
            self.watch.search_for_slurmd();
        }

        let mut report = SlurmReport {
            generation: owners.generation(),
            ..SlurmReport::default()
        };
        let mut requests = Vec::new();
        if self.has_drained || self.watch.is_called_for(inventory, owners, config) {
            report = self.watch.look(inventory, owners, config);
            let node = self.watch.node(inventory, config);
            for id in self.watch.jobs.take_questions(inventory, &node) {
                requests.push(Request::Job(node.clone(), id));
            }
            if let Some(wanted) = self.follow_contest(agent, &report.listed, &node) {
                requests.push(Request::State(node, wanted));
            }
            report.undrained = self.why_undrained(report.generation);
        }
        report.has_drained = self.has_drained;

        if self.last_report.as_ref() == Some(&report) {
            return Update {
                report: None,
                requests,
            };
        }
        self.last_report = Some(report.clone());
        Update {
            report: Some(report),
            requests,
        }
    }

    pub fn take_answer(&mut self, answer: Answer) {
        match answer {
            Answer::Job(id, report) => self.watch.jobs.take_answer(id, report),
            Answer::State(wanted, reached) => self.take_state(wanted, reached),
        }
    }

    fn take_state(&mut self, wanted: WantedState, reached: Result<ReachedState>) {
        self.is_setting_state = false;
        let failure = match reached {
            Ok(reached) => {
                self.has_drained = reached.has_own_drain;
                self.drained_for = if wanted.drain_reason.is_some() {
                    Some(wanted.generation)
                } else {
                    None
                };
                self.watch.jobs.take_allocated(reached.jobs);
                None
            }
            Err(failure) => Some(failure),
        };
        self.last_attempt = Some(Attempt {
            wanted,
            answered_at: self.host.now().uptime,
            failure,
        });
    }

    /// Keeps the node drained while two owners contest a device, and undoes that as the health
    /// check would. Returns the state to ask for now, if any. `listed` are the accelerators in
    /// gres.conf.
    fn follow_contest(
        &mut self,
        agent: &AgentState<'_>,
        listed: &[DeviceId],
        node: &SlurmNode,
    ) -> Option<WantedState> {
        let may_be_contested =
            self.watch.has_slurmd() && listed.iter().any(|id| agent.may_be_contested(id));
        if !may_be_contested && !self.has_drained {
            self.drained_for = None;
            self.watch.jobs.take_allocated(Vec::new());
            return None;
        }
        if self.is_setting_state {
            return None;
        }

        let inventory = (agent.with_leases)()?;
        let is_contested = may_be_contested && faults::has_contest(&inventory, node);
        let may_resume = self.has_drained && !faults::is_settling(&inventory);
        if !is_contested && !may_resume {
            return None;
        }

        let faults = faults::all(
            &inventory,
            node,
            &agent.config.slurm_policy(),
            &Variables::new(),
        );
        let wanted = WantedState {
            generation: agent.owners.generation(),
            drain_reason: drain::reason(&faults),
        };
        if !self.is_due(&wanted) {
            return None;
        }
        self.is_setting_state = true;
        Some(wanted)
    }

    fn is_due(&self, wanted: &WantedState) -> bool {
        let Some(last) = &self.last_attempt else {
            return true;
        };
        if last.wanted != *wanted {
            return true;
        }

        let is_urgent = last.failure.is_some() || self.watch.jobs.has_idle_allocation();
        let interval = if is_urgent {
            RETRY_INTERVAL
        } else {
            RECHECK_INTERVAL
        };
        self.host.now().uptime > last.answered_at + interval
    }

    /// Why Slurm may still start jobs, or `None` if it cannot.
    fn why_undrained(&self, generation: u64) -> Option<String> {
        if !self.watch.has_slurmd() || self.drained_for == Some(generation) {
            return None;
        }
        match &self.last_attempt {
            Some(Attempt {
                failure: Some(failure),
                ..
            }) => Some(format!("the node cannot be drained, because {failure}")),
            _ => Some("the node is not drained yet".to_owned()),
        }
    }
}
