//! The threads behind `jobs.reports`. One puts each finished part into the spool, one has the spool
//! moved to the shared folder, and one has old reports removed. None touches that folder itself.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use devagent_catalog::{Problem, Root, text};
use tokio::sync::oneshot;

use crate::config::keys::Config;
use crate::daemon::problems::Topic;
use crate::daemon::recorder::Recorder;
use crate::daemon::report_queue::Message;
use crate::daemon::state::Agent;
use crate::protocol::job_report::JobPart;
use crate::reports::spool::Spool;
use crate::reports::worker::{self, Order, Outcome, Task};
use crate::site_rules::{HiddenFrom, SiteRules, SlurmHints};

/// How soon a thread notices a change of the config.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(20);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(20);
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(3600);
/// The most parts that wait in memory while the spool takes none.
const MAX_UNSAVED: usize = 256;

enum Wake {
    NewReports,
    /// To be answered if the spool has been emptied.
    Waiter(oneshot::Sender<()>),
}

pub(super) fn start(
    agent: &Arc<Agent>,
    recorder: &mut Recorder,
    root: &Root,
    state_dir: &Path,
) -> io::Result<()> {
    let (wake_sender, wakes) = mpsc::channel();
    let messages = agent.reports.open();
    let spool = Spool::new(state_dir);

    let courier = Courier {
        agent: agent.clone(),
        spool: spool.folder.clone(),
        site_rules: SiteRules::new(root.clone()),
    };
    let spooler = Spooler {
        agent: agent.clone(),
        spool,
        unsaved: VecDeque::new(),
        lost: 0,
        courier: wake_sender,
    };
    let for_sink = agent.clone();
    recorder.send_parts_to(move |part| {
        if for_sink.config().jobs.reports.is_some() {
            for_sink.reports.add(part);
        }
    });

    let agent = agent.clone();
    named("report-spool").spawn(move || spooler.run(&messages))?;
    named("report-folder").spawn(move || courier.run(&wakes))?;
    named("report-removal").spawn(move || remove_old_reports(&agent))?;
    Ok(())
}

fn named(name: &str) -> thread::Builder {
    thread::Builder::new().name(name.to_owned())
}

struct Spooler {
    agent: Arc<Agent>,
    spool: Spool,
    unsaved: VecDeque<JobPart>,
    /// How many parts have been dropped since the spool last took all.
    lost: usize,
    courier: Sender<Wake>,
}

impl Spooler {
    fn run(mut self, messages: &Receiver<Message>) {
        loop {
            let first = if self.unsaved.is_empty() {
                messages.recv().ok()
            } else {
                messages.recv_timeout(POLL_INTERVAL).ok()
            };

            let mut saves = Vec::new();
            let mut deliveries = Vec::new();
            for message in first
                .into_iter()
                .chain(messages.try_iter().take(MAX_UNSAVED))
            {
                match message {
                    Message::Part(part) => self.unsaved.push_back(*part),
                    Message::Save(reply) => saves.push(reply),
                    Message::Deliver(reply) => deliveries.push(reply),
                }
            }

            if self.save() {
                self.wake_courier(Wake::NewReports);
            }
            if self.unsaved.is_empty() {
                saves.into_iter().for_each(answer);
                for reply in deliveries {
                    self.wake_courier(Wake::Waiter(reply));
                }
            }
        }
    }

    fn wake_courier(&self, wake: Wake) {
        // The courier ends only with the agent.
        let _ = self.courier.send(wake);
    }

    /// Returns whether the spool has gained a report.
    fn save(&mut self) -> bool {
        let mut has_saved = false;
        while let Some(part) = self.unsaved.front() {
            if let Err(failure) = self.spool.add(part) {
                self.agent.problems.set(
                    Topic::ReportSpool,
                    "make room there, or let the shared folder take them",
                    [format!("job reports are not being saved: {failure}")],
                );
                self.lost += self.unsaved.len().saturating_sub(MAX_UNSAVED);
                self.unsaved.truncate(MAX_UNSAVED);
                return has_saved;
            }
            self.unsaved.pop_front();
            has_saved = true;
        }

        self.agent.problems.clear(Topic::ReportSpool);
        if self.lost > 0 {
            let reports = text::counted(std::mem::take(&mut self.lost), "report");
            tracing::warn!("the shared folder will lack {reports}, for which there was no room");
        }
        has_saved
    }
}

fn answer(reply: oneshot::Sender<()>) {
    // Whoever has asked may have stopped waiting.
    let _ = reply.send(());
}

struct Courier {
    agent: Arc<Agent>,
    spool: PathBuf,
    site_rules: SiteRules,
}

impl Courier {
    fn run(mut self, wakes: &Receiver<Wake>) {
        let mut last_folder = None;
        let mut retry_at: Option<Instant> = None;
        let mut pause = FIRST_RETRY;
        loop {
            let wait = retry_at.map(|time| time.saturating_duration_since(Instant::now()));
            let first = wakes.recv_timeout(POLL_INTERVAL.min(wait.unwrap_or(POLL_INTERVAL)));
            let mut has_new_reports = false;
            let mut waiters = Vec::new();
            for wake in first.into_iter().chain(wakes.try_iter()) {
                match wake {
                    Wake::NewReports => has_new_reports = true,
                    Wake::Waiter(reply) => waiters.push(reply),
                }
            }

            // After a failure, more reports are no reason to try sooner, but a waiting epilog is.
            let config = self.agent.config();
            let is_due = match retry_at {
                Some(time) => time <= Instant::now() || !waiters.is_empty(),
                None => has_new_reports,
            };
            if is_due || config.jobs.reports != last_folder {
                last_folder.clone_from(&config.jobs.reports);
                let outcome = self.deliver(&config);
                let wait = if outcome.trouble.is_some() {
                    pause = LONGEST_RETRY.min(pause * 3 / 2);
                    pause.mul_f64(0.5 + fastrand::f64() / 2.0)
                } else {
                    pause = FIRST_RETRY;
                    Duration::ZERO
                };
                retry_at = outcome.is_unfinished.then(|| Instant::now() + wait);
                note_trouble(&self.agent, Topic::ReportFolder, outcome);
            }

            if retry_at.is_none() {
                waiters.into_iter().for_each(answer);
            }
        }
    }

    fn deliver(&mut self, config: &Config) -> Outcome {
        let Some(folder) = config.jobs.reports.clone() else {
            return Outcome::default();
        };
        let task = Task::Deliver {
            spool: self.spool.clone(),
            is_private: self.hides_jobs(config),
        };
        Order { folder, task }.send(DELIVERY_TIMEOUT)
    }

    fn hides_jobs(&mut self, config: &Config) -> bool {
        if let Some(setting) = config.privacy.hide_other_users {
            return setting;
        }

        let hints = SlurmHints::new(config, &self.agent.published().inventory);
        match self.site_rules.read(&hints) {
            Ok(hidden_from) => hidden_from != HiddenFrom::Nobody,
            Err(error) => {
                tracing::debug!("reports are private, since the site's rules are unknown: {error}");
                true
            }
        }
    }
}

fn remove_old_reports(agent: &Agent) {
    let mut last_try = Instant::now();
    // The nodes of a cluster start together, and should not all come at once.
    let mut share_of_interval = fastrand::f64();
    loop {
        thread::sleep(POLL_INTERVAL);
        let config = agent.config();
        let (Some(folder), Some(keep)) = (config.jobs.reports.clone(), config.jobs.keep) else {
            agent.problems.clear(Topic::ReportRemoval);
            continue;
        };
        if last_try.elapsed() < worker::removal_interval(keep).mul_f64(share_of_interval) {
            continue;
        }

        let task = Task::RemoveOlderThan(keep);
        let outcome = Order { folder, task }.send(REMOVAL_TIMEOUT);
        note_trouble(agent, Topic::ReportRemoval, outcome);
        last_try = Instant::now();
        share_of_interval = 1.0 + fastrand::f64();
    }
}

fn note_trouble(agent: &Agent, topic: Topic, outcome: Outcome) {
    let problem = outcome.trouble.map(Problem::from);
    agent.problems.replace(topic, Vec::from_iter(problem));
}
