//! The controller of the agent's own Node. It keeps the labels, the summary, the condition and the
//! taint current, records Events, and follows the cordon annotation.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use devagent_catalog::{DeviceId, Inventory};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Event;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};
use crate::kubernetes::list_watch;
use crate::kubernetes::node::cordons;
use crate::kubernetes::node::desired::DesiredState;
use crate::kubernetes::node::events::{self, EventRecorder};
use crate::kubernetes::node::gpu_operator;
use crate::kubernetes::node::problems::{self, NodeProblem};
use crate::kubernetes::node::rate_limiter::RateLimiter;
use crate::kubernetes::retry::{Backoff, FORBIDDEN_RETRY, jittered};
use crate::kubernetes::source::{Part, Source, View};

/// How often the Node is fetched while it cannot be watched.
const POLL_INTERVAL: Duration = Duration::from_secs(300);
/// The pause before each reconciliation, which makes one write of a change to several devices.
const DEBOUNCE: Duration = Duration::from_millis(100);

/// The RBAC permissions that only the reports of faults need. The first release's manifest grants
/// neither.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Permission {
    PatchStatus,
    CreateEvents,
}

struct CachedNode {
    node: Node,
    received_at: Instant,
}

impl CachedNode {
    fn new(node: Node) -> Self {
        Self {
            node,
            received_at: Instant::now(),
        }
    }
}

struct NodeController<'a> {
    source: &'a dyn Source,
    api: &'a ApiServer,
    cached: Option<CachedNode>,
    /// Whether a watch keeps the cached Node current.
    is_watched: bool,
    /// The devices that this agent has seen working.
    ever_usable: HashSet<DeviceId>,
    /// The problems at the last reconciliation, so that each is logged only when it begins.
    last_problems: Vec<NodeProblem>,
    recorder: EventRecorder,
    rate_limiter: RateLimiter,
    /// When each permission that the API server has refused is tried again.
    forbidden_until: HashMap<Permission, Instant>,
    has_warned_of_access: bool,
}

/// Runs until the future is dropped.
pub(crate) async fn run(source: &dyn Source, api: &ApiServer) {
    let (sender, watched_node) = watch::channel(None);
    let field_selector = format!("metadata.name={}", api.node_name);
    tokio::join!(
        list_watch::run(api, &field_selector, |event| forward_event(event, &sender)),
        NodeController::new(source, api).run(watched_node)
    );
}

/// Keeps the newest Node in the channel, or `None` while the Node cannot be watched.
fn forward_event(event: Result<Event<Node>, &ApiError>, sender: &watch::Sender<Option<Node>>) {
    match event {
        Ok(Event::Apply(node) | Event::InitApply(node)) => {
            sender.send_replace(Some(node));
        }
        Ok(Event::Delete(_)) | Err(_) => {
            sender.send_if_modified(|node| node.take().is_some());
        }
        Ok(Event::Init | Event::InitDone) => {}
    }
}

impl<'a> NodeController<'a> {
    fn new(source: &'a dyn Source, api: &'a ApiServer) -> Self {
        Self {
            source,
            api,
            cached: None,
            is_watched: false,
            ever_usable: HashSet::new(),
            last_problems: Vec::new(),
            recorder: EventRecorder::default(),
            rate_limiter: RateLimiter::new(Instant::now()),
            forbidden_until: HashMap::new(),
            has_warned_of_access: false,
        }
    }

    async fn run(mut self, mut watched_node: watch::Receiver<Option<Node>>) {
        let mut changes = self.source.changes();
        let mut backoff = Backoff::for_api_server();
        loop {
            sleep(DEBOUNCE).await;
            changes.mark_unchanged();
            if watched_node.has_changed().unwrap_or(false) {
                let node = watched_node.borrow_and_update().clone();
                self.is_watched = node.is_some();
                self.cached = node.map(CachedNode::new);
            }

            let requeue_after = match self.reconcile().await {
                Ok(requeue_after) => {
                    backoff.reset();
                    self.source.set_problem(Part::Labels, None);
                    requeue_after
                }
                Err(error) => {
                    self.api.reconnect_after(&error).await;
                    self.handle_error(&error, &mut backoff)
                }
            };

            tokio::select! {
                () = sleep(requeue_after) => {}
                Ok(()) = changes.changed() => {}
                // The mark leaves the new Node for the top of the loop to take.
                Ok(()) = watched_node.changed() => watched_node.mark_changed(),
            }
        }
    }

    /// Reports a failed reconciliation if it matters, and returns how soon the next is due.
    fn handle_error(&mut self, error: &ApiError, backoff: &mut Backoff) -> Duration {
        if matches!(error, ApiError::Conflict(_)) {
            self.source.set_problem(Part::Labels, None);
            return backoff.next_pause();
        }

        let has_no_access = matches!(
            error,
            ApiError::NotConfigured | ApiError::InCluster(_) | ApiError::Forbidden(_)
        );
        if has_no_access && !self.config_requires_access() {
            self.warn_of_access_once(error);
            self.source.set_problem(Part::Labels, None);
            return jittered(FORBIDDEN_RETRY);
        }

        let name = &self.api.node_name;
        let problem = format!("cannot label the Node {name}, or report on it: {error}");
        self.source.set_problem(Part::Labels, Some(problem));
        backoff.next_pause()
    }

    /// Whether the config asks for something on the Node that is off by default.
    fn config_requires_access(&self) -> bool {
        let settings = &self.source.current().settings.kubernetes;
        settings.labels || settings.summary || settings.taint.is_some()
    }

    fn warn_of_access_once(&mut self, error: &ApiError) {
        if self.has_warned_of_access {
            return;
        }
        self.has_warned_of_access = true;
        tracing::warn!(
            "faults are not reported to the cluster, and the kubelet is served as usual: {error}"
        );
    }

    fn is_allowed(&self, permission: Permission) -> bool {
        match self.forbidden_until.get(&permission) {
            Some(&until) => until <= Instant::now(),
            None => true,
        }
    }

    /// If the API server has forbidden a request, does without that permission for a while. Any
    /// other error is returned.
    fn tolerate_forbidden(
        &mut self,
        permission: Permission,
        error: ApiError,
    ) -> Result<(), ApiError> {
        if !matches!(error, ApiError::Forbidden(_)) {
            return Err(error);
        }

        let until = Instant::now() + jittered(FORBIDDEN_RETRY);
        self.forbidden_until.insert(permission, until);
        self.warn_of_access_once(&error);
        Ok(())
    }

    /// Returns how soon the next reconciliation is due. A failure leaves the cache empty, so the
    /// Node is then fetched anew.
    async fn reconcile(&mut self) -> Result<Duration, ApiError> {
        let View {
            inventory,
            settings,
            ..
        } = self.source.current();
        self.remember_usable_devices(&inventory);
        self.log_new_pod_problems(&inventory);

        let mut cached = self.take_or_fetch_node().await?;
        let request = gpu_operator::request(cached.node.labels());
        self.source.release_driver(request);
        let cordons = cordons::selectors(&cached.node, &inventory);
        self.source.cordon(cordons.clone());

        let mut requeue_after = jittered(self.resync_period());
        // A write before every driver has answered would only have to be made again.
        let awaits_driver = inventory
            .devices
            .iter()
            .any(|device| device.health().awaits_first_answer);
        if !awaits_driver {
            let problems = problems::detect(&inventory, &self.ever_usable, &cordons);
            self.record_events(&cached.node, &problems).await?;

            let desired = DesiredState::new(&inventory, &settings.kubernetes, &problems)
                .keeping_stable_labels(&cached.node, &inventory);
            if let Some(delay) = self.update_node(&mut cached.node, &desired).await? {
                requeue_after = delay;
            }
        }

        self.cached = Some(cached);
        Ok(requeue_after)
    }

    /// How often the Node is reconciled while nothing changes.
    fn resync_period(&self) -> Duration {
        if self.is_watched {
            events::REPEAT_INTERVAL / 8
        } else {
            POLL_INTERVAL
        }
    }

    fn remember_usable_devices(&mut self, inventory: &Inventory) {
        for device in &inventory.devices {
            if device.usable() {
                self.ever_usable.insert(device.id.clone());
            }
        }
    }

    fn log_new_pod_problems(&mut self, inventory: &Inventory) {
        let problems = problems::detect(inventory, &self.ever_usable, &[]);
        for problem in &problems {
            if let Some(pod) = &problem.pod
                && !self.last_problems.contains(problem)
            {
                tracing::warn!("under the pod {pod}, {}", problem.message);
            }
        }
        self.last_problems = problems;
    }

    async fn take_or_fetch_node(&mut self) -> Result<CachedNode, ApiError> {
        if let Some(cached) = self.cached.take()
            && (self.is_watched || cached.received_at.elapsed() < POLL_INTERVAL)
        {
            return Ok(cached);
        }
        Ok(CachedNode::new(self.api.get_own_node().await?))
    }

    async fn record_events(
        &mut self,
        node: &Node,
        problems: &[NodeProblem],
    ) -> Result<(), ApiError> {
        if !self.is_allowed(Permission::CreateEvents) {
            return Ok(());
        }
        match self.recorder.record(self.api, node, problems).await {
            Ok(()) => Ok(()),
            Err(error) => self.tolerate_forbidden(Permission::CreateEvents, error),
        }
    }

    /// Brings the Node to the desired state. If the rate limit puts that off, returns for how long.
    /// The first report of a fault is never put off.
    async fn update_node(
        &mut self,
        node: &mut Node,
        desired: &DesiredState,
    ) -> Result<Option<Duration>, ApiError> {
        let patch = desired.patch(node);
        let status_patch = if self.is_allowed(Permission::PatchStatus) {
            desired.status_patch(node, &Time(Timestamp::now()))
        } else {
            None
        };
        if patch.is_none() && status_patch.is_none() {
            return Ok(None);
        }

        let delay = self.rate_limiter.delay(Instant::now());
        let is_urgent = status_patch.is_some() && desired.has_unreported_fault(node);
        if !delay.is_zero() && !is_urgent {
            return Ok(Some(delay));
        }

        self.send_patches(node, patch, status_patch).await?;
        if delay.is_zero() {
            self.rate_limiter.record_write(Instant::now());
        }
        tracing::info!("updated the Node {}", self.api.node_name);
        Ok(None)
    }

    /// Replaces `node` with what the API server has stored.
    async fn send_patches(
        &mut self,
        node: &mut Node,
        patch: Option<Value>,
        status_patch: Option<Value>,
    ) -> Result<(), ApiError> {
        let nodes = self.api.nodes().await?;
        let name = &self.api.node_name;
        let parameters = PatchParams::default();

        // A failure to write the labels must not keep the condition back, so it is returned last.
        let mut patch_outcome = Ok(());
        if let Some(patch) = patch {
            match with_timeout(nodes.patch(name, &parameters, &Patch::Merge(patch))).await {
                Ok(stored) => *node = stored,
                Err(error) => patch_outcome = Err(error),
            }
        }

        if let Some(patch) = status_patch {
            let patch = Patch::Strategic(patch);
            match with_timeout(nodes.patch_status(name, &parameters, &patch)).await {
                Ok(stored) => *node = stored,
                Err(error) => self.tolerate_forbidden(Permission::PatchStatus, error)?,
            }
        }
        patch_outcome
    }
}
