//! The one rule for whether a device is faulty.

use crate::model::device::Device;
use crate::model::fault::{Fault, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::form::DeviceForm;
use crate::model::health::HealthState;

/// What a device's health means, given what the device is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Usable,
    Cordoned,
    /// A device that is not meant to serve jobs, and so is never usable.
    SetAside,
    /// A device that is bound to vfio for a virtual machine.
    PassedThrough,
    /// A device whose driver's library has yet to answer, or a card that is to be partitioned and
    /// has no partitions.
    Unprepared,
    /// A NIC with no link. Many ports have no cable on purpose.
    LinkDown,
    /// A NIC whose driver is missing or incomplete. Many cards that could do RDMA are not meant to.
    UndrivenNic,
    Broken,
}

/// Which conditions count as faults for one consumer. A broken device always does.
#[derive(Clone, Copy, Debug)]
pub struct FaultPolicy {
    /// Cordoned, passed-through and unprepared devices, which an operator may have made so on
    /// purpose.
    pub counts_intended: bool,
    /// NICs that are down or have no driver.
    pub counts_nics: bool,
    pub counts_set_aside: bool,
}

impl FaultPolicy {
    /// For a device that a scheduler will hand out whatever its state.
    pub const MUST_BE_USABLE: Self = Self {
        counts_intended: true,
        counts_nics: true,
        counts_set_aside: true,
    };
    /// For a comparison of nodes, in which every device that is meant for jobs should be usable.
    pub const FLEET: Self = Self {
        counts_set_aside: false,
        ..Self::MUST_BE_USABLE
    };

    /// For a consumer that has a faulty node repaired or replaced.
    pub const fn for_repair(counts_nics: bool) -> Self {
        Self {
            counts_intended: false,
            counts_nics,
            counts_set_aside: false,
        }
    }
}

impl Device {
    pub fn condition(&self) -> Condition {
        if self.usable() {
            return Condition::Usable;
        }

        let health = self.health();
        match health.state {
            HealthState::Cordoned => Condition::Cordoned,
            HealthState::Missing if self.cordon.is_some() => Condition::Cordoned,
            HealthState::Unhealthy if self.is_nic() && self.lacks_only_a_link() => {
                Condition::LinkDown
            }
            HealthState::Incomplete if self.is_set_aside() => Condition::SetAside,
            HealthState::Incomplete if self.is_passed_through() => Condition::PassedThrough,
            HealthState::Incomplete if self.is_nic() => Condition::UndrivenNic,
            HealthState::Incomplete if health.awaits_first_answer => Condition::Unprepared,
            HealthState::Incomplete if self.form == Some(DeviceForm::Partitioned) => {
                Condition::Unprepared
            }
            _ => Condition::Broken,
        }
    }

    /// An agent of a release that has no faults calls a NIC unhealthy for no other reason.
    fn lacks_only_a_link(&self) -> bool {
        self.faults().iter().all(|fault| {
            matches!(
                fault.code,
                FaultCode::LinkDown | FaultCode::FabricAddress | FaultCode::Uncoded
            )
        })
    }

    /// Gives a device that lacks its driver or a file the fault for that, unless it is meant to.
    pub(crate) fn add_fault_if_incomplete(&mut self) {
        let health = self.health();
        if health.state != HealthState::Incomplete
            || !matches!(self.condition(), Condition::Broken | Condition::UndrivenNic)
        {
            return;
        }

        self.add_fault(Fault::new(
            FaultCode::Incomplete,
            Remedy::Inspect,
            health.reason.clone().unwrap_or_default(),
            health.clears.clone().unwrap_or_default(),
        ));
    }

    pub fn is_faulty(&self, policy: FaultPolicy) -> bool {
        match self.condition() {
            Condition::Usable => false,
            Condition::Cordoned | Condition::PassedThrough | Condition::Unprepared => {
                policy.counts_intended
            }
            Condition::LinkDown | Condition::UndrivenNic => policy.counts_nics,
            Condition::SetAside => policy.counts_set_aside,
            Condition::Broken => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::family::{DeviceRole, Family, FamilySpec, Kind};
    use crate::model::health::Health;

    fn gpu(health: Health) -> Device {
        let mut gpu = Device::new(
            &FamilySpec::new(Family::Amd, Kind::Gpu, None, DeviceRole::Gpu),
            0,
        );
        gpu.set_health(health);
        gpu
    }

    /// Whether the device is faulty under the policies for a scheduler, for the fleet and for
    /// repair.
    fn verdicts(device: &Device) -> [bool; 3] {
        [
            FaultPolicy::MUST_BE_USABLE,
            FaultPolicy::FLEET,
            FaultPolicy::for_repair(false),
        ]
        .map(|policy| device.is_faulty(policy))
    }

    #[test]
    fn only_a_broken_device_is_faulty_for_every_consumer() {
        assert_eq!(
            verdicts(&gpu(Health::unknown("the probe failed"))),
            [false; 3]
        );
        assert_eq!(
            verdicts(&gpu(Health::unhealthy("it is lost", "it is found"))),
            [true; 3]
        );
        assert_eq!(
            verdicts(&gpu(Health::new(HealthState::Cordoned, "fan", ""))),
            [true, true, false]
        );

        let mut function = gpu(Health::healthy());
        function.set_aside(DeviceForm::VirtualFunction, "it is for a guest");
        assert_eq!(verdicts(&function), [true, false, false]);
    }

    #[test]
    fn a_card_that_is_pulled_under_a_cordon_calls_for_no_repair() {
        let mut card = gpu(Health::missing());
        let cordon = crate::Cordon {
            reason: "fan".to_owned(),
            by: None,
            since: None,
        };
        card.set_cordon(cordon, "");
        assert_eq!(verdicts(&card), [true, true, false]);
    }

    #[test]
    fn a_nic_that_is_down_calls_for_repair_only_where_it_is_needed() {
        let mut nic = Device::new(
            &FamilySpec::new(Family::Verbs, Kind::Rdma, None, DeviceRole::Nic),
            0,
        );
        nic.set_health(Health::unhealthy("port 1 is DOWN", "it is ACTIVE"));
        assert!(!nic.is_faulty(FaultPolicy::for_repair(false)));
        assert!(nic.is_faulty(FaultPolicy::for_repair(true)));

        nic.set_health(Health::new(
            HealthState::Missing,
            "it is gone",
            "it returns",
        ));
        assert!(nic.is_faulty(FaultPolicy::for_repair(false)));
    }
}
