//! The services for Kubernetes: the device plugin, the DRA driver and the controller of the agent's
//! own Node. This is the crate's only async code.

mod allocatable;
mod api_server;
mod blocking;
mod cause;
mod channel;
mod dra;
mod kubelet;
mod list_watch;
mod node;
mod plugin;
mod retry;
mod source;
pub mod upkeep;

use std::sync::Arc;

pub use self::allocatable::allocatable;
use self::api_server::ApiServer;
pub use self::dra::pods_with_claims;
pub use self::kubelet::allocation::PodAllocation;
pub use self::kubelet::known_pods::{KnownPods, PodList};
pub use self::kubelet::plugin_devices::PluginDevices;
use self::kubelet::pod_resources::PodLister;
pub use self::node::census::{Census, census};
pub use self::node::cluster::{NodeSummary, clean, summaries};
pub use self::node::pod_remarks::{PodRemarks, record_remarks};
pub use self::node::uninstall::clean_after;
pub use self::source::{ForgetRequest, Part, PodHold, PodReport, Source, View};
pub use crate::settings::kubernetes::{Allocatable, KubernetesSettings, MAX_TOKENS};

/// How devices are offered to the kubelet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Plugin,
    Dra,
}

/// Serves Kubernetes until the future is dropped. The parts run side by side, so an API server that
/// is unreachable holds up only those that need it.
pub async fn serve(mode: Mode, source: Arc<dyn Source>) {
    let api = Arc::new(ApiServer::new(&source.current().inventory));
    tokio::join!(
        serve_devices(mode, source.clone(), api.clone()),
        node::controller::run(&*source, &api)
    );
}

async fn serve_devices(mode: Mode, source: Arc<dyn Source>, api: Arc<ApiServer>) {
    match mode {
        Mode::Plugin => {
            tokio::join!(
                plugin::serve(source.clone(), api.clone(), plugin::Role::Alone),
                dra::wind_down(source, &api)
            );
        }
        Mode::Dra => dra::serve(source, api).await,
    }
}

/// Clears up after an earlier DRA driver, for an agent that serves no kubelet.
pub async fn release_claims(source: Arc<dyn Source>) {
    let api = ApiServer::new(&source.current().inventory);
    dra::wind_down(source, &api).await;
}

/// Reports what pods hold, and offers nothing, until the future is dropped. This is needed because
/// pods outlive the agent that served them.
pub async fn follow_pods(source: Arc<dyn Source>) {
    let api = Arc::new(ApiServer::new(&source.current().inventory));
    let mut changes = source.changes();
    let mut lister = PodLister::new(&*source, api);
    loop {
        lister.poll(&*source).await;

        changes.mark_unchanged();
        if let Some(allocations) = lister.allocations() {
            let report = PluginDevices::new(&source.current(), allocations).report;
            source.report(PodReport {
                is_stale: !lister.is_current(),
                withheld: Vec::new(),
                vfio_resources: Vec::new(),
                ..report
            });
        }

        tokio::select! {
            Ok(()) = changes.changed() => {}
            () = tokio::time::sleep(lister.time_to_next_poll()) => {}
        }
    }
}
