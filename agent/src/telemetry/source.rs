//! Where samples come from: the machine, or the made-up readings of a built-in one.

use std::collections::HashSet;
use std::time::SystemTime;

use devagent_catalog::{Device, DeviceId, Effort, Inventory, Probe, Root, Sampler, Samples, demo};

pub struct SampleSource {
    root: Root,
    /// `None` for a built-in machine.
    sampler: Option<Sampler>,
}

impl SampleSource {
    pub fn new(root: Root, is_demo: bool) -> Self {
        let sampler = if is_demo {
            None
        } else {
            Some(Sampler::default())
        };
        Self { root, sampler }
    }

    /// A leased device is read in every round, even if that keeps it awake.
    pub fn set_leased(&mut self, devices: &HashSet<&DeviceId>) {
        if let Some(sampler) = &mut self.sampler {
            sampler.set_leased(devices.iter().copied().cloned().collect());
        }
    }

    pub fn take(
        &mut self,
        inventory: &Inventory,
        effort: &dyn Fn(&Device) -> Effort,
        probe: Probe<'_>,
    ) -> Samples {
        match &mut self.sampler {
            Some(sampler) => sampler.take(&self.root, inventory, effort, probe),
            None => demo::samples(inventory, SystemTime::now()),
        }
    }
}
