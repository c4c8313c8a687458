use devagent_catalog::Health;

use super::*;
use crate::base::failure::Code;
use crate::slurm::testing::{Bench, MadeUpProcess, SLURMD, STEPD, USER};

const TASK: u32 = STEPD + 1;
const NOTHING: [&str; 0] = [];

struct Watcher {
    bench: Bench,
    watch: JobWatch,
}

impl Watcher {
    fn new(bench: Bench) -> Self {
        Self {
            watch: JobWatch::resume(bench.host.clone(), &[]),
            bench,
        }
    }

    /// Starts a step of the job 12, with one task whose pid is the next.
    fn start_step(&self, stepd: u32, step: &str, variables: &str) {
        let variables =
            format!("SLURM_JOB_ID=12 SLURM_JOB_NAME=train SLURM_TASK_PID=1 {variables}");
        self.bench
            .host
            .start(stepd, MadeUpProcess::stepd(&format!("12.{step}")));
        self.bench
            .host
            .start(stepd + 1, MadeUpProcess::of_user(stepd, &variables));
    }

    fn holds(&mut self) -> Vec<JobHold> {
        self.watch.look();
        self.watch.holds(&self.bench.inventory, &self.bench.node())
    }

    /// Each job as `12: gpu0 gpu1`, with a `?` if it may have more.
    fn jobs(&mut self) -> Vec<String> {
        let mut lines = Vec::new();
        for hold in self.holds() {
            let doubt = if hold.is_complete { "" } else { "?" };
            lines.push(format!(
                "{}: {}{doubt}",
                hold.holder.id,
                self.bench.names(&hold.devices)
            ));
        }
        lines
    }

    fn asks_after(&mut self, seconds: u64) -> bool {
        self.bench.host.wait(seconds);
        self.holds();
        !self
            .watch
            .take_questions(&self.bench.inventory, &self.bench.node())
            .is_empty()
    }

    fn answer(&mut self, name: &str, indices: &[usize]) {
        let indices = indices
            .iter()
            .map(|&index| (name.to_owned(), index))
            .collect();
        self.watch.take_answer(
            12,
            Ok(JobReport {
                indices,
                ..JobReport::default()
            }),
        );
    }

    fn fail(&mut self) {
        self.watch
            .take_answer(12, Err(Code::Failed.because("no controller")));
    }
}

#[test]
fn a_batch_jobs_gpus_come_from_its_variables_and_it_ends_with_its_last_step() {
    let mut watcher = Watcher::new(Bench::gpus());
    watcher.start_step(STEPD, "batch", "SLURM_JOB_GPUS=0,2");
    assert_eq!(watcher.jobs(), ["12: gpu0 gpu2"]);
    let holder = watcher.holds().remove(0).holder;
    assert_eq!(
        (holder.uid, holder.command.as_deref()),
        (Some(USER), Some("train"))
    );
    assert!(!watcher.asks_after(60));

    watcher.start_step(300, "0", "");
    watcher.bench.host.end(STEPD);
    assert_eq!(watcher.jobs(), ["12: gpu0 gpu2"]);
    watcher.bench.host.end(300);
    assert_eq!(watcher.jobs(), NOTHING);
}

#[test]
fn in_a_cgroup_an_index_means_slurms_file() {
    let mut watcher = Watcher::new(Bench::gpus());
    watcher.bench.constrain_devices();
    watcher.start_step(STEPD, "batch", "SLURM_JOB_GPUS=0,2");
    assert_eq!(watcher.jobs(), ["12: gpu1 gpu3"]);
}

#[test]
fn a_script_that_starts_late_spares_the_question() {
    let mut watcher = Watcher::new(Bench::gpus());
    watcher
        .bench
        .host
        .start(150, MadeUpProcess::stepd("12.extern"));
    assert!(!watcher.asks_after(0));
    assert!(!watcher.asks_after(2));

    watcher.start_step(STEPD, "batch", "SLURM_JOB_GPUS=5");
    assert!(!watcher.asks_after(1));
    assert_eq!(watcher.jobs(), ["12: gpu5"]);
    assert_eq!(watcher.holds()[0].stepd, Some(Process::made_up(150)));
}

#[test]
fn a_step_tells_only_of_its_own_gpus_so_the_controller_is_asked_once() {
    let mut watcher = Watcher::new(Bench::gpus());
    watcher.start_step(STEPD, "0", "SLURM_JOB_GPUS=6,7 SLURM_STEP_GPUS=1");
    assert_eq!(watcher.jobs(), ["12: gpu1?"]);
    assert!(watcher.asks_after(3));
    assert!(!watcher.asks_after(60));

    watcher.answer("gpu", &[0, 1]);
    assert_eq!(watcher.jobs(), ["12: gpu1 gpu0"]);
    assert!(!watcher.asks_after(86_400));
}

#[test]
fn other_names_are_asked_for_at_once_and_ever_more_slowly() {
    let mut watcher = Watcher::new(Bench::npus());
    watcher.start_step(STEPD, "batch", "");
    assert!(watcher.asks_after(0));

    for least in [20, 120, 900, 900] {
        watcher.fail();
        assert_eq!(watcher.jobs(), ["12: ?"]);
        assert!(!watcher.asks_after(least - 1));
        assert!(watcher.asks_after(least + 1));
    }
    watcher.answer("npu", &[4]);
    assert_eq!(watcher.jobs(), ["12: accel4"]);
}

#[test]
fn a_job_that_only_the_controller_knows_lasts_while_the_controller_lists_it() {
    let mut watcher = Watcher::new(Bench::npus());
    watcher.watch.take_allocated(vec![12]);
    assert!(watcher.watch.has_idle_allocation());
    assert!(watcher.asks_after(0));

    watcher.fail();
    watcher.watch.take_allocated(vec![12]);
    assert!(watcher.asks_after(0));

    watcher.watch.take_allocated(Vec::new());
    assert_eq!(watcher.jobs(), NOTHING);
}

#[test]
fn only_roots_own_daemons_count_and_not_their_forks() {
    let mut watcher = Watcher::new(Bench::gpus());
    let host = watcher.bench.host.clone();
    host.start(SLURMD, MadeUpProcess::slurmd(""));
    host.start(
        SLURMD + 1,
        MadeUpProcess {
            parent: SLURMD,
            ..MadeUpProcess::slurmd("")
        },
    );
    host.start(
        SLURMD + 2,
        MadeUpProcess {
            uid: USER,
            ..MadeUpProcess::slurmd("")
        },
    );
    host.start(STEPD, MadeUpProcess::stepd("12.extern"));
    host.start(
        STEPD + 1,
        MadeUpProcess {
            parent: STEPD,
            ..MadeUpProcess::stepd("13.0")
        },
    );
    host.start(
        STEPD + 2,
        MadeUpProcess {
            uid: USER,
            ..MadeUpProcess::stepd("14.0")
        },
    );
    assert_eq!(watcher.jobs(), ["12: ?"]);
    assert_eq!(watcher.watch.slurmd(), Some(Process::made_up(SLURMD)));

    host.wait(3);
    host.end(SLURMD);
    watcher.watch.look();
    assert_eq!(watcher.watch.slurmd(), None);
}

#[test]
fn a_new_process_may_yet_become_a_step_or_a_task() {
    let mut watcher = Watcher::new(Bench::gpus());
    let host = watcher.bench.host.clone();
    host.start(STEPD, MadeUpProcess::default());
    host.start(TASK, MadeUpProcess::of_user(STEPD, "SLURM_JOB_ID=12"));
    assert_eq!(watcher.jobs(), NOTHING);

    host.wait(1);
    host.start(STEPD, MadeUpProcess::stepd("12.batch"));
    assert_eq!(watcher.jobs(), ["12: ?"]);

    host.wait(1);
    watcher.start_step(STEPD, "batch", "SLURM_JOB_GPUS=4");
    assert_eq!(watcher.jobs(), ["12: gpu4"]);
}

#[test]
fn indices_wait_for_the_driver_and_devices_outlast_a_change_of_gres_conf() {
    let mut watcher = Watcher::new(Bench::npus());
    let mut settling = Health::healthy();
    settling.awaits_first_answer = true;
    watcher.bench.device("accel0").set_health(settling);
    watcher.start_step(STEPD, "batch", "");
    assert!(watcher.asks_after(0));
    watcher.answer("npu", &[1]);
    assert_eq!(watcher.jobs(), ["12: "]);

    watcher.bench.device("accel0").set_health(Health::healthy());
    assert_eq!(watcher.jobs(), ["12: accel1"]);

    watcher
        .bench
        .write("gres.conf", "Name=npu File=/dev/accel/accel[4-7]");
    assert_eq!(watcher.jobs(), ["12: accel1"]);
}

#[test]
fn the_next_agent_asks_again_only_about_a_job_that_it_may_not_know() {
    let mut watcher = Watcher::new(Bench::npus());
    let host = watcher.bench.host.clone();
    watcher.start_step(STEPD, "batch", "");
    watcher.watch = JobWatch::resume(host.clone(), &watcher.holds());
    assert!(watcher.asks_after(0));
    watcher.answer("npu", &[4]);
    let saved = watcher.holds();

    watcher.watch = JobWatch::resume(host.clone(), &saved);
    assert!(!watcher.asks_after(0));
    assert_eq!(watcher.holds(), saved);

    // The job has been requeued while there was no agent.
    host.end(STEPD);
    watcher.start_step(300, "batch", "");
    watcher.watch = JobWatch::resume(host, &saved);
    assert_eq!(watcher.jobs(), ["12: ?"]);
}

#[test]
fn a_job_goes_by_the_id_that_squeue_shows() {
    for (variables, id, is_asked) in [
        ("", "12", false),
        ("SLURM_ARRAY_JOB_ID=12 SLURM_ARRAY_TASK_ID=9", "12_9", false),
        ("SLURM_ARRAY_JOB_ID=10 SLURM_ARRAY_TASK_ID=1", "10_1", true),
        (
            "SLURM_JOB_ID_HET_GROUP_0=11 SLURM_JOB_ID_HET_GROUP_1=12",
            "11+1",
            false,
        ),
        (
            "SLURM_JOB_ID_HET_GROUP_0=3 SLURM_JOB_ID_HET_GROUP_1=4",
            "12",
            false,
        ),
    ] {
        let mut watcher = Watcher::new(Bench::gpus());
        watcher.start_step(STEPD, "batch", &format!("SLURM_JOB_GPUS=0 {variables}"));
        let hold = watcher.holds().remove(0);
        assert_eq!((hold.holder.id.as_str(), hold.number()), (id, Some(12)));
        assert_eq!(
            watcher.watch.take_label_questions().len(),
            usize::from(is_asked)
        );
        assert!(watcher.watch.take_label_questions().is_empty());

        watcher.watch.take_label(12, Ok(JobLabel::default()));
        assert_eq!(watcher.jobs(), ["12: gpu0"]);
    }
}
