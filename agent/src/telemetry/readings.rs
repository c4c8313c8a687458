//! The last samples, and what only the earlier ones can tell. This module does no I/O, and is
//! handed the time.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use devagent_catalog::{Device, DeviceId, Holder, HolderKind, Inventory, Sample, Samples};

use crate::base::time::Moment;
use crate::protocol::usage::{DeviceUsage, Interval, ProcessEntry, Usage};
use crate::telemetry::interval::{self, is_idle};

/// How many rounds a graph can show.
const RECENT_ROUNDS: usize = 60;

#[derive(Clone, Default)]
pub struct Readings {
    pub samples: Samples,
    /// When the samples were taken. `None` before the first round.
    pub taken: Option<Moment>,
    activity: BTreeMap<DeviceId, Activity>,
}

/// What one device has done over the rounds so far.
#[derive(Clone, Default)]
struct Activity {
    /// The load in each of the last rounds, oldest first.
    recent_loads: VecDeque<Option<f64>>,
    /// The uptime since which no sample has found the device at work.
    idle_since: Option<Duration>,
    /// For each holder that has no start time of its own, such as a pod, the uptime of the first
    /// round that found it.
    first_seen: HashMap<(HolderKind, String), Duration>,
}

impl Readings {
    /// Adds a round of samples, and returns what the devices did since the last round.
    pub fn add(&mut self, inventory: &Inventory, samples: Samples, now: Moment) -> Interval {
        self.activity.retain(|id, _| inventory.device(id).is_some());
        for device in &inventory.devices {
            let activity = self.activity.entry(device.id.clone()).or_default();
            activity.add(device, samples.get(&device.id), now);
        }

        let seconds = match self.taken {
            Some(taken) => now.uptime.saturating_sub(taken.uptime).as_secs_f64(),
            None => 0.0,
        };
        let interval = interval::between(inventory, &self.samples, &samples, seconds);
        self.samples = samples;
        self.taken = Some(now);
        interval
    }

    /// `inventory` must have its holders. `processes` gives a device's processes, each with its
    /// user and its holder.
    pub fn usage<'a>(
        &self,
        inventory: Inventory,
        processes: impl Fn(&DeviceId) -> &'a [ProcessEntry],
        is_demo: bool,
        now: Moment,
    ) -> Usage {
        let taken = self.taken.unwrap_or(now);
        let mut devices = Vec::new();
        for device in inventory.devices {
            if !device.is_set_aside() {
                let processes = processes(&device.id);
                devices.push(self.device_usage(device, processes, taken));
            }
        }
        Usage {
            schema: 1,
            time: taken.time,
            hostname: inventory.node.hostname,
            demo: is_demo,
            devices,
        }
    }

    fn device_usage(
        &self,
        device: Device,
        processes: &[ProcessEntry],
        taken: Moment,
    ) -> DeviceUsage {
        let sample = self.samples.get(&device.id).cloned().unwrap_or_default();
        let activity = self.activity.get(&device.id).cloned().unwrap_or_default();

        let is_idle = sample.is_idle();
        let idle_seconds = if is_idle.is_some() {
            Some(
                activity
                    .idle_time(&device.occupancy.holders, taken)
                    .as_secs(),
            )
        } else {
            None
        };

        DeviceUsage {
            state: device.health().state,
            faults: device.faults().to_vec(),
            warnings: device.warnings.iter().map(|warning| warning.code).collect(),
            busy: sample.busy,
            recent_busy: activity.recent_loads.into(),
            memory_used_bytes: sample.memory_used_bytes,
            memory_bytes: device.memory_bytes,
            power_watts: sample.power_watts,
            energy_joules: sample.energy_joules,
            temperature_celsius: sample.temperature_celsius,
            clock_mhz: sample.clock_mhz,
            memory_clock_mhz: sample.memory_clock_mhz,
            suspended: sample.is_suspended,
            sent_bytes: sample.sent_bytes,
            received_bytes: sample.received_bytes,
            sent_bytes_per_second: sample.sent_bytes_per_second,
            received_bytes_per_second: sample.received_bytes_per_second,
            is_idle,
            idle_seconds,
            processes: processes
                .iter()
                .map(|process| with_memory(process, &sample))
                .collect(),
            throttled: sample.throttled,
            errors: sample.errors,
            id: device.id,
            name: device.name,
            kind: device.kind,
            model: device.model,
            holders: device.occupancy.holders,
        }
    }

    /// The pids that the samples have found, for each device that has any.
    pub fn processes(&self) -> BTreeMap<DeviceId, Vec<u32>> {
        let mut pids = BTreeMap::new();
        for (id, sample) in &self.samples {
            if let Some(processes) = &sample.processes
                && !processes.is_empty()
            {
                pids.insert(
                    id.clone(),
                    processes.iter().map(|process| process.pid).collect(),
                );
            }
        }
        pids
    }
}

impl Activity {
    fn add(&mut self, device: &Device, sample: Option<&Sample>, now: Moment) {
        self.add_load(sample.and_then(|sample| load(device, sample)));
        self.follow_holders(&device.occupancy.holders, now);
        if let Some(sample) = sample {
            self.follow_idleness(sample, now);
        }
    }

    fn add_load(&mut self, load: Option<f64>) {
        let rounded = load.map(|load| (load * 100.0).round() / 100.0);
        self.recent_loads.push_back(rounded);
        if self.recent_loads.len() > RECENT_ROUNDS {
            self.recent_loads.pop_front();
        }
    }

    fn follow_holders(&mut self, holders: &[Holder], now: Moment) {
        let before = std::mem::take(&mut self.first_seen);
        for holder in holders.iter().filter(|holder| holder.since.is_none()) {
            let key = (holder.kind, holder.id.clone());
            let first_seen = before.get(&key).copied().unwrap_or(now.uptime);
            self.first_seen.insert(key, first_seen);
        }
    }

    fn follow_idleness(&mut self, sample: &Sample, now: Moment) {
        match is_idle(sample) {
            Some(true) => {
                self.idle_since.get_or_insert(now.uptime);
            }
            Some(false) => self.idle_since = None,
            // A reading that fails neither starts nor ends an idle time.
            None => {}
        }
    }

    /// The time before the device's oldest hold began is no holder's doing, and does not count.
    fn idle_time(&self, holders: &[Holder], taken: Moment) -> Duration {
        let Some(idle_since) = self.idle_since else {
            return Duration::ZERO;
        };
        let idle = taken.uptime.saturating_sub(idle_since);

        let longest_hold = holders
            .iter()
            .map(|holder| self.time_held_by(holder, taken))
            .max();
        match longest_hold {
            Some(held) => held.min(idle),
            None => idle,
        }
    }

    fn time_held_by(&self, holder: &Holder, taken: Moment) -> Duration {
        if let Some(since) = holder.since {
            // A hold may have begun after the samples were taken.
            return taken.time.duration_since(since).unwrap_or(Duration::ZERO);
        }
        match self.first_seen.get(&(holder.kind, holder.id.clone())) {
            Some(&first_seen) => taken.uptime.saturating_sub(first_seen),
            None => Duration::ZERO,
        }
    }
}

/// An accelerator's busy share, or the share of its rate that a NIC uses.
fn load(device: &Device, sample: &Sample) -> Option<f64> {
    let Some(nic) = &device.nic else {
        return sample.busy;
    };
    let rate_gbps = nic.rate_gbps().filter(|&rate| rate > 0.0)?;
    let sent = sample.sent_bytes_per_second?;
    let received = sample.received_bytes_per_second?;

    let bits_per_second = 8.0 * sent.max(received);
    Some((bits_per_second / (rate_gbps * 1e9)).min(1.0))
}

/// The process, with the memory that the sample has found it to use.
fn with_memory(process: &ProcessEntry, sample: &Sample) -> ProcessEntry {
    let sampled = sample.processes.as_deref().unwrap_or_default();
    let same = sampled.iter().find(|other| other.pid == process.pid);
    ProcessEntry {
        memory_bytes: same.and_then(|same| same.memory_bytes),
        ..process.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;

    fn idle_seconds(readings: &Readings, inventory: Inventory, seconds: u64) -> Option<u64> {
        let usage = readings.usage(inventory, |_| &[], false, Moment::at(seconds));
        usage.devices[0].idle_seconds
    }

    #[test]
    fn the_time_before_a_hold_is_not_idle_time() {
        let mut job = Holder::new(HolderKind::Job, "7".to_owned());
        job.since = Some(Moment::at(92).time);
        let pod = Holder::new(HolderKind::Pod, "ml/train".to_owned());

        let cases = [
            (vec![], 100),
            (vec![job.clone()], 8),
            (vec![pod.clone()], 5),
            (vec![job, pod], 8),
        ];
        for (holders, expected) in cases {
            let mut inventory = inventory_of("goya");
            let mut sample = Sample::default();
            sample.busy = Some(0.0);
            let samples = Samples::from([(inventory.devices[0].id.clone(), sample)]);
            let mut readings = Readings::default();
            readings.add(&inventory, samples.clone(), Moment::at(0));

            inventory.devices[0].occupancy.holders = holders;
            for seconds in [95, 100] {
                readings.add(&inventory, samples.clone(), Moment::at(seconds));
            }
            assert_eq!(idle_seconds(&readings, inventory, 100), Some(expected));
        }
    }

    #[test]
    fn idle_time_and_energy_follow_the_samples() {
        let inventory = inventory_of("goya");
        let id = &inventory.devices[0].id;
        let mut readings = Readings::default();

        let rounds = [
            (0, Some(0.0), 100.0, Some(0), None),
            (5, None, 150.0, None, Some(50.0)),
            (10, Some(0.01), 20.0, Some(10), None),
            (15, Some(0.5), 30.0, Some(0), Some(10.0)),
        ];
        for (seconds, busy, counter, expected_idle, expected_joules) in rounds {
            let mut sample = Sample::default();
            sample.busy = busy;
            sample.energy_joules = Some(counter);
            let samples = Samples::from([(id.clone(), sample)]);

            let interval = readings.add(&inventory, samples, Moment::at(seconds));
            let idle = idle_seconds(&readings, inventory.clone(), seconds);
            assert_eq!(idle, expected_idle, "at {seconds} s");
            assert_eq!(
                interval.devices[id].joules, expected_joules,
                "at {seconds} s"
            );
        }
    }
}
