//! `torchx`: a Python module with this node as a TorchX named resource.

use devagent_catalog::{Device, Held, text};
use itertools::Itertools;

use crate::quote;
use crate::render::{RenderContext, RenderError};
use crate::shared::labels::INSTANCE_TYPE;

/// TorchX counts 983 MiB to the GiB, which leaves 4% to the system.
const MIB_PER_GIB: u128 = 983;

pub(crate) fn render(context: &mut RenderContext<'_>) -> Result<String, RenderError> {
    let node = &context.subject.inventory.node;
    let (Some(cpus), Some(memory_bytes)) = (node.cpus, node.memory_bytes) else {
        return Err(RenderError(
            "the node's CPUs or memory are unknown".to_owned(),
        ));
    };
    let memory_mib = (u128::from(memory_bytes) * MIB_PER_GIB) >> 30;

    let (gpus, others): (Vec<_>, Vec<_>) = context
        .usable_by_count()
        .into_iter()
        .partition(|held| held.device.is_plain_gpu());
    let gpu_count = gpus.len();
    let devices = device_counts(&others);

    let name = function_name(context);
    let capabilities = match &node.instance_type {
        Some(instance_type) => format!("\"{INSTANCE_TYPE}\": {}", quote::string(instance_type)),
        None => String::new(),
    };

    Ok(format!(
        r#""""A TorchX named resource, written by `devagent export torchx`."""

from torchx.specs.api import Resource


def {name}() -> Resource:
    return Resource(
        cpu={cpus},
        gpu={gpu_count},
        memMB={memory_mib},
        capabilities={{{capabilities}}},
        devices={{{devices}}},
    )


NAMED_RESOURCES = {{"{name}": {name}}}
"#
    ))
}

/// The entries of the `devices` dictionary. TorchX adds Docker's devices in the order of these
/// entries, so the NICs come first, as in the other container formats.
fn device_counts(held: &[Held<'_>]) -> String {
    let names = held
        .iter()
        .sorted_by_key(|held| !held.device.is_nic())
        .map(|held| resource_name(held.device))
        .collect_vec();
    let counts = names.iter().counts();
    names
        .iter()
        .unique()
        .map(|name| format!("{}: {}", quote::string(name), counts[name]))
        .join(", ")
}

/// TorchX still uses Neuron's retired name.
fn resource_name(device: &Device) -> String {
    let class = device.resource_name();
    if class == "aws.amazon.com/neuron" {
        class + "device"
    } else {
        class
    }
}

fn function_name(context: &RenderContext<'_>) -> String {
    let node = &context.subject.inventory.node;
    let label = context
        .options
        .node_name
        .as_deref()
        .or(node.instance_type.as_deref())
        .or(node.hostname.as_deref())
        .unwrap_or("node");
    text::words(&format!("devagent {label}")).join("_")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{inventory_of, rendered};

    #[test]
    fn whole_cards_are_gpus_and_partitions_are_devices() {
        let module = rendered(&inventory_of("a100-mig"), "gpu0-1 gpu:1g.5gb", render).unwrap();
        assert!(
            module.contains("gpu=2,") && module.contains("/mig-1g.5gb\": 2}"),
            "{module}"
        );
    }
}
