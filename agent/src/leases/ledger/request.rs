//! What the ledger is asked, and what it answers.

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::place::Wish;
use devagent_catalog::{Device, DeviceId, HolderKind, Inventory, Occupancy, Owner};
use itertools::Itertools;

use crate::base::digest;
use crate::base::failure::{Code, Failure};
use crate::base::process::Process;
use crate::base::time::Moment;
use crate::config::leases::LeasePolicy;
use crate::leases::ledger::job::Job;
use crate::leases::ledger::job::{SlurmJob, TakenIn};
use crate::leases::ledger::lease::{Gang, Hold, Lease, Sharing, is_slurms};
use crate::protocol::leases::{GangRequest, LeaseRequest, LeaseState};
use crate::protocol::limits::TEXT_LIMIT;
use crate::protocol::privacy::Viewer;

/// Who makes a request.
pub struct Caller {
    pub uid: u32,
    /// The process that asks, where that is known.
    pub pid: Option<u32>,
    /// The process that the lease is to end with, and its program.
    pub process: Option<Process>,
    pub command: Option<String>,
    pub job: Job,
    /// What a refusal may tell of other users.
    pub viewer: Viewer,
}

/// One try of a request: the request as it was sent, and all that the ledger must be handed to decide on it.
pub struct RequestContext<'a> {
    pub request: &'a LeaseRequest,
    pub caller: &'a Caller,
    pub inventory: &'a Inventory,
    /// Who uses the devices, apart from the leases.
    pub occupancy: &'a Occupancy,
    pub policy: &'a LeasePolicy,
    /// The node's newest process.
    pub newest_pid: Option<u32>,
    pub sharing: Sharing,
    pub ttl: Option<Duration>,
    /// Its place in the queue, if it has one.
    pub ticket: Option<&'a str>,
    pub now: Moment,
    pub new_id: &'a dyn Fn() -> String,
    /// Whether a process that a driver listed is still there.
    pub is_running: &'a dyn Fn(u32) -> bool,
    pub user_name: &'a dyn Fn(u32) -> Option<String>,
}

pub struct Decision {
    pub lease: Lease,
    pub warnings: Vec<String>,
    /// Each local rank's devices, if the lease is part of a gang.
    pub shares: Arc<Vec<Vec<Hold>>>,
    /// An earlier try with the same token was given this lease.
    pub is_repeat: bool,
    /// The answer to `count_fits`.
    pub fits: Option<usize>,
    pub(super) reservations: Vec<Lease>,
    /// The gang that it founds.
    pub(super) gang: Option<Gang>,
    /// The local rank that it serves.
    pub(super) rank: Option<u32>,
    /// The reservation that it replaces.
    pub(super) replaces: Option<String>,
    pub evicts: Vec<String>,
}

#[derive(Debug)]
pub struct Refused {
    pub failure: Failure,
    /// What to keep from later requests while this one waits.
    pub wanted: Vec<DeviceId>,
    pub audience: Job,
    /// The devices are there, but its user has as many as are allowed.
    pub is_capped: bool,
}

impl<E: Into<Failure>> From<E> for Refused {
    fn from(error: E) -> Self {
        Self { failure: error.into(), wanted: Vec::new(), audience: Job::None, is_capped: false }
    }
}

impl RequestContext<'_> {
    pub(super) fn wish(&self) -> Wish<'_> {
        Wish { shared: self.sharing.is_shared(), near_cpus: self.request.near_cpus.as_ref(), include: &[] }
    }

    /// The owner from whom the caller would have a device. A job keeps what Slurm gave it, whatever the config has said since.
    pub(super) fn source_of(&self, device: &Device) -> Owner {
        let Job::Slurm(SlurmJob { job, .. }) = &self.caller.job else { return Owner::Local };
        let holders = self.occupancy.holders(&device.id);
        let is_jobs = holders.iter().any(|holder| holder.kind == HolderKind::Job && holder.id == job.id());
        if is_slurms(device) || (device.policy.dedicated && is_jobs) { Owner::Slurm } else { Owner::Local }
    }

    pub(super) fn lease(&self, request: String, parent: Option<&Lease>, holds: Vec<Hold>, reason: String) -> Lease {
        let caller = self.caller;
        let has_slurms = caller.job.is_slurm()
            && Hold::resolve(&holds, self.inventory).iter().any(|held| self.source_of(held.device) == Owner::Slurm);
        let job = if has_slurms { caller.job.clone() } else { caller.job.as_named() };
        Lease {
            id: (self.new_id)(),
            number: 0,
            role: LeaseState::Held,
            uid: self.caller.uid,
            request: request.chars().take(TEXT_LIMIT).collect(),
            holds,
            sharing: self.sharing,
            reason,
            since: self.now.time,
            deadline: self.ttl.map(|ttl| self.now.uptime.saturating_add(ttl)),
            process: self.caller.process,
            follows_container: self.request.container,
            parent: parent.map(|parent| parent.id.clone()),
            seat: None,
            command: caller.command.clone(),
            taken_in: TakenIn { is_unbound: caller.process.is_none() && job != Job::None, job },
            token: self.request.token.clone(),
            token_terms: self.token_terms(),
            note: self.request.note.clone().filter(|note| !note.is_empty()),
            memory_bytes: self.request.memory_bytes.map(u64::from),
            token_limits: self.token_limits(),
            contested: Vec::new(),
            newest_pid: self.newest_pid,
            open_by: None,
        }
    }

    pub(super) fn token_terms(&self) -> Option<String> {
        let terms = || serde_json::json!([self.request.terms, self.sharing, self.request.join]).to_string();
        self.request.token.as_ref().map(|_| digest::of(&terms()))
    }

    pub(super) fn token_limits(&self) -> Option<String> {
        let body = self.request;
        body.token.as_ref()?;
        let within = body.within.as_ref().map(|within| within.iter().sorted().collect_vec());
        let rank = body.gang.as_ref().map(|gang| (&gang.key, gang.identity()));
        let limits = serde_json::json!([body.memory_bytes, within, body.within_units, body.parent, rank, body.pid]);
        Some(digest::of(&limits.to_string()))
    }

    /// The caller's gang and its key, if it has peers.
    pub(super) fn gang(&self) -> Option<(&GangRequest, String)> {
        let gang = self.request.gang.as_ref().filter(|gang| gang.local_size.get() > 1)?;
        Some((gang, format!("{} {}", self.caller.uid, gang.key)))
    }

    pub(super) fn may_use(&self, lease: &Lease) -> Result<(), Failure> {
        if self.caller.uid == lease.uid || self.caller.uid == 0 {
            Ok(())
        } else if !self.caller.viewer.sees_identity_of(Some(lease.uid)) {
            Err(Code::Forbidden.because(format!("lease {} is another user's", lease.id)))
        } else {
            Err(Code::Forbidden.because(format!("lease {} belongs to uid {}", lease.id, lease.uid)))
        }
    }
}

impl Decision {
    /// The holds of its lease and of its reservations.
    pub(super) fn all_holds(&self) -> impl Iterator<Item = &Hold> {
        [&self.lease].into_iter().chain(&self.reservations).flat_map(|lease| &lease.holds)
    }

    /// The devices that recording it takes.
    pub fn new_devices(&self) -> Vec<DeviceId> {
        if self.is_repeat {
            return Vec::new();
        }
        self.all_holds().map(|hold| hold.device.clone()).unique().collect()
    }

    pub(super) fn of(lease: Lease) -> Self {
        Self {
            lease,
            warnings: Vec::new(),
            shares: Arc::default(),
            is_repeat: false,
            fits: None,
            rank: None,
            reservations: Vec::new(),
            gang: None,
            replaces: None,
            evicts: Vec::new(),
        }
    }
}
