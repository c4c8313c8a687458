//! What the ledger costs as it grows, in CPU time.

use std::process::{self, Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use devagent_tests::*;

use crate::machines::{Machines, P5};
use crate::process::{
    bare_command, count_successes, cpu_time_during, gpu_launcher, kill_and_wait, percent_of_a_core,
    spawn_many,
};
use crate::report::{ms, row, row_cpu, row_under};

/// A mean cost is taken over this many grants and releases.
const CYCLES: u32 = 2000;
/// This many leases are granted before they are released again.
const BATCH: u32 = 20;
const IDLE: Duration = Duration::from_secs(10);

/// The agent's mean CPU time for each operation.
struct LeaseCosts {
    grant: Duration,
    release: Duration,
}

pub fn leases(machines: &Machines) {
    let mut node = machines.node(P5);
    let agent = node.serve();
    let http = node.http();
    let mut sleep = bare_command(&node, "sleep 600");
    let mut holders = Vec::new();

    add_holders(&http, &mut sleep, &mut holders, 20);
    let few = lease_costs(&http, agent.pid());
    add_holders(&http, &mut sleep, &mut holders, 2000);
    let many = lease_costs(&http, agent.pid());

    row_growth("A grant", few.grant, many.grant);
    row_growth("A release", few.release, many.release);
    measure_idle("Idle agent with 2,000 leases", &[agent.pid()], 0.5);

    for holder in holders {
        kill_and_wait(holder);
    }
}

/// Starts processes that have a lease each, until there are `total` of them.
fn add_holders(http: &Http, command: &mut Command, holders: &mut Vec<Child>, total: usize) {
    while holders.len() < total {
        let holder = command.spawn().unwrap();
        take_lease(http, holder.id());
        holders.push(holder);
    }
}

fn take_lease(http: &Http, pid: u32) -> String {
    let request = json!({"request": ["gpu:1", "rdma:4"], "shared": true, "pid": pid});
    let (status, grant) = http.call("POST", "/v1/leases", &request.to_string());
    assert_eq!(status, 200, "{grant}");
    grant["lease"].as_str().unwrap().to_owned()
}

fn release_lease(http: &Http, lease: &str) {
    let (status, _) = http.call("DELETE", &format!("/v1/leases/{lease}"), "");
    assert_eq!(status, 204);
}

fn lease_costs(http: &Http, agent_pid: u32) -> LeaseCosts {
    let mut granting = Duration::ZERO;
    let mut releasing = Duration::ZERO;
    for _ in 0..CYCLES / BATCH {
        let mut leases = Vec::new();
        granting += cpu_time_during(&[agent_pid], || {
            for _ in 0..BATCH {
                leases.push(take_lease(http, process::id()));
            }
        });
        releasing += cpu_time_during(&[agent_pid], || {
            for lease in &leases {
                release_lease(http, lease);
            }
        });
    }
    LeaseCosts {
        grant: granting / CYCLES,
        release: releasing / CYCLES,
    }
}

fn row_growth(what: &str, few: Duration, many: Duration) {
    let ratio = many.div_duration_f64(few);
    row(
        &format!("{what} at 2,000 leases, the agent's CPU time"),
        "at most 3 times one at 20",
        format!("{ratio:.1} times ({} against {})", ms(many), ms(few)),
        ratio <= 3.0,
    );
}

fn measure_idle(what: &str, pids: &[u32], limit_percent: f64) {
    let used = cpu_time_during(pids, || thread::sleep(IDLE));
    row_cpu(what, limit_percent, percent_of_a_core(used, IDLE));
}

pub fn waiters(machines: &Machines) {
    let mut node = machines.node(P5);
    let agent = node.serve();
    let _holder = node.hold("", "gpu:all");

    // A request waits for as long as its connection is open.
    let mut connections = Vec::new();
    let queueing = cpu_time_during(&[agent.pid()], || {
        for number in 0..1000 {
            let token = number.to_string();
            let request = json!({"request": ["gpu:1"], "wait_seconds": 600, "token": token});
            let connection = node.http().send("POST", "/v1/leases", &request.to_string());
            connections.push(connection.unwrap());
        }
        wait_for(1000, || count_waiters(&node));
    });
    row_under(
        "Queueing 1,000 waiters, the agent's CPU time",
        Duration::from_millis(500),
        queueing,
    );
    measure_idle("The agent while they wait", &[agent.pid()], 0.5);

    measure_waiters_without_agent(&machines.node(P5));
}

fn measure_waiters_without_agent(node: &Node) {
    let lease = node.alloc("gpu:all");
    let launchers = spawn_many(&mut gpu_launcher(node), 500);
    wait_for(500, || count_waiters(node));
    let pids: Vec<u32> = launchers.iter().map(Child::id).collect();
    measure_idle("500 waiters with no agent, together", &pids, 2.0);

    let start = Instant::now();
    node.ok(&format!("devagent release {lease}"));
    let ran = count_successes(launchers);
    let measured = format!("{ran} ran, in {:.1} s", start.elapsed().as_secs_f64());
    row(
        "The same, once the GPUs are free",
        "all run",
        measured,
        ran == 500,
    );
}

fn count_waiters(node: &Node) -> usize {
    let listing = node.json("devagent leases --json");
    listing["waiting"].as_array().unwrap().len()
}
