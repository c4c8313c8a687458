//! Takes rounds of samples, and works out the rates that need two of them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use itertools::Itertools;

use crate::family::rules::{SampleSource, Sampling};
use crate::kernel::link::is_asleep;
use crate::kernel::open_files::OpenFiles;
use crate::model::device::{Device, DeviceId};
use crate::model::inventory::Inventory;
use crate::model::pci::PciAddress;
use crate::model::sample::{Effort, ProbedSample, Sample};
use crate::root::Root;

/// How long a driver that has refused a query is left alone.
const REST_PERIOD: Duration = Duration::from_secs(60);
/// The open files are kept for this many times as long as the search for them took, which bounds
/// the share of time that is spent searching.
const OPEN_FILES_CACHE_FACTOR: u32 = 500;

pub type Samples = BTreeMap<DeviceId, Sample>;
/// A function that asks the process which loads a vendor's library to sample these cards.
pub type Probe<'a> = &'a dyn Fn(&[(PciAddress, Effort)]) -> Vec<ProbedSample>;

#[derive(Debug, Default)]
pub struct Sampler {
    last_round: Option<Round>,
    /// When each resting device may be asked again.
    resting_until: HashMap<DeviceId, Instant>,
    cached_open_files: Option<CachedOpenFiles>,
}

#[derive(Debug)]
struct Round {
    time: Instant,
    samples: Samples,
}

#[derive(Debug)]
struct CachedOpenFiles {
    open_files: OpenFiles,
    valid_until: Instant,
}

/// One card, with its partitions in their order.
#[derive(Clone)]
struct Card {
    directory: String,
    devices: Vec<Device>,
    effort: Effort,
}

impl Card {
    fn source(&self) -> Option<SampleSource> {
        self.devices
            .first()
            .map(|device| device.family.rules().sample_source())
    }

    fn pci(&self) -> Option<PciAddress> {
        self.devices.first()?.pci
    }

    fn is_suspended(&self, root: &Root) -> bool {
        if self.devices.iter().any(Device::is_nic) {
            return false;
        }
        let Some(pci) = self.pci() else {
            return false;
        };
        is_asleep(&root.sys(format_args!("bus/pci/devices/{pci}")))
    }

    /// One sample for each of the card's devices, in their order.
    fn sample(&self, sampling: &Sampling<'_>) -> Vec<Sample> {
        let Some(first) = self.devices.first() else {
            return Vec::new();
        };
        let directory = sampling.root.at(&self.directory);
        let devices = self.devices.iter().collect_vec();
        first.family.rules().sample(sampling, &directory, &devices)
    }
}

impl Sampler {
    /// Samples every device that has a driver. `effort` says how much each may cost. A read that
    /// blocks is given up.
    pub fn take(
        &mut self,
        root: &Root,
        inventory: &Inventory,
        effort: &dyn Fn(&Device) -> Effort,
        probe: Probe<'_>,
    ) -> Samples {
        self.resting_until
            .retain(|_, until| *until > Instant::now());
        let cards = self.cards_to_sample(inventory, effort);
        let (asleep, awake): (Vec<Card>, Vec<Card>) = root.guarded(move |root| {
            cards
                .iter()
                .cloned()
                .partition(|card| card.is_suspended(root))
        });

        let probed = probe_library(&awake, probe);
        let open_files = self.open_files(root, &awake);
        let mut samples =
            root.guarded(move |root| sample_cards(root, &awake, &probed, &open_files));
        for device in asleep.into_iter().flat_map(|card| card.devices) {
            let sample = Sample {
                is_suspended: true,
                ..Sample::default()
            };
            samples.insert(device.id, sample);
        }

        self.start_rests(&samples);
        self.add_rates_since_last_round(&mut samples);
        self.last_round = Some(Round {
            time: Instant::now(),
            samples: samples.clone(),
        });
        samples
    }

    fn cards_to_sample(
        &self,
        inventory: &Inventory,
        effort: &dyn Fn(&Device) -> Effort,
    ) -> Vec<Card> {
        let mut by_directory: HashMap<String, Vec<Device>> = HashMap::new();
        for device in &inventory.devices {
            if device.is_set_aside() || self.resting_until.contains_key(&device.id) {
                continue;
            }
            if device.is_nic() && effort(device) != Effort::Full {
                continue;
            }
            if let Some(directory) = device.sysfs.clone() {
                by_directory
                    .entry(directory)
                    .or_default()
                    .push(device.clone());
            }
        }

        let mut cards = Vec::new();
        for (directory, mut devices) in by_directory {
            devices
                .sort_by_key(|device| device.partition.as_ref().map(|partition| partition.index));
            let effort = devices.iter().map(effort).max().unwrap_or(Effort::Cheap);
            cards.push(Card {
                directory,
                devices,
                effort,
            });
        }
        cards
    }

    /// The open device files of those cards whose samples come from them.
    fn open_files(&mut self, root: &Root, cards: &[Card]) -> OpenFiles {
        let cards = cards
            .iter()
            .filter(|card| card.source() == Some(SampleSource::OpenFiles))
            .collect_vec();
        if cards.iter().all(|card| card.effort == Effort::Cheap) {
            return OpenFiles::default();
        }
        if let Some(cached) = &self.cached_open_files
            && cached.valid_until > Instant::now()
        {
            return cached.open_files.clone();
        }

        let device_files: HashSet<String> = cards
            .iter()
            .flat_map(|card| &card.devices)
            .flat_map(|device| device.nodes.clone())
            .collect();
        let start = Instant::now();
        let open_files = root.guarded(move |root| OpenFiles::find(root, &device_files));
        self.cached_open_files = Some(CachedOpenFiles {
            valid_until: start + start.elapsed() * OPEN_FILES_CACHE_FACTOR,
            open_files: open_files.clone(),
        });
        open_files
    }

    fn start_rests(&mut self, samples: &Samples) {
        for (id, sample) in samples {
            if sample.needs_rest {
                self.resting_until
                    .insert(id.clone(), Instant::now() + REST_PERIOD);
            }
        }
    }

    fn add_rates_since_last_round(&self, samples: &mut Samples) {
        let Some(last_round) = &self.last_round else {
            return;
        };
        let seconds = last_round.time.elapsed().as_secs_f64();
        for (id, sample) in samples {
            if let Some(last) = last_round.samples.get(id) {
                add_rates(sample, last, seconds);
            }
        }
    }
}

/// Asks for the samples that come from a vendor's library. If there are none, no probe is made.
fn probe_library(cards: &[Card], probe: Probe<'_>) -> Vec<ProbedSample> {
    let mut wanted = Vec::new();
    for card in cards {
        if card.source() == Some(SampleSource::Library)
            && let Some(pci) = card.pci()
        {
            wanted.push((pci, card.effort));
        }
    }

    if wanted.is_empty() {
        return Vec::new();
    }
    probe(&wanted)
}

fn sample_cards(
    root: &Root,
    cards: &[Card],
    probed: &[ProbedSample],
    open_files: &OpenFiles,
) -> Samples {
    let mut samples = Samples::new();
    for card in cards {
        let sampling = Sampling {
            root,
            effort: card.effort,
            probed,
            open_files,
        };
        for (device, sample) in card.devices.iter().zip(card.sample(&sampling)) {
            samples.insert(device.id.clone(), sample);
        }
    }
    samples
}

/// Works out rates from the counters of a sample and of the one taken `seconds` before it. A load
/// or a power that the device reports itself is kept.
fn add_rates(sample: &mut Sample, last: &Sample, seconds: f64) {
    if sample.busy.is_none() {
        let busy = rate(sample.busy_seconds, last.busy_seconds, seconds);
        let idle = rate(sample.idle_seconds, last.idle_seconds, seconds);
        let load = busy.or(idle.map(|idle| 1.0 - idle));
        sample.busy = load.map(|load| load.clamp(0.0, 1.0));
    }
    if sample.power_watts.is_none() {
        sample.power_watts = rate(sample.energy_joules, last.energy_joules, seconds);
    }
    sample.sent_bytes_per_second = byte_rate(sample.sent_bytes, last.sent_bytes, seconds);
    sample.received_bytes_per_second =
        byte_rate(sample.received_bytes, last.received_bytes, seconds);
}

/// How fast a counter has grown. A counter that has fallen was reset, and gives no rate.
fn rate(now: Option<f64>, before: Option<f64>, seconds: f64) -> Option<f64> {
    per_second(now? - before?, seconds)
}

/// As [`rate`], for a counter that may be too large for an `f64` to hold exactly.
fn byte_rate(now: Option<u64>, before: Option<u64>, seconds: f64) -> Option<f64> {
    let growth = now?.checked_sub(before?)?;
    per_second(growth as f64, seconds)
}

fn per_second(growth: f64, seconds: f64) -> Option<f64> {
    let rate = growth / seconds;
    if !rate.is_finite() || rate < 0.0 {
        return None;
    }
    Some(rate)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counters_at(count: u32) -> Sample {
        Sample {
            busy_seconds: Some(f64::from(count) / 10.0),
            energy_joules: Some(count.into()),
            sent_bytes: Some(count.into()),
            ..Sample::default()
        }
    }

    /// The load, the power and the rate of sending, if the counters stood at 10 four seconds ago.
    fn rates(mut sample: Sample) -> [Option<f64>; 3] {
        add_rates(&mut sample, &counters_at(10), 4.0);
        [
            sample.busy,
            sample.power_watts,
            sample.sent_bytes_per_second,
        ]
    }

    #[test]
    fn rates_come_from_counters_unless_those_were_reset() {
        assert_eq!(rates(counters_at(30)), [Some(0.5), Some(5.0), Some(5.0)]);
        assert_eq!(rates(counters_at(3)), [None; 3]);
    }
}
