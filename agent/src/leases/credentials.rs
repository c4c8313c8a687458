//! What the kernel says of who asks for a lease.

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

/// Who asks, as the kernel says.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    pub uid: u32,
    /// `None` for a peer in a PID namespace that this process cannot see into.
    pub pid: Option<u32>,
}

impl Credentials {
    pub fn own() -> Self {
        Self { uid: process::own_uid(), pid: Some(std::process::id()) }
    }

    /// Root, or the user that this program runs as. Their word is taken.
    pub fn is_operator(self) -> bool {
        self.uid == 0 || self.uid == process::own_uid()
    }

    /// The name of a request's place in the queue. With a token, a later try finds the same place.
    pub fn ticket(self, request: &LeaseRequest) -> String {
        request.token.as_ref().map_or_else(new_id, |token| digest::of(&format!("{} {token}", self.uid)))
    }

    /// The process that this caller means by `pid`, which must be of the same user or an ancestor.
    fn process(self, pid: u32) -> Result<Process> {
        let why = "the agent cannot see into the caller's PID namespace, so it cannot bind a lease to a process there";
        let own = self.pid.ok_or_else(|| Code::Forbidden.because(why))?;
        let found = Process::as_seen_by(own, pid)
            .ok_or_else(|| Code::Usage.because(format!("there is no process {pid} to bind the lease to")))?;
        if self.is_operator()
            || process::lineage(own).contains(&found.pid)
            || process::uids(found.pid).contains(&self.uid)
        {
            return Ok(found);
        }
        Err(Code::Forbidden
            .because(format!("process {pid} is another user's, so uid {} cannot bind a lease to it", self.uid)))
    }

    /// Checks a request, and finds the process that it names. `is_under_slurm` says that the caller is known to run under
    /// Slurm, if its job is one of Slurm's.
    pub fn caller(self, request: &LeaseRequest, is_under_slurm: bool, viewer: Viewer) -> Result<Caller> {
        check(request)?;
        let process = request.pid.map(|pid| self.process(pid)).transpose()?;
        Ok(Caller {
            uid: self.uid,
            pid: self.pid,
            process,
            command: process.and_then(|process| process::program(process.pid)),
            job: Job::new(request.job.clone(), self.uid, is_under_slurm),
            viewer,
        })
    }
}
