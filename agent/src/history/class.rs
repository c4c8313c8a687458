//! The classes of events. Each has room of its own on the disk, in memory and in an answer, so that
//! a flood of one class pushes out no other.

use crate::protocol::events::Event;
use crate::protocol::history::RecordKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Class {
    /// The beginnings and ends of leases, jobs and pods.
    Holds,
    /// The other events that a user's program can cause at will.
    Notices,
    /// Changes of a device's health, and devices that come and go.
    Faults,
    /// What operators have done.
    Acts,
}

impl Class {
    /// The classes whose records outlast the segment that they were first written to.
    pub const KEPT: [Self; 3] = [Self::Notices, Self::Faults, Self::Acts];

    pub fn of(kind: RecordKind) -> Self {
        match kind {
            RecordKind::Held | RecordKind::Released => Self::Holds,
            RecordKind::Notice
            | RecordKind::Trespass
            | RecordKind::Idle
            | RecordKind::Unrecognised => Self::Notices,
            RecordKind::Fault | RecordKind::Recovered | RecordKind::Added | RecordKind::Removed => {
                Self::Faults
            }
            RecordKind::Repair => Self::Faults,
            RecordKind::Cordoned
            | RecordKind::Uncordoned
            | RecordKind::Forgotten
            | RecordKind::Tested => Self::Acts,
        }
    }

    /// Returns `None` for an event that has no record of its own.
    pub fn of_event(event: &Event) -> Option<Self> {
        match event {
            Event::LeaseBegan(_) | Event::LeaseEnded(..) => Some(Self::Holds),
            Event::FaultBegan { .. } | Event::Recovered(_) => Some(Self::Faults),
            Event::Notice { .. } | Event::Degraded { .. } | Event::Trespass { .. } => {
                Some(Self::Notices)
            }
            Event::Repair { .. } => Some(Self::Faults),
            Event::OperatorActed { .. } | Event::Tested { .. } => Some(Self::Acts),
            Event::DevicesChanged { .. }
            | Event::HealthChanged { .. }
            | Event::LedgerChanged
            | Event::LedgerCaughtUp
            | Event::Sampled(_) => None,
        }
    }
}
