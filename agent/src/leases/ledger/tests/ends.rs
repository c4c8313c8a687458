//! How leases end, and pass to heirs.

use std::time::Duration;

use serde_json::json;

use crate::base::failure::Code;
use crate::base::process::Process;
use crate::leases::ledger::lease::Heir;
use crate::leases::ledger::tests::bench::{Bench, gang_rank};

fn heir(pid: u32, open_by_seconds: Option<u64>) -> Heir {
    Heir {
        process: Process::made_up(pid),
        open_by: open_by_seconds.map(Duration::from_secs),
    }
}

#[test]
fn every_lease_ends_with_its_cause() {
    let mut bench = Bench::new();
    for mut request in [
        json!({"ttl_seconds": 10}),
        json!({"pid": 7}),
        json!({}),
        json!({}),
    ] {
        request["request"] = json!(["gpu:2"]);
        bench.take(request).unwrap();
    }

    bench.seconds = 9;
    assert_eq!(bench.reap(), [""; 0]);

    bench.seconds = 10;
    bench.dead.push(7);
    assert_eq!(bench.reap(), ["1 expired", "2 process exited"]);

    assert_eq!(bench.end("3"), ["3 released"]);
    assert_eq!(bench.end("3"), [""; 0]);
    assert_eq!(bench.reboot(), ["4 rebooted"]);
}

#[test]
fn a_lease_passes_to_its_container() {
    let mut bench = Bench::new();
    bench
        .take(json!({"request": ["gpu:8"], "pid": 7, "container": true}))
        .unwrap();

    bench.dead.push(7);
    bench.heir = Some(heir(8, None));
    assert_eq!(bench.reap(), [""; 0]);

    bench.dead.push(8);
    bench.heir = None;
    assert_eq!(bench.reap(), ["1 process exited"]);
}

#[test]
fn a_program_in_the_background_keeps_the_lease_until_its_time_is_up_or_it_has_opened_a_device() {
    for (later, ends) in [(heir(9, Some(120)), 1), (heir(8, None), 0)] {
        let mut bench = Bench::new();
        bench.take(json!({"request": ["gpu0"], "pid": 7})).unwrap();
        bench.dead.push(7);
        bench.heir = Some(heir(8, Some(60)));
        assert_eq!(bench.reap(), [""; 0]);

        bench.seconds = 60;
        bench.heir = Some(later);
        assert_eq!(bench.reap().len(), ends);
        assert_eq!(bench.ledger.next_deadline(), None);
    }
}

#[test]
fn an_ended_parent_keeps_only_what_its_children_hold() {
    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu0-1"]})).unwrap();
    assert_eq!(
        bench.take(json!({"request": ["gpu:3"], "parent": "1"})),
        Err(Code::Never)
    );
    assert_eq!(
        bench
            .take(json!({"request": ["gpu"], "parent": "1"}))
            .unwrap(),
        "gpu0"
    );

    assert_eq!(bench.end("1"), ["1 released"]);
    assert_eq!(bench.take(json!({"request": ["gpu0"]})), Err(Code::Busy));
    assert_eq!(bench.take(json!({"request": ["gpu1"]})).unwrap(), "gpu1");
}

#[test]
fn a_gangs_reservations_last_a_minute_or_as_long_as_the_gang() {
    let mut bench = Bench::new();
    bench.take(gang_rank("gpu:4", 0, 2)).unwrap();
    assert_eq!(bench.take(json!({"request": ["gpu"]})), Err(Code::Busy));
    bench.seconds = 60;
    assert_eq!(bench.reap(), ["2 expired"]);

    let mut bench = Bench::new();
    bench.take(gang_rank("gpu:4", 1, 2)).unwrap();
    bench.dead.push(7);
    assert_eq!(bench.reap(), ["2 process exited", "1 unclaimed"]);
}
