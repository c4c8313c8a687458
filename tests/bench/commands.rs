//! What a command costs its user, from start to exit.

use std::time::{Duration, Instant};
use std::{fs, io};

use devagent_tests::*;

use crate::machines::{LARGE, Machines, P5, TRN2};
use crate::process::{bare_command, count_successes, gpu_launcher, spawn_many};
use crate::report::{ms, row, row_under};
use crate::timing::{percentile, race, time_repeatedly};

const LSTOPO: &str = "lstopo-no-graphics --if fsroot -i root --of console";
/// `ls` should be this many times faster than lstopo.
const SPEEDUP: f64 = 3.0;
const LAUNCHERS: usize = 500;

pub fn scan(machines: &Machines) {
    measure_binary_size();
    measure_large_scan(machines);

    if matches!(machines, Machines::Demos) {
        eprintln!("lstopo cannot read the built-in trees, so `ls` is not compared with it");
        return;
    }
    for name in [P5, TRN2] {
        let mut node = machines.node(name);
        if !tools(&mut node) {
            return;
        }
        compare_with_lstopo(&mut node, name);
    }
}

fn measure_binary_size() {
    let size = fs::metadata(binary()).unwrap().len();
    let measured = format!("{:.1} MB", size as f64 / 1e6);
    row(
        "The binary, with its symbols",
        "under 30 MB",
        measured,
        size < 30_000_000,
    );
}

fn measure_large_scan(machines: &Machines) {
    let small_node = machines.node(P5);
    let large_node = machines.node(LARGE);
    let [small, large] = race([
        bare_command(&small_node, "devagent ls"),
        bare_command(&large_node, "devagent ls"),
    ]);

    let ratio = large.div_duration_f64(small);
    let measured = format!("{ratio:.1} times ({})", ms(large));
    row(
        "Fresh scan of `large`",
        "at most 12 times p5's",
        measured,
        ratio <= 12.0,
    );
}

fn compare_with_lstopo(node: &mut Node, name: &str) {
    // A command that is made before the agent starts does not know its socket.
    let fresh = bare_command(node, "devagent ls");
    let _agent = node.serve();
    let [lstopo, fresh, served] = race([
        bare_command(node, LSTOPO),
        fresh,
        bare_command(node, "devagent ls"),
    ]);

    let budget = format!("{SPEEDUP} times faster than lstopo");
    for (how, own) in [("with a fresh scan", fresh), ("from the agent", served)] {
        let what = format!("`ls` {how}, {name}");
        let ratio = lstopo.div_duration_f64(own);
        let measured = format!("{ratio:.1} times ({} against {})", ms(own), ms(lstopo));
        row(&what, &budget, measured, ratio >= SPEEDUP);
    }
}

pub fn launch(machines: &Machines) {
    let mut node = machines.node(P5);
    // On the agent's node, the next command would hand each lease that was taken without the agent
    // over to it.
    let node_without_agent = machines.node(P5);
    let _agent = node.serve();

    measure_run(&node, &node_without_agent);
    measure_plan(&node);
    measure_dry_run(&node);
    measure_many_launchers(&node);
}

fn measure_run(node: &Node, node_without_agent: &Node) {
    let line = "devagent run gpu:1 -- /bin/true";
    let [plain, alone, served, bound, cpu_only] = race([
        bare_command(node, "true"),
        bare_command(node_without_agent, line),
        bare_command(node, line),
        bare_command(node, "devagent run --bind cores,memory gpu:1 -- /bin/true"),
        bare_command(node, "devagent run --bind cores,memory -- /bin/true"),
    ]);

    for (what, limit_ms, taken) in [
        ("`run` adds to a launch, with an agent", 8, served),
        ("The same with `--bind cores,memory`", 8, bound),
        ("The same with no device", 8, cpu_only),
        ("`run` adds to a launch, without", 20, alone),
    ] {
        row_under(what, Duration::from_millis(limit_ms), taken - plain);
    }
}

fn measure_plan(node: &Node) {
    // The lease of each round ends with the shell that has become the command.
    let line = "exec devagent alloc --ranks 8 gpu:1 rdma:1 --json --pid $$";
    let plan = node.json(line);
    assert_eq!(plan["ranks"].as_array().unwrap().len(), 8);

    let mut shell = bare_command(node, "sh -c");
    shell.arg("exec /bin/true");
    let mut planning = bare_command(node, "sh -c");
    planning.arg(line);
    let [plain, planned] = race([shell, planning]);
    row_under(
        "A plan for 8 ranks from `alloc --ranks`, with an agent",
        Duration::from_millis(10),
        planned.saturating_sub(plain),
    );
}

fn measure_dry_run(node: &Node) {
    let http = node.http();
    let query = json!({"request": ["gpu:4", "rdma:4"], "dry_run": true}).to_string();
    let (status, _) = http.call("POST", "/v1/leases", &query);
    assert_eq!(status, 200);

    let times = time_repeatedly(5000, || {
        let mut answer = http.send("POST", "/v1/leases", &query).unwrap();
        assert!(io::copy(&mut answer, &mut io::sink()).unwrap() > 0);
    });
    row_under(
        "Dry run of `gpu:4 rdma:4` through the socket, p99",
        Duration::from_millis(1),
        percentile(times, 99),
    );
}

fn measure_many_launchers(node: &Node) {
    let mut command = gpu_launcher(node);
    let start = Instant::now();
    let launchers = spawn_many(&mut command, LAUNCHERS);
    let failures = LAUNCHERS - count_successes(launchers);
    let seconds = start.elapsed().as_secs_f64();

    let left = node.leases().len();
    row(
        &format!("{LAUNCHERS} launchers at once for 8 GPUs"),
        "no double grant, no leak",
        format!("{failures} failed or doubled, {left} leases left, {seconds:.1} s in all"),
        failures == 0 && left == 0,
    );
}
