//! What the Python package costs, installed from its wheel.

use std::time::Duration;

use devagent_tests::*;

use crate::machines::{Machines, P5};
use crate::report::row_under;
use crate::timing::percentile;

const IMPORTS: usize = 50;

/// Each of these prints times in seconds, one a line.
const IMPORT: &str = "
import time
start = time.perf_counter()
import devagent
print(time.perf_counter() - start)
";
const LEASE: &str = "
import time, devagent
for _ in range(300):
    start = time.perf_counter()
    with devagent.lease('gpu:1'):
        pass
    print(time.perf_counter() - start)
";

pub fn measure(machines: &Machines) {
    let mut node = machines.node(P5);
    if !python(&mut node) {
        return;
    }
    let _agent = node.serve();
    node.write("time_import.py", IMPORT);
    node.write("time_lease.py", LEASE);

    let imports = format!("for _ in $(seq {IMPORTS}); do python time_import.py; done");
    row_under(
        "`import devagent`",
        Duration::from_millis(30),
        median(&node.ok(&imports)),
    );
    row_under(
        "A lease from Python with an agent, taken and released",
        Duration::from_millis(15),
        median(&node.ok("python time_lease.py")),
    );
}

fn median(lines: &str) -> Duration {
    let times = lines
        .lines()
        .map(|line| Duration::from_secs_f64(line.parse().unwrap()));
    percentile(times.collect(), 50)
}
