//! Finds the lease, job or pod that each process on a device belongs to. This reads `/proc`.

use std::cell::LazyCell;
use std::sync::Arc;

use devagent_catalog::{Device, Holder, HolderKind, Tenancy};
use itertools::Itertools;

use crate::base::{process, users};
use crate::leases::ledger::lease::Lease;
use crate::protocol::usage::ProcessEntry;

/// Describes a process that uses a device. `leases` are those that hold the device, oldest first.
pub(super) fn attribute(pid: u32, device: &Device, leases: &[Arc<Lease>]) -> ProcessEntry {
    let listed = listed_holder(device, pid);
    let uid = listed
        .and_then(|holder| holder.uid)
        .or_else(|| process::uids(pid).first().copied());
    let command = listed
        .and_then(|holder| holder.command.clone())
        .or_else(|| process::name(pid));

    let holder = match covering_lease(pid, uid, leases) {
        Some(lease) => Some(lease.id.clone()),
        None => job_or_pod(device, uid).map(|holder| holder.id.clone()),
    };
    let trespass_on = match uid {
        Some(uid) if holder.is_none() => trespassed_lease(uid, device, leases),
        _ => None,
    };

    ProcessEntry {
        pid,
        uid,
        user: uid.and_then(users::name),
        command,
        memory_bytes: None,
        holder,
        trespass_on: trespass_on.map(|lease| lease.id.clone()),
    }
}

/// The entry for this process among the device's holders.
pub(super) fn listed_holder(device: &Device, pid: u32) -> Option<&Holder> {
    device
        .occupancy
        .holders
        .iter()
        .find(|holder| holder.pid == Some(pid))
}

/// The newest lease that the process may be running under.
fn covering_lease(pid: u32, uid: Option<u32>, leases: &[Arc<Lease>]) -> Option<&Arc<Lease>> {
    let lineage = LazyCell::new(|| process::lineage(pid).collect_vec());
    // A container's processes descend from its engine, and may have any uid.
    let is_contained = LazyCell::new(|| process::is_contained(pid));

    leases.iter().rev().find(|lease| match lease.process {
        Some(own) => lineage.contains(&own.pid) || (lease.follows_container && *is_contained),
        None => uid.is_none_or(|uid| uid == lease.uid) || *is_contained,
    })
}

/// The job that a process of this user may belong to, or else the device's only pod.
fn job_or_pod(device: &Device, uid: Option<u32>) -> Option<&Holder> {
    let holders = &device.occupancy.holders;
    let mut jobs = holders
        .iter()
        .filter(|holder| holder.kind == HolderKind::Job);
    if let Some(job) = jobs.find(|job| job.uid.is_none() || job.uid == uid) {
        return Some(job);
    }

    // Of several pods on one device, the kubelet does not say which has a process.
    holders
        .iter()
        .filter(|holder| holder.kind == HolderKind::Pod)
        .exactly_one()
        .ok()
}

/// The exclusive lease that should have kept this user away from the device.
fn trespassed_lease<'a>(
    uid: u32,
    device: &Device,
    leases: &'a [Arc<Lease>],
) -> Option<&'a Arc<Lease>> {
    if device.tenancy() == Tenancy::Shared || leases.iter().any(|lease| lease.uid == uid) {
        return None;
    }
    // A lease that a finished batch job has left behind keeps nobody else away.
    leases
        .iter()
        .find(|lease| !lease.sharing.is_shared() && lease.only_blocks().is_none())
}
