//! Hands on each job's part as it is finished, and keeps the last ones for Slurm's epilog.

use std::collections::VecDeque;

use crate::protocol::history::Record;
use crate::protocol::job_report::JobPart;
use crate::protocol::leases::BatchJob;

/// An epilog comes within moments of its job's end, so few other jobs end in between.
const MAX_RECENT: usize = 128;

type Sink = Box<dyn Fn(JobPart) + Send>;

#[derive(Default)]
pub(super) struct FinishedParts {
    sinks: Vec<Sink>,
    /// The last parts of Slurm's jobs, oldest first.
    recent: VecDeque<JobPart>,
}

impl FinishedParts {
    pub fn add_sink(&mut self, sink: Sink) {
        self.sinks.push(sink);
    }

    /// Takes the part that a record has, if it has one.
    pub fn take(&mut self, record: &Record) {
        let Some(part) = record
            .part
            .as_deref()
            .cloned()
            .and_then(JobPart::without_nested)
        else {
            return;
        };
        for sink in &self.sinks {
            sink(part.clone());
        }

        if part.scheduler.as_deref() == Some(BatchJob::SLURM) {
            self.recent.push_back(part);
            if self.recent.len() > MAX_RECENT {
                self.recent.pop_front();
            }
        }
    }

    /// The parts of the last run of the job with this number.
    pub fn of_slurm_job(&self, number: u64) -> Vec<JobPart> {
        let number = number.to_string();
        let parts = self
            .recent
            .iter()
            .filter(|part| *part.number.as_ref().unwrap_or(&part.job) == number);
        let last_run = parts.clone().map(|part| part.run).max();
        parts
            .filter(|part| Some(part.run) == last_run)
            .cloned()
            .collect()
    }
}
