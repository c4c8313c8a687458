//! The faults that one card or partition has in this boot, and what it takes to clear them.

use std::time::Duration;

use devagent_catalog::{
    Counts, Fault, FaultCode, FaultSource, Health, HealthState, Problem, ProblemCode, Remedy, text,
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::time::Moment;
use crate::health::past::is_failure;

pub(super) const CLEARS_WHEN_QUIET: &str = "no error follows";
/// A fault within this time of a recovery doubles the wait for the next recovery.
const RELAPSE_WINDOW: Duration = Duration::from_secs(600);
/// How long a driver may take to recover by itself, before its device is taken to need a reset.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(300);
/// How long an announced warning stays.
const WARNING_TIME: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    /// What the last unhealthy reading showed. These stand until the device has been well for long
    /// enough.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub polled: Vec<Fault>,
    /// What drivers have announced. A latched one stands until it is acknowledged, and any other
    /// ends as a polled one does.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub announced: Vec<Fault>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<AnnouncedWarning>,
    /// The counters of each fault that an operator has acknowledged.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    acknowledged_counts: Vec<Counts>,
    /// The first release saved the reason of such a fault instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    acknowledged_reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct AnnouncedWarning {
    code: ProblemCode,
    message: String,
    /// The uptime at which it ends.
    until: Duration,
}

/// The uptimes that decide when a fault clears.
#[derive(Clone, Default)]
pub(super) struct RecoveryTimer {
    well_since: Option<Duration>,
    last_recovery: Option<Duration>,
}

impl RecoveryTimer {
    /// How long the device must stay well.
    pub fn required_wait(&self, recovery: Duration, now: Moment) -> Duration {
        match self.last_recovery {
            Some(last) if now.uptime.saturating_sub(last) < RELAPSE_WINDOW => recovery * 2,
            _ => recovery,
        }
    }

    pub fn restart(&mut self) {
        self.well_since = None;
    }
}

impl Record {
    /// Whether time alone can change the record.
    pub fn is_waiting(&self) -> bool {
        !self.polled.is_empty()
            || !self.warnings.is_empty()
            || self
                .announced
                .iter()
                .any(|fault| fault.remedy == Remedy::Wait)
    }

    /// Latches the fault of a switch that an earlier agent saw go. No reading of a new agent can
    /// show it.
    pub fn restart(&mut self) {
        let remembered = self.polled.extract_if(.., |fault| {
            fault.code == FaultCode::NvswitchLost && fault.source == FaultSource::Agent
        });
        for mut fault in remembered.collect_vec() {
            "the node reboots".clone_into(&mut fault.clears);
            self.add_announced(fault.latched());
        }
    }

    pub fn has_latched(&self) -> bool {
        self.announced.iter().any(|fault| fault.latched)
    }

    /// Whether it has a fault that a reboot may only hide.
    pub fn has_failure(&self) -> bool {
        let mut announced = self.announced.iter();
        announced.any(|fault| is_failure(fault) || fault.remedy == Remedy::Inspect)
            || self.polled.iter().any(is_failure)
    }

    /// Ends the faults that record a past event, and that a reset cures. Some drivers keep their
    /// counters, so those are acknowledged. Any other fault ends once a reading disproves it.
    pub fn note_reset(&mut self, reading: Option<&Health>) {
        let is_cured = |fault: &Fault| fault.latched && fault.remedy == Remedy::Reset;
        self.announced.retain(|fault| !is_cured(fault));

        let remembered = self.polled.extract_if(.., |it| is_cured(it)).collect_vec();
        let shown = reading.iter().flat_map(|reading| &reading.faults);
        for fault in shown.chain(&remembered) {
            if is_cured(fault) && !fault.counts.is_empty() && !self.is_acknowledged(fault) {
                self.acknowledged_counts.push(fault.counts.clone());
            }
        }
    }

    /// Follows what a scan or a poll has found.
    pub fn update(
        &mut self,
        reading: &Health,
        timer: &mut RecoveryTimer,
        recovery: Duration,
        now: Moment,
    ) {
        self.follow_acknowledgements(reading);
        let mut announced = self.announced.iter();
        if announced.any(|fault| fault.code == FaultCode::PcieFatal && !fault.latched) {
            // The kernel has recovered the device, and its counters keep the error until a reboot.
            self.accept_pcie_errors(reading);
        }
        let reading = self.unacknowledged(reading);
        self.advance(&reading, timer, recovery, now);
        if reading.state != HealthState::Unhealthy {
            return;
        }

        let earlier = std::mem::replace(&mut self.polled, reading.faults);
        for fault in &mut self.polled {
            let same = earlier
                .iter()
                .find(|earlier| [&fault.code, &FaultCode::Uncoded].contains(&&earlier.code));
            fault.since = match same {
                Some(same) => same.since,
                None => fault.since.or(Some(now.time)),
            };
        }
    }

    /// Acknowledges the fatal PCIe errors that this reading has counted, and no other fault.
    fn accept_pcie_errors(&mut self, reading: &Health) {
        self.polled
            .retain(|fault| fault.code != FaultCode::PcieFatal);
        for fault in &reading.faults {
            if fault.code == FaultCode::PcieFatal && !self.is_acknowledged(fault) {
                self.acknowledged_counts.push(fault.counts.clone());
            }
        }
    }

    fn follow_acknowledgements(&mut self, reading: &Health) {
        if reading.is_proven_well() {
            self.acknowledged_reason = None;
            self.acknowledged_counts.clear();
        }

        // This gives an acknowledgement of the first release its counters.
        if self.acknowledged_reason.is_some()
            && let Some(fault) = reading
                .faults
                .iter()
                .find(|fault| self.is_acknowledged(fault))
        {
            self.acknowledged_counts.push(fault.counts.clone());
            self.acknowledged_reason = None;
        }
    }

    /// Lets time pass. The faults that are not latched end once readings have disproved them for
    /// long enough. A failed or blind probe starts that wait again.
    pub fn advance(
        &mut self,
        reading: &Health,
        timer: &mut RecoveryTimer,
        recovery: Duration,
        now: Moment,
    ) {
        self.warnings.retain(|warning| now.uptime < warning.until);
        for fault in &mut self.announced {
            give_up_if_overdue(fault, now);
        }

        let passing = self.announced.iter().filter(|fault| !fault.latched);
        let passing = passing.chain(&self.polled).collect_vec();
        if passing.is_empty() || !passing.iter().all(|fault| reading.disproves(fault)) {
            timer.restart();
            return;
        }

        let well_since = *timer.well_since.get_or_insert(now.uptime);
        if now.uptime.saturating_sub(well_since) >= timer.required_wait(recovery, now) {
            self.polled.clear();
            self.announced.retain(|fault| fault.latched);
            timer.well_since = None;
            timer.last_recovery = Some(now.uptime);
        }
    }

    /// Adds an announced fault. One that stands already keeps its time, and changes only for the
    /// worse. So does one that a poll has found first.
    pub fn add_announced(&mut self, mut fault: Fault) {
        let Some(same) = self
            .announced
            .iter_mut()
            .find(|same| same.code == fault.code)
        else {
            if let Some(polled) = self.polled.iter().find(|polled| polled.code == fault.code) {
                fault.since = polled.since;
            }
            self.announced.push(fault);
            return;
        };
        if (fault.latched, fault.remedy) > (same.latched, same.remedy) {
            fault.since = same.since;
            *same = fault;
        }
    }

    /// Makes an announced fault one that ends by itself.
    pub fn note_recovered(&mut self, code: &FaultCode) {
        if let Some(fault) = self.announced.iter_mut().find(|fault| fault.code == *code) {
            fault.latched = false;
            fault.remedy = Remedy::Wait;
            CLEARS_WHEN_QUIET.clone_into(&mut fault.clears);
        }
    }

    /// A warning that stands already is left as it is, so that a storm of errors writes nothing.
    pub fn add_warning(&mut self, code: ProblemCode, message: String, now: Moment) {
        if self.warnings.iter().all(|warning| warning.code != code) {
            self.warnings.push(AnnouncedWarning {
                code,
                message,
                until: now.uptime + WARNING_TIME,
            });
        }
    }

    pub fn remove_warning(&mut self, code: ProblemCode) {
        self.warnings.retain(|warning| warning.code != code);
    }

    pub fn warnings(&self) -> impl Iterator<Item = Problem> {
        self.warnings
            .iter()
            .map(|warning| Problem::warning(warning.code, &warning.message))
    }

    fn is_acknowledged(&self, fault: &Fault) -> bool {
        if !fault.latched {
            return false;
        }
        if self.acknowledged_counts.contains(&fault.counts) {
            return true;
        }

        // An acknowledgement of the first release is matched by the numbers in its reason, whatever
        // the words around them.
        let Some(reason) = &self.acknowledged_reason else {
            return false;
        };
        let numbers = text::words(reason).filter_map(|word| word.parse::<u64>().ok());
        let counts = fault.counts.values().copied();
        numbers.sorted().eq(counts.sorted())
    }

    /// The reading without the faults that an operator has acknowledged.
    pub fn unacknowledged(&self, reading: &Health) -> Health {
        let mut faults = reading.faults.clone();
        faults.retain(|fault| !self.is_acknowledged(fault));
        if reading.state == HealthState::Unhealthy && faults.len() < reading.faults.len() {
            return reading.with_only(faults);
        }
        reading.clone().with_faults(faults)
    }

    /// The faults that end once the device is well, as they are to be shown beside this reading.
    pub fn passing_faults(&self, reading: &Health, wait: Duration) -> Vec<Fault> {
        let announced = self.announced.iter().filter(|fault| !fault.latched);
        let mut faults = self.polled.iter().chain(announced).cloned().collect_vec();
        for fault in &mut faults {
            if reading.disproves(fault) {
                let wait = humantime::format_duration(wait);
                fault.clears = format!("it has stayed well for {wait}");
            } else if reading.is_usable() {
                "a probe finds it well, or `devagent forget` acknowledges it"
                    .clone_into(&mut fault.clears);
            }
        }
        faults
    }

    /// Clears the faults and warnings, and accepts the latched faults that the reading shows.
    pub fn acknowledge(&mut self, reading: Option<&Health>) {
        let remembered = std::mem::take(&mut self.polled);
        self.announced.clear();
        self.warnings.clear();

        // While a probe is blind, the reading does not show the fault that the operator means.
        let shown = reading.iter().flat_map(|reading| &reading.faults);
        let latched = shown.chain(&remembered).filter(|fault| fault.latched);
        let counts = latched
            .unique_by(|fault| &fault.code)
            .map(|fault| fault.counts.clone())
            .collect_vec();
        if !counts.is_empty() {
            self.acknowledged_counts = counts;
            self.acknowledged_reason = None;
        }
    }
}

/// A driver that never says that it has recovered has not.
fn give_up_if_overdue(fault: &mut Fault, now: Moment) {
    let Some(since) = fault.since else { return };
    let waited = now.time.duration_since(since).unwrap_or_default();
    if fault.latched && fault.remedy == Remedy::Wait && waited >= RECOVERY_TIMEOUT {
        fault.remedy = Remedy::Reset;
    }
}
