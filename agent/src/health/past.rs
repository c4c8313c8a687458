//! What one card has been through, in any boot: how often it has failed, and what keeps it out for
//! good.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use devagent_catalog::{Fault, FaultCode, FaultSource, Holder, HolderKind, Remedy, text};
use serde::{Deserialize, Serialize};

use crate::config::keys::HealthConfig;

/// The most jobs that are remembered for one incident.
const MAX_JOBS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Past {
    /// The faults that a reboot does not end.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lasting: Vec<Fault>,
    /// The faults that needed a reset or a reboot, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failures: Vec<Incident>,
    /// The boot in which the card last had such a fault, unless it has been seen well since.
    #[serde(skip_serializing_if = "Option::is_none")]
    failing_in: Option<String>,
    /// The first meeting with each error that a bad program can cause.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    suspicions: Vec<Incident>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Incident {
    #[serde(with = "humantime_serde")]
    time: SystemTime,
    code: FaultCode,
    /// The jobs that had the card.
    jobs: BTreeSet<String>,
}

/// A card's fault that needs a reset or a reboot.
pub(super) struct Failure<'a> {
    pub fault: &'a Fault,
    /// A driver has announced it in this boot, so it is not one that has outlasted the reboot.
    pub is_announced: bool,
    pub boot: &'a str,
}

impl Past {
    pub fn is_clean(&self) -> bool {
        self.lasting.is_empty() && self.failures.is_empty()
    }

    /// Drops what is older than `health.repeat_window`.
    pub fn expire(&mut self, config: &HealthConfig, now: SystemTime) {
        for incidents in [&mut self.failures, &mut self.suspicions] {
            incidents.retain(|incident| {
                now.duration_since(incident.time).unwrap_or_default() < config.repeat_window
            });
        }
        if config.repeats == 0 {
            self.failures.clear();
            self.lasting
                .retain(|fault| fault.code != FaultCode::Repeats);
        }
    }

    pub fn note_well(&mut self) {
        self.failing_in = None;
    }

    /// Takes back the present failure if the driver has mended it with no operator's help.
    pub fn note_recovered(&mut self, code: &FaultCode) {
        if !matches!(code, FaultCode::PcieFatal | FaultCode::Firmware) || self.failing_in.is_none()
        {
            return;
        }
        if let Some(last) = self.failures.pop_if(|last| last.code == *code) {
            self.lasting
                .retain(|fault| fault.code != FaultCode::Repeats || fault.since != Some(last.time));
            self.failing_in = None;
        }
    }

    /// Notes that the card has this fault, and returns whether that is a new failure.
    pub fn note_failing(&mut self, failure: &Failure<'_>) -> bool {
        match self.failing_in.replace(failure.boot.to_owned()) {
            Some(boot) => failure.is_announced && boot != failure.boot,
            None => true,
        }
    }

    /// Counts a new failure, unless one of the card's holders had it in an earlier one.
    pub fn count(
        &mut self,
        failure: &Failure<'_>,
        holders: &[Holder],
        config: &HealthConfig,
        now: SystemTime,
    ) {
        let jobs = holders
            .iter()
            .map(|holder| match job_of(holder) {
                Some(job) => job,
                None => format!("pid {} of boot {}", holder.id, failure.boot),
            })
            .take(MAX_JOBS)
            .collect();
        let is_same_job = self
            .failures
            .iter()
            .any(|earlier| !earlier.jobs.is_disjoint(&jobs));
        if config.repeats == 0 || is_same_job || self.is_out_for_repeats() {
            return;
        }

        self.failures.push(Incident {
            time: now,
            code: failure.fault.code.clone(),
            jobs,
        });
        if self.failures.len() >= usize::from(config.repeats) {
            let fault = repeats_fault(
                self.failures.len(),
                config.repeat_window,
                failure.fault,
                now,
            );
            self.lasting.insert(0, fault);
        }
    }

    fn is_out_for_repeats(&self) -> bool {
        self.lasting
            .iter()
            .any(|fault| fault.code == FaultCode::Repeats)
    }

    /// Notes an error that a bad program can cause, and returns whether another job has met it
    /// before. The tasks of an array are one job here, and so are a user's plain processes.
    pub fn is_met_by_second_job(
        &mut self,
        code: &FaultCode,
        holders: &[Holder],
        now: SystemTime,
    ) -> bool {
        // A job's own processes are listed beside it, and one user may have many jobs.
        let has_job = holders.iter().any(|holder| job_of(holder).is_some());
        let jobs: BTreeSet<String> = holders
            .iter()
            .filter(|holder| job_of(holder).is_some() == has_job)
            .filter_map(program_of)
            .take(MAX_JOBS)
            .collect();
        if jobs.is_empty() {
            return false;
        }

        match self.suspicions.iter().find(|first| first.code == *code) {
            Some(first) => first.jobs.is_disjoint(&jobs),
            None => {
                self.suspicions.push(Incident {
                    time: now,
                    code: code.clone(),
                    jobs,
                });
                false
            }
        }
    }

    /// An operator who acknowledges a single fault does not wipe out the count.
    pub fn forget(&mut self) {
        if self.is_out_for_repeats() {
            self.failures.clear();
        }
        self.lasting.clear();
        self.suspicions.clear();
    }
}

/// Whether a fault counts toward `health.repeats`. A driver's update is not the card's failure, and
/// no user's programs may get a sound card replaced.
pub(super) fn is_failure(fault: &Fault) -> bool {
    fault.remedy.is_restart()
        && fault.code != FaultCode::DriverMismatch
        && !fault.code.may_be_applications()
}

/// What a holder is called in an incident. `None` for a plain process.
fn job_of(holder: &Holder) -> Option<String> {
    match (&holder.job, holder.kind) {
        (Some(job), _) => Some(format!("job {job}")),
        (None, HolderKind::Process) => None,
        (None, kind) => Some(format!("{kind} {}", holder.id)),
    }
}

/// As [`job_of`], but the same for holders that are likely to run the same program.
fn program_of(holder: &Holder) -> Option<String> {
    let Some(job) = job_of(holder) else {
        return Some(format!("uid {}", holder.uid?));
    };
    match job.split_once('_') {
        Some((array, _task)) => Some(array.to_owned()),
        None => Some(job),
    }
}

fn describe_window(window: Duration) -> String {
    const DAY: u64 = 86_400;
    match usize::try_from(window.as_secs() / DAY) {
        Ok(days) if days > 0 && window.as_secs().is_multiple_of(DAY) => text::counted(days, "day"),
        _ => humantime::format_duration(window).to_string(),
    }
}

fn repeats_fault(count: usize, window: Duration, last: &Fault, now: SystemTime) -> Fault {
    let reason = format!(
        "{} in {} that needed a reset or a reboot; the last was: {}",
        text::counted(count, "fault"),
        describe_window(window),
        last.reason
    );
    // A switch or a slot may be to blame for these, and not the card.
    let remedy = match last.code {
        FaultCode::Sxid(_) | FaultCode::NvswitchLost | FaultCode::PcieFatal => Remedy::Inspect,
        _ => Remedy::Replace,
    };
    let mut fault = Fault::new(FaultCode::Repeats, remedy, reason, "the card is replaced");
    fault.since = Some(now);
    fault.with_source(FaultSource::Agent).latched()
}
