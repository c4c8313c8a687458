//! Warns a job that has got a partition without asking for one. Where gres.conf lists both
//! partitions and whole cards as `gpu`, Slurm may give either to a job that names no type.

use devagent_catalog::{Device, Inventory, text};
use itertools::Itertools;

use crate::slurm::gres::GPU;
use crate::slurm::share::SlurmCaller;

/// A `gpu` that has a type in gres.conf. Without types, there is no advice to give.
struct TypedGpu<'a> {
    device: &'a Device,
    gres_type: String,
}

/// `own` are the task's devices. The controller is asked only if one of them is a partition beside
/// whole cards.
pub(super) fn warning(
    caller: &SlurmCaller<'_>,
    inventory: &Inventory,
    own: &[&Device],
) -> Option<String> {
    let gpus = typed_gpus(caller, inventory);
    let mut partitions = gpus
        .iter()
        .filter(|gpu| gpu.device.partition.is_some())
        .filter(|gpu| own.iter().any(|device| device.id == gpu.device.id))
        .collect_vec();
    let card_types = card_types(&gpus, partitions.first()?.device);
    if card_types.is_empty() {
        return None;
    }

    let named = named_types(caller)?;
    // Such a job has its cards, and has the partitions only because it has the whole node.
    if card_types
        .iter()
        .any(|card_type| is_among(card_type, named))
    {
        return None;
    }
    partitions.retain(|gpu| !is_among(&gpu.gres_type, named));
    if partitions.is_empty() {
        return None;
    }

    let what = if partitions.len() == 1 {
        "a partition of a GPU"
    } else {
        "partitions of GPUs"
    };
    let types = partitions
        .iter()
        .map(|gpu| &gpu.gres_type)
        .unique()
        .join(", ");
    let options = card_types
        .iter()
        .map(|card_type| format!("--gres={GPU}:{card_type}:N"));
    let options = text::listed(options, "or");
    Some(format!(
        "this job has got {what} ({types}); for N whole cards, ask for {options}"
    ))
}

fn is_among(gres_type: &str, types: &[String]) -> bool {
    types
        .iter()
        .any(|other| other.eq_ignore_ascii_case(gres_type))
}

fn typed_gpus<'a>(caller: &SlurmCaller<'_>, inventory: &'a Inventory) -> Vec<TypedGpu<'a>> {
    let mut gpus = Vec::new();
    for gres in caller.node.listed(&inventory.devices) {
        if gres.name == GPU
            && let Some(device) = gres.device
            && let Some(gres_type) = gres.gres_type
        {
            gpus.push(TypedGpu { device, gres_type });
        }
    }
    gpus
}

/// The types by which a job gets a whole card in place of `partition`. A site may have given
/// partitions and cards the same type, and such a type does not help.
fn card_types<'a>(gpus: &'a [TypedGpu<'_>], partition: &Device) -> Vec<&'a str> {
    let cards = gpus
        .iter()
        .filter(|gpu| partition.is_partition_beside_card([gpu.device]));
    let mut types = cards
        .map(|card| card.gres_type.as_str())
        .unique()
        .collect_vec();
    for gpu in gpus.iter().filter(|gpu| gpu.device.partition.is_some()) {
        types.retain(|card_type| *card_type != gpu.gres_type);
    }
    types
}

/// The types of `gpu` that the job's request names, or `None` if the controller has not told.
fn named_types<'a>(caller: &'a SlurmCaller<'_>) -> Option<&'a [String]> {
    match caller.report() {
        Ok(report) => report.gpu_types.as_deref(),
        Err(failure) => {
            tracing::debug!("the job's request is unknown: {:?}", failure.message);
            None
        }
    }
}
