//! Resets NVIDIA's cards. NVML has no call for that.

use itertools::Itertools;

use crate::family::reset::{ResetMethod, ResetScope};
use crate::model::device::{Device, LinkKind};
use crate::model::fault_code::FaultCode;
use crate::model::inventory::Inventory;

pub const SMI: &str = "nvidia-smi";
pub(super) const DAEMONS: [&str; 5] = [
    "nvidia-persiste",
    "nv-fabricmanage",
    "nv-hostengine",
    "dcgm-exporter",
    "nvidia-imex",
];
/// The first compute capability whose cards can leave their NVSwitches alone.
const HOPPER: u32 = 9;

pub(super) fn widen(device: &Device, inventory: &Inventory, scope: &mut ResetScope) {
    let mut faults = device.faults().iter();
    if faults.any(|fault| matches!(fault.code, FaultCode::Sxid(_))) {
        scope.has_switches = true;
        scope.add_family(device, inventory);
        return;
    }

    // The peer at the far end of a direct link loses that link, whatever the generation.
    let leaves_switches_alone = major_version(device).is_some_and(|major| major >= HOPPER);
    scope.add_linked(inventory, |link| {
        link.kind != LinkKind::NvSwitch || !leaves_switches_alone
    });
}

fn major_version(device: &Device) -> Option<u32> {
    let (major, _minor) = device.compute_capability.as_ref()?.split_once('.')?;
    major.parse().ok()
}

pub(super) fn methods(scope: &ResetScope) -> Vec<ResetMethod> {
    let mut arguments = vec!["--gpu-reset".to_owned()];
    if !scope.has_switches {
        arguments.extend(["-i".to_owned(), scope.hits.iter().join(",")]);
    }
    let mut methods = vec![ResetMethod::Program {
        name: SMI,
        arguments,
    }];

    // The driver shuts a card down at its last close, so the kernel may reset one that has no
    // client. The kernel refuses a method that would hit another function.
    if scope.hits.len() == 1 && !scope.has_switches {
        methods.push(ResetMethod::Write {
            file: format!("/sys/bus/pci/devices/{}/reset", scope.card),
            ready: None,
        });
    }
    methods
}
