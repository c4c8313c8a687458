//! The config's `[repair]` section.

use std::num::NonZeroU16;

use devagent_exporters::turns::Limits;
use serde::Deserialize;

use crate::config::period::Period;

const DEFAULT_MAX_FAILURES: NonZeroU16 = NonZeroU16::new(3).unwrap();

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RepairConfig {
    /// What the agent may do by itself.
    pub allow: Vec<Cure>,
    /// How many of the cluster's nodes may be in repair at once.
    pub max_nodes: NonZeroU16,
    /// Once a repair has failed on this many of the cluster's nodes, no agent begins another.
    pub max_failures: NonZeroU16,
    /// Under Kubernetes, the pods that hold a repair's devices are evicted.
    pub evict: bool,
    pub reboot_by: Rebooter,
    /// How long the node may stay up once its reboot has been asked for.
    pub reboot_timeout: Option<Period>,
}

/// Who reboots a Kubernetes node.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rebooter {
    Kured,
    /// Whatever acts on the Node's conditions.
    Cloud,
}

/// The remedies that devagent can apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Cure {
    Reset,
    Reboot,
}

impl Default for RepairConfig {
    fn default() -> Self {
        Self {
            allow: Vec::new(),
            max_nodes: NonZeroU16::MIN,
            max_failures: DEFAULT_MAX_FAILURES,
            evict: false,
            reboot_by: Rebooter::Kured,
            reboot_timeout: None,
        }
    }
}

impl RepairConfig {
    /// Failures elsewhere do not stop a repair that a person has asked for.
    pub fn limits(&self, is_asked: bool) -> Limits {
        Limits {
            max_nodes: self.max_nodes.get(),
            max_failures: (!is_asked).then_some(self.max_failures.get()),
        }
    }

    pub fn allows(&self, cure: Cure) -> bool {
        self.allow.contains(&cure)
    }
}
