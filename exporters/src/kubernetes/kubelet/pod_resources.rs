//! Asks the kubelet what its pods hold. The kubelet never notifies a plugin that a pod has ended,
//! so it is polled.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tonic::transport::Channel;

use crate::kubernetes::api_server::{ApiError, ApiServer};
use crate::kubernetes::cause::root_cause;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::grpc::pod_resources::pod_resources_lister_client::PodResourcesListerClient;
use crate::kubernetes::kubelet::grpc::pod_resources::{Container, ListRequest, Pod};
use crate::kubernetes::kubelet::known_pods::{KnownPods, PodList};
use crate::kubernetes::kubelet::{dra_name, grpc};
use crate::kubernetes::source::{Part, Source};
use crate::shared::domain::DOMAIN;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The interval for a kubelet that has yet to learn of its pods.
const STARTING_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// This is short, because a kubelet that has hung must not hold up changes of health.
const TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct PodLister {
    socket: PathBuf,
    client: Option<PodResourcesListerClient<Channel>>,
    api: Arc<ApiServer>,
    known: KnownPods,
    last_poll: LastPoll,
}

#[derive(Clone, Copy, PartialEq)]
enum LastPoll {
    Unanswered,
    Answered,
    /// The kubelet answered, and the API server did not.
    CutOff,
}

#[derive(Debug, thiserror::Error)]
enum ListError {
    #[error("{}", root_cause(.0))]
    Dial(#[from] tonic::transport::Error),
    #[error("{}", .0.message())]
    Refused(#[from] tonic::Status),
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error("no answer")]
    TimedOut,
}

impl PodLister {
    pub fn new(source: &dyn Source, api: Arc<ApiServer>) -> Self {
        Self {
            socket: source.current().settings.kubernetes.pod_resources_socket(),
            client: None,
            api,
            known: KnownPods::new(source.last_allocations()),
            last_poll: LastPoll::Unanswered,
        }
    }

    /// What pods hold. Pods keep running while the kubelet is down, so the last list then stands.
    /// No device can be offered for as long as this is `None`.
    pub fn allocations(&self) -> Option<&[PodAllocation]> {
        self.known.allocations()
    }

    /// Whether the kubelet has just listed all of its pods.
    pub fn is_current(&self) -> bool {
        self.last_poll == LastPoll::Answered && self.known.is_complete()
    }

    pub fn time_to_next_poll(&self) -> Duration {
        if self.last_poll == LastPoll::Answered && !self.known.is_complete() {
            STARTING_POLL_INTERVAL
        } else {
            POLL_INTERVAL
        }
    }

    pub async fn poll(&mut self, source: &dyn Source) {
        let answer = timeout(TIMEOUT, self.list()).await;
        match answer.unwrap_or(Err(ListError::TimedOut)) {
            Ok(list) => self.handle_list(list, source).await,
            Err(error) => self.handle_error(error, source).await,
        }
    }

    async fn handle_list(&mut self, mut list: PodList, source: &dyn Source) {
        list.is_cut_off =
            self.known.would_end_holds_by_timeout(&list) && self.is_api_server_unreachable().await;

        if list.is_cut_off {
            let problem = "the kubelet has restarted while the API server is away, so its last \
                           pods keep their devices";
            source.set_problem(Part::Pods, Some(problem.to_owned()));
            self.last_poll = LastPoll::CutOff;
        } else {
            source.set_problem(Part::Pods, None);
            self.last_poll = LastPoll::Answered;
        }
        self.known.take(list);
    }

    async fn handle_error(&mut self, error: ListError, source: &dyn Source) {
        let problem = format!(
            "cannot list the pods' devices at {}: {error}",
            self.socket.display()
        );
        source.set_problem(Part::Pods, Some(problem));
        self.client = None;
        self.last_poll = LastPoll::Unanswered;

        // A socket that the agent may not look for could still have a kubelet with pods behind it.
        if self.allocations().is_none()
            && matches!(tokio::fs::try_exists(&self.socket).await, Ok(false))
        {
            self.known.assume_no_kubelet();
        }
    }

    async fn is_api_server_unreachable(&self) -> bool {
        let answer = timeout(TIMEOUT, self.api.get_own_node()).await;
        matches!(
            answer,
            Err(_) | Ok(Err(ApiError::Unreachable(_) | ApiError::TimedOut))
        )
    }

    async fn list(&mut self) -> Result<PodList, ListError> {
        let pods = self.request_pods().await?;

        // The client reconnects to a new kubelet silently, so only the socket shows a restart.
        let started = tokio::fs::metadata(&self.socket).await?.modified()?;
        let static_pod_suffix = format!("-{}", self.api.node_name);
        Ok(PodList {
            kubelet: started,
            age: started.elapsed().unwrap_or_else(|ahead| ahead.duration()),
            allocations: allocations_of_pods(&pods),
            has_scheduled_pod: pods
                .iter()
                .any(|pod| !pod.name.ends_with(&static_pod_suffix)),
            is_cut_off: false,
        })
    }

    async fn request_pods(&mut self) -> Result<Vec<Pod>, ListError> {
        if let Some(client) = &mut self.client {
            match client.list(ListRequest {}).await {
                Ok(answer) => return Ok(answer.into_inner().pods),
                // The connection may be to an earlier kubelet.
                Err(status) => tracing::debug!("dialling the kubelet again: {status}"),
            }
        }

        let channel = grpc::dial(&self.socket).await?;
        let client = self.client.insert(PodResourcesListerClient::new(channel));
        Ok(client.list(ListRequest {}).await?.into_inner().pods)
    }
}

/// The result is sorted, and has a token only once for each pod.
fn allocations_of_pods(pods: &[Pod]) -> Vec<PodAllocation> {
    let mut allocations = Vec::new();
    for pod in pods {
        let pod_name = format!("{}/{}", pod.namespace, pod.name);
        for container in &pod.containers {
            allocations.extend(allocations_of_container(&pod_name, container));
        }
    }

    allocations.sort();
    allocations.dedup_by(|a, b| a.pod == b.pod && a.is_same_token(b));
    allocations
}

fn allocations_of_container(pod_name: &str, container: &Container) -> Vec<PodAllocation> {
    let mut allocations = Vec::new();
    for tokens in &container.tokens {
        for id in &tokens.ids {
            allocations.push(PodAllocation {
                pod: pod_name.to_owned(),
                resource: tokens.resource_name.clone(),
                id: id.clone(),
                container: container.name.clone(),
            });
        }
    }

    for device in container.claims.iter().flat_map(|claim| &claim.devices) {
        let id = if device.driver_name == DOMAIN {
            dra_name::to_token_id(&device.device_name)
        } else {
            device.device_name.clone()
        };
        allocations.push(PodAllocation {
            pod: pod_name.to_owned(),
            resource: device.driver_name.clone(),
            id,
            container: container.name.clone(),
        });
    }
    allocations
}
