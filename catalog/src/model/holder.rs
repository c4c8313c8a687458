//! Who is using a device.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::owner::Owner;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum HolderKind {
    Lease,
    Pod,
    /// Use without a lease.
    Process,
    /// A scheduler's job. The holder's id is the one that the scheduler shows.
    Job,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Holder {
    #[serde(rename = "type")]
    pub kind: HolderKind,
    pub id: String,
    /// The owner from whom it has the device. `None` for a holder that no owner has to wait for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    pub uid: Option<u32>,
    pub pid: Option<u32>,
    pub shared: bool,
    /// `None` for the whole device.
    pub units: Option<Vec<u32>>,
    #[schema(value_type = Option<String>, format = DateTime)]
    #[serde(with = "humantime_serde")]
    pub since: Option<SystemTime>,
    pub user: Option<String>,
    /// The name of a process's program, of a job, or of a pod's container.
    pub command: Option<String>,
    pub note: Option<String>,
    /// The id of the batch job that a lease was taken in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// Slurm's own number of that job or of this one, where its id is like `4711_3` or `4711+1`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<String>,
    /// The account that a Slurm job is charged to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    /// How often a Slurm job has been requeued, if it has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarts: Option<u32>,
    /// For a process: the exclusive lease of another user that has this device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trespass_on: Option<String>,
}

/// One device's part of the node's occupancy, as users see it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DeviceOccupancy {
    pub holders: Vec<Holder>,
    /// Why its owner is not offered it, though it is usable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub withheld: Option<String>,
    /// The resource under which KubeVirt's virtual machines ask for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vfio_resource: Option<String>,
}

impl Holder {
    pub fn new(kind: HolderKind, id: String) -> Self {
        let owner = match kind {
            HolderKind::Lease => Some(Owner::Local),
            HolderKind::Pod => Some(Owner::Kubernetes),
            HolderKind::Job => Some(Owner::Slurm),
            HolderKind::Process => None,
            HolderKind::Unrecognised => Some(Owner::Unrecognised),
        };

        Self {
            kind,
            id,
            owner,
            uid: None,
            pid: None,
            shared: false,
            units: None,
            since: None,
            user: None,
            command: None,
            note: None,
            job: None,
            number: None,
            account: None,
            restarts: None,
            trespass_on: None,
        }
    }

    /// What the variables of the holder's job call it, as in `SLURM_JOB_ID`.
    pub fn job_number(&self) -> Option<&str> {
        let id = match self.kind {
            HolderKind::Job => Some(&self.id),
            _ => self.job.as_ref(),
        };
        self.number.as_ref().or(id).map(String::as_str)
    }
}
