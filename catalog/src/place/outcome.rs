//! What goes into a placement beside the request, and what comes out of it.

use crate::model::cpu_list::CpuList;
use crate::model::device::DeviceId;
use crate::model::held::Held;

/// What a caller would like, beyond the request.
#[derive(Clone, Copy, Debug, Default)]
pub struct PlacementOptions<'a> {
    /// The caller will share its devices with others who ask to share.
    pub shared: bool,
    /// The CPUs that the holder runs on.
    pub near_cpus: Option<&'a CpuList>,
    /// Devices that must be among those chosen.
    pub include: &'a [DeviceId],
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement<'a> {
    /// The devices, in the order of the inventory.
    pub held: Vec<Held<'a>>,
    /// Why these devices were chosen.
    pub reason: String,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{why}")]
pub struct Refusal {
    pub why: String,
    pub outlook: Outlook,
    /// The position in the request of the term that caused the refusal. `None` where the terms fail
    /// only together.
    pub term_index: Option<usize>,
}

/// Whether a refused request could be granted later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// The request would fail even with every device in scope free and healthy.
    Never,
    /// The request can be granted later. `wanted` lists the devices that it could use.
    NotNow { wanted: Vec<DeviceId> },
}
