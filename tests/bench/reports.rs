//! What the epilog adds to a job, and what `job` and `usage` take among many reports.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use devagent_tests::*;

use crate::machines::Machines;
use crate::process::bare_command;
use crate::report::{ms, row, row_under};
use crate::timing::{percentile, time, time_command};

const MILLION: u32 = 1_000_000;
/// This spreads a million reports over a year.
const SECONDS_APART: u64 = 31;
const MAX_FILES: usize = 256;
const JOBS: usize = 10;

/// A Python program that runs `usage`, and prints the number of reports and its peak memory in KiB.
const RUN_USAGE: &str = "import json, resource, subprocess; \
                         answer = subprocess.check_output(['devagent', 'usage', '--json']); \
                         print(json.loads(answer)['reports'], \
                         resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";

/// Slurm runs the shipped script inside one that notes how long it takes.
pub fn epilog(_: &Machines) {
    if !can_run("slurm") {
        return;
    }

    let mut node = Node::new("h100");
    node.use_socket();
    use_folder(&node);
    node.ok("mkdir -p root/etc/slurm; devagent export gres -o root/etc/slurm/gres.conf");
    node.ok("devagent export slurm-node --node-name n1 >node.conf");
    node.ok("printf '%s\\n' Epilog=$PWD/timed PrologFlags=contain >>node.conf");
    node.ok("sed s,/usr/bin/devagent,$BINARY, $CHECKOUT/packaging/slurm/epilog >epilog");
    node.write(
        "timed",
        "#!/bin/bash\ncd ${0%/*}; export DEVAGENT_SOCKET=$PWD/agent.sock\n\
         start=${EPOCHREALTIME/./}; /bin/sh epilog 2>>warnings\n\
         echo $((${EPOCHREALTIME/./} - start)) >time\n",
    );
    let (rig, _) = Rig::up_with("slurm", &node, "", "root/etc/slurm/gres.conf node.conf");
    let _agent = rig.serve("");

    let times = Vec::from_iter((0..JOBS).map(|_| time_epilog(&rig)));
    assert_eq!(node.read("warnings"), "");
    assert_eq!(node.json("devagent usage shared --json")["reports"], JOBS);
    row_under(
        "The epilog of a job with 8 GPUs, until its report is in the shared folder",
        Duration::from_millis(50),
        percentile(times, 50),
    );

    let disk = rig.spawn(&format!(
        "{}; echo mounted; exec sleep 600",
        Rig::HANG_SHARED
    ));
    disk.wait_to_say("mounted");
    row_under(
        "The same, with a shared folder that hangs",
        Duration::from_secs(2),
        time_epilog(&rig),
    );
}

fn time_epilog(rig: &Rig<'_>) -> Duration {
    let node = rig.node;
    let job = rig.ok("rm -f time; sbatch --parsable --gres=gpu:8 --wrap 'sleep 600'");
    wait_for("job", || node.device("gpu7")["holders"][0]["type"].clone());
    rig.ok(&format!("scancel {job}"));
    wait_for(true, || node.read("time").ends_with('\n'));
    wait_for(true, || node.device("gpu7")["holders"][0].is_null());
    Duration::from_micros(node.read("time").trim().parse().unwrap())
}

/// The reports take 4 GB of disk, and as much of the page cache.
pub fn many(_: &Machines) {
    let node = Node::empty();
    use_folder(&node);
    let mut folder = SharedFolder {
        top: node.path("shared"),
        sizes: HashMap::new(),
    };

    folder.add(0..MILLION / 4);
    let (of_quarter, _) = run_usage(&node, MILLION / 4);
    folder.add(MILLION / 4..MILLION);
    let (of_all, megabytes) = run_usage(&node, MILLION);

    let ids = (1..MILLION).step_by(49_999);
    let times = ids.map(|id| time_command(&mut bare_command(&node, &format!("devagent job {id}"))));
    row_under(
        "`job ID` among a million reports, slowest of 21",
        Duration::from_millis(100),
        percentile(times.collect(), 100),
    );
    row(
        "`usage` on a million reports",
        "under 10 s and 200 MB",
        format!("{}, {megabytes:.0} MB", ms(of_all)),
        of_all < Duration::from_secs(10) && megabytes < 200.0,
    );
    let ratio = of_all.div_duration_f64(of_quarter);
    row(
        "The same, against a quarter of them",
        "at most 5 times as long",
        format!("{ratio:.1} times"),
        ratio <= 5.0,
    );
}

fn use_folder(node: &Node) {
    node.ok("mkdir -m 755 shared");
    node.configure(&format!("jobs.reports = {:?}", node.path("shared")));
}

/// Lays the reports out as an agent does, which would take too long with a sync for each.
struct SharedFolder {
    top: PathBuf,
    sizes: HashMap<PathBuf, usize>,
}

impl SharedFolder {
    fn add(&mut self, jobs: Range<u32>) {
        let devices = MadeUpReport::EXAMPLE.devices();
        for job in jobs {
            let report = MadeUpReport {
                job: &job.to_string(),
                node: &format!("n{}", job % 1009),
                uid: 1000 + job % 2003,
                user: &format!("user{}", job % 2003),
                start: MadeUpReport::EXAMPLE.start + u64::from(job) * SECONDS_APART,
                ..MadeUpReport::EXAMPLE
            };
            let path = self
                .place_for(&report.month(), job)
                .join(report.file_name());
            fs::write(path, report.content_with(&devices)).unwrap();
        }
        // Otherwise the kernel would still be writing them out during the measurement.
        rustix::fs::syncfs(fs::File::open(&self.top).unwrap()).unwrap();
    }

    fn place_for(&mut self, month: &str, job: u32) -> PathBuf {
        let mut folder = self.top.join(month);
        for digits in [job % 100, job / 100 % 100] {
            if self.sizes.get(&folder) != Some(&MAX_FILES) {
                break;
            }
            folder.push(format!("{digits:02}"));
        }

        let size = self.sizes.entry(folder.clone()).or_default();
        if *size == 0 {
            fs::create_dir(&folder).unwrap();
        }
        *size += 1;
        folder
    }
}

/// Returns the time of the faster of two runs, and the peak memory in MB.
fn run_usage(node: &Node, reports: u32) -> (Duration, f64) {
    let mut printed = String::new();
    let mut fastest = Duration::MAX;
    for _ in 0..2 {
        let taken = time(|| printed = node.ok(&format!("python3 -c \"{RUN_USAGE}\"")));
        fastest = fastest.min(taken);
    }

    let (counted, kib) = printed.split_once(' ').unwrap();
    assert_eq!(counted, reports.to_string());
    (fastest, kib.parse::<f64>().unwrap() * 1024.0 / 1e6)
}
