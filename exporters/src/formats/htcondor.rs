//! `htcondor`: the ClassAd that a `MACHINE_RESOURCE_INVENTORY_` program prints. One ad serves both resources.

use devagent_catalog::{Device, DeviceRole, Owner, text};
use itertools::Itertools;

use crate::render::RenderContext;

/// The name of the machine resource for accelerators of each role.
pub const RESOURCES: [(&str, DeviceRole); 2] = [("GPUs", DeviceRole::Gpu), ("NPUs", DeviceRole::Npu)];

fn string(value: &str) -> String {
    format!("\"{}\"", text::printable(value).replace('\\', "\\\\").replace('"', "\\\""))
}

fn list(devices: &[&Device]) -> String {
    string(&devices.iter().map(|device| &device.id).join(", "))
}

pub(crate) fn render(context: &mut RenderContext<'_>) -> String {
    let offered =
        context.schedulable_among(context.subject.held.iter().map(|held| held.device).filter(|device| device.usable()));
    let all = context.subject.held.iter().map(|held| held.device).collect_vec();
    let is_sick = |device: &&Device| {
        !device.usable()
            && matches!(device.policy.owner, Owner::Local | Owner::Slurm)
            && !device.is_passed_over(all.iter().copied())
    };
    let mut lines = Vec::new();
    for (tag, role) in RESOURCES {
        let online = offered.iter().copied().filter(|device| device.role() == role).collect_vec();
        let offline = all
            .iter()
            .copied()
            .filter(|device| device.role() == role)
            .filter(is_sick)
            .filter(|device| !online.contains(device))
            .collect_vec();
        let says_why = |device: &&Device| {
            format!("{} is offline: {}", device.name, device.health().reason.as_deref().unwrap_or_default())
        };
        context.warnings.extend(offline.iter().map(says_why));
        let detected =
            all.iter().copied().filter(|device| online.contains(device) || offline.contains(device)).collect_vec();
        let model = online.iter().map(|device| device.model.as_deref()).all_equal_value().ok().flatten();
        let least_memory = online.iter().map(|device| device.memory_bytes).min().flatten();
        let attributes = [
            (format!("Detected{tag}"), Some(if detected.is_empty() { "0".to_owned() } else { list(&detected) })),
            (format!("Offline{tag}"), (!offline.is_empty()).then(|| list(&offline))),
            (format!("{tag}Model"), model.map(string)),
            (format!("{tag}MemoryMb"), least_memory.map(|bytes| (bytes >> 20).to_string())),
        ];
        lines.extend(attributes.into_iter().filter_map(|(name, value)| Some(format!("{name} = {}\n", value?))));
    }
    lines.concat()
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
        assert_eq!(lines[..3], ["DetectedGPUs = 0", both, r#"OfflineNPUs = "habana-0000-3b-00-0""#]);
        assert!(lines.len() == 5 && lines[3].starts_with(r#"NPUsModel = "a\"\\"#), "{ad}");
    }
}
