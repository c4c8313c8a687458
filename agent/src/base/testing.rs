//! What the unit tests share.

use devagent_catalog::{Announcement, FaultCode, FaultSource, Inventory, Subject, Verdict};
use proptest::test_runner::{Config, RngSeed};

pub fn inventory_of(machine: &str) -> Inventory {
    let root = devagent_catalog::demo::tree(machine).unwrap().into();
    devagent_catalog::scan(&root, None)
}

/// Property tests try the same cases on every run.
pub fn seeded() -> Config {
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// An XID of the first GPU of `h100`.
pub fn xid(xid: u32, verdict: Verdict) -> Announcement {
    Announcement {
        subject: Subject::Card("0000:18:00.0".parse().unwrap()),
        code: FaultCode::Xid(xid),
        source: FaultSource::Kernel,
        reason: format!("XID {xid}"),
        verdict,
    }
}
