//! Keeps a device's faults, its cordon and their summary in step.

use std::cmp::Reverse;

use crate::model::device::Device;
use crate::model::fault::{Cordon, Fault};
use crate::model::health::{Health, HealthState};
use crate::model::problem::{Problem, ProblemCode};

impl Device {
    pub fn health(&self) -> &Health {
        &self.health
    }

    pub fn faults(&self) -> &[Fault] {
        &self.faults
    }

    /// The XID of the earliest of its faults that has one.
    pub fn fault_xid(&self) -> Option<u32> {
        let with_xid = self
            .faults
            .iter()
            .filter(|fault| fault.code.xid().is_some());
        with_xid.min_by_key(|fault| fault.since)?.code.xid()
    }

    /// The health together with its faults, as [`Self::set_health`] takes it.
    pub fn reading(&self) -> Health {
        self.health.clone().with_faults(self.faults.clone())
    }

    /// Replaces the device's health and its faults.
    pub fn set_health(&mut self, mut health: Health) {
        self.faults = std::mem::take(&mut health.faults);
        self.faults.sort_by_key(|fault| Reverse(fault.remedy));
        self.usable = health.is_usable();
        self.health = health;
    }

    /// Adds a fault to those that the device has, or replaces the one that has its code. A device
    /// that is unusable already keeps its summary.
    pub fn add_fault(&mut self, fault: Fault) {
        let mut faults = self.faults.clone();
        faults.retain(|other| other.code != fault.code);
        let keeps_summary = match self.health.state {
            HealthState::Healthy | HealthState::Unknown => false,
            HealthState::Unhealthy => !faults.is_empty(),
            _ => true,
        };

        faults.push(fault);
        if keeps_summary {
            self.set_health(self.health.clone().with_faults(faults));
        } else {
            self.set_health(self.health.with_only(faults));
        }
    }

    /// Takes the device out of service. Its summary is then `cordoned`, unless it is missing.
    pub fn set_cordon(&mut self, cordon: Cordon, clears: &str) {
        if self.health.state != HealthState::Missing {
            let mut health = Health::new(HealthState::Cordoned, &cordon.reason, clears);
            health.since = cordon.since;
            self.set_health(health.with_faults(self.faults.clone()));
        }
        self.cordon = Some(cordon);
    }

    /// Gives `health` its next step, and adds a note that stays in view when a cordon or an older
    /// fault hides that health.
    pub(crate) fn advise_on(&mut self, mut health: Health, next_step: &str) -> Health {
        if let Some(reason) = &health.reason {
            self.notes
                .push(Problem::new(ProblemCode::Health, reason, next_step));
        }
        health.next_step = Some(next_step.to_owned());
        health
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::family::{DeviceRole, Family, FamilySpec, Kind};

    #[test]
    fn advice_belongs_to_the_fault_that_it_was_given_for() {
        let mut card = Device::new(
            &FamilySpec::new(Family::Amd, Kind::Gpu, None, DeviceRole::Gpu),
            0,
        );
        let fault = card.advise_on(
            Health::unhealthy("the versions differ", "they match"),
            "reboot",
        );
        card.set_health(fault);
        let sent: Device = serde_json::from_value(serde_json::json!(card)).unwrap();
        assert_eq!(sent.health().next_step.as_deref(), Some("reboot"));
        assert_eq!(
            sent.notes,
            [Problem::new(
                ProblemCode::Health,
                "the versions differ",
                "reboot"
            )]
        );

        card.set_health(Health::unhealthy("it is lost", "it is found"));
        assert_eq!(card.health().next_step, None);
    }
}
