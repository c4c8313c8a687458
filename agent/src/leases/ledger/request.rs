//! What the ledger is asked, and what it answers.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::place::PlacementOptions;
use devagent_catalog::{Device, DeviceId, HolderKind, Inventory, Occupancy, Owner, Request};
use itertools::Itertools;
use serde_json::json;

use crate::base::digest;
use crate::base::failure::{Code, Failure};
use crate::base::process::Process;
use crate::base::time::Moment;
use crate::config::leases::LeasePolicy;
use crate::leases::ledger::job::{Job, SlurmJob, TakenIn};
use crate::leases::ledger::lease::{Gang, Hold, Lease, Sharing, is_owned_by_slurm, truncate};
use crate::protocol::leases::{BatchJob, GangRequest, LeaseRequest, LeaseState};
use crate::protocol::privacy::Viewer;

/// Who makes a request.
pub struct Caller {
    pub uid: u32,
    /// The process that asks, where that is known.
    pub pid: Option<u32>,
    /// The process that the lease is to end with.
    pub process: Option<Process>,
    /// The program that `process` runs.
    pub command: Option<String>,
    pub job: Job,
    /// What a refusal may reveal about other users.
    pub viewer: Viewer,
}

/// One try of a request: the request as it was sent, and all that the ledger must be handed to
/// decide on it.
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
    /// Names the request's place in the queue, if it has one.
    pub ticket: Option<&'a str>,
    pub now: Moment,
    pub new_id: &'a dyn Fn() -> String,
    /// Whether a process that a driver listed is still there.
    pub is_running: &'a dyn Fn(u32) -> bool,
    pub user_name: &'a dyn Fn(u32) -> Option<String>,
}

/// A grant that has yet to be recorded.
pub struct Decision {
    pub lease: Lease,
    pub warnings: Vec<String>,
    /// Each local rank's devices, if the lease is part of a gang.
    pub shares: Arc<Vec<Vec<Hold>>>,
    /// An earlier try with the same token was given this lease.
    pub is_repeat: bool,
    /// The answer to `count_fits`.
    pub fits: Option<usize>,
    /// The leases that keep devices for the gang's other ranks.
    pub(super) reservations: Vec<Lease>,
    /// The gang that begins with this lease.
    pub(super) new_gang: Option<Gang>,
    /// The local rank that the lease is for.
    pub(super) rank: Option<u32>,
    /// The reservation that the lease replaces.
    pub(super) replaces: Option<String>,
    /// The leases that must end to keep the user within the limit on leases.
    pub evicts: Vec<String>,
    /// The tickets of the earlier requests that want these devices, if the grant is a turn of its
    /// user's. It is none if the devices were that user's already.
    pub(super) passed: Option<Vec<String>>,
}

#[derive(Debug)]
pub struct Refused {
    pub failure: Failure,
    /// The devices to keep from later requests while this one waits.
    pub wanted: Vec<DeviceId>,
    /// The job from whose later requests the `wanted` devices are kept.
    pub audience: Job,
    /// The devices are there, but the user already has as many as are allowed.
    pub is_capped: bool,
}

impl<E: Into<Failure>> From<E> for Refused {
    fn from(error: E) -> Self {
        Self {
            failure: error.into(),
            wanted: Vec::new(),
            audience: Job::None,
            is_capped: false,
        }
    }
}

impl RequestContext<'_> {
    pub(super) fn placement_options(&self) -> PlacementOptions<'_> {
        PlacementOptions {
            shared: self.sharing.is_shared(),
            near_cpus: self.request.near_cpus.as_ref(),
            include: &[],
        }
    }

    /// The owner from whom the caller would have a device. A job keeps what Slurm gave it, whatever
    /// the config has said since.
    pub(super) fn source_of(&self, device: &Device) -> Owner {
        let Job::Slurm(SlurmJob { job, .. }) = &self.caller.job else {
            return Owner::Local;
        };
        let holders = self.occupancy.holders(&device.id);
        let is_held_by_job = holders
            .iter()
            .any(|holder| holder.kind == HolderKind::Job && holder.job_number() == Some(job.id()));
        if is_owned_by_slurm(device) || (device.policy.dedicated && is_held_by_job) {
            Owner::Slurm
        } else {
            Owner::Local
        }
    }

    /// Whether a lease or a claim blocks only another job than the caller's, and so does not stand
    /// in the caller's way. `only_blocks` is what [`TakenIn::only_blocks`] says of it.
    pub(super) fn is_other_job(&self, only_blocks: Option<&BatchJob>) -> bool {
        only_blocks.is_some() && only_blocks != self.caller.job.name()
    }

    /// Makes the caller's lease on these holds. The lease gets its number when it is recorded.
    pub(super) fn new_lease(
        &self,
        request: &str,
        parent: Option<&Lease>,
        holds: Vec<Hold>,
        reason: String,
    ) -> Lease {
        let taken_in = self.taken_in(&holds);
        Lease {
            id: (self.new_id)(),
            number: 0,
            role: LeaseState::Held,
            uid: self.caller.uid,
            request: self.describe(request),
            accelerators: Some(Hold::count_accelerators(&holds, self.inventory)),
            holds,
            shares: Vec::new(),
            sharing: self.sharing,
            reason,
            since: self.now.time,
            deadline: self.ttl.map(|ttl| self.now.uptime.saturating_add(ttl)),
            process: self.caller.process,
            follows_container: self.request.container,
            parent: parent.map(|parent| parent.id.clone()),
            seat: None,
            command: self.caller.command.clone(),
            taken_in,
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

    /// The job to record in a lease on these holds.
    fn taken_in(&self, holds: &[Hold]) -> TakenIn {
        let job = &self.caller.job;
        let is_from_slurm = job.is_slurm()
            && Hold::resolve(holds, self.inventory)
                .iter()
                .any(|held| self.source_of(held.device) == Owner::Slurm);
        TakenIn {
            job: if is_from_slurm {
                job.clone()
            } else {
                job.as_named()
            },
            is_unbound: self.caller.process.is_none() && *job != Job::None,
        }
    }

    /// A digest of what the request asks for. `None` if the request has no token.
    pub(super) fn token_terms(&self) -> Option<String> {
        let request = self.request;
        request.token.as_ref()?;

        let terms = match request.ranks {
            Some(ranks) => json!([request.terms, self.sharing, ranks]),
            None => json!([request.terms, self.sharing, request.join]),
        };
        Some(digest::of(&terms.to_string()))
    }

    /// A digest of the request's size and limits. `None` if the request has no token.
    pub(super) fn token_limits(&self) -> Option<String> {
        let request = self.request;
        request.token.as_ref()?;

        let within = request
            .within
            .as_ref()
            .map(|within| within.iter().sorted().collect_vec());
        let rank = request
            .gang
            .as_ref()
            .map(|gang| (&gang.key, gang.identity()));
        let limits = json!([
            request.memory_bytes,
            within,
            request.within_units,
            request.parent,
            rank,
            request.pid
        ]);
        Some(digest::of(&limits.to_string()))
    }

    /// The caller's gang, if the caller has peers on this node.
    pub(super) fn gang(&self) -> Option<&GangRequest> {
        self.request
            .gang
            .as_ref()
            .filter(|gang| gang.local_size.get() > 1)
    }

    /// How many ranks the request is placed for at once.
    pub(super) fn rank_count(&self) -> u32 {
        let gang_size = self.gang().map(|gang| gang.local_size);
        self.request.ranks.or(gang_size).map_or(1, NonZeroU32::get)
    }

    /// The terms, as a lease or a waiter is listed with them.
    pub(super) fn describe(&self, terms: &str) -> String {
        match self.request.ranks {
            Some(ranks) if ranks.get() > 1 => truncate(&format!("{ranks} ranks of {terms}")),
            _ => truncate(terms),
        }
    }

    /// The key under which the ledger keeps one of the caller's gangs.
    pub(super) fn gang_key(&self, gang: &GangRequest) -> String {
        format!("{} {}", self.caller.uid, gang.key)
    }

    /// Refuses a lease of another user, unless the caller is root.
    pub(super) fn check_access(&self, lease: &Lease) -> Result<(), Failure> {
        if self.caller.uid == lease.uid || self.caller.uid == 0 {
            return Ok(());
        }
        let why = if self.caller.viewer.sees_identity_of(Some(lease.uid)) {
            format!("lease {} belongs to uid {}", lease.id, lease.uid)
        } else {
            format!("lease {} is another user's", lease.id)
        };
        Err(Code::Forbidden.because(why))
    }
}

impl Decision {
    pub(super) fn of(lease: Lease) -> Self {
        Self {
            lease,
            warnings: Vec::new(),
            shares: Arc::default(),
            is_repeat: false,
            fits: None,
            rank: None,
            reservations: Vec::new(),
            new_gang: None,
            replaces: None,
            evicts: Vec::new(),
            passed: None,
        }
    }

    /// The holds of the lease, and then those of the reservations.
    pub(super) fn all_holds(&self) -> impl Iterator<Item = &Hold> {
        let reserved = self
            .reservations
            .iter()
            .flat_map(|reservation| &reservation.holds);
        self.lease.holds.iter().chain(reserved)
    }

    /// Whether the grant counts as its user's turn.
    pub fn is_turn(&self) -> bool {
        self.passed.is_some()
    }

    /// The devices that become held when the decision is recorded.
    pub fn new_devices(&self) -> Vec<DeviceId> {
        if self.is_repeat {
            return Vec::new();
        }
        self.all_holds()
            .map(|hold| hold.device.clone())
            .unique()
            .collect()
    }
}

/// Whether some term of a request selects this device.
pub(super) fn selects(request: &Request, device: &Device) -> bool {
    request
        .terms()
        .iter()
        .any(|term| term.selector.matches(device))
}
