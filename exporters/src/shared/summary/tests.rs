use devagent_catalog::Health;
use devagent_catalog::fleet::{Report, compare};
use itertools::Itertools;
use proptest::prelude::*;

use super::read::MAX_DEVICES;
use super::*;
use crate::testing::{inventory_of, seeded};

#[test]
fn summaries_compare_as_reports_do() {
    let mut inventories = vec![inventory_of("h100"); 5];
    inventories[1].devices[3].vitals.pcie[0].width = 4;
    inventories[2].devices[9].set_health(Health::unhealthy("port 1; \"DOWN\", 100% + é", ""));
    let reports = inventories.iter().map(Report::of).collect_vec();
    let decoded = reports
        .iter()
        .map(|report| decode(&encode(report)).unwrap())
        .collect_vec();

    let whole = compare(&reports);
    let brief = compare(&decoded);
    assert_eq!(brief.groups[0].summary, whole.groups[0].summary);
    assert_eq!(brief.differences[0].device, whole.differences[0].device);
    assert_eq!(brief.differences.len(), whole.differences.len());
    assert_eq!(brief.faults[0].reason, whole.faults[0].reason);
}

#[test]
fn any_node_fits_and_no_text_is_a_danger() {
    let usual = inventory_of("lab");
    let any_reasons = prop::collection::vec(".{0,200}", 0..12);
    let any_junk = "1,a,,(;[sdu](,[0-9a%/=]{0,5}){0,7}){0,5}";
    proptest!(seeded(), |(reasons in any_reasons, junk in any_junk)| {
        let mut inventory = usual.clone();
        for (device, reason) in inventory.devices.iter_mut().zip(reasons) {
            device.set_health(Health::unhealthy(reason, ""));
        }

        let text = encode(&Report::of(&inventory));
        prop_assert!(text.len() <= LIMIT, "{text}");
        prop_assert!(!text.contains([' ', '"', '\\', '\'', '|']), "{text}");
        prop_assert!(decode(&text).is_ok(), "{text}");

        if let Ok(report) = decode(&junk) {
            prop_assert!(report.devices.len() <= 2 * MAX_DEVICES);
        }
    });
}
