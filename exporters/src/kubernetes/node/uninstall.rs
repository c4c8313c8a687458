//! Cleans the Nodes after one of the chart's releases has been deleted.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::ListParams;
use tokio::time::{Instant, sleep};

use crate::kubernetes::api_server::{ApiError, connect_as_kubectl, with_timeout};
use crate::kubernetes::node::cluster::{clean, summaries};

/// The chart gives each agent's pod this label, with the release's full name as its value.
pub(super) const RELEASE_LABEL: &str = "devagent.io/release";
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Less than the five minutes for which Helm waits for a hook.
const STOP_TIMEOUT: Duration = Duration::from_secs(240);

#[derive(Debug, thiserror::Error)]
enum UninstallError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("the agents of {0} are still running")]
    StillRunning(String),
    #[error("{0}")]
    Clean(String),
}

impl UninstallError {
    fn of_cleaning(error: impl std::error::Error) -> Self {
        Self::Clean(error.to_string())
    }
}

/// Waits until the release's agents have ended, since they would put everything back, and cleans
/// each Node that has no other release's agent. Returns how many Nodes had anything to remove.
pub async fn clean_after(release: &str) -> Result<usize, impl std::error::Error + use<>> {
    let pods = Api::all(connect_as_kubectl().await?);
    wait_for_agents_to_end(&pods, release).await?;

    let selector = format!("{RELEASE_LABEL},{RELEASE_LABEL}!={release}");
    let served = nodes_with_agents(&pods, &selector).await?;
    // With no name, every Node is cleaned.
    let mut names = Vec::new();
    if !served.is_empty() {
        let nodes = summaries().await.map_err(UninstallError::of_cleaning)?;
        names.extend(nodes.into_iter().map(|node| node.name));
        names.retain(|name| !served.contains(name));
        if names.is_empty() {
            return Ok(0);
        }
    }
    clean(names).await.map_err(UninstallError::of_cleaning)
}

async fn wait_for_agents_to_end(pods: &Api<Pod>, release: &str) -> Result<(), UninstallError> {
    let deadline = Instant::now() + STOP_TIMEOUT;
    let selector = format!("{RELEASE_LABEL}={release}");
    while !nodes_with_agents(pods, &selector).await?.is_empty() {
        if Instant::now() >= deadline {
            return Err(UninstallError::StillRunning(release.to_owned()));
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

async fn nodes_with_agents(pods: &Api<Pod>, selector: &str) -> Result<BTreeSet<String>, ApiError> {
    let mut nodes = BTreeSet::new();
    let mut parameters = ListParams::default().labels(selector).limit(500);
    loop {
        let page = with_timeout(pods.list(&parameters)).await?;
        for pod in page.items {
            if may_run(&pod, Timestamp::now()) {
                nodes.extend(pod.spec.and_then(|spec| spec.node_name));
            }
        }

        match page.metadata.continue_ {
            Some(token) if !token.is_empty() => parameters.continue_token = Some(token),
            _ => return Ok(nodes),
        }
    }
}

/// A deleted pod on a dead node is listed for ever. Its time of deletion is the end of its grace
/// period, by which a live kubelet has killed it.
fn may_run(pod: &Pod, now: Timestamp) -> bool {
    match &pod.metadata.deletion_timestamp {
        Some(deadline) => now < deadline.0,
        None => true,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;

    #[test]
    fn a_deleted_pod_is_waited_for_until_its_grace_period_ends() {
        let now = Timestamp::now();
        let mut pod = Pod::default();
        assert!(may_run(&pod, now));

        pod.metadata.deletion_timestamp = Some(Time(now));
        assert!(may_run(&pod, now - POLL_INTERVAL));
        assert!(!may_run(&pod, now));
    }
}
