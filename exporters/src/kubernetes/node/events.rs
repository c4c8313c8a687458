//! Records each problem as an Event on the Node or on a pod.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, ObjectReference, Pod};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Api, Client, Resource};
use tokio::time::Instant;

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};
use crate::kubernetes::node::problems::{NodeProblem, Reason};

/// The API server drops an Event after an hour, so a problem that lasts or returns is recorded
/// again after this long.
pub(super) const REPEAT_INTERVAL: Duration = Duration::from_secs(50 * 60);
/// The most Events in one [`REPEAT_INTERVAL`]. A fault of a shared NIC can concern many pods.
const MAX_EVENTS: usize = 300;
const MAX_NOTE_LENGTH: usize = 1024;
const MAX_INSTANCE_LENGTH: usize = 128;

#[derive(Default)]
pub(super) struct EventRecorder {
    recorded_at: HashMap<NodeProblem, Instant>,
}

impl EventRecorder {
    /// Publishes an Event for each problem that has not had one lately.
    pub async fn record(
        &mut self,
        api: &ApiServer,
        node: &Node,
        problems: &[NodeProblem],
    ) -> Result<(), ApiError> {
        self.recorded_at
            .retain(|_, time| time.elapsed() < REPEAT_INTERVAL);

        for problem in problems {
            if !self.recorded_at.contains_key(problem) && self.recorded_at.len() < MAX_EVENTS {
                publish(api, node, problem).await?;
                self.recorded_at.insert(problem.clone(), Instant::now());
            }
        }
        Ok(())
    }
}

async fn publish(api: &ApiServer, node: &Node, problem: &NodeProblem) -> Result<(), ApiError> {
    let client = api.client().await?;
    let regarding = match problem.pod.as_ref().and_then(|pod| pod.split_once('/')) {
        Some((namespace, name)) => pod_reference(client.clone(), namespace, name).await?,
        None => Some(node.object_ref(&())),
    };
    let Some(regarding) = regarding else {
        return Ok(());
    };

    // Each Event gets a new recorder. One that is kept would fold Events with other notes into its
    // first one.
    let reporter = Reporter {
        controller: "devagent".to_owned(),
        instance: Some(api.node_name.chars().take(MAX_INSTANCE_LENGTH).collect()),
    };
    let recorder = Recorder::new(client, reporter);
    with_timeout(recorder.publish(&event_for(problem), &regarding)).await
}

/// `None` if the pod is gone. The pod is fetched because `kubectl describe` finds an Event by its
/// pod's UID, which the kubelet does not give.
async fn pod_reference(
    client: Client,
    namespace: &str,
    name: &str,
) -> Result<Option<ObjectReference>, ApiError> {
    let pods = Api::<Pod>::namespaced(client, namespace);
    match with_timeout(pods.get_opt(name)).await {
        Ok(pod) => Ok(pod.map(|pod| pod.object_ref(&()))),
        Err(ApiError::Forbidden(_)) => Ok(Some(ObjectReference {
            kind: Some("Pod".to_owned()),
            namespace: Some(namespace.to_owned()),
            name: Some(name.to_owned()),
            ..ObjectReference::default()
        })),
        Err(error) => Err(error),
    }
}

fn event_for(problem: &NodeProblem) -> Event {
    let type_ = if problem.reason == Reason::DeviceCordoned {
        EventType::Normal
    } else {
        EventType::Warning
    };
    let note_length = problem.message.floor_char_boundary(MAX_NOTE_LENGTH);
    Event {
        type_,
        reason: problem.reason.to_string(),
        note: Some(problem.message[..note_length].to_owned()),
        action: "CheckDevices".to_owned(),
        secondary: None,
    }
}
