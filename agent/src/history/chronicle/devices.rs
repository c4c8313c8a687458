//! Records what happens to devices, together with who held them at the time.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use devagent_catalog::{Announcement, DeviceId, Fault, Holder, HolderKind, Inventory};
use serde_json::json;

use crate::base::time::Moment;
use crate::history::chronicle::hold;
use crate::history::chronicle::saved::{DeviceNames, Saved};
use crate::protocol::events::{self, NamedDevice};
use crate::protocol::history::{Record, RecordKind};

/// A driver may announce one error thousands of times, so it is recorded once in this time.
const REPEAT_INTERVAL: Duration = Duration::from_secs(10);
/// The most that the holders take in one record, so that users' notes cannot fill the room that
/// faults need.
const MAX_HOLDER_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct DeviceEvents {
    /// The processes that use each device with no lease.
    processes: HashMap<DeviceId, Vec<Holder>>,
    /// The uptime at which each recent error was recorded.
    recent_errors: HashMap<ErrorKey, Duration>,
}

#[derive(PartialEq, Eq, Hash)]
struct ErrorKey {
    devices: Vec<DeviceId>,
    reason: String,
}

impl DeviceEvents {
    /// A record of something that has happened to one device, under the name that the event gives.
    pub fn record_one(
        &self,
        saved: &Saved,
        kind: RecordKind,
        device: DeviceId,
        name: String,
        now: SystemTime,
    ) -> Record {
        Record {
            names: vec![name],
            ..self.record(saved, kind, vec![device], now)
        }
    }

    /// A record that also says which card it was.
    pub fn record_card(
        &self,
        saved: &Saved,
        kind: RecordKind,
        device: NamedDevice,
        now: SystemTime,
    ) -> Record {
        Record {
            serial: device.serial,
            uuid: device.uuid,
            ..self.record_one(saved, kind, device.id, device.name, now)
        }
    }

    pub fn record_fault(
        &self,
        saved: &Saved,
        device: NamedDevice,
        fault: Fault,
        now: SystemTime,
    ) -> Record {
        Record {
            reason: Some(events::describe(&fault)),
            code: Some(fault.code),
            source: Some(fault.source),
            remedy: Some(fault.remedy),
            ..self.record_card(saved, RecordKind::Fault, device, now)
        }
    }

    pub fn record_idle(
        &self,
        saved: &Saved,
        device: DeviceId,
        limit: Duration,
        now: SystemTime,
    ) -> Record {
        Record {
            reason: Some(format!("idle for {}", humantime::format_duration(limit))),
            ..self.record(saved, RecordKind::Idle, vec![device], now)
        }
    }

    /// Records an error that a driver has announced, unless the same one has just been recorded.
    pub fn record_notice(
        &mut self,
        saved: &Saved,
        devices: Vec<DeviceId>,
        announcement: Announcement,
        now: Moment,
    ) -> Option<Record> {
        self.recent_errors
            .retain(|_, recorded| now.uptime < *recorded + REPEAT_INTERVAL);
        let key = ErrorKey {
            devices: devices.clone(),
            reason: announcement.reason.clone(),
        };
        if self.recent_errors.contains_key(&key) {
            return None;
        }
        self.recent_errors.insert(key, now.uptime);

        Some(Record {
            reason: Some(announcement.reason),
            code: Some(announcement.code),
            source: Some(announcement.source),
            ..self.record(saved, RecordKind::Notice, devices, now.time)
        })
    }

    /// Saves which devices are listed, and records those that have been removed or added. The first
    /// inventory gives no record.
    pub fn update_listed(
        &self,
        saved: &mut Saved,
        inventory: &Inventory,
        now: SystemTime,
    ) -> Vec<Record> {
        let listed: DeviceNames = inventory
            .devices
            .iter()
            .map(|device| (device.id.clone(), device.name.clone()))
            .collect();

        let mut records = Vec::new();
        if let Some(before) = &saved.devices {
            let removed = difference(before, &listed);
            let added = difference(&listed, before);
            for (kind, changed) in [(RecordKind::Removed, removed), (RecordKind::Added, added)] {
                if changed.is_empty() {
                    continue;
                }
                let (devices, names) = changed.into_iter().unzip();
                records.push(Record {
                    names,
                    ..self.record(saved, kind, devices, now)
                });
            }
        }

        saved.devices = Some(listed);
        records
    }

    pub fn update_processes(&mut self, inventory: &Inventory) {
        self.processes.clear();
        for device in &inventory.devices {
            for holder in &device.occupancy.holders {
                if holder.kind == HolderKind::Process {
                    let processes = self.processes.entry(device.id.clone()).or_default();
                    processes.push(holder.clone());
                }
            }
        }
    }

    fn record(
        &self,
        saved: &Saved,
        kind: RecordKind,
        devices: Vec<DeviceId>,
        now: SystemTime,
    ) -> Record {
        let holders = self.holders_of(saved, &devices);
        saved.new_record(kind, devices, holders, now)
    }

    /// As many of the devices' present holders as fit one record. Plain processes come last.
    fn holders_of(&self, saved: &Saved, devices: &[DeviceId]) -> Vec<Holder> {
        let of_holds = saved
            .holds
            .values()
            .filter(|hold| hold.devices.iter().any(|device| devices.contains(device)))
            .map(|hold| &hold.holder);
        let processes = devices
            .iter()
            .filter_map(|device| self.processes.get(device))
            .flatten();

        let mut holders = Vec::new();
        let mut bytes = 0;
        for holder in of_holds.chain(processes) {
            bytes += json!(holder).to_string().len();
            if bytes > MAX_HOLDER_BYTES {
                break;
            }
            holders.push(holder.clone());
        }
        holders
    }
}

/// The record's first holder is the trespassing process. The second is the lease, if that is open.
pub(super) fn record_trespass(
    saved: &Saved,
    device: DeviceId,
    process: Holder,
    now: SystemTime,
) -> Option<Record> {
    let lease_key = hold::key(HolderKind::Lease, process.trespass_on.as_ref()?);
    // The reason is shown to the lease's user, from whom the process's command may be hidden.
    let reason = events::trespass(&Holder {
        command: None,
        ..process.clone()
    });

    let mut holders = vec![process];
    if let Some(lease) = saved.holds.get(&lease_key) {
        holders.push(lease.holder.clone());
    }
    Some(Record {
        reason,
        ..saved.new_record(RecordKind::Trespass, vec![device], holders, now)
    })
}

/// The devices that are in `these` and not in `others`.
fn difference(these: &DeviceNames, others: &DeviceNames) -> DeviceNames {
    these
        .iter()
        .filter(|(id, _)| !others.contains_key(id))
        .map(|(id, name)| (id.clone(), name.clone()))
        .collect()
}
