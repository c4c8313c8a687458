//! The ledger as the entries of a [`Journal`]: `lease ID`, `waiter TICKET`, `gang KEY` and so on.
//!
//! This is format version 2. Version 1 was one document with a list for each kind of record.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::{Map, Value, json};

use crate::base::journal::{Edits, Entries, Journal, raw};
use crate::base::versioned::{self, Unreadable};
use crate::leases::ledger::change::Change;
use crate::leases::ledger::lease::Lease;
use crate::leases::ledger::standing::Standing;
use crate::leases::ledger::state::Ledger;

const VERSION: u32 = 2;
const STANDING: &str = "standing";

/// What a ledger's two files hold.
pub(super) struct Stored {
    pub journal: Journal,
    pub ledger: Ledger,
    pub boot: String,
}

/// An empty ledger of this boot.
pub(super) fn empty(path: PathBuf, boot: &str) -> Journal {
    let entries = [
        ("version".to_owned(), raw(&VERSION)),
        ("boot".to_owned(), raw(&boot)),
    ];
    Journal::new(path, Entries::from(entries))
}

/// The edits of the journal by which these changes are saved.
pub(super) fn edits(changes: &[Change]) -> Edits {
    let mut edits = Edits::new();
    for change in changes {
        let (key, value) = match change {
            Change::Lease(id, lease) => (format!("lease {id}"), lease.as_ref().map(raw)),
            Change::Waiter(ticket, waiter) => {
                (format!("waiter {ticket}"), waiter.as_ref().map(raw))
            }
            Change::Gang(key, gang) => (format!("gang {key}"), gang.as_ref().map(raw)),
            Change::Served(key, ranks) => (format!("served {key}"), ranks.as_ref().map(raw)),
            Change::Turns(turns) if turns.is_empty() => ("turns".to_owned(), None),
            Change::Turns(turns) => ("turns".to_owned(), Some(raw(turns))),
            Change::Users(users) => ("users".to_owned(), Some(raw(users))),
            Change::Standing(standing) => (STANDING.to_owned(), Some(raw(standing))),
            Change::Adopted(id) => (format!("adopted {id}"), Some(raw(&true))),
        };
        edits.insert(key, value);
    }
    edits
}

/// The change that an entry stands for. `None` if the entry is of no kind that this release knows.
fn parse_entry(key: &str, json: &str) -> serde_json::Result<Option<Change>> {
    let (kind, name) = key.split_once(' ').unwrap_or((key, ""));
    let name = name.to_owned();
    let change = match kind {
        "lease" => Change::Lease(name, serde_json::from_str(json)?),
        "waiter" => Change::Waiter(name, serde_json::from_str(json)?),
        "gang" => Change::Gang(name, serde_json::from_str(json)?),
        "served" => Change::Served(name, serde_json::from_str(json)?),
        "turns" => Change::Turns(serde_json::from_str(json)?),
        "users" => Change::Users(serde_json::from_str(json)?),
        STANDING => Change::Standing(serde_json::from_str(json)?),
        "adopted" => Change::Adopted(name),
        _ => return Ok(None),
    };
    Ok(Some(change))
}

fn is_lease(key: &str) -> bool {
    key.starts_with("lease ")
}

/// Whether any of these edits concerns other users.
pub(super) fn has_public_edit(edits: &Edits) -> bool {
    edits.keys().any(|key| is_lease(key) || key == STANDING)
}

/// A whole ledger of only the leases and the standing, without what their user may not want others
/// to read. `None` if the user neither holds nor waits.
pub(super) fn public_part(entries: &Entries) -> serde_json::Result<Option<Entries>> {
    let mut public = Entries::new();
    for (key, value) in entries.iter().filter(|(key, _)| is_lease(key)) {
        let lease: Lease = serde_json::from_str(value.get())?;
        if let Some(lease) = lease.public_part() {
            public.insert(key.clone(), raw(&lease));
        }
    }
    let standing = match entries.get(STANDING) {
        Some(standing) => serde_json::from_str(standing.get())?,
        None => Standing::default(),
    };
    if public.is_empty() && standing.leaders.is_empty() {
        return Ok(None);
    }

    for key in ["version", "boot", STANDING] {
        if let Some(value) = entries.get(key) {
            public.insert(key.to_owned(), value.clone());
        }
    }
    Ok(Some(public))
}

/// The boot that a ledger is of, if that much can be read.
pub(super) fn boot_of(base: &[u8]) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Header {
        boot: String,
    }

    let header: Header = serde_json::from_slice(base).ok()?;
    Some(header.boot)
}

/// Reads a ledger from the content of its base file and the lines of its journal.
pub(super) fn decode(path: PathBuf, base: &[u8], lines: &[u8]) -> Result<Stored, Unreadable> {
    let journal = match versioned::version_of(base, VERSION)? {
        VERSION => Journal::parse(path, base, lines)?,
        _ => Journal::new(path, from_version_1(base)?),
    };

    let mut ledger = Ledger::default();
    for (key, value) in journal.entries() {
        if let Some(change) = parse_entry(key, value.get())? {
            ledger.apply(change);
        }
    }

    let boot_json = journal
        .entries()
        .get("boot")
        .map_or("null", |boot| boot.get());
    let boot = serde_json::from_str(boot_json)?;
    Ok(Stored {
        journal,
        ledger,
        boot,
    })
}

fn from_version_1(bytes: &[u8]) -> serde_json::Result<Entries> {
    type Record = Map<String, Value>;

    #[derive(serde::Deserialize)]
    struct Document {
        leases: Vec<Record>,
        queue: Vec<Record>,
        gangs: BTreeMap<String, Record>,
        #[serde(flatten)]
        rest: Record,
    }

    let Document {
        leases,
        queue,
        gangs,
        rest,
    } = serde_json::from_slice(bytes)?;
    let mut entries: Entries = rest
        .iter()
        .map(|(key, value)| (key.clone(), raw(value)))
        .collect();
    entries.insert("version".to_owned(), raw(&VERSION));

    for (kind, name_field, records) in [("lease", "id", leases), ("waiter", "ticket", queue)] {
        for (number, mut record) in records.into_iter().enumerate() {
            record.insert("number".to_owned(), json!(number));
            let name = record
                .get(name_field)
                .and_then(Value::as_str)
                .unwrap_or_default();
            entries.insert(format!("{kind} {name}"), raw(&record));
        }
    }
    for (key, mut gang) in gangs {
        entries.insert(format!("served {key}"), raw(&gang.remove("served")));
        entries.insert(format!("gang {key}"), raw(&gang));
    }
    Ok(entries)
}
