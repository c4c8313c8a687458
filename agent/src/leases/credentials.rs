//! What the kernel says about the sender of a request, and what that sender may ask for.

use itertools::Itertools;

use crate::base::digest;
use crate::base::failure::{Code, Result};
use crate::base::id::new_id;
use crate::base::process::{self, Process};
use crate::leases::check::check;
use crate::leases::ledger::job::Job;
use crate::leases::ledger::request::Caller;
use crate::protocol::leases::LeaseRequest;
use crate::protocol::privacy::Viewer;

/// The user and the process that send a request, as the kernel reports them.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    pub uid: u32,
    /// `None` for a peer in a PID namespace that this process cannot see into.
    pub pid: Option<u32>,
}

impl Credentials {
    pub fn own() -> Self {
        Self {
            uid: process::own_uid(),
            pid: Some(std::process::id()),
        }
    }

    /// Whether this is root or the user that this program runs as. What they claim is trusted.
    pub fn is_operator(self) -> bool {
        self.uid == 0 || self.uid == process::own_uid()
    }

    /// The name of a request's place in the queue. With a token, a later try finds the same place.
    pub fn ticket(self, request: &LeaseRequest) -> String {
        match &request.token {
            Some(token) => digest::of(&format!("{} {token}", self.uid)),
            None => new_id(),
        }
    }

    /// Checks a request, and finds the process that it names. `is_under_slurm` says that the caller
    /// is known to run under Slurm, if its job is one of Slurm's.
    pub fn caller(
        self,
        request: &LeaseRequest,
        is_under_slurm: bool,
        viewer: Viewer,
    ) -> Result<Caller> {
        check(request)?;
        if request.maintenance && !self.is_operator() {
            return Err(Code::Forbidden.because("only root can take a device that is not on offer"));
        }
        let process = match request.pid {
            Some(pid) => Some(self.find_process(pid)?),
            None => None,
        };

        Ok(Caller {
            uid: self.uid,
            pid: self.pid,
            process,
            command: process.and_then(|process| process::program(process.pid)),
            job: Job::new(request.job.clone(), self.uid, is_under_slurm),
            viewer,
        })
    }

    /// The process that this caller means by `pid`, which must be of the same user or an ancestor.
    fn find_process(self, pid: u32) -> Result<Process> {
        let Some(own_pid) = self.pid else {
            return Err(Code::Forbidden.because(
                "the agent cannot see into the caller's PID namespace, so it cannot bind a lease \
                 to a process there",
            ));
        };
        let Some(found) = Process::as_seen_by(own_pid, pid) else {
            return Err(
                Code::Usage.because(format!("there is no process {pid} to bind the lease to"))
            );
        };

        let is_allowed = self.is_operator()
            || process::lineage(own_pid).contains(&found.pid)
            || process::uids(found.pid).contains(&self.uid);
        if !is_allowed {
            return Err(Code::Forbidden.because(format!(
                "process {pid} is another user's, so uid {} cannot bind a lease to it",
                self.uid
            )));
        }
        Ok(found)
    }
}
