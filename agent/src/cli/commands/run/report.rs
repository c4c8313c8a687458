//! `run --report`: one line for a rank, and warnings of what is wrong with its binding.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::topology::Distance;
use devagent_catalog::{Device, DeviceId, Inventory, text};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::base::process;
use crate::caller::job::bound_cpus;
use crate::caller::launcher::Ranks;
use crate::cli::commands::run::audit;
use crate::cli::commands::run::bind::BoundCores;
use crate::cli::request::{Allocation, Requester};
use crate::cli::terminal;
use crate::client::backend::Backend;
use crate::machine::scanner::Purpose;
use crate::protocol::leases::{Grant, LeaseEntry, LeaseState};

/// How long a rank waits for the other ranks to report.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// What the line shows for a field that has no value.
const NOTHING: &str = "-";

type Units = BTreeMap<DeviceId, Vec<u32>>;

/// Reports what the launcher has given a rank that has no lease.
pub(super) fn print_inherited(requester: &Requester<'_>, cores: Option<&BoundCores>) -> Result<()> {
    let (_, inventory) =
        Backend::for_reading(requester.global, Purpose::Inspect, terminal::notify)?;
    let devices = audit::inherited_devices(requester, &inventory)?;
    print_line(&requester.launcher.ranks, &devices, &Units::new(), cores)?;

    let mut warnings = distance_warnings(&inventory, &devices);
    warnings.extend(audit::overlap_warnings(
        requester.launcher,
        &devices,
        PEER_TIMEOUT,
    ));
    for warning in warnings {
        requester.warn(warning);
    }
    Ok(())
}

/// Reports what a rank has been granted.
pub(super) fn print_granted(
    requester: &Requester<'_>,
    backend: &Backend,
    allocation: &Allocation,
    cores: Option<&BoundCores>,
) -> Result<()> {
    let grant = &allocation.grant;
    print_line(
        &requester.launcher.ranks,
        &grant.devices,
        &grant.units,
        cores,
    )?;

    let mut warnings = distance_warnings(&allocation.inventory, &grant.devices);
    warnings.extend(overlap_warnings(grant, &backend.leases()?.leases));
    for warning in warnings {
        requester.warn(warning);
    }
    Ok(())
}

/// A rank that has no command to run keeps its lease until its peers have theirs, so that the
/// report shows ranks that run at once.
pub(super) fn wait_for_peers(
    requester: &Requester<'_>,
    backend: &Backend,
    grant: &Grant,
) -> Result<()> {
    if gang_leases(grant, &backend.leases()?.leases).is_empty() {
        audit::exchange(requester.launcher, "", PEER_TIMEOUT);
    }

    let deadline = Instant::now() + PEER_TIMEOUT;
    while Instant::now() < deadline {
        let leases = backend.leases()?.leases;
        let gang = gang_leases(grant, &leases);
        if !gang.iter().any(|peer| peer.state == LeaseState::Reserved) {
            break;
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

fn print_line(
    ranks: &Ranks,
    devices: &[Device],
    units: &Units,
    cores: Option<&BoundCores>,
) -> Result<()> {
    let (nics, accelerators): (Vec<_>, Vec<_>) = devices.iter().partition(|device| device.is_nic());
    let cpus = process::affinity(std::process::id()).map(|cpus| cpus.to_string());

    let mut fields = vec![
        format!(
            "host={}",
            rustix::system::uname().nodename().to_string_lossy()
        ),
        format!("launcher={}", ranks.launcher.as_deref().unwrap_or(NOTHING)),
        format!("rank={}/{}", number(ranks.rank), number(ranks.size)),
        format!(
            "local={}/{}",
            number(ranks.local_rank),
            number(ranks.local_size)
        ),
        format!("devices={}", device_names(&accelerators, units)),
        format!("nic={}", device_names(&nics, units)),
        format!("cpus={}", cpus.as_deref().unwrap_or(NOTHING)),
    ];
    if let Some(cores) = cores {
        let memory_nodes = cores.memory_nodes.iter().join(",");
        fields.push(format!("cores={}", cores.count));
        fields.push(format!("memory={}", or_nothing(memory_nodes)));
    }
    terminal::print(&format!("{}\n", text::printable(&fields.join(" "))))
}

fn number(number: Option<u32>) -> String {
    match number {
        Some(number) => number.to_string(),
        None => "?".to_owned(),
    }
}

/// The names with the units that are held, as in `neuron0[0+1],neuron1`.
fn device_names(devices: &[&Device], units: &Units) -> String {
    let mut names = Vec::new();
    for device in devices {
        match units.get(&device.id) {
            Some(units) => names.push(format!("{}[{}]", device.name, units.iter().join("+"))),
            None => names.push(device.name.clone()),
        }
    }
    or_nothing(names.join(","))
}

fn or_nothing(list: String) -> String {
    if list.is_empty() {
        NOTHING.to_owned()
    } else {
        list
    }
}

/// Warnings of accelerators that are far from the rank's CPUs, and of NICs that are far from its
/// accelerators.
fn distance_warnings(inventory: &Inventory, devices: &[Device]) -> Vec<String> {
    let (nics, accelerators): (Vec<_>, Vec<_>) = devices.iter().partition(|device| device.is_nic());
    let mut warnings = Vec::new();

    if let Some(own) = bound_cpus(std::process::id()) {
        for device in &accelerators {
            if let Some(local) = &device.cpus
                && !own.intersects(local)
            {
                warnings.push(format!(
                    "{} is remote: it is local to CPUs {local}, and the rank is bound to {own}",
                    device.name
                ));
            }
        }
    }

    for nic in nics {
        let is_far_from_all = accelerators
            .iter()
            .all(|device| Distance::between(&inventory.node, device, nic) == Distance::System);
        if !accelerators.is_empty() && is_far_from_all {
            warnings.push(format!(
                "{} is remote: it is on another socket than the rank's devices",
                nic.name
            ));
        }
    }
    warnings
}

/// Warnings of accelerators that other leases share, and of CPUs that too many of the gang's ranks
/// are bound to.
fn overlap_warnings(grant: &Grant, leases: &[LeaseEntry]) -> Vec<String> {
    let Some(own) = own_lease(grant, leases) else {
        return Vec::new();
    };
    let mut warnings = Vec::new();

    for device in grant.devices.iter().filter(|device| !device.is_nic()) {
        let other_holders = leases
            .iter()
            .filter(|other| competes(own, other) && other.devices.contains(&device.id))
            .count();
        if other_holders > 0 {
            let holders = text::counted(other_holders, "other holder");
            warnings.push(format!(
                "{} overlaps: it is shared with {holders}",
                device.name
            ));
        }
    }

    if let Some(cpus) = bound_cpus(std::process::id()) {
        let with_same_cpus = gang_leases(grant, leases)
            .iter()
            .filter_map(|peer| process::affinity(peer.pid?))
            .filter(|peer_cpus| *peer_cpus == cpus)
            .count();
        if with_same_cpus > cpus.len() as usize {
            warnings.push(format!(
                "its CPUs overlap: {with_same_cpus} ranks are bound to {cpus}"
            ));
        }
    }
    warnings
}

/// Two leases compete for a device if both are shared, and they have the same parent.
fn competes(own: &LeaseEntry, other: &LeaseEntry) -> bool {
    other.id != own.id && other.parent == own.parent && other.shared && own.shared
}

fn own_lease<'a>(grant: &Grant, leases: &'a [LeaseEntry]) -> Option<&'a LeaseEntry> {
    let id = grant.lease.as_ref()?;
    leases.iter().find(|lease| lease.id == *id)
}

/// The leases of this rank's gang, its own included. There are none if it is in no gang.
fn gang_leases<'a>(grant: &Grant, leases: &'a [LeaseEntry]) -> Vec<&'a LeaseEntry> {
    let Some(own) = own_lease(grant, leases) else {
        return Vec::new();
    };
    if own.gang.is_none() {
        return Vec::new();
    }
    leases
        .iter()
        .filter(|lease| lease.gang == own.gang)
        .collect()
}
