//! What the Kubernetes side needs of the agent, and what it reports to the agent.

use std::sync::Arc;

use devagent_catalog::{DeviceId, Inventory, Occupancy};
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};

use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::settings::Settings;

/// The agent, as the kubelet's side sees it.
pub trait Source: Send + Sync + 'static {
    fn current(&self) -> View;

    /// Fires when [`Self::current`] may have changed.
    fn changes(&self) -> watch::Receiver<()>;

    /// What pods held when the last agent of this boot saw them. `None` if that is unknown.
    fn last_allocations(&self) -> Option<Vec<PodAllocation>>;

    /// Reports what the kubelet says of its pods.
    fn report(&self, pods: PodReport);

    /// Sets the problem that keeps one part from working. `None` clears it.
    fn set_problem(&self, part: Part, problem: Option<String>);

    /// Passes on the Node's forget annotation, or that it has none. A request that repeats the last
    /// one does nothing. The answer says why any device was not forgotten.
    fn forget(&self, request: Option<ForgetRequest>) -> oneshot::Receiver<Vec<String>>;

    /// Passes on the selectors in the Node's cordon annotation.
    fn cordon(&self, selectors: Vec<String>);

    /// Passes on the Node's label by which the GPU Operator asks for its driver to be unused.
    fn release_driver(&self, label: Option<String>);

    /// Sets whether a step is pending that must be done before pods can get devices, such as a
    /// registration with the kubelet.
    fn awaits(&self, what: &str, is_pending: bool);
}

#[derive(Clone, Debug)]
pub struct ForgetRequest {
    /// The annotation as it was written, which tells one request from the next.
    pub text: String,
    pub selectors: Vec<String>,
}

/// The node at one moment.
#[derive(Clone, Debug)]
pub struct View {
    /// Each device has the owner that the config gives it.
    pub inventory: Arc<Inventory>,
    pub occupancy: Arc<Occupancy>,
    pub settings: Arc<Settings>,
    /// Counts the changes of owner.
    pub generation: u64,
}

/// A part of the Kubernetes side that can fail by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Pods,
    Labels,
    Slices,
    Sockets,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodReport {
    /// The generation of the view that the report was made from. No pod gets a device that was not
    /// Kubernetes' in that view.
    #[serde(skip)]
    pub generation: u64,
    /// The kubelet does not answer, so the report has its last answer.
    #[serde(skip)]
    pub is_stale: bool,
    pub allocations: Vec<PodAllocation>,
    pub holds: Vec<PodHold>,
    /// The devices that a pod may hold under another plugin's id, and which pod that is.
    pub possible_holds: Vec<(DeviceId, String)>,
    /// The devices that are not offered because of what a pod holds, and why.
    #[serde(skip)]
    pub withheld: Vec<(DeviceId, String)>,
    /// The devices that are for virtual machines, and their resources.
    #[serde(skip)]
    pub vfio_resources: Vec<(DeviceId, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodHold {
    /// `namespace/name`
    pub pod: String,
    /// The first of the pod's containers that has the device.
    pub container: Option<String>,
    pub device: DeviceId,
    pub units: Option<Vec<u32>>,
    pub shared: bool,
}
