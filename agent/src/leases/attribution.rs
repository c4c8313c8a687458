//! Tells whose each process on a device is. This reads `/proc`.

use std::cell::LazyCell;
use std::sync::Arc;

use devagent_catalog::{Device, HolderKind, Tenancy};
use itertools::Itertools;

use crate::base::{process, users};
use crate::leases::ledger::lease::Lease;
use crate::protocol::usage::ProcessEntry;

/// `leases` are those that hold the device, oldest first.
pub(super) fn attribute(pid: u32, device: &Device, leases: &[Arc<Lease>]) -> ProcessEntry {
    let listed = device.occupancy.holders.iter().find(|holder| holder.pid == Some(pid));
    let uid = listed.and_then(|holder| holder.uid).or_else(|| process::uids(pid).first().copied());
    let lineage = LazyCell::new(|| process::lineage(pid).collect_vec());
    // A container's processes descend from its engine, and may have any uid.
    let is_contained = LazyCell::new(|| process::is_contained(pid));
    let covers = |lease: &&Arc<Lease>| match lease.process {
        Some(own) => lineage.contains(&own.pid) || (lease.follows_container && *is_contained),
        None => uid.is_none_or(|uid| uid == lease.uid) || *is_contained,
    };
    let others = |kind: HolderKind| device.occupancy.holders.iter().filter(move |holder| holder.kind == kind);
    let job = others(HolderKind::Job).find(|job| job.uid.is_none() || job.uid == uid);
    // Of several pods on one device, the kubelet does not say which has a process.
    let pod = others(HolderKind::Pod).exactly_one().ok();
    let holder = leases.iter().rev().find(covers).map(|lease| &lease.id).or(job.or(pod).map(|holder| &holder.id));
    let is_stranger = holder.is_none() && uid.is_some() && leases.iter().all(|lease| Some(lease.uid) != uid);
    // A lease that a finished batch job has left behind keeps nobody else away.
    let exclusive = leases.iter().find(|lease| {
        !lease.sharing.is_shared() && lease.only_blocks().is_none() && device.tenancy() != Tenancy::Shared
    });
    ProcessEntry {
        pid,
        uid,
        user: uid.and_then(users::name),
        command: listed.and_then(|holder| holder.command.clone()).or_else(|| process::name(pid)),
        memory_bytes: None,
        holder: holder.cloned(),
        trespass_on: exclusive.filter(|_| is_stranger).map(|lease| lease.id.clone()),
    }
}
