//! `test --json` and `/v1/devices/{id}/tests`: what the self-tests have found.

use bytesize::ByteSize;
use devagent_catalog::{Figures, RATED_SPEED, SPEED, TestError, TestLevel, Tested};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The figure that has the middle speed of the like devices which were tested beside one.
pub const LIKE_SPEED: &str = "like_devices_gb_per_second";
/// In a reason, this comes before a line that a site's test has printed.
pub const BEFORE_OUTPUT: &str = "; it printed: ";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TestList {
    pub schema: u32,
    pub results: Vec<TestResult>,
}

/// All of one device's results from one run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TestReport {
    pub level: TestLevel,
    pub results: Vec<TestResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TestResult {
    /// The device's name.
    pub device: String,
    pub test: String,
    pub outcome: TestOutcome,
    /// Why it failed or was skipped.
    pub reason: Option<String>,
    #[schema(value_type = std::collections::HashMap<String, f64>)]
    pub figures: Figures,
    /// It passed, but the device is slow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// It was skipped because the device was in use or could not be reached.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unready: bool,
}

/// The one that says most about a device comes last.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TestOutcome {
    Skipped,
    Passed,
    Failed,
}

impl TestReport {
    /// `quick; passed: memory 79.1 GiB, compute 132 SMs`
    pub fn summary(&self) -> String {
        format!("{}; {}", self.level, describe(&self.results).join("; "))
    }
}

impl TestOutcome {
    pub fn of_all(results: &[TestResult]) -> Self {
        let outcomes = results.iter().map(|result| result.outcome);
        outcomes.max().unwrap_or(Self::Skipped)
    }
}

impl TestResult {
    pub fn new(device: &str, test: impl ToString, tested: Tested) -> Self {
        let unready = matches!(tested, Err(TestError::Unready(_)));
        let (outcome, reason, figures) = match tested {
            Ok(figures) => (TestOutcome::Passed, None, figures),
            Err(TestError::Failed(reason)) => (TestOutcome::Failed, Some(reason), Figures::new()),
            Err(TestError::Skipped(reason) | TestError::Unready(reason)) => {
                (TestOutcome::Skipped, Some(reason), Figures::new())
            }
        };
        Self {
            device: device.to_owned(),
            test: test.to_string(),
            outcome,
            reason,
            figures,
            warning: None,
            unready,
        }
    }

    pub fn has_output(&self) -> bool {
        let reason = self.reason.as_deref();
        reason.is_some_and(|reason| reason.contains(BEFORE_OUTPUT))
    }

    /// What may go into a fault, the history and a ticket. A program's line can name a user.
    pub fn without_output(&self) -> Self {
        let reason = self.reason.as_deref();
        let own_words = reason.and_then(|reason| reason.split(BEFORE_OUTPUT).next());
        Self {
            reason: own_words.map(str::to_owned),
            ..self.clone()
        }
    }

    pub fn speed(&self) -> Option<f64> {
        self.figures.get(SPEED).copied()
    }

    /// Whether its speed has been compared with anything.
    pub fn is_speed_judged(&self) -> bool {
        self.figures.contains_key(RATED_SPEED) || self.figures.contains_key(LIKE_SPEED)
    }

    /// `host-copy 52 GB/s`
    fn with_main_figure(&self) -> String {
        let test = &self.test;
        if let Some(speed) = self.speed() {
            return format!("{test} {}", describe_speed(speed));
        }
        if let Some(bytes) = self.figures.get("tested_bytes") {
            #[expect(clippy::cast_possible_truncation, reason = "it is a whole number")]
            return format!("{test} {:.1}", ByteSize::b(*bytes as u64).display().iec());
        }
        match self.figures.get("sms") {
            Some(sms) => format!("{test} {sms} SMs"),
            None => test.clone(),
        }
    }
}

pub fn describe_speed(gb_per_second: f64) -> String {
    let decimals = if gb_per_second < 1.0 {
        2
    } else {
        usize::from(gb_per_second < 100.0)
    };
    format!("{gb_per_second:.decimals$} GB/s")
}

/// One device's results in a few sentences: the failures, the warnings, the passes, and then what
/// was skipped.
pub fn describe(results: &[TestResult]) -> Vec<String> {
    let mut lines = with_reasons(results, TestOutcome::Failed);
    for result in results {
        if let Some(warning) = &result.warning {
            lines.push(format!("slow: {warning}"));
        }
    }

    let passed = results
        .iter()
        .filter(|result| result.outcome == TestOutcome::Passed)
        .map(TestResult::with_main_figure)
        .join(", ");
    if !passed.is_empty() {
        lines.push(format!("passed: {passed}"));
    }

    lines.extend(with_reasons(results, TestOutcome::Skipped));
    lines
}

/// A line for each reason that the tests with this outcome give.
fn with_reasons(results: &[TestResult], outcome: TestOutcome) -> Vec<String> {
    let matching = results.iter().filter(|result| result.outcome == outcome);
    let mut lines = Vec::new();
    for reason in matching.clone().map(|result| &result.reason).unique() {
        let tests = matching
            .clone()
            .filter(|result| result.reason == *reason)
            .map(|result| &result.test)
            .join(", ");
        let reason = reason.as_deref().unwrap_or("no reason was given");
        lines.push(format!("{outcome} {tests}: {reason}"));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_comes_first_and_one_reason_is_given_once() {
        let skipped = || Err(TestError::Skipped("it has failed".to_owned()));
        let results = [
            ("bandwidth", Ok([(SPEED.to_owned(), 2950.4)].into())),
            ("burn", Err(TestError::Failed("exit status: 3".to_owned()))),
            ("a", skipped()),
            ("b", skipped()),
        ]
        .map(|(test, tested)| TestResult::new("gpu0", test, tested));
        assert_eq!(
            describe(&results),
            [
                "failed burn: exit status: 3",
                "passed: bandwidth 2950 GB/s",
                "skipped a, b: it has failed"
            ]
        );
        assert_eq!(TestOutcome::of_all(&results), TestOutcome::Failed);
        assert_eq!(TestOutcome::of_all(&results[2..]), TestOutcome::Skipped);
    }
}
