//! What `fleet` takes for many reports.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::{Duration, Instant};

use devagent_tests::*;

use crate::machines::{Machines, P5};
use crate::report::{ms, row};

/// A Python program that runs `fleet`, and prints its peak memory in KiB.
const RUN_FLEET: &str = "import resource, subprocess; \
                         subprocess.run(['devagent', 'fleet', 'reports'], \
                         stdout=subprocess.DEVNULL, check=True); \
                         print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";

struct Cost {
    time: Duration,
    megabytes: f64,
}

pub fn measure(machines: &Machines) {
    let node = machines.node(P5);
    let template = node.ok("devagent export report --node-name NAME");

    write_reports(&node, &template, 10_000);
    let cost = run_fleet(&node);
    row(
        "`fleet` on 10,000 reports",
        "under 2 s and 200 MB",
        format!("{}, {:.0} MB", ms(cost.time), cost.megabytes),
        cost.time < Duration::from_secs(2) && cost.megabytes < 200.0,
    );

    write_reports(&node, &template, 40_000);
    let ratio = run_fleet(&node).time.div_duration_f64(cost.time);
    row(
        "The same on 40,000",
        "at most 5 times as long",
        format!("{ratio:.1} times"),
        ratio <= 5.0,
    );

    measure_cables(&node);
}

/// The nodes have eight rails, each 32 of them share their leaves, and one in 100 is miscabled.
fn measure_cables(node: &Node) {
    let [cost, larger] = [10_000, 40_000].map(|count| {
        let swapped = Vec::from_iter((1..=count).step_by(100));
        node.write("reports", cabled_reports("h100", count, 32, &swapped));
        run_fleet(node)
    });
    row(
        "`fleet` on 10,000 reports with neighbours",
        "under 3 s and 200 MB",
        format!("{}, {:.0} MB", ms(cost.time), cost.megabytes),
        cost.time < Duration::from_secs(3) && cost.megabytes < 200.0,
    );

    let ratio = larger.time.div_duration_f64(cost.time);
    row(
        "The same on 40,000 with neighbours",
        "at most 5 times as long",
        format!("{ratio:.1} times"),
        ratio <= 5.0,
    );
}

/// Writes the file `reports`, in which every twentieth node has a driver version of its own.
fn write_reports(node: &Node, template: &str, count: usize) {
    let mut file = BufWriter::new(File::create(node.path("reports")).unwrap());
    for number in 0..count {
        let mut report = template.replacen("NAME", &format!("n{number}"), 1);
        if number % 20 == 0 {
            let field = r#""driver_version":""#;
            report = report.replacen(field, &format!("{field}{number}."), 1);
        }
        writeln!(file, "n{number}: {report}").unwrap();
    }
    file.flush().unwrap();
}

fn run_fleet(node: &Node) -> Cost {
    let start = Instant::now();
    let printed = node.ok(&format!("python3 -c \"{RUN_FLEET}\""));
    let time = start.elapsed();

    let kib: f64 = printed.parse().unwrap();
    Cost {
        time,
        megabytes: kib * 1024.0 / 1e6,
    }
}
