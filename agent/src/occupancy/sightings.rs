//! All that has been seen of the devices' users, and the one place where it becomes an
//! [`Occupancy`].

use std::collections::HashMap;

use devagent_catalog::{Device, DeviceId, Doubt, Holder, HolderKind, Inventory, Occupancy, Owner};
use devagent_exporters::kubernetes::{PodHold, PodReport};
use serde::{Deserialize, Serialize};

use crate::occupancy::owners::{FormerOwner, Owners};
use crate::occupancy::slurm_report::SlurmReport;

/// What is known of owners, pods and jobs. This outlives the agent, but not the boot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sightings {
    pub owners: Owners,
    /// `None` while nothing is known of pods.
    pub pods: Option<PodReport>,
    pub slurm: SlurmReport,
    /// Set when state that must be obeyed cannot be read. It says why nobody may be given any
    /// device.
    #[serde(skip)]
    pub damage: Option<String>,
    /// The sightings are from an agent that is gone, and nobody asks the kubelet.
    #[serde(skip)]
    pub agent_is_absent: bool,
}

/// What the ledger adds to the sightings.
#[derive(Debug, Default)]
pub struct LedgerReport {
    /// The generation of owners that the ledger follows.
    pub generation: u64,
    /// Why the ledger cannot be read.
    pub failure: Option<String>,
    /// Each device's leases, and those of its processes that no lease, job or pod accounts for.
    pub holders: HashMap<DeviceId, Vec<Holder>>,
}

impl Sightings {
    /// Builds the occupancy. Without a report from the ledger, the result is what the ledger itself
    /// must respect beside its own leases.
    pub fn occupancy(&self, inventory: &Inventory, mut ledger: Option<LedgerReport>) -> Occupancy {
        let mut occupancy = Occupancy::default();
        for device in &inventory.devices {
            let local = match &mut ledger {
                Some(ledger) => ledger.holders.remove(&device.id).unwrap_or_default(),
                None => device.processes.clone(),
            };
            for holder in self.holders(device, local) {
                occupancy.add_holder(&device.id, holder);
            }
            for doubt in self.doubts(device, ledger.as_ref()) {
                occupancy.add_doubt(&device.id, doubt);
            }
        }
        occupancy
    }

    fn former_owners(&self, device: &Device) -> impl Iterator<Item = &FormerOwner> {
        self.owners
            .former()
            .iter()
            .filter(|former| former.device == device.id)
    }

    /// A device's pods and jobs, followed by `local`, which has its leases and processes.
    fn holders(&self, device: &Device, local: Vec<Holder>) -> Vec<Holder> {
        let mut holders = Vec::new();
        if let Some(pods) = &self.pods {
            let holds = pods.holds.iter().filter(|hold| hold.device == device.id);
            holders.extend(holds.map(pod_holder));
        }
        for job in &self.slurm.jobs {
            if job.devices.contains(&device.id) {
                holders.push(job.holder.clone());
            }
        }

        for mut holder in local {
            // A process that was on the device when its owner changed belongs to the former owner.
            if holder.kind == HolderKind::Process
                && holder.owner.is_none()
                && let Some(pid) = holder.pid
            {
                let former = self
                    .former_owners(device)
                    .find(|former| former.pids.contains(&pid));
                holder.owner = former.map(|former| former.owner);
            }
            holders.push(holder);
        }
        holders
    }

    /// The reasons why a device may have a holder that is not listed.
    fn doubts(&self, device: &Device, ledger: Option<&LedgerReport>) -> Vec<Doubt> {
        let mut doubts = Vec::new();
        if let Some(damage) = &self.damage {
            doubts.push(Doubt {
                owner: None,
                reason: damage.clone(),
            });
        }
        if device.policy.owner == Owner::Local
            && let Some(ledger) = ledger
            && let Some(failure) = &ledger.failure
        {
            doubts.push(Doubt {
                owner: None,
                reason: failure.clone(),
            });
        }

        for former in self.former_owners(device) {
            let reason = match (former.owner, ledger) {
                (Owner::Local, Some(ledger)) => doubt_about_leases(former, ledger),
                (Owner::Kubernetes, _) => self.doubt_about_pods(former),
                _ => None,
            };
            if let Some(reason) = reason {
                doubts.push(Doubt {
                    owner: Some(former.owner),
                    reason,
                });
            }
        }

        // Slurm hands out whatever gres.conf lists, whether or not the config has ever made it the
        // owner.
        let is_wrongly_listed =
            device.policy.owner != Owner::Slurm && self.slurm.listed.contains(&device.id);
        let slurm_may_use = is_wrongly_listed || self.owners.was_owner(&device.id, Owner::Slurm);
        if slurm_may_use && let Some(reason) = self.doubt_about_jobs(device) {
            doubts.push(Doubt {
                owner: Some(Owner::Slurm),
                reason,
            });
        }
        doubts
    }

    /// Why a pod may still hold a device that Kubernetes had.
    fn doubt_about_pods(&self, former: &FormerOwner) -> Option<String> {
        if self.agent_is_absent {
            let reason = "Kubernetes had it when the agent last ran, so a pod may hold it; start \
                          the agent, or root can run `devagent recover` if the pods are gone";
            return Some(reason.to_owned());
        }

        let pods = match &self.pods {
            Some(pods) if pods.generation >= former.generation => pods,
            _ => return Some("the kubelet has yet to say whether a pod holds it".to_owned()),
        };
        let (_, pod) = pods
            .possible_holds
            .iter()
            .find(|(device, _)| *device == former.device)?;
        Some(format!(
            "pod {pod} may hold it, under an id that devagent does not know"
        ))
    }

    /// Why a Slurm job may hold a device that has another owner, or may yet be given it.
    fn doubt_about_jobs(&self, device: &Device) -> Option<String> {
        let slurm = &self.slurm;
        if slurm.generation < self.owners.generation() {
            return Some("Slurm has yet to say whether a job holds it".to_owned());
        }
        if let Some(why) = &slurm.undrained
            && slurm.listed.contains(&device.id)
        {
            return Some(format!(
                "gres.conf lists it, and Slurm may start a job on it: {why}"
            ));
        }
        if slurm.jobs.iter().any(|job| !job.is_complete) {
            let reason = "a Slurm job may hold it, and the controller has not said which devices \
                          that job has";
            return Some(reason.to_owned());
        }
        None
    }
}

/// Why a lease may still hold a device whose owner was `local`.
fn doubt_about_leases(former: &FormerOwner, ledger: &LedgerReport) -> Option<String> {
    if ledger.generation < former.generation {
        return Some("the ledger has yet to say whether a lease holds it".to_owned());
    }
    ledger.failure.clone()
}

fn pod_holder(hold: &PodHold) -> Holder {
    let mut holder = Holder::new(HolderKind::Pod, hold.pod.clone());
    holder.shared = hold.shared;
    holder.command.clone_from(&hold.container);
    holder.units.clone_from(&hold.units);
    holder
}
