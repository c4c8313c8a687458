//! `devagent test`: leases each device, tests it in child processes, compares the speeds, and tells
//! the agent. Each family's own tests are in the catalog.

pub mod child;
pub mod in_pod;
mod lease;
mod pairs;
pub mod plan;
mod site;
mod speed;
mod stages;
mod subject;
pub mod worker;

use std::cell::OnceCell;

use devagent_catalog::{Device, TestError};

use self::lease::Leaser;
use self::plan::Plan;
use self::subject::Subject;
use crate::base::failure::Code;
use crate::base::process;
use crate::caller::scope::{Leased, Scope, User};
use crate::client::backend::Backend;
use crate::client::notice::{Notice, Notify};
use crate::config::global::Global;
use crate::protocol::selftest::{TestOutcome, TestReport, TestResult};

/// Tests these devices, and returns the results of one after the other.
pub fn run(
    global: &Global,
    backend: &mut Backend,
    plan: &Plan<'_>,
    devices: &[&Device],
    notify: Notify,
) -> Vec<TestResult> {
    let variables = process::own_environment();
    let scope = Scope::of(
        global,
        plan.inventory,
        &variables,
        User::Caller,
        Leased::Busy,
    );
    let leaser = Leaser {
        global,
        config: plan.config,
        inventory: plan.inventory,
        variables: &variables,
        scope: &scope,
        notify,
        slurm_state: OnceCell::new(),
    };

    let mut subjects = Vec::new();
    for device in devices {
        subjects.push(prepare(device, plan, &leaser, backend));
    }
    stages::run(&mut subjects, plan, &scope);

    let mut results = Vec::new();
    for subject in &mut subjects {
        subject.worker = None;
        let own = subject.results.drain(..);
        results.extend(own.map(|result| (subject.device, result)));
    }
    speed::judge(&mut results);
    let results = Vec::from_iter(results.into_iter().map(|(_, result)| result));

    // The lease stands until the agent knows of a failure, so that no job gets the device between.
    report(backend, plan, &subjects, &results, notify);
    for subject in subjects {
        if let Some(lease) = subject.grant.and_then(|grant| grant.lease)
            && let Err(failure) = backend.release(&lease)
        {
            // It ends with this process all the same.
            tracing::debug!("cannot release lease {lease}: {failure}");
        }
    }
    results
}

/// Leases a device if any test can run on it.
fn prepare<'a>(
    device: &'a Device,
    plan: &Plan<'a>,
    leaser: &Leaser<'_>,
    backend: &mut Backend,
) -> Subject<'a> {
    let mut subject = Subject::new(device, plan);
    if subject.can_run_built_in_tests() || !subject.site_tests.is_empty() {
        match leaser.take(backend, device) {
            Ok(grant) => subject.grant = Some(grant),
            Err(failure) => subject.end = Some(TestError::Unready(failure.message)),
        }
    } else if subject.built_in_tests().is_empty() {
        let reason = "it has no built-in test, and no [[tests]] entry matches it";
        subject.add_result("all", Err(TestError::Skipped(reason.to_owned())));
    }
    subject
}

/// Hands the agent the results of each device that was leased. It takes them only from an operator.
fn report(
    backend: &Backend,
    plan: &Plan<'_>,
    subjects: &[Subject<'_>],
    results: &[TestResult],
    notify: Notify,
) {
    const UNCHANGED: &str = "so the devices that failed stay as they were";

    let has_failed = TestOutcome::of_all(results) == TestOutcome::Failed;
    let Backend::Agent(agent) = backend else {
        if has_failed {
            notify(Notice::Warning(format!("there is no agent, {UNCHANGED}")));
        }
        return;
    };

    for subject in subjects.iter().filter(|subject| subject.grant.is_some()) {
        let name = &subject.device.name;
        let own = results.iter().filter(|result| result.device == *name);
        let report = TestReport {
            level: plan.level,
            results: own.map(TestResult::without_output).collect(),
        };
        if report.results.is_empty() {
            continue;
        }

        match agent.report_tests(&subject.device.id, &report) {
            Ok(()) => {}
            Err(failure) if failure.code == Code::Forbidden => {
                if has_failed {
                    notify(Notice::Warning(format!("you are not root, {UNCHANGED}")));
                }
                return;
            }
            Err(failure) => notify(Notice::Warning(format!(
                "the agent has not taken the results of {name}: {failure}"
            ))),
        }
    }
}
