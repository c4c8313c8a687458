//! What the tracker is handed with each scan.

use devagent_catalog::{Device, DeviceId, Holder};

use crate::base::time::Moment;
use crate::config::keys::HealthConfig;

#[derive(Clone, Copy)]
pub struct Round<'a> {
    pub now: Moment,
    pub config: &'a HealthConfig,
    /// A probe has yet to say which devices there are, so nothing is remembered or forgotten.
    pub is_settling: bool,
    /// Who is using a device. It is asked only when a fault begins or an error is announced.
    pub holders_of: &'a dyn Fn(&DeviceId) -> Vec<Holder>,
}

impl Round<'_> {
    pub(super) fn holders(&self, devices: &[&Device]) -> Vec<Holder> {
        devices
            .iter()
            .flat_map(|device| (self.holders_of)(&device.id))
            .collect()
    }
}
