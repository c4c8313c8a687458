//! The thread that keeps the fleet summary in Slurm's `Extra`, while the config asks for that.

use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::fleet::Report;
use devagent_exporters::summary;

use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::slurm::extra;
use crate::slurm::node::SlurmNode;

/// The most that a change waits at first. All nodes of a cluster may see one at the same moment.
const JITTER: Duration = Duration::from_secs(10);
/// That wait grows up to this while the node keeps changing or the controller keeps refusing.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// How soon, at the earliest, a summary that someone has overwritten is put back.
const RECHECK: Duration = Duration::from_secs(3600);
const LOOK: Duration = Duration::from_secs(1);

fn wanted(agent: &Agent) -> Option<String> {
    let inventory = agent.published().inventory;
    let is_settled = !inventory.devices.iter().any(|device| device.health().awaits_first_answer);
    (agent.config().slurm.summary && is_settled).then(|| summary::encode(&Report::of(&inventory)))
}

pub(super) fn run(agent: &Agent, root: Option<PathBuf>) {
    let mut changes = agent.events.device_changes();
    let mut written = None;
    let mut most_wait = JITTER;
    let mut last_try = Instant::now();
    loop {
        let recheck = RECHECK.mul_f64(1.0 + fastrand::f64());
        let mut current = wanted(agent);
        while current.is_none() || (current == written && last_try.elapsed() < recheck) {
            agent.problems.set(Topic::Summary, "", None);
            thread::sleep(LOOK);
            if changes.borrow_and_update().has_changed() {
                current = wanted(agent);
            }
        }
        if last_try.elapsed() > LONGEST_WAIT {
            most_wait = JITTER;
        }
        thread::sleep(most_wait.mul_f64(fastrand::f64()));
        let Some(summary) = wanted(agent) else { continue };
        let hostname = agent.published().inventory.node.hostname.clone();
        let node =
            SlurmNode::of_slurmd(root.as_deref(), agent.config().slurm.gres_conf.as_deref(), hostname.as_deref());
        let result = extra::keep_summary(&node.tools, &node.name, &summary);
        if result != Ok(false) {
            most_wait = LONGEST_WAIT.min(most_wait * 3 / 2);
        }
        last_try = Instant::now();
        written = result.is_ok().then_some(summary);
        let problem = result.err().map(|failure| format!("cannot keep the summary in the node's Extra: {failure}"));
        agent.problems.set(Topic::Summary, "the agent keeps trying", problem);
    }
}
