//! Checks what a request says of its batch job against the process that sent it.

use crate::base::failure::{Code, Result};
use crate::base::process::{self, Variables};
use crate::base::users;
use crate::caller::job;
use crate::leases::credentials::Credentials;
use crate::leases::ledger::request::Caller;
use crate::protocol::history::Actor;
use crate::protocol::leases::{BatchJob, LeaseRequest};
use crate::protocol::privacy::Viewer;
use crate::slurm::step;

/// The questions about a process that `/proc` answers. Each reads files, and so is asked only if
/// its answer matters.
struct Processes {
    environment: fn(u32) -> Option<Variables>,
    is_in_job: fn(u32, &BatchJob) -> bool,
    is_in_slurm_step: fn(u32) -> bool,
}

const PROC: Processes = Processes {
    environment: process::environment,
    is_in_job: job::is_in,
    is_in_slurm_step: |pid| step::slurm_step(pid).is_some(),
};

/// A request that names no job is given its sender's. This reads `/proc`.
pub(super) fn caller(
    peer: Credentials,
    request: &mut LeaseRequest,
    viewer: Viewer,
) -> Result<Caller> {
    match &request.job {
        Some(claimed) => PROC.check_claim(peer, claimed)?,
        None => request.job = PROC.job_of(peer),
    }
    let is_under_slurm = PROC.is_under_slurm(peer, request.job.as_ref());
    peer.caller(request, is_under_slurm, viewer)
}

impl Processes {
    fn job_of(&self, peer: Credentials) -> Option<BatchJob> {
        let variables = (self.environment)(peer.pid?)?;
        job::batch_job(&variables)
    }

    /// An agent that cannot read the peer's variables takes its word. That gives the peer nothing
    /// of Slurm's, which [`Self::is_under_slurm`] decides.
    fn check_claim(&self, peer: Credentials, claimed: &BatchJob) -> Result<()> {
        let Some(pid) = peer.pid else { return Ok(()) };
        if peer.is_operator() || (self.environment)(pid).is_none() || (self.is_in_job)(pid, claimed)
        {
            return Ok(());
        }
        Err(Code::Forbidden.because(format!(
            "the caller does not run in the job {:?}",
            claimed.0
        )))
    }

    /// Anyone can set Slurm's variables, so only an operator is believed without further proof.
    fn is_under_slurm(&self, peer: Credentials, job: Option<&BatchJob>) -> bool {
        if !job.is_some_and(BatchJob::is_slurm) {
            return false;
        }
        peer.is_operator() || peer.pid.is_some_and(self.is_in_slurm_step)
    }
}

/// Who a peer is, for the history.
pub(super) fn actor(peer: Credentials) -> Actor {
    Actor {
        uid: peer.uid,
        user: users::name(peer.uid),
        login: other_login(peer),
    }
}

/// The user who logged in, if the peer runs as another one, as it does under `sudo`.
fn other_login(peer: Credentials) -> Option<String> {
    let uid = process::login_uid(peer.pid?)?;
    if uid == peer.uid {
        return None;
    }
    Some(users::name(uid).unwrap_or_else(|| uid.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::step::SLURM_JOB_ID;

    /// The pids of the made-up processes below.
    const IN_JOB_7: u32 = 1;
    const SETS_THE_VARIABLE: u32 = 2;
    const IN_NO_JOB: u32 = 3;
    const UNREADABLE: u32 = 4;

    const MADE_UP: Processes = Processes {
        environment: |pid| match pid {
            IN_JOB_7 | SETS_THE_VARIABLE => {
                Some([(SLURM_JOB_ID.to_owned(), "7".to_owned())].into())
            }
            IN_NO_JOB => Some(Variables::new()),
            _ => None,
        },
        is_in_job: |pid, job| matches!(pid, IN_JOB_7 | SETS_THE_VARIABLE) && *job == slurm("7"),
        is_in_slurm_step: |pid| pid == IN_JOB_7,
    };

    fn slurm(id: &str) -> BatchJob {
        BatchJob::new(BatchJob::SLURM, id)
    }

    fn user(pid: u32) -> Credentials {
        Credentials {
            uid: process::own_uid() + 1,
            pid: Some(pid),
        }
    }

    #[test]
    fn a_request_that_names_no_job_gets_that_of_its_senders_variables() {
        assert_eq!(MADE_UP.job_of(user(IN_JOB_7)), Some(slurm("7")));
        assert_eq!(MADE_UP.job_of(user(IN_NO_JOB)), None);
        assert_eq!(MADE_UP.job_of(user(UNREADABLE)), None);
    }

    #[test]
    fn a_user_may_name_only_the_job_that_it_runs_in() {
        assert_eq!(MADE_UP.check_claim(user(IN_JOB_7), &slurm("7")), Ok(()));
        for pid in [IN_JOB_7, IN_NO_JOB] {
            let failure = MADE_UP.check_claim(user(pid), &slurm("8")).unwrap_err();
            assert_eq!(failure.code, Code::Forbidden);
        }
    }

    #[test]
    fn an_operator_is_believed() {
        let root = Credentials {
            uid: 0,
            pid: Some(IN_NO_JOB),
        };
        assert_eq!(MADE_UP.check_claim(root, &slurm("8")), Ok(()));
        assert!(MADE_UP.is_under_slurm(root, Some(&slurm("8"))));
    }

    #[test]
    fn a_claim_that_cannot_be_disproved_stands_but_gives_nothing_of_slurms() {
        let in_other_namespace = Credentials {
            pid: None,
            ..user(IN_JOB_7)
        };
        for peer in [
            user(SETS_THE_VARIABLE),
            user(UNREADABLE),
            in_other_namespace,
        ] {
            assert_eq!(MADE_UP.check_claim(peer, &slurm("7")), Ok(()));
            assert!(!MADE_UP.is_under_slurm(peer, Some(&slurm("7"))), "{peer:?}");
        }
    }

    #[test]
    fn only_a_request_for_a_slurm_job_is_under_slurm() {
        let peer = user(IN_JOB_7);
        assert!(MADE_UP.is_under_slurm(peer, Some(&slurm("7"))));
        assert!(!MADE_UP.is_under_slurm(peer, Some(&BatchJob::new("pbs", "7"))));
        assert!(!MADE_UP.is_under_slurm(peer, None));
    }
}
