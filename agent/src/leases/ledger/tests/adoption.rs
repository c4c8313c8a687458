//! Taking over a user's own ledger.

use devagent_catalog::Owner;
use serde_json::json;

use crate::base::failure::Code;
use crate::leases::ledger::adopt::Occasion;
use crate::leases::ledger::tests::bench::{Bench, gang_rank};
use crate::protocol::limits::FOREVER;

#[test]
fn a_users_own_record_is_taken_over_once_and_within_bounds() {
    let mut own = Bench::of_other_user();
    own.take(json!({"request": ["gpu0-1"], "ttl_seconds": 1e18}))
        .unwrap();

    let mut bench = Bench::new();
    bench.inventory.devices[1].policy.owner = Owner::Kubernetes;
    bench.adopt(&own, Occasion::Start);
    let adopted = bench.ledger.live("101").unwrap();
    assert_eq!(adopted.uid, 5);
    assert_eq!(adopted.holds.len(), 1);
    assert_eq!(adopted.deadline, Some(FOREVER));

    bench.end("101");
    bench.adopt(&own, Occasion::Start);
    assert!(bench.ledger.leases.is_empty());
}

#[test]
fn a_hand_over_makes_no_second_holder_and_opens_nothing() {
    let mut other = Bench::of_other_user();
    other
        .take(json!({"request": ["gpu0", "gpu2"], "pid": 7}))
        .unwrap();
    other
        .take(json!({"request": ["gpu1"], "shared": true}))
        .unwrap();

    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu0-1"]})).unwrap();
    assert_eq!(bench.adopt(&other, Occasion::HandOver), "gpu0 gpu1");
    assert_eq!(bench.allowed_users(), [[1000], [1000], [5]]);
    assert!(bench.ledger.knows("102") && bench.ledger.live("102").is_none());

    // The process that was given gpu0 may still be using it.
    bench.end("1");
    assert_eq!(bench.take(json!({"request": ["gpu0"]})), Err(Code::Busy));
    bench.dead.push(7);
    bench.reap();
    assert_eq!(
        bench.take(json!({"request": ["gpu0-2"]})).unwrap(),
        "gpu0 gpu1 gpu2"
    );
}

#[test]
fn a_hand_over_keeps_a_gangs_reservations() {
    let mut other = Bench::of_other_user();
    other.take(gang_rank("gpu:2", 2, 4)).unwrap();

    let mut bench = Bench::new();
    bench.adopt(&other, Occasion::HandOver);
    assert_eq!(bench.take(json!({"request": ["gpu"]})), Err(Code::Busy));

    bench.uid = other.uid;
    let granted = [0, 1, 3].map(|rank| bench.take(gang_rank("gpu:2", rank, 4)).unwrap());
    assert_eq!(granted, ["gpu0 gpu1", "gpu2 gpu3", "gpu6 gpu7"]);
}
