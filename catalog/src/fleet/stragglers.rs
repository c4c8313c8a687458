//! Finds the devices whose readings are unlike those of their fellows: the devices of the same
//! model in the same job.

use itertools::Itertools;
use serde::Serialize;

use crate::fleet::reading::Reading;
use crate::fleet::report::Report;
use crate::model::sample::Throttle;
use crate::text;

/// Devices that are less busy than this are not at work.
const WORKING_FROM: f64 = 0.2;
/// NICs that carry less than this many bytes a second have no collective traffic.
const TRAFFIC_FROM: f64 = 10e6;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Straggler {
    pub node: String,
    pub device: String,
    pub job: Option<String>,
    pub readings: Vec<Deviation>,
    /// Why the driver slows it down, if it tells.
    pub throttled: Vec<Throttle>,
    pub temperature_celsius: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Deviation {
    pub reading: Measure,
    pub value: f64,
    /// The median of the device and its fellows.
    pub usual: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    ClockMhz,
    PowerWatts,
    Busy,
    BytesPerSecond,
}

impl Measure {
    const ALL: [Self; 4] = [
        Self::ClockMhz,
        Self::PowerWatts,
        Self::Busy,
        Self::BytesPerSecond,
    ];

    fn of(self, reading: &Reading) -> Option<f64> {
        match self {
            // An idle device lowers its clock, and that is not why it is idle.
            Self::ClockMhz => reading.clock_mhz.filter(|_| is_working(reading.busy)),
            Self::PowerWatts => reading.power_watts,
            Self::Busy => reading.busy,
            Self::BytesPerSecond => reading.bytes_per_second,
        }
    }

    /// A straggler may be the busiest, while its fellows wait for it.
    fn is_unlike(self, value: f64, usual: f64) -> bool {
        match self {
            Self::ClockMhz => value < 0.9 * usual,
            Self::PowerWatts => (value - usual).abs() > 0.25 * usual,
            Self::Busy => (value - usual).abs() > 0.25,
            Self::BytesPerSecond => usual >= TRAFFIC_FROM && value < 0.6 * usual,
        }
    }
}

fn is_working(busy: Option<f64>) -> bool {
    busy.is_none_or(|busy| busy >= WORKING_FROM)
}

/// One device's readings, with the name of its node.
type Member<'a> = (&'a str, &'a Reading);

pub(super) fn stragglers(reports: &[Report]) -> Vec<Straggler> {
    let pools = reports
        .iter()
        .flat_map(|report| {
            report
                .readings
                .iter()
                .map(|reading| (report.name(), reading))
        })
        .into_group_map_by(|&(_, reading)| (&reading.job, &reading.model));

    let mut found = Vec::new();
    for pool in pools.values() {
        found.extend(stragglers_among(pool));
    }
    found.sort_by(|a, b| {
        text::natural(&a.node, &b.node).then_with(|| text::natural(&a.device, &b.device))
    });
    found
}

fn stragglers_among(pool: &[Member<'_>]) -> Vec<Straggler> {
    let are_waiting = !is_working(median(pool, Measure::Busy));
    let medians = Measure::ALL.map(|measure| (measure, median(pool, measure)));
    let slowed = pool
        .iter()
        .filter(|(_, reading)| is_slowed(reading))
        .count();

    let mut found = Vec::new();
    for &(node, reading) in pool {
        // The slower a device is, the longer the rest of its job waits for it.
        if are_waiting && (reading.job.is_none() || !is_slowed(reading)) {
            continue;
        }

        let mut deviations = Vec::new();
        for (measure, usual) in medians {
            if let (Some(value), Some(usual)) = (measure.of(reading), usual)
                && measure.is_unlike(value, usual)
            {
                deviations.push(Deviation {
                    reading: measure,
                    value,
                    usual,
                });
            }
        }

        if !deviations.is_empty() || (is_slowed(reading) && 2 * slowed <= pool.len()) {
            found.push(Straggler {
                node: node.to_owned(),
                device: reading.device.clone(),
                job: reading.job.clone(),
                readings: deviations,
                throttled: reading.throttled.clone(),
                temperature_celsius: reading.temperature_celsius,
            });
        }
    }
    found
}

/// Of two middle values this is the higher one, so that of two devices the slower is named.
fn median(pool: &[Member<'_>], measure: Measure) -> Option<f64> {
    let values = pool.iter().filter_map(|(_, reading)| measure.of(reading));
    let values = values.sorted_by(f64::total_cmp).collect_vec();
    values.get(values.len() / 2).copied()
}

/// A healthy card at work runs into its limits of power and current.
fn is_slowed(reading: &Reading) -> bool {
    let mut reasons = reading.throttled.iter();
    is_working(reading.busy)
        && reasons.any(|reason| !matches!(reason, Throttle::Power | Throttle::Current))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::report::Machine;

    /// The stragglers among 8 busy GPUs, each with its odd readings, after a change to each.
    fn named(change: impl Fn(usize, &mut Reading)) -> String {
        let mut report = Report::new(Some("n1".to_owned()), Machine::default(), Vec::new());
        for number in 0..8 {
            let mut reading = Reading {
                device: format!("gpu{number}"),
                busy: Some(0.9 + number as f64 / 100.0),
                clock_mhz: Some(1700.0 + 15.0 * number as f64),
                power_watts: Some(600.0 + 12.0 * number as f64),
                throttled: vec![Throttle::Power],
                ..Reading::default()
            };
            change(number, &mut reading);
            report.readings.push(reading);
        }

        let mut found = Vec::new();
        for straggler in stragglers(&[report]) {
            let measures = straggler
                .readings
                .iter()
                .map(|odd| odd.reading)
                .collect_vec();
            found.push(format!("{} {measures:?}", straggler.device));
        }
        found.join(", ")
    }

    fn with_gpu3(change: fn(&mut Reading)) -> String {
        named(|number, reading| {
            if number == 3 {
                change(reading);
            }
        })
    }

    fn rest(reading: &mut Reading) {
        reading.busy = Some(0.0);
        reading.clock_mhz = Some(345.0);
        reading.power_watts = Some(70.0);
    }

    #[test]
    fn the_device_that_is_unlike_its_fellows_is_named() {
        assert_eq!(with_gpu3(|_| ()), "");
        assert_eq!(
            with_gpu3(|gpu| gpu.clock_mhz = Some(1200.0)),
            "gpu3 [ClockMhz]"
        );
        assert_eq!(
            with_gpu3(|gpu| gpu.throttled.push(Throttle::Thermal)),
            "gpu3 []"
        );
        assert_eq!(with_gpu3(rest), "gpu3 [PowerWatts, Busy]");

        let others_wait = named(|number, gpu| gpu.busy = Some(if number == 3 { 1.0 } else { 0.5 }));
        assert_eq!(others_wait, "gpu3 [Busy]");
    }

    #[test]
    fn a_slowed_device_is_named_though_its_job_waits_for_it() {
        let found = named(|number, gpu| {
            gpu.job = Some("7".to_owned());
            if number == 3 {
                gpu.throttled.push(Throttle::Thermal);
            } else {
                gpu.busy = Some(0.15);
            }
        });
        assert_eq!(found, "gpu3 [Busy]");
    }

    #[test]
    fn another_job_or_an_idle_node_has_no_straggler() {
        let in_other_job = with_gpu3(|gpu| {
            rest(gpu);
            gpu.job = Some("7".to_owned());
        });
        assert_eq!(in_other_job, "");

        let one_at_work = named(|number, gpu| {
            if number != 3 {
                rest(gpu);
            }
        });
        assert_eq!(one_at_work, "");
    }
}
