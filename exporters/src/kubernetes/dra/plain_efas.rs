//! Offers a node's EFAs through the device plugin too, for the pods that ask for a plain resource.
//!
//! The scheduler makes one claim of those of a pod's resources that a DeviceClass names, and a claim
//! has at most 32 devices. A p5 has 8 GPUs and 32 EFAs, so no class names the EFAs' resource. No
//! accelerator is offered in both ways, because the scheduler would then book two pods that each
//! take the whole node.

use devagent_catalog::Owner;
use tokio::sync::watch;

use crate::kubernetes::dra::driver::Driver;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::plugin::{self, Role};
use crate::kubernetes::source::View;
use crate::shared::resources::is_efa;

/// Waits for an EFA, and then runs the plugin until the future is dropped.
pub(super) async fn serve(
    driver: &Driver,
    claims: watch::Receiver<Vec<PodAllocation>>,
    tokens: watch::Sender<Vec<PodAllocation>>,
) {
    // Nothing is offered until the claims are known.
    let mut holds = driver.holds.clone();
    if holds.wait_for(Option::is_some).await.is_err() {
        return;
    }
    let mut changes = driver.source.changes();
    let resource = loop {
        if let Some(resource) = resource(&driver.source.current()) {
            break resource;
        }
        if changes.changed().await.is_err() {
            return;
        }
    };

    let folder = plugin::folder();
    if let Err(error) = tokio::fs::metadata(&folder).await {
        let folder = folder.display();
        tracing::warn!("{resource} is offered only to claims: {folder}: {error}");
        return;
    }
    let role = Role::BesideDriver {
        resource,
        claims,
        tokens,
    };
    plugin::serve(driver.source.clone(), driver.api.clone(), role).await;
}

fn resource(view: &View) -> Option<String> {
    let mut devices = view.inventory.devices.iter();
    let efa = devices.find(|device| is_efa(device) && device.serves(Owner::Kubernetes))?;
    Some(view.settings.kubernetes.resource(efa, &[efa]))
}
