//! A device as part of a grant.

use crate::model::device::Device;

/// A device, or some of its units, in a grant.
#[derive(Clone, Debug, PartialEq)]
pub struct Held<'a> {
    pub device: &'a Device,
    /// `None` for the whole device.
    pub units: Option<Vec<u32>>,
}

impl<'a> Held<'a> {
    pub fn whole(device: &'a Device) -> Self {
        Self {
            device,
            units: None,
        }
    }

    pub fn is_whole(&self) -> bool {
        match &self.units {
            Some(units) => units.len() == self.device_unit_count() as usize,
            None => true,
        }
    }

    pub fn unit_indices(&self) -> Vec<u32> {
        match &self.units {
            Some(units) => units.clone(),
            None => (0..self.device_unit_count()).collect(),
        }
    }

    fn device_unit_count(&self) -> u32 {
        self.device.units.unwrap_or(0)
    }
}
