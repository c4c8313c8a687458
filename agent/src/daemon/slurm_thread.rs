//! The thread that follows Slurm on this node, and tells the monitor who holds what. It never waits
//! for the controller: other threads send its requests. [`SlurmTracker`] makes the decisions.

use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use devagent_catalog::{Inventory, Root};

use crate::daemon::input::Input;
use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::leases::published::PublishedInventory;
use crate::occupancy::slurm_report::SlurmReport;
use crate::site_rules::{HiddenFrom, SiteRules, SlurmHints};
use crate::slurm::controller::{Answer, Request};
use crate::slurm::host;
use crate::slurm::tracker::{AgentState, SlurmTracker};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const SITE_RULES_INTERVAL: Duration = Duration::from_secs(30);

pub(super) enum Message {
    /// An inventory has been published, or the ledger has followed a change of owner.
    Wake,
    Answer(Answer),
}

pub(super) struct SlurmThread {
    tracker: SlurmTracker,
    queues: RequestQueues,
    site_rules: SiteRules,
    site_rules_read_at: Option<Instant>,
}

/// Each kind of request has a thread of its own, so that neither a drain nor a message to a job
/// waits for another answer.
pub(super) struct RequestQueues {
    pub questions: Sender<Request>,
    pub states: Sender<Request>,
    pub victims: Sender<Request>,
}

impl RequestQueues {
    fn send(&self, request: Request) {
        let queue = match request {
            Request::Job(..) | Request::Label(..) => &self.questions,
            Request::State(..) => &self.states,
            Request::Victim(..) => &self.victims,
        };
        // The threads that receive these end only with the agent.
        let _ = queue.send(request);
    }
}

/// The thread of one queue.
pub(super) fn ask_controller(requests: &Receiver<Request>, answers: &Sender<Message>) {
    for request in requests {
        if answers.send(Message::Answer(request.send())).is_err() {
            return;
        }
    }
}

impl SlurmThread {
    /// `last` is what an earlier agent knew.
    pub fn new(root: &Root, last: &SlurmReport, queues: RequestQueues) -> Self {
        Self {
            tracker: SlurmTracker::new(host::real(), root.clone(), last),
            queues,
            site_rules: SiteRules::new(root.clone()),
            site_rules_read_at: None,
        }
    }

    pub fn run(mut self, agent: &Agent, messages: &Receiver<Message>) {
        loop {
            for input in self.look(agent) {
                agent.send(input);
            }

            if let Ok(message) = messages.recv_timeout(POLL_INTERVAL) {
                self.handle_message(message);
            }
            for message in messages.try_iter() {
                self.handle_message(message);
            }
        }
    }

    fn handle_message(&mut self, message: Message) {
        match message {
            Message::Wake => {}
            Message::Answer(answer) => self.tracker.take_answer(answer),
        }
    }

    /// Returns what there is to tell the monitor.
    pub fn look(&mut self, agent: &Agent) -> Vec<Input> {
        let published = agent.published();
        let config = agent.config();
        let mut inputs = Vec::new();

        if self
            .site_rules_read_at
            .is_none_or(|read_at| read_at.elapsed() > SITE_RULES_INTERVAL)
        {
            self.site_rules_read_at = Some(Instant::now());
            let hidden = self
                .site_rules
                .read(&SlurmHints::new(&config, &published.inventory));
            // Rules that cannot be read may hide everything.
            inputs.push(Input::SiteHides(!matches!(hidden, Ok(HiddenFrom::Nobody))));
        }

        let update = self.tracker.look(&AgentState {
            inventory: &published.inventory,
            owners: &published.sightings.owners,
            config: &config,
            with_leases: &|| with_leases(agent, &published),
        });
        for request in update.requests {
            self.queues.send(request);
        }
        let next_step = "check the controller; the agent keeps trying";
        agent
            .problems
            .set(Topic::Drain, next_step, self.tracker.problem());
        if let Some(report) = update.report {
            inputs.push(Input::Slurm(report));
        }
        inputs
    }
}

/// The inventory as users see it. `None` while the ledger follows another generation of owners.
fn with_leases(agent: &Agent, published: &PublishedInventory) -> Option<Inventory> {
    let holdings = agent.holdings();
    if holdings.published()?.generation() != published.generation() {
        return None;
    }
    Some(holdings.devices(&published.inventory))
}
