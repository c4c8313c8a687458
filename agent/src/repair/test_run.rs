//! Runs `devagent test` for a repair, and judges each card by its results.

use std::collections::BTreeSet;
use std::time::Duration;

use devagent_catalog::{Device, TestLevel, text};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::base::failure::{Code, Result};
use crate::base::program;
use crate::config::global::Global;
use crate::protocol::selftest::{TestList, TestOutcome, TestResult, describe};

/// Each test has a deadline of its own. This one is only for the command around them.
const TIMEOUT: Duration = Duration::from_secs(12 * 3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Passed,
    Failed(String),
    /// A test that must pass could not be made this time.
    Incomplete(String),
    /// The node has no test for it.
    NotRun(String),
}

impl Verdict {
    /// `owed` has the tests that the card has failed before.
    pub(super) fn of(
        card: &[&Device],
        results: &[TestResult],
        owed: Option<&BTreeSet<String>>,
    ) -> Self {
        let results = results
            .iter()
            .filter(|result| card.iter().any(|device| device.name == result.device))
            .collect_vec();
        if let Some(failed) = results.iter().find(|it| it.outcome == TestOutcome::Failed) {
            return Self::Failed(format!("it has failed the test {}", failed.test));
        }
        let incomplete = results.iter().find(|it| {
            it.outcome == TestOutcome::Skipped
                && (it.unready || owed.is_some_and(|owed| owed.contains(&it.test)))
        });
        if let Some(skipped) = incomplete {
            let reason = text::printable(skipped.reason.as_deref().unwrap_or_default());
            return Self::Incomplete(format!("the test {} was skipped: {reason}", skipped.test));
        }
        if results.iter().any(|it| it.outcome == TestOutcome::Passed) {
            return Self::Passed;
        }

        // The site's own tests come last, and say most.
        match results
            .iter()
            .rev()
            .find_map(|result| result.reason.as_ref())
        {
            Some(reason) => Self::NotRun(text::printable(reason)),
            None => Self::NotRun("there is no test for it".to_owned()),
        }
    }
}

/// The command tells the agent of its results, so they are in the devices' health when it ends.
pub fn run(global: &Global, names: &[String], level: TestLevel) -> Result<Vec<TestResult>> {
    let mut command = global.own_command();
    command
        .args(["test", "--json", "--level", &level.to_string(), "--"])
        .args(names);
    let output = program::run(&mut command, TIMEOUT)
        .map_err(|error| Code::Failed.because(format!("cannot run the tests: {error}")))?;

    let Ok(TestList { results, .. }) = serde_json::from_slice(&output.stdout) else {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let last_line = text::printable(stderr.lines().last().unwrap_or_default());
        let status = output.status;
        return Err(Code::Failed.because(format!("the tests ended with {status}: {last_line}")));
    };
    for result in results.iter().filter(|result| result.has_output()) {
        let line = describe(std::slice::from_ref(result)).join("; ");
        tracing::info!("{}: {}", result.device, text::printable(&line));
    }
    Ok(results.iter().map(TestResult::without_output).collect())
}
