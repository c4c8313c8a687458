//! Answers one request. Deciding changes nothing, so a dry run is the real thing less [`Ledger::apply`].

use std::time::{Duration, SystemTime};

use devagent_catalog::place::{self, Offer, Placement, Refusal, Wish};
use devagent_catalog::{DeviceId, Inventory, Request};
use itertools::Itertools;

use super::gang::Gang;
use super::offers::Contest;
use super::{Hold, Lease, Ledger, Role, Sharing, new_id};
use crate::desk::TEXT_LIMIT;
use crate::desk::protocol::LeaseRequest;
use crate::failure::{Code, Failure};
use crate::process::{self, Process};

pub const LEASES_PER_USER: usize = 2048;

/// A request that has been checked, and who makes it.
pub struct Ask<'a> {
    pub inventory: &'a Inventory,
    pub request: &'a LeaseRequest,
    pub uid: u32,
    pub process: Option<Process>,
    pub sharing: Sharing,
    pub ttl: Option<Duration>,
    /// `slurm:1234`
    pub job: Option<String>,
    /// Its place in the queue, if it has one.
    pub ticket: Option<&'a str>,
    /// Whether a process that a driver listed is still there.
    pub is_running: &'a dyn Fn(u32) -> bool,
}

pub struct Decision {
    pub lease: Lease,
    pub warnings: Vec<String>,
    /// Each local rank's devices, if the lease is part of a gang.
    pub shares: Vec<Vec<Hold>>,
    pub(super) reservations: Vec<Lease>,
    pub(super) gang: Option<(String, Gang)>,
    /// The reservation, or the answer to an earlier try, that it replaces.
    pub(super) replaces: Option<String>,
    pub(super) evicts: Vec<String>,
}

pub struct Refused {
    pub failure: Failure,
    /// What to keep from later requests while this one waits.
    pub wanted: Vec<DeviceId>,
}

impl<E: Into<Failure>> From<E> for Refused {
    fn from(error: E) -> Self {
        Self { failure: error.into(), wanted: Vec::new() }
    }
}

impl Ask<'_> {
    pub(super) fn wish(&self) -> Wish<'_> {
        Wish { shared: self.sharing.is_shared(), near_cpus: self.request.near_cpus.as_ref(), include: &[] }
    }

    pub(super) fn lease(&self, request: String, parent: Option<&Lease>, holds: Vec<Hold>, reason: String) -> Lease {
        Lease {
            id: new_id(),
            role: Role::Held,
            uid: self.uid,
            request: request.chars().take(TEXT_LIMIT).collect(),
            holds,
            sharing: self.sharing,
            reason,
            since: SystemTime::now(),
            deadline: self.ttl.map(|ttl| process::uptime().saturating_add(ttl)),
            process: self.process,
            follows_container: self.request.container,
            parent: parent.map(|parent| parent.id.clone()),
            // Nothing would end it when the job does.
            job: self.job.clone().filter(|_| self.process.is_none()),
            seat: None,
            token: self.request.token.clone(),
        }
    }

    fn may_use(&self, lease: &Lease) -> Result<(), Failure> {
        if self.uid == lease.uid || self.uid == 0 {
            Ok(())
        } else {
            Err(Code::Forbidden.because(format!("lease {} belongs to uid {}", lease.id, lease.uid)))
        }
    }
}

impl Decision {
    pub(super) fn of(lease: Lease) -> Self {
        Self {
            lease,
            warnings: Vec::new(),
            shares: Vec::new(),
            reservations: Vec::new(),
            gang: None,
            replaces: None,
            evicts: Vec::new(),
        }
    }
}

impl Contest<'_> {
    pub fn decision(&self, request: &Request, placement: Placement<'_>) -> Decision {
        let lease = self.ask.lease(
            request.to_string(),
            self.parent,
            placement.held.iter().map(Hold::of).collect(),
            placement.reason,
        );
        Decision { warnings: placement.warnings, ..Decision::of(lease) }
    }

    /// Runs a placement, and explains its refusal.
    pub fn attempt<T>(&self, request: &Request, place: impl Fn(&[Offer]) -> Result<T, Refusal>) -> Result<T, Refused> {
        let explain =
            |code: Code, why: String, more: Vec<String>| code.because([why].into_iter().chain(more).join("; "));
        place(&self.offers()).map_err(|refusal| match refusal {
            Refusal::Never(why) => {
                let exclusions =
                    self.exclusions(|device| request.terms().iter().any(|term| term.selector.matches(device)));
                explain(Code::Never, why, exclusions).into()
            }
            Refusal::NotNow { why, wanted } => {
                let failure = explain(Code::Busy, why, self.obstacles(&wanted));
                // A request that waits for a repair must not hold up those that can be served.
                Refused { failure, wanted: if place(&self.offers_when_idle()).is_ok() { wanted } else { Vec::new() } }
            }
        })
    }

    pub fn alone(&self, request: &Request) -> Result<Decision, Refused> {
        let placement =
            self.attempt(request, |offers| place::place(self.ask.inventory, offers, request, self.ask.wish()))?;
        Ok(self.decision(request, placement))
    }
}

impl Ledger {
    pub fn decide(&self, ask: &Ask<'_>) -> Result<Decision, Refused> {
        let own = || self.leases.iter().filter(|lease| lease.uid == ask.uid);
        if let Some(lease) =
            own().find(|lease| lease.is_live() && lease.token.is_some() && lease.token == ask.request.token)
        {
            return Ok(Decision {
                replaces: Some(lease.id.clone()),
                shares: self.shares(lease),
                ..Decision::of(lease.clone())
            });
        }
        let mut decision = match &ask.request.join {
            Some(id) => self.join(ask, id)?,
            None => self.place(ask)?,
        };
        let surplus = (own().count() + decision.reservations.len() + usize::from(decision.replaces.is_none()))
            .saturating_sub(LEASES_PER_USER);
        // Nothing ends the leases that finished batch jobs have left, so the oldest of other jobs' make room.
        let left_over = own().filter(|lease| lease.is_live() && lease.job.is_some() && lease.job != ask.job);
        decision.evicts = left_over.take(surplus).map(|lease| lease.id.clone()).collect();
        if decision.evicts.len() < surplus {
            return Err(Code::Limit
                .because(format!("a user may have {LEASES_PER_USER} leases, and uid {} would have more", ask.uid))
                .into());
        }
        Ok(decision)
    }

    fn join(&self, ask: &Ask<'_>, id: &str) -> Result<Decision, Failure> {
        let host = self.live(id).ok_or_else(|| Code::Unknown.because(format!("there is no lease {id:?} to join")))?;
        ask.may_use(host)?;
        let lease = ask.lease(host.request.clone(), Some(host), host.holds.clone(), format!("joined lease {id}"));
        Ok(Decision::of(Lease { role: Role::Joined, sharing: host.sharing, ..lease }))
    }

    fn place(&self, ask: &Ask<'_>) -> Result<Decision, Refused> {
        let request = Request::parse(&ask.request.request, ask.inventory)?;
        // A parent that this ledger does not know is on another node, or is over.
        let parent = ask
            .request
            .parent
            .as_ref()
            .and_then(|id| self.leases.iter().find(|lease| lease.id == *id && lease.role != Role::Reserved));
        parent.map_or(Ok(()), |parent| ask.may_use(parent))?;
        let parent = parent.filter(|parent| parent.is_live());
        let contest = Contest::new(self, ask, parent);
        if let Some(claim) = self.claim(&contest, &request) {
            return Ok(claim);
        }
        // Many waiters are woken at once. Those who are sure to be refused are told so at little cost.
        let waiter = self.queue.iter().find(|waiter| Some(waiter.ticket.as_str()) == ask.ticket);
        if let Some(waiter) =
            waiter.filter(|waiter| !waiter.wanted.is_empty() && waiter.wanted.iter().all(|id| contest.is_promised(id)))
        {
            return Err(Refused {
                failure: Code::Busy.because(format!("{request}: earlier requests are still waiting")),
                wanted: waiter.wanted.clone(),
            });
        }
        self.reserve(&contest, &request).unwrap_or_else(|| contest.alone(&request))
    }

    pub fn apply(&mut self, decision: &Decision) {
        let replaced = self.leases.iter_mut().find(|lease| Some(&lease.id) == decision.replaces.as_ref());
        match replaced {
            Some(lease) => *lease = decision.lease.clone(),
            None => self.leases.push(decision.lease.clone()),
        }
        self.leases.extend_from_slice(&decision.reservations);
        self.gangs.extend(decision.gang.clone());
        let leases = [&decision.lease].into_iter().chain(&decision.reservations);
        let sharers = leases.filter(|lease| lease.sharing.is_shared() && lease.role != Role::Joined);
        for hold in sharers.flat_map(|lease| &lease.holds) {
            self.turns.retain(|device| *device != hold.device);
            self.turns.push(hold.device.clone());
        }
        decision.evicts.iter().for_each(|id| self.end(id));
    }
}
