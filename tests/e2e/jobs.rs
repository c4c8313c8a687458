//! `job`, `run --summary` and the `idle` event, on a stand-in whose load is known. Each of its GPUs
//! draws 250 W.

use std::os::unix::process::ExitStatusExt;

use devagent_tests::*;
use rustix::process::Signal;

const EAGER: &str = "telemetry.interval = '50ms'\nhealth.poll = '20ms'\n";

/// Four whole GPUs, of which gpu0 is 90% busy with 30 GiB, and the others idle.
pub fn gpu_node() -> Node {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    node.ok("cd nvml; touch whole; echo 90 >busy0; echo 30720 >used0");
    node.configure(EAGER);
    node
}

fn serve(node: &mut Node) -> Background {
    let agent = node.serve();
    wait_for(0.9, || {
        node.json("devagent top --json gpu0")["devices"][0]["busy"].clone()
    });
    agent
}

pub fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance: f64) {
    assert!(
        (value - expected).abs() <= tolerance,
        "{value} is not near {expected}"
    );
}

fn report(node: &Node, id: &str) -> Value {
    node.json(&format!("devagent job --json '{id}'"))
}

/// Waits until a figure of the job's first device has grown by this many seconds.
fn wait_for_more(node: &Node, id: &str, figure: &str, seconds: f64) {
    let read = || number(&report(node, id)["devices"][0][figure]);
    let goal = read() + seconds;
    wait_for(true, || read() >= goal);
}

/// The device seconds of all parts on the node.
fn held_in_all(node: &Node) -> f64 {
    let parts = node.http().get("/v1/jobs")["parts"].clone();
    let devices = parts
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|part| part["devices"].as_array().unwrap());
    devices
        .flat_map(|device| &device["sums"].as_array().unwrap()[..3])
        .map(number)
        .sum()
}

#[test]
fn each_device_has_its_own_figures_while_the_lease_runs_and_after() {
    let mut node = gpu_node();
    node.ok("cd nvml; echo 80 >busy2; echo 32 >throttle2");
    let agent = serve(&mut node);
    let lease = node.alloc("gpu0 gpu1 gpu2");
    wait_for_more(&node, &lease, "busy_seconds", 1.0);
    assert_eq!(report(&node, &lease)["running"], true);

    node.write("nvml/xid", "0 79 -1");
    node.wait_until("gpu0", "unhealthy");
    node.ok(&format!("devagent release {lease}"));
    let after = report(&node, &lease);
    let devices = &after["devices"];
    for (index, busy) in [0.9, 0.0, 0.8].into_iter().enumerate() {
        assert_near(number(&devices[index]["mean_busy"]), busy, 0.005);
    }
    assert_eq!(column(devices, "slowed_share"), ["0.0", "0.0", "1.0"]);
    assert_eq!(devices[0]["peak_memory_bytes"], 30_u64 << 30);
    assert_eq!(devices[0]["faults"][0]["code"], "xid-79");
    let seconds = number(&after["seconds"]);
    assert_near(number(&devices[1]["held_seconds"]), seconds, 0.01);
    assert_near(number(&devices[1]["energy_joules"]) / seconds, 250.0, 50.0);

    let text = node.ok(&format!("devagent job {lease}"));
    println!("{text}");
    assert_has(
        &text,
        &[
            "30/40 GiB",
            "100% thermal",
            "▇▇▇",
            "gpu0 had a hardware fault",
            "gpu1 was never used.",
            "gpu2 was slower",
        ],
    );
    assert!(!node.ok("devagent history --json").contains("\"part\""));

    agent.signal(Signal::TERM);
    agent.wait();
    assert_eq!(
        node.json(&format!("devagent job --json --state-dir state {lease}")),
        after
    );
}

#[test]
fn a_script_under_another_scheduler_ends_with_its_report() {
    let mut node = gpu_node();
    let _agent = serve(&mut node);
    for (variables, id) in [
        ("PBS_JOBID=12.server", "12.server"),
        ("LSB_JOBID=13", "13"),
        ("_CONDOR_SCRATCH_DIR=/execute/dir_14", "dir_14"),
    ] {
        let own = node.json(&format!(
            "export {variables} CUDA_VISIBLE_DEVICES=0,1; devagent run gpu0 -- true; \
             devagent run gpu1 -- devagent job --json"
        ));
        assert_eq!(own["job"], id);
        assert_eq!(names(&own), "gpu0 gpu1");
    }
    assert_eq!(report(&node, "12")["scheduler"], "pbs");

    node.fails("devagent job", 2, &["no job"]);
    node.fails("devagent job 1", 1, &["no report"]);
    node.fails("devagent job $(printf %0400d 1)", 2, &["320"]);
}

#[test]
fn nested_leases_count_once_and_sharers_by_their_own_processes() {
    let mut node = gpu_node();
    let _agent = serve(&mut node);
    let inner = node.json("devagent run gpu0 -- devagent run gpu0 -- devagent job --json");
    let ends = node.json("devagent history --json --type released")["events"].clone();
    let outer = ends
        .as_array()
        .unwrap()
        .iter()
        .find(|end| end["holders"][0]["id"] != inner["job"]);
    assert_near(
        held_in_all(&node),
        number(&outer.unwrap()["usage"]["seconds"]),
        0.02,
    );

    let sharers = [(); 2].map(|()| node.hold("", "--shared gpu0"));
    let [first, second] = sharers.each_ref().map(Background::pid);
    node.write("nvml/loads0", format!("{first} 60 {second} 30"));
    node.write("nvml/process0", format!("{first} {second}"));
    let leases = column(&json!(node.leases()), "id");
    wait_for_more(&node, &leases[1], "held_seconds", 0.3);

    let busy = |lease| number(&report(&node, lease)["devices"][0]["busy_seconds"]);
    let before = [busy(&leases[0]), busy(&leases[1])];
    wait_for_more(&node, &leases[0], "busy_seconds", 2.0);
    assert_near(
        (busy(&leases[0]) - before[0]) / (busy(&leases[1]) - before[1]),
        2.0,
        0.4,
    );
}

#[test]
fn a_killed_agent_loses_no_readings_and_its_absence_is_unknown() {
    let mut node = gpu_node();
    let agent = serve(&mut node);
    let lease = node.alloc("gpu0");
    wait_for_more(&node, &lease, "busy_seconds", 2.0);
    agent.signal(Signal::KILL);
    agent.wait();
    node.ok("sleep 1");

    let _agent = serve(&mut node);
    let gpu = report(&node, &lease)["devices"][0].clone();
    assert_eq!(gpu["mean_busy"], 0.9);
    assert!(
        number(&gpu["busy_seconds"]) > 1.5 && number(&gpu["unknown_seconds"]) >= 1.0,
        "{gpu}"
    );
}

#[test]
fn a_held_nic_has_its_traffic() {
    let mut node = Node::new("h100");
    node.configure(EAGER);
    let nic = node.json("devagent ls --json rdma")["devices"][0].clone();
    let name = nic["name"].as_str().unwrap();
    let counters = format!("root/sys/class/infiniband/{name}/ports/1/counters");
    node.write(&format!("{counters}/port_xmit_data"), "1000");
    node.write(&format!("{counters}/port_rcv_data"), "1000");

    let _agent = node.serve();
    let lease = node.alloc(&format!("gpu0 {name}"));
    let sent = || report(&node, &lease)["devices"][1]["sent_bytes"].clone();
    wait_for(0, sent);
    node.ok(&format!(
        "cd {counters}; echo 1001000 >new; mv new port_xmit_data"
    ));
    wait_for(4_000_000, sent);
    assert_has(&node.ok(&format!("devagent job {lease}")), &["4.0 MB"]);
}

#[test]
fn a_hidden_users_report_is_not_given_out() {
    if !is_root() {
        return;
    }
    let mut node = gpu_node();
    node.configure(&format!("{EAGER}privacy.hide_other_users = true"));
    node.admit_nobody();
    let _agent = serve(&mut node);
    let lease = node.alloc("gpu0");

    node.fails(&format!("nobody devagent job {lease}"), 1, &["no report"]);
    let own = node.json("nobody devagent run gpu1 -- devagent job --json");
    assert_eq!(own["user"], "nobody");
}

#[test]
fn a_summary_comes_with_and_without_an_agent_and_keeps_the_status() {
    let mut node = gpu_node();
    let check = |node: &Node| {
        let output = node.run("devagent run --summary gpu0 -- sh -c 'echo out; sleep 1.5; exit 7'");
        assert_eq!(
            (output.status, output.stdout.as_str()),
            (7, "out\n"),
            "{output}"
        );
        assert_has(
            &output.stderr,
            &["(sh)", "ran for", "gpu0", "90%", "30/40 GiB"],
        );
        assert_eq!(node.leases().len(), 0);
    };
    check(&node);
    let _agent = serve(&mut node);
    check(&node);
}

#[test]
fn a_summarys_parent_passes_signals_on_and_dies_as_its_command_does() {
    let mut node = gpu_node();
    let _agent = serve(&mut node);
    let script = "trap 'echo got it' USR1; echo started; while :; do sleep 0.05; done";
    let run = node.spawn(&format!(
        "exec devagent run --summary gpu0 -- sh -c \"{script}\""
    ));
    run.wait_to_say("started").signal(Signal::USR1);
    run.wait_to_say("got it").signal(Signal::TERM);
    assert_has(&run.wait().stderr, &["gpu0"]);
    // The script's last `sleep` keeps the lease.
    wait_for(0, || node.leases().len());

    let line = [
        "devagent",
        "run",
        "--summary",
        "gpu0",
        "--",
        "sh",
        "-c",
        "kill -TERM $$",
    ];
    assert_eq!(
        node.command().args(line).output().unwrap().status.signal(),
        Some(15)
    );
    let ignored = node.ok("nohup devagent run --summary gpu0 -- sh -c 'kill -HUP $$; echo alive'");
    assert_eq!(ignored, "alive");

    let run =
        node.spawn("exec devagent run --summary gpu0 -- sh -c 'echo $$ started; exec sleep 600'");
    let command = run
        .wait_to_say("started")
        .stdout()
        .replace(" started\n", "");
    run.signal(Signal::KILL);
    wait_for(true, || {
        let stat = node.read(&format!("/proc/{command}/stat"));
        stat.is_empty() || stat.contains(") Z ")
    });
}

#[test]
fn a_held_and_idle_device_gives_one_event_for_the_hooks() {
    let mut node = gpu_node();
    let log = node.path("told");
    node.configure(&format!(
        "{EAGER}telemetry.idle_after = '300ms'\n\
         [[hooks]]\non = ['idle']\nrun = ['/bin/sh', '-c', 'cat >>{}']",
        log.display()
    ));
    let agent = serve(&mut node);
    let lease = node.alloc("gpu0 gpu1");
    let events = |node: &Node| node.json("devagent history --json --type idle")["events"].clone();
    wait_for(1, || node.read("told").lines().count());
    let event = events(&node)[0].clone();
    assert_eq!(
        json!([event["names"], event["holders"][0]["id"]]),
        json!([["gpu1"], lease])
    );

    agent.signal(Signal::KILL);
    agent.wait();
    let _agent = serve(&mut node);
    wait_for_more(&node, &lease, "busy_seconds", 1.0);
    assert_eq!(events(&node), json!([event]));

    node.write("nvml/busy0", "0");
    wait_for(2, || node.read("told").lines().count());
    assert_eq!(node.leases().len(), 1);
}
