//! How a device ranks when a request would take any device of its kind.

use crate::model::device::Device;
use crate::model::family::Kind;
use crate::model::form::DeviceForm;
use crate::model::health::HealthState;

/// A term of a request keeps to the best grade that it matches. The best sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Grade {
    Whole,
    Partition,
    /// Display adapters, storage NICs, and the GPUs and NPUs that are part of a CPU.
    Lesser,
}

impl Device {
    /// `None` for a device that is listed, but is never offered to a job.
    pub fn grade(&self) -> Option<Grade> {
        match self.form {
            Some(
                DeviceForm::VirtualFunction
                | DeviceForm::VirtualHost
                | DeviceForm::SwitchManager
                | DeviceForm::Unrecognised,
            ) => None,
            Some(DeviceForm::Display | DeviceForm::Integrated | DeviceForm::Storage) => {
                Some(Grade::Lesser)
            }
            Some(DeviceForm::Partitioned) => Some(Grade::Partition),
            None if self.partition.is_some() => Some(Grade::Partition),
            None => Some(Grade::Whole),
        }
    }

    /// What people call the device's form: `display adapter`, `integrated NPU`.
    pub fn form_noun(&self) -> Option<String> {
        let form = self.form?;
        if form == DeviceForm::Integrated && self.kind != Kind::Gpu {
            return Some("integrated NPU".to_owned());
        }
        Some(form.to_string())
    }

    /// The grade below which nothing may stand in for this device.
    pub fn grade_to_wait_for(&self) -> Option<Grade> {
        if self.is_passed_through() {
            return None;
        }
        let grade = self.grade()?;

        // A card with no driver may yet turn out to be partitions.
        let is_undriven = self.sysfs.is_none() && self.health().state != HealthState::Missing;
        if is_undriven {
            Some(grade.max(Grade::Partition))
        } else {
            Some(grade)
        }
    }

    /// Whether this is a partition, and `devices` has a whole card of the same kind. A scheduler
    /// must count the two apart.
    pub fn is_partition_beside_card<'a>(
        &self,
        devices: impl IntoIterator<Item = &'a Self>,
    ) -> bool {
        if self.partition.is_none() {
            return false;
        }
        devices
            .into_iter()
            .any(|other| other.kind == self.kind && other.grade_to_wait_for() == Some(Grade::Whole))
    }

    /// Whether the device is not meant to serve jobs, so that being unusable is no fault.
    pub fn is_set_aside(&self) -> bool {
        self.grade().is_none()
    }

    /// Whether a scheduler that counts `devices` must not count this one, because a job that asks
    /// for any device of the kind could be given it in place of a real card.
    pub fn is_passed_over<'a>(&self, devices: impl IntoIterator<Item = &'a Self>) -> bool {
        match self.grade() {
            None => true,
            Some(Grade::Whole | Grade::Partition) => false,
            Some(Grade::Lesser) => devices
                .into_iter()
                .any(|other| other.kind.role() == self.kind.role() && other.is_real_card()),
        }
    }

    /// Whether this is a card or a partition for which no lesser device may stand in.
    fn is_real_card(&self) -> bool {
        matches!(
            self.grade_to_wait_for(),
            Some(Grade::Whole | Grade::Partition)
        )
    }
}
