//! The variables by which NCCL, UCX and libfabric choose NICs.

use itertools::Itertools;

use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::verbs::hca_list::HcaList;
use crate::model::device::{Device, Numbering};
use crate::model::form::DeviceForm;
use crate::model::inventory::Inventory;
use crate::model::nic::{Fabric, Port};
use crate::model::nic_rank::NicRanking;
use crate::text;

const NCCL: &str = "NCCL_IB_HCA";
const LIBFABRIC_VERBS: &str = "FI_VERBS_DEVICE_NAME";

fn is_efa(device: &Device) -> bool {
    device.fabric() == Some(Fabric::Efa)
}

/// The ports that are not known to be down.
fn live_ports(device: &Device) -> Vec<&Port> {
    match &device.nic {
        Some(nic) => nic.live_ports().collect(),
        None => Vec::new(),
    }
}

/// The live ports that the caller's own list allows.
fn allowed_ports<'a>(nic: &'a Device, limit: &HcaList<'_>) -> Vec<&'a Port> {
    let mut ports = live_ports(nic);
    ports.retain(|port| limit.allows(&nic.name, port.number));
    ports
}

/// `mlx5_0:1`
fn port_name(nic: &Device, port: &Port) -> String {
    format!("{}:{}", nic.name, port.number)
}

pub(super) fn expose(view: &View<'_>, environment: &mut Environment) {
    let (efas, mut nics): (Vec<_>, Vec<_>) = view.own_devices().partition(|device| is_efa(device));
    if !efas.is_empty() {
        environment.set_list("FI_EFA_IFACE", efas.iter().map(|efa| &efa.name));
    }

    leave_out_storage(&mut nics, environment);
    let limit = HcaList::parse(view.preferences.variable(NCCL).unwrap_or_default());
    // With no port to list, nothing is set, because an empty list would select every NIC.
    if nics.iter().all(|nic| allowed_ports(nic, &limit).is_empty()) {
        return;
    }

    expose_to_nccl(&nics, &limit, view.inventory, environment);
    expose_to_ucx(&nics, &limit, environment);
    expose_to_libfabric(&nics, environment);
}

/// A library would try to reach a peer's other NICs through a storage NIC, and hang.
fn leave_out_storage(nics: &mut Vec<&Device>, environment: &mut Environment) {
    let (storage, others): (Vec<&Device>, Vec<&Device>) = nics
        .iter()
        .copied()
        .partition(|nic| nic.form == Some(DeviceForm::Storage));
    if storage.is_empty() || others.is_empty() {
        return;
    }

    let names = text::listed(storage.iter().map(|nic| &nic.name), "and");
    environment.warn(format!(
        "the variables for NCCL, UCX and libfabric leave out the storage subnet's {names}"
    ));
    *nics = others;
}

/// NCCL connects a port to any port of a peer, and fails where the two are on different fabrics. It
/// is therefore given only the NICs of one fabric.
fn expose_to_nccl(
    nics: &[&Device],
    limit: &HcaList<'_>,
    inventory: &Inventory,
    environment: &mut Environment,
) {
    let best = on_best_fabric(nics, inventory);
    if best.len() < nics.len() {
        let names = text::listed(best.iter().map(|nic| &nic.name), "and");
        environment.warn(format!(
            "the NICs are on several fabrics, which NCCL cannot mix, so {NCCL} has only {names}"
        ));
    }

    let mut entries = Vec::new();
    for nic in best {
        for port in allowed_ports(nic, limit) {
            entries.push(port_name(nic, port));
        }
    }
    // Without `=`, mlx5_1 also takes mlx5_10.
    environment.set(NCCL, format!("={}", entries.join(",")));
}

fn on_best_fabric<'a>(nics: &[&'a Device], inventory: &Inventory) -> Vec<&'a Device> {
    let mut by_fabric = Vec::new();
    for fabric in nics.iter().map(|nic| nic.fabric()).unique() {
        let on_fabric = nics.iter().copied().filter(|nic| nic.fabric() == fabric);
        by_fabric.push(on_fabric.collect_vec());
    }

    let ranking = NicRanking::among(nics.iter().copied());
    by_fabric
        .into_iter()
        .min_by_key(|on_fabric| ranking.fabric(on_fabric, &inventory.devices, 1))
        .unwrap_or_default()
}

/// UCX has no iWARP transport. Its list also chooses its TCP interfaces, so an iWARP NIC is listed
/// by its netdevs.
fn expose_to_ucx(nics: &[&Device], limit: &HcaList<'_>, environment: &mut Environment) {
    let mut entries = Vec::new();
    for nic in nics {
        for port in allowed_ports(nic, limit) {
            if nic.fabric() != Some(Fabric::Iwarp) {
                entries.push(port_name(nic, port));
            } else if let Some(netdev) = &port.netdev {
                entries.push(netdev.clone());
            }
        }
    }
    environment.set_list("UCX_NET_DEVICES", entries.iter().unique());
}

fn expose_to_libfabric(nics: &[&Device], environment: &mut Environment) {
    // Before 2.6, libfabric takes the whole value for one name, so a list would leave it no NIC.
    match nics {
        [nic] => environment.set(LIBFABRIC_VERBS, &nic.name),
        _ => environment.unset(LIBFABRIC_VERBS),
    }

    // Only Omni-Path NICs have an index.
    let omni_path_units = nics.iter().filter_map(|nic| nic.number(Numbering::Index));
    if let Ok(unit) = omni_path_units.exactly_one() {
        environment.set("FI_OPX_HFI_SELECT", unit);
    }
}

pub(super) fn inherit(inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
    let value = inherited.variable(NCCL)?;
    let list = HcaList::parse(&value);
    // NCCL reaches EFAs through libfabric, so a list that a site sets for its other NICs is not
    // about them.
    let limits_efas = inherited
        .accessible
        .iter()
        .any(|nic| is_efa(nic) && list.mentions(&nic.name));

    let mut visible = Vec::new();
    for nic in &inherited.accessible {
        let is_exempt = is_efa(nic) && !limits_efas;
        if is_exempt || allows_nic(&list, nic) {
            visible.push(Visibility::whole(nic));
        }
    }
    Some(visible)
}

/// A list allows a NIC if it allows a port that is up, or any port of a NIC that has none up.
fn allows_nic(list: &HcaList<'_>, device: &Device) -> bool {
    let mut ports = live_ports(device);
    if ports.is_empty()
        && let Some(nic) = &device.nic
    {
        ports = nic.ports.iter().collect();
    }

    // A NIC that has gone, or has lost its driver, lists no ports.
    if ports.is_empty() {
        return list.allows(&device.name, 1);
    }
    ports
        .iter()
        .any(|port| list.allows(&device.name, port.number))
}

/// The caller's list, where it allows only some ports of a NIC. Any other limit is met by the
/// choice of NICs.
pub(super) fn preferences(inherited: &Inherited<'_>) -> Vec<(&'static str, String)> {
    let Some(value) = inherited.variable(NCCL) else {
        return Vec::new();
    };

    let list = HcaList::parse(&value);
    let divides_a_nic = inherited
        .accessible
        .iter()
        .any(|nic| allows_only_some_ports(&list, nic));
    if divides_a_nic {
        vec![(NCCL, value)]
    } else {
        Vec::new()
    }
}

fn allows_only_some_ports(list: &HcaList<'_>, nic: &Device) -> bool {
    let allowed = allowed_ports(nic, list).len();
    allowed > 0 && allowed < live_ports(nic).len()
}
