//! Turns events, inventories and readings into the history's records. It keeps the holds that have not ended, with what
//! their devices have done so far. It does no I/O, and is handed the time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, SystemTime};

use devagent_catalog::{DeviceId, Fault, HealthState, Holder, HolderKind, Inventory};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::time::Moment;
use crate::history::log::Position;
use crate::protocol::events::{Event, HealthChange, LeaseFacts, trespass};
use crate::protocol::history::{EndCause, HoldUsage, Record, RecordKind};
use crate::protocol::usage::Interval;

/// How long a new agent takes to learn of the jobs and pods that are still there.
const SETTLING: Duration = Duration::from_secs(30);
/// A driver may announce one error thousands of times.
const REPEAT: Duration = Duration::from_secs(10);
/// The most that the holders take in a device's record, so that users' notes cannot fill the room of faults.
const MOST_HOLDER_BYTES: usize = 16 << 10;
/// A smaller difference between the two clocks comes from reading one after the other.
const LEAST_STEP_SECONDS: f64 = 0.1;

/// All that outlives the agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Saved {
    boot: String,
    /// By their holders' types and ids.
    holds: BTreeMap<String, OpenHold>,
    /// The name of each device that is listed. `None` before the first inventory.
    devices: Option<BTreeMap<DeviceId, String>>,
    /// The wall clock less the uptime, in seconds. It changes when the clock is set.
    clock_offset: Option<f64>,
    /// The end of the log when this was saved. `None` in a file of the first release.
    pub position: Option<Position>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct OpenHold {
    holder: Holder,
    devices: Vec<DeviceId>,
    /// Its holder's `since`, once the clock has been set. This and `seen` move with the clock.
    #[serde(default, with = "humantime_serde")]
    began: Option<SystemTime>,
    /// When it was last known to last.
    #[serde(with = "humantime_serde")]
    seen: SystemTime,
    /// Summed over its devices: the time for which `busy` was known, and the part of it that was busy.
    watched_seconds: f64,
    busy_seconds: f64,
    peak_memory_bytes: Option<u64>,
    energy_joules: Option<f64>,
}

pub struct Chronicle {
    pub saved: Saved,
    /// The jobs and pods of the last agent that this one has not seen, and the uptime until which it may yet.
    unconfirmed: HashSet<String>,
    settled: Duration,
    /// Whether the ledger has told which leases it has. Those that end before that did so while no agent ran.
    knows_leases: bool,
    has_rebooted: bool,
    /// The processes that use a device with no lease.
    strays: HashMap<DeviceId, Vec<Holder>>,
    /// When each error was last recorded.
    reported: HashMap<(Vec<DeviceId>, String), Duration>,
}

fn key(holder: &Holder) -> String {
    format!("{} {}", holder.kind, holder.id)
}

fn is_usable(state: HealthState) -> bool {
    matches!(state, HealthState::Healthy | HealthState::Unknown)
}

fn shifted(time: SystemTime, seconds: f64) -> SystemTime {
    let step = Duration::try_from_secs_f64(seconds.abs()).unwrap_or_default();
    let moved = if seconds < 0.0 { time.checked_sub(step) } else { time.checked_add(step) };
    moved.unwrap_or(time).max(SystemTime::UNIX_EPOCH)
}

impl Saved {
    pub fn knows_devices(&self) -> bool {
        self.devices.is_some()
    }

    /// Catches up with a record that was written after this was saved.
    pub fn replay(&mut self, record: Record) {
        let Some(holder) = record.holders.into_iter().next() else { return };
        match record.kind {
            RecordKind::Held => {
                self.holds.entry(key(&holder)).or_insert_with(|| OpenHold::new(holder, record.devices, record.time));
            }
            RecordKind::Released => {
                self.holds.remove(&key(&holder));
            }
            _ => {}
        }
    }

    /// Notes that the open leases still lasted at this time.
    pub fn saw_leases(&mut self, time: SystemTime) {
        for hold in self.holds.values_mut().filter(|hold| hold.holder.kind == HolderKind::Lease) {
            hold.seen = hold.seen.max(time);
        }
    }
}

impl OpenHold {
    fn new(mut holder: Holder, devices: Vec<DeviceId>, seen: SystemTime) -> Self {
        holder.since.get_or_insert(seen);
        Self {
            holder,
            devices,
            began: None,
            seen,
            watched_seconds: 0.0,
            busy_seconds: 0.0,
            peak_memory_bytes: None,
            energy_joules: None,
        }
    }

    fn age(&self, time: SystemTime) -> f64 {
        time.duration_since(self.began()).unwrap_or_default().as_secs_f64()
    }

    fn began(&self) -> SystemTime {
        self.began.or(self.holder.since).unwrap_or(self.seen)
    }
}

impl Chronicle {
    /// The records are the ends of the holds of an earlier boot, apart from its leases, which come from the ledger.
    pub fn new(mut saved: Saved, boot: String, now: Moment) -> (Self, Vec<Record>) {
        let has_rebooted = !saved.boot.is_empty() && saved.boot != boot;
        saved.boot = boot;
        let others = saved.holds.iter().filter(|(_, hold)| hold.holder.kind != HolderKind::Lease);
        let unconfirmed = others.map(|(key, _)| key.clone()).collect();
        let mut chronicle = Self {
            saved,
            unconfirmed,
            settled: now.uptime + SETTLING,
            knows_leases: false,
            has_rebooted,
            strays: HashMap::new(),
            reported: HashMap::new(),
        };

        let ended = if has_rebooted { chronicle.unconfirmed.drain().sorted().collect() } else { Vec::new() };
        let records = ended.iter().filter_map(|key| chronicle.end_unseen(key, EndCause::Rebooted, now)).collect();
        (chronicle, records)
    }

    /// Keeps the open holds' durations as they are if the wall clock has been set, and returns whether it has. Call it
    /// before handing over anything that has happened at `now`.
    pub fn follow_clock(&mut self, now: Moment) -> bool {
        let wall = now.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let offset = wall.as_secs_f64() - now.uptime.as_secs_f64();
        let step = offset - *self.saved.clock_offset.get_or_insert(offset);
        if step.abs() < LEAST_STEP_SECONDS {
            return false;
        }

        for hold in self.saved.holds.values_mut() {
            hold.began = Some(shifted(hold.began(), step));
            hold.seen = shifted(hold.seen, step);
        }
        self.saved.clock_offset = Some(offset);
        true
    }

    fn record(&self, kind: RecordKind, devices: Vec<DeviceId>, holders: Vec<Holder>, now: Moment) -> Record {
        let name = |id: &DeviceId| {
            self.saved.devices.as_ref().and_then(|names| names.get(id)).cloned().unwrap_or_else(|| id.to_string())
        };
        Record {
            time: now.time,
            kind,
            names: devices.iter().map(name).collect(),
            devices,
            holders,
            reason: None,
            cause: None,
            usage: None,
            by: None,
        }
    }

    /// A record with whoever holds these devices now.
    fn record_with_holders(
        &self,
        kind: RecordKind,
        devices: Vec<DeviceId>,
        reason: Option<String>,
        now: Moment,
    ) -> Record {
        let holds = self.saved.holds.values().filter(|hold| hold.devices.iter().any(|device| devices.contains(device)));
        let strays = devices.iter().filter_map(|device| self.strays.get(device)).flatten();
        let mut holders = Vec::new();
        let mut bytes = 0;
        for holder in holds.map(|hold| &hold.holder).chain(strays) {
            bytes += serde_json::json!(holder).to_string().len();
            if bytes > MOST_HOLDER_BYTES {
                break;
            }
            holders.push(holder.clone());
        }
        Record { reason, ..self.record(kind, devices, holders, now) }
    }

    fn begin(&mut self, hold: OpenHold, reason: Option<String>, now: Moment) -> Record {
        let record = self.record(RecordKind::Held, hold.devices.clone(), vec![hold.holder.clone()], now);
        self.saved.holds.insert(key(&hold.holder), hold);
        Record { reason, ..record }
    }

    fn end(&self, hold: OpenHold, cause: EndCause, ended: SystemTime, now: Moment) -> Record {
        let usage = HoldUsage {
            seconds: (hold.age(ended) * 1000.0).round() / 1000.0,
            mean_busy: (hold.watched_seconds > 0.0)
                .then(|| (hold.busy_seconds / hold.watched_seconds * 1000.0).round() / 1000.0),
            peak_memory_bytes: hold.peak_memory_bytes,
            energy_joules: hold.energy_joules.map(|joules| (joules * 10.0).round() / 10.0),
        };
        Record {
            cause: Some(cause),
            usage: Some(usage),
            ..self.record(RecordKind::Released, hold.devices, vec![hold.holder], now)
        }
    }

    /// Ends a hold whose end no agent saw, so that it counts only for as long as it was seen.
    fn end_unseen(&mut self, key: &str, cause: EndCause, now: Moment) -> Option<Record> {
        let hold = self.saved.holds.remove(key)?;
        let seen = hold.seen;
        Some(self.end(hold, cause, seen, now))
    }

    /// Makes the leases that are open here those of the ledger. The records are those that a kill had kept from the disk.
    pub fn align_leases(&mut self, leases: Vec<LeaseFacts>, now: Moment) -> Vec<Record> {
        let live: HashSet<String> = leases.iter().map(|lease| key(&lease.holder)).collect();
        let open = self.saved.holds.iter().filter(|(_, hold)| hold.holder.kind == HolderKind::Lease);
        let over = open.map(|(key, _)| key.clone()).filter(|key| !live.contains(key)).collect_vec();
        let cause = if self.has_rebooted { EndCause::Rebooted } else { EndCause::Unseen };

        let mut records = over.iter().filter_map(|key| self.end_unseen(key, cause, now)).collect_vec();
        records.extend(leases.iter().filter_map(|lease| self.begin_late(lease, now)));
        self.knows_leases = true;
        records
    }

    /// Opens a lease whose beginning was not recorded, as of the time when it began.
    fn begin_late(&mut self, lease: &LeaseFacts, now: Moment) -> Option<Record> {
        if lease.is_reservation || self.saved.holds.contains_key(&key(&lease.holder)) {
            return None;
        }
        let time = lease.holder.since.map_or(now.time, |since| since.min(now.time));
        let hold = OpenHold::new(lease.holder.clone(), lease.devices.clone(), time);
        Some(Record { time, ..self.begin(hold, Some(lease.request.clone()), now) })
    }

    fn end_lease(&mut self, lease: LeaseFacts, cause: EndCause, now: Moment) -> Vec<Record> {
        let mut records = Vec::from_iter(self.begin_late(&lease, now));
        if let Some(hold) = self.saved.holds.remove(&key(&lease.holder)) {
            let ended = if self.knows_leases && cause != EndCause::Rebooted { now.time } else { hold.seen };
            records.push(Record { reason: Some(lease.request), ..self.end(hold, cause, ended, now) });
        }
        records
    }

    pub fn on_event(&mut self, event: Event, now: Moment) -> Vec<Record> {
        match event {
            Event::LeaseBegan(lease) | Event::LeaseEnded(lease, _) if lease.is_reservation => Vec::new(),
            Event::LeaseBegan(lease) => {
                vec![self.begin(OpenHold::new(lease.holder, lease.devices, now.time), Some(lease.request), now)]
            }
            Event::LeaseEnded(lease, cause) => self.end_lease(lease, cause, now),
            Event::DevicesChanged { inventory, is_settling } => self.on_inventory(&inventory, is_settling, now),
            Event::Sampled(interval) => self.on_interval(&interval, now),
            other => Vec::from_iter(self.on_device_event(other, now)),
        }
    }

    fn on_device_event(&mut self, event: Event, now: Moment) -> Option<Record> {
        Some(match event {
            Event::LeaseBegan(_)
            | Event::LeaseEnded(..)
            | Event::DevicesChanged { .. }
            | Event::LedgerChanged
            | Event::LedgerFollowed
            | Event::Sampled(_) => return None,
            Event::HealthChanged { device, name, was, change: HealthChange { state, reason, .. } } => {
                let kind = match was {
                    _ if state == HealthState::Cordoned => return None,
                    _ if !is_usable(state) => RecordKind::Fault,
                    Some(was) if !is_usable(was) && was != HealthState::Cordoned => RecordKind::Recovered,
                    _ => return None,
                };
                let reason = reason.filter(|_| kind == RecordKind::Fault).map(|reason| format!("{state}: {reason}"));
                Record { names: vec![name], ..self.record_with_holders(kind, vec![device], reason, now) }
            }
            Event::OperatorActed { kind, device, name, reason, by } => {
                Record { names: vec![name], by, ..self.record_with_holders(kind, vec![device], reason, now) }
            }
            Event::Reported { devices, fault: Fault { reason, remedy, .. } } => {
                self.reported.retain(|_, time| now.uptime < *time + REPEAT);
                let subject = (devices.clone(), reason.clone());
                if self.reported.contains_key(&subject) {
                    return None;
                }
                self.reported.insert(subject, now.uptime);
                self.record_with_holders(
                    if remedy.is_some() { RecordKind::Fault } else { RecordKind::Notice },
                    devices,
                    Some(reason),
                    now,
                )
            }
            Event::Degraded { device, name, warning } => Record {
                names: vec![name],
                ..self.record_with_holders(RecordKind::Notice, vec![device], Some(warning.message), now)
            },
            Event::Trespass { device, process, .. } => {
                let lease = self.saved.holds.get(&format!("{} {}", HolderKind::Lease, process.trespass_on.as_ref()?));
                // The reason is shown to the lease's user, from whom the command may be hidden.
                let mut nameless = process.clone();
                nameless.command = None;
                let holders = [process].into_iter().chain(lease.map(|hold| hold.holder.clone())).collect();
                Record { reason: trespass(&nameless), ..self.record(RecordKind::Trespass, vec![device], holders, now) }
            }
        })
    }

    /// Follows the devices that are listed, and their jobs and pods. While a probe is still to answer, devices may be
    /// listed that will turn out to be others.
    fn on_inventory(&mut self, inventory: &Inventory, is_settling: bool, now: Moment) -> Vec<Record> {
        let mut records = if is_settling { Vec::new() } else { self.follow_devices(inventory, now) };
        let holders = inventory
            .devices
            .iter()
            .flat_map(|device| device.occupancy.holders.iter().map(move |holder| (device.id.clone(), holder.clone())));
        let (strays, scheduled): (Vec<_>, Vec<_>) = holders.partition(|(_, holder)| holder.kind == HolderKind::Process);
        self.strays = strays.into_iter().into_group_map();
        let mut present = BTreeMap::<String, OpenHold>::new();
        for (device, holder) in scheduled {
            present
                .entry(key(&holder))
                .or_insert_with(|| OpenHold::new(holder, Vec::new(), now.time))
                .devices
                .push(device);
        }
        self.unconfirmed.retain(|key| !present.contains_key(key));
        let is_over = |key: &String, hold: &mut OpenHold| {
            hold.holder.kind != HolderKind::Lease && !present.contains_key(key) && !self.unconfirmed.contains(key)
        };
        let over = self.saved.holds.extract_if(.., is_over).collect_vec();
        records.extend(over.into_iter().map(|(_, hold)| self.end(hold, EndCause::Exited, now.time, now)));
        for (key, hold) in present {
            match self.saved.holds.get_mut(&key) {
                Some(known) => known.devices = hold.devices,
                None => records.push(self.begin(hold, None, now)),
            }
        }
        records
    }

    fn follow_devices(&mut self, inventory: &Inventory, now: Moment) -> Vec<Record> {
        let listed: BTreeMap<DeviceId, String> =
            inventory.devices.iter().map(|device| (device.id.clone(), device.name.clone())).collect();
        let before = self.saved.devices.clone().unwrap_or_else(|| listed.clone());
        let record = |kind: RecordKind, these: &BTreeMap<DeviceId, String>, others: &BTreeMap<DeviceId, String>| {
            let (devices, names): (Vec<_>, Vec<_>) = these
                .iter()
                .filter(|(id, _)| !others.contains_key(id))
                .map(|(id, name)| (id.clone(), name.clone()))
                .unzip();
            (!devices.is_empty()).then(|| Record { names, ..self.record_with_holders(kind, devices, None, now) })
        };
        let records = [record(RecordKind::Removed, &before, &listed), record(RecordKind::Added, &listed, &before)];
        self.saved.devices = Some(listed);
        records.into_iter().flatten().collect()
    }

    /// Adds a round of readings to the open holds.
    fn on_interval(&mut self, interval: &Interval, now: Moment) -> Vec<Record> {
        for (_, hold) in self.saved.holds.iter_mut().filter(|(key, _)| !self.unconfirmed.contains(*key)) {
            // A hold that began in the middle of the interval gets its share of it.
            let seconds = interval.seconds.min(hold.age(now.time));
            let share = if interval.seconds > 0.0 { seconds / interval.seconds } else { 0.0 };
            let works = hold.devices.iter().filter_map(|device| interval.devices.get(device));
            for busy in works.clone().filter_map(|work| work.busy) {
                hold.watched_seconds += seconds;
                hold.busy_seconds += seconds * busy;
            }
            hold.peak_memory_bytes = hold
                .peak_memory_bytes
                .max(works.clone().filter_map(|work| work.memory_bytes).reduce(u64::saturating_add));
            hold.energy_joules = works.filter_map(|work| Some(work.joules? * share)).chain(hold.energy_joules).sum1();
            hold.seen = now.time;
        }
        let gone = if now.uptime >= self.settled { self.unconfirmed.drain().sorted().collect() } else { Vec::new() };
        gone.iter().filter_map(|key| self.end_unseen(key, EndCause::Exited, now)).collect()
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::Remedy;

    use super::*;
    use crate::base::testing::{inventory_of, xid_fault};
    use crate::protocol::usage::Work;

    fn with_job() -> Inventory {
        let mut inventory = inventory_of("h100");
        inventory.devices[..2]
            .iter_mut()
            .for_each(|device| device.occupancy.holders.push(Holder::new(HolderKind::Job, "7".to_owned())));
        inventory
    }

    fn interval(inventory: &Inventory, busy: [Option<f64>; 2]) -> Interval {
        let work = |busy| Work { busy, memory_bytes: Some(10), joules: Some(100.0) };
        Interval {
            seconds: 10.0,
            devices: inventory.devices.iter().map(|device| device.id.clone()).zip(busy.map(work)).collect(),
        }
    }

    fn kinds(records: &[Record]) -> String {
        records.iter().map(|record| format!("{} {}", record.kind, record.names.join(","))).join("; ")
    }

    fn restarted(chronicle: &Chronicle, boot: &str, seconds: u64) -> (Chronicle, Vec<Record>) {
        Chronicle::new(
            serde_json::from_value(serde_json::json!(chronicle.saved)).unwrap(),
            boot.to_owned(),
            Moment::at(seconds),
        )
    }

    #[test]
    fn a_jobs_usage_is_summed_over_a_restart() {
        let inventory = with_job();
        let (mut chronicle, _) = Chronicle::new(Saved::default(), "boot".to_owned(), Moment::at(0));
        assert_eq!(kinds(&chronicle.on_inventory(&inventory, false, Moment::at(5))), "held gpu0,gpu1");
        chronicle.on_interval(&interval(&inventory, [Some(1.0), None]), Moment::at(10));
        let (mut chronicle, _) = restarted(&chronicle, "boot", 11);
        assert_eq!(chronicle.on_inventory(&inventory_of("h100"), false, Moment::at(11)), []);
        assert_eq!(chronicle.on_inventory(&inventory, false, Moment::at(12)), []);
        chronicle.on_interval(&interval(&inventory, [Some(0.5), Some(0.0)]), Moment::at(20));
        let end = chronicle.on_inventory(&inventory_of("h100"), false, Moment::at(25)).remove(0);
        let usage =
            HoldUsage { seconds: 20.0, mean_busy: Some(0.4), peak_memory_bytes: Some(20), energy_joules: Some(300.0) };
        assert_eq!((end.cause, end.usage), (Some(EndCause::Exited), Some(usage)));
    }

    #[test]
    fn a_job_that_ended_unseen_counts_until_it_was_last_seen() {
        let inventory = with_job();
        let (mut chronicle, _) = Chronicle::new(Saved::default(), "boot".to_owned(), Moment::at(0));
        chronicle.on_inventory(&inventory, false, Moment::at(0));
        chronicle.on_interval(&interval(&inventory, [None; 2]), Moment::at(10));
        let rebooted = restarted(&chronicle, "next", 500).1;
        let exited =
            restarted(&chronicle, "boot", 500).0.on_interval(&interval(&inventory, [None; 2]), Moment::at(530));
        let facts =
            |record: &Record| record.cause.zip(record.usage.as_ref().map(|usage| (usage.seconds, usage.mean_busy)));
        assert_eq!(
            [facts(&rebooted[0]), facts(&exited[0])],
            [EndCause::Rebooted, EndCause::Exited].map(|cause| Some((cause, (10.0, None))))
        );
    }

    fn lease(id: &str, since: u64) -> LeaseFacts {
        let mut holder = Holder::new(HolderKind::Lease, id.to_owned());
        holder.since = Some(Moment::at(since).time);
        let devices = vec![inventory_of("h100").devices[0].id.clone()];
        LeaseFacts { holder, devices, request: "gpu0".to_owned(), is_reservation: false }
    }

    fn with_no_leases() -> Chronicle {
        let (mut chronicle, _) = Chronicle::new(Saved::default(), "boot".to_owned(), Moment::at(0));
        chronicle.follow_clock(Moment::at(0));
        chronicle.align_leases(Vec::new(), Moment::at(0));
        chronicle
    }

    fn holds(records: &[Record]) -> String {
        let describe = |record: &Record| match record.cause.zip(record.usage.as_ref()) {
            Some((cause, usage)) => format!("{} {cause} after {}", record.holders[0].id, usage.seconds),
            None => format!("{} held", record.holders[0].id),
        };
        records.iter().map(describe).join("; ")
    }

    #[test]
    fn after_a_kill_each_lease_has_one_beginning_and_one_end() {
        let mut chronicle = with_no_leases();
        for id in ["a", "b", "c"] {
            chronicle.on_event(Event::LeaseBegan(lease(id, 1)), Moment::at(1));
        }
        let mut saved = chronicle.saved.clone();
        let written = [
            chronicle.on_event(Event::LeaseEnded(lease("a", 1), EndCause::Released), Moment::at(2)),
            chronicle.on_event(Event::LeaseBegan(lease("d", 3)), Moment::at(3)),
        ];
        written.concat().into_iter().for_each(|record| saved.replay(record));
        saved.saw_leases(Moment::at(3).time);

        // The kill has lost the end of b and the beginnings of e and f. The processes of c and e have exited since.
        let (mut chronicle, _) = Chronicle::new(saved, "boot".to_owned(), Moment::at(100));
        let records = [
            chronicle.on_event(Event::LeaseEnded(lease("c", 1), EndCause::Exited), Moment::at(100)),
            chronicle.on_event(Event::LeaseEnded(lease("e", 4), EndCause::Exited), Moment::at(100)),
            chronicle.align_leases(vec![lease("d", 3), lease("f", 4)], Moment::at(100)),
            chronicle.on_event(Event::LeaseEnded(lease("f", 4), EndCause::Released), Moment::at(104)),
        ];
        assert_eq!(
            holds(&records.concat()),
            "c process exited after 2; e held; e process exited after 0; b ended unseen after 2; f held; \
             f released after 100"
        );
        assert_eq!(records[2][1].time, Moment::at(4).time);
    }

    #[test]
    fn setting_the_clock_changes_no_duration() {
        for wall in [2_815, 17_215] {
            let mut chronicle = with_no_leases();
            chronicle.on_event(Event::LeaseBegan(lease("a", 10_000)), Moment::at(10_000));
            let (mut chronicle, _) = restarted(&chronicle, "boot", 10_005);
            chronicle.align_leases(vec![lease("a", 10_000)], Moment::at(10_005));

            let now = Moment { time: Moment::at(wall).time, ..Moment::at(10_015) };
            assert!(chronicle.follow_clock(now) && !chronicle.follow_clock(now));
            let records = chronicle.on_event(Event::LeaseEnded(lease("a", 10_000), EndCause::Released), now);
            assert_eq!(holds(&records), "a released after 15");
        }
    }

    #[test]
    fn notes_do_not_swell_a_devices_record() {
        let mut chronicle = with_no_leases();
        for id in 0..64 {
            let mut lease = lease(&id.to_string(), 1);
            lease.holder.note = Some("\u{1}".repeat(256));
            chronicle.on_event(Event::LeaseBegan(lease), Moment::at(1));
        }
        let fault = Event::Reported { devices: lease("", 0).devices, fault: xid_fault(79, Some(Remedy::Reboot)) };
        let record = chronicle.on_event(fault, Moment::at(2)).remove(0);
        assert!(!record.holders.is_empty() && serde_json::to_vec(&record).unwrap().len() < 17 << 10);
    }

    #[test]
    fn a_notice_names_the_holder_and_is_not_repeated_at_once() {
        let mut inventory = with_job();
        let (mut chronicle, _) = Chronicle::new(Saved::default(), "boot".to_owned(), Moment::at(0));
        chronicle.on_inventory(&inventory, false, Moment::at(0));
        let event = Event::Reported { devices: vec![inventory.devices[1].id.clone()], fault: xid_fault(13, None) };
        let holders = [1, 2, 11].map(|seconds| {
            chronicle.on_event(event.clone(), Moment::at(seconds)).pop().map(|record| record.holders.len())
        });
        assert_eq!(holders, [Some(1), None, Some(1)]);
        inventory.devices.remove(7);
        assert_eq!(kinds(&chronicle.on_inventory(&inventory, false, Moment::at(12))), "removed gpu7");
    }
}
