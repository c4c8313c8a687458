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
    /// A grant's devices, or else the selected devices of the node, including unhealthy ones.
    pub held: Vec<Held<'a>>,
    /// All of the reader's devices, in the order in which its runtimes number them.
    pub numbering: &'a [&'a Device],
    /// The name of the grant, if the devices are a grant's.
    pub grant: Option<&'a str>,
    /// The devices that the reader cannot open.
    pub hidden: &'a [DeviceId],
    /// How the reader wants its variables written.
    pub preferences: &'a Preferences,
}

/// What one export may vary. A format ignores what it has no use for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    /// The name to use in place of the host name.
    pub node_name: Option<String>,
    /// Starts each `gres` line with `NodeName=`.
    pub prefix: bool,
    /// The most CTest slots that a device may have.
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
    /// For Slurm's formats, if an installed gres.conf may have other types for these devices.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier_types: Option<EarlierTypes>,
    /// For `slurm-dynamic`, the value of `Topology=`. The text lacks it, since only Slurm 25.05 and
    /// later take it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topology: Option<String>,
}

/// An export with the types that earlier releases gave to Radeons and vGPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EarlierTypes {
    /// The types that a new gres.conf replaces.
    pub(crate) types: Vec<String>,
    /// The types that only a new gres.conf has.
    pub(crate) new_types: Vec<String>,
    pub(crate) text: String,
    pub(crate) other_forms: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RenderError(pub(crate) String);

/// The inputs of one rendering, and the warnings that it has raised so far.
pub(crate) struct RenderContext<'a> {
    pub subject: &'a Subject<'a>,
    pub settings: &'a Settings,
    pub options: &'a Options,
    pub warnings: Vec<String>,
}

impl<'a> Subject<'a> {
    /// The devices of `held`.
    pub(crate) fn devices(&self) -> impl Iterator<Item = &'a Device> {
        self.held.iter().map(|held| held.device)
    }
}

impl Output {
    pub(crate) fn new(body: Body, warnings: Vec<String>) -> Self {
        Self {
            body,
            warnings,
            other_forms: Vec::new(),
            earlier_types: None,
            topology: None,
        }
    }

    pub(crate) fn text(text: String) -> Self {
        Self::new(Body::Text(text), Vec::new())
    }
}

impl Body {
    /// The text, or the texts of a folder's files one after the other.
    pub fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Folder(files) => files.into_values().flatten().collect(),
        }
    }
}

impl<'a> RenderContext<'a> {
    pub fn new(subject: &'a Subject<'a>, settings: &'a Settings, options: &'a Options) -> Self {
        Self {
            subject,
            settings,
            options,
            warnings: Vec::new(),
        }
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    /// All devices of a grant, or else the selected devices that are usable. Each device that is
    /// left out gets a warning, unless it is set aside.
    pub fn usable(&mut self) -> Vec<Held<'a>> {
        let subject = self.subject;
        if subject.held.is_empty() {
            self.warn("there are no devices to export");
        }

        let mut usable = Vec::new();
        for held in &subject.held {
            if subject.grant.is_some() || held.device.usable() {
                usable.push(held.clone());
            } else if !held.device.is_set_aside() {
                self.warn_unusable(held.device);
            }
        }
        usable
    }

    /// Like [`Self::usable`], for one job that uses all of the devices at once. It warns if their
    /// runtime would reject the set. A grant had that warning when it was made.
    pub fn usable_together(&mut self) -> Vec<Held<'a>> {
        let held = self.usable();
        if self.subject.grant.is_none()
            && let Some(rule) = place::broken_rule(&held)
        {
            self.warn(rule);
        }
        held
    }

    /// Like [`Self::usable_together`], for a consumer that only counts devices and could give any
    /// of them for any other.
    pub fn usable_by_count(&mut self) -> Vec<Held<'a>> {
        let mut held = self.usable_together();
        held.retain(|held| !self.leave_out_if_lesser(held.device));
        held
    }

    /// Returns true, and warns, if the device is a lesser one beside a real card of the same owner.
    /// Nothing is left out of a grant.
    pub fn leave_out_if_lesser(&mut self, device: &Device) -> bool {
        let subject = self.subject;
        let same_owner = subject
            .devices()
            .filter(|other| other.policy.owner == device.policy.owner);
        if subject.grant.is_some() || !device.is_passed_over(same_owner) {
            return false;
        }

        if !device.is_set_aside()
            && let Some(form) = device.form_noun()
        {
            self.warn_left_out(device, &format!("no {form} stands in for a real card"));
        }
        true
    }

    /// The usable accelerators that a scheduler of the caller's own may hand out.
    pub fn schedulable(&mut self) -> Vec<&'a Device> {
        let usable = self.usable();
        self.schedulable_among(usable.into_iter().map(|held| held.device))
    }

    /// Those of `devices` that such a scheduler may hand out. Each other accelerator gets a
    /// warning.
    pub fn schedulable_among(
        &mut self,
        devices: impl Iterator<Item = &'a Device>,
    ) -> Vec<&'a Device> {
        let mut candidates = Vec::new();
        for device in devices.filter(|device| !device.is_nic()) {
            match device.policy.owner {
                Owner::Local | Owner::Slurm => candidates.push(device),
                owner => self.warn_left_out(device, &format!("its owner is {owner}")),
            }
        }
        candidates.retain(|device| !self.leave_out_if_lesser(device));

        let subject = self.subject;
        let mut schedulable = Vec::new();
        for device in candidates {
            if subject.grant.is_none() && device.is_partition_beside_card(subject.devices()) {
                self.warn_left_out(device, "no partition stands in for a whole card");
            } else {
                schedulable.push(device);
            }
        }
        schedulable
    }

    /// Warns that a device is left out because of its health.
    pub fn warn_unusable(&mut self, device: &Device) {
        let health = device.health();
        match &health.reason {
            Some(reason) => self.warn_left_out(device, reason),
            None => self.warn_left_out(device, &health.state.to_string()),
        }
    }

    fn warn_left_out(&mut self, device: &Device, reason: &str) {
        self.warn(format!("{} is left out: {reason}", device.name));
    }

    /// The name from the options, or else the host's name up to its first dot, as Slurm and Flux
    /// use it.
    pub fn node_name(&self) -> Result<&'a str, RenderError> {
        let name = match (
            &self.options.node_name,
            &self.subject.inventory.node.hostname,
        ) {
            (Some(name), _) => name.as_str(),
            (None, Some(host)) => host.split('.').next().unwrap_or_default(),
            (None, None) => {
                return Err(RenderError(
                    "the host name is unknown; pass --node-name".to_owned(),
                ));
            }
        };

        if name.is_empty()
            || !name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        {
            return Err(RenderError(format!(
                "{name:?} cannot be a node's name; pass another with --node-name"
            )));
        }
        Ok(name)
    }
}
