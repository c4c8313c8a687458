//! Starts the processes that are measured, and reads what they use from `/proc`.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use devagent_tests::*;

/// Makes a command that runs with no shell before it, and whose output goes nowhere.
pub fn bare_command(node: &Node, line: &str) -> Command {
    let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
    let mut command = Command::new(node.ok(&format!("realpath $(type -P {program})")));
    command
        .args(arguments.split_whitespace())
        .env_clear()
        .envs(&node.variables)
        .current_dir(node.path("."))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command
}

/// Makes a command that waits for a GPU, and fails if it finds that the GPU has a second holder.
pub fn gpu_launcher(node: &Node) -> Command {
    // A second holder of a GPU would fail to make its folder.
    node.write(
        "hold",
        "#!/bin/sh\nmkdir $CUDA_VISIBLE_DEVICES && rmdir $CUDA_VISIBLE_DEVICES\n",
    );
    bare_command(node, "devagent run gpu:1 --wait -- ./hold")
}

pub fn spawn_many(command: &mut Command, count: usize) -> Vec<Child> {
    (0..count).map(|_| command.spawn().unwrap()).collect()
}

/// Waits for all of the children, and counts those that succeeded.
pub fn count_successes(children: Vec<Child>) -> usize {
    let mut successes = 0;
    for mut child in children {
        if child.wait().unwrap().success() {
            successes += 1;
        }
    }
    successes
}

pub fn kill_and_wait(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

/// Returns a process and all of its descendants.
pub fn process_tree(pid: u32) -> Vec<u32> {
    let mut pids = vec![pid];
    let Ok(threads) = fs::read_dir(format!("/proc/{pid}/task")) else {
        return pids;
    };

    for thread in threads.flatten() {
        // A thread that has ended has no children.
        let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        for child in children.split_whitespace() {
            pids.extend(process_tree(child.parse().unwrap()));
        }
    }
    pids
}

/// Returns the CPU time that the live threads of these processes have used so far.
pub fn cpu_time(pids: &[u32]) -> Duration {
    let mut total = Duration::ZERO;
    for pid in pids {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        for thread in threads.flatten() {
            // The thread may have ended since it was listed.
            if let Ok(statistics) = fs::read_to_string(thread.path().join("schedstat")) {
                let nanoseconds = statistics.split(' ').next().unwrap();
                total += Duration::from_nanos(nanoseconds.parse().unwrap());
            }
        }
    }
    total
}

/// Returns the CPU time that these processes use while `work` runs.
pub fn cpu_time_during(pids: &[u32], work: impl FnOnce()) -> Duration {
    let before = cpu_time(pids);
    work();
    cpu_time(pids).saturating_sub(before)
}

pub fn percent_of_a_core(used: Duration, window: Duration) -> f64 {
    100.0 * used.div_duration_f64(window)
}

/// Sums one field of these processes' `smaps_rollup`, such as `Rss:`.
pub fn resident_mib(pids: &[u32], field: &str) -> f64 {
    let mut total = 0.0;
    for pid in pids {
        // A process that has ended uses no memory.
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
        total += parse_mib(&rollup, field).unwrap_or(0.0);
    }
    total
}

/// Finds a field such as `VmRSS: 1024 kB` in a file of `/proc`, and returns its value in MiB.
pub fn parse_mib(text: &str, field: &str) -> Option<f64> {
    let (_, rest) = text.split_once(field)?;
    let kib: f64 = rest.split_whitespace().next()?.parse().ok()?;
    Some(kib / 1024.0)
}
