//! What has happened. Every part of the agent reports its changes as these events.

use std::sync::Arc;
use std::time::SystemTime;

use devagent_catalog::{
    Announcement, Device, DeviceId, Fault, HealthState, Holder, HolderKind, Inventory, Problem,
    text,
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::protocol::history::{Actor, EndCause, RecordKind};
use crate::protocol::repairs::{Outcome, RepairEntry};
use crate::protocol::selftest::TestReport;
use crate::protocol::usage::Interval;

/// Starts every description of a trespass, also in the stored history.
pub const TRESPASS_PREFIX: &str = "trespass: ";
const MAX_LOGGED_HOLDERS: usize = 8;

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
    /// A device that has no fault is in another state, or in the same for another reason.
    HealthChanged {
        name: String,
        change: HealthChange,
    },
    /// A device has a fault that it did not have. `holders` were using it.
    FaultBegan {
        device: NamedDevice,
        fault: Fault,
        holders: Vec<Holder>,
    },
    /// A device's last fault has ended.
    Recovered(NamedDevice),
    /// The kind is `cordoned`, `uncordoned` or `forgotten`.
    OperatorActed {
        kind: RecordKind,
        device: DeviceId,
        name: String,
        reason: Option<String>,
        by: Option<Actor>,
    },
    /// An operator, or the agent, has tested a device.
    Tested {
        device: NamedDevice,
        report: TestReport,
        by: Actor,
    },
    /// A reset or a reboot is about to be made, or a repair has ended.
    Repair {
        device: NamedDevice,
        entry: RepairEntry,
        by: Option<Actor>,
    },
    /// An error that a driver has announced, and that does not change the devices' health.
    Notice {
        devices: Vec<DeviceId>,
        announcement: Announcement,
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

/// What a device and its card were called at the time of an event.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedDevice {
    pub id: DeviceId,
    pub name: String,
    pub serial: Option<String>,
    pub uuid: Option<String>,
}

impl NamedDevice {
    pub fn of(device: &Device) -> Self {
        Self {
            id: device.id.clone(),
            name: device.name.clone(),
            serial: device.serial.clone(),
            uuid: device.uuid.clone(),
        }
    }
}

/// A fault after the state that it stands for, as in `unhealthy: XID 79`.
pub fn describe(fault: &Fault) -> String {
    format!("{}: {}", HealthState::of_fault(&fault.code), fault.reason)
}

/// The log's line for a new fault.
fn fault_line(device: &NamedDevice, fault: &Fault, holders: &[Holder]) -> String {
    let mut line = format!(
        "{} is {} ({}; remedy: {})",
        device.name,
        describe(fault),
        fault.code,
        fault.remedy
    );
    if holders.is_empty() {
        return line;
    }

    // A job's own processes are listed beside it, and may be many.
    let holders = holders
        .iter()
        .sorted_by_key(|holder| holder.kind == HolderKind::Process);
    let names = holders.take(MAX_LOGGED_HOLDERS).map(holder_name);
    line.push_str(&format!(
        "; it was in use by {}",
        text::listed(names, "and")
    ));
    line
}

fn holder_name(holder: &Holder) -> String {
    let mut name = format!("{} {}", holder.kind, holder.id);
    if let Some(job) = &holder.job {
        name.push_str(&format!(" in job {job}"));
    }
    if let Some(user) = user_of(holder) {
        name.push_str(&format!(" of {user}"));
    }
    name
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
    /// The id of the lease that it was taken in.
    pub parent: Option<String>,
    /// The scheduler of the job that it was taken in.
    pub scheduler: Option<String>,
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
            | Self::Recovered(_)
            | Self::Notice { .. } => return,
            Self::FaultBegan {
                device,
                fault,
                holders,
            } => {
                tracing::warn!("{}", text::printable(&fault_line(device, fault, holders)));
                return;
            }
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
            Self::Tested { device, report, .. } => {
                format!("{} was tested: {}", device.name, report.summary())
            }
            Self::Degraded { name, warning, .. } => {
                format!("{name} is degraded: {}", warning.message)
            }
            Self::OperatorActed { kind, name, by, .. } => match by {
                Some(actor) => format!("{name} was {kind} by uid {}", actor.uid),
                None => format!("{name} was {kind} through its Node"),
            },
            Self::Repair { device, entry, .. } => {
                let line = format!("{} {}", device.name, entry.describe());
                if matches!(entry.progress.outcome, Outcome::Failed | Outcome::Untested) {
                    tracing::warn!("{}", text::printable(&line));
                    return;
                }
                line
            }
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
