//! The answers of the sources that are not files: drivers' ioctls and vendors' libraries.
//!
//! A live machine is asked, and its answers are kept for a snapshot. Any other root is a recording,
//! and answers from its `probes.json`. That file has a section for each source, and each family
//! knows the form of its own.

use std::cell::{OnceCell, RefCell};
use std::fmt::Display;
use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::model::problem::Problem;
use crate::root::shape::PROBES_FILE;
use crate::root::{Entry, Root};
use crate::text;

/// The content of `probes.json`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Answers(Map<String, Value>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Answer<T> {
    Failed { error: String },
    Given(T),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum NoAnswer {
    #[error("{0}")]
    Failed(String),
    #[error("its answer in probes.json is garbled")]
    Garbled,
    #[error("this root is a recording without the answer of its ioctl")]
    NotRecorded,
    #[error("its device file is missing")]
    NoFile,
}

impl Answers {
    /// Reads a recording's answers. There are none if it has no `probes.json`.
    fn read(root: &Root) -> io::Result<Self> {
        match root.at(PROBES_FILE).contents() {
            Ok(text) => Ok(Self(serde_json::from_str(&text)?)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(error),
        }
    }

    pub fn set_section(&mut self, section: &str, content: impl Serialize) {
        self.0.insert(section.to_owned(), json!(content));
    }

    pub fn section<T: DeserializeOwned>(&self, section: &str) -> serde_json::Result<Option<T>> {
        self.0.get(section).map_or(Ok(None), Option::deserialize)
    }

    pub fn has_section(&self, section: &str) -> bool {
        self.0.contains_key(section)
    }

    /// One device's answer in a section.
    fn get(&self, section: &str, key: &str) -> Option<&Value> {
        self.0.get(section)?.get(key)
    }

    /// Sets one device's answer in a section.
    pub fn set(&mut self, section: &str, key: &str, answer: impl Serialize) {
        if let Value::Object(answers) = self.0.entry(section).or_insert_with(|| json!({})) {
            answers.insert(key.to_owned(), json!(answer));
        }
    }

    /// Adds the sections of `other`, which replace those of the same name.
    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub fn into_json(mut self) -> Vec<u8> {
        self.set_section("version", 1);
        format!("{:#}\n", Value::Object(self.0)).into_bytes()
    }
}

/// Asks the drivers or a recording on behalf of one scan.
pub(crate) struct Recording<'r> {
    root: &'r Root,
    /// These are read on first use, since most families ask nothing.
    answers: OnceCell<RefCell<Answers>>,
    /// Why the recording could not be read.
    damage: OnceCell<Problem>,
}

impl<'r> Recording<'r> {
    pub fn new(root: &'r Root) -> Self {
        Self {
            root,
            answers: OnceCell::new(),
            damage: OnceCell::new(),
        }
    }

    fn answers(&self) -> &RefCell<Answers> {
        self.answers
            .get_or_init(|| RefCell::new(self.initial_answers()))
    }

    fn initial_answers(&self) -> Answers {
        if self.root.is_live() {
            return Answers::default();
        }

        match Answers::read(self.root) {
            Ok(answers) => answers,
            Err(error) => {
                self.note_damage("probes.json", error);
                Answers::default()
            }
        }
    }

    /// Only the first damage is kept.
    pub fn note_damage(&self, part: &str, error: impl Display) {
        let message = text::printable(&format!("cannot read {part}: {error}")).to_string();
        self.damage
            .get_or_init(|| Problem::note(message, "mend it, or take the snapshot again"));
    }

    pub fn damage(&self) -> Option<Problem> {
        self.damage.get().cloned()
    }

    /// The answers that the scan has asked for or read.
    pub fn into_answers(self) -> Answers {
        match self.answers.into_inner() {
            Some(answers) => answers.into_inner(),
            None => Answers::default(),
        }
    }

    /// A section that is one answer for all of a family's devices.
    pub fn section<T: DeserializeOwned>(&self, section: &str) -> Option<T> {
        match self.answers().borrow().section(section) {
            Ok(content) => content,
            Err(error) => {
                self.note_damage(&format!("the section {section} of probes.json"), error);
                None
            }
        }
    }

    /// One device's answer. On a live machine, `ioctl` gets it from `file`.
    pub fn ask<T: Serialize + DeserializeOwned>(
        &self,
        section: &str,
        key: &str,
        file: &Entry<'_>,
        ioctl: impl FnOnce() -> io::Result<T>,
    ) -> Result<T, NoAnswer> {
        let mut answers = self.answers().borrow_mut();
        if self.root.is_live() {
            let answer = match ioctl() {
                Ok(facts) => Answer::Given(facts),
                Err(error) => Answer::Failed {
                    error: format!("its ioctl failed: {error}"),
                },
            };
            answers.set(section, key, answer);
        }

        let Some(answer) = answers.get(section, key) else {
            if file.exists() {
                return Err(NoAnswer::NotRecorded);
            }
            return Err(NoAnswer::NoFile);
        };
        match Answer::deserialize(answer) {
            Ok(Answer::Given(facts)) => Ok(facts),
            Ok(Answer::Failed { error }) => Err(NoAnswer::Failed(error)),
            Err(_) => Err(NoAnswer::Garbled),
        }
    }
}
