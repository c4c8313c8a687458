//! MIG instances, and the capability nodes that admit a process to one.

use crate::family::nvidia::labels;
use crate::family::nvidia::report::{MigInstance, NvmlGpu, Query};
use crate::model::device::{Device, DeviceId, Numbering, Partition};
use crate::model::family::Kind;
use crate::model::form::DeviceForm;
use crate::model::health::{Health, HealthState};
use crate::model::pci::PciAddress;
use crate::root::Root;
use crate::text;

/// The minors of the two capability nodes that a process needs for one instance.
struct CapabilityMinors {
    gpu_instance: u32,
    compute_instance: u32,
}

/// Returns the instances of a card in MIG mode, and any other card as it is.
pub(super) fn divide(root: &Root, mut card: Device, answer: Option<&NvmlGpu>) -> Vec<Device> {
    if card.nodes.is_empty() || card.is_set_aside() {
        return vec![card];
    }
    let (Some(address), Some(minor)) = (card.pci, card.number(Numbering::Minor)) else {
        return vec![card];
    };

    let layout = match answer {
        Some(gpu) if knows_layout(gpu) => gpu.mig.clone(),
        _ => layout_from_procfs(root, minor, card.uuid.as_deref()),
    };
    let Some(mut instances) = layout else {
        return vec![card];
    };
    if instances.is_empty() {
        card.form = Some(DeviceForm::Partitioned);
        card.set_health(Health::incomplete(
            "MIG mode is on, with no instance",
            "an instance is created, or MIG is turned off",
        ));
        return vec![card];
    }
    instances.sort_by_key(|instance| (instance.gpu_instance, instance.compute_instance));

    let table = root
        .proc("driver/nvidia-caps/mig-minors")
        .contents()
        .unwrap_or_default();
    let mut devices = Vec::new();
    for (index, instance) in (0..).zip(&instances) {
        let mut device = describe_instance(&card, address, index, instance);
        match CapabilityMinors::find(&table, minor, instance) {
            Some(minors) => {
                let is_shared = shares_gpu_instance(instance, &instances);
                add_capability_nodes(root, &mut device, &minors, is_shared);
            }
            None => mark_without_capability_nodes(&mut device),
        }
        devices.push(device);
    }
    devices
}

/// A layout whose query has failed is still known if an earlier answer gave it.
fn knows_layout(gpu: &NvmlGpu) -> bool {
    gpu.pci.is_some() && (gpu.mig.is_some() || !gpu.has_failed(Query::Mig))
}

/// The live instances according to `capabilities/gpuN/mig/giG/ciC`. They get the older form of
/// UUID, which CUDA also takes.
fn layout_from_procfs(
    root: &Root,
    minor: u32,
    card_uuid: Option<&str>,
) -> Option<Vec<MigInstance>> {
    let gpu_instances = root
        .proc(format_args!("driver/nvidia/capabilities/gpu{minor}/mig"))
        .numbered("gi");
    if gpu_instances.is_empty() {
        return None;
    }

    let mut instances = Vec::new();
    for (gi, folder) in gpu_instances {
        for (ci, _) in folder.numbered("ci") {
            instances.push(MigInstance {
                gpu_instance: gi,
                compute_instance: ci,
                uuid: card_uuid.map(|uuid| format!("MIG-{uuid}/{gi}/{ci}")),
                ..MigInstance::default()
            });
        }
    }
    Some(instances)
}

/// Describes an instance, all but its capability nodes.
fn describe_instance(
    card: &Device,
    address: PciAddress,
    index: u32,
    instance: &MigInstance,
) -> Device {
    let gi = instance.gpu_instance;
    let ci = instance.compute_instance;
    let profile_name = instance.profile.as_deref().unwrap_or("instance");

    let mut device = card.clone();
    device.id = DeviceId::new(Kind::Gpu, format_args!("{address} gi{gi} ci{ci}"));
    device.uuid.clone_from(&instance.uuid);
    device.model = card
        .model
        .as_ref()
        .map(|model| format!("{model} MIG {profile_name}"));
    device.memory_bytes = instance.memory_bytes;
    device.partition = Some(Partition {
        index,
        profile: instance.profile.clone(),
    });
    device.numbers.insert(Numbering::GpuInstance, gi);
    device.numbers.insert(Numbering::ComputeInstance, ci);
    device.set_vendor_fact(labels::MULTIPROCESSORS, instance.multiprocessors);

    // Instances cannot use NVLink.
    device.links.clear();

    // All of a card's instances share its own node.
    device.nodes.clear();
    device.shared_nodes = card.all_nodes().cloned().collect();
    device
}

/// Whether another compute instance is in the same GPU instance.
fn shares_gpu_instance(instance: &MigInstance, all: &[MigInstance]) -> bool {
    let members = all
        .iter()
        .filter(|other| other.gpu_instance == instance.gpu_instance);
    members.count() > 1
}

fn add_capability_nodes(
    root: &Root,
    device: &mut Device,
    minors: &CapabilityMinors,
    is_gpu_instance_shared: bool,
) {
    let gpu_instance_node = capability_node(root, minors.gpu_instance);
    if is_gpu_instance_shared {
        device.shared_nodes.push(gpu_instance_node);
    } else {
        device.nodes.push(gpu_instance_node);
    }
    device
        .nodes
        .push(capability_node(root, minors.compute_instance));
}

fn capability_node(root: &Root, minor: u32) -> String {
    root.dev(format_args!("nvidia-caps/nvidia-cap{minor}"))
        .into_path()
}

/// An instance whose card is incomplete already keeps the card's reason.
fn mark_without_capability_nodes(device: &mut Device) {
    if device.health().state != HealthState::Incomplete {
        device.set_health(Health::incomplete(
            "the driver lists no capability nodes for it",
            "the driver lists them",
        ));
    }
}

impl CapabilityMinors {
    /// Looks both minors up in `table`, the text of `mig-minors`, whose lines are like
    /// `gpu0/gi0/ci0/access 4`. The table is empty where that file cannot be read.
    fn find(table: &str, card_minor: u32, instance: &MigInstance) -> Option<Self> {
        let gi = instance.gpu_instance;
        let ci = instance.compute_instance;
        if table.is_empty() {
            return Self::by_formula(card_minor, gi, ci);
        }

        Some(Self {
            gpu_instance: look_up(table, &format!("gpu{card_minor}/gi{gi}/access"))?,
            compute_instance: look_up(table, &format!("gpu{card_minor}/gi{gi}/ci{ci}/access"))?,
        })
    }

    /// The driver fills its table by this fixed formula.
    fn by_formula(card_minor: u32, gi: u32, ci: u32) -> Option<Self> {
        if card_minor >= 32 || gi >= 15 || ci >= 8 {
            return None;
        }
        let gpu_instance = 3 + 135 * card_minor + 9 * gi;
        Some(Self {
            gpu_instance,
            compute_instance: gpu_instance + 1 + ci,
        })
    }
}

fn look_up(table: &str, key: &str) -> Option<u32> {
    text::field(table, ' ', key)?.parse().ok()
}
