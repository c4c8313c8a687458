//! What has happened. Every part of the agent tells of its changes in these terms, and the log, the history, the API's
//! clients and the kubelet's side all follow them.

use std::sync::Arc;
use std::time::SystemTime;

use devagent_catalog::{DeviceId, Fault, HealthState, Holder, Inventory, Problem, text};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::protocol::history::{Actor, EndCause, RecordKind};
use crate::protocol::usage::Interval;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A new inventory has been published.
    DevicesChanged {
        inventory: Arc<Inventory>,
        /// A probe has yet to answer, so devices may be listed that will turn out to be others.
        is_settling: bool,
    },
    /// The leases or the queue have changed.
    LedgerChanged,
    /// The ledger now grants by the newest inventory.
    LedgerFollowed,
    /// A round of readings has been taken.
    Sampled(Interval),
    LeaseBegan(LeaseFacts),
    LeaseEnded(LeaseFacts, EndCause),
    /// `was` is `None` for a device that has never been other than healthy.
    HealthChanged {
        device: DeviceId,
        name: String,
        was: Option<HealthState>,
        change: HealthChange,
    },
    /// The kind is `cordoned`, `uncordoned` or `forgotten`.
    OperatorActed {
        kind: RecordKind,
        device: DeviceId,
        name: String,
        reason: Option<String>,
        by: Option<Actor>,
    },
    /// An error that a driver has announced, and that does not change the devices' health.
    Reported {
        devices: Vec<DeviceId>,
        fault: Fault,
    },
    /// A device has a warning that it did not have.
    Degraded {
        device: DeviceId,
        name: String,
        warning: Problem,
    },
    /// The process's `trespass_on` names the lease.
    Trespass {
        device: DeviceId,
        name: String,
        process: Holder,
    },
}

/// A device's new health. The tracker keeps each device's last ones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Transition)]
pub struct HealthChange {
    #[schema(value_type = String, format = DateTime)]
    #[serde(with = "humantime_serde")]
    pub time: SystemTime,
    pub state: HealthState,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LeaseFacts {
    pub holder: Holder,
    pub devices: Vec<DeviceId>,
    pub request: String,
    /// It was only kept for a rank, so nobody has used it.
    pub is_reservation: bool,
}

/// `alice`, or `uid 1000` for a user who has no name.
pub fn user_of(holder: &Holder) -> Option<String> {
    holder.user.clone().or_else(|| holder.uid.map(|uid| format!("uid {uid}")))
}

/// `pid 77 (python) of alice uses it, though lease 1f… of another user has it`
pub fn trespass(process: &Holder) -> Option<String> {
    let command = process.command.as_ref().map(|command| format!(" ({command})")).unwrap_or_default();
    let lease = process.trespass_on.as_ref()?;
    Some(format!(
        "trespass: pid {}{command} of {} uses it, though another user's lease {lease} has it",
        process.id,
        user_of(process).unwrap_or_else(|| "another user".to_owned())
    ))
}

impl Event {
    pub fn new_warnings(before: &Inventory, now: &Inventory) -> Vec<Self> {
        let warnings =
            now.devices.iter().flat_map(|device| device.warnings.iter().map(move |warning| (device, warning)));
        let new = warnings.filter(|(device, warning)| {
            before.device(&device.id).is_none_or(|old| old.warnings.iter().all(|other| other.code != warning.code))
        });
        new.map(|(device, warning)| Self::Degraded {
            device: device.id.clone(),
            name: device.name.clone(),
            warning: warning.clone(),
        })
        .collect()
    }

    pub fn log(&self) {
        let line = match self {
            Self::DevicesChanged { .. }
            | Self::LedgerChanged
            | Self::LedgerFollowed
            | Self::Sampled(_)
            | Self::LeaseBegan(_)
            | Self::Reported { .. } => return,
            Self::LeaseEnded(LeaseFacts { holder, request, .. }, cause) => {
                format!(
                    "lease {} of uid {} for {request} has ended: {cause}",
                    holder.id,
                    holder.uid.unwrap_or_default()
                )
            }
            Self::HealthChanged { name, change, .. } => match &change.reason {
                Some(reason) => format!("{name} is {}: {reason}", change.state),
                None => format!("{name} is {}", change.state),
            },
            Self::Degraded { name, warning, .. } => format!("{name} is degraded: {}", warning.message),
            Self::OperatorActed { kind, name, by: None, .. } => format!("{name} was {kind} through its Node"),
            Self::OperatorActed { kind, name, by: Some(by), .. } => format!("{name} was {kind} by uid {}", by.uid),
            Self::Trespass { name, process, .. } => {
                return tracing::warn!("{name}: {}", text::printable(&trespass(process).unwrap_or_default()));
            }
        };
        tracing::info!("{}", text::printable(&line));
    }
}
