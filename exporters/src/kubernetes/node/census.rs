//! Reads the Nodes' summaries, and finds those whose agent is gone. An idle agent writes nothing,
//! so that is told by its pod or, if it has none, by whether the kubelet still has what it offered.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::api::resource::v1::ResourceSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::kubernetes::api_server::{ApiError, connect_as_kubectl};
use crate::kubernetes::node::cluster::{NodeSummary, visit_pages};
use crate::kubernetes::node::gpu_operator;
use crate::kubernetes::node::uninstall::RELEASE_LABEL;
use crate::shared::domain::{DOMAIN, OFFERS_ANNOTATION};

/// How long a pod may take to pull its image and start, or to end.
const RESTART_TIME: Duration = Duration::from_secs(300);
/// A kubelet updates its Node every 10 s, and probes the agent's pod as often.
const CONFIRMATION_PAUSE: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub struct Census {
    pub nodes: Vec<NodeSummary>,
    /// The Ready nodes whose summary no agent keeps current.
    pub without_agent: HashSet<String>,
    /// Why an agent that is gone may have been missed.
    pub gaps: Vec<String>,
}

/// What a Node shows of the devices that its agent has said that it offers.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Offers {
    /// Some are allocatable, or there were none.
    Kept,
    Gone,
    InSlices,
}

/// An agent that seems to be gone may be restarting, so it is looked for a second time.
pub async fn census() -> Result<Census, impl std::error::Error> {
    let client = connect_as_kubectl().await?;
    let first = count(&client).await?;
    if first.without_agent.is_empty() {
        return Ok(first);
    }

    tokio::time::sleep(CONFIRMATION_PAUSE).await;
    let mut second = count(&client).await?;
    second
        .without_agent
        .retain(|name| first.without_agent.contains(name));
    Ok::<_, ApiError>(second)
}

async fn count(client: &Client) -> Result<Census, ApiError> {
    let mut census = Census::default();
    let mut expected = HashMap::new();
    visit_pages(
        &Api::all(client.clone()),
        ListParams::default(),
        |node: &Node| {
            let summary = NodeSummary::of(node);
            // While the GPU Operator is at work, a live agent is not Ready and may offer nothing.
            let is_held_back = gpu_operator::request(node.labels()).is_some();
            if summary.is_ready && summary.summary.is_some() && !is_held_back {
                expected.insert(summary.name.clone(), offers_of(node));
            }
            census.nodes.push(summary);
        },
    )
    .await?;

    match agents_in_pods(client).await {
        Ok(agents) => {
            for (name, is_there) in agents {
                if expected.remove(&name).is_some() && !is_there {
                    census.without_agent.insert(name);
                }
            }
        }
        Err(error) => census.gaps.push(format!("cannot list the pods: {error}")),
    }

    if expected.values().any(|offers| *offers == Offers::InSlices) {
        match nodes_with_slices(client).await {
            Ok(served) => {
                expected
                    .retain(|name, offers| *offers != Offers::InSlices || !served.contains(name));
            }
            Err(error) => {
                expected.retain(|_, offers| *offers != Offers::InSlices);
                census
                    .gaps
                    .push(format!("cannot list the ResourceSlices: {error}"));
            }
        }
    }

    expected.retain(|_, offers| *offers != Offers::Kept);
    census.without_agent.extend(expected.into_keys());
    Ok(census)
}

fn offers_of(node: &Node) -> Offers {
    let Some(names) = node.annotations().get(OFFERS_ANNOTATION) else {
        return Offers::Kept;
    };
    if names == DOMAIN {
        return Offers::InSlices;
    }

    let allocatable = node.status.as_ref().and_then(|it| it.allocatable.as_ref());
    let mut counts = names.split(',').filter_map(|name| allocatable?.get(name));
    if counts.any(|count| count.0 != "0") {
        Offers::Kept
    } else {
        Offers::Gone
    }
}

/// For each node that has an agent's pod, whether that runs or is about to.
async fn agents_in_pods(client: &Client) -> Result<HashMap<String, bool>, ApiError> {
    let mut agents = HashMap::new();
    let now = Timestamp::now();
    let parameters = ListParams::default().labels(RELEASE_LABEL);
    visit_pages(&Api::all(client.clone()), parameters, |pod: &Pod| {
        if let Some(name) = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()) {
            *agents.entry(name).or_default() |= runs_or_restarts(pod, now);
        }
    })
    .await?;
    Ok(agents)
}

fn runs_or_restarts(pod: &Pod, now: Timestamp) -> bool {
    let is_recent = |time: &Time| now - RESTART_TIME < time.0;
    if let Some(deleted) = &pod.metadata.deletion_timestamp {
        return is_recent(deleted);
    }

    let status = pod.status.as_ref();
    let containers = status.and_then(|it| it.container_statuses.as_deref());
    let containers = containers.unwrap_or_default();
    if !containers.is_empty() && containers.iter().all(|container| container.ready) {
        return true;
    }
    let has_failed = containers.iter().any(|it| it.restart_count > 0)
        || status.is_some_and(|it| it.phase.as_deref() == Some("Failed"));
    !has_failed
        && pod
            .metadata
            .creation_timestamp
            .as_ref()
            .is_some_and(is_recent)
}

/// A kubelet removes the slices of a driver that has been gone for 30 s.
async fn nodes_with_slices(client: &Client) -> Result<HashSet<String>, ApiError> {
    let mut nodes = HashSet::new();
    let parameters = ListParams::default().fields(&format!("spec.driver={DOMAIN}"));
    visit_pages(
        &Api::all(client.clone()),
        parameters,
        |slice: &ResourceSlice| {
            nodes.extend(slice.spec.node_name.clone());
        },
    )
    .await?;
    Ok(nodes)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_that_is_not_ready_counts_only_while_it_is_new_and_has_not_failed() {
        let now = Timestamp::now();
        for (age, is_ready, restarts, is_there) in [
            (9000, true, 3, true),
            (10, false, 0, true),
            (10, false, 1, false),
            (9000, false, 0, false),
        ] {
            let container =
                json!({"name": "devagent", "ready": is_ready, "restartCount": restarts});
            let pod = json!({
                "metadata": {"creationTimestamp": Time(now - Duration::from_secs(age))},
                "status": {"containerStatuses": [container]},
            });
            let parsed = serde_json::from_value(pod.clone()).unwrap();
            assert_eq!(runs_or_restarts(&parsed, now), is_there, "{pod}");
        }
    }

    #[test]
    fn the_offers_are_gone_only_if_none_is_allocatable() {
        for (names, offers) in [
            ("a/gpu,a/nic", Offers::Kept),
            ("a/gpu,a/other", Offers::Gone),
            (DOMAIN, Offers::InSlices),
        ] {
            let node = json!({
                "metadata": {"annotations": {OFFERS_ANNOTATION: names}},
                "status": {"allocatable": {"a/gpu": "0", "a/nic": "1k"}},
            });
            assert_eq!(offers_of(&serde_json::from_value(node).unwrap()), offers);
        }
        assert_eq!(offers_of(&Node::default()), Offers::Kept);
    }
}
