//! The variables that CUDA and the vendor's container runtime read.

use itertools::Itertools;

use crate::family::environment::{Environment, Inherited, Site, View, Visibility, pick};
use crate::model::device::{Device, Numbering};
use crate::model::grade::Grade;

pub(super) const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";
/// Images preset this to `all`, which would have the vendor's container runtime add every GPU.
pub(super) const RUNTIME_VISIBLE: &str = "NVIDIA_VISIBLE_DEVICES";
/// Without this, CUDA counts the fastest card first.
pub(super) const ORDER: [(&str, &str); 1] = [("CUDA_DEVICE_ORDER", "PCI_BUS_ID")];

/// As much as is known of the order in which CUDA counts devices. Each group is in bus order.
struct CudaOrder<'a> {
    leading: Vec<&'a Device>,
    /// The devices that CUDA is sure to count behind the others.
    slowest: Vec<&'a Device>,
}

impl<'a> CudaOrder<'a> {
    fn new(devices: Vec<&'a Device>, inherited: &Inherited<'_>) -> Self {
        if is_in_bus_order(inherited) {
            return Self {
                leading: devices,
                slowest: Vec::new(),
            };
        }

        let (slowest, leading) = devices
            .iter()
            .partition(|device| is_surely_slowest(device, &devices));
        Self { leading, slowest }
    }

    fn devices(&self) -> Vec<&'a Device> {
        self.leading.iter().chain(&self.slowest).copied().collect()
    }

    /// Finds two devices of different models in a group from which `indices` selects some but not
    /// all. CUDA's order within that group decides what is selected.
    fn unlike_pair(&self, indices: &[usize]) -> Option<[&'a Device; 2]> {
        let mut start = 0;
        for group in [&self.leading, &self.slowest] {
            let places = start..start + group.len();
            start = places.end;

            let selected = places.filter(|place| indices.contains(place)).count();
            if selected == 0 || selected == group.len() {
                continue;
            }

            let first = group[0];
            if let Some(&other) = group.iter().find(|device| !is_same_model(device, first)) {
                return Some([first, other]);
            }
        }
        None
    }
}

pub(super) fn expose(view: &View<'_>, environment: &mut Environment) {
    let instances = view.devices().filter(|device| device.partition.is_some());
    if instances.count() > 1 {
        environment.warn(
            "CUDA may give a process only the first of several MIG instances; \
             start one process for each",
        );
    }

    match view.site {
        Site::Container { vendor_runtime } => match view.uuids() {
            Some(uuids) if vendor_runtime => environment.set_list(RUNTIME_VISIBLE, uuids),
            _ => environment.set(RUNTIME_VISIBLE, "void"),
        },
        Site::Host { .. } => expose_on_host(view, environment),
    }
}

fn expose_on_host(view: &View<'_>, environment: &mut Environment) {
    let Some(uuids) = view.uuids() else {
        expose_by_index(view, environment);
        return;
    };

    if !view.preferences.indices {
        environment.set_list(VISIBLE, uuids);
    } else if view
        .accessible
        .iter()
        .any(|gpu| gpu.grade() == Some(Grade::Partition))
    {
        environment.warn(format!(
            "{VISIBLE} holds UUIDs, since CUDA's indices are not fixed beside a card in MIG mode"
        ));
        environment.set_list(VISIBLE, uuids);
    } else {
        expose_by_index(view, environment);
    }
}

fn expose_by_index(view: &View<'_>, environment: &mut Environment) {
    let counted = counted_by_cuda(&view.accessible);
    let mut indices = view
        .devices()
        .filter_map(|device| counted.iter().position(|other| other.id == device.id));

    // The list is set even when it is empty, since no list would mean every GPU.
    environment.set(VISIBLE, indices.join(","));
    environment.set_all(&ORDER);
}

pub(super) fn inherit(inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
    let list = inherited.variable(VISIBLE)?;
    let is_by_index = list.trim_start().starts_with(|c: char| c.is_ascii_digit());
    let candidates = if is_by_index {
        counted_by_cuda(&inherited.accessible)
    } else {
        inherited.accessible.clone()
    };

    let devices = CudaOrder::new(candidates, inherited).devices();
    let visible = pick(&list, &devices);
    Some(visible.into_iter().map(Visibility::whole).collect())
}

pub(super) fn ambiguity(inherited: &Inherited<'_>) -> Option<String> {
    let list = inherited.variable(VISIBLE)?;
    let order = CudaOrder::new(counted_by_cuda(&inherited.accessible), inherited);
    let devices = order.devices();
    let indices = indices_in(&list, &devices);

    if let Some(first_instance) = devices.iter().position(|device| device.partition.is_some())
        && indices.iter().any(|&index| index > first_instance)
    {
        return Some(format!(
            "{VISIBLE}={list} is ambiguous: beside a card in MIG mode, an index may count cards \
             or their instances; list UUIDs in it (`devagent show` has them), or unset it and \
             name the GPUs in the request"
        ));
    }
    if is_in_bus_order(inherited) {
        return None;
    }

    let [one, other] = order.unlike_pair(&indices)?;
    Some(format!(
        "{VISIBLE}={list} is ambiguous: {} and {} are different models, and CUDA counts the \
         fastest first by a measure of its own; set CUDA_DEVICE_ORDER=PCI_BUS_ID to count as \
         nvidia-smi does, or list UUIDs",
        name_and_model(one),
        name_and_model(other)
    ))
}

/// The indices among a list's entries. The first entry that selects no device ends the list.
fn indices_in(list: &str, devices: &[&Device]) -> Vec<usize> {
    let mut indices = Vec::new();
    for entry in list.split(',').map(str::trim) {
        if pick(entry, devices).is_empty() {
            break;
        }
        if let Ok(index) = entry.parse() {
            indices.push(index);
        }
    }
    indices
}

fn is_in_bus_order(inherited: &Inherited<'_>) -> bool {
    ORDER
        .iter()
        .all(|&(name, value)| inherited.variable(name).as_deref() == Some(value))
}

/// CUDA's own measure of speed is not published, but by any measure a small display adapter comes
/// last. The grade alone does not show that, because the config can call any card lesser.
fn is_surely_slowest(device: &Device, all: &[&Device]) -> bool {
    if device.grade() != Some(Grade::Lesser) {
        return false;
    }
    all.iter()
        .filter(|other| other.grade() != Some(Grade::Lesser))
        .all(|other| seems_smaller(device, other))
}

/// Where the two cards' memory cannot be compared, being another model is enough.
fn seems_smaller(device: &Device, other: &Device) -> bool {
    match (device.memory_bytes, other.memory_bytes) {
        (Some(bytes), Some(other_bytes)) if other.partition.is_none() => bytes < other_bytes,
        _ => !is_same_model(device, other),
    }
}

fn is_same_model(one: &Device, other: &Device) -> bool {
    if one.pci_id != other.pci_id {
        return false;
    }
    match (one.card_model(), other.card_model()) {
        (Some(one), Some(other)) => one == other,
        _ => true,
    }
}

fn name_and_model(device: &Device) -> String {
    let model = device.card_model().unwrap_or("unknown model");
    format!("{} ({model})", device.name)
}

/// A card that the driver failed to start has its files, but neither NVML nor CUDA counts it.
fn counted_by_cuda<'a>(accessible: &[&'a Device]) -> Vec<&'a Device> {
    let mut devices = accessible.to_vec();
    let has_nvml_answered = devices.iter().any(|device| is_counted_by_nvml(device));
    if has_nvml_answered {
        devices.retain(|device| is_counted_by_nvml(device) || device.usable());
    }
    devices
}

fn is_counted_by_nvml(device: &Device) -> bool {
    device.number(Numbering::NvmlIndex).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::family::Family;
    use crate::model::form::DeviceForm;
    use crate::model::inventory::Inventory;
    use crate::tests::inventory_of;

    fn ambiguity_of(inventory: &Inventory, list: &str, order: &str) -> Option<String> {
        Family::Nvidia.ambiguity(inventory, &[], &|name| match name {
            VISIBLE => Some(list.to_owned()),
            _ => Some(order.to_owned()),
        })
    }

    #[test]
    fn an_index_among_unlike_cards_is_ambiguous_unless_the_order_is_fixed() {
        let mut inventory = inventory_of("h100");
        assert_eq!(ambiguity_of(&inventory, "3", ""), None);

        inventory.devices[1].model = Some("NVIDIA L4".to_owned());
        let uuid = inventory.devices[0].uuid.clone().unwrap();
        for list in ["0", " 7,2", &format!("{uuid},1")] {
            let message = ambiguity_of(&inventory, list, "FASTEST_FIRST").unwrap();
            assert!(message.contains("gpu1 (NVIDIA L4)"), "{list}");
        }
        for list in ["", "-1", "8", "-1,0", "7,6,5,4,3,2,1,0", &uuid] {
            assert_eq!(ambiguity_of(&inventory, list, ""), None, "{list}");
        }
        assert_eq!(ambiguity_of(&inventory, "0", "PCI_BUS_ID"), None);
    }

    #[test]
    fn only_a_smaller_display_adapter_is_sure_to_be_last() {
        let mut inventory = inventory_of("h100");
        inventory.devices[0].model = Some("NVIDIA T400".to_owned());
        inventory.devices[0].form = Some(DeviceForm::Display);
        assert!(ambiguity_of(&inventory, "0", "").is_some());
        inventory.devices[0].memory_bytes = Some(4 << 30);
        assert_eq!(ambiguity_of(&inventory, "0,7", ""), None);
    }

    #[test]
    fn an_index_behind_a_mig_instance_is_ambiguous() {
        let inventory = inventory_of("a100-mig");
        assert_eq!(ambiguity_of(&inventory, "0,2", ""), None);

        let message = ambiguity_of(&inventory, "4", "PCI_BUS_ID").unwrap();
        assert!(message.contains("MIG"));
    }
}
