//! The thread that follows Slurm on this node, and tells the monitor who holds what. It never waits for the controller:
//! a second thread puts its questions.
//!
//! Slurm hands out whatever gres.conf lists. So while another owner has such a device, this thread keeps the node drained,
//! and that owner gets the device only once the drain is in force.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use devagent_catalog::{Owner, Root, text};

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::daemon::input::Input;
use crate::daemon::state::Agent;
use crate::leases::published::PublishedInventory;
use crate::occupancy::slurm_report::SlurmReport;
use crate::site_rules::{HiddenFrom, SiteRules, SlurmHints};
use crate::slurm::drain::{self, NodeState, Step};
use crate::slurm::faults;
use crate::slurm::node::SlurmNode;
use crate::slurm::report::{self, JobReport};
use crate::slurm::watch::SlurmWatch;

const INTERVAL: Duration = Duration::from_secs(1);
/// How often a slurmd is looked for on a node that has no sign of Slurm, and the site's rules are read.
const SEARCH_INTERVAL: Duration = Duration::from_secs(30);
const QUESTION_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a drain is checked, and how often while its jobs are about to end or the controller fails.
const DRAIN_RECHECK: Duration = Duration::from_secs(60);
const DRAIN_RETRY: Duration = Duration::from_secs(3);

pub(super) enum Message {
    /// An owner has changed, or the ledger has followed that.
    Wake,
    Job(u64, Result<JobReport>),
    Drain(Drain, Result<Drained>),
}

pub(super) enum Question {
    Job(u64),
    Drain(Drain),
}

/// The state that the node is to be in.
#[derive(Clone, PartialEq)]
pub(super) struct Drain {
    generation: u64,
    /// `None` for a node in service.
    reason: Option<String>,
}

pub(super) struct Drained {
    is_own: bool,
    /// The jobs that are still on the node.
    jobs: Vec<u64>,
}

pub(super) struct SlurmThread {
    watch: SlurmWatch,
    site: SiteRules,
    questions: Sender<(Arc<SlurmNode>, Question)>,
    told: Option<SlurmReport>,
    searched: Option<Instant>,
    is_asking: bool,
    /// What was last asked for, when it was answered, and why it failed if it did.
    last_drain: Option<(Drain, Instant, Option<String>)>,
    /// The generation of owners for which the node is known to be drained.
    drained_for: Option<u64>,
    has_drained: bool,
}

/// The second thread.
pub(super) fn ask_controller(questions: &Receiver<(Arc<SlurmNode>, Question)>, answers: &Sender<Message>) {
    for (node, question) in questions {
        let answer = match question {
            Question::Job(id) => Message::Job(id, report::ask(&node, id, QUESTION_TIMEOUT)),
            Question::Drain(drain) => Message::Drain(drain.clone(), bring_about(&node, drain)),
        };
        if answers.send(answer).is_err() {
            return;
        }
    }
}

fn bring_about(node: &SlurmNode, drain: Drain) -> Result<Drained> {
    let is_to_drain = drain.reason.is_some();
    let step = NodeState::ask(node)?.step(drain.reason);
    step.take(node)?;
    match &step {
        Step::Drain(reason) => tracing::warn!("drained the Slurm node {}: {reason}", text::printable(&node.name)),
        Step::Resume => tracing::info!("resumed the Slurm node {}", text::printable(&node.name)),
        _ => {}
    }
    let jobs = if is_to_drain { drain::jobs_on(node)? } else { Vec::new() };
    Ok(Drained { is_own: step.leaves_own_drain(), jobs })
}

impl SlurmThread {
    /// `last` is what an earlier agent knew.
    pub fn new(root: &Root, last: &SlurmReport, questions: Sender<(Arc<SlurmNode>, Question)>) -> Self {
        Self {
            watch: SlurmWatch::new(root.clone(), last),
            site: SiteRules::new(root.clone()),
            questions,
            told: None,
            searched: None,
            is_asking: false,
            last_drain: None,
            drained_for: None,
            has_drained: last.has_drained,
        }
    }

    pub fn run(mut self, agent: &Agent, messages: &Receiver<Message>) {
        loop {
            for input in self.look(agent) {
                agent.send(input);
            }
            let first = messages.recv_timeout(INTERVAL).into_iter();
            for message in first.chain(messages.try_iter()) {
                self.take(message);
            }
        }
    }

    fn take(&mut self, message: Message) {
        match message {
            Message::Wake => {}
            Message::Job(id, answer) => self.watch.jobs.take_answer(id, answer),
            Message::Drain(drain, answer) => {
                self.is_asking = false;
                let failure = answer.as_ref().err().map(ToString::to_string);
                if let Ok(Drained { is_own, jobs }) = answer {
                    self.has_drained = is_own;
                    self.drained_for = drain.reason.is_some().then_some(drain.generation);
                    self.watch.jobs.take_allocated(jobs);
                }
                self.last_drain = Some((drain, Instant::now(), failure));
            }
        }
    }

    /// Returns what there is to tell the monitor.
    pub fn look(&mut self, agent: &Agent) -> Vec<Input> {
        let published = agent.published();
        let (inventory, owners, config) = (&published.inventory, &published.sightings.owners, agent.config());
        let mut news = Vec::new();
        if self.searched.is_none_or(|searched| searched.elapsed() > SEARCH_INTERVAL) {
            self.searched = Some(Instant::now());
            if self.watch.is_live() {
                self.watch.jobs.look();
            }
            // Rules that cannot be read may hide everything.
            let hints = SlurmHints::new(&config, inventory);
            news.push(Input::SiteHides(!matches!(self.site.read(&hints), Ok(HiddenFrom::Nobody))));
        }

        let mut report = SlurmReport { generation: owners.generation(), ..SlurmReport::default() };
        if self.has_drained || self.watch.is_called_for(inventory, owners, &config) {
            report = self.watch.look(inventory, owners, &config);
            let node = self.watch.node(inventory, &config);
            for id in self.watch.jobs.take_questions(inventory, &node) {
                self.ask(&node, Question::Job(id));
            }
            self.follow_contest(agent, &published, &report, &node);
            report.undrained = self.why_undrained(report.generation);
        }
        report.has_drained = self.has_drained;
        if self.told.replace(report.clone()).as_ref() != Some(&report) {
            news.push(Input::Slurm(report));
        }
        news
    }

    fn ask(&self, node: &Arc<SlurmNode>, question: Question) {
        let _ = self.questions.send((node.clone(), question)); // That thread ends only with the agent.
    }

    fn why_undrained(&self, generation: u64) -> Option<String> {
        if !self.watch.has_slurmd() || self.drained_for == Some(generation) {
            return None;
        }
        Some(match &self.last_drain {
            Some((_, _, Some(failure))) => format!("the node cannot be drained, because {failure}"),
            _ => "the node is not drained yet".to_owned(),
        })
    }

    /// Drains the node while two owners contest a device, and undoes that as the health check would.
    fn follow_contest(
        &mut self,
        agent: &Agent,
        published: &PublishedInventory,
        report: &SlurmReport,
        node: &Arc<SlurmNode>,
    ) {
        let owners = &published.sightings.owners;
        let is_another_owners = |id| {
            published.inventory.device(id).is_some_and(|device| device.policy.owner != Owner::Slurm)
                || owners.former().iter().any(|former| former.device == *id)
        };
        let may_be_contested = self.watch.has_slurmd() && report.listed.iter().any(is_another_owners);
        if !may_be_contested && !self.has_drained {
            self.drained_for = None;
            self.watch.jobs.take_allocated(Vec::new());
            return;
        }
        let holdings = agent.holdings();
        if self.is_asking || holdings.published().is_none_or(|own| own.generation() != report.generation) {
            return;
        }

        let inventory = holdings.devices(&published.inventory);
        let is_settling = inventory.devices.iter().any(|device| device.health().awaits_first_answer);
        let is_contested = may_be_contested && faults::has_contest(&inventory, node);
        if !is_contested && (!self.has_drained || is_settling) {
            return;
        }
        let faults = faults::all(&inventory, node, &agent.config().slurm_policy(), &Variables::new());
        let drain = Drain { generation: report.generation, reason: drain::reason(&faults) };
        if self.is_due(&drain) {
            self.is_asking = true;
            self.ask(node, Question::Drain(drain));
        }
    }

    fn is_due(&self, drain: &Drain) -> bool {
        let Some((last, answered, failure)) = &self.last_drain else { return true };
        let is_urgent = failure.is_some() || self.watch.jobs.has_idle_allocation();
        last != drain || answered.elapsed() > if is_urgent { DRAIN_RETRY } else { DRAIN_RECHECK }
    }
}
