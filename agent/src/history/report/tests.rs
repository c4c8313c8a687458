use devagent_catalog::{Holder, HolderKind};

use super::*;
use crate::base::testing::inventory_of;
use crate::base::time::Moment;
use crate::history::device_facts::DeviceFacts;
use crate::protocol::job_report::{JobFault, Slowed, Sums};

/// 100 s of the job 7 of uid 5 on n1, on GPUs that are this busy and use half of their memory.
fn part(start: u64, loads: &[f64]) -> JobPart {
    let mut holder = Holder::new(HolderKind::Job, "7".to_owned());
    holder.uid = Some(5);
    let [start, end] = [start, start + 100].map(|seconds| Moment::at(seconds).time);
    let mut part = JobPart::of_holder(&holder, "n1".to_owned(), start, end);

    let inventory = inventory_of("h100");
    for (device, busy) in inventory.devices.iter().zip(loads) {
        let mut device = DeviceFacts::of(&inventory).new_part(&device.id);
        device.add_sums(Sums {
            busy_seconds: 100.0 * busy,
            idle_seconds: 100.0 * (1.0 - busy),
            ..Sums::default()
        });
        device.readings = 20;
        device.peak_memory_bytes = Some(40 << 30);
        device.mean_clock_mhz = Some(1900.0);
        device.slowed = Some(slowed(0.0));
        part.devices.push(device);
    }
    part
}

fn slowed(seconds: f64) -> Slowed {
    Slowed {
        watched_seconds: 100.0,
        seconds,
        reasons: BTreeMap::from([("thermal".to_owned(), seconds)]),
    }
}

fn remarks(loads: &[f64], edit: impl FnOnce(&mut JobPart)) -> String {
    let mut part = part(0, loads);
    edit(&mut part);
    join("7", vec![part], None).unwrap().remarks.join(" ")
}

#[test]
fn a_device_is_called_unused_only_if_it_was_watched() {
    assert_eq!(remarks(&[0.9, 0.9], |_| ()), "");
    assert_eq!(
        remarks(&[0.9, 0.0, 0.0], |_| ()),
        "gpu1, gpu2 were never used."
    );
    assert_eq!(remarks(&[0.0], |part| part.devices[0].readings = 2), "");
    assert_eq!(
        remarks(&[0.0], |part| part.devices[0].sums.unknown_seconds = 50.0),
        ""
    );
}

#[test]
fn a_device_is_slow_only_beside_faster_fellows() {
    assert_eq!(
        remarks(&[0.9, 0.9], |part| part.devices[1].slowed =
            Some(slowed(60.0))),
        "gpu1 was slower than the others: it was slowed for 60% of the time (thermal)."
    );
    assert_eq!(
        remarks(&[0.9; 3], |part| part.devices[0].mean_clock_mhz =
            Some(1200.0)),
        "gpu0 was slower than the others: it ran at 1200 MHz, against their 1900."
    );
    assert_eq!(
        remarks(&[0.1, 0.9], |part| part.devices[0].mean_clock_mhz =
            Some(400.0)),
        ""
    );
    let all_slowed = remarks(&[0.9, 0.9], |part| {
        for device in &mut part.devices {
            device.slowed = Some(slowed(60.0));
        }
    });
    assert_eq!(all_slowed, "");
}

#[test]
fn a_smaller_device_needs_little_memory_and_little_load() {
    let shrink = |part: &mut JobPart| part.devices[0].peak_memory_bytes = Some(4 << 30);
    assert!(remarks(&[0.2], shrink).starts_with("It would fit a smaller device"));
    assert_eq!(remarks(&[0.9], shrink), "");
    assert_eq!(remarks(&[0.2, 0.2], shrink), "");
}

#[test]
fn of_four_remarks_the_gravest_three_are_made() {
    let mut part = part(0, &[0.2, 0.2, 0.0]);
    for device in &mut part.devices {
        device.peak_memory_bytes = Some(1 << 30);
    }
    part.devices[1].slowed = Some(slowed(60.0));
    part.devices[0].faults.push(JobFault {
        code: "xid-79".to_owned(),
        reason: "XID 79".to_owned(),
        since: part.end,
    });

    let remarks = join("7", vec![part], None).unwrap().remarks;
    assert_eq!(
        remarks[..2],
        ["gpu0 had a hardware fault: XID 79.", "gpu2 was never used."]
    );
    assert_eq!(remarks.len(), 3);
}

#[test]
fn nodes_and_runs_are_joined_and_repeats_and_strangers_are_not() {
    let first = part(0, &[0.9]);
    let mut early_state = part(0, &[0.1]);
    early_state.running = true;
    let mut other_node = part(10, &[0.0]);
    other_node.node = "n2".to_owned();
    let mut second_run = part(1000, &[0.5]);
    second_run.run = 1;
    let mut stranger = part(5, &[1.0, 1.0]);
    (stranger.uid, stranger.lease) = (Some(6), Some("1f".to_owned()));

    let parts = vec![
        early_state,
        second_run,
        stranger,
        first.clone(),
        other_node,
        first,
    ];
    let report = join("7", parts, Some(6)).unwrap();
    let lines = report
        .devices
        .iter()
        .map(|device| (device.run, device.node.as_str(), device.mean_busy));
    assert_eq!(
        lines.collect_vec(),
        [
            (0, "n1", Some(0.9)),
            (0, "n2", Some(0.0)),
            (1, "n1", Some(0.5))
        ]
    );
    assert_eq!((report.seconds, report.running), (210.0, false));
    assert_eq!(report.remarks, ["gpu0 on n2 in run 0 was never used."]);
}

#[test]
fn two_ranks_that_share_a_device_add_up_to_it() {
    let ranks = ["a", "b"].map(|lease| {
        let mut part = part(0, &[0.8]);
        part.lease = Some(lease.to_owned());
        part.devices[0].sums = part.devices[0].sums.scaled(0.5);
        part.devices[0].peak_memory_bytes = Some(10);
        part
    });

    let device = join("7", ranks.into(), None).unwrap().devices.remove(0);
    assert_eq!((device.mean_busy, device.held_seconds), (Some(0.8), 100.0));
    assert_eq!(device.peak_memory_bytes, Some(20));
    assert_eq!(device.busy_over_time, [Some(0.8); 16]);
}
