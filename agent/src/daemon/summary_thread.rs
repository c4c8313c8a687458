//! The thread that keeps the fleet summary in Slurm's `Extra`, while the config asks for that.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::fleet::Report;
use devagent_exporters::summary;

use crate::base::failure::Result;
use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::slurm::extra::{self, Kept};
use crate::slurm::faults;
use crate::slurm::node::SlurmNode;

/// A change waits for a random time before it is written, because all nodes of a cluster may see
/// one at the same moment. At first, that is at most this long.
const FIRST_JITTER: Duration = Duration::from_secs(10);
/// The jitter grows up to this while the node keeps changing or the controller keeps refusing.
const LONGEST_JITTER: Duration = Duration::from_secs(600);
/// How soon, at the earliest, a summary that someone has overwritten is put back.
const RECHECK_INTERVAL: Duration = Duration::from_secs(3600);
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn run(agent: &Agent, root: Option<PathBuf>) {
    let mut changes = agent.events.device_changes();
    let mut written = None;
    let mut jitter = FIRST_JITTER;
    let mut last_try = Instant::now();
    loop {
        // Wait until there is a summary that is new, or that is due to be checked.
        let recheck = RECHECK_INTERVAL.mul_f64(1.0 + fastrand::f64());
        let mut current = wanted_summary(agent);
        while current.is_none() || (current == written && last_try.elapsed() < recheck) {
            agent.problems.set(Topic::Summary, "", None);
            thread::sleep(POLL_INTERVAL);
            if changes.borrow_and_update().has_changed() {
                current = wanted_summary(agent);
            }
        }

        if last_try.elapsed() > LONGEST_JITTER {
            jitter = FIRST_JITTER;
        }
        thread::sleep(jitter.mul_f64(fastrand::f64()));

        let Some(summary) = wanted_summary(agent) else {
            continue;
        };
        let result = publish(agent, root.as_deref(), &summary);
        if result != Ok(Kept::AlreadyThere) {
            jitter = LONGEST_JITTER.min(jitter * 3 / 2);
        }
        last_try = Instant::now();

        match result {
            Ok(_) => {
                written = Some(summary);
                agent.problems.set(Topic::Summary, "", None);
            }
            Err(failure) => {
                written = None;
                let problem = format!("cannot keep the summary in the node's Extra: {failure}");
                agent
                    .problems
                    .set(Topic::Summary, "the agent keeps trying", Some(problem));
            }
        }
    }
}

/// `None` if the config asks for no summary, and while the inventory is not complete.
fn wanted_summary(agent: &Agent) -> Option<String> {
    let inventory = agent.published().inventory;
    if !agent.config().slurm.summary || faults::is_settling(&inventory) {
        return None;
    }
    Some(summary::encode(&Report::of(&inventory)))
}

fn publish(agent: &Agent, root: Option<&Path>, summary: &str) -> Result<Kept> {
    let hostname = agent.published().inventory.node.hostname.clone();
    let config = agent.config();
    let node = SlurmNode::of_slurmd(root, config.slurm.gres_conf.as_deref(), hostname.as_deref());
    extra::keep_summary(&node.tools, &node.name, summary)
}
