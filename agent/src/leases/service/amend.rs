//! Renews and ends leases, and keeps or gives up places in the queue.

use crate::base::failure::{Code, Result};
use crate::base::process::Process;
use crate::base::time::Moment;
use crate::leases::check::check_ttl;
use crate::leases::credentials::Credentials;
use crate::leases::exits::Depth;
use crate::leases::holdings::no_such_lease;
use crate::leases::ledger::change::Change;
use crate::leases::ledger::state::Ledger;
use crate::leases::neighbours::Home;
use crate::leases::service::{LeaseService, is_users_own};
use crate::protocol::history::EndCause;
use crate::protocol::leases::LeaseState;
use crate::protocol::limits::seconds;

impl LeaseService {
    /// Has a lease end `ttl_seconds` from now.
    pub fn renew(&mut self, caller: Credentials, id: &str, ttl_seconds: f64) -> Result<()> {
        self.refresh(Depth::Quick)?;
        let lease = self.ledger.live(id).ok_or_else(|| no_such_lease(id))?;
        self.check_permission(caller, "renew", id, lease.uid)?;

        check_ttl(Some(ttl_seconds))?;
        let mut ttl = seconds("ttl_seconds", Some(ttl_seconds))?;
        if !lease.follows_container && !is_users_own(lease.process, lease.uid) {
            ttl = self.published.policy.unbound_ttl(ttl)?;
        }

        let deadline = ttl.map(|ttl| Moment::now().uptime + ttl);
        self.save_and_apply(vec![Ledger::renewal(lease, deadline)])
    }

    /// Ends a lease, or the wait that has this id.
    pub fn release(&mut self, caller: Credentials, id: &str) -> Result<()> {
        self.refresh(Depth::Quick)?;
        if let Some(lease) = self.ledger.leases.get(id)
            && lease.role != LeaseState::Ended
        {
            self.check_permission(caller, "release", id, lease.uid)?;
            self.end(id, EndCause::Released);
            return Ok(());
        }

        let waiter = self.ledger.queue.get(id).ok_or_else(|| no_such_lease(id))?;
        self.check_permission(caller, "release", id, waiter.uid)?;
        self.leave_queue(id);
        Ok(())
    }

    /// Only its owner and root may change a lease, and only in the ledger that keeps it.
    fn check_permission(
        &self,
        caller: Credentials,
        verb: &str,
        id: &str,
        owner: u32,
    ) -> Result<()> {
        if caller.uid != owner && caller.uid != 0 {
            return Err(Code::Forbidden.because(format!(
                "lease {id} belongs to uid {owner}; only that user or root may {verb} it"
            )));
        }

        match self.neighbours.home_of(id) {
            None => Ok(()),
            Some(Home::User(uid)) => Err(Code::Forbidden.because(format!(
                "lease {id} is kept by uid {uid}, and only that user can change it"
            ))),
            Some(Home::AbsentAgent) => Err(Code::Forbidden.because(format!(
                "lease {id} is kept by an agent that is not running; start it, or root can end \
                 all of its leases with `devagent recover`"
            ))),
        }
    }

    /// Ends a lease whose client went away without reading it, unless another try was given it too.
    pub fn withdraw(&mut self, id: &str) {
        if !self.repeated.contains(id) {
            self.end(id, EndCause::Undelivered);
        }
    }

    /// Drops a lease that the agent has taken over, or that its caller is not to be given after
    /// all.
    pub fn discard(&mut self, id: &str) {
        self.end(id, EndCause::Released);
    }

    pub(super) fn end(&mut self, id: &str, cause: EndCause) {
        let outcome = self.ledger.end(id, cause);
        self.commit(outcome);
    }

    pub fn leave_queue(&mut self, ticket: &str) {
        let outcome = self.ledger.leave_queue(ticket);
        self.commit(outcome);
    }

    /// Tells the other users how this ledger's user stands, where there is no agent.
    pub fn publish_standing(&mut self, uid: u32, has_had_turn: bool) {
        let mut standing = self.ledger.present_standing(uid);
        if has_had_turn {
            standing = standing.with_turn_at(Moment::now().time);
        }
        if standing != self.ledger.standing {
            let change = Change::Standing(standing);
            self.store.save_or_defer(std::slice::from_ref(&change));
            self.ledger.apply(change);
        }
    }

    /// Keeps the places of the last agent's waiters until they have had time to ask again.
    pub fn await_waiters(&mut self) {
        // A ledger that cannot be read has no waiters, and each use of it reports the failure.
        if self.load().is_err() {
            return;
        }
        let outcome = self.ledger.await_waiters(Moment::now(), &Process::is_alive);
        self.commit(outcome);
    }
}
