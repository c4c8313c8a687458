//! The other end of a port's cable.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// No field of LLDP or of InfiniBand that names a switch or a port is longer.
const MAX_CHARS: usize = 255;

/// The switch that a port is cabled to. All of this is the switch's own text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Neighbour {
    /// Its node GUID, or its chassis id.
    pub switch: String,
    /// Many switches may have the same name.
    pub name: Option<String>,
    /// The switch's own port.
    pub port: Option<String>,
}

impl Neighbour {
    /// `None` if the switch has no id.
    pub(crate) fn new(switch: &str, name: Option<&str>, port: Option<&str>) -> Option<Self> {
        Some(Self {
            switch: field(switch)?,
            name: name.and_then(field),
            port: port.and_then(field),
        })
    }
}

fn field(text: &str) -> Option<String> {
    let text = text.trim();
    if text.is_empty() {
        return None;
    }
    Some(text.chars().take(MAX_CHARS).collect())
}

/// `port 3 of leaf0 (0x0002c90300000001)`
impl fmt::Display for Neighbour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(port) = &self.port {
            write!(f, "port {port} of ")?;
        }
        match &self.name {
            Some(name) => write!(f, "{name} ({})", self.switch),
            None => f.write_str(&self.switch),
        }
    }
}
