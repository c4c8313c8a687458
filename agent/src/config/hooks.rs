//! `[[hooks]]`: the site's programs that are run on events.

use std::path::PathBuf;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::config::period::Period;
use crate::protocol::history::RecordKind;

/// Each hook runs once at a time, so this also bounds how many run.
const MAX_HOOKS: usize = 32;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hook {
    #[serde(deserialize_with = "deserialize_kinds")]
    pub on: Vec<RecordKind>,
    pub run: CommandLine,
    #[serde(default = "default_timeout")]
    pub timeout: Period,
}

/// A program and its arguments, which no shell reads.
#[derive(Clone, Debug, PartialEq)]
pub struct CommandLine {
    pub program: PathBuf,
    pub arguments: Vec<String>,
}

impl Hook {
    /// `hook 1 (/usr/local/bin/page)`, for the entry at this index. Any user may read the name, so
    /// it leaves out the arguments, which may hold a token.
    pub fn name(&self, index: usize) -> String {
        format!("hook {} ({})", index + 1, self.run.program.display())
    }
}

fn default_timeout() -> Period {
    Period(DEFAULT_TIMEOUT)
}

impl<'de> Deserialize<'de> for CommandLine {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let words = deserialize_words(
            deserializer,
            "run must list a program and its arguments, as in [\"/usr/local/bin/page\", \"gpus\"]; \
             no shell splits it",
        )?;
        if words.iter().any(|word| word.contains('\0')) {
            return Err(D::Error::custom("run cannot have a NUL character"));
        }

        let program = PathBuf::from(&words[0]);
        if !program.is_absolute() {
            return Err(D::Error::custom(format!(
                "run must start with a program's absolute path, not {program:?}"
            )));
        }
        Ok(Self {
            program,
            arguments: words[1..].to_vec(),
        })
    }
}

fn deserialize_kinds<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<RecordKind>, D::Error> {
    let words = deserialize_words(
        deserializer,
        "on must list types of events, as in [\"fault\", \"recovered\"]",
    )?;
    words
        .iter()
        .map(|word| RecordKind::parse(word).map_err(D::Error::custom))
        .collect()
}

/// Reads a list of one or more strings. `usage` is the error for anything else.
fn deserialize_words<'de, D: Deserializer<'de>>(
    deserializer: D,
    usage: &str,
) -> Result<Vec<String>, D::Error> {
    match Vec::<String>::deserialize(deserializer) {
        Ok(words) if !words.is_empty() => Ok(words),
        Ok(_) | Err(_) => Err(D::Error::custom(usage)),
    }
}

pub(super) fn deserialize_hooks<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Hook>, D::Error> {
    let hooks = Vec::<Hook>::deserialize(deserializer)?;
    if hooks.len() > MAX_HOOKS {
        return Err(D::Error::custom(format!(
            "there may be {MAX_HOOKS} hooks, not {}",
            hooks.len()
        )));
    }
    Ok(hooks)
}
