//! The device plugin: one gRPC server for each resource name, each registered with the kubelet.

mod admission;
mod context;
mod pods;
mod registration;
mod role;
mod service;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::context::Context;
use self::pods::PodTracker;
pub(super) use self::role::Role;
use crate::kubernetes::api_server::ApiServer;
use crate::kubernetes::blocking;
use crate::kubernetes::channel::send_if_changed;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::plugin_devices::PluginDevices;
use crate::kubernetes::source::{PodReport, Source};
use crate::settings::kubernetes::KUBELET_FOLDER;

const DRIVERS_STEP: &str = "the drivers' first answers";

/// The main loop, which has the other end of each channel in the servers' [`Context`].
struct Plugin {
    role: Role,
    context: Context,
    pods: PodTracker,
    source_changes: watch::Receiver<()>,
    /// Whether something has changed since the devices were last published.
    must_publish: bool,
    devices: watch::Sender<Arc<PluginDevices>>,
    allocations: mpsc::UnboundedReceiver<PodAllocation>,
    refresh_requests: mpsc::UnboundedReceiver<oneshot::Sender<()>>,
    /// The registrations and calls that wait for a list of pods.
    refresh_replies: Vec<oneshot::Sender<()>>,
    folder_changes: watch::Sender<()>,
    /// `None` while the folder is missing or inotify is exhausted. Each registration also looks at
    /// the folder on a timer.
    folder_watcher: Option<RecommendedWatcher>,
    served_resources: BTreeSet<String>,
    servers: JoinSet<()>,
}

/// Serves the kubelet until the future is dropped.
pub(super) async fn serve(source: Arc<dyn Source>, api: Arc<ApiServer>, role: Role) {
    let folder = folder();
    source.awaits(DRIVERS_STEP, true);
    registration::remove_stale_sockets(&folder).await;
    Plugin::new(source, api, folder, role).run().await;
}

/// The folder that has the kubelet's socket and those of its plugins.
pub(super) fn folder() -> PathBuf {
    Path::new(KUBELET_FOLDER).join("device-plugins")
}

impl Plugin {
    fn new(source: Arc<dyn Source>, api: Arc<ApiServer>, folder: PathBuf, role: Role) -> Self {
        let source_changes = source.changes();
        let pods = PodTracker::new(&*source, api);
        let devices = watch::Sender::new(Arc::new(PluginDevices::new(&source.current(), &[])));
        let folder_changes = watch::Sender::new(());
        let (allocation_sender, allocations) = mpsc::unbounded_channel();
        let (refresh_sender, refresh_requests) = mpsc::unbounded_channel();

        Self {
            role,
            context: Context {
                source,
                folder,
                devices: devices.subscribe(),
                folder_changes: folder_changes.subscribe(),
                allocations: allocation_sender,
                refresh_requests: refresh_sender,
                admission: Arc::default(),
            },
            pods,
            source_changes,
            must_publish: true,
            devices,
            allocations,
            refresh_requests,
            refresh_replies: Vec::new(),
            folder_changes,
            folder_watcher: None,
            served_resources: BTreeSet::new(),
            servers: JoinSet::new(),
        }
    }

    async fn run(mut self) {
        loop {
            if self.pods.next_poll() <= Instant::now() {
                self.ensure_folder_is_watched().await;
                self.poll_pods().await;
            }

            // A report must have all that was allocated under the offer before it. So nothing may
            // be awaited between emptying this channel and publishing.
            while let Ok(allocation) = self.allocations.try_recv() {
                self.add_allocation(allocation);
            }
            if self.must_publish || self.source_changes.has_changed().unwrap_or(false) {
                self.publish();
            }

            self.answer_refresh_requests();
            self.wait_for_work().await;
        }
    }

    async fn ensure_folder_is_watched(&mut self) {
        if self.folder_watcher.is_some() {
            return;
        }

        let folder = self.context.folder.clone();
        let changes = self.folder_changes.clone();
        match blocking::run(move || watch_folder(&folder, changes)).await {
            Ok(watcher) => self.folder_watcher = Some(watcher),
            Err(error) => {
                tracing::debug!("cannot watch {}: {error}", self.context.folder.display())
            }
        }
    }

    async fn poll_pods(&mut self) {
        if self.pods.poll(&*self.context.source).await {
            self.must_publish = true;
        }
        if !self.refresh_replies.is_empty() && !self.pods.has_list() {
            self.pods.poll_soon();
        }
    }

    fn add_allocation(&mut self, allocation: PodAllocation) {
        self.pods.add_pending(allocation);
        self.must_publish = true;
    }

    /// Works the offer out anew, reports the pods to the agent, and hands the offer to the servers.
    fn publish(&mut self) {
        self.must_publish = false;
        self.source_changes.mark_unchanged();

        let from_kubelet = self.pods.allocations().unwrap_or_default();
        let allocations = self.role.with_claims(from_kubelet);
        let view = self.context.source.current();
        let mut devices = PluginDevices::new(&view, &allocations);
        devices.keep_slot_ids_of(&self.devices.borrow());
        if self.pods.are_groups_frozen() {
            devices.keep_groups_of(&self.devices.borrow());
        }
        let devices = Arc::new(devices);

        if self.pods.has_list() {
            self.report(&devices.report);
        }
        self.devices.send_replace(devices.clone());
        self.start_new_servers(&devices);

        let awaits_driver = view
            .inventory
            .devices
            .iter()
            .any(|device| device.health().awaits_first_answer);
        self.context.source.awaits(DRIVERS_STEP, awaits_driver);
    }

    fn report(&self, report: &PodReport) {
        match &self.role {
            Role::Alone => self.context.source.report(PodReport {
                is_stale: !self.pods.is_current(),
                ..report.clone()
            }),
            Role::BesideDriver {
                resource, tokens, ..
            } => {
                let mut own = report.allocations.clone();
                own.retain(|allocation| allocation.resource == *resource);
                send_if_changed(tokens, own);
            }
        }
    }

    /// No server is ever stopped: a resource whose devices are gone stays registered with none.
    fn start_new_servers(&mut self, devices: &PluginDevices) {
        for resource in devices.resources.keys() {
            if self.role.serves(resource) && self.served_resources.insert(resource.clone()) {
                self.context
                    .source
                    .awaits(&registration::step_name(resource), true);
                self.servers.spawn(registration::keep_registered(
                    resource.clone(),
                    self.context.clone(),
                ));
            }
        }
    }

    fn answer_refresh_requests(&mut self) {
        if !self.pods.has_list() {
            return;
        }
        for reply in self.refresh_replies.drain(..) {
            // This fails only if the one who asked has given up.
            let _ = reply.send(());
        }
    }

    async fn wait_for_work(&mut self) {
        tokio::select! {
            () = tokio::time::sleep_until(self.pods.next_poll()) => {}
            Ok(()) = self.source_changes.changed() => self.must_publish = true,
            () = self.role.claims_changed() => self.must_publish = true,
            Some(allocation) = self.allocations.recv() => self.add_allocation(allocation),
            Some(reply) = self.refresh_requests.recv() => {
                self.refresh_replies.push(reply);
                self.pods.poll_now();
            }
        }
    }
}

/// Fires `changes` whenever a file in the folder is made or removed.
fn watch_folder(folder: &Path, changes: watch::Sender<()>) -> io::Result<RecommendedWatcher> {
    // A missing folder fails here, before a watcher and its thread are started.
    folder.metadata()?;

    let kinds = EventKindMask::CREATE | EventKindMask::REMOVE;
    let config = notify::Config::default().with_event_kinds(kinds);
    let mut watcher = RecommendedWatcher::new(move |_| changes.send_replace(()), config)
        .map_err(io::Error::other)?;
    watcher
        .watch(folder, RecursiveMode::NonRecursive)
        .map_err(io::Error::other)?;
    Ok(watcher)
}
