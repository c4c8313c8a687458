//! The last samples, and what only their past can tell. It does no I/O, and is handed the time.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use devagent_catalog::{Device, DeviceId, Holder, HolderKind, Inventory, Sample, Samples};

use crate::base::time::Moment;
use crate::protocol::usage::{DeviceUsage, Interval, ProcessEntry, Usage, Work};

/// How many rounds a graph can show.
const RECENT: usize = 60;

#[derive(Clone, Default)]
pub struct Readings {
    pub samples: Samples,
    /// `None` before the first round.
    pub taken: Option<Moment>,
    pasts: BTreeMap<DeviceId, Past>,
}

#[derive(Clone, Default)]
struct Past {
    recent: VecDeque<Option<f64>>,
    /// The uptime since which no sample has found it at work.
    idle_since: Option<Duration>,
    /// The uptime of the first round that found each holder that does not tell since when it holds, as a pod does not.
    arrivals: HashMap<(HolderKind, String), Duration>,
}

impl Past {
    fn follow_holders(&mut self, holders: &[Holder], now: Moment) {
        let before = std::mem::take(&mut self.arrivals);
        for holder in holders.iter().filter(|holder| holder.since.is_none()) {
            let key = (holder.kind, holder.id.clone());
            let arrival = before.get(&key).copied().unwrap_or(now.uptime);
            self.arrivals.insert(key, arrival);
        }
    }

    fn time_held_by(&self, holder: &Holder, taken: Moment) -> Duration {
        if let Some(since) = holder.since {
            return taken.time.duration_since(since).unwrap_or_default();
        }
        let arrival = self.arrivals.get(&(holder.kind, holder.id.clone()));
        arrival.map_or(Duration::ZERO, |&arrival| taken.uptime.saturating_sub(arrival))
    }

    /// The time from before its oldest hold began is no holder's doing, and does not count.
    fn idle_time(&self, holders: &[Holder], taken: Moment) -> Duration {
        let idle = self.idle_since.map_or(Duration::ZERO, |since| taken.uptime.saturating_sub(since));
        let held = holders.iter().map(|holder| self.time_held_by(holder, taken)).max();
        held.map_or(idle, |held| held.min(idle))
    }
}

/// An accelerator's busy share, or the share of its rate that a NIC uses.
fn load(device: &Device, sample: &Sample) -> Option<f64> {
    let Some(nic) = &device.nic else { return sample.busy };
    let bits = 8.0 * sample.sent_bytes_per_second?.max(sample.received_bytes_per_second?);
    Some((bits / (nic.rate_gbps().filter(|&rate| rate > 0.0)? * 1e9)).min(1.0))
}

impl Readings {
    /// Takes a round of samples.
    pub fn add(&mut self, inventory: &Inventory, samples: Samples, now: Moment) -> Interval {
        let seconds = self.taken.map_or(0.0, |taken| now.uptime.saturating_sub(taken.uptime).as_secs_f64());
        self.pasts.retain(|id, _| inventory.device(id).is_some());
        let mut devices = BTreeMap::new();
        for device in &inventory.devices {
            let sample = samples.get(&device.id);
            let past = self.pasts.entry(device.id.clone()).or_default();
            past.recent
                .push_back(sample.and_then(|sample| load(device, sample)).map(|load| (load * 100.0).round() / 100.0));
            past.recent.drain(..past.recent.len().saturating_sub(RECENT));
            past.follow_holders(&device.occupancy.holders, now);
            // A reading that fails neither starts nor ends an idle time.
            match sample.and_then(Sample::is_idle) {
                Some(true) => drop(past.idle_since.get_or_insert(now.uptime)),
                Some(false) => past.idle_since = None,
                None if sample.is_some_and(|sample| sample.processes.as_ref().is_some_and(|all| !all.is_empty())) => {
                    past.idle_since = None
                }
                None => {}
            }
            if let Some(sample) = sample.filter(|_| !device.is_nic()) {
                let counted = || {
                    Some(sample.energy_joules? - self.samples.get(&device.id)?.energy_joules?)
                        .filter(|joules| *joules >= 0.0)
                };
                // A partition has no energy of its own.
                let joules = counted()
                    .or(sample.power_watts.map(|watts| watts * seconds))
                    .filter(|_| device.partition.is_none());
                devices.insert(
                    device.id.clone(),
                    Work { busy: sample.busy, memory_bytes: sample.memory_used_bytes, joules },
                );
            }
        }
        self.samples = samples;
        self.taken = Some(now);
        Interval { seconds, devices }
    }

    /// `inventory` has its holders, and `processes` tells whose each of a device's processes is.
    pub fn usage<'a>(
        &self,
        inventory: Inventory,
        processes: impl Fn(&DeviceId) -> &'a [ProcessEntry],
        is_demo: bool,
        now: Moment,
    ) -> Usage {
        let taken = self.taken.unwrap_or(now);
        let of_device = |device: Device| {
            let sample = self.samples.get(&device.id).cloned().unwrap_or_default();
            let past = self.pasts.get(&device.id).cloned().unwrap_or_default();
            let with_memory = |process: &ProcessEntry| {
                let sampled = sample.processes.iter().flatten().find(|other| other.pid == process.pid);
                ProcessEntry { memory_bytes: sampled.and_then(|sampled| sampled.memory_bytes), ..process.clone() }
            };
            let idle_time = past.idle_time(&device.occupancy.holders, taken);
            DeviceUsage {
                state: device.health().state,
                busy: sample.busy,
                recent_busy: past.recent.into(),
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
                is_idle: sample.is_idle(),
                idle_seconds: sample.is_idle().map(|_| idle_time.as_secs()),
                processes: processes(&device.id).iter().map(with_memory).collect(),
                throttled: sample.throttled,
                errors: sample.errors,
                id: device.id,
                name: device.name,
                kind: device.kind,
                model: device.model,
                holders: device.occupancy.holders,
            }
        };
        let devices = inventory.devices.into_iter().filter(|device| !device.is_set_aside()).map(of_device).collect();
        Usage { schema: 1, time: taken.time, hostname: inventory.node.hostname, demo: is_demo, devices }
    }

    /// The pids that the samples have found on each device.
    pub fn processes(&self) -> BTreeMap<DeviceId, Vec<u32>> {
        let pids = |sample: &Sample| {
            Some(sample.processes.iter().flatten().map(|process| process.pid).collect::<Vec<_>>())
                .filter(|pids| !pids.is_empty())
        };
        self.samples.iter().filter_map(|(id, sample)| Some((id.clone(), pids(sample)?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;

    #[test]
    fn the_time_before_a_hold_is_not_idle_time() {
        let mut job = Holder::new(HolderKind::Job, "7".to_owned());
        job.since = Some(Moment::at(92).time);
        let pod = Holder::new(HolderKind::Pod, "ml/train".to_owned());

        for (holders, expected) in [(vec![], 100), (vec![job.clone()], 8), (vec![pod.clone()], 5), (vec![job, pod], 8)]
        {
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
            assert_eq!(
                readings.usage(inventory, |_| &[], false, Moment::at(100)).devices[0].idle_seconds,
                Some(expected)
            );
        }
    }

    #[test]
    fn idle_time_and_energy_follow_the_samples() {
        let inventory = inventory_of("goya");
        let id = &inventory.devices[0].id;
        let mut readings = Readings::default();
        let mut round = |seconds: u64, busy: Option<f64>, joules: f64| {
            let mut sample = Sample::default();
            sample.busy = busy;
            sample.energy_joules = Some(joules);
            let interval = readings.add(&inventory, [(id.clone(), sample)].into(), Moment::at(seconds));
            let usage = readings.usage(inventory.clone(), |_| &[], false, Moment::at(seconds));
            (usage.devices[0].idle_seconds, interval.devices[id].joules)
        };
        assert_eq!(round(0, Some(0.0), 100.0), (Some(0), None));
        assert_eq!(round(5, None, 150.0), (None, Some(50.0)));
        assert_eq!(round(10, Some(0.01), 20.0), (Some(10), None));
        assert_eq!(round(15, Some(0.5), 30.0), (Some(0), Some(10.0)));
    }
}
