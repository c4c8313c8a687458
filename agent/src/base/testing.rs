//! What the unit tests share.

use devagent_catalog::{Fault, FaultCode, Inventory, Remedy};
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

pub fn xid_fault(xid: u32, remedy: Option<Remedy>) -> Fault {
    Fault {
        code: FaultCode::Xid(xid),
        pci: "0000:18:00.0".parse().unwrap(),
        partition: None,
        reason: format!("XID {xid}"),
        remedy,
    }
}
