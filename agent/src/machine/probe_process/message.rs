//! The messages between the agent and its probe process.

use std::collections::BTreeSet;
use std::sync::Arc;

use devagent_catalog::nvidia::NvmlReport;
use devagent_catalog::{Announcement, Effort, PciAddress, ProbedSample};
use serde::{Deserialize, Serialize};

/// One line of the child's output.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Message {
    Report(NvmlReport),
    Announcement(Announcement),
    /// It follows a child's first report, and then each report for which it has changed.
    Gaps(Gaps),
    /// The answer to the request with this number.
    Samples(u64, Vec<ProbedSample>),
}

/// What the child does not keep track of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gaps {
    /// The cards for which the last report has only repeated an earlier answer.
    pub resting: BTreeSet<PciAddress>,
    /// Why XIDs are not watched.
    pub xid_failures: Vec<String>,
}

/// One line of the child's input.
#[derive(Debug, Serialize, Deserialize)]
pub struct SampleRequest {
    pub number: u64,
    pub cards: Vec<(PciAddress, Effort)>,
}

/// A line of the child's input, with the cards that its reports are to leave alone. The end of
/// a card's rest causes a report at once.
#[derive(Debug, Serialize, Deserialize)]
pub struct RestRequest {
    pub resting: BTreeSet<PciAddress>,
}

/// A callback for the child's messages. It runs on the thread that follows the child.
pub type Deliver = Arc<dyn Fn(Message) + Send + Sync>;

/// A message as it is sent. Serialising fails only for a map whose keys are not text, and no
/// message has one.
pub(super) fn to_line(message: &impl Serialize) -> String {
    serde_json::to_string(message).unwrap_or_default() + "\n"
}
