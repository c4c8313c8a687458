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
