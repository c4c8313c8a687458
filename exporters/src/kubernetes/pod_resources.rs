//! Asks the kubelet what its pods hold. It never tells a plugin that a pod has ended, so this is polled.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tonic::transport::Channel;

use super::grpc::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use super::grpc::pod_resources::{ListRequest, Pod};
use super::grpc::{self, cause};

pub(super) const POLL: Duration = Duration::from_secs(3);
/// A kubelet that has hung must not hold up changes of health.
const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct PodLister {
    socket: PathBuf,
    client: Option<PodResourcesListerClient<Channel>>,
}

impl Pod {
    pub(super) fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl PodLister {
    pub fn new(kubelet_dir: &Path) -> Self {
        Self { socket: kubelet_dir.join("pod-resources/kubelet.sock"), client: None }
    }

    pub async fn list(&mut self) -> Result<Vec<Pod>, String> {
        let call = async {
            if let Some(mut client) = self.client.take()
                && let Ok(answer) = client.list(ListRequest {}).await
            {
                return Ok((client, answer));
            }
            let mut client =
                PodResourcesListerClient::new(grpc::dial(&self.socket).await.map_err(|error| cause(&error))?);
            let answer = client.list(ListRequest {}).await.map_err(|status| status.message().to_owned())?;
            Ok((client, answer))
        };
        let answer = tokio::time::timeout(TIMEOUT, call).await.unwrap_or_else(|_| Err("no answer".to_owned()));
        let (client, answer) = answer
            .map_err(|why: String| format!("cannot list the pods' devices at {}: {why}", self.socket.display()))?;
        self.client = Some(client);
        Ok(answer.into_inner().pods)
    }
}
