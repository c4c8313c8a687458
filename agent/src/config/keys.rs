//! The config file's keys and their defaults.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use devagent_catalog::{Device, Expectation, Inventory, Owner, Selector};
use devagent_exporters::kubernetes::{KubernetesSettings, MAX_TOKENS};
use devagent_exporters::slurm::{GresOverride, GresWord, SlurmSettings};
use devagent_exporters::{ContainerSettings, Format, Settings};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::base::failure::{Code, Failure};
use crate::config::extras::{HostPath, MountRule};
use crate::config::hooks::{Hook, deserialize_hooks};
use crate::config::jobs::JobsConfig;
use crate::config::launcher::Launcher;
use crate::config::leases::LeasePolicy;
use crate::config::network::NetworkConfig;
use crate::config::nvidia::{NvidiaConfig, XidClasses};
use crate::config::period::{DAY, Period, deserialize_or_off, deserialize_up_to};
use crate::config::repair::RepairConfig;
use crate::config::site_tests::{SiteTest, deserialize_tests};
use crate::protocol::agent::{Requirement, SlurmPolicy};
use crate::protocol::exports::ExportQuery;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub node: NodeConfig,
    pub health: HealthConfig,
    pub nvidia: NvidiaConfig,
    pub network: NetworkConfig,
    pub metrics: MetricsConfig,
    pub telemetry: TelemetryConfig,
    pub history: HistoryConfig,
    pub jobs: JobsConfig,
    pub privacy: PrivacyConfig,
    pub leases: LeasePolicy,
    pub repair: RepairConfig,
    pub slurm: SlurmSettings,
    containers: ContainerSettings,
    pub kubernetes: KubernetesSettings,
    pub devices: Vec<DeviceRule>,
    #[serde(deserialize_with = "deserialize_expectations")]
    pub expect: Vec<Expectation>,
    pub export: Vec<ExportRule>,
    #[serde(deserialize_with = "deserialize_hooks")]
    pub hooks: Vec<Hook>,
    #[serde(deserialize_with = "deserialize_tests")]
    pub tests: Vec<SiteTest>,
    pub launchers: Vec<Launcher>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeConfig {
    pub instance_type: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HealthConfig {
    pub poll: Period,
    pub rescan: Period,
    /// How long a device must stay well before it is offered again.
    pub recovery: Period,
    /// How long a device may take to work, after the boot or the loss of its driver, before it
    /// sets a Node's condition.
    pub startup_grace: Period,
    /// How long a fault that should clear by itself may last, before it sets a Node's condition.
    pub wait_limit: Period,
    pub xid: XidClasses,
    /// Whether the agent follows the kernel's log.
    pub kernel_log: bool,
    /// How many faults that need a reset or a reboot keep a card out. With 0, none do.
    pub repeats: u16,
    #[serde(deserialize_with = "deserialize_repeat_window")]
    pub repeat_window: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MetricsConfig {
    pub listen: Option<SocketAddr>,
    pub dcgm_names: bool,
    pub dcgm_per_holder: bool,
    /// Names users, jobs and pods over TCP even where the site or Kubernetes hides them.
    pub name_holders: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TelemetryConfig {
    pub interval: Period,
    /// How long a held device may do nothing before it gives an `idle` event. `None` for never.
    #[serde(deserialize_with = "deserialize_or_off")]
    pub idle_after: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HistoryConfig {
    /// With 0, no history is kept.
    pub max_mib: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PrivacyConfig {
    /// If this is not set, devagent hides what the site hides.
    pub hide_other_users: Option<bool>,
}

impl Default for HealthConfig {
    fn default() -> Self {
        Self {
            poll: Period::from_secs(3),
            rescan: Period::from_secs(60),
            recovery: Period::from_secs(10),
            startup_grace: Period::from_secs(30 * 60),
            wait_limit: Period::from_secs(30 * 60),
            xid: XidClasses::new(),
            kernel_log: true,
            repeats: 3,
            repeat_window: 7 * DAY,
        }
    }
}

fn deserialize_repeat_window<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Duration, D::Error> {
    deserialize_up_to(deserializer, 365 * DAY)
}

impl Default for TelemetryConfig {
    fn default() -> Self {
        Self {
            interval: Period::from_secs(5),
            idle_after: Some(Duration::from_secs(30 * 60)),
        }
    }
}

impl Default for HistoryConfig {
    fn default() -> Self {
        Self { max_mib: 256 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeviceRule {
    #[serde(rename = "match")]
    pub selector: Pattern,
    pub owner: Option<KnownOwner>,
    #[serde(default, deserialize_with = "deserialize_slots")]
    pub slots: Option<u32>,
    pub model: Option<String>,
    gres_name: Option<GresWord>,
    gres_type: Option<GresWord>,
    /// Whether a fault of the device drains a Slurm node even though the device is not in
    /// gres.conf.
    pub required: Option<bool>,
    /// Whether a GPU is a display adapter or the like, where detection has it wrong.
    pub lesser: Option<bool>,
    #[serde(default)]
    pub nodes: Vec<HostPath>,
    #[serde(default)]
    pub mounts: Vec<MountRule>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExportRule {
    pub format: Format,
    pub path: PathBuf,
    select: Option<Pattern>,
    node_name: Option<String>,
    #[serde(default)]
    prefix: bool,
    slots: Option<NonZeroU32>,
    service: Option<String>,
}

/// [`Owner`] takes any word, as it must from a newer agent. In the config, an unknown word is a
/// mistake.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KnownOwner {
    Kubernetes,
    Slurm,
    Local,
    None,
}

impl From<KnownOwner> for Owner {
    fn from(owner: KnownOwner) -> Self {
        match owner {
            KnownOwner::Kubernetes => Self::Kubernetes,
            KnownOwner::Slurm => Self::Slurm,
            KnownOwner::Local => Self::Local,
            KnownOwner::None => Self::None,
        }
    }
}

/// A selector, whose devices may not be there yet.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(pub String);

impl Config {
    pub fn settings(&self) -> Settings {
        let mut slurm = self.slurm.clone();
        slurm.overrides = self.devices.iter().map(DeviceRule::gres_override).collect();
        let mut kubernetes = self.kubernetes.clone();
        kubernetes.wait_limit = self.health.wait_limit.0;
        Settings {
            slurm,
            containers: self.containers.clone(),
            kubernetes,
        }
    }

    pub fn lease_policy(&self) -> LeasePolicy {
        self.leases.clone()
    }

    /// Turns off every setting by which a scan would change the machine.
    pub fn leave_machine_alone(&mut self) {
        self.nvidia.modprobe = false;
    }

    pub fn slurm_policy(&self) -> SlurmPolicy {
        SlurmPolicy {
            gres_conf: self.slurm.gres_conf.clone(),
            requirements: self
                .devices
                .iter()
                .filter_map(DeviceRule::requirement)
                .collect(),
        }
    }

    /// The `[[export]]` entries. CDI entries that share a folder become one, since a kind has one
    /// file there.
    pub fn exports(&self) -> Vec<ExportRule> {
        let mut merged: Vec<ExportRule> = Vec::new();
        for rule in &self.export {
            match merged
                .iter_mut()
                .find(|earlier| earlier.shares_cdi_folder_with(rule))
            {
                Some(earlier) => earlier.add_selection_of(rule),
                None => merged.push(rule.clone()),
            }
        }
        merged
    }
}

impl DeviceRule {
    fn gres_override(&self) -> GresOverride {
        GresOverride {
            selector: self.selector.0.clone(),
            name: self.gres_name.clone(),
            gres_type: self.gres_type.clone(),
        }
    }

    fn requirement(&self) -> Option<Requirement> {
        let required = self.required?;
        Some(Requirement {
            selector: self.selector.0.clone(),
            required,
        })
    }
}

impl ExportRule {
    pub fn query(&self) -> ExportQuery {
        ExportQuery {
            select: self.selectors(),
            node_name: self.node_name.clone(),
            prefix: self.prefix,
            slots: self.slots,
            service: self.service.clone(),
            ..ExportQuery::default()
        }
    }

    fn selectors(&self) -> Option<String> {
        if let Some(Pattern(selectors)) = &self.select {
            return Some(selectors.clone());
        }
        // With no selector, an export for a launch has only the free devices. A file must not
        // change with the holders.
        if self.format.is_for_launch() {
            return Some("all".to_owned());
        }
        None
    }

    fn shares_cdi_folder_with(&self, other: &Self) -> bool {
        self.format == Format::Cdi && other.format == Format::Cdi && self.path == other.path
    }

    fn add_selection_of(&mut self, other: &Self) {
        self.select = match (&self.select, &other.select) {
            (Some(Pattern(first)), Some(Pattern(second))) => {
                Some(Pattern(format!("{first},{second}")))
            }
            // An entry with no selector has all devices.
            _ => None,
        };
    }
}

impl Pattern {
    pub fn matches<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        // The form was checked with the config, so an error only means that no such device is here.
        let Ok(selector) = Selector::parse(&self.0, inventory) else {
            return Vec::new();
        };
        inventory
            .devices
            .iter()
            .filter(|device| selector.matches(device))
            .collect()
    }
}

impl TryFrom<String> for Pattern {
    type Error = Failure;

    fn try_from(text: String) -> Result<Self, Failure> {
        if text.contains([',', ' ']) {
            return Err(Code::Usage.because(format!(
                "{text:?} is more than one selector; give each its own entry"
            )));
        }
        Selector::check_form(&text)?;
        Ok(Self(text))
    }
}

fn deserialize_slots<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    let number = i64::deserialize(deserializer)?;
    match u32::try_from(number) {
        Ok(slots) if (1..=MAX_TOKENS).contains(&slots) => Ok(Some(slots)),
        _ => Err(D::Error::custom(format!(
            "slots must be from 1 to {MAX_TOKENS}, not {number}"
        ))),
    }
}

fn deserialize_expectations<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Expectation>, D::Error> {
    let entries = Vec::<Expectation>::deserialize(deserializer)?;
    for entry in &entries {
        Pattern::try_from(entry.selector.clone()).map_err(D::Error::custom)?;

        let has_bad_rate = entry
            .rate_gbps
            .is_some_and(|rate| !rate.is_finite() || rate < 0.0);
        let has_bad_width = entry
            .pcie_width
            .is_some_and(|width| !(1..=32).contains(&width));
        if has_bad_rate || has_bad_width {
            return Err(D::Error::custom(
                "pcie_width must be from 1 to 32, and rate_gbps a number that is not negative",
            ));
        }
    }
    Ok(entries)
}
