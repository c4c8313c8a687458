//! What a device's test results do to its health.

use std::str::FromStr;

use devagent_catalog::{
    BuiltInTest, Counts, Device, Fault, FaultCode, FaultSource, ProblemCode, Remedy, text,
};
use itertools::Itertools;

use crate::base::time::Moment;
use crate::health::card::{FAILED_FULL, FAILED_QUICK, card_of};
use crate::health::record::Record;
use crate::health::saved::SavedHealth;
use crate::protocol::selftest::{TestOutcome, TestReport, TestResult};

pub(super) fn apply(saved: &mut SavedHealth, device: &Device, report: &TestReport, now: Moment) {
    // A partition's test says nothing of its siblings.
    let id = match device.partition {
        Some(_) => device.id.clone(),
        None => card_of(device),
    };
    let record = saved.records.entry(id).or_default();
    update_fault(record, report, now);
    update_warning(record, &report.results, now);
}

/// The fault stands until each test that has failed has passed at that level or a higher one.
fn update_fault(record: &mut Record, report: &TestReport, now: Moment) {
    let level = report.level.choose(FAILED_QUICK, FAILED_FULL);
    let earlier = record
        .announced
        .extract_if(.., |fault| fault.code == FaultCode::TestFailed)
        .next();
    let mut failed = match &earlier {
        Some(fault) => fault.counts.clone(),
        None => Counts::new(),
    };

    let mut reasons = Vec::new();
    for result in &report.results {
        let failed_at = failed.get(&result.test).copied().unwrap_or(0);
        if result.outcome == TestOutcome::Failed {
            failed.insert(result.test.clone(), level.max(failed_at));
            reasons.push(reason_of(result));
        } else if result.outcome == TestOutcome::Passed && level >= failed_at {
            failed.remove(&result.test);
        }
    }
    if failed.is_empty() {
        return;
    }

    let clears = if failed.values().any(|&level| level >= FAILED_FULL) {
        "it passes `devagent test --level full`"
    } else {
        "it passes `devagent test`"
    };
    // What fails only between two devices may be a cable, or the host's ACS or IOMMU.
    let needs_peer = |test: &String| BuiltInTest::from_str(test).is_ok_and(BuiltInTest::needs_peer);
    let remedy = if failed.keys().all(needs_peer) {
        Remedy::Inspect
    } else {
        Remedy::Reset
    };
    let mut fault = Fault::new(FaultCode::TestFailed, remedy, reasons.join("; "), clears)
        .with_source(FaultSource::Test)
        .counted(failed);
    fault.since = Some(now.time);
    if let Some(earlier) = earlier {
        fault.since = earlier.since;
        if reasons.is_empty() {
            fault.reason = earlier.reason;
        }
    }
    record.announced.push(fault);
}

fn reason_of(result: &TestResult) -> String {
    let cause = result.reason.as_deref().unwrap_or_default();
    text::printable(&format!("the test {} failed: {cause}", result.test))
}

/// A run that has compared no speed leaves the warning as it is.
fn update_warning(record: &mut Record, results: &[TestResult], now: Moment) {
    if results.iter().any(TestResult::is_speed_judged) {
        record.remove_warning(ProblemCode::Slow);
    }

    let message = results
        .iter()
        .filter_map(|result| result.warning.as_ref())
        .join("; ");
    if !message.is_empty() {
        record.add_warning(ProblemCode::Slow, text::printable(&message), now);
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Figures, TestError, TestLevel};

    use super::*;

    /// Reports these outcomes, and returns the tests that then keep the device out.
    fn after(record: &mut Record, level: TestLevel, outcomes: &[(&str, TestOutcome)]) -> String {
        let results = outcomes.iter().map(|&(test, outcome)| {
            let tested = match outcome {
                TestOutcome::Passed => Ok(Figures::new()),
                TestOutcome::Failed => Err(TestError::Failed("wrong".to_owned())),
                TestOutcome::Skipped => Err(TestError::Skipped("no library".to_owned())),
            };
            TestResult::new("gpu0", test, tested)
        });
        let results = results.collect();
        update_fault(record, &TestReport { level, results }, Moment::now());
        let faults = record.announced.iter();
        faults.flat_map(|fault| fault.counts.keys()).join(" ")
    }

    #[test]
    fn only_a_pass_of_the_same_test_at_the_same_level_ends_a_failure() {
        use TestLevel::{Full, Quick};
        use TestOutcome::{Failed, Passed, Skipped};

        let record = &mut Record::default();
        assert_eq!(after(record, Quick, &[("memory", Skipped)]), "");
        assert_eq!(after(record, Full, &[("memory", Failed)]), "memory");
        assert_eq!(
            after(record, Quick, &[("memory", Passed), ("burn", Failed)]),
            "burn memory"
        );
        assert_eq!(
            after(record, Full, &[("memory", Passed), ("burn", Skipped)]),
            "burn"
        );
        assert_eq!(after(record, Full, &[("burn", Passed)]), "");
        assert_eq!(*record, Record::default());
    }
}
