//! One thing that `doctor` has found, and how it is printed.

use devagent_catalog::{Problem, ProblemCode, text};
use itertools::Itertools;
use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};

use crate::cli::terminal;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(super) enum Level {
    /// Something does not work. The exit status is then 1.
    Error,
    Warning,
}

/// A problem, with how much it matters and the devices that have it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Finding {
    pub(super) level: Level,
    pub(super) devices: Vec<String>,
    pub(super) problem: Problem,
}

impl Level {
    pub(super) fn of(self, problem: Problem) -> Finding {
        Finding { level: self, devices: Vec::new(), problem }
    }

    /// A finding about the set-up.
    pub(super) fn finding(self, message: impl ToString, next_step: impl ToString) -> Finding {
        self.of(Problem::new(ProblemCode::SetUp, message.to_string(), next_step.to_string()))
    }
}

impl Serialize for Finding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_struct("Finding", 4)?;
        object.serialize_field("level", &self.level)?;
        object.serialize_field("devices", &self.devices)?;
        object.serialize_field("problem", &self.problem.message)?;
        object.serialize_field("next_step", &self.problem.next_step)?;
        object.end()
    }
}

/// The lines after a next step's first are config to paste, and keep their breaks.
pub(super) fn describe(finding: &Finding) -> String {
    let style = if finding.level == Level::Error { terminal::BAD } else { terminal::DOUBTFUL };
    let subject = Some(text::folded(finding.devices.iter().map(String::as_str))).filter(|names| !names.is_empty());
    let level = finding.level.to_string();
    let problem = terminal::wrapped(
        &format!("{level:9}"),
        9,
        &subject.into_iter().chain([finding.problem.message.clone()]).join(": "),
    );
    let steps = finding
        .problem
        .next_step
        .lines()
        .enumerate()
        .map(|(at, line)| terminal::wrapped(if at == 0 { "  next:  " } else { "           " }, 9, line));
    format!("{style}{level}{style:#}{}{}\n", &problem[level.len()..], steps.format(""))
}
