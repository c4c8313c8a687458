//! What the servers of all resources share.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot, watch};

use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::plugin_devices::PluginDevices;
use crate::kubernetes::plugin::admission::Admission;
use crate::kubernetes::source::Source;

#[derive(Clone)]
pub(super) struct Context {
    pub source: Arc<dyn Source>,
    /// The folder that has the kubelet's socket and those of its plugins.
    pub folder: PathBuf,
    pub devices: watch::Receiver<Arc<PluginDevices>>,
    /// Fires when a socket comes or goes.
    pub folder_changes: watch::Receiver<()>,
    /// The servers send each allocation here as they make it.
    pub allocations: mpsc::UnboundedSender<PodAllocation>,
    /// Asks for a fresh list of pods. The reply comes once `devices` reflects that list.
    pub refresh_requests: mpsc::UnboundedSender<oneshot::Sender<()>>,
    pub admission: Arc<Mutex<Admission>>,
}

impl Context {
    /// Waits until `devices` reflects a fresh list of pods. Returns false if the agent is stopping.
    pub async fn refresh_pods(&self) -> bool {
        let (reply, refreshed) = oneshot::channel();
        self.refresh_requests.send(reply).is_ok() && refreshed.await.is_ok()
    }
}
