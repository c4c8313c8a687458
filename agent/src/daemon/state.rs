//! What the agent's threads share. No lock here is held across I/O, so the runtime's thread never
//! waits for a disk.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use devagent_catalog::{DeviceId, Inventory, Node, Problem};
use devagent_exporters::kubernetes::Mode;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use crate::base::failure::{Code, Result};
use crate::base::sync::lock;
use crate::config::keys::Config;
use crate::daemon::demand::Demand;
use crate::daemon::event_stream::EventStream;
use crate::daemon::export_threads::ExportProgress;
use crate::daemon::hooks::Hooks;
use crate::daemon::idle_time::IdleTime;
use crate::daemon::input::{Input, Reply};
use crate::daemon::limits::Limits;
use crate::daemon::privacy::Privacy;
use crate::daemon::problems::Problems;
use crate::daemon::recorder::RecorderHandle;
use crate::daemon::repair_desk::RepairDesk;
use crate::daemon::report_queue::ReportQueue;
use crate::daemon::waiting_room::WaitingRoom;
use crate::health::saved::History;
use crate::leases::credentials::Credentials;
use crate::leases::holdings::Holdings;
use crate::leases::published::PublishedInventory;
use crate::leases::service::LeaseService;
use crate::machine::host::Machine;
use crate::machine::nvidia::dcgm::CardFacts;
use crate::machine::nvidia::rest::RestingCards;
use crate::protocol::events::{Event, HealthChange};
use crate::protocol::privacy::Viewer;

/// How long a reader waits for the lease thread before it makes do with the last copy.
const LEASE_THREAD_TIMEOUT: Duration = Duration::from_secs(1);

/// Work for the lease thread.
pub(super) type LeaseJob = Box<dyn FnOnce(&mut LeaseService, &mut WaitingRoom) + Send>;

pub(super) struct Agent {
    pub kubernetes: Option<Mode>,
    /// The name of the built-in machine, if it is one.
    pub demo: Option<String>,
    /// What users' own ledgers call this machine.
    pub machine_key: String,
    pub limits: Limits,

    monitor: mpsc::Sender<Input>,
    lease_thread: mpsc::Sender<LeaseJob>,
    pub events: EventStream,
    pub hooks: Hooks,
    pub repairs: RepairDesk,
    pub reports: ReportQueue,

    config: Mutex<Arc<Config>>,
    published: Mutex<PublishedInventory>,
    health_history: Mutex<History>,
    holdings: Mutex<Arc<Holdings>>,
    privacy: Privacy,
    /// The folder from which the machine is read, unless that is in memory.
    pub root_folder: Option<PathBuf>,
    pub vendor_facts: Mutex<CardFacts>,
    pub resting_cards: watch::Sender<RestingCards>,
    pub demand: Demand,
    pub idle_time: IdleTime,
    /// What must yet happen before pods can get devices.
    pub awaited: Mutex<BTreeSet<String>>,
    pub exports: Mutex<ExportProgress>,
    pub problems: Arc<Problems>,
    pub metrics_address: watch::Sender<Option<SocketAddr>>,
    /// Counts the full scans.
    pub scans: AtomicU64,
}

impl Agent {
    pub fn new(
        monitor: mpsc::Sender<Input>,
        lease_thread: mpsc::Sender<LeaseJob>,
        kubernetes: Option<Mode>,
        demo: Option<String>,
        machine: &Machine,
        recorder: RecorderHandle,
    ) -> Self {
        let no_devices = Inventory::new(Node::default(), Vec::new());
        Self {
            kubernetes,
            demo,
            machine_key: machine.key_for_users(),
            limits: Limits::current(),
            monitor,
            lease_thread,
            events: EventStream::new(recorder),
            hooks: Hooks::default(),
            repairs: RepairDesk::default(),
            reports: ReportQueue::default(),
            config: Mutex::default(),
            published: Mutex::new(PublishedInventory::new(no_devices, Arc::default())),
            health_history: Mutex::default(),
            holdings: Mutex::default(),
            privacy: Privacy::new(machine.root.clone()),
            root_folder: machine.root.folder().map(Path::to_owned),
            vendor_facts: Mutex::default(),
            resting_cards: watch::Sender::default(),
            demand: Demand::default(),
            idle_time: IdleTime::default(),
            awaited: Mutex::default(),
            exports: Mutex::default(),
            problems: Arc::default(),
            metrics_address: watch::Sender::new(None),
            scans: AtomicU64::new(0),
        }
    }

    pub fn config(&self) -> Arc<Config> {
        lock(&self.config).clone()
    }

    pub fn set_config(&self, config: &Config) {
        *lock(&self.config) = Arc::new(config.clone());
        self.events.recorder.set_bound(config.history.max_mib);
        self.hooks.configure(&config.hooks);
    }

    /// All that keeps the agent from part of its work.
    pub fn all_problems(&self) -> Vec<Problem> {
        [self.problems.all(), self.hooks.problems()].concat()
    }

    /// What a client may see. `peer` is `None` for a client on the network.
    pub async fn viewer(&self, peer: Option<Credentials>) -> Viewer {
        self.privacy
            .viewer(peer, &self.config(), &self.published().inventory)
            .await
    }

    pub fn published(&self) -> PublishedInventory {
        lock(&self.published).clone()
    }

    pub fn publish(&self, published: PublishedInventory, history: History, is_settling: bool) {
        let inventory = published.inventory.clone();
        self.hooks.set_node_name(inventory.node.hostname.clone());
        *lock(&self.health_history) = history;
        *lock(&self.published) = published;
        self.events.publish(Event::DevicesChanged {
            inventory,
            is_settling,
        });

        // The lease thread follows the newest inventory whenever a job wakes it.
        self.send_lease_job(|_, _| {});
    }

    pub fn health_history(&self, device: &DeviceId) -> Vec<HealthChange> {
        match lock(&self.health_history).get(device) {
            Some(changes) => changes.iter().cloned().collect(),
            None => Vec::new(),
        }
    }

    /// Who held what a moment ago.
    pub fn holdings(&self) -> Arc<Holdings> {
        lock(&self.holdings).clone()
    }

    /// Who holds what now, with every holder checked for life. The last copy stands in if the lease
    /// thread does not answer in time.
    pub async fn fresh_holdings(&self) -> Arc<Holdings> {
        let fresh = self.with_leases(|service| Ok(Arc::new(service.holdings())));
        match timeout(LEASE_THREAD_TIMEOUT, fresh).await {
            Ok(Ok(holdings)) => holdings,
            Ok(Err(_)) | Err(_) => self.holdings(),
        }
    }

    pub fn publish_holdings(&self, holdings: Holdings) {
        *lock(&self.holdings) = Arc::new(holdings);
    }

    /// Waits for all that has happened so far to reach the history. Returns false if that takes too
    /// long.
    pub async fn flush_history(&self) -> bool {
        let has_lease_events = self.collect_lease_events().await;
        let is_written = self.events.recorder.flush().await;
        has_lease_events && is_written
    }

    /// Flushes the history, saves its open holds and ends the hooks, before the agent stops.
    pub async fn close_history(&self) {
        self.collect_lease_events().await;
        self.events.recorder.final_flush().await;
        self.reports.save().await;
        self.hooks.stop().await;
    }

    /// Has the lease thread end the leases that are over, and send its events to the recorder.
    /// Returns false if that takes too long.
    pub async fn collect_lease_events(&self) -> bool {
        self.fresh_holdings().await;
        // The lease thread sends its events between two jobs, so a second job must have its turn.
        timeout(LEASE_THREAD_TIMEOUT, self.with_leases(|_| Ok(())))
            .await
            .is_ok()
    }

    /// Returns once the exported files show what is published, or after a timeout.
    pub async fn wait_for_exports(&self) {
        let progress = lock(&self.exports).clone();
        progress.wait().await;
    }

    /// Returns once the monitor and the lease thread have both answered.
    pub async fn ping(&self) -> Result<()> {
        self.ask(Input::Ping).await?;
        self.with_leases(|_| Ok(())).await
    }

    /// Runs `work` on the lease thread, unless this future is dropped before its turn.
    pub async fn with_leases<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut LeaseService) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.send_lease_job(move |service, _| {
            if !reply.is_closed() {
                // The client may have gone meanwhile.
                let _ = reply.send(work(service));
            }
        });
        answer
            .await
            .map_err(|_| Code::Failed.because("the agent has stopped keeping leases"))?
    }

    pub fn send_lease_job(
        &self,
        job: impl FnOnce(&mut LeaseService, &mut WaitingRoom) + Send + 'static,
    ) {
        // If the thread has ended, the job is dropped, which wakes whoever waits for its answer.
        let _ = self.lease_thread.send(Box::new(job));
    }

    /// Sends an input to the monitor.
    pub fn send(&self, input: Input) {
        // If the thread has ended, the input is dropped, which wakes whoever waits for its answer.
        let _ = self.monitor.send(input);
    }

    /// Returns once the monitor has acted on an input and published the result.
    pub async fn ask<T>(&self, input: impl FnOnce(Reply<T>) -> Input) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.send(input(reply));
        answer
            .await
            .map_err(|_| Code::Failed.because("the agent has stopped watching the devices"))?
    }
}
