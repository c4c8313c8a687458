//! `htcondor`: the ClassAd that a `MACHINE_RESOURCE_INVENTORY_` program prints. One ad serves both
//! resources.

use devagent_catalog::{Device, DeviceRole, Owner, text};
use itertools::Itertools;

use crate::render::{RenderContext, Subject};

/// The name of the machine resource for accelerators of each role.
pub const RESOURCES: [(&str, DeviceRole); 2] =
    [("GPUs", DeviceRole::Gpu), ("NPUs", DeviceRole::Npu)];

/// The devices of one machine resource.
#[derive(Default)]
struct Resource<'a> {
    /// The online and the offline devices, in the inventory's order.
    detected: Vec<&'a Device>,
    online: Vec<&'a Device>,
    offline: Vec<&'a Device>,
}

pub(crate) fn render(context: &mut RenderContext<'_>) -> String {
    let subject = context.subject;
    let offered = context.schedulable_among(subject.devices().filter(|device| device.usable()));

    let mut ad = String::new();
    for (tag, role) in RESOURCES {
        let resource = Resource::new(subject, &offered, role);
        for device in &resource.offline {
            let reason = device.health().reason.as_deref().unwrap_or_default();
            context.warn(format!("{} is offline: {reason}", device.name));
        }
        ad += &resource.attributes(tag);
    }
    ad
}

impl<'a> Resource<'a> {
    fn new(subject: &Subject<'a>, offered: &[&'a Device], role: DeviceRole) -> Self {
        let mut resource = Self::default();
        for device in subject.devices().filter(|device| device.role() == role) {
            if offered.contains(&device) {
                resource.detected.push(device);
                resource.online.push(device);
            } else if is_offline(device, subject) {
                resource.detected.push(device);
                resource.offline.push(device);
            }
        }
        resource
    }

    /// The resource's lines of the ad.
    fn attributes(&self, tag: &str) -> String {
        if self.detected.is_empty() {
            return format!("Detected{tag} = 0\n");
        }

        let mut lines = format!("Detected{tag} = {}\n", id_list(&self.detected));
        if !self.offline.is_empty() {
            lines += &format!("Offline{tag} = {}\n", id_list(&self.offline));
        }

        let mut models = self.online.iter().map(|device| device.model.as_deref());
        if let Ok(Some(model)) = models.all_equal_value() {
            lines += &format!("{tag}Model = {}\n", quoted(model));
        }

        // `None` is less than any size, so one device of unknown size leaves the attribute out.
        let least_memory = self.online.iter().map(|device| device.memory_bytes).min();
        if let Some(Some(bytes)) = least_memory {
            lines += &format!("{tag}MemoryMb = {}\n", bytes >> 20);
        }
        lines
    }
}

/// Whether the device would be HTCondor's to hand out, but is not usable.
fn is_offline(device: &Device, subject: &Subject<'_>) -> bool {
    !device.usable()
        && matches!(device.policy.owner, Owner::Local | Owner::Slurm)
        && !device.is_passed_over(subject.devices())
}

fn id_list(devices: &[&Device]) -> String {
    quoted(&devices.iter().map(|device| &device.id).join(", "))
}

/// A ClassAd string.
fn quoted(value: &str) -> String {
    let escaped = text::printable(value)
        .replace('\\', "\\\\")
        .replace('"', "\\\"");
    format!("\"{escaped}\"")
}

#[cfg(test)]
mod tests {
    use devagent_catalog::Health;

    use super::*;
    use crate::testing::{inventory_of, rendered};

    #[test]
    fn a_sick_device_is_detected_and_offline() {
        let mut inventory = inventory_of("goya");
        inventory.devices[1].set_health(Health::unhealthy("broken", "never"));
        inventory.devices[0].model = Some("a\"\\\nb".to_owned());
        let ad = rendered(&inventory, "all", render);
        let lines = ad.lines().collect_vec();
        let both = r#"DetectedNPUs = "habana-0000-af-00-0, habana-0000-3b-00-0""#;
        assert_eq!(
            lines[..3],
            [
                "DetectedGPUs = 0",
                both,
                r#"OfflineNPUs = "habana-0000-3b-00-0""#
            ]
        );
        assert!(
            lines.len() == 5 && lines[3].starts_with(r#"NPUsModel = "a\"\\"#),
            "{ad}"
        );
    }
}
