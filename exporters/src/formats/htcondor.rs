//! `htcondor`: the ClassAd that a `MACHINE_RESOURCE_INVENTORY_` program prints. One ad serves both
//! resources.

use devagent_catalog::{Device, DeviceRole, Family, Owner, text};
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
        for device in &resource.online {
            if device.family == Family::Nvidia && nvidia_uuid(device).is_none() {
                context.warn(format!(
                    "{} has no UUID, so HTCondor will keep its jobs from opening it",
                    device.name
                ));
            }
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

        let mut models = self.online.iter().map(|device| device.label_model());
        if let Ok(Some(model)) = models.all_equal_value() {
            lines += &format!("{tag}Model = {}\n", quoted(model));
        }

        // `None` is less than any size, so one device of unknown size leaves the attribute out.
        let least_memory = self
            .online
            .iter()
            .map(|device| device.label_memory_bytes())
            .min();
        if let Some(Some(bytes)) = least_memory {
            lines += &format!("{tag}MemoryMb = {}\n", bytes >> 20);
        }

        lines.extend(self.detected.iter().copied().map(nested_ad));
        lines
    }
}

/// The id under which HTCondor hands a device out. Its Docker universe finds an NVIDIA GPU's file
/// only by an id that is the GPU's UUID.
pub fn resource_id(device: &Device) -> &str {
    nvidia_uuid(device).unwrap_or(device.id.as_str())
}

fn nvidia_uuid(device: &Device) -> Option<&str> {
    let uuid = device.uuid.as_deref()?;
    let fits_in_list = uuid
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-/".contains(&byte));
    if device.family == Family::Nvidia && fits_in_list {
        Some(uuid)
    } else {
        None
    }
}

/// A device's properties, under the names that HTCondor's own discovery gives them. The starter
/// closes every NVIDIA GPU to a job, except those whose `DeviceUuid` is in the job's slot.
fn nested_ad(device: &Device) -> String {
    let mut properties = vec![format!("Id = {}", quoted(resource_id(device)))];
    if let Some(uuid) = nvidia_uuid(device) {
        // The starter puts `GPU-` back. A MIG instance keeps its own prefix.
        let bare = uuid.strip_prefix("GPU-").unwrap_or(uuid);
        properties.push(format!("DeviceUuid = {}", quoted(bare)));
    }
    if let Some(model) = &device.model {
        properties.push(format!("DeviceName = {}", quoted(model)));
    }
    if let Some(bytes) = device.memory_bytes {
        properties.push(format!("GlobalMemoryMb = {}", bytes >> 20));
    }
    if let Some(capability) = &device.compute_capability
        && capability.parse::<f64>().is_ok_and(f64::is_finite)
    {
        properties.push(format!("Capability = {capability}"));
    }

    // HTCondor joins the ad to its device by `Id`, so the name only has to be unique.
    let name = device.id.as_str().replace('-', "_");
    format!("Device_{name} = [ {} ]\n", properties.join("; "))
}

/// Whether the device would be HTCondor's to hand out, but is not usable.
fn is_offline(device: &Device, subject: &Subject<'_>) -> bool {
    !device.usable()
        && matches!(device.policy.owner, Owner::Local | Owner::Slurm)
        && !device.is_passed_over(subject.devices())
}

fn id_list(devices: &[&Device]) -> String {
    quoted(&devices.iter().map(|device| resource_id(device)).join(", "))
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
            lines.len() == 7 && lines[3].starts_with(r#"NPUsModel = "a\"\\"#),
            "{ad}"
        );
    }

    #[test]
    fn an_nvidia_gpu_goes_by_its_uuid() {
        let mut inventory = inventory_of("h100");
        for (device, uuid) in inventory
            .devices
            .iter_mut()
            .zip(["GPU-1a-2b", "MIG-3c", "GPU-4, 5"])
        {
            device.uuid = Some(uuid.to_owned());
            device.model = Some("H".to_owned());
            device.memory_bytes = Some(1 << 30);
        }
        let third = &inventory.devices[2].id;

        let ad = rendered(&inventory, "gpu0-2", render);
        for part in [
            &format!("DetectedGPUs = \"GPU-1a-2b, MIG-3c, {third}\"\n"),
            "\nDevice_gpu_0000_18_00_0 = [ Id = \"GPU-1a-2b\"; DeviceUuid = \"1a-2b\"; \
             DeviceName = \"H\"; GlobalMemoryMb = 1024; Capability = 9.0 ]\n",
            "[ Id = \"MIG-3c\"; DeviceUuid = \"MIG-3c\"; ",
            &format!("[ Id = \"{third}\"; DeviceName"),
        ] {
            assert!(ad.contains(part), "{ad}");
        }
    }
}
