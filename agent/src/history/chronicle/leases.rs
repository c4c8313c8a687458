//! Records the beginnings and ends of leases, so that each lease has one of each even if the agent
//! was killed in between.

use std::collections::HashSet;
use std::time::SystemTime;

use itertools::Itertools;

use crate::history::chronicle::hold::{OpenHold, Origin, key_of};
use crate::history::chronicle::saved::Saved;
use crate::protocol::events::LeaseFacts;
use crate::protocol::history::{EndCause, Record};

pub(super) struct Leases {
    /// Whether the ledger has listed its leases yet. A lease whose end is announced before that has
    /// ended while no agent ran.
    is_aligned: bool,
    /// The cause to record for an open lease that the ledger does not list.
    unlisted_cause: EndCause,
}

impl Leases {
    pub fn new(unlisted_cause: EndCause) -> Self {
        Self {
            is_aligned: false,
            unlisted_cause,
        }
    }

    /// Makes the open leases those of the ledger. Returns the records that a kill has kept from the
    /// disk.
    pub fn align(
        &mut self,
        saved: &mut Saved,
        leases: &[LeaseFacts],
        now: SystemTime,
    ) -> Vec<Record> {
        let listed: HashSet<String> = leases.iter().map(|lease| key_of(&lease.holder)).collect();
        let unlisted = saved
            .holds
            .iter()
            .filter(|(key, hold)| hold.is_lease() && !listed.contains(*key))
            .map(|(key, _)| key.clone())
            .collect_vec();

        // A lease must be known to be inside another before that one ends.
        for lease in leases {
            complete(saved, lease, now);
        }

        let mut records = Vec::new();
        for key in unlisted {
            if let Some(record) = saved.end_hold_as_last_seen(&key, self.unlisted_cause, now) {
                records.push(record);
            }
        }
        for lease in leases {
            if let Some(record) = begin_if_unrecorded(saved, lease, now) {
                records.push(record);
            }
        }

        self.is_aligned = true;
        records
    }

    pub fn end(
        &self,
        saved: &mut Saved,
        lease: LeaseFacts,
        cause: EndCause,
        now: SystemTime,
    ) -> Vec<Record> {
        let mut records = Vec::new();
        if lease.is_reservation {
            return records;
        }
        if let Some(beginning) = begin_if_unrecorded(saved, &lease, now) {
            records.push(beginning);
        }
        complete(saved, &lease, now);

        let key = key_of(&lease.holder);
        let end = if self.is_aligned && cause != EndCause::Rebooted {
            saved.end_hold(&key, cause, now)
        } else {
            saved.end_hold_as_last_seen(&key, cause, now)
        };
        if let Some(mut end) = end {
            end.reason = Some(lease.request);
            records.push(end);
        }
        records
    }
}

/// A reservation gets no record, since nobody has used it.
pub(super) fn begin(
    saved: &mut Saved,
    lease: LeaseFacts,
    time: SystemTime,
    now: SystemTime,
) -> Option<Record> {
    if lease.is_reservation {
        return None;
    }

    let origin = Origin::of(&lease);
    let mut hold = OpenHold::new(lease.holder, lease.devices, time);
    hold.origin = Some(origin);

    let mut record = saved.begin_hold(hold, time, now);
    record.reason = Some(lease.request);
    Some(record)
}

/// Tells a hold that was read from the log what its lease was taken in.
fn complete(saved: &mut Saved, lease: &LeaseFacts, now: SystemTime) {
    let key = key_of(&lease.holder);
    if let Some(hold) = saved.holds.get_mut(&key)
        && hold.origin.is_none()
    {
        hold.origin = Some(Origin::of(lease));
        saved.enter(&key, now);
    }
}

/// Opens a lease whose beginning was not recorded, as of the time when it began.
fn begin_if_unrecorded(saved: &mut Saved, lease: &LeaseFacts, now: SystemTime) -> Option<Record> {
    if saved.holds.contains_key(&key_of(&lease.holder)) {
        return None;
    }

    let began = lease.holder.since.unwrap_or(now).min(now);
    begin(saved, lease.clone(), began, now)
}
