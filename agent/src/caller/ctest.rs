//! CTest's resource groups, whose ids are the ordinals that `export ctest` wrote.

use std::collections::BTreeMap;

use devagent_catalog::{Device, DeviceId, DeviceRole, Inventory, Visibility};
use itertools::Itertools;

use crate::base::process::Variables;
use crate::caller::launcher::Ranks;

/// While this variable is set, Kokkos picks its device by the id in the resource group.
pub const KOKKOS_TYPE: &str = "CTEST_KOKKOS_DEVICE_TYPE";
const MAX_GROUPS: u32 = 4096;

#[derive(Clone, Copy)]
enum ResourceType {
    Gpu,
    /// Any accelerator that is not a GPU.
    Npu,
}

impl ResourceType {
    fn includes(self, device: &Device) -> bool {
        if device.is_nic() {
            return false;
        }
        match self {
            Self::Gpu => device.role() == DeviceRole::Gpu,
            Self::Npu => device.role() != DeviceRole::Gpu,
        }
    }
}

/// The devices of one type in one group, as `CTEST_RESOURCE_GROUP_<n>_<TYPE>` lists them.
struct Assignment {
    variable: String,
    resource_type: ResourceType,
    /// Whether this process may use the group.
    is_own: bool,
    entries: Vec<Entry>,
}

/// One entry of a list such as `id:1,slots:1;id:0,slots:1`.
struct Entry {
    /// `None` if the id names no device.
    device: Option<DeviceId>,
    /// What follows the id and its comma.
    rest: String,
}

impl Entry {
    /// An id is an index into `devices`.
    fn parse(text: &str, devices: &[&Device]) -> Option<Self> {
        let (id, rest) = text.strip_prefix("id:")?.split_once(',')?;
        let device = id
            .parse::<usize>()
            .ok()
            .and_then(|index| devices.get(index));
        Some(Self {
            device: device.map(|device| device.id.clone()),
            rest: rest.to_owned(),
        })
    }

    fn names(&self, device: &Device) -> bool {
        self.device.as_ref() == Some(&device.id)
    }

    /// The entry with its device's index among `devices` as its id, or with 0 if the device is not
    /// among them.
    fn renumbered(&self, devices: &[&Device]) -> String {
        let index = devices.iter().position(|device| self.names(device));
        format!("id:{},{}", index.unwrap_or(0), self.rest)
    }
}

pub struct Groups {
    assignments: Vec<Assignment>,
    /// Each rank has a group to itself, so CTest has already placed the job.
    pub is_per_rank: bool,
}

impl Groups {
    /// `None` if CTest has given this process no accelerators.
    pub(super) fn read(
        inventory: &Inventory,
        visible: &[Visibility],
        variables: &Variables,
        ranks: &Ranks,
    ) -> Option<Self> {
        let count: u32 = variables.get("CTEST_RESOURCE_GROUP_COUNT")?.parse().ok()?;
        let own_group = own_group(ranks, count);

        let mut assignments = Vec::new();
        for (type_name, resource_type) in resource_types(variables) {
            let devices = visible
                .iter()
                .filter_map(|visibility| inventory.device(&visibility.device))
                .filter(|device| resource_type.includes(device))
                .collect_vec();
            for group in 0..count.min(MAX_GROUPS) {
                let variable = format!("CTEST_RESOURCE_GROUP_{group}_{type_name}");
                let Some(list) = variables.get(&variable) else {
                    continue;
                };
                let entries = list
                    .split(';')
                    .filter_map(|text| Entry::parse(text, &devices));
                assignments.push(Assignment {
                    variable,
                    resource_type,
                    is_own: own_group.is_none_or(|own| own == group),
                    entries: entries.collect(),
                });
            }
        }

        if assignments.is_empty() {
            return None;
        }
        Some(Self {
            assignments,
            is_per_rank: own_group.is_some(),
        })
    }

    /// CTest does not limit the devices of a type that no group names.
    pub(super) fn allows(&self, device: &Device) -> bool {
        let mut is_limited = false;
        for assignment in &self.assignments {
            if !assignment.resource_type.includes(device) {
                continue;
            }
            if assignment.is_own && assignment.entries.iter().any(|entry| entry.names(device)) {
                return true;
            }
            is_limited = true;
        }
        !is_limited
    }

    /// The groups' variables for a process that sees only the `granted` devices, which its runtime
    /// numbers from 0.
    pub fn renumbered(&self, granted: &[Device]) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        for assignment in &self.assignments {
            let devices = granted
                .iter()
                .filter(|device| assignment.resource_type.includes(device))
                .collect_vec();
            if devices.is_empty() {
                continue;
            }
            let list = assignment
                .entries
                .iter()
                .map(|entry| entry.renumbered(&devices))
                .join(";");
            variables.insert(assignment.variable.clone(), list);
        }
        variables
    }
}

/// If there are several groups, and as many as ranks, each rank has the group of its local rank.
fn own_group(ranks: &Ranks, group_count: u32) -> Option<u32> {
    let rank_count = ranks.local_size.or(ranks.size)?;
    if group_count <= 1 || rank_count != group_count {
        return None;
    }
    ranks.local_rank.filter(|&rank| rank < group_count)
}

/// The types by the names that they have in the variables. Kokkos may have a name of its own for
/// GPUs.
fn resource_types(variables: &Variables) -> Vec<(String, ResourceType)> {
    let mut types = vec![
        ("GPUS".to_owned(), ResourceType::Gpu),
        ("NPUS".to_owned(), ResourceType::Npu),
    ];
    if let Some(name) = variables.get(KOKKOS_TYPE) {
        let name = name.to_ascii_uppercase();
        if types.iter().all(|(known, _)| *known != name) {
            types.push((name, ResourceType::Gpu));
        }
    }
    types
}
