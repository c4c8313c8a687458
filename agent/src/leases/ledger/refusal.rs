//! The one line that tells a caller why its devices are busy, and the details that go with it.

use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use devagent_catalog::{DeviceId, Holder, HolderKind, text};
use itertools::Itertools;

use crate::base::failure::{Busy, BusyHolder, Code, Failure};
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::obstacles::Blocker;
use crate::protocol::privacy::HIDDEN_ID;

/// The most holders that the line names, and the most other causes.
const MAX_NAMED: usize = 3;
/// The most holders that the details list.
const MAX_LISTED: usize = 64;
const MAX_NOTE_LENGTH: usize = 40;

impl Availability<'_> {
    /// `shortage` says how many are free, and `wanted` are the devices that the request could use.
    pub fn refuse_as_busy(&self, shortage: String, wanted: &[DeviceId]) -> Failure {
        let context = self.context;
        let mut holders = Vec::new();
        let mut remarks = Vec::new();
        for device in wanted.iter().filter_map(|id| context.inventory.device(id)) {
            let name = device.name.as_str();
            for blocker in self.blockers_on(device) {
                match blocker {
                    Blocker::Lease(lease) => {
                        let ranks = lease.holders_on(&device.id).into();
                        let memory = lease.memory_bytes.map(|size| size.saturating_mul(ranks));
                        add_holder(&mut holders, lease.holder(), memory, name);
                    }
                    Blocker::Holder(holder) => add_holder(&mut holders, holder.clone(), None, name),
                    Blocker::Remark(remark) => remarks.push((remark, name)),
                }
            }
        }
        for BusyHolder { holder, .. } in &mut holders {
            self.show_to_caller(holder);
        }

        let mut parts = vec![shortage];
        parts.extend(describe_holders(&holders, context.now.time));
        parts.extend(describe_remarks(remarks));

        holders.truncate(MAX_LISTED);
        let busy = Busy {
            place: self.place_in_line(wanted),
            holders,
        };
        let line = parts.join("; ") + &busy.describe_place(context.ticket.is_some());
        Failure {
            busy: Some(Box::new(busy)),
            ..Code::Busy.because(text::printable(&line))
        }
    }

    /// Adds the user's name, and takes out what the caller may not see.
    fn show_to_caller(&self, holder: &mut Holder) {
        let viewer = self.context.caller.viewer;
        viewer.hide_in_holders(std::slice::from_mut(holder));
        if holder.user.is_none() {
            holder.user = holder.uid.and_then(self.context.user_name);
        }
    }
}

fn add_holder(
    holders: &mut Vec<BusyHolder>,
    holder: Holder,
    memory_bytes: Option<u64>,
    name: &str,
) {
    let known = holders
        .iter_mut()
        .find(|known| known.holder.kind == holder.kind && known.holder.id == holder.id);
    match known {
        Some(known) => known.names.push(name.to_owned()),
        None => holders.push(BusyHolder {
            holder,
            names: vec![name.to_owned()],
            memory_bytes,
        }),
    }
}

/// `gpu0-3 held by alice for 2 min`, with all of one user's leases together.
fn describe_holders(holders: &[BusyHolder], now: SystemTime) -> Vec<String> {
    let names = holders.iter().map(|one| name_of(&one.holder)).collect_vec();
    let mut groups = Vec::new();
    for who in names.iter().unique() {
        let members = names.iter().zip(holders).filter(|(name, _)| *name == who);
        groups.push((who, members.map(|(_, one)| one).collect_vec()));
    }

    // The count of the others takes the room of one name.
    let named = if groups.len() > MAX_NAMED {
        MAX_NAMED - 1
    } else {
        groups.len()
    };
    let others = groups.split_off(named);

    let mut parts = Vec::new();
    for (who, members) in groups {
        let mut part = format!("{} held by {who}", devices_of(&members));
        if let Some(since) = members.iter().filter_map(|one| one.holder.since).min() {
            let age = now.duration_since(since).unwrap_or_default();
            part += &format!(" for {}", describe_age(age));
        }
        if let Some(bytes) = memory_of(&members) {
            part += &format!(", with {}", ByteSize(bytes));
        }
        if let Ok(Some(note)) = members.iter().map(|one| &one.holder.note).all_equal_value() {
            part += &format!(" ({:?})", shorten(note));
        }
        parts.push(part);
    }
    if !others.is_empty() {
        let members = others.iter().flat_map(|(_, members)| members).copied();
        let devices = devices_of(&members.collect_vec());
        parts.push(format!("{devices} held by {} others", others.len()));
    }
    parts
}

/// A lease goes by its user. A holder that the caller may not see has lost its uid and its id.
fn name_of(holder: &Holder) -> String {
    let user = match (&holder.user, holder.uid) {
        (Some(user), _) => Some(user.clone()),
        (None, Some(uid)) => Some(format!("uid {uid}")),
        (None, None) => None,
    };

    let Holder { kind, id, .. } = holder;
    match user {
        Some(user) if *kind == HolderKind::Lease => user,
        Some(user) => format!("{kind} {id} of {user}"),
        None if *kind == HolderKind::Lease => "another user".to_owned(),
        None if id == HIDDEN_ID => format!("another user's {kind}"),
        None => format!("{kind} {id}"),
    }
}

fn devices_of(holders: &[&BusyHolder]) -> String {
    let names = holders.iter().flat_map(|one| &one.names).unique();
    let sorted = names.sorted_by(|a, b| text::natural(a, b));
    text::folded(sorted.map(String::as_str))
}

/// The memory that these holders have set aside on each device, if they all have the same devices.
fn memory_of(holders: &[&BusyHolder]) -> Option<u64> {
    if !holders.iter().map(|one| &one.names).all_equal() {
        return None;
    }
    let sizes = holders.iter().filter_map(|one| one.memory_bytes);
    sizes.reduce(u64::saturating_add)
}

fn describe_remarks(remarks: Vec<(String, &str)>) -> Vec<String> {
    let grouped = text::by_remark(remarks.into_iter());
    let mut parts = Vec::new();
    for (names, remark) in grouped.iter().take(MAX_NAMED) {
        parts.push(format!("{names} {remark}"));
    }
    if grouped.len() > MAX_NAMED {
        parts.push("and more".to_owned());
    }
    parts
}

fn describe_age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ 0..60 => format!("{seconds} s"),
        seconds @ 60..7200 => format!("{} min", seconds / 60),
        seconds @ 7200..172_800 => format!("{} h", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    }
}

fn shorten(note: &str) -> String {
    match note.char_indices().nth(MAX_NOTE_LENGTH) {
        Some((end, _)) => format!("{}...", &note[..end]),
        None => note.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The parts for leases on gpu0, gpu1 and so on, each given by its user and its age in seconds.
    fn describe(leases: &[(&str, u64)]) -> String {
        let now = SystemTime::now();
        let mut holders = Vec::new();
        for (number, (user, age)) in leases.iter().enumerate() {
            let mut holder = Holder::new(HolderKind::Lease, number.to_string());
            holder.user = Some((*user).to_owned());
            holder.since = Some(now - Duration::from_secs(*age));
            add_holder(&mut holders, holder, None, &format!("gpu{number}"));
        }
        describe_holders(&holders, now).join("; ")
    }

    #[test]
    fn a_users_leases_are_named_once_with_the_age_of_the_oldest() {
        assert_eq!(
            describe(&[("al", 5), ("al", 150), ("al", 9), ("bo", 3 * 86_400)]),
            "gpu0-2 held by al for 2 min; gpu3 held by bo for 3 days"
        );
    }

    #[test]
    fn many_users_are_counted() {
        assert_eq!(
            describe(&[("a", 5), ("b", 7200), ("c", 1), ("d", 1), ("e", 1)]),
            "gpu0 held by a for 5 s; gpu1 held by b for 2 h; gpu2-4 held by 3 others"
        );
    }

    #[test]
    fn a_place_is_an_ordinal() {
        for (place, expected) in [(1, "1st"), (2, "2nd"), (12, "12th"), (23, "23rd")] {
            let holders = Vec::new();
            let remark = Busy { place, holders }.describe_place(true);
            assert_eq!(remark, format!("; you are {expected} in line"));
        }
    }
}
