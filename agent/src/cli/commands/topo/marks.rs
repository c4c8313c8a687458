//! The GPUs and NICs between which GPUDirect is hindered.

use devagent_catalog::gpudirect::Obstacle;
use devagent_catalog::{Device, DeviceId, Inventory};
use itertools::Itertools;

use crate::cli::direct_paths;

pub(super) struct Marks(Vec<Mark>);

/// One end of a hindered path.
struct Mark {
    device: DeviceId,
    other_end: DeviceId,
    /// `mlx5_0: ACS, IOMMU`
    text: String,
}

impl Marks {
    pub fn of(inventory: &Inventory) -> Self {
        let mut marks = Vec::new();
        for path in direct_paths::all(inventory) {
            if path.obstacles.is_empty() {
                continue;
            }
            let settings = path.obstacles.iter().map(Obstacle::setting).join(", ");
            for (device, other) in [(path.gpu, path.nic), (path.nic, path.gpu)] {
                marks.push(Mark {
                    device: device.id.clone(),
                    other_end: other.id.clone(),
                    text: format!("{}: {settings}", other.name),
                });
            }
        }
        Self(marks)
    }

    /// `gpudirect with mlx5_0: ACS`, if the device is an end of a hindered path.
    pub fn on(&self, device: &Device) -> Option<String> {
        let own = self.0.iter().filter(|mark| mark.device == device.id);
        let paths = own.map(|mark| &mark.text).join("; ");
        (!paths.is_empty()).then(|| format!("gpudirect with {paths}"))
    }

    pub fn is_between(&self, a: &Device, b: &Device) -> bool {
        self.0
            .iter()
            .any(|mark| mark.device == a.id && mark.other_end == b.id)
    }
}
