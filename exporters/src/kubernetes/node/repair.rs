//! Whether a fault is a reason to repair the node. A repair controller ends every pod of a node
//! whose condition is bad, so a fault that may pass, or that a pod can cause, is none.

use std::time::{Duration, SystemTime};

use devagent_catalog::{
    Device, Fault, FaultCode, FaultPolicy, Inventory, Owner, Remedy, Selector, Stage,
    UnmetExpectation,
};
use itertools::Itertools;

/// Each of the two has its own condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Hardware {
    Accelerators,
    Nics,
}

/// What a node needs, from the least to the most. It is the `reason` of a condition that is bad.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
pub(super) enum Repair {
    ExpectationUnmet,
    #[strum(to_string = "ResetRequired")]
    Reset,
    #[strum(to_string = "RebootRequired")]
    Reboot,
    #[strum(to_string = "InspectionRequired")]
    Inspect,
    #[strum(to_string = "ReplacementRequired")]
    Replace,
    /// The agent's own repair has handed its reboot to the cloud.
    RebootRequested,
}

/// Tells whether a fault that should clear by itself has lasted too long.
#[derive(Clone, Copy)]
pub(super) struct WaitLimit {
    limit: Duration,
    now: SystemTime,
}

impl WaitLimit {
    pub fn starting_now(limit: Duration) -> Self {
        Self {
            limit,
            now: SystemTime::now(),
        }
    }

    /// How soon the next fault reaches the limit.
    pub fn next_end(self, inventory: &Inventory) -> Option<Duration> {
        let faults = inventory.devices.iter().flat_map(Device::faults);
        faults
            .filter(|fault| fault.remedy == Remedy::Wait)
            .map(|fault| self.time_left(fault))
            .filter(|left| !left.is_zero())
            .min()
    }

    fn time_left(self, fault: &Fault) -> Duration {
        let since = fault.since.unwrap_or(self.now);
        let waited = self.now.duration_since(since).unwrap_or_default();
        self.limit.saturating_sub(waited)
    }
}

impl Hardware {
    pub fn of(device: &Device) -> Self {
        if device.is_nic() {
            Self::Nics
        } else {
            Self::Accelerators
        }
    }
}

/// Whether a device that pods should have is faulty.
pub(super) fn is_faulty(device: &Device, inventory: &Inventory) -> bool {
    device.is_faulty(FaultPolicy::for_repair(has_had_link(device)))
        && device.serves(Owner::Kubernetes)
        && !device.is_passed_over(&inventory.devices)
}

/// Many ports have no cable on purpose. A port that has just come up for the first time is still
/// unhealthy for a while, and a virtual function's link is not recorded.
fn has_had_link(device: &Device) -> bool {
    let Some(nic) = &device.nic else { return false };
    let has_worked = device.startup.stage != Stage::Starting;
    nic.lost_link.is_some() || (has_worked && (nic.has_active_port() || !device.is_physical()))
}

/// What an unusable device needs. `None` while all of its faults are tolerated.
pub(super) fn of_device(device: &Device, limit: WaitLimit) -> Option<Repair> {
    if device.faults().is_empty() && !device.startup.may_yet_start() {
        return Some(Repair::Inspect);
    }
    let faults = device.faults().iter();
    faults
        .filter_map(|fault| of_fault(fault, device, limit))
        .max()
}

fn of_fault(fault: &Fault, device: &Device, limit: WaitLimit) -> Option<Repair> {
    let may_pass = !fault.latched && fault.remedy != Remedy::Replace;
    if fault.code.may_be_applications() || (may_pass && device.startup.may_yet_start()) {
        return None;
    }
    match fault.remedy {
        Remedy::Wait => limit.time_left(fault).is_zero().then_some(Repair::Inspect),
        Remedy::Reset => Some(Repair::Reset),
        Remedy::Reboot => Some(Repair::Reboot),
        Remedy::Inspect | Remedy::Unrecognised => Some(Repair::Inspect),
        Remedy::Replace => Some(Repair::Replace),
    }
}

/// Whether an accelerator has had an event that takes a repair, whatever its driver will answer.
pub(super) fn has_latched_fault(inventory: &Inventory) -> bool {
    inventory
        .devices
        .iter()
        .filter(|device| !device.is_nic() && is_faulty(device, inventory))
        .flat_map(Device::faults)
        .any(|fault| {
            fault.latched && fault.remedy != Remedy::Wait && !fault.code.may_be_applications()
        })
}

/// Whether a driver's installer may need to be scheduled on the node, which a taint would prevent.
pub(super) fn needs_installer(inventory: &Inventory) -> bool {
    inventory
        .devices
        .iter()
        .any(|device| device.faults().iter().any(awaits_installer) && is_faulty(device, inventory))
}

/// Fabric Manager comes with the driver.
fn awaits_installer(fault: &Fault) -> bool {
    let awaits_fabric = fault.code == FaultCode::Fabric && fault.remedy == Remedy::Wait;
    awaits_fabric || fault.code.concerns_installer()
}

/// Why an expectation is unmet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shortfall {
    /// Devices are within their grace time.
    Starting,
    /// A device has a fault that sets no condition by itself.
    Tolerated,
    Lasting,
}

/// Whose condition an unmet expectation concerns, and what may be its cause.
pub(super) fn of_expectation(
    unmet: &UnmetExpectation,
    inventory: &Inventory,
    limit: WaitLimit,
) -> (Hardware, Shortfall) {
    let selector = Selector::parse(&unmet.selector, inventory).ok();
    let matching = inventory
        .devices
        .iter()
        .filter(|device| selector.as_ref().is_some_and(|it| it.matches(device)))
        .filter(|device| !device.is_set_aside())
        .collect_vec();
    let culprits = matching
        .iter()
        .copied()
        .filter(|device| !device.usable() || unmet.devices.contains(&device.id))
        .collect_vec();

    let concerns_nics = match &selector {
        Some(selector) => selector.is_for_nics() || are_nics(&matching) || are_nics(&culprits),
        None => is_named_like_a_nic(&unmet.selector, inventory),
    };
    let hardware = if concerns_nics {
        Hardware::Nics
    } else {
        Hardware::Accelerators
    };

    let awaited = culprits
        .into_iter()
        .filter(|device| may_return(device, limit))
        .collect_vec();
    // A model may be unknown without a driver, and partitions are made after the driver has come.
    let is_starting = if matching.is_empty() {
        let mut devices = inventory.devices.iter();
        devices.any(|device| Hardware::of(device) == hardware && device.startup.is_in_grace)
    } else {
        awaited.iter().any(|device| device.startup.may_yet_start())
    };
    let shortfall = if is_starting {
        Shortfall::Starting
    } else if awaited.is_empty() {
        Shortfall::Lasting
    } else {
        Shortfall::Tolerated
    };
    (hardware, shortfall)
}

fn may_return(device: &Device, limit: WaitLimit) -> bool {
    let is_out = !device.usable() && device.cordon.is_none();
    is_out && of_device(device, limit).is_none()
}

fn are_nics(devices: &[&Device]) -> bool {
    !devices.is_empty() && devices.iter().all(|device| device.is_nic())
}

/// Whether a name that no device has, such as `mlx5_9`, starts as that of one of the NICs does.
fn is_named_like_a_nic(name: &str, inventory: &Inventory) -> bool {
    let mut nics = inventory.devices.iter().filter(|device| device.is_nic());
    nics.any(|nic| letters_of(&nic.name) == letters_of(name))
}

fn letters_of(name: &str) -> Option<&str> {
    name.split(|c: char| c.is_ascii_digit()).next()
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Expectation, Health, LostLink, Startup};

    use super::*;
    use crate::testing::inventory_of;

    const STARTING: Startup = Startup {
        stage: Stage::Starting,
        is_in_grace: true,
        awaits_answer: false,
    };

    fn limit() -> WaitLimit {
        WaitLimit::starting_now(Duration::from_secs(1800))
    }

    fn fault(code: FaultCode, remedy: Remedy) -> Fault {
        Fault::new(code, remedy, "it is broken", "it is mended")
    }

    #[test]
    fn only_a_fault_that_stays_and_that_no_pod_can_cause_needs_repair() {
        let xid = |number, remedy| fault(FaultCode::Xid(number), remedy).latched();
        let mut gpu = inventory_of("h100").devices.remove(0);
        for (faults, at_start, later) in [
            (
                vec![fault(FaultCode::Incomplete, Remedy::Inspect)],
                None,
                Some(Repair::Inspect),
            ),
            (vec![fault(FaultCode::Fabric, Remedy::Wait)], None, None),
            (vec![xid(109, Remedy::Reset)], None, None),
            (
                vec![xid(48, Remedy::Reset), xid(79, Remedy::Reboot)],
                Some(Repair::Reboot),
                Some(Repair::Reboot),
            ),
            (
                vec![fault(FaultCode::RemapFailed, Remedy::Replace)],
                Some(Repair::Replace),
                Some(Repair::Replace),
            ),
        ] {
            gpu.set_health(Health::of_faults(faults));
            gpu.startup = STARTING;
            assert_eq!(of_device(&gpu, limit()), at_start, "{:?}", gpu.faults());
            gpu.startup.is_in_grace = false;
            assert_eq!(of_device(&gpu, limit()), later, "{:?}", gpu.faults());
        }
    }

    #[test]
    fn a_wait_that_outlasts_its_limit_needs_a_look_unless_a_pod_can_cause_it() {
        let limit = limit();
        let mut inventory = inventory_of("h100");
        for (code, waited, repair, next_end) in [
            (FaultCode::Fabric, 1799, None, Some(Duration::from_secs(1))),
            (FaultCode::Fabric, 1800, Some(Repair::Inspect), None),
            (FaultCode::Xid(109), 1800, None, None),
        ] {
            let mut fault = fault(code, Remedy::Wait);
            fault.since = Some(limit.now - Duration::from_secs(waited));
            inventory.devices[0].set_health(Health::faulty(fault));
            assert_eq!(of_device(&inventory.devices[0], limit), repair);
            assert_eq!(limit.next_end(&inventory), next_end);
        }
    }

    #[test]
    fn a_nic_is_faulty_only_if_it_has_had_a_link() {
        let inventory = inventory_of("h100");
        let mut device = inventory.devices[8].clone();
        device.startup.stage = Stage::Starting;
        device.set_health(Health::faulty(fault(FaultCode::LinkDown, Remedy::Inspect)));
        assert!(!is_faulty(&device, &inventory));

        device.nic.as_mut().unwrap().lost_link = Some(LostLink::new(None));
        assert!(is_faulty(&device, &inventory));
    }

    fn judge(selector: &str, inventory: &Inventory) -> (Hardware, Shortfall) {
        let expectation = Expectation {
            selector: selector.to_owned(),
            count: Some(16),
            ..Expectation::default()
        };
        of_expectation(&expectation.check(inventory).unwrap(), inventory, limit())
    }

    #[test]
    fn an_expectation_follows_the_devices_that_fail_it() {
        let unmet = Shortfall::Lasting;
        let mut inventory = inventory_of("h100");
        inventory.devices[8].set_health(Health::unhealthy("it is down", ""));
        for selector in ["all", "infiniband", "efa", "mlx5_1", "mlx5_99"] {
            assert_eq!(
                judge(selector, &inventory),
                (Hardware::Nics, unmet),
                "{selector}"
            );
        }
        for selector in ["gpu", "gpu:1g.5gb"] {
            assert_eq!(judge(selector, &inventory), (Hardware::Accelerators, unmet));
        }

        inventory.devices[0].set_health(Health::faulty(fault(FaultCode::Fabric, Remedy::Wait)));
        assert_eq!(judge("gpu", &inventory).1, Shortfall::Tolerated);

        inventory.devices[0].startup = STARTING;
        for selector in ["gpu", "gpu:1g.5gb"] {
            assert_eq!(
                judge(selector, &inventory),
                (Hardware::Accelerators, Shortfall::Starting)
            );
        }
    }
}
