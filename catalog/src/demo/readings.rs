//! Made-up readings for the built-in machines, which move with the time as those of a busy node
//! would.

use std::f64::consts::TAU;
use std::time::SystemTime;

use crate::model::device::Device;
use crate::model::health::HealthState;
use crate::model::inventory::Inventory;
use crate::model::nic::Nic;
use crate::model::sample::{Sample, Throttle};
use crate::sample::Samples;

const CARD_POWER: PowerRange = PowerRange {
    idle_watts: 70.0,
    full_watts: 550.0,
};
/// The power of a display adapter, or of a part of a CPU.
const SMALL_DEVICE_POWER: PowerRange = PowerRange {
    idle_watts: 1.0,
    full_watts: 12.0,
};
/// What an accelerator's direct links carry under full load.
const LINK_BYTES_PER_SECOND: f64 = 60e9;
/// The made-up counters start again after this many seconds.
const COUNTER_PERIOD: f64 = 30.0 * 86_400.0;

/// The power that a device draws when idle and under full load.
struct PowerRange {
    idle_watts: f64,
    full_watts: f64,
}

/// A load that swings around its mean.
struct Wave {
    mean: f64,
    swing: f64,
    period: f64,
}

impl Wave {
    /// The load of the device at this position of the inventory. Of every eight devices, two are
    /// idle, and the others work in various ways.
    fn of(position: usize) -> Self {
        let (mean, swing) = match position % 8 {
            0 => (0.92, 0.07),
            1 => (0.9, 0.09),
            2 => (0.62, 0.35),
            4 => (0.8, 0.18),
            5 => (0.35, 0.3),
            6 => (0.95, 0.04),
            _ => (0.0, 0.0),
        };
        let period = 23.0 + 7.0 * (position % 5) as f64;
        Self {
            mean,
            swing,
            period,
        }
    }

    fn at(&self, seconds: f64) -> f64 {
        self.mean + self.swing * (TAU * seconds / self.period).sin()
    }

    /// The load summed up to this time.
    fn total(&self, seconds: f64) -> f64 {
        self.mean * seconds
            + self.swing * self.period / TAU * (1.0 - (TAU * seconds / self.period).cos())
    }
}

pub fn samples(inventory: &Inventory, time: SystemTime) -> Samples {
    let since_epoch = time
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    let seconds = since_epoch.as_secs_f64() % COUNTER_PERIOD;

    let mut samples = Samples::new();
    for (position, device) in inventory.devices.iter().enumerate() {
        if device.is_set_aside() || device.health().state == HealthState::Incomplete {
            continue;
        }
        let wave = Wave::of(position);
        let sample = match &device.nic {
            Some(nic) => nic_sample(nic, &wave, seconds),
            None => accelerator_sample(device, &wave, seconds),
        };
        samples.insert(device.id.clone(), sample);
    }
    samples
}

fn nic_sample(nic: &Nic, wave: &Wave, seconds: f64) -> Sample {
    let mut sample = Sample {
        errors: [("link_downed".to_owned(), 0)].into(),
        ..Sample::default()
    };
    let bytes_per_second = nic.rate_gbps().unwrap_or(100.0) * 1e9 / 8.0;
    add_traffic(&mut sample, wave, seconds, bytes_per_second);
    sample
}

fn accelerator_sample(device: &Device, wave: &Wave, seconds: f64) -> Sample {
    let mut sample = card_sample(device, wave, seconds);
    if let Some(partition) = &device.partition {
        sample = sample.for_partition(partition.index == 0);
    }

    sample.busy = Some((wave.at(seconds) * 100.0).round() / 100.0);
    sample.memory_used_bytes = device
        .memory_bytes
        .map(|total| truncate(total as f64 * wave.mean * 0.9));
    sample.processes = Some(Vec::new());
    sample
}

/// The readings that belong to a device's whole card.
fn card_sample(device: &Device, wave: &Wave, seconds: f64) -> Sample {
    let is_small = device.partition.is_none() && device.form_noun().is_some();
    let PowerRange {
        idle_watts,
        full_watts,
    } = if is_small {
        SMALL_DEVICE_POWER
    } else {
        CARD_POWER
    };
    let load_watts = full_watts - idle_watts;

    let load = wave.at(seconds);
    let mut throttled = Vec::new();
    if load > 0.985 {
        throttled.push(Throttle::Power);
    }

    let mut sample = Sample {
        power_watts: Some((idle_watts + load_watts * load).round()),
        energy_joules: Some((idle_watts * seconds + load_watts * wave.total(seconds)).round()),
        temperature_celsius: Some((33.0 + 30.0 * wave.mean + 12.0 * load).round()),
        clock_mhz: Some(if load > 0.0 { 1755 } else { 345 }),
        throttled: Some(throttled),
        errors: [("ecc_corrected".to_owned(), 0)].into(),
        ..Sample::default()
    };
    if !device.links.is_empty() {
        add_traffic(&mut sample, wave, seconds, LINK_BYTES_PER_SECOND);
    }
    sample
}

fn add_traffic(sample: &mut Sample, wave: &Wave, seconds: f64, most_bytes_per_second: f64) {
    let sent = most_bytes_per_second * 0.9;
    let received = most_bytes_per_second * 0.85;
    sample.sent_bytes = Some(truncate(sent * wave.total(seconds)));
    sample.received_bytes = Some(truncate(received * wave.total(seconds)));
    sample.sent_bytes_per_second = Some(sent * wave.at(seconds));
    sample.received_bytes_per_second = Some(received * wave.at(seconds));
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "the made-up amounts are far below the type's limit"
)]
fn truncate(amount: f64) -> u64 {
    amount as u64
}
