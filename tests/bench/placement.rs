//! Placement alone, in this process.

use std::hint::black_box;
use std::time::Duration;

use devagent_catalog::place::{self, Offer, Units, Wish};
use devagent_catalog::{Inventory, Request, Root, demo};
use itertools::Itertools;

use crate::{LARGE, Machines, P5, TRN2, percentile, row_under, time};

/// The median time of the slowest request: any count of a kind, with the node idle or with every third device taken.
fn slowest(inventory: &Inventory) -> Duration {
    let idle = inventory.devices.iter().map(|device| Offer::idle(Units::all(device))).collect_vec();
    let mut ragged = idle.clone();
    ragged.iter_mut().step_by(3).for_each(|offer| offer.free = Units::NONE);
    let counts = inventory.devices.iter().counts_by(|device| device.kind);
    let requests = counts
        .into_iter()
        .flat_map(|(kind, most)| {
            (1..=most).map(move |count| Request::for_count(kind, count.try_into().unwrap(), false))
        })
        .collect_vec();
    let median = |(request, offers): (&Request, &Vec<Offer>)| {
        percentile(
            (0..15)
                .map(|_| time(|| drop(black_box(place::place(inventory, offers, request, Wish::default())))))
                .collect(),
            50,
        )
    };
    requests.iter().cartesian_product([&idle, &ragged]).map(median).max().unwrap()
}

pub fn measure(machines: &Machines) {
    let scan = |name: &str| devagent_catalog::scan(&Root::open(&machines.node(name).path("root")).unwrap(), None);
    let demos =
        ["mi300x-cpx", "h100", "gaudi2"].map(|name| devagent_catalog::scan(&demo::tree(name).unwrap().into(), None));
    let small = demos.into_iter().chain([scan(TRN2), scan(P5)]).map(|mut inventory| {
        inventory.devices.retain(|device| !device.is_nic());
        slowest(&inventory)
    });
    row_under("Placement on up to 16 accelerators, slowest count", Duration::from_micros(200), small.max().unwrap());
    row_under("Placement on `large`, slowest count", Duration::from_millis(5), slowest(&scan(LARGE)));
}
