//! All that has been seen of the devices' users, and the one place where it becomes an [`Occupancy`].

use std::collections::HashMap;

use devagent_catalog::{Device, DeviceId, Doubt, Holder, HolderKind, Inventory, Occupancy, Owner};
use devagent_exporters::kubernetes::{PodHold, PodReport};
use serde::{Deserialize, Serialize};

use crate::occupancy::owners::{FormerOwner, Owners};
use crate::occupancy::slurm_report::SlurmReport;

/// It outlives the agent, but not the boot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sightings {
    pub owners: Owners,
    /// `None` while nothing is known of pods.
    pub pods: Option<PodReport>,
    pub slurm: SlurmReport,
    /// Why nobody may be given any device: state that must be obeyed cannot be read.
    #[serde(skip)]
    pub damage: Option<String>,
    /// These are from an agent that is gone, and nobody asks the kubelet.
    #[serde(skip)]
    pub lacks_agent: bool,
}

/// What the ledger adds.
#[derive(Debug, Default)]
pub struct LedgerReport {
    /// The generation of owners that the ledger follows.
    pub generation: u64,
    /// Why it cannot be read.
    pub failure: Option<String>,
    /// Each device's leases, and those of its processes that no lease, job or pod accounts for.
    pub holders: HashMap<DeviceId, Vec<Holder>>,
}

fn pod_holder(hold: &PodHold) -> Holder {
    let mut holder = Holder::new(HolderKind::Pod, hold.pod.clone());
    holder.shared = hold.shared;
    holder.command.clone_from(&hold.container);
    holder.units.clone_from(&hold.units);
    holder
}

impl Sightings {
    /// Without a report of the ledger, this is what the ledger itself must reckon with beside its leases.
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
        self.owners.former().iter().filter(|former| former.device == device.id)
    }

    /// `local` are its leases and processes.
    fn holders(&self, device: &Device, local: Vec<Holder>) -> Vec<Holder> {
        let pods = self.pods.iter().flat_map(|pods| &pods.holds).filter(|hold| hold.device == device.id);
        let jobs = self.slurm.jobs.iter().filter(|job| job.devices.contains(&device.id));
        let mut holders: Vec<Holder> = pods.map(pod_holder).chain(jobs.map(|job| job.holder.clone())).collect();

        for mut holder in local {
            // A process that was there at a change of owner is the old owner's.
            if let (HolderKind::Process, None, Some(pid)) = (holder.kind, holder.owner, holder.pid) {
                let former = self.former_owners(device).find(|former| former.pids.contains(&pid));
                holder.owner = former.map(|former| former.owner);
            }
            holders.push(holder);
        }
        holders
    }

    fn doubts(&self, device: &Device, ledger: Option<&LedgerReport>) -> Vec<Doubt> {
        let mut doubts = Vec::new();
        let mut add = |owner: Option<Owner>, reason: Option<String>| {
            doubts.extend(reason.map(|reason| Doubt { owner, reason }));
        };
        add(None, self.damage.clone());
        if device.policy.owner == Owner::Local {
            add(None, ledger.and_then(|ledger| ledger.failure.clone()));
        }

        let mut may_be_slurms = device.policy.owner != Owner::Slurm && self.slurm.listed.contains(&device.id);
        for former in self.former_owners(device) {
            match (former.owner, ledger) {
                (Owner::Local, Some(ledger)) => add(Some(Owner::Local), doubt_of_leases(former, ledger)),
                (Owner::Kubernetes, _) => add(Some(Owner::Kubernetes), self.doubt_of_pods(former)),
                (Owner::Slurm, _) => may_be_slurms = true,
                _ => {}
            }
        }
        if may_be_slurms {
            add(Some(Owner::Slurm), self.doubt_of_jobs(device));
        }
        doubts
    }

    fn doubt_of_pods(&self, former: &FormerOwner) -> Option<String> {
        if self.lacks_agent {
            let advice = "start the agent, or root can run `devagent recover` if the pods are gone";
            return Some(format!("Kubernetes had it when the agent last ran, so a pod may hold it; {advice}"));
        }
        let Some(pods) = self.pods.as_ref().filter(|pods| pods.generation >= former.generation) else {
            return Some("the kubelet has yet to say whether a pod holds it".to_owned());
        };
        let (_, pod) = pods.possible_holds.iter().find(|(device, _)| *device == former.device)?;
        Some(format!("pod {pod} may hold it, under an id that devagent does not know"))
    }

    fn doubt_of_jobs(&self, device: &Device) -> Option<String> {
        let slurm = &self.slurm;
        if slurm.generation < self.owners.generation() {
            return Some("Slurm has yet to say whether a job holds it".to_owned());
        }
        if let Some(why) = slurm.undrained.as_ref().filter(|_| slurm.listed.contains(&device.id)) {
            return Some(format!("gres.conf lists it, and Slurm may start a job on it: {why}"));
        }
        let is_unknown = slurm.jobs.iter().any(|job| !job.is_complete);
        is_unknown
            .then(|| "a Slurm job may hold it, and the controller has not said which devices that job has".to_owned())
    }
}

fn doubt_of_leases(former: &FormerOwner, ledger: &LedgerReport) -> Option<String> {
    if ledger.generation < former.generation {
        return Some("the ledger has yet to say whether a lease holds it".to_owned());
    }
    ledger.failure.clone()
}
