//! What must hold after any sequence of steps.

use std::collections::BTreeSet;

use itertools::Itertools;
use proptest::prelude::*;
use serde_json::json;

use crate::base::testing::{inventory_of, seeded};
use crate::leases::ledger::tests::bench::Bench;

/// Asks for a lease, releases one or lets time pass. `number` serves as a pid, a TTL or a lease's
/// id. Returns the ends that the step has caused.
fn run_step(
    bench: &mut Bench,
    action: u8,
    count: u32,
    number: u32,
    max_holders: Option<u32>,
) -> Vec<String> {
    let terms = [format!("gpu:{count}")];
    let request = match action {
        0 => json!({"request": terms, "pid": number, "shared": max_holders}),
        1 => json!({"request": terms, "ttl_seconds": number, "shared": max_holders}),
        2 => json!({"request": terms, "parent": number.to_string()}),
        3 => return bench.end(&number.to_string()),
        _ => {
            bench.seconds += 1;
            bench.dead.push(number);
            return bench.reap();
        }
    };
    // A refusal is as good an outcome as a grant.
    let _ = bench.take(request);
    Vec::new()
}

/// Leases that have the same parent may be on one device only if each of them allows so many
/// holders.
fn check_no_double_booking(bench: &Bench) -> Result<(), TestCaseError> {
    for device in &bench.inventory.devices {
        let holders = bench
            .ledger
            .leases
            .iter()
            .filter(|lease| lease.hold_on(&device.id).is_some());
        for siblings in holders.into_group_map_by(|lease| &lease.parent).values() {
            let all_allow_it = siblings.iter().all(|lease| {
                lease.sharing.is_shared() && siblings.len() <= lease.sharing.max_holders() as usize
            });
            prop_assert!(siblings.len() == 1 || all_allow_it, "{:?}", siblings);
        }
    }
    Ok(())
}

#[test]
fn no_device_is_granted_twice_and_every_lease_ends_once() {
    let inventory = inventory_of("h100");
    let step = (0..5_u8, 1..4_u32, 1..5_u32, prop::option::of(1..4_u32));
    proptest!(seeded(), |(steps in prop::collection::vec(step, 1..24))| {
        let mut bench = Bench::on(inventory.clone());
        let mut made = BTreeSet::new();
        let mut ended = Vec::new();
        for (action, count, number, max_holders) in steps {
            ended.extend(run_step(&mut bench, action, count, number, max_holders));
            made.extend(bench.ledger.current().map(|lease| lease.id.clone()));
            check_no_double_booking(&bench)?;
        }

        for id in &made {
            ended.extend(bench.end(id));
        }
        prop_assert!(bench.ledger.leases.is_empty(), "{:?}", bench.ledger);
        let ended_ids = ended.iter().filter_map(|line| line.split(' ').next());
        prop_assert_eq!(ended_ids.sorted().collect_vec(), made.iter().collect_vec());
    });
}
