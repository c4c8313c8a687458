//! Turns events, inventories and readings into the history's records. The chronicle keeps the holds
//! that have not ended, with what their devices have done so far. It does no I/O, and is handed the
//! time.

mod devices;
mod hold;
mod idle;
mod jobs;
mod leases;
mod saved;
#[cfg(test)]
mod tests;

use devagent_catalog::Inventory;

use self::devices::DeviceEvents;
use self::jobs::Jobs;
use self::leases::Leases;
pub use self::saved::Saved;
use crate::base::time::Moment;
use crate::protocol::events::{Event, LeaseFacts};
use crate::protocol::history::{EndCause, Record, RecordKind};
use crate::protocol::usage::Interval;

pub struct Chronicle {
    pub saved: Saved,
    leases: Leases,
    jobs: Jobs,
    devices: DeviceEvents,
}

impl Chronicle {
    /// Also returns the ends of the jobs and pods of an earlier boot. The ends of that boot's
    /// leases come from the ledger.
    pub fn new(mut saved: Saved, boot: String, now: Moment) -> (Self, Vec<Record>) {
        let has_rebooted = !saved.boot.is_empty() && saved.boot != boot;
        saved.boot = boot;

        let leases = Leases::new(if has_rebooted {
            EndCause::Rebooted
        } else {
            EndCause::Unseen
        });
        let mut jobs = Jobs::new(&saved, now);
        let mut records = Vec::new();
        if has_rebooted {
            records = jobs.end_unconfirmed(&mut saved, EndCause::Rebooted, now.time);
        }

        let chronicle = Self {
            saved,
            leases,
            jobs,
            devices: DeviceEvents::default(),
        };
        (chronicle, records)
    }

    /// Keeps the open holds' durations as they are if the wall clock has been set, and returns
    /// whether it has. Call this before handing over anything that has happened at `now`.
    pub fn follow_clock(&mut self, now: Moment) -> bool {
        self.saved.follow_clock(now)
    }

    /// Makes the open leases those of the ledger. Returns the records that a kill has kept from the
    /// disk.
    pub fn align_leases(&mut self, leases: Vec<LeaseFacts>, now: Moment) -> Vec<Record> {
        self.leases.align(&mut self.saved, &leases, now.time)
    }

    pub fn on_event(&mut self, event: Event, now: Moment) -> Vec<Record> {
        let saved = &mut self.saved;
        let record = match event {
            Event::LedgerChanged | Event::LedgerCaughtUp | Event::HealthChanged { .. } => None,
            Event::DevicesChanged {
                inventory,
                is_settling,
            } => return self.on_inventory(&inventory, is_settling, now),
            Event::Sampled(interval) => return self.on_interval(&interval, now),
            Event::LeaseBegan(lease) => leases::begin(saved, lease, now.time),
            Event::LeaseEnded(lease, cause) => {
                return self.leases.end(saved, lease, cause, now.time);
            }
            Event::FaultBegan { device, fault, .. } => {
                Some(self.devices.record_fault(saved, device, fault, now.time))
            }
            Event::Recovered(device) => {
                Some(
                    self.devices
                        .record_card(saved, RecordKind::Recovered, device, now.time),
                )
            }
            Event::OperatorActed {
                kind,
                device,
                name,
                reason,
                by,
            } => Some(Record {
                reason,
                by,
                ..self.devices.record_one(saved, kind, device, name, now.time)
            }),
            Event::Tested { device, report, by } => Some(Record {
                reason: Some(report.summary()),
                results: report.results,
                by: Some(by),
                ..self
                    .devices
                    .record_card(saved, RecordKind::Tested, device, now.time)
            }),
            Event::Repair { device, entry, by } => Some(Record {
                reason: Some(format!("it {}", entry.describe())),
                repair: Some(entry.progress),
                by,
                ..self
                    .devices
                    .record_card(saved, RecordKind::Repair, device, now.time)
            }),
            Event::Notice {
                devices,
                announcement,
            } => self
                .devices
                .record_notice(saved, devices, announcement, now),
            Event::Degraded {
                device,
                name,
                warning,
            } => Some(Record {
                reason: Some(warning.message),
                ..self
                    .devices
                    .record_one(saved, RecordKind::Notice, device, name, now.time)
            }),
            Event::Trespass {
                device, process, ..
            } => devices::record_trespass(saved, device, process, now.time),
        };

        record.into_iter().collect()
    }

    fn on_inventory(
        &mut self,
        inventory: &Inventory,
        is_settling: bool,
        now: Moment,
    ) -> Vec<Record> {
        let saved = &mut self.saved;
        let mut records = Vec::new();
        // While a probe has yet to answer, devices may be listed that will turn out to be others.
        if !is_settling {
            records.extend(self.devices.update_listed(saved, inventory, now.time));
        }

        self.devices.update_processes(inventory);
        records.extend(self.jobs.update(saved, inventory, now.time));
        records
    }

    /// Adds a round of readings to the open holds. The rounds also serve as the timer that ends the
    /// last agent's jobs and pods if they do not show again.
    fn on_interval(&mut self, interval: &Interval, now: Moment) -> Vec<Record> {
        for (key, hold) in &mut self.saved.holds {
            if !self.jobs.is_unconfirmed(key) {
                hold.add_readings(interval, now.time);
            }
        }

        let mut records = Vec::new();
        if self.jobs.is_past_deadline(now) {
            records = self
                .jobs
                .end_unconfirmed(&mut self.saved, EndCause::Exited, now.time);
        }
        for device in self.saved.follow_idleness(interval, now.time) {
            let limit = interval.idle_after.unwrap_or_default();
            records.push(
                self.devices
                    .record_idle(&self.saved, device, limit, now.time),
            );
        }
        records
    }
}
