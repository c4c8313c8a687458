//! Takes rounds of samples, and works out the rates that need two of them.

mod bounds;
mod sleep;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;

use self::sleep::Pauses;
use crate::family::rules::{SampleSource, Sampling};
use crate::kernel::link::is_asleep;
use crate::kernel::open_files::{OpenFiles, Search};
use crate::kernel::power::may_sleep;
use crate::model::device::{Device, DeviceId};
use crate::model::family::Kind;
use crate::model::inventory::Inventory;
use crate::model::pci::PciAddress;
use crate::model::sample::{Effort, ProbedSample, Sample};
use crate::root::Root;

/// How long a driver that has refused a query is left alone.
const REST_PERIOD: Duration = Duration::from_secs(60);

pub type Samples = BTreeMap<DeviceId, Sample>;
/// A function that asks the process which loads a vendor's library to sample these cards.
pub type Probe<'a> = &'a dyn Fn(&[(PciAddress, Effort)]) -> Vec<ProbedSample>;

#[derive(Debug, Default)]
pub struct Sampler {
    last_round: Option<Round>,
    /// When each resting device may be asked again.
    resting_until: HashMap<DeviceId, Instant>,
    search: Arc<Search>,
    pauses: Pauses,
    leased: HashSet<DeviceId>,
}

#[derive(Debug)]
struct Round {
    time: Instant,
    samples: Samples,
}

#[derive(Clone, Copy, PartialEq)]
enum PowerState {
    Awake,
    /// A GPU that is awake, and that its driver suspends once nothing asks it anything.
    MaySleep,
    Asleep,
}

/// One card, with its partitions in their order.
#[derive(Clone)]
struct Card {
    directory: String,
    devices: Vec<Device>,
    effort: Effort,
    power_state: PowerState,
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

    fn read_power_state(&self, root: &Root) -> PowerState {
        if self.devices.iter().any(Device::is_nic) {
            return PowerState::Awake;
        }
        let Some(pci) = self.pci() else {
            return PowerState::Awake;
        };
        let function = root.sys(format_args!("bus/pci/devices/{pci}"));
        if is_asleep(&function) {
            return PowerState::Asleep;
        }

        let is_gpu = self.devices.iter().all(|device| device.kind == Kind::Gpu);
        if is_gpu && may_sleep(&function) {
            PowerState::MaySleep
        } else {
            PowerState::Awake
        }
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
    /// Names the devices that have a holder which the inventory does not show.
    pub fn set_leased(&mut self, devices: HashSet<DeviceId>) {
        self.leased = devices;
    }

    /// Samples every device that has a driver. `effort` says how much each may cost. A read that
    /// blocks is given up, and named in its device's sample.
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
        let cards = root.guarded(move |root| with_power_states(root, &cards));
        let open_files = self.open_files(root, &cards);

        let mut samples = Samples::new();
        let mut to_read = Vec::new();
        for card in cards {
            match self.samples_without_reading(&card, &open_files) {
                Some(known) => samples.extend(known),
                None => to_read.push(card),
            }
        }

        let probed = probe_library(&to_read, probe);
        let to_read = Arc::new(to_read);
        let cards = to_read.clone();
        samples.extend(root.guarded(move |root| sample_cards(root, &cards, &probed, &open_files)));

        self.start_rests(&samples);
        self.complete(inventory, &mut samples);
        self.offer_pauses(&to_read, &samples);
        self.last_round = Some(Round {
            time: Instant::now(),
            samples: samples.clone(),
        });
        samples
    }

    /// The samples of a card that is asleep or is left to fall asleep. `None` if it is to be read.
    fn samples_without_reading(&mut self, card: &Card, open_files: &OpenFiles) -> Option<Samples> {
        if card.power_state == PowerState::Asleep {
            self.pauses.forget(&card.directory);
            let sample = Sample {
                is_suspended: true,
                ..Sample::default()
            };
            let ids = card.devices.iter().map(|device| device.id.clone());
            return Some(ids.map(|id| (id, sample.clone())).collect());
        }
        if !self.may_sleep(card) {
            self.pauses.forget(&card.directory);
            return None;
        }

        // A family that reads files knows which of them keep its cards awake. Any call of a library
        // does.
        if card.effort == Effort::Cheap {
            if card.source() == Some(SampleSource::Library) {
                return Some(Samples::new());
            }
            return None;
        }
        if !self.pauses.is_paused(&card.directory, Instant::now()) {
            return None;
        }
        self.repeat_samples(card, open_files)
    }

    fn may_sleep(&self, card: &Card) -> bool {
        let is_held = card.devices.iter().any(|device| {
            self.leased.contains(&device.id)
                || !device.occupancy.holders.is_empty()
                || !device.processes.is_empty()
        });
        card.power_state == PowerState::MaySleep && !is_held
    }

    /// The card's last samples, unless a process is known to have come or gone since.
    fn repeat_samples(&self, card: &Card, open_files: &OpenFiles) -> Option<Samples> {
        let last_round = self.last_round.as_ref()?;
        let mut samples = Samples::new();
        for device in &card.devices {
            let mut sample = last_round.samples.get(&device.id)?.clone();
            if card.source() == Some(SampleSource::OpenFiles)
                && has_other_users(device, &sample, open_files)
            {
                return None;
            }
            sample.has_old_counters = true;
            sample.overdue.clear();
            samples.insert(device.id.clone(), sample);
        }
        Some(samples)
    }

    /// Only a round for someone who watches has all the readings that a pause then repeats.
    fn offer_pauses(&mut self, cards: &[Card], samples: &Samples) {
        for card in cards {
            if card.effort != Effort::Full || !self.may_sleep(card) {
                continue;
            }
            let is_idle = card
                .devices
                .iter()
                .all(|device| samples.get(&device.id).is_some_and(shows_no_load));
            if is_idle {
                self.pauses.offer(&card.directory, Instant::now());
            }
        }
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
                power_state: PowerState::Awake,
            });
        }
        cards
    }

    /// The open device files of those cards whose samples come from them.
    fn open_files(&mut self, root: &Root, cards: &[Card]) -> OpenFiles {
        let cards = cards
            .iter()
            .filter(|card| card.source() == Some(SampleSource::OpenFiles))
            .filter(|card| card.power_state != PowerState::Asleep)
            .collect_vec();
        if cards.iter().all(|card| card.effort == Effort::Cheap) {
            return OpenFiles::default();
        }

        let device_files: HashSet<String> = cards
            .iter()
            .flat_map(|card| &card.devices)
            .flat_map(|device| device.nodes.clone())
            .collect();
        let last = self.search.clone();
        let search = root.guarded(move |root| last.renewed(root, &device_files, Instant::now()));
        self.search = Arc::new(search);
        self.search.open_files()
    }

    fn start_rests(&mut self, samples: &Samples) {
        for (id, sample) in samples {
            if sample.needs_rest {
                self.resting_until
                    .insert(id.clone(), Instant::now() + REST_PERIOD);
            }
        }
    }

    /// Adds the rates since the last round, and takes out what cannot be true.
    fn complete(&self, inventory: &Inventory, samples: &mut Samples) {
        for device in &inventory.devices {
            let Some(sample) = samples.get_mut(&device.id) else {
                continue;
            };
            bounds::drop_impossible(sample, device.memory_bytes);

            if let Some(last_round) = &self.last_round
                && let Some(last) = last_round.samples.get(&device.id)
                && !sample.has_old_counters
                && !last.has_old_counters
            {
                let seconds = last_round.time.elapsed().as_secs_f64();
                bounds::drop_energy_jump(sample, last, seconds);
                add_rates(sample, last, seconds);
                bounds::drop_impossible(sample, device.memory_bytes);
            }
        }
    }
}

fn with_power_states(root: &Root, cards: &[Card]) -> Vec<Card> {
    let mut cards = cards.to_vec();
    for card in &mut cards {
        card.power_state = card.read_power_state(root);
    }
    cards
}

/// A load that comes from a counter is known only from the second sample on.
fn shows_no_load(sample: &Sample) -> bool {
    let awaits_rate = sample.busy.is_none() && sample.idle_seconds.is_some();
    !awaits_rate && sample.is_idle() == Some(true)
}

fn has_other_users(device: &Device, last: &Sample, open_files: &OpenFiles) -> bool {
    let users = open_files.users(&device.nodes, None);
    let now: BTreeSet<u32> = users.iter().flatten().map(|user| user.pid).collect();
    let before = last.processes.iter().flatten().map(|user| user.pid);
    now != before.collect::<BTreeSet<u32>>()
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
        let blocked_before = root.blocked_reads().len();
        let mut of_card = card.sample(&sampling);
        if let Some(first) = of_card.first_mut() {
            let blocked = root.blocked_reads().into_iter().skip(blocked_before);
            first.overdue.extend(blocked.unique());
        }

        for (device, sample) in card.devices.iter().zip(of_card) {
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
