//! The config's `[kubernetes]` section.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use devagent_catalog::Selector;
use serde::{Deserialize, Deserializer};

/// What the kubelet leaves to pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocatable {
    pub millicpu: u64,
    pub memory_bytes: u64,
}

pub(crate) const KUBELET_FOLDER: &str = "/var/lib/kubelet";

/// The limit on one resource's devices times their slots. The list that the kubelet is sent must
/// fit into one message of 4 MiB.
pub const MAX_TOKENS: u32 = 1 << 15;

const BUILT_IN_CONDITIONS: [&str; 5] = [
    "Ready",
    "MemoryPressure",
    "DiskPressure",
    "PIDPressure",
    "NetworkUnavailable",
];
const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesSettings {
    /// The kubelet's `--root-dir`. Device plugins' sockets are always under the default one.
    pub kubelet_dir: PathBuf,
    /// Where the DRA driver writes its claims' specs.
    pub cdi_dir: PathBuf,
    /// Offers a device's units, where it has them, in place of the device.
    pub neuron_cores: bool,
    pub rename: BTreeMap<String, ResourceName>,
    /// Keeps the labels on the Node.
    pub labels: bool,
    /// Keeps the fleet summary in an annotation of the Node.
    pub summary: bool,
    /// Adds the vendors' own labels, wherever labels are written or exported.
    pub vendor_labels: bool,
    pub(crate) condition: ConditionName,
    /// By default a name that ends in `Ready` or `Healthy` is true when all is good, and any other
    /// when it is bad.
    pub(crate) condition_true_when: Option<Polarity>,
    /// The condition of the NICs. By default there is one if the accelerators have one.
    pub(crate) nic_condition: Option<ConditionName>,
    /// The Node has this taint while its accelerators need repair.
    pub(crate) taint: Option<TaintRule>,
    /// Under DRA, a dead device's taint evicts its pods.
    pub evict: bool,
    pub(crate) mig_strategy: PartitionStrategy,
    pub(crate) pools: Vec<NicPool>,
    pub(crate) vfio: Vec<VfioResource>,
    /// Gives pods the IMEX channels that other containers get with a GPU.
    pub imex_channels: bool,
    /// Whether the agent is a DRA driver.
    #[serde(skip)]
    pub is_dra: bool,
    /// The config's `health.wait_limit`.
    #[serde(skip)]
    pub wait_limit: Duration,
    pub reserve_millicpu: u64,
    pub reserve_megabytes: u64,
}

impl KubernetesSettings {
    /// Where the kubelet says what its pods hold.
    pub fn pod_resources_socket(&self) -> PathBuf {
        self.kubelet_dir.join("pod-resources/kubelet.sock")
    }
}

impl Default for KubernetesSettings {
    fn default() -> Self {
        Self {
            kubelet_dir: KUBELET_FOLDER.into(),
            cdi_dir: "/var/run/cdi".into(),
            neuron_cores: false,
            rename: BTreeMap::new(),
            labels: false,
            summary: false,
            vendor_labels: false,
            condition: ConditionName("AcceleratorProblem".to_owned()),
            condition_true_when: None,
            nic_condition: None,
            taint: None,
            evict: true,
            mig_strategy: PartitionStrategy::Mixed,
            pools: Vec::new(),
            vfio: Vec::new(),
            imex_channels: false,
            is_dra: false,
            wait_limit: Duration::MAX,
            reserve_millicpu: 100,
            reserve_megabytes: 1024,
        }
    }
}

/// A name that the kubelet accepts: `domain/name`, outside Kubernetes' own domain.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ResourceName(pub(crate) String);

impl TryFrom<String> for ResourceName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if !is_resource_name(&text) {
            return Err(format!(
                "{text:?} is not a resource name such as example.com/gpu"
            ));
        }
        Ok(Self(text))
    }
}

/// The state of the devices in which the Node's condition is true.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Polarity {
    Bad,
    Good,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum PartitionStrategy {
    /// Each profile has its own resource.
    Mixed,
    /// Where all cards are divided alike, their partitions go by the name of a card.
    Single,
}

/// NICs that are offered together: one token gives all of them.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NicPool {
    pub name: ResourceName,
    #[serde(rename = "match", deserialize_with = "deserialize_selector")]
    pub selector: String,
    /// How many pods may have the pool at once.
    pub slots: Option<NonZeroU16>,
}

/// The name under which KubeVirt is offered those of the selected devices that are bound to vfio.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct VfioResource {
    pub name: ResourceName,
    #[serde(rename = "match", deserialize_with = "deserialize_selector")]
    pub selector: String,
}

fn deserialize_selector<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    for term in text.split(',') {
        Selector::check_form(term.trim()).map_err(serde::de::Error::custom)?;
    }
    Ok(text)
}

/// The name of the condition that devagent keeps on the Node. An empty name turns it off.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct ConditionName(pub String);

impl TryFrom<String> for ConditionName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if BUILT_IN_CONDITIONS.contains(&name.as_str()) {
            return Err(format!("the condition {name} is Kubernetes' own"));
        }
        if !name.is_empty() && !is_key(&name) {
            return Err(format!(
                "{name:?} is not a condition's name, such as AcceleratorProblem"
            ));
        }
        Ok(Self(name))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct TaintRule {
    pub key: String,
    pub effect: String,
}

impl TryFrom<String> for TaintRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split_once(':') {
            Some((key, effect)) if is_key(key) && TAINT_EFFECTS.contains(&effect) => Ok(Self {
                key: key.to_owned(),
                effect: effect.to_owned(),
            }),
            _ => Err(format!(
                "{text:?} is not KEY:EFFECT, such as devagent.io/fault:NoSchedule"
            )),
        }
    }
}

/// Whether the text has at most 63 letters, digits and `-_.`, with a letter or digit at each end.
pub(crate) fn is_label(text: &str) -> bool {
    text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.ends_with(|c: char| c.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Whether the text can be the key of a label or a taint: a name, with or without a domain before
/// it.
pub(crate) fn is_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((domain, name)) => is_label(name) && domain.split('.').all(is_label),
        None => is_label(text),
    }
}

fn is_resource_name(text: &str) -> bool {
    let Some((domain, _)) = text.split_once('/') else {
        return false;
    };

    let is_dns_name = !domain.contains(|c: char| c.is_ascii_uppercase() || c == '_');
    let is_reserved = domain == "kubernetes.io"
        || domain.ends_with(".kubernetes.io")
        || domain.starts_with("requests.");
    is_key(text) && is_dns_name && !is_reserved
}
