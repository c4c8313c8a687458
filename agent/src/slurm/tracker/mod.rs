//! The agent's view of Slurm over time, and what it has to ask of the controller. The tracker never
//! waits for the controller: it returns requests, and is handed their answers.
//!
//! It keeps the node drained for all that the health check would, and with the same reason. One
//! such cause is a device in gres.conf that has another owner, since Slurm hands out whatever that
//! file lists. That owner gets the device only once the drain is in force.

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
use crate::slurm::controller::{Answer, ReachedState, Request, UnreachedState, WantedState};
use crate::slurm::host::Host;
use crate::slurm::node::SlurmNode;
use crate::slurm::victims::Victims;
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
    victims: Victims,
    /// The state that has been asked for, while there is no answer.
    unanswered: Option<WantedState>,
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
    fn drain_reason(&self, inventory: &Inventory, node: &SlurmNode) -> Option<String> {
        let policy = self.config.slurm_policy();
        drain::reason(&faults::all(inventory, node, &policy, &Variables::new()))
    }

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
            victims: Victims::resume(&last.told),
            unanswered: None,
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
            for id in self.watch.jobs.take_label_questions() {
                requests.push(Request::Label(node.clone(), id));
            }
            if let Some(wanted) = self.follow_state(agent, &report.listed, &node) {
                requests.push(Request::State(node.clone(), wanted));
            }

            self.victims.follow(&report.jobs, now);
            if self.watch.has_slurmd() && !faults::is_settling(inventory) {
                let may_requeue = config.slurm.requeue_on_fault;
                for (id, request) in self.victims.take_requests(inventory, may_requeue, now) {
                    requests.push(Request::Victim(node.clone(), id, request));
                }
            }
            report.told = self.victims.told();
            report.undrained = self.why_undrained(report.generation);
        }
        // A drain is written down before it is made, so that the next agent can undo it.
        let is_draining = self
            .unanswered
            .as_ref()
            .is_some_and(|wanted| wanted.drain_reason.is_some());
        report.has_drained = self.has_drained || is_draining;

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
            Answer::Label(id, label) => self.watch.jobs.take_label(id, label),
            Answer::State(wanted, reached) => self.take_state(wanted, reached),
            Answer::Victim(id, answer) => {
                self.victims.take_answer(id, answer, self.host.now().uptime);
            }
        }
    }

    /// Why the node is not in the state that it should be in, if the last try has failed.
    pub fn problem(&self) -> Option<String> {
        let last = self.last_attempt.as_ref()?;
        let failure = last.failure.as_ref()?;
        let verb = match last.wanted.drain_reason {
            Some(_) => "drain",
            None => "resume",
        };
        Some(format!("cannot {verb} the Slurm node: {failure}"))
    }

    fn take_state(&mut self, wanted: WantedState, reached: Result<ReachedState, UnreachedState>) {
        self.unanswered = None;
        let failure = match reached {
            Ok(reached) => {
                self.has_drained = reached.has_own_drain;
                self.drained_for = if wanted.lists_jobs {
                    Some(wanted.generation)
                } else {
                    None
                };
                self.watch.jobs.take_allocated(reached.jobs);
                None
            }
            Err(unreached) => {
                self.has_drained |= unreached.may_have_own_drain;
                Some(unreached.failure)
            }
        };
        self.last_attempt = Some(Attempt {
            wanted,
            answered_at: self.host.now().uptime,
            failure,
        });
    }

    /// Drains the node and undoes that, as the health check would. Returns the state to ask for
    /// now, if any. `listed` are the accelerators in gres.conf.
    fn follow_state(
        &mut self,
        agent: &AgentState<'_>,
        listed: &[DeviceId],
        node: &SlurmNode,
    ) -> Option<WantedState> {
        if self.unanswered.is_some() {
            return None;
        }

        let has_slurmd = self.watch.has_slurmd();
        let may_be_contested = has_slurmd && listed.iter().any(|id| agent.may_be_contested(id));
        let has_fault = has_slurmd && agent.drain_reason(agent.inventory, node).is_some();
        if !may_be_contested && !has_fault && !self.has_drained {
            self.drained_for = None;
            self.last_attempt = None;
            self.watch.jobs.take_allocated(Vec::new());
            return None;
        }

        let inventory = (agent.with_leases)()?;
        let is_contested = may_be_contested && faults::has_contest(&inventory, node);
        let follows_faults = (has_fault || self.has_drained) && !faults::is_settling(&inventory);
        if !is_contested && !follows_faults {
            return None;
        }

        let drain_reason = agent.drain_reason(&inventory, node);
        let wanted = WantedState {
            generation: agent.owners.generation(),
            lists_jobs: may_be_contested && drain_reason.is_some(),
            drain_reason,
        };
        if !self.is_due(&wanted) {
            return None;
        }
        self.unanswered = Some(wanted.clone());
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
