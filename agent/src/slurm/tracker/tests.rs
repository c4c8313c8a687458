use devagent_catalog::{FaultCode, Health, Holder, HolderKind, Occupancy, Remedy};

use super::*;
use crate::slurm::testing::{
    ASK_JOB, ASK_JOBS, ASK_STATE, Bench, MadeUpProcess, NO_COMMANDS, Reply, SLURMD, UNDRAIN,
    UPDATE, drain_command, job_json,
};

const GIVEN_AWAY: &str = "devagent: gpu2 in gres.conf, but the owner is local";
const BROKEN: &str = "devagent: gpu0 unhealthy: it broke";

/// An agent on a node that is in service, and whose GPUs are all Slurm's.
struct Agent {
    bench: Bench,
    tracker: SlurmTracker,
    owners: Owners,
    leases: Occupancy,
    ledger_lags: bool,
    report: SlurmReport,
}

impl Agent {
    fn new() -> Self {
        let bench = Bench::gpus();
        bench.host.start(SLURMD, MadeUpProcess::slurmd("-N n1"));
        bench.host.answer(ASK_STATE, "idle none");
        bench.host.answer(ASK_JOBS, "");
        bench.host.answer(UPDATE, "");

        let report = SlurmReport::default();
        let tracker = SlurmTracker::new(bench.host.clone(), bench.root(), &report);
        let mut owners = Owners::default();
        owners.follow(&bench.inventory, &[]);
        Self {
            bench,
            tracker,
            owners,
            leases: Occupancy::default(),
            ledger_lags: false,
            report,
        }
    }

    /// An agent that has drained the node, because gpu2 has gone to the local owner.
    fn drained() -> Self {
        let mut agent = Self::new();
        agent.give_gpu_to(Owner::Local);
        agent.expect_drain(0, GIVEN_AWAY);
        assert_eq!(agent.commands_after(0), NO_COMMANDS);
        agent
    }

    fn give_gpu_to(&mut self, owner: Owner) {
        self.bench.device("gpu2").policy.owner = owner;
        self.owners.follow(&self.bench.inventory, &[]);
    }

    fn break_gpu(&mut self) {
        self.bench
            .break_device("gpu0", FaultCode::Xid(79), Remedy::Reboot);
    }

    fn mend_gpu(&mut self) {
        self.bench.device("gpu0").set_health(Health::healthy());
    }

    fn look(&mut self) -> Update {
        let mut joined = self.bench.inventory.clone();
        self.leases.join(&mut joined);
        let joined = if self.ledger_lags { None } else { Some(joined) };

        let update = self.tracker.look(&AgentState {
            inventory: &self.bench.inventory,
            owners: &self.owners,
            config: &self.bench.config(),
            with_leases: &|| joined.clone(),
        });
        if let Some(report) = &update.report {
            self.report = report.clone();
        }
        update
    }

    /// Waits, looks, and sends the requests. Returns the commands that those took.
    fn commands_after(&mut self, seconds: u64) -> Vec<String> {
        self.bench.host.wait(seconds);
        for request in self.look().requests {
            self.tracker.take_answer(request.send());
        }
        self.bench.host.take_commands()
    }

    #[track_caller]
    fn expect_drain(&mut self, seconds: u64, reason: &str) {
        assert_eq!(
            self.commands_after(seconds),
            [ASK_STATE, &drain_command(reason), ASK_JOBS]
        );
        self.bench
            .host
            .answer(ASK_STATE, format!("idle+drain {reason}"));
    }
}

#[test]
fn a_well_node_asks_nothing_and_reports_only_changes() {
    let mut agent = Agent::new();
    assert_eq!(agent.look().report.unwrap().listed.len(), 8);
    assert_eq!(agent.look().report, None);
    assert_eq!(agent.commands_after(86_400), NO_COMMANDS);
}

#[test]
fn a_fault_drains_the_node_at_once_and_its_end_resumes_it() {
    let mut agent = Agent::new();
    agent.break_gpu();
    assert_eq!(agent.commands_after(0), [ASK_STATE, &drain_command(BROKEN)]);
    agent
        .bench
        .host
        .answer(ASK_STATE, format!("idle+drain {BROKEN}"));
    assert_eq!(agent.commands_after(60), NO_COMMANDS);
    assert_eq!(agent.commands_after(1), [ASK_STATE]);

    agent.mend_gpu();
    assert_eq!(agent.commands_after(0), [ASK_STATE, UNDRAIN]);
    assert_eq!(agent.commands_after(86_400), NO_COMMANDS);
}

#[test]
fn a_fault_drains_the_node_again_once_an_operator_has_resumed_it() {
    let mut agent = Agent::new();
    agent.bench.host.answer(ASK_STATE, "idle+drain new fans");
    agent.break_gpu();
    assert_eq!(agent.commands_after(0), [ASK_STATE]);
    agent.mend_gpu();
    assert_eq!(agent.commands_after(0), NO_COMMANDS);

    agent.bench.host.answer(ASK_STATE, "idle none");
    agent.break_gpu();
    assert_eq!(agent.commands_after(0), [ASK_STATE, &drain_command(BROKEN)]);
    assert_eq!(
        agent.commands_after(61),
        [ASK_STATE, &drain_command(BROKEN)]
    );
}

#[test]
fn a_drain_that_may_have_been_made_is_undone() {
    let mut agent = Agent::new();
    agent.break_gpu();
    let request = agent.look().requests.remove(0);
    assert!(agent.report.has_drained);

    agent.bench.host.reply(UPDATE, Reply::Hangs);
    agent.tracker.take_answer(request.send());
    agent.bench.host.take_commands();
    assert!(agent.tracker.problem().unwrap().starts_with("cannot drain"));

    agent.bench.host.answer(UPDATE, "");
    agent
        .bench
        .host
        .answer(ASK_STATE, format!("idle+drain {BROKEN}"));
    agent.mend_gpu();
    assert_eq!(agent.commands_after(0), [ASK_STATE, UNDRAIN]);
    assert_eq!(agent.tracker.problem(), None);
}

#[test]
fn a_controller_that_is_away_is_asked_again_only_while_the_fault_lasts() {
    let mut agent = Agent::new();
    agent.bench.host.reply(ASK_STATE, Reply::Fails("away"));
    agent.break_gpu();
    assert_eq!(agent.commands_after(0), [ASK_STATE]);
    assert_eq!(agent.commands_after(4), [ASK_STATE]);

    agent.mend_gpu();
    assert_eq!(agent.commands_after(4), NO_COMMANDS);
    assert_eq!(agent.tracker.problem(), None);
}

#[test]
fn nothing_is_drained_for_an_unlisted_device_or_without_a_slurmd() {
    let mut agent = Agent::new();
    agent
        .bench
        .write("gres.conf", "Name=gpu File=/dev/nvidia[0-1]");
    agent.give_gpu_to(Owner::Local);
    assert_eq!(agent.commands_after(0), NO_COMMANDS);

    let mut agent = Agent::new();
    agent.bench.host.end(SLURMD);
    agent.give_gpu_to(Owner::Local);
    assert_eq!(agent.commands_after(0), NO_COMMANDS);
    assert_eq!(agent.report.undrained, None);
}

#[test]
fn the_drain_counts_only_once_the_controller_has_answered() {
    let mut agent = Agent::new();
    agent.give_gpu_to(Owner::Local);
    agent.ledger_lags = true;
    assert!(agent.look().requests.is_empty());

    agent.ledger_lags = false;
    let request = agent.look().requests.remove(0);
    agent.bench.host.wait(600);
    assert!(agent.look().requests.is_empty());
    assert_eq!(
        agent.report.undrained.as_deref(),
        Some("the node is not drained yet")
    );

    agent.tracker.take_answer(request.send());
    agent.look();
    assert_eq!(agent.report.undrained, None);
    assert!(agent.report.has_drained);
}

#[test]
fn an_answer_for_earlier_owners_does_not_count() {
    let mut agent = Agent::new();
    agent.give_gpu_to(Owner::Local);
    let request = agent.look().requests.remove(0);

    agent.give_gpu_to(Owner::Kubernetes);
    agent.tracker.take_answer(request.send());
    assert_eq!(agent.look().requests.len(), 1);
    assert!(agent.report.undrained.is_some());
}

#[test]
fn a_drain_is_checked_once_a_minute_and_put_back_if_it_was_undone() {
    let mut agent = Agent::drained();
    assert_eq!(agent.commands_after(60), NO_COMMANDS);
    assert_eq!(agent.commands_after(1), [ASK_STATE, ASK_JOBS]);

    agent.bench.host.answer(ASK_STATE, "idle none");
    agent.expect_drain(61, GIVEN_AWAY);
}

#[test]
fn a_failed_drain_is_reported_and_soon_tried_again() {
    let mut agent = Agent::new();
    agent
        .bench
        .host
        .reply(UPDATE, Reply::Fails("Access denied"));
    agent.give_gpu_to(Owner::Local);
    assert_eq!(
        agent.commands_after(0),
        [ASK_STATE, &drain_command(GIVEN_AWAY)]
    );
    assert_eq!(agent.commands_after(3), NO_COMMANDS);
    assert_eq!(
        agent.report.undrained.as_deref(),
        Some("the node cannot be drained, because scontrol failed: Access denied")
    );

    agent.bench.host.answer(UPDATE, "");
    agent.expect_drain(1, GIVEN_AWAY);
}

#[test]
fn a_job_that_runs_no_step_is_followed_at_the_controller_until_it_ends() {
    let mut agent = Agent::new();
    agent.bench.host.answer(ASK_JOBS, "12\n");
    agent
        .bench
        .host
        .answer(ASK_JOB, job_json("gpu:h100:1(IDX:2)"));
    agent.give_gpu_to(Owner::Local);
    agent.expect_drain(0, GIVEN_AWAY);
    assert_eq!(agent.commands_after(3), [ASK_JOB]);
    assert_eq!(agent.commands_after(1), [ASK_STATE, ASK_JOBS]);
    assert_eq!(agent.bench.names(&agent.report.jobs[0].devices), "gpu2");

    agent.bench.host.answer(ASK_JOBS, "");
    assert_eq!(agent.commands_after(4), [ASK_STATE, ASK_JOBS]);
    assert_eq!(agent.commands_after(4), NO_COMMANDS);
    assert!(agent.report.jobs.is_empty());
}

#[test]
fn a_device_that_is_given_back_resumes_the_node_after_its_last_lease() {
    let mut agent = Agent::drained();
    let lease = Holder::new(HolderKind::Lease, "1f".to_owned());
    agent
        .leases
        .add_holder(&agent.bench.device("gpu2").id, lease);
    agent.give_gpu_to(Owner::Slurm);
    agent.expect_drain(0, "devagent: gpu2 still in use under the last owner, local");

    agent.leases = Occupancy::default();
    assert_eq!(agent.commands_after(0), [ASK_STATE, UNDRAIN]);
    assert_eq!(agent.commands_after(86_400), NO_COMMANDS);
    assert!(!agent.report.has_drained);
}

#[test]
fn the_node_is_not_resumed_while_a_device_is_faulty_or_has_yet_to_answer() {
    let mut agent = Agent::drained();
    let mut settling = Health::healthy();
    settling.awaits_first_answer = true;
    agent.bench.device("gpu0").set_health(settling);
    agent.give_gpu_to(Owner::Slurm);
    assert_eq!(agent.commands_after(0), NO_COMMANDS);

    agent
        .bench
        .device("gpu0")
        .set_health(Health::unhealthy("fans", "a repair"));
    agent.expect_drain(0, "devagent: gpu0 unhealthy: fans");
}

#[test]
fn the_next_agent_undoes_the_drain() {
    let mut agent = Agent::drained();
    agent.tracker = SlurmTracker::new(agent.bench.host.clone(), agent.bench.root(), &agent.report);
    agent.give_gpu_to(Owner::Slurm);
    assert_eq!(agent.commands_after(0), [ASK_STATE, UNDRAIN]);
}

#[test]
fn an_operators_drain_serves_as_well_and_is_never_undone() {
    let mut agent = Agent::new();
    agent.bench.host.answer(ASK_STATE, "idle+drain new fans");
    agent.give_gpu_to(Owner::Local);
    assert_eq!(agent.commands_after(0), [ASK_STATE, ASK_JOBS]);
    agent.look();
    assert_eq!(agent.report.undrained, None);

    agent.give_gpu_to(Owner::Slurm);
    assert_eq!(agent.commands_after(600), NO_COMMANDS);
}
