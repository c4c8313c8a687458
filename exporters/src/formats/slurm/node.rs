//! `slurm-node` and `slurm-dynamic`: the node's definition, for slurm.conf or for `slurmd -Z`.

use devagent_catalog::Owner;
use itertools::Itertools;

use crate::formats::slurm::earlier;
use crate::formats::slurm::entries::{Entry, GPU, NPU, SHARD, SLICE};
use crate::formats::slurm::model::Model;
use crate::formats::slurm::place;
use crate::quote;
use crate::render::{Output, RenderContext, RenderError};

/// What goes into slurm.conf. `RealMemory` is left to the site, since a node with less than that is
/// drained.
pub(crate) fn node_lines(context: &mut RenderContext<'_>) -> Result<Output, RenderError> {
    earlier::write_both(context, write_node_lines)
}

fn write_node_lines(
    model: &Model<'_>,
    context: &mut RenderContext<'_>,
) -> Result<Output, RenderError> {
    // Slurm keeps only the last GresTypes line, so every node's line has all of the usual names.
    let names = gres_names(model)
        .into_iter()
        .chain([GPU, NPU, SLICE, SHARD])
        .unique()
        .join(",");

    let node = format!("NodeName={} {}", context.node_name()?, settings(model));
    Ok(Output::text(format!("GresTypes={names}\n{node}\n")))
}

/// What follows the name on the node's line.
pub(super) fn settings(model: &Model<'_>) -> String {
    let mut settings = Vec::new();
    if let Some(shape) = model.cpu_shape() {
        settings.push(format!(
            "Sockets={} CoresPerSocket={} ThreadsPerCore={}",
            shape.sockets, shape.cores_per_socket, shape.threads_per_core
        ));
    }
    for (key, value) in [("Feature", features(model)), ("Gres", gres_list(model))] {
        if !value.is_empty() {
            settings.push(format!("{key}={value}"));
        }
    }
    settings.join(" ")
}

/// The value for `slurmd -Z --conf`.
pub(crate) fn dynamic_conf(context: &mut RenderContext<'_>) -> Result<Output, RenderError> {
    let mut output = earlier::write_both(context, |model, _| {
        let conf = format!("Gres={} Feature={}\n", gres_list(model), features(model));
        Ok(Output::text(conf))
    })?;
    let names = context.settings.slurm.topology.as_ref();
    output.topology = place::of(context.subject.inventory, names);
    Ok(output)
}

fn gres_names<'m>(model: &'m Model<'_>) -> Vec<&'m str> {
    let mut names = model
        .entries
        .iter()
        .map(|entry| entry.name.as_str())
        .dedup()
        .collect_vec();
    if !model.shared_gpus().is_empty() {
        names.push(SHARD);
    }
    names
}

/// The value of `Gres=`, such as `npu:hl205:8`.
fn gres_list(model: &Model<'_>) -> String {
    let mut list = Vec::new();
    for same_type in model.entries.chunk_by(|a, b| a.has_same_type(b)) {
        let Entry {
            name, gres_type, ..
        } = &same_type[0];
        list.push(format!("{name}:{gres_type}:{}", same_type.len()));
    }

    let shards: u64 = model.shared_gpus().iter().map(|gpu| gpu.slots).sum();
    if shards > 0 {
        list.push(format!("{SHARD}:{shards}"));
    }
    list.join(",")
}

/// The value of `Feature=`, such as `nvidia,h100,sm_90,nvswitch,infiniband`. These are words for
/// `--constraint`, and no fault changes them.
fn features(model: &Model<'_>) -> String {
    let mut words = Vec::new();
    for entry in &model.entries {
        if !entry.device.is_nic() {
            words.extend(accelerator_features(entry));
        }
    }
    for device in &model.inventory.devices {
        if !device.is_set_aside()
            && device.serves(Owner::Slurm)
            && let Some(fabric) = device.fabric()
        {
            words.push(fabric.to_string());
        }
    }

    let features = words
        .iter()
        .map(|word| quote::label(word).to_ascii_lowercase())
        .filter(|word| word.starts_with(|c: char| c.is_ascii_alphabetic()))
        .unique()
        .join(",");
    if features.is_empty() {
        return gres_names(model).join(",");
    }
    features
}

fn accelerator_features(entry: &Entry<'_>) -> Vec<String> {
    let device = entry.device;
    let mut words = Vec::new();
    if let Some(vendor) = device.vendor {
        words.push(vendor.to_string());
    }
    words.push(entry.gres_type.clone());
    words.push(entry.chip_type.clone());
    if let Some(architecture) = &device.architecture {
        words.push(architecture.clone());
    }
    words.extend(device.links.iter().map(|link| link.kind.to_string()));
    words
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::formats::slurm::gres::gres_conf;
    use crate::testing::{inventory_of, rendered, seeded};

    #[test]
    fn features_name_the_vendor_the_model_and_the_fabric() {
        let lines = rendered(&inventory_of("h100"), "all", node_lines)
            .unwrap()
            .body
            .into_text();
        assert!(
            lines.starts_with("GresTypes=gpu,npu,slice,shard\n"),
            "{lines}"
        );
        assert!(
            lines.contains(" Feature=nvidia,h100,sm_90,nvswitch,infiniband "),
            "{lines}"
        );
    }

    /// `NAME:TYPE:COUNT` for each run of lines that start with the same `Name=NAME Type=TYPE`.
    fn count_types(gres_conf: &str) -> String {
        gres_conf
            .lines()
            .map(|line| line.split([' ', '=']).skip(1).step_by(2).take(2).join(":"))
            .dedup_with_count()
            .map(|(count, name)| format!("{name}:{count}"))
            .join(",")
    }

    #[test]
    fn the_node_line_counts_what_gres_conf_lists() {
        let inventory = inventory_of("a100-mig");
        let names = inventory
            .devices
            .iter()
            .map(|device| device.name.clone())
            .collect_vec();
        proptest!(seeded(), |(selected in prop::sample::subsequence(names, 1..=7))| {
            let selectors = selected.join(",");
            let conf = rendered(&inventory, &selectors, gres_conf).unwrap().body.into_text();
            let counts = count_types(&conf);

            let dynamic = rendered(&inventory, &selectors, dynamic_conf).unwrap().body.into_text();
            prop_assert_eq!(dynamic.split(' ').next().unwrap(), format!("Gres={counts}"));
            let node = rendered(&inventory, &selectors, node_lines).unwrap().body.into_text();
            prop_assert!(node.trim_end().ends_with(&counts), "{}", node);
        });
    }
}
