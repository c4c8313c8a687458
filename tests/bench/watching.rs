//! What it costs to watch the devices: sampling, a scrape, `top` and the history.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::thread;
use std::time::Duration;

use devagent_tests::*;

use crate::machines::{Machines, P5};
use crate::process::{
    bare_command, cpu_time, cpu_time_during, percent_of_a_core, process_tree, resident_mib,
};
use crate::report::{row, row_cpu, row_resident, row_under};
use crate::timing::{percentile, time_command, time_repeatedly};

const WINDOW: Duration = Duration::from_secs(60);
const NIC_COUNTERS: [&str; 5] = [
    "tx_bytes",
    "rx_bytes",
    "rx_drops",
    "rdma_read_wr_err",
    "rdma_write_wr_err",
];

const EVENTS: usize = 1_000_000;
const EVENTS_PER_SEGMENT: usize = 2500;
/// Each job has one event for the start of its hold, and one for the end.
const JOBS_PER_SEGMENT: usize = EVENTS_PER_SEGMENT / 2;

pub fn sampling(machines: &Machines) {
    let mut node = machines.node(P5);
    add_nic_counters(&node);
    let agent = node.serve();
    let http = node.http();

    let used = cpu_time_during(&[agent.pid()], || {
        for _ in 0..4 {
            scrape(&http);
            thread::sleep(WINDOW / 4);
        }
    });
    row_cpu(
        "The agent, sampling and scraped every 15 s, CPU",
        0.3,
        percent_of_a_core(used, WINDOW),
    );
    row_resident(resident_mib(&[agent.pid()], "Rss:"));

    let times = time_repeatedly(1000, || scrape(&http));
    row_under(
        "A scrape, p99",
        Duration::from_millis(5),
        percentile(times, 99),
    );
}

fn add_nic_counters(node: &Node) {
    for device in node.devices() {
        if device["kind"] != "rdma" {
            continue;
        }
        let sysfs = device["sysfs"].as_str().unwrap();
        for counter in NIC_COUNTERS {
            node.write(&format!("root{sysfs}/ports/1/hw_counters/{counter}"), "1");
        }
    }
}

fn scrape(http: &Http) {
    let mut answer = http.send("GET", "/metrics", "").unwrap();
    assert!(io::copy(&mut answer, &mut io::sink()).unwrap() > 0);
}

pub fn top(_: &Machines) {
    let mut node = Node::new("a100-mig");
    node.use_nvml_stand_in();
    if !programs("viewers", &mut node) {
        return;
    }
    node.ok("touch nvml/whole; ln -s nvml.so libnvidia-ml.so.1; \
             echo 50 | tee nvml/busy{0..3}; echo 1 >nvml/process0");

    let top = Terminal::start(&node, "exec devagent top", 120, 40);
    let nvitop = Terminal::start(
        &node,
        "LD_LIBRARY_PATH=$PWD exec nvitop --interval 2",
        120,
        40,
    );
    top.wait_to_show(&["A100", "50%"]);
    nvitop.wait_to_show(&["A100", "50%"]);
    compare_viewers(&process_tree(top.pid()), &process_tree(nvitop.pid()));
}

/// Compares what the processes of `top` and those of nvitop use over the same time.
fn compare_viewers(top: &[u32], nvitop: &[u32]) {
    let top_before = cpu_time(top);
    let nvitop_before = cpu_time(nvitop);
    thread::sleep(WINDOW);
    let top_percent = percent_of_a_core(cpu_time(top).saturating_sub(top_before), WINDOW);
    let nvitop_percent = percent_of_a_core(cpu_time(nvitop).saturating_sub(nvitop_before), WINDOW);
    row_against_nvitop("CPU", "%", top_percent, nvitop_percent);

    for (what, field) in [
        ("private memory", "Anonymous:"),
        ("memory with code", "Pss:"),
    ] {
        row_against_nvitop(
            what,
            " MiB",
            resident_mib(top, field),
            resident_mib(nvitop, field),
        );
    }
}

fn row_against_nvitop(what: &str, unit: &str, top: f64, nvitop: f64) {
    row(
        &format!("`top` with no agent, {what}"),
        "under nvitop's",
        format!(
            "{:.2} ({top:.2}{unit} against {nvitop:.2}{unit})",
            top / nvitop
        ),
        top < nvitop,
    );
}

pub fn history(machines: &Machines) {
    let mut node = machines.node(P5);
    node.configure("history.max_mib = 1024");
    let _agent = node.serve();
    node.ok("devagent run gpu0 -- true; devagent history");
    fill_history(&node);
    assert_eq!(node.ok("devagent history --job 4711").lines().count(), 2);

    let mut slowest = Duration::ZERO;
    for options in [
        "--job 4711",
        "--user nobody",
        "gpu7",
        "gpu0",
        "--until 2020-01-01",
        "--json",
    ] {
        let mut command = bare_command(&node, &format!("devagent history {options}"));
        slowest = slowest.max(time_command(&mut command));
    }
    row_under(
        "`history` over a million events, slowest of 6 queries",
        Duration::from_secs(1),
        slowest,
    );
}

/// Adds segments that repeat the one real hold of the first segment, each time for another job.
fn fill_history(node: &Node) {
    let first_segment = node.read("state/history/00000001.jsonl");
    let lines: Vec<&str> = first_segment.lines().collect();
    let header = lines[0];
    let events = &lines[1..3];

    for segment in 0..EVENTS / EVENTS_PER_SEGMENT {
        let path = node.path(format!("state/history/{:08}.jsonl", segment + 2));
        let mut file = BufWriter::new(File::create(path).unwrap());
        writeln!(file, "{header}").unwrap();

        for job in segment * JOBS_PER_SEGMENT..(segment + 1) * JOBS_PER_SEGMENT {
            let with_job = format!(r#""note":null,"job":"{job}""#);
            for event in events {
                writeln!(file, "{}", event.replacen(r#""note":null"#, &with_job, 1)).unwrap();
            }
        }
        file.flush().unwrap();
    }
}
