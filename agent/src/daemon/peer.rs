//! Checks what a request says of its batch job against the process that sent it.

use crate::base::failure::{Code, Result};
use crate::base::{process, users};
use crate::caller::job;
use crate::leases::credentials::Credentials;
use crate::leases::ledger::request::Caller;
use crate::protocol::history::Actor;
use crate::protocol::leases::{BatchJob, LeaseRequest};
use crate::protocol::privacy::Viewer;
use crate::slurm::step;

/// A request that names no job is given its sender's. This reads `/proc`.
pub(super) fn caller(peer: Credentials, request: &mut LeaseRequest, viewer: Viewer) -> Result<Caller> {
    let variables = || process::environment(peer.pid?);
    match (&request.job, peer.pid) {
        (None, _) => request.job = variables().and_then(|variables| job::batch_job(&variables)),
        // An agent that cannot read the peer's variables takes its word, which gives it nothing of Slurm's.
        (Some(named), Some(pid)) if !peer.is_operator() && variables().is_some() && !job::is_in(pid, named) => {
            return Err(Code::Forbidden.because(format!("the caller does not run in the job {:?}", named.0)));
        }
        _ => {}
    }
    let has_slurm_job = request.job.as_ref().is_some_and(BatchJob::is_slurm);
    let is_under_slurm = has_slurm_job && (peer.is_operator() || peer.pid.and_then(step::slurm_step).is_some());
    peer.caller(request, is_under_slurm, viewer)
}

/// Who a peer is, for the history.
pub(super) fn actor(peer: Credentials) -> Actor {
    let login = peer.pid.and_then(process::login_uid).filter(|&uid| uid != peer.uid);
    Actor {
        uid: peer.uid,
        user: users::name(peer.uid),
        login: login.map(|uid| users::name(uid).unwrap_or_else(|| uid.to_string())),
    }
}
