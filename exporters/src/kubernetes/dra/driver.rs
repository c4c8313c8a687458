//! What the driver's tasks share.

use std::sync::Arc;

use devagent_catalog::DeviceId;
use k8s_openapi::api::resource::v1::Device;
use tokio::sync::{Notify, watch};

use crate::kubernetes::api_server::ApiServer;
use crate::kubernetes::dra::claim_list::ClaimLister;
use crate::kubernetes::dra::offer::{FeatureGates, Offer};
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::source::Source;

#[derive(Clone)]
pub(super) struct Driver {
    pub source: Arc<dyn Source>,
    pub api: Arc<ApiServer>,
    /// Fires when a claim has been prepared or unprepared.
    pub claims_changed: Arc<Notify>,
    /// `None` until it is known what pods hold.
    pub holds: watch::Receiver<Option<Holds>>,
    /// What pods have of the resource that the device plugin offers beside the driver.
    pub plugin_tokens: watch::Receiver<Vec<PodAllocation>>,
    pub claim_lister: Arc<ClaimLister>,
}

#[derive(Clone, PartialEq)]
pub(super) struct Holds {
    /// What pods hold of this driver.
    pub allocations: Vec<PodAllocation>,
    /// The devices that must not be offered, and why.
    pub withheld: Vec<(DeviceId, String)>,
    /// The devices that pods have from the plugin beside the driver, which is no cause for a warning.
    pub taken: Vec<DeviceId>,
}

impl Driver {
    /// The entries for the ResourceSlices. `None` until it is known what pods hold.
    pub fn offer(&self, gates: FeatureGates) -> Option<Vec<Device>> {
        let view = self.source.current();
        let holds = self.holds.borrow().clone()?;
        let offer = Offer {
            inventory: &view.inventory,
            occupancy: &view.occupancy,
            settings: &view.settings.kubernetes,
            gates,
            allocations: &holds.allocations,
            withheld: &holds.withheld,
            taken: &holds.taken,
        };
        Some(offer.entries())
    }
}
