//! The kernel's log: how soon a line withdraws a device, and what a flood of lines costs.

use std::fs::File;
use std::io::Write;
use std::thread;
use std::time::Duration;

use devagent_tests::*;

use crate::agent::Subscriber;
use crate::machines::{Machines, P5};
use crate::process::{cpu_time_during, resident_mib};
use crate::report::{row, row_under};
use crate::timing::time;

const FLOOD: usize = 100_000;

struct Bench {
    node: Node,
    log: File,
    subscriber: Subscriber,
    sequence: usize,
    /// The first GPU's address.
    gpu: String,
}

impl Bench {
    /// Writes each record by itself, as the kernel does.
    fn write(&mut self, text: &str) {
        self.sequence += 1;
        let record = format!("4,{0},{0},-;{text}\n", self.sequence);
        self.log.write_all(record.as_bytes()).unwrap();
    }

    /// Returns the time from a fatal line until a client sees the GPU withdrawn.
    fn break_gpu(&mut self) -> Duration {
        let line = format!("NVRM: Xid (PCI:{}): 79, pid=7, name=a, lost", self.gpu);
        let taken = time(|| {
            self.write(&line);
            self.subscriber.wait_for_usable(0, false);
        });

        self.node.ok("devagent forget gpu0");
        self.subscriber.wait_for_usable(0, true);
        taken
    }

    /// The fatal line at the end shows that all before it have been read.
    fn measure_flood(&mut self, pid: u32, what: &str, text: &str) {
        let before = resident_mib(&[pid], "Rss:");
        let used = cpu_time_during(&[pid], || {
            for _ in 0..FLOOD {
                self.write(text);
            }
            self.break_gpu();
        });
        let growth = resident_mib(&[pid], "Rss:") - before;

        let what = format!("100,000 {what} in the kernel's log, CPU");
        row_under(&what, Duration::from_secs(1), used);
        row(
            "The same, growth of resident memory",
            "under 1 MiB",
            format!("{growth:.1} MiB"),
            growth < 1.0,
        );
    }
}

pub fn measure(machines: &Machines) {
    let mut node = machines.node(P5);
    node.configure("health.repeats = 0");
    let log = File::create(node.path("root/dev/kmsg")).unwrap();
    let agent = node.serve();
    let address = node.device("gpu0")["pci"].as_str().unwrap().to_owned();
    let mut bench = Bench {
        subscriber: Subscriber::connect(&node),
        node,
        log,
        sequence: 0,
        gpu: address.trim_end_matches(".0").to_owned(),
    };

    let mut slowest = Duration::ZERO;
    for _ in 0..40 {
        thread::sleep(Duration::from_millis(100));
        slowest = slowest.max(bench.break_gpu());
    }
    row_under(
        "A kernel line withdraws a device, slowest of 40",
        Duration::from_millis(100),
        slowest,
    );

    let unrelated = "audit: type=1400 audit(1.2:3): apparmor=\"DENIED\" operation=\"open\" pid=7";
    bench.measure_flood(agent.pid(), "unrelated lines", unrelated);
    let error = format!("NVRM: Xid (PCI:{}): 13, pid=7, name=a, error", bench.gpu);
    bench.measure_flood(agent.pid(), "errors of one program", &error);
}
