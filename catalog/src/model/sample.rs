//! What a device is doing at one moment. A sample is never part of an inventory, since a change in
//! the inventory causes a scan and an export.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::fault::Counts;
use crate::model::pci::PciAddress;

/// A device's readings. One that the device does not have, or that has failed, is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    /// The share of the time for which the device was busy, from 0 to 1.
    pub busy: Option<f64>,
    pub memory_used_bytes: Option<u64>,
    /// Only the first partition of a card has its power and its energy.
    pub power_watts: Option<f64>,
    /// This counts up from the driver's start.
    pub energy_joules: Option<f64>,
    pub temperature_celsius: Option<f64>,
    pub clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub throttled: Option<Vec<Throttle>>,
    /// The traffic of a NIC, or of an accelerator's direct links. Both totals count up.
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub sent_bytes_per_second: Option<f64>,
    pub received_bytes_per_second: Option<f64>,
    /// The error counters, by the driver's names for them.
    pub errors: Counts,
    pub processes: Option<Vec<ProcessUse>>,
    /// How busy each process has kept a device that has several, after its pid. An idle one is
    /// left out.
    pub process_loads: Vec<(u32, f64)>,
    /// The card is asleep, and was not woken for the sample.
    pub is_suspended: bool,
    /// The readings, or the driver's files, that have not answered in time for this round.
    pub overdue: Vec<String>,
    /// The counters were read before this round, so no rate follows from them.
    pub(crate) has_old_counters: bool,
    /// The readings that only one vendor's own metrics have a name for.
    pub(crate) vendor_fields: BTreeMap<String, f64>,
    /// Some drivers report no share, but the time for which a device was busy or idle. Both times
    /// count up.
    pub(crate) busy_seconds: Option<f64>,
    pub(crate) idle_seconds: Option<f64>,
    /// The driver has refused a query that it may log, so it is left alone for a while.
    pub(crate) needs_rest: bool,
}

/// Why a device runs slower than it could.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, ToSchema,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Throttle {
    Power,
    Thermal,
    Current,
    /// The board has told the chip to slow down, for heat or for power.
    Hardware,
    PowerBrake,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessUse {
    pub pid: u32,
    pub memory_bytes: Option<u64>,
}

/// How much a round of samples may cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Effort {
    /// Only what drivers keep ready.
    Cheap,
    /// Also the readings that show how a held device is used.
    Held,
    /// Also traffic and error counters, for someone who is watching.
    Full,
}

/// What the process that loads a vendor's library has read of a card or of one of its partitions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbedSample {
    pub(crate) pci: PciAddress,
    /// The partition, in the driver's own numbers.
    pub(crate) partition: Option<[u32; 2]>,
    pub(crate) sample: Sample,
}

impl Throttle {
    /// The reasons whose bits are set.
    pub(crate) fn from_bits(bits: u64, masks: &[(u64, Self)]) -> Vec<Self> {
        masks
            .iter()
            .filter(|(mask, _)| bits & mask != 0)
            .map(|(_, reason)| *reason)
            .collect()
    }
}

impl Sample {
    /// Whether the device is doing nothing, or `None` if that is unknown.
    pub fn is_idle(&self) -> Option<bool> {
        const IDLE_BELOW: f64 = 0.02;

        if let Some(busy) = self.busy {
            return Some(busy < IDLE_BELOW);
        }

        // A device that does not report how busy it is counts as idle while no process is on it.
        let is_unused = self.processes.as_ref().is_some_and(Vec::is_empty);
        if self.is_suspended || is_unused {
            return Some(true);
        }
        None
    }

    /// Takes over the readings that a driver has given for another part of the same sample.
    pub(crate) fn add_readings(&mut self, part: Self) {
        self.busy = self.busy.or(part.busy);
        self.memory_used_bytes = self.memory_used_bytes.or(part.memory_used_bytes);
        self.power_watts = self.power_watts.or(part.power_watts);
        self.energy_joules = self.energy_joules.or(part.energy_joules);
        self.temperature_celsius = self.temperature_celsius.or(part.temperature_celsius);
        self.clock_mhz = self.clock_mhz.or(part.clock_mhz);
        self.memory_clock_mhz = self.memory_clock_mhz.or(part.memory_clock_mhz);
        self.throttled = self.throttled.take().or(part.throttled);
        self.sent_bytes = self.sent_bytes.or(part.sent_bytes);
        self.received_bytes = self.received_bytes.or(part.received_bytes);
        self.processes = self.processes.take().or(part.processes);
        self.process_loads.extend(part.process_loads);
        self.errors.extend(part.errors);
        self.vendor_fields.extend(part.vendor_fields);
    }

    /// What a card's sample says of one of its partitions.
    pub(crate) fn for_partition(&self, is_first: bool) -> Self {
        let mut sample = self.clone();
        sample.busy = None;
        sample.memory_used_bytes = None;
        sample.processes = None;
        sample.process_loads.clear();
        sample.vendor_fields.clear();

        // The readings that are summed over devices go to the first partition alone.
        if !is_first {
            sample.power_watts = None;
            sample.energy_joules = None;
            sample.sent_bytes = None;
            sample.received_bytes = None;
            sample.errors.clear();
            sample.overdue.clear();
        }
        sample
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_with_no_load_of_its_own_is_idle_while_it_is_known_to_have_no_process() {
        let process = ProcessUse {
            pid: 7,
            memory_bytes: None,
        };
        let idle = [Some(Vec::new()), Some(vec![process]), None].map(|processes| {
            let sample = Sample {
                processes,
                ..Sample::default()
            };
            sample.is_idle()
        });
        assert_eq!(idle, [Some(true), None, None]);
    }
}
