//! Kubernetes: the device plugin, the DRA driver, the Node's labels, and the `labels` and `pod` formats.

mod api_server;
mod dra;
mod grpc;
pub(crate) mod labels;
mod node_labels;
mod plugin;
pub(crate) mod pod;
mod pod_resources;
mod resources;

use std::sync::Arc;

use devagent_catalog::{DeviceId, Grouping, Held, Inventory, place};
use tokio::sync::watch;

use self::api_server::ApiServer;
pub use self::api_server::allocatable;
pub use self::pod::Allocatable;
pub use self::resources::{KubernetesSettings, MOST_TOKENS};
use crate::Settings;

/// The agent, as the kubelet's side sees it.
pub trait Source: Send + Sync + 'static {
    /// The inventory with each device's configured owner and its leases.
    fn current(&self) -> (Arc<Inventory>, Arc<Settings>);

    /// Fires when [`Self::current`] may have changed.
    fn changes(&self) -> watch::Receiver<()>;

    /// Takes what the kubelet says of its pods.
    fn report(&self, pods: PodReport);

    /// Takes what keeps one part from its work, or `None` once nothing does.
    fn complain(&self, part: Part, problem: Option<String>);
}

/// How devices are offered to the kubelet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    Plugin,
    Dra,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Part {
    Pods,
    Labels,
    Slices,
    Sockets,
}

#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PodReport {
    pub holds: Vec<PodHold>,
    /// The devices that are not offered because of what a pod holds, and why.
    pub withheld: Vec<(DeviceId, String)>,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PodHold {
    /// `namespace/name`
    pub pod: String,
    pub device: DeviceId,
    pub units: Option<Vec<u32>>,
    pub shared: bool,
}

/// Serves Kubernetes until the future is dropped. The parts run side by side, so an API server that is away holds up
/// only those that need it.
pub async fn serve(mode: Mode, source: Arc<dyn Source>) {
    let api = Arc::new(ApiServer::new(&source.current().0));
    let devices = async {
        match mode {
            Mode::Plugin => plugin::serve(source.clone()).await,
            Mode::Dra => dra::serve(source.clone(), api.clone()).await,
        }
    };
    tokio::join!(devices, node_labels::keep(&*source, &api));
}

async fn until_changed(changes: &mut watch::Receiver<()>, has_changed: impl Fn() -> bool) {
    while changes.changed().await.is_ok() && !has_changed() {}
}

/// The rule by which a runtime would reject this set. Manifests that ask for three Gaudi cards run under the vendor's
/// plugin, and so they do here.
fn runtime_objection(held: &[Held<'_>]) -> Option<String> {
    let strict: Vec<Held<'_>> =
        held.iter().filter(|held| !matches!(held.device.grouping(), Grouping::PreferAligned(_))).cloned().collect();
    place::broken_rule(&strict)
}
