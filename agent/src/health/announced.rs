//! Turns what drivers announce into faults, warnings and notices.

use devagent_catalog::{
    Announcement, Device, DeviceId, Fault, HealthState, Inventory, Remedy, Subject, Verdict,
};
use itertools::Itertools;

use crate::base::time::Moment;
use crate::health::card::{by_card, card_of, reading_of_card};
use crate::health::past::is_failure;
use crate::health::record::CLEARS_WHEN_QUIET;
use crate::health::round::Round;
use crate::health::saved::SavedHealth;
use crate::protocol::events::Event;

/// What an announcement has done.
#[derive(Default)]
pub(super) struct Effects {
    pub notices: Vec<Event>,
    /// The cards and partitions whose wait for a recovery starts again.
    pub disturbed: Vec<DeviceId>,
}

/// Takes the pending announcements, but for those that need a probe's first answer.
pub(super) fn apply_pending(
    saved: &mut SavedHealth,
    inventory: &Inventory,
    round: Round<'_>,
) -> Effects {
    let mut effects = Effects::default();
    for announcement in std::mem::take(&mut saved.pending) {
        // A recovery must not overtake its fault.
        let is_behind = saved
            .pending
            .iter()
            .any(|other| other.code == announcement.code)
            && announcement.verdict == Verdict::Recovered;
        if round.is_settling && (needs_probe(&announcement) || is_behind) {
            saved.pending.push(announcement);
        } else {
            apply(saved, announcement, inventory, round, &mut effects);
        }
    }
    effects
}

fn needs_probe(announcement: &Announcement) -> bool {
    announcement.subject == Subject::SwitchedGpus
        || matches!(announcement.verdict, Verdict::IfConfirmed(_))
}

fn apply(
    saved: &mut SavedHealth,
    announcement: Announcement,
    inventory: &Inventory,
    round: Round<'_>,
    effects: &mut Effects,
) {
    let mut noticed = Vec::new();
    for (card, devices) in by_card(announcement.subject.devices(inventory)) {
        let verdict = verdict_for_card(saved, &announcement, &card, &devices, round);
        if verdict == Verdict::Notice {
            noticed.extend(devices.iter().map(|device| device.id.clone()));
            continue;
        }

        if verdict == Verdict::Recovered {
            saved
                .cards
                .past_mut(&card)
                .note_recovered(&announcement.code);
        }
        for id in records_for(announcement.subject, &devices) {
            let record = saved.records.entry(id.clone()).or_default();
            if let Some(fault) = fault_of(&announcement, verdict, round.now) {
                record.add_announced(fault);
                effects.disturbed.push(id);
            } else if let Verdict::Warning(code) = verdict {
                record.add_warning(code, announcement.reason.clone(), round.now);
            } else {
                record.note_recovered(&announcement.code);
            }
        }
    }

    if !noticed.is_empty() {
        effects.notices.push(Event::Notice {
            devices: noticed,
            announcement,
        });
    }
}

/// Settles a verdict that depends on the card's state or its past.
fn verdict_for_card(
    saved: &mut SavedHealth,
    announcement: &Announcement,
    card: &DeviceId,
    devices: &[&Device],
    round: Round<'_>,
) -> Verdict {
    let (remedy, is_fault) = match announcement.verdict {
        Verdict::IfConfirmed(remedy) => (remedy, confirms(saved, card, devices)),
        Verdict::Suspect(remedy) => {
            let holders = round.holders(devices);
            let past = saved.cards.past_mut(card);
            (
                remedy,
                past.is_met_by_second_job(&announcement.code, &holders, round.now.time),
            )
        }
        verdict => return verdict,
    };
    if is_fault {
        Verdict::Fault(remedy)
    } else {
        Verdict::Notice
    }
}

/// Whether a card's reading shows a fault of the card itself that nobody has acknowledged. A link
/// that is down, a setting or a driver's update confirms nothing.
fn confirms(saved: &SavedHealth, card: &DeviceId, devices: &[&Device]) -> bool {
    let mut reading = reading_of_card(devices);
    if let Some(record) = saved.records.get(card) {
        reading = record.unacknowledged(&reading);
    }
    reading.state == HealthState::Missing
        || reading
            .faults
            .iter()
            .any(|fault| is_failure(fault) || fault.remedy == Remedy::Replace)
}

/// The partitions that a subject names, or else their card.
fn records_for(subject: Subject, devices: &[&Device]) -> Vec<DeviceId> {
    devices
        .iter()
        .map(|device| match subject {
            Subject::Partition(_, numbering, _) if device.number(numbering).is_some() => {
                device.id.clone()
            }
            _ => card_of(device),
        })
        .dedup()
        .collect()
}

fn fault_of(announcement: &Announcement, verdict: Verdict, now: Moment) -> Option<Fault> {
    let (remedy, clears) = match verdict {
        Verdict::Fault(Remedy::Wait) => (Remedy::Wait, CLEARS_WHEN_QUIET),
        Verdict::Fault(Remedy::Replace) => (Remedy::Replace, "the card is replaced"),
        Verdict::Fault(remedy) => (remedy, "the node reboots"),
        Verdict::Recovering => (Remedy::Wait, "the driver has recovered or the node reboots"),
        _ => return None,
    };

    let mut fault = Fault::new(
        announcement.code.clone(),
        remedy,
        &announcement.reason,
        clears,
    )
    .with_source(announcement.source);
    fault.since = Some(now.time);
    if verdict == Verdict::Fault(Remedy::Wait) {
        return Some(fault);
    }
    Some(fault.latched())
}
