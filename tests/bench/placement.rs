//! Placement alone, in this process.

use std::hint::black_box;
use std::time::Duration;

use devagent_catalog::place::{self, Offer, PlacementOptions, Units};
use devagent_catalog::{Inventory, Request, Root, demo};
use itertools::Itertools;

use crate::machines::{LARGE, Machines, P5, TRN2};
use crate::report::row_under;
use crate::timing::{percentile, time_repeatedly};

pub fn measure(machines: &Machines) {
    let small_machines = [
        scan_demo("mi300x-cpx"),
        scan_demo("h100"),
        scan_demo("gaudi2"),
        scan_machine(machines, TRN2),
        scan_machine(machines, P5),
    ];
    let mut slowest = Duration::ZERO;
    for mut inventory in small_machines {
        inventory.devices.retain(|device| !device.is_nic());
        slowest = slowest.max(slowest_request(&inventory));
    }
    row_under(
        "Placement on up to 16 accelerators, slowest count",
        Duration::from_micros(200),
        slowest,
    );

    let large = scan_machine(machines, LARGE);
    row_under(
        "Placement on `large`, slowest count",
        Duration::from_millis(5),
        slowest_request(&large),
    );
}

fn scan_demo(name: &str) -> Inventory {
    devagent_catalog::scan(&demo::tree(name).unwrap().into(), None)
}

fn scan_machine(machines: &Machines, name: &str) -> Inventory {
    let node = machines.node(name);
    let root = Root::open(&node.path("root")).unwrap();
    devagent_catalog::scan(&root, None)
}

/// Returns the median time of the slowest request. Every count of every kind is tried, on an idle
/// node and on one that has every third device taken.
fn slowest_request(inventory: &Inventory) -> Duration {
    let idle = inventory
        .devices
        .iter()
        .map(|device| Offer::idle(Units::all(device)))
        .collect_vec();
    let mut fragmented = idle.clone();
    for offer in fragmented.iter_mut().step_by(3) {
        offer.free = Units::NONE;
    }

    let mut slowest = Duration::ZERO;
    for (kind, total) in inventory.devices.iter().counts_by(|device| device.kind) {
        for count in 1..=total {
            let request = Request::for_count(kind, count.try_into().unwrap(), false);
            slowest = slowest.max(median_time(inventory, &idle, &request));
            slowest = slowest.max(median_time(inventory, &fragmented, &request));
        }
    }
    slowest
}

fn median_time(inventory: &Inventory, offers: &[Offer], request: &Request) -> Duration {
    let times = time_repeatedly(15, || {
        let placement = place::place(inventory, offers, request, PlacementOptions::default());
        drop(black_box(placement));
    });
    percentile(times, 50)
}
