//! The journal under kills and damage.

use proptest::prelude::*;

use super::*;
use crate::base::testing::seeded;

fn read(path: &Path) -> Journal {
    let base = fs::read(path).unwrap();
    let journal = fs::read(journal_path(path)).unwrap();
    Journal::parse(path.to_owned(), &base, &journal).unwrap()
}

/// The entries that the tests have written, without the journal's own.
fn numbers(journal: &Journal) -> BTreeMap<String, u8> {
    let mut numbers = BTreeMap::new();
    for (key, value) in &journal.entries {
        if let Ok(number) = value.get().parse() {
            numbers.insert(key.clone(), number);
        }
    }
    numbers
}

#[test]
fn what_was_written_is_read_after_any_kill() {
    let step = (0..4_u8, prop::option::of(any::<u8>()), 0..6_u8);
    proptest!(seeded(), |(steps in prop::collection::vec(step, 1..20))| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state/test.json");
        let mut journal = Journal::new(path.clone(), Entries::new());
        let mut expected = BTreeMap::new();

        for (key, value, failure) in steps {
            let key = key.to_string();
            journal.write(&Edits::from([(key.clone(), value.as_ref().map(raw))])).unwrap();
            match value {
                Some(value) => expected.insert(key, value),
                None => expected.remove(&key),
            };
            prop_assert_eq!(&numbers(&read(&path)), &expected);

            let lines = fs::read_to_string(journal_path(&path)).unwrap();
            match failure {
                // The process is killed in the middle of a line.
                0 => {
                    let torn = lines + r#"{"0":77, "1":                "#;
                    fs::write(journal_path(&path), torn).unwrap();
                    journal = read(&path);
                }
                // The process is killed between the two files of a fold.
                1 => {
                    journal.fold().unwrap();
                    fs::write(journal_path(&path), lines).unwrap();
                    journal = read(&path);
                }
                // The folder is removed under the running process.
                2 => fs::remove_dir_all(path.parent().unwrap()).unwrap(),
                _ => {}
            }
        }
    });
}

#[test]
fn no_cut_and_no_changed_byte_loses_an_entry_unnoticed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("test.json");
    let mut journal = Journal::new(path.clone(), Entries::from([("0".to_owned(), raw(&10))]));
    for number in 1..4_u8 {
        let edits = Edits::from([(number.to_string(), Some(raw(&number)))]);
        journal.write(&edits).unwrap();
    }

    let files = [
        fs::read(&path).unwrap(),
        fs::read(journal_path(&path)).unwrap(),
    ];
    for (which, content) in files.iter().enumerate() {
        for offset in 0..content.len() {
            let mut cut = files.clone();
            cut[which].truncate(offset);
            let mut changed = files.clone();
            changed[which][offset] ^= 1;

            for [base, lines] in [cut, changed] {
                let parsed = Journal::parse(path.clone(), &base, &lines);
                assert!(parsed.is_err(), "byte {offset} of file {which}");
            }
        }
    }
}

#[test]
fn a_journal_without_a_seal_is_read_and_gets_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("test.json");
    let base = br#"{"journal":"ab","1":1}"#;
    for damaged in [&b""[..], b"\"ac\"\n{\"2\":2}\n"] {
        assert!(Journal::parse(path.clone(), base, damaged).is_err());
    }

    let mut journal = Journal::parse(path.clone(), base, b"\"ab\"\n{\"2\":2}\n").unwrap();
    journal.write(&Edits::new()).unwrap();
    assert_eq!(numbers(&read(&path)).len(), 2);
    assert!(read(&path).files.unwrap().seal.is_some());
}

#[test]
fn the_journal_stays_short() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("test.json");
    let mut journal = Journal::new(path.clone(), Entries::new());
    let edits = Edits::from([("key".to_owned(), Some(raw(&"x".repeat(10_000))))]);
    for _ in 0..100 {
        journal.write(&edits).unwrap();
    }
    assert!(journal_path(&path).metadata().unwrap().len() < MIN_FOLD_LENGTH + 20_000);
}
