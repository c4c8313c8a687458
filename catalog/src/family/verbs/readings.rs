//! An RDMA NIC's traffic and errors.

use std::io::ErrorKind;

use itertools::Itertools;

use crate::family::rules::complete_sum;
use crate::family::verbs::ports;
use crate::kernel::counters;
use crate::model::device::Device;
use crate::model::fault::Counts;
use crate::model::nic::{Fabric, Nic};
use crate::model::sample::Sample;
use crate::root::Entry;

const LINK_ERRORS: [&str; 4] = [
    "symbol_error",
    "port_rcv_errors",
    "link_error_recovery",
    "link_downed",
];
const TRANSPORT_ERRORS: [&str; 5] = [
    "out_of_buffer",
    "out_of_sequence",
    "packet_seq_err",
    "local_ack_timeout_err",
    "retry_exceeded_err",
];
const EFA_ERRORS: [&str; 5] = [
    "rx_drops",
    "rdma_read_wr_err",
    "rdma_write_wr_err",
    "retrans_timeout_events",
    "unresponsive_remote_events",
];

/// Adds to `totals` the link errors that are above 0, of each port that is not known to be down.
pub(super) fn add_link_errors(directory: &Entry<'_>, nic: &Nic, totals: &mut Counts) {
    for port in nic.live_ports() {
        let folder = ports::directory(directory, port).join("counters");
        let mut counts = counters::read(&folder, &LINK_ERRORS);
        counts.retain(|_, count| *count > 0);
        add_counts(totals, counts);
    }
}

/// The sum of the readings of all of a NIC's ports.
pub(super) fn sample(directory: &Entry<'_>, device: &Device) -> Sample {
    let Some(nic) = &device.nic else {
        return Sample::default();
    };
    let port_samples = nic
        .ports
        .iter()
        .map(|port| sample_port(&ports::directory(directory, port), nic.fabric))
        .collect_vec();

    let mut sample = Sample {
        sent_bytes: complete_sum(port_samples.iter().map(|port| port.sent_bytes)),
        received_bytes: complete_sum(port_samples.iter().map(|port| port.received_bytes)),
        needs_rest: port_samples.iter().any(|port| port.needs_rest),
        ..Sample::default()
    };
    for port in port_samples {
        add_counts(&mut sample.errors, port.errors);
    }
    sample
}

fn add_counts(totals: &mut Counts, counts: Counts) {
    for (name, count) in counts {
        let total = totals.entry(name).or_default();
        *total = total.saturating_add(count);
    }
}

/// A port has the standard counters in `counters`, and its driver's own in `hw_counters`. An EFA
/// has only the latter.
fn sample_port(port: &Entry<'_>, fabric: Option<Fabric>) -> Sample {
    let standard = port.join("counters");
    let driver = port.join("hw_counters");
    if fabric == Some(Fabric::Efa) {
        let mut sample = read_driver_traffic(&driver);
        sample.errors = counters::read(&driver, &EFA_ERRORS);
        return sample;
    }

    let sent_words = match standard.join("port_xmit_data").read() {
        Ok(text) => text.parse().ok(),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(_) => {
            return Sample {
                needs_rest: true,
                ..Sample::default()
            };
        }
    };
    let mut sample = match sent_words {
        Some(sent_words) => read_standard_counters(&standard, sent_words),
        None => read_driver_traffic(&driver),
    };
    sample
        .errors
        .extend(counters::read(&driver, &TRANSPORT_ERRORS));
    sample
}

/// `sent_words` is the value of `port_xmit_data`, which the caller has already read.
fn read_standard_counters(folder: &Entry<'_>, sent_words: u64) -> Sample {
    let received_words = folder.join("port_rcv_data").parse();
    let mut errors = counters::read(folder, &LINK_ERRORS);
    errors.extend(counters::read(folder, &["port_xmit_discards"]));

    Sample {
        sent_bytes: words_to_bytes(sent_words),
        received_bytes: received_words.and_then(words_to_bytes),
        errors,
        ..Sample::default()
    }
}

/// The standard counters count traffic in words of four bytes.
fn words_to_bytes(words: u64) -> Option<u64> {
    words.checked_mul(4)
}

fn read_driver_traffic(folder: &Entry<'_>) -> Sample {
    Sample {
        sent_bytes: read_first(folder, &["tx_bytes", "sent_bytes"]),
        received_bytes: read_first(folder, &["rx_bytes", "rcvd_bytes"]),
        ..Sample::default()
    }
}

/// Reads a counter for which drivers have different names.
fn read_first(folder: &Entry<'_>, names: &[&str]) -> Option<u64> {
    names.iter().find_map(|name| folder.join(name).parse())
}
