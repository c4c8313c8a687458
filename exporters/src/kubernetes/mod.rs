//! Kubernetes: the device plugin, and the `labels` and `pod` formats.

mod grpc;
pub(crate) mod labels;
pub mod plugin;
pub(crate) mod pod;
mod pod_resources;
mod resources;

use std::sync::Arc;

use devagent_catalog::{DeviceId, Inventory};
use tokio::sync::watch;

pub use self::pod::Allocatable;
pub use self::resources::KubernetesSettings;
use crate::Settings;

/// The agent, as the kubelet's side sees it.
pub trait Source: Send + Sync + 'static {
    /// The inventory with each device's configured owner and its leases.
    fn current(&self) -> (Arc<Inventory>, Arc<Settings>);

    /// Fires when [`Self::current`] may have changed.
    fn changes(&self) -> watch::Receiver<()>;

    /// Takes what the kubelet says of its pods.
    fn report(&self, pods: PodReport);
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
