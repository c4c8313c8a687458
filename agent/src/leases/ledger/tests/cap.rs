//! The cap on each user's devices.

use itertools::Itertools;
use serde_json::json;

use crate::base::failure::Code;
use crate::leases::ledger::tests::bench::Bench;

#[test]
fn sharers_fit_on_a_capped_users_own_devices() {
    let mut bench = Bench::with_cap(2);
    let request = json!({"request": ["gpu:1"], "shared": 3});
    let granted = (0..6)
        .map(|_| bench.take(request.clone()).unwrap())
        .counts();
    assert_eq!(granted.into_values().collect_vec(), [3, 3]);
    assert_eq!(bench.take(request), Err(Code::Busy));
    assert_eq!(
        bench.take(json!({"request": ["gpu:3"], "shared": true})),
        Err(Code::Never)
    );

    let gang = json!({
        "request": ["gpu:1"],
        "shared": 3,
        "gang": {"key": "job", "local_rank": 0, "local_size": 6},
    });
    assert!(Bench::with_cap(2).take(gang).is_ok());

    let count = json!({
        "request": ["gpu:1"],
        "memory_bytes": 10_u64 << 30,
        "dry_run": true,
        "count_fits": true,
    });
    assert_eq!(Bench::with_cap(2).decide(count).unwrap().fits, Some(14));
}

#[test]
fn a_capped_waiter_keeps_nothing_from_others_and_a_finished_job_uses_up_nothing() {
    let mut bench = Bench::with_cap(4);
    bench
        .take(json!({"request": ["gpu:4"], "job": "pbs:1"}))
        .unwrap();
    bench
        .take(json!({"request": ["gpu:4"], "job": "pbs:2", "pid": 7}))
        .unwrap();
    bench.uid = 5;
    bench.take(json!({"request": ["gpu:1"]})).unwrap();

    bench.uid = 1000;
    bench.wait("w", json!({"request": ["gpu:4"]}));
    bench.uid = 6;
    assert!(bench.take(json!({"request": ["gpu:3"]})).is_ok());
}
