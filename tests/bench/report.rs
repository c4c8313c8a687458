//! Prints the results as a Markdown table.

use std::fmt::Display;
use std::time::Duration;

pub fn header() {
    println!("| What | Measured |\n|---|---|");
}

/// Prints a result. Its budget is shown only if it was missed.
pub fn row(what: &str, budget: &str, measured: impl Display, is_met: bool) {
    if is_met {
        println!("| {what} | {measured} |");
    } else {
        println!("| {what} | {measured} (**missed**: {budget}) |");
    }
}

/// Prints a time that should be under `limit`.
pub fn row_under(what: &str, limit: Duration, measured: Duration) {
    let budget = format!("under {}", humantime::format_duration(limit));
    row(what, &budget, ms(measured), measured < limit);
}

/// Prints a CPU load that should be under `limit`. Both are in percent of one core.
pub fn row_cpu(what: &str, limit: f64, percent: f64) {
    let budget = format!("under {limit}% of a core");
    row(what, &budget, format!("{percent:.2}%"), percent < limit);
}

/// Prints the resident memory of the agent that the last row was about.
pub fn row_resident(mib: f64) {
    row(
        "The same, resident memory",
        "under 32 MiB",
        format!("{mib:.1} MiB"),
        mib < 32.0,
    );
}

/// Formats a time in milliseconds, with more decimals the shorter it is.
pub fn ms(time: Duration) -> String {
    let decimals = match time.as_millis() {
        0 => 2,
        1..100 => 1,
        _ => 0,
    };
    format!("{:.decimals$} ms", time.as_secs_f64() * 1e3)
}
