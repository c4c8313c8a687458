//! Limits the number of records that wait in memory while the disk is full.

use std::collections::{HashMap, HashSet};
use std::mem;

use itertools::Itertools;

use crate::history::class::Class;
use crate::protocol::history::{Record, RecordKind};

/// Drops the oldest records of each class that has more than `limit`, and returns how many were
/// dropped.
pub fn shed(records: &mut Vec<Record>, limit: usize) -> usize {
    if records.len() <= limit {
        return 0;
    }

    let excess = excess_indices(records, limit);
    for (index, record) in mem::take(records).into_iter().enumerate() {
        if !excess.contains(&index) {
            records.push(record);
        }
    }
    excess.len()
}

/// Chooses the records to drop. A hold's beginning and end are dropped only together, so that the
/// history is never left with half of a hold.
fn excess_indices(records: &[Record], limit: usize) -> HashSet<usize> {
    let mut counts = records.iter().counts_by(|record| Class::of(record.kind));
    let mut excess = HashSet::new();
    let mut beginnings = HashMap::new();

    for (index, record) in records.iter().enumerate() {
        let count = counts.entry(Class::of(record.kind)).or_default();
        if *count <= limit {
            continue;
        }

        let holder = record
            .holders
            .first()
            .map(|holder| (holder.kind, &holder.id));
        match record.kind {
            RecordKind::Held => {
                beginnings.insert(holder, index);
            }
            RecordKind::Released => {
                if let Some(beginning) = beginnings.remove(&holder) {
                    excess.extend([beginning, index]);
                    *count -= 2;
                }
            }
            _ => {
                excess.insert(index);
                *count -= 1;
            }
        }
    }
    excess
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Makes a record from its type and its holder's id, as in `held a`.
    fn record(text: &str) -> Record {
        let (kind, id) = text.split_once(' ').unwrap();
        let record = json!({
            "time": "2026-01-02T03:04:05Z",
            "type": kind,
            "devices": [],
            "names": [],
            "holders": [{"type": "lease", "id": id, "shared": false, "since": null}],
        });
        serde_json::from_value(record).unwrap()
    }

    #[test]
    fn a_flood_drops_only_its_own_class_and_whole_holds() {
        let waiting = "cordoned a, fault b, released c, held d, held e, released e, held f, \
                       released f, notice g, notice h, notice i, notice j, notice k";
        let mut records = waiting.split(", ").map(record).collect_vec();

        assert_eq!(shed(&mut records, 4), 3);
        let ids = records.iter().map(|record| &record.holders[0].id).join("");
        assert_eq!(ids, "abcdffhijk");
    }
}
