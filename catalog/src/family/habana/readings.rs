//! What a Gaudi card is doing: the INFO ioctl on its control file, and its sensors.

use std::io::{self, ErrorKind};

use crate::family::habana::ioctl;
use crate::family::rules::Sampling;
use crate::kernel::hwmon::Hwmon;
use crate::model::device::Device;
use crate::model::sample::{Effort, Sample, Throttle};

// The ops of `habanalabs_accel.h`.
const DRAM_USAGE: u32 = 2;
const UTILISATION: u32 = 6;
const CLOCK_RATE: u32 = 8;
const RESET_COUNT: u32 = 9;
const THROTTLE_REASON: u32 = 13;
const POWER: u32 = 17;

const THROTTLE_BITS: [(u64, Throttle); 2] = [(1, Throttle::Power), (2, Throttle::Thermal)];

pub(super) fn sample(sampling: &Sampling<'_>, device: &Device) -> Sample {
    let root = sampling.root;
    // The firmware answers only while the card is operational, and the driver logs each query that
    // fails.
    let may_ask_firmware = sampling.effort >= Effort::Held && device.usable();
    let mut sample = Sample::default();

    // A card's first node is its main one, and the second is its control node.
    if root.is_live()
        && let Some(path) = device.nodes.get(1)
    {
        let control_node = root.at(path);
        sample = query_driver(
            &|op| ioctl::query(root, &control_node, op),
            device.memory_bytes,
            may_ask_firmware,
        );
    }

    if may_ask_firmware && let Some(pci) = device.pci {
        let hwmon = Hwmon::of(&root.sys(format_args!("bus/pci/devices/{pci}")));
        if sample.power_watts.is_none() {
            sample.power_watts = hwmon.watts();
        }
        sample.temperature_celsius = hwmon.celsius(&[]);
    }

    // Monitoring tools open only the control node, so they are not counted as users.
    let main_node = device.nodes.get(..1).unwrap_or_default();
    sample.processes = sampling
        .open_files
        .users(main_node, sample.memory_used_bytes);
    sample
}

/// Takes the readings that the ioctl gives. `send` returns the driver's reply to one op.
fn query_driver(
    send: &dyn Fn(u32) -> io::Result<Vec<u8>>,
    total_memory_bytes: Option<u64>,
    may_ask_firmware: bool,
) -> Sample {
    let mut queries = Queries {
        send,
        has_sent_unknown_op: false,
    };
    let mut sample = Sample::default();

    if let Some(free) = queries.read_u64(DRAM_USAGE)
        && let Some(total) = total_memory_bytes
    {
        sample.memory_used_bytes = Some(total.saturating_sub(free));
    }
    if let Some(count) = queries.read_u32(RESET_COUNT) {
        sample.errors.insert("hard_resets".to_owned(), count.into());
    }
    if may_ask_firmware {
        let percent = queries.read_u32(UTILISATION);
        sample.busy = percent.map(|percent| f64::from(percent) / 100.0);
        sample.clock_mhz = queries.read_u32(CLOCK_RATE);
    }
    if let Some(bits) = queries.read_u32(THROTTLE_REASON) {
        sample.throttled = Some(Throttle::from_bits(bits.into(), &THROTTLE_BITS));
    }
    if may_ask_firmware && let Some(milliwatts) = queries.read_u64(POWER) {
        sample.power_watts = Some(milliwatts as f64 / 1000.0);
    }

    sample.needs_rest = queries.has_sent_unknown_op;
    sample
}

/// The queries of one sample. The driver logs each op that it does not know, so no more are sent
/// after the first such op.
struct Queries<'a> {
    send: &'a dyn Fn(u32) -> io::Result<Vec<u8>>,
    has_sent_unknown_op: bool,
}

impl Queries<'_> {
    fn read_u32(&mut self, op: u32) -> Option<u32> {
        self.read(op).map(u32::from_ne_bytes)
    }

    fn read_u64(&mut self, op: u32) -> Option<u64> {
        self.read(op).map(u64::from_ne_bytes)
    }

    /// The first `N` bytes of the reply to `op`.
    fn read<const N: usize>(&mut self, op: u32) -> Option<[u8; N]> {
        if self.has_sent_unknown_op {
            return None;
        }

        match (self.send)(op) {
            Ok(reply) => reply.first_chunk().copied(),
            Err(error) => {
                tracing::debug!("op {op} of Habana's INFO ioctl failed: {error}");
                // For the utilisation, this error only means that the driver's own read has failed.
                if error.kind() == ErrorKind::InvalidInput && op != UTILISATION {
                    self.has_sent_unknown_op = true;
                }
                None
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply_to(op: u32) -> io::Result<Vec<u8>> {
        match op {
            DRAM_USAGE => Ok(30_u64.to_ne_bytes().to_vec()),
            CLOCK_RATE => Ok(1650_u32.to_ne_bytes().to_vec()),
            RESET_COUNT => Err(ErrorKind::ResourceBusy.into()),
            UTILISATION | THROTTLE_REASON => Err(ErrorKind::InvalidInput.into()),
            _ => panic!("op {op} follows one that is not known"),
        }
    }

    #[test]
    fn replies_are_read_until_the_driver_does_not_know_an_op() {
        let may_ask_firmware = true;
        let sample = query_driver(&reply_to, Some(100), may_ask_firmware);

        let expected = Sample {
            memory_used_bytes: Some(70),
            clock_mhz: Some(1650),
            needs_rest: true,
            ..Sample::default()
        };
        assert_eq!(sample, expected);
    }
}
