//! The queue.

use serde_json::json;

use crate::base::failure::Code;
use crate::base::time::Moment;
use crate::leases::ledger::state::Ledger;
use crate::leases::ledger::tests::bench::Bench;

/// The tickets in their order, each with whether its waiter is stuck.
fn queue_of(ledger: &Ledger) -> Vec<(&str, bool)> {
    ledger
        .queue
        .from(0)
        .map(|waiter| (waiter.ticket.as_str(), ledger.is_stuck(waiter)))
        .collect()
}

#[test]
fn a_waiter_behind_its_own_jobs_lease_holds_up_only_that_job() {
    let mut bench = Bench::new();
    bench
        .take(json!({"request": ["gpu0"], "job": "pbs:1"}))
        .unwrap();
    bench.wait(
        "w",
        json!({"request": ["gpu0-1"], "job": "pbs:1", "pid": 7}),
    );
    assert_eq!(
        bench.take(json!({"request": ["gpu1"], "job": "pbs:1"})),
        Err(Code::Busy)
    );
    assert_eq!(
        bench
            .take(json!({"request": ["gpu1"], "job": "pbs:2"}))
            .unwrap(),
        "gpu1"
    );
}

#[test]
fn a_waiter_keeps_its_place_over_a_restart_but_not_for_ever() {
    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu0"]})).unwrap();
    for ticket in ["first", "second", "third"] {
        bench.wait(ticket, json!({"request": ["gpu:8"]}));
    }

    drop(bench.ledger.await_waiters(Moment::at(0), &|_| true));
    for ticket in ["third", "second"] {
        bench.wait(ticket, json!({"request": ["gpu:8"]}));
    }
    assert_eq!(
        queue_of(&bench.ledger),
        [("first", false), ("second", true), ("third", true)]
    );

    bench.seconds = 10;
    bench.reap();
    assert_eq!(
        queue_of(&bench.ledger),
        [("second", false), ("third", true)]
    );
}
