//! What goes into a format and what comes out of it.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use devagent_catalog::{Device, DeviceId, Held, Inventory, Owner, Preferences, place};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::settings::Settings;
use crate::settings::kubernetes::Allocatable;

/// What is to be rendered.
#[derive(Clone, Debug)]
pub struct Subject<'a> {
    pub inventory: &'a Inventory,
    /// A grant's devices, or those of the node that were selected, sick ones included.
    pub held: Vec<Held<'a>>,
    /// All of the reader's devices, in the order in which its runtimes number them.
    pub numbering: &'a [&'a Device],
    /// The name of the grant, if it is one.
    pub grant: Option<&'a str>,
    /// The devices that the reader cannot open.
    pub hidden: &'a [DeviceId],
    /// How the reader wants its variables written.
    pub preferences: &'a Preferences,
}

/// What one export may vary. A format ignores what it has no use for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// In place of the host name.
    pub node_name: Option<String>,
    /// Starts each `gres` line with `NodeName=`.
    pub prefix: bool,
    pub slots: Option<NonZeroU32>,
    /// The Compose service.
    pub service: Option<String>,
    pub allocatable: Option<Allocatable>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Body {
    Text(String),
    /// Files by name. `None` is one that must no longer exist.
    Folder(BTreeMap<String, Option<String>>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Output {
    pub body: Body,
    pub warnings: Vec<String>,
    /// For `gres`, the same devices in each other form that an existing file may have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_forms: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RenderError(pub(crate) String);

/// One rendering under way.
pub(crate) struct RenderContext<'a> {
    pub subject: &'a Subject<'a>,
    pub settings: &'a Settings,
    pub options: &'a Options,
    pub warnings: Vec<String>,
}

impl Output {
    pub(crate) fn new(body: Body, warnings: Vec<String>) -> Self {
        Self { body, warnings, other_forms: Vec::new() }
    }
}

impl Body {
    /// The text, or each file's after the other.
    pub fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Folder(files) => files.into_values().flatten().collect(),
        }
    }
}

impl<'a> RenderContext<'a> {
    /// All of a grant, or the usable ones of the node's devices, with a warning for each that is left out.
    pub fn usable(&mut self) -> Vec<Held<'a>> {
        let subject = self.subject;
        let (kept, left): (Vec<_>, Vec<_>) =
            subject.held.iter().cloned().partition(|held| subject.grant.is_some() || held.device.usable());
        for held in left.iter().filter(|held| !held.device.is_set_aside()) {
            self.leave_out(held.device);
        }
        if subject.held.is_empty() {
            self.warnings.push("there are no devices to export".to_owned());
        }
        kept
    }

    /// The same for one job to use at once. A grant has had its warning.
    pub fn usable_together(&mut self) -> Vec<Held<'a>> {
        let held = self.usable();
        self.warnings.extend(place::broken_rule(&held).filter(|_| self.subject.grant.is_none()));
        held
    }

    /// The same for a consumer that only counts devices, and could give any of them for any other.
    pub fn usable_by_count(&mut self) -> Vec<Held<'a>> {
        let mut held = self.usable_together();
        held.retain(|held| !self.passes_over(held.device));
        held
    }

    /// Whether the device is a lesser one beside a real card of the same owner, in which case it gets a warning.
    pub fn passes_over(&mut self, device: &Device) -> bool {
        let others =
            self.subject.held.iter().map(|held| held.device).filter(|other| other.policy.owner == device.policy.owner);
        let is_passed_over = self.subject.grant.is_none() && device.is_passed_over(others);
        if let Some(form) = device.form_noun().filter(|_| is_passed_over && !device.is_set_aside()) {
            self.warnings.push(format!("{} is left out: no {form} stands in for a real card", device.name));
        }
        is_passed_over
    }

    /// The usable accelerators that a scheduler of the caller's own may hand out.
    pub fn schedulable(&mut self) -> Vec<&'a Device> {
        let usable = self.usable();
        self.schedulable_among(usable.into_iter().map(|held| held.device))
    }

    pub fn schedulable_among(&mut self, devices: impl Iterator<Item = &'a Device>) -> Vec<&'a Device> {
        let devices = devices.filter(|device| !device.is_nic());
        let (mut own, others): (Vec<_>, Vec<_>) =
            devices.partition(|device| matches!(device.policy.owner, Owner::Local | Owner::Slurm));
        self.warnings.extend(
            others.iter().map(|device| format!("{} is left out: its owner is {}", device.name, device.policy.owner)),
        );
        own.retain(|device| !self.passes_over(device));
        let subject = self.subject;
        let is_slice = |device: &Device| {
            subject.grant.is_none() && device.is_partition_beside_card(subject.held.iter().map(|held| held.device))
        };
        let slices = own.extract_if(.., |device| is_slice(device));
        self.warnings.extend(
            slices.map(|device| format!("{} is left out: no partition stands in for a whole card", device.name)),
        );
        own
    }

    pub fn leave_out(&mut self, device: &Device) {
        let health = device.health();
        self.warnings.push(format!(
            "{} is left out: {}",
            device.name,
            health.reason.as_ref().unwrap_or(&health.state.to_string())
        ));
    }

    /// The host's name up to its first dot, as Slurm and Flux use it.
    pub fn node_name(&self) -> Result<&'a str, RenderError> {
        let host = || self.subject.inventory.node.hostname.as_deref()?.split('.').next();
        let name = self.options.node_name.as_deref().or_else(host);
        let name = name.ok_or_else(|| RenderError("the host name is unknown; pass --node-name".to_owned()))?;
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            return Err(RenderError(format!("{name:?} cannot be a node's name; pass another with --node-name")));
        }
        Ok(name)
    }
}
