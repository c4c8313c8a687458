//! What a request is granted beside other leases.

use devagent_catalog::Vendor;
use serde_json::{Value, json};

use crate::base::failure::Code;
use crate::leases::ledger::change::Change;
use crate::leases::ledger::decide::MAX_NESTING;
use crate::leases::ledger::tests::bench::Bench;

/// A request for so much of gpu0's memory.
fn sized(gib: u64, parent: Option<&str>) -> Value {
    json!({"request": ["gpu0"], "memory_bytes": gib << 30, "parent": parent})
}

#[test]
fn a_gpu_with_leaked_memory_goes_last_and_only_to_a_size_that_fits() {
    let mut bench = Bench::new();
    let gpu = &mut bench.inventory.devices[0];
    gpu.memory_bytes = Some(80 << 30);
    gpu.vitals.leaked_memory_bytes = Some(70 << 30);

    let shared = json!({"request": ["gpu:7"], "shared": true});
    for _ in 0..2 {
        assert!(!bench.take(shared.clone()).unwrap().contains("gpu0"));
    }
    assert_eq!(bench.take(sized(11, None)), Err(Code::Busy));
    assert_eq!(bench.take(sized(6, None)).unwrap(), "gpu0");
    assert_eq!(bench.take(sized(6, None)), Err(Code::Busy));
    assert_eq!(bench.take(sized(6, Some("3"))).unwrap(), "gpu0");
}

#[test]
fn a_gpu_that_admits_one_process_has_one_holder() {
    let mut bench = Bench::new();
    bench.inventory.devices[0].vitals.admits_one_process = true;
    let shared = json!({"request": ["gpu0"], "shared": true});
    assert_eq!(bench.take(shared.clone()).unwrap(), "gpu0");
    assert_eq!(bench.take(shared.clone()), Err(Code::Busy));

    bench.inventory.devices[0].vitals.admits_one_process = false;
    assert_eq!(bench.take(shared).unwrap(), "gpu0");
}

#[test]
fn a_repeated_token_gets_the_same_lease() {
    let mut bench = Bench::new();
    let request = json!({"request": ["gpu:8"], "token": "t"});
    assert_eq!(bench.take(request.clone()), bench.take(request));
    assert_eq!(bench.ledger.leases.iter().count(), 1);

    for mut other in [
        json!({"request": ["rdma"]}),
        json!({"request": ["gpu:8"], "within": []}),
        json!({"request": ["gpu:8"], "pid": 7}),
    ] {
        other["token"] = json!("t");
        assert_eq!(bench.take(other), Err(Code::Usage));
    }
}

#[test]
fn what_a_newer_release_holds_is_not_granted() {
    let mut bench = Bench::new();
    bench
        .take(json!({"request": ["gpu0"], "shared": true}))
        .unwrap();
    let newer = json!(bench.ledger.live("1"))
        .to_string()
        .replace(r#""held""#, r#""parked""#)
        .replace(r#"{"shared":null}"#, r#""timed""#);
    bench
        .ledger
        .apply(Change::lease(serde_json::from_str(&newer).unwrap()));
    bench.inventory.devices[2].vendor = Some(Vendor::Unrecognised);

    let answers =
        ["gpu0", "gpu2"].map(|name| bench.take(json!({"request": [name], "shared": true})));
    assert_eq!(answers, [Err(Code::Busy), Err(Code::Never)]);
}

#[test]
fn leases_nest_only_so_deep() {
    let mut bench = Bench::new();
    for parent in 0..MAX_NESTING {
        bench
            .take(json!({"request": ["gpu0"], "parent": parent.to_string()}))
            .unwrap();
    }

    let deepest = MAX_NESTING.to_string();
    assert_eq!(
        bench.take(json!({"request": ["gpu0"], "parent": deepest})),
        Err(Code::Limit)
    );
    assert_eq!(bench.take(json!({"join": deepest})), Err(Code::Limit));
}

#[test]
fn a_size_counts_against_the_device_through_leases_that_have_none() {
    let mut bench = Bench::new();
    bench.take(sized(40, None)).unwrap();
    bench
        .take(json!({"request": ["gpu0"], "shared": true}))
        .unwrap();
    bench.take(sized(30, Some("2"))).unwrap();
    assert_eq!(bench.take(sized(30, Some("2"))), Err(Code::Busy));
    assert_eq!(bench.take(sized(30, None)), Err(Code::Busy));

    bench
        .take(json!({"request": ["gpu0"], "shared": true, "parent": "1"}))
        .unwrap();
    assert_eq!(bench.take(sized(41, Some("4"))), Err(Code::Never));
    bench.take(sized(40, Some("4"))).unwrap();
    assert_eq!(bench.take(sized(1, Some("1"))), Err(Code::Busy));
}
