//! Tracks what pods hold, from the kubelet's list and from the files of the prepared claims.

use devagent_catalog::Owner;
use itertools::Itertools;
use tokio::sync::watch;

use crate::kubernetes::channel::send_if_changed;
use crate::kubernetes::dra::driver::{Driver, Holds};
use crate::kubernetes::dra::prepared::HoldReader;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::plugin_devices::PluginDevices;
use crate::kubernetes::kubelet::pod_resources::PodLister;
use crate::kubernetes::source::{PodReport, View};
use crate::shared::resources::is_efa;

/// Works out anew what pods hold, whenever the devices or the pods change.
pub(super) async fn track(
    driver: &Driver,
    holds_sender: watch::Sender<Option<Holds>>,
    claims_sender: watch::Sender<Vec<PodAllocation>>,
) {
    let source = &*driver.source;
    let mut changes = source.changes();
    let mut lister = PodLister::new(source, driver.api.clone());
    let mut reader = HoldReader::default();
    let mut plugin_tokens = driver.plugin_tokens.clone();
    loop {
        lister.poll(source).await;

        // The view is taken before the files are read. A claim that is prepared after they are read
        // is then checked against this view or a later one.
        changes.mark_unchanged();
        let view = source.current();
        let mut given = reader.read(&view.settings.kubernetes.cdi_dir).await;
        given.extend_from_slice(&plugin_tokens.borrow_and_update());

        if let Some(listed) = lister.allocations() {
            let allocations = merge(listed, given);
            let holds = find_holds(&view, &allocations);
            source.report(PodReport {
                is_stale: !lister.is_current(),
                withheld: holds.withheld.clone(),
                ..PluginDevices::new(&view, &allocations).report
            });
            send_if_changed(&claims_sender, holds.allocations.clone());
            send_if_changed(&holds_sender, Some(holds));
        }

        tokio::select! {
            Ok(()) = changes.changed() => {}
            Ok(()) = plugin_tokens.changed() => {}
            () = driver.claims_changed.notified() => {}
            () = tokio::time::sleep(lister.time_to_next_poll()) => {}
        }
    }
}

/// A claim's file names the pod for which it was prepared. That pod may have ended while others
/// share the claim, so the file counts only for the devices that the kubelet does not list.
fn merge(listed: &[PodAllocation], mut prepared: Vec<PodAllocation>) -> Vec<PodAllocation> {
    prepared.retain(|hold| !listed.iter().any(|other| other.is_same_token(hold)));
    listed.iter().cloned().chain(prepared).sorted().collect()
}

/// The scheduler does not know of the devices that pods have from a device plugin, so those are
/// withheld.
fn find_holds(view: &View, allocations: &[PodAllocation]) -> Holds {
    let (own, from_plugins): (Vec<_>, Vec<_>) = allocations
        .iter()
        .cloned()
        .partition(PodAllocation::is_claim);
    let PodReport {
        holds,
        mut withheld,
        ..
    } = PluginDevices::new(view, &from_plugins).report;

    let mut taken = Vec::new();
    for hold in holds {
        let Some(device) = view.inventory.device(&hold.device) else {
            continue;
        };
        let is_shared_nic = hold.shared && device.is_nic();
        if is_efa(device) {
            taken.push(hold.device);
        } else if device.serves(Owner::Kubernetes) && !is_shared_nic {
            let why = format!(
                "it is withheld: pod {} has it from a device plugin",
                hold.pod
            );
            withheld.push((hold.device, why));
        }
    }
    Holds {
        allocations: own,
        withheld,
        taken,
    }
}
