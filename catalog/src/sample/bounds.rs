//! Takes out the figures that cannot be true. Drivers give such figures for "no value", after a
//! reset, and when a sensor fails.
//!
//! Each bound lies well beyond what any device does, so that no true figure is lost.

use std::ops::RangeInclusive;

use crate::model::sample::Sample;

const SHARE: RangeInclusive<f64> = 0.0..=1.0;
const PERCENT: RangeInclusive<f64> = 0.0..=100.0;
const CELSIUS: RangeInclusive<f64> = -60.0..=150.0;
const MAX_WATTS: f64 = 5000.0;
const WATTS: RangeInclusive<f64> = 0.0..=MAX_WATTS;
/// Ten years at the highest power.
const JOULES: RangeInclusive<f64> = 0.0..=MAX_WATTS * 10.0 * 365.0 * 86_400.0;
const CLOCK_MHZ: RangeInclusive<u32> = 0..=10_000;
const MEMORY_CLOCK_MHZ: RangeInclusive<u32> = 0..=40_000;
const BYTES_PER_SECOND: RangeInclusive<f64> = 0.0..=1e13;
/// The bound for a device whose size is unknown: 64 TiB.
const MAX_MEMORY_BYTES: u64 = 1 << 46;
/// A counter that has all bits set has no value.
const BYTE_COUNT: RangeInclusive<u64> = 0..=u64::MAX - 1;
/// A million errors a second would not get there in a century.
const ERROR_COUNT: RangeInclusive<u64> = 0..=1 << 52;

/// `memory_bytes` is the size of the sample's device.
pub(super) fn drop_impossible(sample: &mut Sample, memory_bytes: Option<u64>) {
    keep_within(&mut sample.busy, SHARE);
    keep_within(&mut sample.temperature_celsius, CELSIUS);
    keep_within(&mut sample.power_watts, WATTS);
    keep_within(&mut sample.energy_joules, JOULES);
    keep_within(&mut sample.clock_mhz, CLOCK_MHZ);
    keep_within(&mut sample.memory_clock_mhz, MEMORY_CLOCK_MHZ);
    keep_within(&mut sample.sent_bytes, BYTE_COUNT);
    keep_within(&mut sample.received_bytes, BYTE_COUNT);
    keep_within(&mut sample.sent_bytes_per_second, BYTES_PER_SECOND);
    keep_within(&mut sample.received_bytes_per_second, BYTES_PER_SECOND);
    sample.errors.retain(|_, count| ERROR_COUNT.contains(count));

    let size = memory_bytes.unwrap_or(MAX_MEMORY_BYTES);
    keep_within(&mut sample.memory_used_bytes, 0..=size);
    for process in sample.processes.iter_mut().flatten() {
        keep_within(&mut process.memory_bytes, 0..=size);
    }

    // What is free or reserved is no more certain than what is in use.
    if sample.memory_used_bytes.is_none() {
        sample.vendor_fields.retain(|name, _| !is_memory(name));
    }
    sample
        .vendor_fields
        .retain(|name, value| range_of_field(name, size).contains(value));
}

/// Takes out an energy counter that has grown faster than any device draws power. `last` was taken
/// `seconds` earlier.
pub(super) fn drop_energy_jump(sample: &mut Sample, last: &Sample, seconds: f64) {
    // Some counters move only about once a second.
    if let (Some(now), Some(before)) = (sample.energy_joules, last.energy_joules)
        && now - before > MAX_WATTS * (seconds + 1.0)
    {
        sample.energy_joules = None;
        sample.vendor_fields.remove("DEV_TOTAL_ENERGY_CONSUMPTION");
    }
}

fn keep_within<T: PartialOrd>(figure: &mut Option<T>, range: RangeInclusive<T>) {
    figure.take_if(|value| !range.contains(value));
}

fn is_memory(field: &str) -> bool {
    field.starts_with("DEV_FB_")
}

/// The last word of a DCGM field's name tells its quantity.
fn range_of_field(name: &str, memory_bytes: u64) -> RangeInclusive<f64> {
    if is_memory(name) {
        return 0.0..=(memory_bytes >> 20) as f64;
    }
    match name.rsplit('_').next() {
        Some("UTIL") => PERCENT,
        Some("ACTIVE" | "FAILURE") => SHARE,
        Some("TEMP") => CELSIUS,
        Some("USAGE") => WATTS,
        Some("CONSUMPTION") => 0.0..=JOULES.end() * 1000.0,
        Some("BYTES") => BYTES_PER_SECOND,
        _ => 0.0..=*ERROR_COUNT.end() as f64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::sample::ProcessUse;

    const SIZE: u64 = 80 << 30;

    fn with_fields(mut sample: Sample, fields: &[(&str, f64)]) -> Sample {
        for &(name, value) in fields {
            sample.vendor_fields.insert(name.to_owned(), value);
        }
        sample
    }

    fn process(memory_bytes: Option<u64>) -> Option<Vec<ProcessUse>> {
        Some(vec![ProcessUse {
            pid: 7,
            memory_bytes,
        }])
    }

    #[test]
    fn the_figures_of_a_card_at_its_limits_are_kept() {
        let hard_at_work = Sample {
            busy: Some(1.0),
            temperature_celsius: Some(115.0),
            power_watts: Some(2300.0),
            energy_joules: Some(4e10),
            clock_mhz: Some(3400),
            memory_clock_mhz: Some(17_001),
            memory_used_bytes: Some(SIZE),
            sent_bytes: Some(1 << 63),
            sent_bytes_per_second: Some(1.8e12),
            errors: [("ecc_corrected".to_owned(), 20_000_000_000)].into(),
            processes: process(Some(SIZE)),
            ..Sample::default()
        };
        let fields = [
            ("DEV_FB_FREE", 0.0),
            ("DEV_ENC_UTIL", 100.0),
            ("DEV_TOTAL_ENERGY_CONSUMPTION", 4e13),
            ("PROF_PCIE_TX_BYTES", 1.2e11),
        ];
        let mut sample = with_fields(hard_at_work, &fields);
        let before = sample.clone();
        drop_impossible(&mut sample, Some(SIZE));
        assert_eq!(sample, before);
    }

    #[test]
    fn each_impossible_figure_goes_and_its_process_stays() {
        let garbled = Sample {
            busy: Some(f64::NAN),
            temperature_celsius: Some(-273.0),
            power_watts: Some(65_535.0),
            energy_joules: Some(u64::MAX as f64 / 1e6),
            clock_mhz: Some(65_535),
            memory_clock_mhz: Some(u32::MAX),
            memory_used_bytes: Some(SIZE + 1),
            received_bytes: Some(u64::MAX),
            received_bytes_per_second: Some(1e17),
            errors: [("ecc_corrected".to_owned(), u64::MAX)].into(),
            processes: process(Some(SIZE + 1)),
            ..Sample::default()
        };
        let fields = [
            ("DEV_FB_FREE", 5.0),
            ("DEV_MEM_COPY_UTIL", 101.0),
            ("DEV_MEMORY_TEMP", 255.0),
            ("DEV_POWER_USAGE", 4e6),
            ("DEV_TOTAL_ENERGY_CONSUMPTION", u64::MAX as f64),
            ("PROF_DRAM_ACTIVE", 1.5),
            ("PROF_PCIE_RX_BYTES", -1.0),
        ];
        let mut sample = with_fields(garbled, &fields);
        drop_impossible(&mut sample, Some(SIZE));

        let expected = Sample {
            processes: process(None),
            ..Sample::default()
        };
        assert_eq!(sample, expected);
    }

    #[test]
    fn an_energy_counter_may_not_outrun_the_highest_power() {
        let last = Sample {
            energy_joules: Some(100.0),
            ..Sample::default()
        };
        for (joules, expected) in [(7100.0, Some(7100.0)), (3.0, Some(3.0)), (1e9, None)] {
            let mut sample = last.clone();
            sample.energy_joules = Some(joules);
            drop_energy_jump(&mut sample, &last, 5.0);
            assert_eq!(sample.energy_joules, expected);
        }
    }
}
