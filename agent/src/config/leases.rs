//! The config's `[leases]` section.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::base::failure::{Code, Result};
use crate::config::period;
use crate::protocol::limits::FOREVER;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LeasePolicy {
    /// Whether other users are kept from opening a leased device.
    pub enforce: bool,
    /// The users besides root who can open a leased device even so.
    pub exempt_uids: Vec<u32>,
    pub max_devices_per_user: Option<NonZeroU32>,
    /// The longest time for a lease that does not end with a process of its user.
    #[serde(deserialize_with = "deserialize_max_ttl")]
    pub max_ttl: Option<Duration>,
}

impl LeasePolicy {
    /// The TTL of a lease that does not end with a process.
    pub fn unbound_ttl(&self, wanted: Option<Duration>) -> Result<Option<Duration>> {
        if let (Some(wanted), Some(max_ttl)) = (wanted, self.max_ttl)
            && wanted > max_ttl
        {
            return Err(Code::Never.because(format!(
                "leases.max_ttl allows {} for a lease with no process; ask for less and renew it, \
                 or use `devagent run`",
                humantime::format_duration(max_ttl)
            )));
        }
        Ok(wanted.or(self.max_ttl))
    }
}

fn deserialize_max_ttl<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    period::deserialize_up_to(deserializer, FOREVER).map(Some)
}
