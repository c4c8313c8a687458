//! Runs one test after another, each on all the devices that have it.

use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::thread;

use devagent_catalog::{BuiltInTest, Environment, Held, Nic, Preferences, Site, TestError, Tested};
use itertools::Itertools;

use crate::base::sync::lock;
use crate::caller::scope::Scope;
use crate::config::site_tests::SiteTest;
use crate::selftest::child::{Opening, Order};
use crate::selftest::pairs::{self, PairResult};
use crate::selftest::plan::{Plan, Progress};
use crate::selftest::subject::Subject;
use crate::selftest::worker::Worker;

#[derive(Clone, Copy)]
enum Stage<'a> {
    Alone(BuiltInTest),
    InPairs(BuiltInTest),
    Site(&'a SiteTest),
}

pub(super) fn run(subjects: &mut [Subject<'_>], plan: &Plan<'_>, scope: &Scope) {
    let stages = list(subjects, plan);
    for (number, &stage) in stages.iter().enumerate() {
        if plan.cancel.load(Ordering::Relaxed) {
            return;
        }
        let test = match stage {
            Stage::Alone(test) | Stage::InPairs(test) => test.to_string(),
            Stage::Site(test) => test.name.clone(),
        };
        let progress = |share: f64| {
            (plan.progress)(Progress {
                test: &test,
                stage: number,
                stages: stages.len(),
                share,
            });
        };
        progress(0.0);
        run_stage(stage, subjects, plan, scope, &progress);
    }
}

fn list<'a>(subjects: &[Subject<'_>], plan: &Plan<'a>) -> Vec<Stage<'a>> {
    let mut built_in = Vec::new();
    for &test in subjects.iter().flat_map(Subject::built_in_tests) {
        if !built_in.contains(&test) {
            built_in.push(test);
        }
    }

    let (in_pairs, alone): (Vec<_>, Vec<_>) = built_in.iter().partition(|test| test.needs_peer());
    let mut stages = Vec::from_iter(alone.into_iter().map(Stage::Alone));
    stages.extend(in_pairs.into_iter().map(Stage::InPairs));
    for test in &plan.config.tests {
        if subjects.iter().any(|it| it.site_tests.contains(&test)) {
            stages.push(Stage::Site(test));
        }
    }
    stages
}

fn run_stage(
    stage: Stage<'_>,
    subjects: &mut [Subject<'_>],
    plan: &Plan<'_>,
    scope: &Scope,
    progress: &(dyn Fn(f64) + Sync),
) {
    if !matches!(stage, Stage::Alone(_)) {
        // A GPU in exclusive mode admits one process.
        for subject in subjects.iter_mut() {
            subject.worker = None;
        }
    }

    let subjects = subjects.iter_mut();
    match stage {
        Stage::Alone(test) => {
            let chosen = subjects.filter(|subject| subject.built_in_tests().contains(&test));
            for_each(
                chosen.collect(),
                test.runs_alone(),
                progress,
                |subject, progress| subject.run_built_in(test, plan, progress),
            );
        }
        Stage::InPairs(test) => {
            let groups = subjects
                .filter(|subject| subject.built_in_tests().contains(&test))
                .filter(|subject| subject.can_run_built_in_tests())
                // Partitions have no way to each other's memory.
                .filter(|subject| subject.device.partition.is_none())
                .into_group_map_by(|subject| {
                    let nic = subject.device.nic.as_ref();
                    // The slower end would make the faster look slow.
                    let rate = nic.and_then(Nic::rate_gbps).map(f64::to_bits);
                    (subject.device.family, nic.and_then(|nic| nic.fabric), rate)
                });
            for group in groups.into_values().filter(|group| group.len() > 1) {
                run_in_pairs(test, group, plan, scope, progress);
            }
        }
        Stage::Site(test) => {
            let chosen = subjects.filter(|subject| subject.site_tests.contains(&test));
            for_each(chosen.collect(), false, progress, |subject, _| {
                subject.run_site_test(test, plan);
            });
        }
    }
}

/// Does a job for each subject, in turns or all at once, and reports their mean progress.
fn for_each<'a>(
    subjects: Vec<&mut Subject<'a>>,
    takes_turns: bool,
    progress: &(dyn Fn(f64) + Sync),
    job: impl Fn(&mut Subject<'a>, &dyn Fn(f64)) + Sync,
) {
    let shares = Mutex::new(vec![0.0; subjects.len()]);
    let report = |index: usize, share: f64| {
        let mut shares = lock(&shares);
        shares[index] = share.clamp(0.0, 1.0);
        progress(shares.iter().sum::<f64>() / shares.len() as f64);
    };

    thread::scope(|threads| {
        for (index, subject) in subjects.into_iter().enumerate() {
            let (job, report) = (&job, &report);
            let mut work = move || {
                job(subject, &|share| report(index, share));
                report(index, 1.0);
            };
            if takes_turns {
                work();
            } else {
                threads.spawn(work);
            }
        }
    });
}

fn run_in_pairs(
    test: BuiltInTest,
    group: Vec<&mut Subject<'_>>,
    plan: &Plan<'_>,
    scope: &Scope,
    progress: &dyn Fn(f64),
) {
    let pairs = pairs::choose(test, group.len());
    let mut results = Vec::new();
    let mut worker = None;
    for (number, &ends) in pairs.iter().enumerate() {
        if plan.cancel.load(Ordering::Relaxed) {
            return;
        }
        // Each further pair with such a device might take as long as a hang to fail.
        let is_hopeless = ends
            .iter()
            .any(|&end| pairs::has_failed_with_several(end, &results));
        let tested = if is_hopeless {
            Err(TestError::Skipped("one of them has failed".to_owned()))
        } else {
            let started = worker
                .take()
                .unwrap_or_else(|| start_worker(&group, plan, scope));
            let order = Order {
                test,
                level: plan.level,
                device: ends[0],
                peer: ends[1],
            };
            let tested;
            (tested, worker) = run_pair(started, &order, plan);
            tested
        };
        results.push(PairResult { ends, tested });
        progress((number + 1) as f64 / pairs.len() as f64);
    }
    drop(worker);

    let names = group
        .iter()
        .map(|subject| subject.device.name.as_str())
        .collect_vec();
    for (index, subject) in group.into_iter().enumerate() {
        subject.add_result(test, pairs::judge(index, &results, &names));
    }
}

/// Also returns the worker for the next pair, unless a new one must be started.
fn run_pair(
    started: Tested<Worker>,
    order: &Order,
    plan: &Plan<'_>,
) -> (Tested, Option<Tested<Worker>>) {
    let mut worker = match started {
        Ok(worker) => worker,
        // Nothing says which of the devices is the cause.
        Err(error) => {
            let skipped = TestError::Skipped(error.reason().to_owned());
            return (Err(skipped), Some(Err(error)));
        }
    };

    let tested = worker.run(order, plan.cancel, &|_| {});
    // An error of one GPU can spoil the whole process.
    if worker.is_lost || matches!(tested, Err(TestError::Failed(_))) {
        return (tested, None);
    }
    (tested, Some(Ok(worker)))
}

/// Starts a child that sees all of a group's devices, and no other.
fn start_worker(group: &[&mut Subject<'_>], plan: &Plan<'_>, scope: &Scope) -> Tested<Worker> {
    let held = group
        .iter()
        .map(|subject| Held::whole(subject.device))
        .collect_vec();
    let site = Site::Host {
        hidden: &scope.hidden,
    };
    let preferences = Preferences::default();
    let environment = Environment::new(plan.inventory, &held, &held, site, &preferences);

    let mut command = Worker::command();
    group[0].confine(&mut command);
    command.envs(environment.set);
    let opening = Opening {
        devices: held.iter().map(|held| held.device.clone()).collect(),
        library: group[0].library.clone(),
    };
    Worker::start(command, &opening, plan.level, plan.cancel)
}
