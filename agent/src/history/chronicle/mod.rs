//! Turns events, inventories and readings into the history's records. The chronicle keeps the holds
//! that have not ended, with what their devices have done so far. It does no I/O, and is handed the
//! time.

mod devices;
mod hold;
mod idle;
mod jobs;
mod leases;
mod meter;
mod saved;
mod series;
mod sharing;
mod tally;
#[cfg(test)]
mod tests;

use std::time::SystemTime;

use devagent_catalog::Inventory;
use itertools::Itertools;

use self::devices::DeviceEvents;
use self::jobs::Jobs;
use self::leases::Leases;
pub use self::saved::Saved;
use crate::base::time::Moment;
use crate::protocol::events::{Event, LeaseFacts};
use crate::protocol::history::{EndCause, Record, RecordKind};
use crate::protocol::job_report::JobPart;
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

        // The ledger has yet to say what the other leases were taken in.
        let known = saved
            .holds
            .iter()
            .filter(|(_, hold)| !hold.is_lease() || hold.origin.is_some());
        for key in known.map(|(key, _)| key.clone()).collect_vec() {
            saved.enter(&key, now.time);
        }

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

    /// Ends a Slurm job's hold now. `None` if it has none.
    pub fn close_job(&mut self, number: u64, now: Moment) -> Option<Record> {
        self.jobs.close(&mut self.saved, number, now.time)
    }

    /// Counts the open holds up to now, for an agent that stops.
    pub fn settle(&mut self, now: Moment) {
        let Saved { meter, holds, .. } = &mut self.saved;
        for (_, hold) in holds
            .iter_mut()
            .filter(|(key, _)| !self.jobs.is_unconfirmed(key))
        {
            meter.count_rest(hold, now.time, now.time);
            hold.last_seen = now.time;
        }
    }

    /// The parts of the open holds so far. With an id, only those that may be of that job or lease.
    pub fn running_parts(&mut self, id: Option<&str>, now: Moment) -> Vec<JobPart> {
        let mut ends = Vec::new();
        for (key, hold) in &self.saved.holds {
            if id.is_none_or(|id| hold.may_be_of(id)) {
                let is_gone = self.jobs.is_unconfirmed(key);
                ends.push((key.clone(), if is_gone { hold.last_seen } else { now.time }));
            }
        }
        ends.iter()
            .filter_map(|(key, end)| self.saved.running_part(key, *end, now.time))
            .collect()
    }

    /// The parts of the holds that an agent has left open.
    pub fn parts_as_last_seen(mut saved: Saved, now: SystemTime) -> Vec<JobPart> {
        let holds = saved.holds.iter();
        let ends = holds
            .map(|(key, hold)| (key.clone(), hold.last_seen))
            .collect_vec();
        for (key, _) in &ends {
            saved.enter(key, now);
        }
        ends.iter()
            .filter_map(|(key, end)| saved.running_part(key, *end, now))
            .collect()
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
            Event::LeaseBegan(lease) => leases::begin(saved, lease, now.time, now.time),
            Event::LeaseEnded(lease, cause) => {
                return self.leases.end(saved, lease, cause, now.time);
            }
            Event::FaultBegan { device, fault, .. } => {
                saved.add_fault(&device.id, &fault, now.time);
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
        saved.update_facts(inventory);
        records.extend(self.jobs.update(saved, inventory, now.time));

        // A job may be found only after its device has failed.
        for device in &inventory.devices {
            for fault in device.faults() {
                if let Some(since) = fault.since {
                    saved.add_fault(&device.id, fault, since);
                }
            }
        }
        records
    }

    /// Adds a round of readings to the open holds. The rounds also serve as the timer that ends the
    /// last agent's jobs and pods if they do not show again.
    fn on_interval(&mut self, interval: &Interval, now: Moment) -> Vec<Record> {
        let Saved { meter, holds, .. } = &mut self.saved;
        meter.add_round(
            holds,
            interval,
            |key| !self.jobs.is_unconfirmed(key),
            now.time,
        );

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
