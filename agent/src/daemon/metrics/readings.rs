//! The metrics that come from the last readings. A reading that a device lacks has no series.

use devagent_catalog::nvidia::is_first_of_its_gpu_instance;
use devagent_catalog::{Inventory, Throttle};

use crate::base::time::Moment;
use crate::daemon::metrics::scrape::{Labels, Metric, Scrape, device_labels};
use crate::protocol::usage::DeviceUsage;
use crate::telemetry::readings::Readings;

const THROTTLE_REASONS: [Throttle; 5] = [
    Throttle::Power,
    Throttle::Thermal,
    Throttle::Current,
    Throttle::Hardware,
    Throttle::PowerBrake,
];

/// A metric that has at most one series for each device.
struct Reading {
    name: &'static str,
    help: &'static str,
    value: fn(&DeviceUsage) -> Option<f64>,
}

const GAUGES: [Reading; 7] = [
    Reading {
        name: "device_busy_ratio",
        help: "The share of time for which the device is at work",
        value: |device| device.busy,
    },
    Reading {
        name: "device_memory_used_bytes",
        help: "The device's memory in use",
        value: |device| Some(device.memory_used_bytes? as f64),
    },
    Reading {
        name: "device_memory_bytes",
        help: "All of the device's memory",
        value: |device| Some(device.memory_bytes? as f64),
    },
    Reading {
        name: "device_power_watts",
        help: "A card's power, on its first partition",
        value: |device| device.power_watts,
    },
    Reading {
        name: "device_temperature_celsius",
        help: "The chip's temperature",
        value: |device| device.temperature_celsius,
    },
    Reading {
        name: "device_clock_hertz",
        help: "The clock of the chip's cores",
        value: |device| Some(f64::from(device.clock_mhz?) * 1e6),
    },
    Reading {
        name: "device_idle_seconds",
        help: "For how long the device has done nothing",
        value: |device| Some(device.idle_seconds? as f64),
    },
];

const COUNTERS: [Reading; 3] = [
    Reading {
        name: "device_energy_joules",
        help: "A card's energy, on its first partition",
        value: |device| device.energy_joules,
    },
    Reading {
        name: "device_sent_bytes",
        help: "What a NIC, or an accelerator's direct links, have sent",
        value: |device| Some(device.sent_bytes? as f64),
    },
    Reading {
        name: "device_received_bytes",
        help: "What a NIC, or an accelerator's direct links, have received",
        value: |device| Some(device.received_bytes? as f64),
    },
];

pub(super) fn add(scrape: &mut Scrape, readings: &Readings, inventory: Inventory) {
    let devices = &summable_usage(readings, inventory);
    for reading in &GAUGES {
        add_series(scrape.gauge(reading.name, reading.help), reading, devices);
    }
    for reading in &COUNTERS {
        add_series(scrape.counter(reading.name, reading.help), reading, devices);
    }
    add_throttling(scrape, devices);
    add_errors(scrape, devices);
}

/// Memory that several compute instances share goes to the first of them, so that sums add up.
fn summable_usage(readings: &Readings, inventory: Inventory) -> Vec<DeviceUsage> {
    let mut sharers = Vec::new();
    for device in &inventory.devices {
        if !is_first_of_its_gpu_instance(&inventory, device) {
            sharers.push(device.id.clone());
        }
    }

    let mut usage = readings.usage(inventory, |_| &[], false, Moment::now());
    for device in &mut usage.devices {
        if sharers.contains(&device.id) {
            device.memory_bytes = None;
            device.memory_used_bytes = None;
        }
    }
    usage.devices
}

fn add_series(metric: &mut Metric, reading: &Reading, devices: &[DeviceUsage]) {
    for device in devices {
        if let Some(value) = (reading.value)(device) {
            metric.add(labels(device), value);
        }
    }
}

fn add_throttling(scrape: &mut Scrape, devices: &[DeviceUsage]) {
    let metric = scrape.gauge(
        "device_throttled",
        "1 while the device is slowed for this reason",
    );
    for device in devices {
        let Some(active_reasons) = &device.throttled else {
            continue;
        };
        for reason in THROTTLE_REASONS {
            let mut labels = labels(device);
            labels.push(("reason", reason.to_string()));
            metric.add(labels, f64::from(active_reasons.contains(&reason)));
        }
    }
}

fn add_errors(scrape: &mut Scrape, devices: &[DeviceUsage]) {
    let metric = scrape.counter("device_errors", "The driver's error counters");
    for device in devices {
        for (name, count) in &device.errors {
            let mut labels = labels(device);
            labels.push(("error", name.clone()));
            metric.add(labels, *count as f64);
        }
    }
}

fn labels(device: &DeviceUsage) -> Labels {
    device_labels(&device.name, &device.id, device.kind)
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Numbering, Sample, Samples};

    use super::*;
    use crate::base::testing::inventory_of;

    #[test]
    fn compute_instances_of_one_gpu_instance_count_its_memory_once() {
        let mut inventory = inventory_of("a100-mig");
        inventory
            .devices
            .retain(|device| device.partition.is_some());
        inventory.devices.truncate(3);

        let mut samples = Samples::new();
        for (device, gpu_instance) in inventory.devices.iter_mut().zip([1, 1, 2]) {
            device.numbers.insert(Numbering::GpuInstance, gpu_instance);
            device.memory_bytes = Some(100);
            let mut sample = Sample::default();
            sample.memory_used_bytes = Some(40);
            samples.insert(device.id.clone(), sample);
        }
        let mut readings = Readings::default();
        readings.add(&inventory, samples, Moment::at(0));

        let memory: Vec<_> = summable_usage(&readings, inventory)
            .iter()
            .map(|device| (device.memory_used_bytes, device.memory_bytes))
            .collect();
        let counted = (Some(40), Some(100));
        assert_eq!(memory, [counted, (None, None), counted]);
    }
}
