//! The host's files that a container gets with a device.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A file of the host, and where a container expects it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Mount {
    pub host: String,
    pub container: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub writable: bool,
}

/// What a container gets with a device where the host has it. The device works without.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Extras {
    pub nodes: Vec<String>,
    pub mounts: Vec<Mount>,
}

impl Mount {
    /// A read-only mount.
    pub fn new(host: impl Into<String>, container: impl Into<String>) -> Self {
        Self {
            host: host.into(),
            container: container.into(),
            writable: false,
        }
    }

    /// A read-only mount at the host's own path.
    pub fn in_place(path: &str) -> Self {
        Self::new(path, path)
    }
}

impl Extras {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.mounts.is_empty()
    }
}
