//! Follows the jobs whose devices have a fault, and decides when each is told and requeued. It
//! returns requests, and is handed their answers.

pub mod request;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use devagent_catalog::{DeviceId, Inventory, text};
use itertools::Itertools;

use self::request::{VictimAnswer, VictimRequest};
use crate::base::failure::Result;
use crate::occupancy::slurm_report::{JobHold, ToldFault};
use crate::slurm::harm::{self, FaultyDevice, Harm};

/// A fault that is found this soon after a job's end may be what has ended it.
const LOOKBACK: Duration = Duration::from_secs(10);
/// A job that fails this soon after a fault has cleared may have failed of it. An ended job is
/// also followed for this long.
const AFTERMATH: Duration = Duration::from_secs(60);
/// The time for a message to reach the job's output before a requeue ends the job.
const DELIVERY_TIME: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Victims {
    jobs: BTreeMap<u64, FollowedJob>,
}

/// A job that runs on this node, or did a moment ago. Its times are uptimes.
#[derive(Default)]
struct FollowedJob {
    devices: Vec<DeviceId>,
    is_running: bool,
    last_ran: Duration,
    /// The worst of its recent faults, and when it last had one.
    harm: Option<(Harm, Duration)>,
    /// What it has been told of each device that is still faulty.
    told: BTreeMap<DeviceId, Harm>,
    /// It has taken a message of certain harm.
    was_running: bool,
    /// It has been requeued, or is not to be.
    is_settled: bool,
    unanswered: Option<Unanswered>,
    next_request: Duration,
}

/// A request that is under way.
enum Unanswered {
    Tell {
        harm: Harm,
        told_before: BTreeMap<DeviceId, Harm>,
    },
    Requeue,
}

impl Victims {
    /// `told` is what an earlier agent has told the jobs.
    pub fn resume(told: &[ToldFault]) -> Self {
        let mut victims = Self::default();
        for fault in told {
            let harm = if fault.is_fatal {
                Harm::Certain
            } else {
                Harm::Possible
            };
            let job = victims.jobs.entry(fault.job).or_default();
            job.is_running = true;
            job.told.insert(fault.device.clone(), harm);
        }
        victims
    }

    /// What the next agent must not tell again.
    pub fn told(&self) -> Vec<ToldFault> {
        let mut told = Vec::new();
        for (&id, job) in self.jobs.iter().filter(|(_, job)| job.is_running) {
            for (device, &harm) in &job.told {
                told.push(ToldFault {
                    job: id,
                    device: device.clone(),
                    is_fatal: harm == Harm::Certain,
                });
            }
        }
        told
    }

    /// Takes the jobs that run at the uptime `now`.
    pub fn follow(&mut self, holds: &[JobHold], now: Duration) {
        let mut running = Vec::new();
        for hold in holds {
            let Some(id) = hold.number() else {
                continue;
            };
            let job = self.jobs.entry(id).or_default();
            // A job's id comes back when the job is requeued.
            if !job.is_running {
                *job = FollowedJob::default();
            }
            job.devices.clone_from(&hold.devices);
            job.last_ran = now;
            running.push(id);
        }

        self.jobs.retain(|id, job| {
            job.is_running = running.contains(id);
            now < job.last_ran + AFTERMATH
        });
    }

    /// The requests that are due, each with its job. A job gets no other until
    /// [`Self::take_answer`] has been called for it.
    pub fn take_requests(
        &mut self,
        inventory: &Inventory,
        may_requeue: bool,
        now: Duration,
    ) -> Vec<(u64, VictimRequest)> {
        let mut requests = Vec::new();
        for (&id, job) in &mut self.jobs {
            let faulty = job.faulty_devices(inventory);
            job.note_harm(&faulty, now);
            if job.unanswered.is_some() || now < job.next_request {
                continue;
            }

            if let Some(request) = job.tell(&faulty, may_requeue) {
                requests.push((id, request));
            } else if may_requeue && let Some(request) = job.requeue() {
                requests.push((id, request));
            }
        }
        requests
    }

    pub fn take_answer(&mut self, id: u64, answer: Result<VictimAnswer>, now: Duration) {
        let Some(job) = self.jobs.get_mut(&id) else {
            return;
        };
        let Some(request) = job.unanswered.take() else {
            return;
        };

        match (answer, request) {
            (Ok(VictimAnswer::Told), Unanswered::Tell { harm, .. }) => {
                job.was_running |= harm == Harm::Certain;
                job.next_request = now + DELIVERY_TIME;
            }
            (Ok(VictimAnswer::Settled), _) => job.is_settled = true,
            (Ok(VictimAnswer::Undecided), _) => job.next_request = now + RETRY_INTERVAL,
            (Ok(_), _) => {}
            (Err(failure), request) => {
                let why = text::printable(&failure.message);
                tracing::debug!("Slurm job {id} is to be tried again, because {why}");
                if let Unanswered::Tell { told_before, .. } = request {
                    job.told = told_before;
                }
                job.next_request = now + RETRY_INTERVAL;
            }
        }
    }
}

impl FollowedJob {
    fn faulty_devices<'a>(&self, inventory: &'a Inventory) -> Vec<FaultyDevice<'a>> {
        self.devices
            .iter()
            .filter_map(|id| FaultyDevice::of(inventory.device(id)?))
            .collect()
    }

    fn note_harm(&mut self, faulty: &[FaultyDevice<'_>], now: Duration) {
        // After an agent's restart, a job's devices may not be known again at once.
        let devices = &self.devices;
        self.told.retain(|id, _| {
            !devices.contains(id) || faulty.iter().any(|faulty| faulty.device.id == *id)
        });

        let last_ran = self.last_ran;
        self.harm.take_if(|(_, seen)| *seen + AFTERMATH < last_ran);
        if now > last_ran + LOOKBACK {
            return;
        }
        if let Some(worst) = faulty.iter().map(|faulty| faulty.harm).max() {
            let earlier = self.harm.map_or(worst, |(harm, _)| harm);
            self.harm = Some((worst.max(earlier), now));
        }
    }

    /// One failure often shows as several faults, so a device is named again only if the harm has
    /// grown.
    fn tell(&mut self, faulty: &[FaultyDevice<'_>], may_requeue: bool) -> Option<VictimRequest> {
        if !self.is_running {
            return None;
        }
        let untold = faulty
            .iter()
            .copied()
            .filter(|faulty| self.told.get(&faulty.device.id) < Some(&faulty.harm))
            .collect_vec();
        if untold.is_empty() {
            return None;
        }

        let (harm, _) = self.harm?;
        self.unanswered = Some(Unanswered::Tell {
            harm,
            told_before: self.told.clone(),
        });
        for faulty in &untold {
            self.told.insert(faulty.device.id.clone(), faulty.harm);
        }
        Some(VictimRequest::Tell {
            faults: harm::describe(&untold),
            harm,
            may_requeue,
        })
    }

    /// A job that may survive its fault is left alone for as long as it runs.
    fn requeue(&mut self) -> Option<VictimRequest> {
        let (harm, _) = self.harm?;
        if self.is_settled || (self.is_running && harm == Harm::Possible) {
            return None;
        }

        self.unanswered = Some(Unanswered::Requeue);
        Some(VictimRequest::Requeue {
            harm,
            was_running: self.was_running,
        })
    }
}
