//! Puts a straggler into words.

use devagent_catalog::fleet::{Deviation, Measure, Report, Straggler};
use devagent_catalog::{Throttle, text};
use itertools::Itertools;

use crate::cli::terminal;

/// Names the nodes that have no readings where others have, since the straggler may be one of them.
pub(super) fn warn_of_missing_readings(reports: &[Report]) {
    let without = reports.iter().filter(|report| report.readings.is_empty());
    let names = without.map(Report::name).collect_vec();
    if !names.is_empty() && names.len() < reports.len() {
        let names = text::folded(names);
        terminal::warn(format_args!(
            "no straggler can be found on {names}, for lack of readings"
        ));
    }
}

/// `clock 1100 MHz, usually 1755 MHz; its driver slows it (thermal, at 89 C)`
pub(super) fn describe(straggler: &Straggler) -> String {
    let mut parts = straggler
        .readings
        .iter()
        .map(describe_deviation)
        .collect_vec();
    if !straggler.throttled.is_empty() {
        let mut reasons = text::listed(&straggler.throttled, "and");
        if straggler.throttled.contains(&Throttle::Thermal)
            && let Some(celsius) = straggler.temperature_celsius
        {
            reasons += &format!(", at {celsius:.0} C");
        }
        parts.push(format!("its driver slows it ({reasons})"));
    }

    let remark = parts.join("; ");
    match &straggler.job {
        Some(job) => format!("in job {job}: {remark}"),
        None => remark,
    }
}

fn describe_deviation(deviation: &Deviation) -> String {
    let Deviation {
        reading,
        value,
        usual,
    } = *deviation;
    match reading {
        Measure::ClockMhz => format!("clock {value:.0} MHz, usually {usual:.0} MHz"),
        Measure::PowerWatts => format!("power {value:.0} W, usually {usual:.0} W"),
        Measure::Busy => format!(
            "busy {}, usually {}",
            terminal::percent(value),
            terminal::percent(usual)
        ),
        Measure::BytesPerSecond => {
            let [value, usual] = [value, usual].map(|bytes| bytes * 8.0 / 1e9);
            format!("traffic {value:.2} Gb/s, usually {usual:.2} Gb/s")
        }
    }
}
