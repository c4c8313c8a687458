//! Which records come of events, restarts and changes of the clock.

mod sums;

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::{Holder, HolderKind, Inventory, Verdict};
use itertools::Itertools;
use serde_json::json;

use crate::base::testing::{inventory_of, xid};
use crate::base::time::Moment;
use crate::history::chronicle::{Chronicle, Saved};
use crate::protocol::events::{Event, LeaseFacts};
use crate::protocol::history::{EndCause, HoldUsage, Record};
use crate::protocol::usage::{Interval, Work};

fn started() -> Chronicle {
    let (chronicle, _) = Chronicle::new(Saved::default(), "boot".to_owned(), Moment::at(0));
    chronicle
}

fn started_with_no_leases() -> Chronicle {
    let mut chronicle = started();
    chronicle.follow_clock(Moment::at(0));
    chronicle.align_leases(Vec::new(), Moment::at(0));
    chronicle
}

fn restarted(chronicle: &Chronicle, boot: &str, seconds: u64) -> (Chronicle, Vec<Record>) {
    let saved = serde_json::from_value(json!(chronicle.saved)).unwrap();
    Chronicle::new(saved, boot.to_owned(), Moment::at(seconds))
}

/// A node on which one job has the first two GPUs.
fn with_job() -> Inventory {
    let mut inventory = inventory_of("h100");
    for device in &mut inventory.devices[..2] {
        let job = Holder::new(HolderKind::Job, "7".to_owned());
        device.occupancy.holders.push(job);
    }
    inventory
}

fn published(inventory: &Inventory) -> Event {
    Event::DevicesChanged {
        inventory: Arc::new(inventory.clone()),
        is_settling: false,
    }
}

/// Ten seconds' readings of the first two GPUs.
fn sampled(inventory: &Inventory, busy: [Option<f64>; 2]) -> Event {
    let ids = inventory.devices.iter().map(|device| device.id.clone());
    let readings = busy.map(|busy| Work {
        busy,
        memory_bytes: Some(10),
        joules: Some(100.0),
        ..Work::default()
    });
    Event::Sampled(Interval {
        seconds: 10.0,
        period: Duration::from_secs(10),
        idle_after: None,
        devices: ids.zip(readings).collect(),
    })
}

fn lease(id: &str, since: u64) -> LeaseFacts {
    let mut holder = Holder::new(HolderKind::Lease, id.to_owned());
    holder.since = Some(Moment::at(since).time);
    let devices = vec![inventory_of("h100").devices[0].id.clone()];
    LeaseFacts {
        holder,
        devices,
        request: "gpu0".to_owned(),
        is_reservation: false,
        parent: None,
        scheduler: None,
    }
}

fn ended(id: &str, since: u64, cause: EndCause) -> Event {
    Event::LeaseEnded(lease(id, since), cause)
}

fn describe_kinds(records: &[Record]) -> String {
    records
        .iter()
        .map(|record| format!("{} {}", record.kind, record.names.join(",")))
        .join("; ")
}

fn describe_holds(records: &[Record]) -> String {
    let mut parts = Vec::new();
    for record in records {
        let id = &record.holders[0].id;
        parts.push(match (record.cause, &record.usage) {
            (Some(cause), Some(usage)) => format!("{id} {cause} after {}", usage.seconds),
            _ => format!("{id} held"),
        });
    }
    parts.join("; ")
}

#[test]
fn a_jobs_usage_is_summed_over_a_restart() {
    let busy = with_job();
    let idle = inventory_of("h100");
    let mut chronicle = started();
    let records = chronicle.on_event(published(&busy), Moment::at(5));
    assert_eq!(describe_kinds(&records), "held gpu0,gpu1");
    chronicle.on_event(sampled(&busy, [Some(1.0), None]), Moment::at(10));

    let (mut chronicle, _) = restarted(&chronicle, "boot", 11);
    assert_eq!(chronicle.on_event(published(&idle), Moment::at(11)), []);
    assert_eq!(chronicle.on_event(published(&busy), Moment::at(12)), []);
    chronicle.on_event(sampled(&busy, [Some(0.5), Some(0.0)]), Moment::at(20));

    let end = chronicle
        .on_event(published(&idle), Moment::at(25))
        .remove(0);
    let usage = HoldUsage {
        seconds: 20.0,
        mean_busy: Some(0.357),
        peak_memory_bytes: Some(20),
        energy_joules: Some(400.0),
        nested: false,
    };
    assert_eq!(end.cause, Some(EndCause::Exited));
    assert_eq!(end.usage, Some(usage));
}

#[test]
fn a_job_that_ended_unseen_counts_until_it_was_last_seen() {
    let inventory = with_job();
    let mut chronicle = started();
    chronicle.on_event(published(&inventory), Moment::at(0));
    chronicle.on_event(sampled(&inventory, [None; 2]), Moment::at(10));

    let (_, rebooted) = restarted(&chronicle, "next", 500);
    let (mut same_boot, _) = restarted(&chronicle, "boot", 500);
    let exited = same_boot.on_event(sampled(&inventory, [None; 2]), Moment::at(530));

    for (records, cause) in [(rebooted, EndCause::Rebooted), (exited, EndCause::Exited)] {
        let usage = records[0].usage.as_ref().unwrap();
        assert_eq!(records[0].cause, Some(cause));
        assert_eq!((usage.seconds, usage.mean_busy), (10.0, None));
    }
}

#[test]
fn after_a_kill_each_lease_has_one_beginning_and_one_end() {
    let mut chronicle = started_with_no_leases();
    for id in ["a", "b", "c"] {
        chronicle.on_event(Event::LeaseBegan(lease(id, 1)), Moment::at(1));
    }
    let mut saved = chronicle.saved.clone();
    let written = [
        chronicle.on_event(ended("a", 1, EndCause::Released), Moment::at(2)),
        chronicle.on_event(Event::LeaseBegan(lease("d", 3)), Moment::at(3)),
    ];
    for record in written.concat() {
        saved.replay(record);
    }
    saved.note_leases_alive(Moment::at(3).time);

    // The kill has lost the end of b and the beginnings of e and f. The processes of c and e have
    // exited since.
    let (mut chronicle, _) = Chronicle::new(saved, "boot".to_owned(), Moment::at(100));
    let records = [
        chronicle.on_event(ended("c", 1, EndCause::Exited), Moment::at(100)),
        chronicle.on_event(ended("e", 4, EndCause::Exited), Moment::at(100)),
        chronicle.align_leases(vec![lease("d", 3), lease("f", 4)], Moment::at(100)),
        chronicle.on_event(ended("f", 4, EndCause::Released), Moment::at(104)),
    ];
    assert_eq!(
        describe_holds(&records.concat()),
        "c process exited after 2; e held; e process exited after 0; b ended unseen after 2; \
         f held; f released after 100"
    );
    assert_eq!(records[2][1].time, Moment::at(4).time);
}

#[test]
fn setting_the_clock_changes_no_duration() {
    for wall in [2_815, 17_215] {
        let mut chronicle = started_with_no_leases();
        chronicle.on_event(Event::LeaseBegan(lease("a", 10_000)), Moment::at(10_000));
        let (mut chronicle, _) = restarted(&chronicle, "boot", 10_005);
        chronicle.align_leases(vec![lease("a", 10_000)], Moment::at(10_005));

        let now = Moment {
            time: Moment::at(wall).time,
            ..Moment::at(10_015)
        };
        assert!(chronicle.follow_clock(now));
        assert!(!chronicle.follow_clock(now));
        let records = chronicle.on_event(ended("a", 10_000, EndCause::Released), now);
        assert_eq!(describe_holds(&records), "a released after 15");
    }
}

#[test]
fn notes_do_not_swell_a_devices_record() {
    let mut chronicle = started_with_no_leases();
    for id in 0..64 {
        let mut lease = lease(&id.to_string(), 1);
        lease.holder.note = Some("\u{1}".repeat(256));
        chronicle.on_event(Event::LeaseBegan(lease), Moment::at(1));
    }

    let notice = Event::Notice {
        devices: lease("", 0).devices,
        announcement: xid(31, Verdict::Notice),
    };
    let record = chronicle.on_event(notice, Moment::at(2)).remove(0);
    assert!(!record.holders.is_empty());
    assert!(serde_json::to_vec(&record).unwrap().len() < 17 << 10);
}

#[test]
fn a_notice_names_the_holder_and_is_not_repeated_at_once() {
    let mut inventory = with_job();
    let mut chronicle = started();
    chronicle.on_event(published(&inventory), Moment::at(0));

    let event = Event::Notice {
        devices: vec![inventory.devices[1].id.clone()],
        announcement: xid(13, Verdict::Notice),
    };
    for (seconds, holders) in [(1, Some(1)), (2, None), (11, Some(1))] {
        let record = chronicle.on_event(event.clone(), Moment::at(seconds)).pop();
        assert_eq!(record.map(|record| record.holders.len()), holders);
    }

    inventory.devices.remove(7);
    let records = chronicle.on_event(published(&inventory), Moment::at(12));
    assert_eq!(describe_kinds(&records), "removed gpu7");
}
