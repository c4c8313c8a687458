//! Tells a caller who is refused what stands in its way.

use std::time::SystemTime;

use bytesize::ByteSize;
use devagent_catalog::place::Units;
use devagent_catalog::text::{self, by_remark};
use devagent_catalog::{Device, DeviceId, HolderKind, Obstacle, Owner, Request};
use itertools::Itertools;

use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::lease::Lease;
use crate::protocol::leases::{BatchJob, LeaseState};

/// The most holders that a refusal names.
const NAMED: usize = 8;

impl<'a> Availability<'a> {
    /// What stands in the way on these devices: `gpu0-3 held by lease 1f… (uid 1000, pid 77)`.
    pub fn obstacles(&self, wanted: &[DeviceId]) -> Vec<String> {
        let of_device = |device: &'a Device| -> Vec<String> {
            if !device.usable() {
                return vec![format!(
                    "{}: {}",
                    device.health().state,
                    device.health().reason.as_deref().unwrap_or_default()
                )];
            }
            if self.offer(device).available() == self.idle_offer(device).scope {
                return Vec::new();
            }
            let leases =
                self.competitors_on(device).flat_map(|(_, leases)| self.table.numbered(leases)).take(NAMED + 1);
            let leases = leases.sorted_by_key(|lease| lease.number).map(|lease| self.describe(lease));
            let outsiders = self.outsiders_on(device).into_iter().map(|outsider| self.describe_outsider(outsider));
            let holders = leases.chain(outsiders).unique().collect_vec();
            if holders.is_empty() { vec!["kept for an earlier request that is waiting".to_owned()] } else { holders }
        };
        let devices = wanted.iter().filter_map(|id| self.context.inventory.device(id));
        let pairs = devices
            .flat_map(|device| of_device(device).into_iter().map(move |obstacle| (obstacle, device.name.as_str())));
        let obstacles = by_remark(pairs);
        let more = (obstacles.len() > NAMED).then(|| "and more".to_owned());
        obstacles.iter().take(NAMED).map(|(names, obstacle)| format!("{names} {obstacle}")).chain(more).collect()
    }

    /// Logs why each device that a request matches cannot be chosen.
    pub(super) fn log_passed_over(&self, request: &Request) {
        for device in &self.context.inventory.devices {
            let matches = request.terms().iter().any(|term| term.selector.matches(device));
            if matches && let Some(why) = self.why_passed_over(device) {
                tracing::debug!("passed over {}", text::printable(&why));
            }
        }
    }

    fn why_passed_over(&self, device: &Device) -> Option<String> {
        let name = &device.name;
        let offer = self.offer(device);
        if !self.is_leasable(device) && self.parent.is_none() {
            return Some(format!("{name}, whose owner is {}", device.policy.owner));
        }
        if offer.scope.is_empty() {
            return Some(format!("{name}, which is outside the caller's scope"));
        }
        if !device.usable() {
            let health = device.health();
            return Some(format!(
                "{name}, which is {}: {}",
                health.state,
                health.reason.as_deref().unwrap_or_default()
            ));
        }
        if offer.available().is_empty() {
            return Some(self.obstacles(std::slice::from_ref(&device.id)).join("; "));
        }
        if device.is_passed_over(self.context.inventory.devices.iter()) {
            return Some(format!("{name} unless the request names it, since it is a lesser device"));
        }
        None
    }

    fn describe_outsider(&self, outsider: Obstacle<'_>) -> String {
        match outsider {
            Obstacle::Holder(holder)
                if holder.kind != HolderKind::Pod && !self.context.caller.viewer.sees_identity_of(holder.uid) =>
            {
                format!("held by another user's {}", holder.kind)
            }
            _ => text::printable(&outsider.to_string()),
        }
    }

    /// Who holds a lease, since when and what for.
    fn describe(&self, lease: &Lease) -> String {
        let Lease { id, uid, .. } = lease;
        let since = humantime::format_rfc3339_seconds(lease.since.max(SystemTime::UNIX_EPOCH));
        let memory = lease.memory_bytes.map(|bytes| format!(", with {}", ByteSize(bytes))).unwrap_or_default();
        if !self.context.caller.viewer.sees_identity_of(Some(*uid)) {
            return text::printable(&format!("held by lease {id} of another user since {since}{memory}"));
        }

        let pid = lease.process.map(|process| format!(", pid {}", process.pid)).unwrap_or_default();
        let holder = match lease.role {
            LeaseState::Ended => format!("held by the children of the ended lease {id} (uid {uid})"),
            LeaseState::Reserved => format!("reserved for a rank by lease {id} (uid {uid})"),
            _ => format!("held by lease {id} (uid {uid}{pid})"),
        };
        let user = (self.context.user_name)(*uid).map(|user| format!(" of {user}")).unwrap_or_default();
        let is_private = !self.context.caller.viewer.sees_commands_of(Some(*uid));
        let note =
            lease.note.as_ref().filter(|_| !is_private).map(|note| format!(", for {note:?}")).unwrap_or_default();
        text::printable(&format!("{holder}{user} since {since}{memory}{note}"))
    }

    /// Why a request's size is too large for devices that it matches.
    pub fn too_small(&self, matches: impl Fn(&Device) -> bool) -> Vec<String> {
        let Some(size) = self.context.request.memory_bytes else { return Vec::new() };
        let is_parents = self.budget.of_lease.is_some();
        let what = if is_parents { "set aside by the caller's lease" } else { "of memory" };
        let remark = |device: &Device| match self.memory_of(device) {
            None => Some("memory of unknown size".to_owned()),
            Some(bytes) => {
                (bytes < size.get()).then(|| format!("{} {what}, less than {}", ByteSize(bytes), ByteSize(size.get())))
            }
        };
        let is_offered = |device: &&Device| !device.is_nic() && !self.idle_offer(device).scope.is_empty();
        let matching = self.context.inventory.devices.iter().filter(is_offered).filter(|device| matches(device));
        let remarks = by_remark(matching.filter_map(|device| Some((remark(device)?, device.name.as_str()))));
        remarks.iter().map(|(names, remark)| format!("{names}: {remark}")).collect()
    }

    /// Why devices that a request matches are not the caller's to ask for, where the ledger knows.
    pub fn exclusions(&self, matches: impl Fn(&Device) -> bool) -> Vec<String> {
        let matching = self.context.inventory.devices.iter().filter(|device| matches(device));
        if let Some(parent) = self.parent {
            let is_narrower = matching.into_iter().any(|device| parent.units_of(device) != Units::all(device));
            return Vec::from_iter(
                is_narrower
                    .then(|| format!("the caller is inside lease {}, which has only {}", parent.id, parent.request)),
            );
        }
        let foreign = matching.filter(|device| !self.is_leasable(device)).collect_vec();
        let line = |owner: Owner| {
            let names = foreign.iter().filter(|device| device.policy.owner == owner).map(|device| device.name.as_str());
            let rule = match owner {
                Owner::Slurm
                    if !self.context.caller.job.is_slurm()
                        && self.context.request.job.as_ref().is_some_and(BatchJob::is_slurm) =>
                {
                    "leased only inside a job that holds them, and the agent finds no slurmstepd above the caller"
                }
                Owner::Slurm => "leased only inside a job that holds them",
                _ => "never leased",
            };
            text::printable(&format!("the owner of {} is {owner}, whose devices are {rule}", text::folded(names)))
        };
        foreign.iter().map(|device| device.policy.owner).dedup().map(line).unique().collect()
    }
}
