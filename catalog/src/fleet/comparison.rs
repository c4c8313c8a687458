//! The result of comparing nodes.

use std::fmt;

use serde::Serialize;

use crate::fleet::stragglers::Straggler;
use crate::fleet::versions::VersionGroup;
use crate::model::fault::Remedy;
use crate::model::fault_code::FaultCode;
use crate::model::health::HealthState;
use crate::model::problem::ProblemCode;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Comparison {
    pub groups: Vec<Group>,
    pub differences: Vec<Difference>,
    pub faults: Vec<Fault>,
    pub warnings: Vec<NodeWarning>,
    pub stragglers: Vec<Straggler>,
}

/// The nodes of one design.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Group {
    pub summary: String,
    pub product: Option<String>,
    pub nodes: Vec<String>,
    /// Empty unless a rolling upgrade has divided the nodes. The largest part comes first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub versions: Vec<VersionGroup>,
}

/// One way in which a node differs from most of its group.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Difference {
    pub node: String,
    /// A device's name, a kind where no one device is meant, or `node`.
    pub device: String,
    pub fact: String,
    pub value: String,
    pub usual: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

/// One fault or cordon of a device, or an expectation that is not met.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fault {
    pub node: String,
    /// A device's name, or the selector of an `[[expect]]` entry.
    pub device: String,
    pub state: FaultState,
    pub reason: Option<String>,
    /// Only a device's fault has a code and a remedy, and not if an older release has reported it.
    pub code: Option<FaultCode>,
    pub remedy: Option<Remedy>,
}

/// In JSON and in text, this is `unmet` or the name of the health state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultState {
    /// The node does not meet an `[[expect]]` entry.
    Unmet,
    #[serde(untagged)]
    Health(HealthState),
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NodeWarning {
    pub node: String,
    pub device: String,
    pub code: ProblemCode,
    pub message: String,
}

impl Fault {
    pub(super) fn new(node: &str, device: &str, state: FaultState, reason: Option<String>) -> Self {
        Self {
            node: node.to_owned(),
            device: device.to_owned(),
            state,
            reason,
            code: None,
            remedy: None,
        }
    }
}

impl Difference {
    /// Several nodes may have the same difference, so [`Self::on`] names the node later.
    pub(super) fn new(
        device: &str,
        fact: &str,
        value: impl ToString,
        usual: impl ToString,
    ) -> Self {
        Self {
            node: String::new(),
            device: device.to_owned(),
            fact: fact.to_owned(),
            value: value.to_string(),
            usual: usual.to_string(),
            detail: None,
        }
    }

    pub(super) fn on(self, node: &str) -> Self {
        Self {
            node: node.to_owned(),
            ..self
        }
    }
}

impl fmt::Display for FaultState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
