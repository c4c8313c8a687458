//! What has happened. Every part of the agent reports its changes as these events.

use std::sync::Arc;
use std::time::SystemTime;

use devagent_catalog::{Device, DeviceId, Fault, HealthState, Holder, Inventory, Problem, text};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::protocol::history::{Actor, EndCause, RecordKind};
use crate::protocol::usage::Interval;

/// Starts every description of a trespass, also in the stored history.
pub const TRESPASS_PREFIX: &str = "trespass: ";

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
    LedgerCaughtUp,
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
    FaultReported {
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
    /// The lease was only kept for a rank, so nobody has used it.
    pub is_reservation: bool,
}

/// A holder's user, as in `alice`, or as in `uid 1000` for a user who has no name.
pub fn user_of(holder: &Holder) -> Option<String> {
    if let Some(name) = &holder.user {
        return Some(name.clone());
    }
    holder.uid.map(|uid| format!("uid {uid}"))
}

/// Describes a process's use of a device that another user has leased. `None` if the process does
/// not trespass.
pub fn trespass(process: &Holder) -> Option<String> {
    let lease = process.trespass_on.as_ref()?;
    let subject = match &process.command {
        Some(command) => format!("pid {} ({command})", process.id),
        None => format!("pid {}", process.id),
    };
    let user = user_of(process).unwrap_or_else(|| "another user".to_owned());
    Some(format!(
        "{TRESPASS_PREFIX}{subject} of {user} uses it, though another user's lease {lease} has it"
    ))
}

impl Event {
    /// An event for each warning that a device has `now` and did not have `before`.
    pub fn new_warnings(before: &Inventory, now: &Inventory) -> Vec<Self> {
        let mut events = Vec::new();
        for device in &now.devices {
            for warning in &device.warnings {
                if !had_warning(before, device, warning) {
                    events.push(Self::Degraded {
                        device: device.id.clone(),
                        name: device.name.clone(),
                        warning: warning.clone(),
                    });
                }
            }
        }
        events
    }

    pub fn log(&self) {
        let line = match self {
            Self::DevicesChanged { .. }
            | Self::LedgerChanged
            | Self::LedgerCaughtUp
            | Self::Sampled(_)
            | Self::LeaseBegan(_)
            | Self::FaultReported { .. } => return,
            Self::LeaseEnded(
                LeaseFacts {
                    holder, request, ..
                },
                cause,
            ) => {
                let lease = &holder.id;
                let uid = holder.uid.unwrap_or_default();
                format!("lease {lease} of uid {uid} for {request} has ended: {cause}")
            }
            Self::HealthChanged { name, change, .. } => match &change.reason {
                Some(reason) => format!("{name} is {}: {reason}", change.state),
                None => format!("{name} is {}", change.state),
            },
            Self::Degraded { name, warning, .. } => {
                format!("{name} is degraded: {}", warning.message)
            }
            Self::OperatorActed { kind, name, by, .. } => match by {
                Some(actor) => format!("{name} was {kind} by uid {}", actor.uid),
                None => format!("{name} was {kind} through its Node"),
            },
            Self::Trespass { name, process, .. } => {
                let description = trespass(process).unwrap_or_default();
                tracing::warn!("{name}: {}", text::printable(&description));
                return;
            }
        };
        tracing::info!("{}", text::printable(&line));
    }
}

fn had_warning(before: &Inventory, device: &Device, warning: &Problem) -> bool {
    let Some(earlier) = before.device(&device.id) else {
        return false;
    };
    earlier
        .warnings
        .iter()
        .any(|other| other.code == warning.code)
}
