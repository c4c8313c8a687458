//! `aws-batch`: part of a job definition's `containerProperties`.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::quote::{pretty, without_empty};
use crate::render::RenderContext;
use crate::shared::bundle::Bundle;

pub(crate) fn render(context: &mut RenderContext<'_>) -> String {
    // Batch hands plain GPUs out itself, with their libraries.
    let (gpus, others): (Vec<_>, Vec<_>) = context
        .usable_by_count()
        .into_iter()
        .partition(|held| held.device.is_plain_gpu());
    let bundle = Bundle::new(
        context.subject.inventory,
        &others,
        context.settings.containers.driver_files,
        context.subject.preferences,
    );

    let devices = bundle.nodes.iter().map(|node| device_entry(node));
    let variables = bundle
        .env
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}));
    let mut properties = json!({
        "linuxParameters": {"devices": devices.collect_vec()},
        "environment": variables.collect_vec(),
    });
    if bundle.locks_memory {
        // Batch cannot add a capability, so the limit is lifted instead.
        properties["ulimits"] = json!([{"name": "memlock", "softLimit": -1, "hardLimit": -1}]);
    }
    if !gpus.is_empty() {
        properties["resourceRequirements"] =
            json!([{"type": "GPU", "value": gpus.len().to_string()}]);
    }
    pretty(&without_empty(properties))
}

fn device_entry(node: &str) -> Value {
    json!({"hostPath": node, "containerPath": node, "permissions": ["READ", "WRITE", "MKNOD"]})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, parsed, rendered};

    #[test]
    fn plain_gpus_are_a_count_and_other_devices_are_files() {
        let properties = parsed(&rendered(&inventory_of("h100"), "gpu0-2 mlx5_0", render));
        assert_eq!(
            properties["resourceRequirements"],
            json!([{"type": "GPU", "value": "3"}])
        );
        assert_eq!(
            properties["linuxParameters"]["devices"]
                .as_array()
                .unwrap()
                .len(),
            2
        );
    }
}
