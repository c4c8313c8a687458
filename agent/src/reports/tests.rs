use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use serde_json::json;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::file::{self, Defect, Report};
use super::layout::MAX_FILES;
use super::spool::Spool;
use super::tally::{By, Question, Tally};
use super::writer::Writer;
use super::{find, removal, reuse, scan, worker};
use crate::base::time::stamp;
use crate::protocol::job_report::JobPart;
use crate::protocol::privacy::Viewer;

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const ALL: Question = Question {
    by: By::User,
    since: None,
    until: None,
};

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000 + seconds)
}

/// Two hours on one GPU, which is busy in the first and idle in the second.
fn part(job: &str, node: &str, start: u64) -> JobPart {
    let device = json!({
        "id": "0000:18:00.0", "name": "gpu0", "model": "H100", "sums": [HOUR, HOUR, 0, 30],
        "series": [[HOUR, 0, 0, 20], [0, HOUR, 0, 10]],
    });
    let part = json!({
        "job": job, "scheduler": "slurm", "uid": 1000, "user": "ada", "node": node,
        "start": stamp(at(start)), "end": stamp(at(start + 2 * HOUR)),
        "slice_seconds": HOUR, "devices": [device],
    });
    serde_json::from_value(part).unwrap()
}

fn with(mut part: JobPart, change: impl FnOnce(&mut JobPart)) -> JobPart {
    change(&mut part);
    part
}

struct Shared(TempDir);

impl Shared {
    fn with(parts: &[JobPart], is_private: bool) -> Self {
        let shared = Self(tempfile::tempdir().unwrap());
        shared.add(parts, is_private);
        shared
    }

    fn add(&self, parts: &[JobPart], is_private: bool) {
        let writer = Writer::open(self.0.path()).unwrap();
        for part in parts {
            let content = file::encode(part).unwrap();
            writer.write(part, content.as_bytes(), is_private).unwrap();
        }
    }

    fn find(&self, id: &str) -> String {
        let found = find::job(self.0.path(), id, Viewer::Everything).unwrap();
        assert_eq!(found.omissions.unreadable, []);
        let names = found
            .parts
            .iter()
            .map(|part| format!("{}@{}", part.job, part.node));
        names.sorted().join(" ")
    }

    fn sum(&self, question: Question) -> Tally {
        let paths = [self.0.path().to_owned(), self.0.path().to_owned()];
        scan::sum(&paths, question, Viewer::Everything).unwrap().0
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(folder).into_iter().map(Result::unwrap);
    let files = entries.filter(|entry| entry.file_type().is_file());
    files.map(|entry| entry.into_path()).collect()
}

#[test]
fn every_cut_and_every_changed_byte_is_noticed() {
    let part = part("7", "n1", 0);
    let whole = file::encode(&part).unwrap().into_bytes();
    assert_eq!(
        Report::verify(&mut whole.clone()).unwrap().part().unwrap(),
        part
    );
    assert!(serde_json::from_slice::<serde_json::Value>(&whole).is_ok());

    for length in 0..whole.len() - 1 {
        let defect = Report::verify(&mut whole[..length].to_vec()).unwrap_err();
        assert!(matches!(defect, Defect::Cut), "{length}: {defect}");

        let mut changed = whole.clone();
        changed[length] ^= 1;
        assert!(Report::verify(&mut changed).is_err(), "{length}");
    }
}

#[test]
fn a_copy_from_windows_reads_and_a_newer_version_is_named() {
    let text = file::encode(&part("7", "n1", 0)).unwrap();
    let copy = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert!(Report::verify(&mut copy.into_bytes()).is_ok());

    let newer = text.replace("\"version\":1", "\"version\":2");
    let defect = Report::verify(&mut newer.into_bytes()).unwrap_err();
    assert!(matches!(defect, Defect::Newer(2)));
}

#[test]
fn a_job_is_found_by_each_of_its_ids() {
    let task = |id: &str, number: &str| {
        with(part(id, "n1", 0), |part| {
            part.number = Some(number.to_owned())
        })
    };
    let parts = [
        part("7", "n1", 0),
        part("7", "n2", 40 * DAY),
        part("70", "n1", 0),
        task("8_1", "9"),
        task("8_10", "8"),
        task("12+1", "13"),
        part("5.server", "n1", 0),
        part("ml/../train", "n1", 0),
    ];

    for is_private in [false, true] {
        let shared = Shared::with(&parts, is_private);
        for (id, expected) in [
            ("7", "7@n1 7@n2"),
            ("8", "8_10@n1 8_1@n1"),
            ("8_1", "8_1@n1"),
            ("9", "8_1@n1"),
            ("12", "12+1@n1"),
            ("13", "12+1@n1"),
            ("5", "5.server@n1"),
            ("5.server", "5.server@n1"),
            ("ml/../train", "ml/../train@n1"),
            ("ml/__/train", ""),
            ("..", ""),
            ("", ""),
        ] {
            assert_eq!(shared.find(id), expected, "{id}");
        }
        assert_eq!(shared.sum(ALL).parts, parts.len());
    }
}

#[test]
fn no_folder_overflows_whatever_the_jobs_are_like() {
    let count = 3 * MAX_FILES + 50;
    let mut parts = Vec::new();
    for number in 0..count {
        parts.push(part("4711", &format!("n{number}"), 0));
    }
    for number in 0..50 {
        let task = part(&format!("14711_{number}"), "n1", 0);
        parts.push(with(task, |part| part.number = Some(format!("2{number}"))));
    }
    let shared = Shared::with(&parts, false);
    // A report that is written again stays where it is.
    shared.add(&parts[count - 1..], false);

    let files = files_in(shared.0.path());
    assert_eq!(files.len(), count + 2 * 50);
    let sizes = files.iter().counts_by(|file| file.parent());
    assert_eq!(sizes.values().max(), Some(&MAX_FILES));

    assert_eq!(shared.find("4711").split(' ').count(), count);
    assert_eq!(shared.find("14711").split(' ').count(), 50);
    assert_eq!(shared.find("14711_49"), "14711_49@n1");
    assert_eq!(shared.find("249"), "14711_49@n1");
}

#[test]
fn a_part_that_crosses_the_time_range_counts_as_it_was_then() {
    let shared = Shared::with(&[part("1", "n1", 0), part("2", "n1", 60 * DAY)], false);
    let hours = |since: Option<u64>, until: Option<u64>| {
        let question = Question {
            since: since.map(at),
            until: until.map(at),
            ..ALL
        };
        let total = shared.sum(question).total();
        (total.busy_hours, total.idle_hours, total.energy_joules)
    };

    assert_eq!(hours(None, None), (2.0, 2.0, Some(60.0)));
    assert_eq!(hours(Some(HOUR / 2), Some(DAY)), (0.5, 1.0, Some(20.0)));
    assert_eq!(
        hours(Some(DAY), Some(60 * DAY + HOUR)),
        (1.0, 0.0, Some(20.0))
    );
    assert_eq!(hours(Some(2 * HOUR), Some(60 * DAY)), (0.0, 0.0, None));
}

#[test]
fn a_user_whose_name_a_node_did_not_know_has_one_row() {
    let mut tally = Tally::new(ALL);
    tally.add(&part("1", "n1", 0));
    tally.add(&with(part("1", "n2", 0), |part| part.user = None));
    tally.add(&with(part("2", "n2", 0), |part| part.devices[0].nic = true));

    let rows = tally.rows();
    assert_eq!(rows.len(), 1);
    assert_eq!((rows[0].name.as_str(), rows[0].held_hours), ("ada", 4.0));
}

#[test]
fn removal_takes_only_old_reports_and_follows_no_link() {
    let recent = with(part("2", "n1", 0), |part| part.end = SystemTime::now());
    let old = with(part("1_1", "n1", 0), |part| {
        part.number = Some("3".to_owned())
    });
    let outside = Shared::with(std::slice::from_ref(&old), false);
    let shared = Shared::with(&[old.clone(), recent], false);
    shared.add(&[old], true);
    let top = shared.0.path();
    fs::write(top.join("2023-11/notes.json"), "{}").unwrap();
    symlink(outside.0.path().join("2023-11"), top.join("2023-10")).unwrap();

    let keep = Duration::from_secs(DAY);
    removal::remove_old(&Writer::open(top).unwrap(), keep).unwrap();

    let left = files_in(top);
    let names = left
        .iter()
        .map(|file| &file.file_name().unwrap().to_str().unwrap()[..4]);
    assert_eq!(names.sorted().join(" "), ".rem 2.n1 note");
    assert_eq!(outside.find("3"), "1_1@n1");
}

#[test]
fn the_spool_keeps_a_report_until_the_folder_has_it() {
    let shared = Shared::with(&[], false);
    let state = tempfile::tempdir().unwrap();
    let mut spool = Spool::new(state.path());
    spool.add(&part("1", "n1", 0)).unwrap();
    fs::write(spool.folder.join("cut.json"), "{").unwrap();

    let absent = shared.0.path().join("absent");
    assert!(
        worker::deliver(&spool.folder, &absent, false)
            .unwrap()
            .is_unfinished
    );
    assert!(!absent.exists());

    let outcome = worker::deliver(&spool.folder, shared.0.path(), false).unwrap();
    assert!(!outcome.is_unfinished);
    assert!(
        outcome
            .trouble
            .unwrap()
            .message
            .contains("cut.json is set aside")
    );
    assert_eq!(shared.find("1"), "1@n1");
    assert_eq!(
        files_in(&spool.folder),
        [spool.folder.join("cut.json.damaged-1")]
    );
}

/// The hours at which the chosen parts start, and whether any other was left out.
fn chosen(parts: &[JobPart], uid: u32) -> (Vec<u64>, bool) {
    let choice = reuse::latest_job(parts.to_vec(), uid);
    let starts = choice
        .parts
        .iter()
        .map(|part| part.start.duration_since(at(0)));
    (
        starts
            .map(|start| start.unwrap().as_secs() / HOUR)
            .collect(),
        choice.other_job_ended.is_some(),
    )
}

#[test]
fn a_reused_id_gives_one_job_and_a_requeued_job_each_run() {
    let first = part("7", "n1", 0);
    let again = part("7", "n1", 10 * HOUR);
    let requeued = with(part("7", "n1", 50 * DAY), |part| part.run = 1);
    let elsewhere = part("7", "n2", 50 * DAY);
    let others = with(again.clone(), |part| part.uid = Some(1001));
    let claimed = with(others.clone(), |part| part.lease = Some("a".to_owned()));
    let unowned = with(part("7", "n2", 0), |part| part.uid = None);

    for (second, uid, starts, has_other) in [
        (&first, 0, vec![0], false),
        (&again, 0, vec![10], true),
        (&requeued, 0, vec![0, 1200], false),
        (&elsewhere, 0, vec![1200], true),
        (&others, 0, vec![10], true),
        (&others, 1000, vec![0], true),
        (&claimed, 0, vec![0], true),
        (&unowned, 0, vec![0, 0], false),
    ] {
        let parts = [first.clone(), second.clone()];
        assert_eq!(chosen(&parts, uid), (starts, has_other), "{second:?}");
    }
}
