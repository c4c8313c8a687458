//! Explains to a refused caller what stands in its way.

use bytesize::ByteSize;
use devagent_catalog::place::Units;
use devagent_catalog::{Device, Grouping, Held, Holder, Obstacle, Owner, Request, text};
use itertools::Itertools;

use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::lease::Lease;
use crate::leases::ledger::request::selects;
use crate::protocol::leases::BatchJob;

/// The most leases that are looked at on one device.
const MAX_LEASES: usize = 16;

/// One thing that keeps a caller from a device.
pub(super) enum Blocker<'a> {
    Lease(&'a Lease),
    Holder(&'a Holder),
    /// Any other cause, in words that follow the device's name.
    Remark(String),
}

impl<'a> Availability<'a> {
    pub fn blockers_on(&self, device: &Device) -> Vec<Blocker<'a>> {
        if !device.usable() {
            return vec![Blocker::Remark(describe_health(device))];
        }
        let limits = self
            .describe_limits(device)
            .into_iter()
            .map(Blocker::Remark);
        if self.offer(device).available() == self.idle_offer(device).scope {
            return limits.collect();
        }

        let leases = self
            .competitors_on(device)
            .iter()
            .flat_map(|competitor| self.table.by_numbers(competitor.leases))
            .take(MAX_LEASES)
            .sorted_by_key(|lease| lease.number);
        let mut blockers = leases.map(|lease| Blocker::Lease(lease)).collect_vec();
        for obstacle in self.obstacles_on(device) {
            blockers.push(match obstacle {
                Obstacle::Holder(holder) => Blocker::Holder(holder),
                Obstacle::Doubt(_) => Blocker::Remark(obstacle.to_string()),
            });
        }
        blockers.extend(self.unleased_processes_on(device).map(Blocker::Holder));
        blockers.extend(limits);

        if blockers.is_empty() {
            blockers.push(Blocker::Remark("kept for an earlier request".to_owned()));
        }
        blockers
    }

    /// Says what makes a device take fewer holders like the caller than it otherwise would.
    fn describe_limits(&self, device: &Device) -> Vec<String> {
        let mut limits = Vec::new();
        if device.vitals.admits_one_process && self.context.sharing.is_shared() {
            limits.push("in Exclusive_Process mode with no MPS server, so not shared".to_owned());
        }
        if self.context.request.memory_bytes.is_some()
            && let Some(leaked) = self.memory.leaked(device)
        {
            limits.push(format!("with {} of leaked memory", ByteSize(leaked)));
        }
        limits
    }

    /// Says which of the devices that a request selects have too little memory for its size.
    pub fn explain_memory_shortfall(&self, request: &Request) -> Vec<String> {
        let Some(size) = self.context.request.memory_bytes else {
            return Vec::new();
        };

        let mut remarks = Vec::new();
        for device in self.selected_by(request) {
            if device.is_nic() || self.idle_offer(device).scope.is_empty() {
                continue;
            }
            if let Some(remark) = self.why_too_small(device, size.get()) {
                remarks.push((remark, device.name.as_str()));
            }
        }

        let grouped = text::by_remark(remarks.into_iter());
        grouped
            .iter()
            .map(|(names, remark)| format!("{names}: {remark}"))
            .collect()
    }

    fn why_too_small(&self, device: &Device, size: u64) -> Option<String> {
        let Some(total) = self.memory.total(device) else {
            return Some("memory of unknown size".to_owned());
        };
        if total >= size {
            return None;
        }

        let what = if self.memory.enclosing_size.is_some() {
            "set aside by the caller's lease"
        } else {
            "of memory"
        };
        Some(format!(
            "{} {what}, less than {}",
            ByteSize(total),
            ByteSize(size)
        ))
    }

    /// Says why the caller may not ask for devices that its request selects, where the ledger
    /// knows.
    pub fn explain_exclusions(&self, request: &Request) -> Vec<String> {
        let mut selected = self.selected_by(request);
        if let Some(parent) = self.parent {
            if selected.all(|device| parent.units_of(device) == Units::all(device)) {
                return Vec::new();
            }
            return vec![format!(
                "the caller is inside lease {}, which has only {}",
                parent.id, parent.request
            )];
        }

        let excluded = selected
            .filter(|device| !self.is_leasable(device))
            .collect_vec();
        let owners = excluded.iter().map(|device| device.policy.owner).dedup();
        let lines = owners.map(|owner| self.describe_exclusion(owner, &excluded));
        lines.unique().collect()
    }

    /// Says why the caller may not lease those of the `excluded` devices that have this owner.
    fn describe_exclusion(&self, owner: Owner, excluded: &[&Device]) -> String {
        let owned = excluded
            .iter()
            .filter(|device| device.policy.owner == owner);
        let names = text::folded(owned.map(|device| device.name.as_str()));

        let named_job = self.context.request.job.as_ref();
        let rule = if owner != Owner::Slurm {
            "never leased"
        } else if named_job.is_some_and(BatchJob::is_slurm) && !self.context.caller.job.is_slurm() {
            "leased only inside a job that holds them, and the agent finds no slurmstepd above \
             the caller"
        } else {
            "leased only inside a job that holds them"
        };
        text::printable(&format!(
            "the owner of {names} is {owner}, whose devices are {rule}"
        ))
    }

    /// Logs, for each device that a request selects, why it cannot be chosen.
    pub fn log_passed_over(&self, request: &Request) {
        for device in self.selected_by(request) {
            if let Some(why) = self.why_passed_over(device) {
                tracing::debug!("passed over {}", text::printable(&why));
            }
        }
    }

    /// Logs the devices that were free for a request, and why placement took others.
    pub fn log_unchosen(&self, request: &Request, held: &[Held<'_>]) {
        let mut remarks = Vec::new();
        for device in self.selected_by(request) {
            let is_chosen = held.iter().any(|held| held.device.id == device.id);
            if !is_chosen && self.why_passed_over(device).is_none() {
                remarks.push((why_unchosen(device, held), device.name.as_str()));
            }
        }
        for (names, why) in text::by_remark(remarks.into_iter()) {
            tracing::debug!("passed over {}: {why}", text::printable(&names));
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
            return Some(format!("{name}, which is {}", describe_health(device)));
        }
        if offer.available().is_empty() {
            let blockers = self.blockers_on(device);
            let mut reasons = blockers.iter().map(describe_for_log).unique();
            return Some(format!("{name} {}", reasons.join(", ")));
        }
        if device.is_passed_over(self.context.inventory.devices.iter()) {
            return Some(format!(
                "{name} unless the request names it, since it is a lesser device"
            ));
        }
        None
    }

    fn selected_by(&self, request: &Request) -> impl Iterator<Item = &'a Device> {
        let devices = &self.context.inventory.devices;
        devices.iter().filter(|device| selects(request, device))
    }
}

fn describe_for_log(blocker: &Blocker<'_>) -> String {
    match blocker {
        Blocker::Lease(lease) => format!("held by lease {}", lease.id),
        Blocker::Holder(holder) => format!("held by a {}", holder.kind),
        Blocker::Remark(remark) => remark.clone(),
    }
}

fn why_unchosen(device: &Device, held: &[Held<'_>]) -> String {
    let chosen = held.iter().map(|held| held.device);
    let mut fabrics = chosen.clone().filter_map(|other| other.fabric());
    if let Some(nic) = &device.nic
        && let Some(fabric) = fabrics.next()
        && nic.fabric != Some(fabric)
    {
        return format!("a job keeps to one fabric, and {fabric} ranks first for this request");
    }

    let why = if device.is_partition_beside_card(chosen) {
        "no partition stands in for a whole card"
    } else if !device.warnings.is_empty() {
        "a device with a warning comes last"
    } else if device.grouping() != Grouping::Any {
        "free, but not in the best whole group of free devices"
    } else {
        "free, but no better than those that were chosen"
    };
    why.to_owned()
}

fn describe_health(device: &Device) -> String {
    let health = device.health();
    let reason = health.reason.as_deref().unwrap_or_default();
    format!("{}: {reason}", health.state)
}
