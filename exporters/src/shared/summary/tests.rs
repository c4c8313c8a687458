use devagent_catalog::fleet::{Report, compare};
use devagent_catalog::{Cordon, Device, Fault, FaultCode, Health, Remedy};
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

fn break_and_cordon(device: &mut Device, xids: &[u32]) {
    for &xid in xids {
        let reason = format!("XID {xid}: a/b = c, of which the driver has a great deal to say");
        device.add_fault(Fault::new(FaultCode::Xid(xid), Remedy::Reset, reason, ""));
    }
    cordon(device, "fan");
}

fn cordon(device: &mut Device, reason: &str) {
    let cordon = Cordon {
        reason: reason.to_owned(),
        by: None,
        since: None,
    };
    device.set_cordon(cordon, "");
}

#[test]
fn several_faults_under_a_cordon_are_read_back() {
    let mut inventory = inventory_of("h100");
    break_and_cordon(&mut inventory.devices[3], &[48, 119]);
    inventory.devices[9].set_health(Health::unhealthy("down", ""));
    let mut report = Report::of(&inventory);
    report.node = None;

    let decoded = decode(&encode(&report)).unwrap();
    let faults = compare(&[decoded]).faults;
    assert_eq!(faults.len(), 4);
    assert_eq!(faults, compare(&[report]).faults);
}

#[test]
fn where_room_is_short_faults_keep_their_codes_and_plain_cordons_give_way() {
    let mut inventory = inventory_of("h100");
    for (index, device) in inventory.devices.iter_mut().enumerate() {
        match index {
            6 => break_and_cordon(device, &[48, 119]),
            7 => break_and_cordon(device, &[62, 120]),
            _ => cordon(device, &format!("{index} is the number of its ticket")),
        }
    }

    let text = encode(&Report::of(&inventory));
    let faults = compare(&[decode(&text).unwrap()]).faults;
    let xids = faults.iter().filter_map(|fault| fault.code.as_ref()?.xid());
    assert!(
        text.len() <= LIMIT && text.contains("more+differs"),
        "{text}"
    );
    assert_eq!(xids.collect_vec(), [48, 119, 62, 120], "{text}");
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

#[test]
fn the_hosts_settings_are_in_a_summary_until_faults_need_the_room() {
    let mut inventory = inventory_of("h100");
    let well = decode(&encode(&Report::of(&inventory))).unwrap();
    assert_eq!(well.machine.facts["kernel"], "6.14.0-37-generic");
    assert_eq!(well.devices[0].facts["nearest_nic"], "PIX");

    let reasons = ["a", "b"].map(|letter| letter.repeat(100));
    for (device, reason) in inventory.devices.iter_mut().zip(&reasons) {
        device.set_health(Health::unhealthy(reason, ""));
    }
    let faulty = decode(&encode(&Report::of(&inventory))).unwrap();
    assert!(faulty.machine.facts.is_empty());
    assert_eq!(faulty.devices[0].reason.as_ref(), Some(&reasons[0]));
}
