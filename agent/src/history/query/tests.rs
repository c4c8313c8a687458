//! What a search finds in the files that the log has written.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use itertools::Itertools;
use serde_json::{Value, json};

use crate::base::failure::{Code, Result};
use crate::base::testing::inventory_of;
use crate::history::class::Class;
use crate::history::log::{self, Log};
use crate::history::query::Reader;
use crate::history::segments;
use crate::protocol::history::{HistoryQuery, Record, RecordKind};
use crate::protocol::privacy::Viewer;

/// The beginning of a job whose id is the minute at which it began.
fn record(minute: u32, id: &str, name: &str, uid: u32) -> Record {
    let holder = json!({
        "type": "job",
        "id": minute.to_string(),
        "uid": uid,
        "user": format!("user{uid}"),
        "shared": false,
        "since": null,
    });
    let record = json!({
        "time": format!("2026-01-02T03:{:02}:00Z", minute % 60),
        "type": "held",
        "devices": [id],
        "names": [name],
        "holders": [holder],
    });
    serde_json::from_value(record).unwrap()
}

fn records_of(kind: RecordKind, minutes: Range<u32>) -> Vec<Record> {
    minutes
        .map(|minute| Record {
            kind,
            ..record(minute, "a", "a", 0)
        })
        .collect()
}

/// Writes records as a newly started agent does.
fn write(folder: &Path, mut records: Vec<Record>, bound: u64) {
    Log::new(folder.to_owned())
        .append(&mut records, bound)
        .unwrap();
}

/// The ids of the jobs that a viewer finds, followed by the warnings.
fn jobs_for(viewer: Viewer, folder: &Path, query: Value) -> Result<String> {
    let query = serde_json::from_value(query).unwrap();
    let reader = Reader::new(folder.to_owned());
    let list = reader.search(&query, &inventory_of("h100"), viewer, &|| false)?;

    let ids = list.events.iter().map(|record| &record.holders[0].id);
    Ok(ids.chain(&list.warnings).join(" "))
}

fn jobs(folder: &Path, query: Value) -> String {
    jobs_for(Viewer::Everything, folder, query).unwrap()
}

fn size(path: &Path) -> u64 {
    if !path.is_dir() {
        return path.metadata().unwrap().len();
    }
    let entries = path.read_dir().unwrap();
    entries.map(|entry| size(&entry.unwrap().path())).sum()
}

#[test]
fn each_filter_finds_its_records_and_devices_that_are_gone() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let records = vec![
        record(1, "gpu-0000-18-00-0", "gpu5", 7),
        record(2, "gpu-0000-ff-00-0-gi1", "gpu9", 70),
        record(3, "neuron-1", "neuron1", 7),
    ];
    write(folder, records, 1 << 20);

    for (query, expected) in [
        (json!({}), "1 2 3"),
        (json!({"select": "gpu0"}), "1"),
        (json!({"select": "gpu9,neuron"}), "2 3"),
        (json!({"select": "FF:00.0"}), "2"),
        (json!({"select": "gpu"}), "1 2"),
        (json!({"user": "7"}), "1 3"),
        (json!({"user": "user70"}), "2"),
        (json!({"job": "3"}), "3"),
        (json!({"since": "2026-01-02T03:02:00Z"}), "2 3"),
        (
            json!({"until": "2026-01-02T04:02:00+01:00", "limit": 1}),
            "2",
        ),
    ] {
        assert_eq!(jobs(folder, query.clone()), expected, "{query}");
    }

    let own = jobs_for(Viewer::WithoutCommands(70), folder, json!({}));
    assert_eq!(own.unwrap(), "2");
    let unknown = jobs_for(Viewer::Everything, folder, json!({"select": "gpu77"}));
    assert_eq!(unknown.unwrap_err().code, Code::Usage);
}

#[test]
fn the_files_keep_to_their_bound_and_a_crash_costs_one_record() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    write(folder, records_of(RecordKind::Held, 0..300), 20_000);
    let last = segments::list(folder).unwrap().pop().unwrap();
    let mut file = File::options().append(true).open(last.path).unwrap();
    file.write_all(b"{\"time\":\"20").unwrap();

    write(folder, records_of(RecordKind::Held, 300..301), 20_000);
    assert!(size(folder) <= 20_000);

    let found = jobs(folder, json!({}));
    assert!(found.contains("298 299 300 "), "{found}");
    assert!(found.ends_with("has 1 damaged line"), "{found}");
    assert!(!found.starts_with("0 "), "{found}");
}

#[test]
fn no_class_pushes_another_off_the_disk() {
    fn append(log: &mut Log, folder: &Path, kind: RecordKind, minutes: Range<u32>) {
        log.append(&mut records_of(kind, minutes), 100_000).unwrap();
        assert!(size(folder) <= 100_000);
    }

    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let mut log = Log::new(folder.to_owned());
    append(&mut log, folder, RecordKind::Cordoned, 1..2);
    append(&mut log, folder, RecordKind::Fault, 2..3);
    append(&mut log, folder, RecordKind::Uncordoned, 3..4);
    for kind in [RecordKind::Held, RecordKind::Notice, RecordKind::Trespass] {
        append(&mut log, folder, kind, 1000..1600);
    }
    let all_three = json!({"type": "cordoned,Fault, uncordoned"});
    assert_eq!(jobs(folder, all_three), "1 2 3");
    let newest_two = json!({"type": "cordoned,fault,uncordoned", "limit": 2});
    assert_eq!(jobs(folder, newest_two), "2 3");

    let acts = json!({"type": "cordoned,uncordoned"});
    append(&mut log, folder, RecordKind::Fault, 2000..2600);
    assert_eq!(jobs(folder, acts.clone()), "1 3");

    log.keep_within(50_000).unwrap();
    assert!(size(folder) <= 50_000);
    assert_eq!(jobs(folder, acts), "1 3");

    log.keep_within(0).unwrap();
    assert_eq!(size(folder), 0);
}

#[test]
fn a_record_that_a_kill_left_in_two_places_is_given_once() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    for place in [folder, &log::kept_folder(folder, Class::Faults)] {
        write(place, records_of(RecordKind::Fault, 1..3), 1 << 20);
    }

    assert_eq!(jobs(folder, json!({})), "1 2");
}

#[test]
fn holds_do_not_push_a_fault_out_of_the_default_answer() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    let mut records = records_of(RecordKind::Fault, 0..1);
    records.extend(records_of(RecordKind::Held, 1..12_003));
    write(folder, records, 8 << 20);

    let reader = Reader::new(folder.to_owned());
    let query = HistoryQuery::default();
    // The second search skips the segments in which the first found only holds.
    for _ in 0..2 {
        let list = reader
            .search(&query, &inventory_of("h100"), Viewer::Everything, &|| false)
            .unwrap();
        assert_eq!(list.events.len(), 10_001);
        assert_eq!(list.events[0].kind, RecordKind::Fault);
        assert_eq!(list.events[1].holders[0].id, "2003");
        assert!(list.truncated);
        assert_eq!(list.omitted_until, Some(record(2002, "a", "a", 0).time));
    }
    assert_eq!(jobs(folder, json!({"limit": 2})), "12001 12002");
}

#[test]
fn a_search_ends_once_it_is_abandoned() {
    let temporary = tempfile::tempdir().unwrap();
    let folder = temporary.path();
    write(folder, records_of(RecordKind::Held, 0..300), 100_000);
    assert!(segments::list(folder).unwrap().len() > 2);

    let calls = Cell::new(0);
    let reader = Reader::new(folder.to_owned());
    let query = HistoryQuery::default();
    let result = reader.search(&query, &inventory_of("h100"), Viewer::Everything, &|| {
        calls.set(calls.get() + 1);
        calls.get() == 2
    });
    assert!(result.is_err());
    assert_eq!(calls.get(), 2);
}

#[test]
fn a_replay_gives_what_follows_a_position() {
    let temporary = tempfile::tempdir().unwrap();
    let mut log = Log::new(temporary.path().to_owned());
    log.append(&mut records_of(RecordKind::Held, 0..70), 100_000)
        .unwrap();
    let middle = log.end().unwrap();
    log.append(&mut records_of(RecordKind::Held, 70..200), 100_000)
        .unwrap();
    let end = log.end().unwrap();

    for (start, expected) in [(Some(middle), 70..200), (None, 0..200), (Some(end), 0..0)] {
        let mut records = Vec::new();
        log.replay(start, |record| records.push(record)).unwrap();
        assert_eq!(records, records_of(RecordKind::Held, expected));
    }
}
