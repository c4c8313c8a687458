//! The config's keys for NVIDIA's driver.

use std::collections::BTreeMap;

use devagent_catalog::nvidia::XidClass;
use serde::Deserialize;

use crate::config::period::Period;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NvidiaConfig {
    pub nvml: bool,
    pub nvml_timeout: Period,
    pub modprobe: bool,
    pub char_links: bool,
}

impl Default for NvidiaConfig {
    fn default() -> Self {
        Self {
            nvml: true,
            nvml_timeout: Period::from_secs(15),
            modprobe: true,
            char_links: true,
        }
    }
}

/// `health.xid`: a site's own classes, by XID.
pub type XidClasses = BTreeMap<u32, XidClass>;
