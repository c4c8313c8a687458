//! What is known of Slurm on this node.

use devagent_catalog::{DeviceId, Holder};
use serde::{Deserialize, Serialize};

use crate::base::process::Process;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlurmReport {
    /// The generation of owners that the report was made for.
    #[serde(skip)]
    pub generation: u64,
    /// A gres.conf was found by way of the running slurmd.
    pub has_gres_conf: bool,
    /// The accelerators that Slurm hands out, whichever owner the config gives them.
    pub listed: Vec<DeviceId>,
    /// Why Slurm may still start jobs on the `listed` devices that have another owner.
    #[serde(skip)]
    pub undrained: Option<String>,
    /// The agent has drained the node, and has yet to undo that.
    pub has_drained: bool,
    pub jobs: Vec<JobHold>,
    pub told: Vec<ToldFault>,
}

/// A running job has been told that one of its devices has a fault.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToldFault {
    pub job: u64,
    pub device: DeviceId,
    /// It was told that its work on the device is lost.
    pub is_fatal: bool,
}

/// A Slurm job, and the devices that it holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobHold {
    pub holder: Holder,
    pub devices: Vec<DeviceId>,
    /// The job's oldest slurmstepd, by which the next agent recognises the job.
    pub stepd: Option<Process>,
    /// The job is known to have no other device.
    pub is_complete: bool,
}

impl JobHold {
    /// The job's `SLURM_JOB_ID`.
    pub fn number(&self) -> Option<u64> {
        self.holder.job_number()?.parse().ok()
    }
}
