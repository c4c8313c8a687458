//! The health check's decisions: it drains the node while a device is faulty or is not Slurm's to
//! give, and resumes it afterwards.

use devagent_catalog::Inventory;

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::protocol::agent::SlurmPolicy;
use crate::slurm::drain::{self, Action, NodeState};
use crate::slurm::faults;
use crate::slurm::node::SlurmNode;
use crate::slurm::quiet_memo::QuietMemo;

pub struct HealthCheck<'a> {
    pub node: &'a SlurmNode,
    pub policy: &'a SlurmPolicy,
    pub variables: &'a Variables,
    /// The inventory is an agent's, and not the check's own scan.
    pub has_agent: bool,
    pub dry_run: bool,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// This was done to the node, or would have been but for the dry run.
    Done(Action),
    /// Only the agent knows all that the node was drained for, so the drain stays as it is.
    AwaitsAgent,
    /// The node would have been resumed, but has got a fault during the check.
    JustChanged,
}

impl HealthCheck<'_> {
    /// `fetch_again` gives the inventory anew. It is called only before a resume.
    pub fn run(
        &self,
        inventory: &Inventory,
        fetch_again: impl FnOnce() -> Result<Inventory>,
    ) -> Result<Outcome> {
        let wanted = drain::reason(&self.faults(inventory));
        let is_well = wanted.is_none();

        let memo = if self.dry_run {
            None
        } else {
            QuietMemo::new(self.node)
        };
        if let Some(memo) = &memo {
            if !is_well {
                memo.forget()?;
            } else if memo.is_valid() {
                return Ok(Outcome::Done(Action::LeaveInService));
            }
        }

        let state = NodeState::ask(self.node)?;
        let action = state.action(wanted);
        if !self.has_agent && state.is_out() && matches!(action, Action::Resume | Action::Drain(_))
        {
            return Ok(Outcome::AwaitsAgent);
        }
        // The agent drains the node too, and may have done so since it gave the inventory.
        if action == Action::Resume && !self.faults(&fetch_again()?).is_empty() {
            return Ok(Outcome::JustChanged);
        }

        if !self.dry_run {
            action.apply(self.node)?;
        }
        if let Some(memo) = memo
            && is_well
            && !action.leaves_own_drain()
        {
            memo.renew();
        }
        Ok(Outcome::Done(action))
    }

    fn faults(&self, inventory: &Inventory) -> Vec<String> {
        faults::all(inventory, self.node, self.policy, self.variables)
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::Health;

    use super::*;
    use crate::slurm::testing::{
        ASK_STATE, Bench, MadeUpProcess, NO_COMMANDS, OWN_PID, SLURMD, UNDRAIN, UPDATE,
        drain_command,
    };

    const REASON: &str = "devagent: gpu3 unhealthy: fans";
    const WELL: Outcome = Outcome::Done(Action::LeaveInService);

    struct Checker {
        bench: Bench,
        has_agent: bool,
        dry_run: bool,
        /// What the agent gives when it is asked again, if that differs.
        later: Option<Inventory>,
    }

    impl Checker {
        /// `state` is the node's at the controller.
        fn new(state: &str) -> Self {
            let bench = Bench::gpus();
            bench.host.start(SLURMD, MadeUpProcess::slurmd(""));
            bench
                .host
                .start(OWN_PID, MadeUpProcess::of_user(SLURMD, ""));
            bench.host.answer(ASK_STATE, state);
            bench.host.answer(UPDATE, "");
            Self {
                bench,
                has_agent: true,
                dry_run: false,
                later: None,
            }
        }

        fn break_gpu(&mut self) {
            self.bench
                .device("gpu3")
                .set_health(Health::unhealthy("fans", "a repair"));
        }

        fn mend_gpu(&mut self) {
            self.bench.device("gpu3").set_health(Health::healthy());
        }

        #[track_caller]
        fn expect(&self, outcome: Outcome, commands: &[&str]) {
            let check = HealthCheck {
                node: &self.bench.node(),
                policy: &SlurmPolicy::default(),
                variables: &Variables::new(),
                has_agent: self.has_agent,
                dry_run: self.dry_run,
            };
            let inventory = &self.bench.inventory;
            let later = self.later.as_ref().unwrap_or(inventory);
            assert_eq!(check.run(inventory, || Ok(later.clone())), Ok(outcome));
            assert_eq!(self.bench.host.take_commands(), commands);
        }
    }

    fn drained() -> Outcome {
        Outcome::Done(Action::Drain(REASON.to_owned()))
    }

    #[test]
    fn a_well_node_asks_once_in_30_to_60_minutes_and_after_slurmd_has_restarted() {
        let checker = Checker::new("idle none");
        let host = &checker.bench.host;
        checker.expect(WELL, &[ASK_STATE]);
        host.wait(1799);
        checker.expect(WELL, &NO_COMMANDS);
        host.wait(1802);
        checker.expect(WELL, &[ASK_STATE]);

        host.start(SLURMD + 1, MadeUpProcess::slurmd(""));
        host.start(OWN_PID, MadeUpProcess::of_user(SLURMD + 1, ""));
        checker.expect(WELL, &[ASK_STATE]);
        checker.expect(WELL, &NO_COMMANDS);
    }

    #[test]
    fn a_fault_drains_the_node_once_and_its_end_resumes_it_at_once() {
        let mut checker = Checker::new("idle none");
        checker.expect(WELL, &[ASK_STATE]);

        checker.break_gpu();
        checker.expect(drained(), &[ASK_STATE, &drain_command(REASON)]);
        checker
            .bench
            .host
            .answer(ASK_STATE, format!("idle+drain {REASON}"));
        checker.expect(
            Outcome::Done(Action::LeaveDrained(REASON.to_owned())),
            &[ASK_STATE],
        );

        checker.mend_gpu();
        checker.expect(Outcome::Done(Action::Resume), &[ASK_STATE, UNDRAIN]);
        checker.expect(WELL, &NO_COMMANDS);
    }

    #[test]
    fn a_node_that_awaits_its_reboot_is_asked_about_each_time() {
        let checker = Checker::new(&format!("idle+drain+reboot_requested {REASON}"));
        checker.expect(Outcome::Done(Action::LeaveForReboot), &[ASK_STATE]);
        checker.expect(Outcome::Done(Action::LeaveForReboot), &[ASK_STATE]);
    }

    #[test]
    fn a_dry_run_always_asks_and_changes_nothing() {
        let mut checker = Checker::new("idle none");
        checker.expect(WELL, &[ASK_STATE]);

        checker.dry_run = true;
        checker.expect(WELL, &[ASK_STATE]);
        checker.break_gpu();
        checker.expect(drained(), &[ASK_STATE]);
    }

    #[test]
    fn without_an_agent_a_node_is_drained_but_no_drain_is_changed() {
        let mut checker = Checker::new("idle none");
        checker.has_agent = false;
        checker.break_gpu();
        checker.expect(drained(), &[ASK_STATE, &drain_command(REASON)]);

        checker
            .bench
            .host
            .answer(ASK_STATE, "idle+drain devagent: gpu0 cordoned");
        checker.expect(Outcome::AwaitsAgent, &[ASK_STATE]);
        checker.mend_gpu();
        checker.expect(Outcome::AwaitsAgent, &[ASK_STATE]);
    }

    #[test]
    fn a_drain_for_a_fault_that_came_during_the_check_stays() {
        let mut checker = Checker::new(&format!("idle+drain {REASON}"));
        checker.break_gpu();
        checker.later = Some(checker.bench.inventory.clone());
        checker.mend_gpu();
        checker.expect(Outcome::JustChanged, &[ASK_STATE]);
    }
}
