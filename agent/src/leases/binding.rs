//! Chooses the cores for the holder of a lease.

use std::sync::Arc;

use devagent_catalog::place::{self, Binding, RankSite};
use devagent_catalog::{CpuLayout, CpuList, Device, Inventory, Root};
use itertools::Itertools;

use crate::leases::ledger::lease::{Hold, Lease};
use crate::leases::ledger::request::Decision;
use crate::protocol::leases::{BindRequest, Grant, LeaseRequest};

/// Reads the layout when it is first needed, and again once CPUs have gone offline or come back.
#[derive(Default)]
pub struct LayoutCache {
    root: Option<Root>,
    layout: Option<Arc<CpuLayout>>,
    /// The CPUs of each socket at the time when the layout was read.
    socket_cpus: Vec<CpuList>,
}

impl LayoutCache {
    pub fn new(root: Root) -> Self {
        Self {
            root: Some(root),
            ..Self::default()
        }
    }

    pub(super) fn get(&mut self, inventory: &Inventory) -> Arc<CpuLayout> {
        if let Some(layout) = &self.layout
            && self.socket_cpus == inventory.node.socket_cpus
        {
            return layout.clone();
        }

        let layout = Arc::new(self.root.as_ref().map(CpuLayout::read).unwrap_or_default());
        self.layout = Some(layout.clone());
        self.socket_cpus.clone_from(&inventory.node.socket_cpus);
        layout
    }
}

/// One of `count` equal parts into which some cores are divided.
struct Part {
    index: usize,
    count: usize,
}

/// The devices whose place decides where their holder should run. A NIC counts only where there is
/// nothing else.
fn leading_devices<'a>(holds: &[Hold], inventory: &'a Inventory) -> Vec<&'a Device> {
    let mut devices = Hold::resolve(holds, inventory)
        .iter()
        .map(|held| held.device)
        .collect_vec();
    if devices.iter().any(|device| !device.is_nic()) {
        devices.retain(|device| !device.is_nic());
    }
    devices
}

/// The CPUs near the held devices. `None` if they are unknown for one of the devices.
pub(super) fn local_cpus(holds: &[Hold], inventory: &Inventory) -> Option<CpuList> {
    let mut lists = Vec::new();
    for device in leading_devices(holds, inventory) {
        lists.push(device.cpus.as_ref()?);
    }
    Some(CpuList::union(lists))
}

/// Plans the cores of all of the launch's ranks, and returns those of the caller.
pub(super) fn choose(
    layout: &CpuLayout,
    inventory: &Inventory,
    request: &LeaseRequest,
    bind: &BindRequest,
    decision: &Decision,
) -> Binding {
    let lease = &decision.lease;
    let seat = lease.seat.as_ref().map(|seat| seat.number as usize);
    let (sites, own_index) = match seat {
        Some(seat) if seat < decision.shares.len() => {
            (gang_sites(inventory, request, bind, decision, seat), seat)
        }
        _ => {
            let part = part_without_gang(inventory, bind, lease);
            let site = RankSite::new(bind.cpus.clone(), local_cpus(&lease.holds, inventory));
            (vec![site.kept_near(layout); part.count], part.index)
        }
    };

    place::plan_cores(layout, &sites)
        .into_iter()
        .nth(own_index)
        .unwrap_or_default()
}

/// Divides the CPUs among the ranks of a plan. With no `bind`, the job may use the whole machine.
pub(super) fn add_to_plan(
    grant: &mut Grant,
    layout: &CpuLayout,
    inventory: &Inventory,
    bind: Option<&BindRequest>,
    shares: &[Vec<Hold>],
) {
    let allowed = match bind {
        Some(bind) => bind.cpus.clone(),
        None => CpuList::union(&inventory.node.socket_cpus),
    };
    let sites = shares
        .iter()
        .map(|share| RankSite::new(allowed.clone(), local_cpus(share, inventory)))
        .collect_vec();
    let bindings = place::plan_cores(layout, &sites);

    if bindings.iter().any(|binding| binding.is_crowded) {
        let warning = "some ranks share a core: the job has fewer cores than ranks";
        grant.warnings.push(warning.to_owned());
    }
    if bindings.iter().any(|binding| binding.is_remote) {
        let warning = "some ranks' CPUs are remote: the job has too few cores near their devices";
        grant.warnings.push(warning.to_owned());
    }
    for (rank, binding) in grant.ranks.iter_mut().zip(bindings) {
        if !binding.cpus.is_empty() {
            rank.cpus = Some(binding.cpus);
            rank.numa_nodes = binding.numa_nodes;
        }
    }
}

/// For each seat of a gang, the CPUs that its rank may use and those that are near its devices.
fn gang_sites(
    inventory: &Inventory,
    request: &LeaseRequest,
    bind: &BindRequest,
    decision: &Decision,
    own_seat: usize,
) -> Vec<RankSite> {
    let mut sites = Vec::new();
    for (seat, share) in decision.shares.iter().enumerate() {
        let (allowed, holds) = if seat == own_seat {
            (&bind.cpus, &decision.lease.holds)
        } else {
            let rank_cpus = request
                .gang
                .as_ref()
                .and_then(|gang| gang.rank_cpus.get(seat));
            (rank_cpus.unwrap_or(&bind.cpus), share)
        };
        sites.push(RankSite::new(allowed.clone(), local_cpus(holds, inventory)));
    }
    sites
}

/// The part of the nearby cores that a rank takes when it does not know its peers' devices. Its
/// place among the ranks sets it apart from them, and so does an accelerator that it does not
/// share. Where it has both, the one that gives fewer and larger parts wins.
fn part_without_gang(inventory: &Inventory, bind: &BindRequest, lease: &Lease) -> Part {
    let device = leading_devices(&lease.holds, inventory).first().copied();
    let by_device = device.and_then(|device| part_by_device(inventory, device));
    let (Some(rank), Some(size)) = (bind.rank, bind.size) else {
        return by_device.unwrap_or(Part { index: 0, count: 1 });
    };
    let by_rank = Part {
        index: (rank % size) as usize,
        count: size.get() as usize,
    };

    let has_accelerator = device.is_some_and(|device| !device.is_nic());
    let is_sole_holder =
        !lease.sharing.is_shared() && lease.holds.iter().all(|hold| hold.units.is_none());
    match by_device {
        Some(part) if has_accelerator && is_sole_holder && part.count < by_rank.count => part,
        _ => by_rank,
    }
}

/// A device's place among the devices of its kind that are near the same CPUs.
fn part_by_device(inventory: &Inventory, device: &Device) -> Option<Part> {
    let peers = inventory
        .devices
        .iter()
        .filter(|other| other.kind == device.kind && other.cpus == device.cpus)
        .collect_vec();
    let index = peers.iter().position(|other| other.id == device.id)?;
    Some(Part {
        index,
        count: peers.len(),
    })
}
