//! What a report tells a scheduler's files of its node. The node words it, since only the node has
//! its config.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Definition {
    Lines {
        /// What follows the name on the node's own line.
        node: String,
        /// One line for each device.
        devices: Vec<String>,
    },
    /// Why the node cannot be described.
    Error(String),
}
