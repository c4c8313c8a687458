use devagent_catalog::{FaultCode, Health, Holder, HolderKind, Remedy};

use super::*;
use crate::slurm::host::Host;
use crate::slurm::testing::{ASK_STATUS, Bench, NO_COMMANDS, REQUEUE, Reply};

/// An agent on a node where the batch job 12 runs on gpu0 and gpu1.
struct Agent {
    bench: Bench,
    victims: Victims,
    holds: Vec<JobHold>,
    may_requeue: bool,
}

impl Agent {
    fn new(may_requeue: bool) -> Self {
        let mut bench = Bench::gpus();
        bench.host.answer("scontrol", "");
        bench.set_job("RUNNING 1 1 0");
        let hold = JobHold {
            holder: Holder::new(HolderKind::Job, "12".to_owned()),
            devices: ["gpu0", "gpu1"]
                .map(|name| bench.device(name).id.clone())
                .into(),
            stepd: None,
            is_complete: true,
        };

        let mut agent = Self {
            bench,
            victims: Victims::default(),
            holds: vec![hold],
            may_requeue,
        };
        assert_eq!(agent.commands_after(100), NO_COMMANDS);
        agent
    }

    fn lose(&mut self, name: &str) {
        self.bench
            .break_device(name, FaultCode::Xid(79), Remedy::Reboot);
    }

    fn end_job(&mut self, state: &str) {
        self.holds.clear();
        self.bench.set_job(&format!("{state} 1 1 0"));
    }

    /// Waits, looks, and sends the requests. Returns the commands that those took.
    fn commands_after(&mut self, seconds: u64) -> Vec<String> {
        self.bench.host.wait(seconds);
        let now = self.bench.host.now().uptime;
        self.victims.follow(&self.holds, now);
        let inventory = &self.bench.inventory;
        for (job, request) in self.victims.take_requests(inventory, self.may_requeue, now) {
            let answer = request.send(&self.bench.node(), job);
            self.victims.take_answer(job, answer, now);
        }
        self.bench.host.take_commands()
    }

    /// The same, but returns only the messages.
    fn messages_after(&mut self, seconds: u64) -> String {
        let commands = self.commands_after(seconds);
        commands
            .iter()
            .filter_map(|command| command.strip_prefix("scontrol notify "))
            .join("\n")
    }
}

#[test]
fn a_job_is_told_first_of_all_and_once_for_each_device() {
    let mut agent = Agent::new(false);
    agent.lose("gpu5");
    agent.bench.cordon("gpu1");
    assert_eq!(agent.commands_after(1), NO_COMMANDS);

    agent.lose("gpu0");
    let notify = "scontrol notify 12 devagent: hardware fault on n1, gpu0: it broke. This is not \
                  an error in your job. Its work on that device is lost. Run it again.";
    assert_eq!(agent.commands_after(0), [notify, ASK_STATUS]);

    agent
        .bench
        .break_device("gpu0", FaultCode::Lost, Remedy::Reboot);
    assert_eq!(agent.commands_after(5), NO_COMMANDS);
    agent.victims = Victims::resume(&agent.victims.told());
    assert_eq!(agent.commands_after(600), NO_COMMANDS);

    agent.lose("gpu1");
    assert!(agent.messages_after(1).contains(", gpu1: it broke. "));
}

#[test]
fn a_message_waits_for_the_controller_but_is_not_pressed_on_it() {
    let mut agent = Agent::new(false);
    agent.bench.host.reply("s", Reply::Fails("away"));
    agent.lose("gpu0");
    agent.commands_after(0);
    assert_eq!(agent.victims.told(), []);
    assert_eq!(agent.commands_after(2), NO_COMMANDS);

    // The controller is back, and refuses the message.
    agent.bench.set_job("RUNNING 0 1 0");
    assert!(agent.messages_after(1).contains("gpu0"));
    assert_eq!(agent.commands_after(30), NO_COMMANDS);
}

#[test]
fn a_part_of_a_heterogeneous_job_is_told_through_the_first_part() {
    let mut agent = Agent::new(false);
    agent
        .bench
        .host
        .answer(ASK_STATUS, "12 RUNNING 1 1 0 11 12 N/A");
    agent.lose("gpu0");
    assert!(agent.messages_after(0).contains("\n11 devagent"));
}

#[test]
fn a_job_is_requeued_once_after_it_was_told() {
    let mut agent = Agent::new(true);
    agent.lose("gpu0");
    assert!(agent.messages_after(0).contains("is being requeued"));
    assert_eq!(agent.commands_after(0), NO_COMMANDS);
    // Its script has gone on after the crash.
    agent.end_job("COMPLETED");
    assert_eq!(agent.commands_after(1), [ASK_STATUS, REQUEUE]);
    assert_eq!(agent.commands_after(5), NO_COMMANDS);
}

#[test]
fn a_job_that_has_run_before_or_forbids_it_is_not_requeued() {
    for job in ["RUNNING 1 1 1", "RUNNING 1 0 0", "RUNNING 0 1 0"] {
        let mut agent = Agent::new(true);
        agent.bench.set_job(job);
        agent.lose("gpu0");
        assert!(agent.messages_after(0).ends_with("Run it again."));
        assert_eq!(agent.commands_after(1), [ASK_STATUS]);
        assert_eq!(agent.commands_after(5), NO_COMMANDS);
    }
}

#[test]
fn a_job_that_has_just_ended_is_requeued_only_if_it_failed() {
    for (state, seconds, commands) in [
        ("FAILED", 5, &[ASK_STATUS, REQUEUE][..]),
        ("COMPLETED", 5, &[ASK_STATUS]),
        ("CANCELLED", 5, &[ASK_STATUS]),
        ("FAILED", 15, &[]),
    ] {
        let mut agent = Agent::new(true);
        agent.end_job(state);
        assert_eq!(agent.commands_after(seconds), NO_COMMANDS);
        agent.lose("gpu0");
        assert_eq!(agent.commands_after(0), commands, "{state}");
    }
}

#[test]
fn a_fault_that_a_job_may_survive_requeues_it_only_if_it_fails_soon() {
    for (code, remedy, seconds_well, is_requeued) in [
        (FaultCode::Xid(63), Remedy::Wait, 30, true),
        (FaultCode::RemapPending, Remedy::Reset, 30, true),
        (FaultCode::Resetting, Remedy::Wait, 90, false),
    ] {
        let mut agent = Agent::new(true);
        agent.bench.break_device("gpu0", code, remedy);
        assert!(agent.messages_after(0).contains("The job may go on"));
        assert_eq!(agent.commands_after(600), NO_COMMANDS);

        agent.bench.device("gpu0").set_health(Health::healthy());
        assert_eq!(agent.commands_after(seconds_well), NO_COMMANDS);
        agent.end_job("COMPLETING");
        agent.commands_after(1);
        agent.end_job("FAILED");
        let commands = agent.commands_after(3);
        assert_eq!(commands.contains(&REQUEUE.to_owned()), is_requeued);
    }
}
