//! The config's `[network]` section.

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkConfig {
    /// Whether each InfiniBand port's switch is asked who it is, when the link comes up.
    pub ask_switches: bool,
}
