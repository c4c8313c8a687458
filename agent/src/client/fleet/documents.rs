//! Parses one JSON document: a report, the output of `ls --json`, or ansible's record of a command.

use std::collections::HashMap;
use std::sync::Arc;

use devagent_catalog::Inventory;
use devagent_catalog::fleet::{DeviceReport, Report};
use devagent_exporters::{Settings, slurm};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

const MAX_DEVICES: usize = 4096;
/// The newest schema of a report, and of an inventory, that this release can read.
const NEWEST_SCHEMA: u64 = 1;

pub(super) enum Document {
    Report(Report),
    Ansible(AnsibleResult),
}

/// What `ansible --tree` saves, and what ansible prints after `=>`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct AnsibleResult {
    pub stdout: String,
    stderr: String,
    msg: String,
    rc: i64,
    failed: bool,
    unreachable: bool,
}

/// The fields that tell what kind of document this is.
#[derive(Deserialize)]
struct Head {
    schema: Option<u64>,
    changed: Option<IgnoredAny>,
    msg: Option<IgnoredAny>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Unreadable {
    #[error("it is cut short")]
    Truncated,
    #[error("it is from a newer release, with schema {0}")]
    Newer(u64),
    #[error("it is damaged ({0})")]
    Damaged(#[from] serde_json::Error),
    #[error("it is JSON, but not a report")]
    NotAReport,
    #[error("it has more than {MAX_DEVICES} devices")]
    TooLarge,
}

#[derive(Default)]
pub(super) struct Parser {
    /// The devices so far, by their JSON. Like nodes have equal devices, so each distinct device is
    /// parsed and kept only once.
    devices: HashMap<String, Arc<DeviceReport>>,
}

impl AnsibleResult {
    pub fn has_failed(&self) -> bool {
        self.rc != 0 || self.failed || self.unreachable
    }

    /// The text that explains why there is no report, if there is none.
    pub fn error_text(&self) -> &str {
        if self.stderr.trim().is_empty() {
            &self.msg
        } else {
            &self.stderr
        }
    }
}

impl Parser {
    /// Returns the document with which `text` starts, and the text after it.
    pub fn parse<'a>(&mut self, text: &'a str) -> Result<(Document, &'a str), Unreadable> {
        let Ok((report, rest)) = first_value::<Report<&RawValue>>(text) else {
            return self.parse_other(text);
        };
        check_schema(report.schema.into())?;
        if report.devices.len().max(report.cabling.cables.len()) > MAX_DEVICES {
            return Err(Unreadable::TooLarge);
        }

        let report = report.try_map(|device| self.intern(device.get()))?;
        Ok((Document::Report(report), rest))
    }

    /// Parses a document that is not a report of this release, or finds out what is wrong with it.
    fn parse_other<'a>(&mut self, text: &'a str) -> Result<(Document, &'a str), Unreadable> {
        let (head, rest) = first_value::<Head>(text)?;

        if let Some(schema) = head.schema {
            check_schema(schema)?;
            let (inventory, _) = first_value::<Inventory>(text)?;
            return Ok((Document::Report(self.report_of(&inventory)?), rest));
        }
        if head.changed.is_some() || head.msg.is_some() {
            let (result, _) = first_value::<AnsibleResult>(text)?;
            return Ok((Document::Ansible(result), rest));
        }
        Err(Unreadable::NotAReport)
    }

    pub fn report_of(&mut self, inventory: &Inventory) -> Result<Report, Unreadable> {
        if inventory.devices.len() > MAX_DEVICES {
            return Err(Unreadable::TooLarge);
        }

        let mut report = Report::of(inventory).try_map(|device| {
            let json = serde_json::to_string(&device)?;
            self.intern(&json)
        })?;
        report.slurm = Some(Arc::new(slurm::definition(inventory, &Settings::default())));
        Ok(report)
    }

    fn intern(&mut self, json: &str) -> serde_json::Result<Arc<DeviceReport>> {
        if let Some(known) = self.devices.get(json) {
            return Ok(known.clone());
        }

        let device: Arc<DeviceReport> = serde_json::from_str(json)?;
        self.devices.insert(json.to_owned(), device.clone());
        Ok(device)
    }
}

fn check_schema(schema: u64) -> Result<(), Unreadable> {
    if schema > NEWEST_SCHEMA {
        return Err(Unreadable::Newer(schema));
    }
    Ok(())
}

/// Returns the value with which `text` starts, and the text after it.
fn first_value<'a, T: Deserialize<'a>>(text: &'a str) -> Result<(T, &'a str), Unreadable> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    match values.next() {
        Some(Ok(value)) => Ok((value, &text[values.byte_offset()..])),
        Some(Err(error)) if !error.is_eof() => Err(Unreadable::Damaged(error)),
        Some(Err(_)) | None => Err(Unreadable::Truncated),
    }
}
