//! `/v1/usage`: what the devices are doing.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use devagent_catalog::{Counts, DeviceId, Fault, HealthState, Holder, Kind, ProblemCode, Throttle};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct UsageQuery {
    /// Selectors, separated by commas.
    pub select: Option<String>,
    /// Readings that are older are taken anew. By default, `telemetry.interval`.
    pub max_age_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub schema: u32,
    /// When the readings were taken.
    #[schema(value_type = String, format = DateTime)]
    #[serde(with = "humantime_serde")]
    pub time: SystemTime,
    pub hostname: Option<String>,
    /// The readings are made up, for a built-in machine.
    pub demo: bool,
    pub devices: Vec<DeviceUsage>,
}

/// What a device cannot tell is `null`.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct DeviceUsage {
    pub id: DeviceId,
    pub name: String,
    pub kind: Kind,
    pub model: Option<String>,
    pub state: HealthState,
    /// The worst comes first.
    #[serde(default)]
    pub faults: Vec<Fault>,
    #[serde(default)]
    pub warnings: Vec<ProblemCode>,
    /// From 0 to 1.
    pub busy: Option<f64>,
    /// The last rounds' `busy`, or for a NIC the share of its rate in use. Oldest first.
    pub recent_busy: Vec<Option<f64>>,
    pub memory_used_bytes: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// Only the first partition of a card has its power and its energy.
    pub power_watts: Option<f64>,
    pub energy_joules: Option<f64>,
    pub temperature_celsius: Option<f64>,
    pub clock_mhz: Option<u32>,
    pub memory_clock_mhz: Option<u32>,
    pub throttled: Option<Vec<Throttle>>,
    /// The card is asleep, and was left so.
    pub suspended: bool,
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    pub sent_bytes_per_second: Option<f64>,
    pub received_bytes_per_second: Option<f64>,
    #[schema(value_type = HashMap<String, u64>)]
    pub errors: Counts,
    /// Whether it is doing nothing now.
    #[serde(rename = "idle")]
    pub is_idle: Option<bool>,
    /// For how long it has done nothing, as far back as it has been watched and, if it is held,
    /// been held.
    pub idle_seconds: Option<u64>,
    pub holders: Vec<Holder>,
    pub processes: Vec<ProcessEntry>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ProcessEntry {
    pub pid: u32,
    pub uid: Option<u32>,
    pub user: Option<String>,
    pub command: Option<String>,
    pub memory_bytes: Option<u64>,
    /// The id of the lease, job or pod that it belongs to.
    pub holder: Option<String>,
    /// The exclusive lease of another user that has this device.
    pub trespass_on: Option<String>,
}

/// What the devices did between two rounds.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interval {
    pub seconds: f64,
    /// The config's time between two rounds.
    pub period: Duration,
    /// The config's time after which a held device that is idle gives an event.
    pub idle_after: Option<Duration>,
    pub devices: BTreeMap<DeviceId, Work>,
}

impl Interval {
    /// The longest time that one reading may stand for. An agent that was stopped or starved for
    /// longer does not know what happened meanwhile.
    pub fn reach(&self) -> f64 {
        const MAX_DELAY_SECONDS: f64 = 3.0;

        self.period.as_secs_f64() + MAX_DELAY_SECONDS
    }

    /// The time that this round's readings stand for.
    pub fn measured_seconds(&self) -> f64 {
        self.seconds.min(self.reach())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    pub busy: Option<f64>,
    pub is_idle: Option<bool>,
    pub memory_bytes: Option<u64>,
    pub joules: Option<f64>,
    pub throttled: Option<Vec<Throttle>>,
    pub clock_mhz: Option<u32>,
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
    /// The processes whose holders are known.
    pub processes: Vec<ProcessWork>,
    /// The device has a process that it did not have in the last round.
    pub has_new_process: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProcessWork {
    /// The id of the lease, job or pod that it belongs to.
    pub holder: String,
    pub busy: Option<f64>,
    pub memory_bytes: Option<u64>,
}
