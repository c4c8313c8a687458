//! One thing that `doctor` has found, and how it is printed.

use devagent_catalog::{Fault, Problem, ProblemCode, text};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::cli::terminal;

/// The column at which the text of a finding starts.
const INDENT: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub(super) enum Level {
    /// Something does not work. The exit status is then 1.
    Error,
    Warning,
    /// Worth knowing, though nothing was found to be wrong. It does not fail `--strict`.
    Note,
}

/// A problem, with how much it matters and the devices that have it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Finding {
    pub(super) level: Level,
    pub(super) devices: Vec<String>,
    pub(super) problem: Problem,
    /// The fault that the problem describes, if it is one.
    pub(super) fault: Option<Fault>,
}

impl Level {
    pub(super) fn of(self, problem: Problem) -> Finding {
        Finding {
            level: self,
            devices: Vec::new(),
            problem,
            fault: None,
        }
    }

    pub(super) fn of_fault(self, problem: Problem, fault: &Fault) -> Finding {
        Finding {
            fault: Some(fault.clone()),
            ..self.of(problem)
        }
    }

    /// A finding about the set-up.
    pub(super) fn finding(self, message: impl ToString, next_step: impl ToString) -> Finding {
        self.of(Problem::new(
            ProblemCode::SetUp,
            message.to_string(),
            next_step.to_string(),
        ))
    }
}

impl Serialize for Finding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("level", &self.level)?;
        object.serialize_entry("devices", &self.devices)?;
        object.serialize_entry("problem", &self.problem.message)?;
        object.serialize_entry("next_step", &self.problem.next_step)?;
        if let Some(fault) = &self.fault {
            object.serialize_entry("code", &fault.code)?;
            object.serialize_entry("remedy", &fault.remedy)?;
        } else if self.problem.code.is_of_warning() {
            object.serialize_entry("code", &self.problem.code)?;
        }
        object.end()
    }
}

impl Finding {
    /// The finding as `doctor` prints it: its level and its problem, the next step, and a blank
    /// line.
    pub(super) fn describe(&self) -> String {
        let names = text::folded(self.devices.iter().map(String::as_str));
        let message = &self.problem.message;
        let problem = if names.is_empty() {
            message.clone()
        } else {
            format!("{names}: {message}")
        };

        // The level gets its style after the wrapping, so that the escape codes take up no columns.
        let level = self.level.to_string();
        let wrapped = terminal::wrapped(&format!("{level:INDENT$}"), INDENT, &problem);
        let style = match self.level {
            Level::Error => terminal::BAD,
            Level::Warning => terminal::DOUBTFUL,
            Level::Note => terminal::BOLD,
        };
        let mut lines = format!("{style}{level}{style:#}{}", &wrapped[level.len()..]);

        // The lines after a next step's first are config to paste, so they keep their breaks.
        for (index, line) in self.problem.next_step.lines().enumerate() {
            let head = if index == 0 {
                "  next:  "
            } else {
                "           "
            };
            lines += &terminal::wrapped(head, INDENT, line);
        }
        lines + "\n"
    }
}
