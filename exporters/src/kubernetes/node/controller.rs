//! The controller of the agent's own Node. It keeps the labels, the summary, the conditions and the
//! taint current, has Events recorded, and follows the annotations that an operator sets.

use std::time::Duration;

use devagent_catalog::Inventory;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::Resource;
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
use crate::kubernetes::node::event_log::{EventLog, REPEAT_INTERVAL};
use crate::kubernetes::node::events::{self, Problems};
use crate::kubernetes::node::forget::ForgetAnnotation;
use crate::kubernetes::node::gpu_operator;
use crate::kubernetes::node::problems::{self, NodeProblem};
use crate::kubernetes::node::rate_limiter::RateLimiter;
use crate::kubernetes::node::repair::WaitLimit;
use crate::kubernetes::retry::{Backoff, FORBIDDEN_RETRY, jittered};
use crate::kubernetes::source::{Part, Source, View};

/// How often the Node is fetched while it cannot be watched.
const POLL_INTERVAL: Duration = Duration::from_secs(300);
/// The pause before each reconciliation, which makes one write of a change to several devices.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// A driver that has not answered after this long is not merely slow to start.
const DRIVER_PATIENCE: Duration = Duration::from_secs(30);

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
    /// Since when a driver has yet to answer.
    awaits_driver_since: Option<Instant>,
    /// The problems at the last reconciliation, so that each is logged only when it begins.
    last_problems: Vec<NodeProblem>,
    recorder: watch::Sender<Problems>,
    forget: ForgetAnnotation,
    rate_limiter: RateLimiter,
    /// Until when the conditions are left alone. The first release's manifest does not allow them.
    status_forbidden_until: Option<Instant>,
    has_warned_of_access: bool,
}

/// Runs until the future is dropped.
pub(crate) async fn run(source: &dyn Source, api: &ApiServer) {
    let (sender, watched_node) = watch::channel(None);
    let (recorder, problems) = watch::channel(Problems::default());
    let field_selector = format!("metadata.name={}", api.node_name);
    let log = EventLog::open(&source.current().settings.kubernetes).await;
    tokio::join!(
        list_watch::run(api, &field_selector, |event| forward_event(event, &sender)),
        events::run(api, log, problems),
        NodeController::new(source, api, recorder).run(watched_node)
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
    fn new(source: &'a dyn Source, api: &'a ApiServer, recorder: watch::Sender<Problems>) -> Self {
        Self {
            source,
            api,
            cached: None,
            is_watched: false,
            awaits_driver_since: None,
            last_problems: Vec::new(),
            recorder,
            forget: ForgetAnnotation::default(),
            rate_limiter: RateLimiter::new(Instant::now()),
            status_forbidden_until: None,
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

    /// Returns how soon the next reconciliation is due. A failure leaves the cache empty, so the
    /// Node is then fetched anew.
    async fn reconcile(&mut self) -> Result<Duration, ApiError> {
        let View {
            inventory,
            settings,
            ..
        } = self.source.current();
        let wait_limit = WaitLimit::starting_now(settings.kubernetes.wait_limit);
        self.log_new_pod_problems(&inventory, wait_limit);

        let mut cached = self.take_or_fetch_node().await?;
        let request = gpu_operator::request(cached.node.labels());
        self.source.release_driver(request);
        let cordons = cordons::selectors(&cached.node, &inventory);
        self.source.cordon(cordons.clone());

        let mut requeue_after = jittered(self.resync_period());
        if let Some(left) = wait_limit.next_end(&inventory) {
            requeue_after = requeue_after.min(left);
        }
        // A write before every driver has answered would only have to be made again.
        let patience = self.patience_for_driver(&inventory);
        if let Some(left) = patience
            && !left.is_zero()
        {
            requeue_after = left;
        } else {
            let problems = problems::detect(&inventory, &cordons, wait_limit);
            let mut desired = DesiredState::new(&inventory, &settings.kubernetes, &problems)
                .keeping_stable_labels(&cached.node, &inventory);

            // No failure of one of these steps keeps another back.
            let mut forgotten = Ok(());
            let node = &mut cached.node;
            if patience.is_some() {
                desired = desired.without_driver(node, &inventory);
            } else {
                forgotten = self
                    .forget
                    .follow(self.source, self.api, node, &inventory)
                    .await;
            }
            desired = desired.with_reboot_request(node, &settings.kubernetes);
            self.record_events(node, problems);
            if let Some(delay) = self.update_node(node, &desired).await? {
                requeue_after = delay;
            }
            forgotten?;
        }

        self.cached = Some(cached);
        Ok(requeue_after)
    }

    /// How often the Node is reconciled while nothing changes.
    fn resync_period(&self) -> Duration {
        if self.is_watched {
            REPEAT_INTERVAL / 8
        } else {
            POLL_INTERVAL
        }
    }

    /// How much longer a driver's answer is waited for. `None` if every driver has answered.
    fn patience_for_driver(&mut self, inventory: &Inventory) -> Option<Duration> {
        let mut devices = inventory.devices.iter();
        if !devices.any(|device| device.startup.awaits_answer) {
            self.awaits_driver_since = None;
            return None;
        }
        let since = self.awaits_driver_since.get_or_insert_with(Instant::now);
        Some(DRIVER_PATIENCE.saturating_sub(since.elapsed()))
    }

    fn log_new_pod_problems(&mut self, inventory: &Inventory, wait_limit: WaitLimit) {
        let problems = problems::detect(inventory, &[], wait_limit);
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

    fn record_events(&mut self, node: &Node, mut list: Vec<NodeProblem>) {
        list.extend(self.forget.refusals());
        let node = node.object_ref(&());
        self.recorder.send_replace(Problems { node, list });
    }

    fn status_patch(&self, node: &Node, desired: &DesiredState) -> Option<Value> {
        if self
            .status_forbidden_until
            .is_some_and(|until| Instant::now() < until)
        {
            return None;
        }
        desired.status_patch(node, &Time(Timestamp::now()))
    }

    /// Brings the Node to the desired state. If the rate limit puts that off, returns for how long.
    /// The first report of a fault is never put off.
    async fn update_node(
        &mut self,
        node: &mut Node,
        desired: &DesiredState,
    ) -> Result<Option<Duration>, ApiError> {
        if desired.patch(node).is_none() && self.status_patch(node, desired).is_none() {
            return Ok(None);
        }

        let delay = self.rate_limiter.delay(Instant::now());
        if delay.is_zero() {
            self.send_patches(node, desired).await?;
            self.rate_limiter.record_write(Instant::now());
            return Ok(None);
        }

        if let Some(urgent) = desired.first_report(node)
            && self.status_patch(node, &urgent).is_some()
        {
            self.send_patches(node, &urgent).await?;
        }
        Ok(Some(delay))
    }

    /// Replaces `node` with what the API server has stored.
    async fn send_patches(
        &mut self,
        node: &mut Node,
        desired: &DesiredState,
    ) -> Result<(), ApiError> {
        let nodes = self.api.nodes().await?;
        let name = &self.api.node_name;
        let parameters = PatchParams::default();

        // A failure to write the labels must not keep the condition back, so it is returned last.
        let mut patch_outcome = Ok(());
        if let Some(patch) = desired.patch(node) {
            match with_timeout(nodes.patch(name, &parameters, &Patch::Merge(patch))).await {
                Ok(stored) => *node = stored,
                Err(error) => patch_outcome = Err(error),
            }
        }

        if let Some(patch) = self.status_patch(node, desired) {
            let patch = Patch::Strategic(patch);
            match with_timeout(nodes.patch_status(name, &parameters, &patch)).await {
                Ok(stored) => *node = stored,
                Err(error @ ApiError::Forbidden(_)) => {
                    self.status_forbidden_until = Some(Instant::now() + jittered(FORBIDDEN_RETRY));
                    self.warn_of_access_once(&error);
                }
                Err(error) => return Err(error),
            }
        }

        patch_outcome?;
        tracing::info!("updated the Node {}", self.api.node_name);
        Ok(())
    }
}
