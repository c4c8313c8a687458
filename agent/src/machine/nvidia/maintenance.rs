//! The GPU Operator's work on the driver or the MIG layout. Meanwhile the GPUs are not offered, and
//! a driver that is gone is no fault.

use std::time::{Duration, Instant};

use devagent_catalog::{Device, Family, Health, HealthState, Inventory, text};

/// The operator restores its labels before it builds the new driver, and gives that about this long.
const INSTALL_TIMEOUT: Duration = Duration::from_secs(20 * 60);

#[derive(Debug, Default, PartialEq)]
pub enum Maintenance {
    #[default]
    None,
    /// This label of the Node asks for the driver to be unused.
    Requested(String),
    /// No label asks any longer, and the driver has until this time to come back.
    AwaitsDriver(Instant),
}

impl Maintenance {
    /// Takes the label that now asks, if any. Returns whether that changes anything.
    pub fn set_request(&mut self, label: Option<String>, now: Instant) -> bool {
        let next = match label {
            Some(label) => Self::Requested(label),
            None if self.is_requested() => Self::AwaitsDriver(now + INSTALL_TIMEOUT),
            None => return false,
        };
        if next == *self {
            return false;
        }

        match &next {
            Self::Requested(label) => tracing::info!(
                "letting go of NVIDIA's driver, because the Node has {}",
                text::printable(label)
            ),
            _ => tracing::info!("the GPU Operator no longer needs NVIDIA's driver unused"),
        }
        *self = next;
        true
    }

    pub fn is_requested(&self) -> bool {
        matches!(self, Self::Requested(_))
    }

    /// Ends the wait for the driver if that is back, or overdue.
    pub fn advance(&mut self, is_driver_back: bool, now: Instant) {
        if let Self::AwaitsDriver(deadline) = *self
            && (is_driver_back || now >= deadline)
        {
            *self = Self::None;
        }
    }

    /// Whether any of these devices waits for the operator.
    pub fn holds_back(&self, inventory: &Inventory) -> bool {
        *self != Self::None && inventory.devices.iter().any(depends_on_driver)
    }

    /// Gives the GPUs of a scan the health of devices whose driver has yet to answer.
    pub fn mark(&self, inventory: &mut Inventory) {
        let mut health = match self {
            Self::None => return,
            Self::Requested(label) => Health::new(
                HealthState::Incomplete,
                format!("the GPU Operator is at work ({})", text::printable(label)),
                "the operator restores its labels",
            ),
            Self::AwaitsDriver(_) => Health::new(
                HealthState::Incomplete,
                "waiting for the driver after the GPU Operator's work",
                "the driver is back",
            ),
        };
        health.awaits_first_answer = true;

        for device in &mut inventory.devices {
            if depends_on_driver(device) {
                device.set_health(health.clone());
            }
        }
    }
}

/// A fault that shows without NVML, as when a card is off the bus, stays a fault.
fn depends_on_driver(device: &Device) -> bool {
    device.family == Family::Nvidia
        && device.health().state != HealthState::Unhealthy
        && !device.is_set_aside()
        && !device.is_passed_through()
}

#[cfg(test)]
mod tests {
    use devagent_catalog::FaultPolicy;

    use super::*;
    use crate::base::testing::inventory_of;

    fn after_the_operators_work(now: Instant) -> Maintenance {
        let mut maintenance = Maintenance::None;
        assert!(!maintenance.set_request(None, now));
        assert!(maintenance.set_request(Some("a=b".to_owned()), now));
        assert!(!maintenance.set_request(Some("a=b".to_owned()), now));
        maintenance.advance(true, now + INSTALL_TIMEOUT);
        assert!(maintenance.is_requested());

        assert!(maintenance.set_request(None, now));
        assert!(!maintenance.set_request(None, now));
        maintenance
    }

    #[test]
    fn the_wait_ends_with_the_drivers_return_or_the_deadline() {
        let now = Instant::now();
        for (is_back, later, has_ended) in [
            (false, INSTALL_TIMEOUT / 2, false),
            (true, Duration::ZERO, true),
            (false, INSTALL_TIMEOUT, true),
        ] {
            let mut maintenance = after_the_operators_work(now);
            maintenance.advance(is_back, now + later);
            assert_eq!(maintenance == Maintenance::None, has_ended);
        }
    }

    #[test]
    fn only_the_gpus_wait_and_none_is_to_be_repaired() {
        let mut inventory = inventory_of("h100");
        after_the_operators_work(Instant::now()).mark(&mut inventory);
        for device in &inventory.devices {
            assert_eq!(device.usable(), device.is_nic(), "{}", device.name);
            assert!(!device.is_faulty(FaultPolicy::for_repair(true)));
        }
    }
}
