//! A Slingshot NIC's traffic and errors.

use crate::kernel::counters;
use crate::model::sample::Sample;
use crate::root::Entry;

const PCIE_ERRORS: [&str; 2] = ["pcie_corr_err", "pcie_uncorr_err"];
const TELEMETRY_ERRORS: [&str; 3] = [
    "pct_spt_timeouts",
    "pct_sct_timeouts",
    "hni_pcs_uncorrected_cw",
];

pub(super) fn sample(directory: &Entry<'_>) -> Sample {
    let mut errors = counters::read(&directory.join("device/properties"), &PCIE_ERRORS);
    for name in TELEMETRY_ERRORS {
        if let Some(count) = read_telemetry(directory, name) {
            errors.insert(name.to_owned(), count);
        }
    }

    Sample {
        sent_bytes: read_telemetry(directory, "hni_sts_tx_ok_octets"),
        received_bytes: read_telemetry(directory, "hni_sts_rx_ok_octets"),
        errors,
        ..Sample::default()
    }
}

/// Reads a counter, whose file has the form `VALUE@SECONDS.NANOSECONDS`.
fn read_telemetry(directory: &Entry<'_>, name: &str) -> Option<u64> {
    let text = directory
        .join(format_args!("device/telemetry/{name}"))
        .text()?;
    text.split('@').next()?.parse().ok()
}
