//! What the agent's threads share. No lock here is held across I/O, so the runtime's thread never waits for a disk.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use devagent_catalog::{DeviceId, Inventory, Node};
use devagent_exporters::kubernetes::Mode;
use tokio::sync::{oneshot, watch};

use crate::base::failure::{Code, Result};
use crate::base::sync::lock;
use crate::config::keys::Config;
use crate::daemon::demand::Demand;
use crate::daemon::event_stream::EventStream;
use crate::daemon::export_threads::ExportProgress;
use crate::daemon::input::{Input, Reply};
use crate::daemon::limits::Limits;
use crate::daemon::privacy::Privacy;
use crate::daemon::problems::Problems;
use crate::daemon::recorder::{self, RecorderHandle};
use crate::daemon::waiting_room::WaitingRoom;
use crate::health::saved::History;
use crate::leases::credentials::Credentials;
use crate::leases::holdings::Holdings;
use crate::leases::published::PublishedInventory;
use crate::leases::service::LeaseService;
use crate::machine::host::Machine;
use crate::machine::nvidia::dcgm::CardFacts;
use crate::protocol::events::{Event, HealthChange};
use crate::protocol::privacy::Viewer;

/// How long a reader waits for the lease thread before it makes do with the last copy.
const FRESH_HOLDINGS: Duration = Duration::from_secs(1);

/// How long a request waits for the history's disk.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Work for the lease thread.
pub(super) type LeaseJob = Box<dyn FnOnce(&mut LeaseService, &mut WaitingRoom) + Send>;

pub(super) struct Agent {
    published: Mutex<PublishedInventory>,
    history: Mutex<History>,
    holdings: Mutex<Arc<Holdings>>,
    config: Mutex<Arc<Config>>,
    pub vendor_facts: Mutex<CardFacts>,
    pub demand: Demand,
    /// What must yet happen before pods can get devices.
    pub awaited: Mutex<BTreeSet<String>>,
    pub events: EventStream,
    privacy: Privacy,
    pub limits: Limits,
    /// What users' own ledgers call this machine.
    pub machine: String,
    pub exports: Mutex<ExportProgress>,
    pub problems: Arc<Problems>,
    monitor: mpsc::Sender<Input>,
    lease_thread: mpsc::Sender<LeaseJob>,
    pub kubernetes: Option<Mode>,
    pub demo: Option<String>,
    pub metrics_address: watch::Sender<Option<SocketAddr>>,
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
            published: Mutex::new(PublishedInventory::new(no_devices, Arc::default())),
            history: Mutex::default(),
            holdings: Mutex::default(),
            config: Mutex::default(),
            vendor_facts: Mutex::default(),
            demand: Demand::default(),
            awaited: Mutex::default(),
            events: EventStream::new(recorder),
            limits: Limits::now(),
            machine: machine.key_for_users(),
            privacy: Privacy::new(machine.root.clone()),
            exports: Mutex::default(),
            problems: Arc::default(),
            monitor,
            lease_thread,
            kubernetes,
            demo,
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
    }

    /// What a client may see. `peer` is `None` for one on the network.
    pub async fn viewer(&self, peer: Option<Credentials>) -> Viewer {
        self.privacy.viewer(peer, &self.config(), &self.published().inventory).await
    }

    /// Returns once what has happened so far is in the history, or has had its time, and says which. `saves_holds` is for
    /// an agent that stops.
    pub async fn flush_history(&self, saves_holds: bool) -> bool {
        self.fresh_holdings().await;
        // The lease thread passes its events on between two jobs.
        let has_events = tokio::time::timeout(FRESH_HOLDINGS, self.with_leases(|_| Ok(()))).await.is_ok();
        self.flush_recorder(saves_holds).await && has_events
    }

    /// The same for only the events that the recorder has been sent.
    pub async fn flush_recorder(&self, saves_holds: bool) -> bool {
        let (done, written) = oneshot::channel();
        self.events.recorder.send(recorder::Input::Flush(saves_holds, Box::new(move || done.send(()).unwrap_or(()))));
        matches!(tokio::time::timeout(FLUSH_TIMEOUT, written).await, Ok(Ok(())))
    }

    pub fn published(&self) -> PublishedInventory {
        lock(&self.published).clone()
    }

    pub fn publish(&self, published: PublishedInventory, history: History, is_settling: bool) {
        let inventory = published.inventory.clone();
        *lock(&self.history) = history;
        *lock(&self.published) = published;
        self.events.publish(Event::DevicesChanged { inventory, is_settling });
        self.send_lease_job(|_, _| {}); // It follows the inventory whenever it wakes.
    }

    pub fn history(&self, device: &DeviceId) -> Vec<HealthChange> {
        lock(&self.history).get(device).into_iter().flatten().cloned().collect()
    }

    /// Who held what a moment ago.
    pub fn holdings(&self) -> Arc<Holdings> {
        lock(&self.holdings).clone()
    }

    /// Who holds what now, with every holder checked for life.
    pub async fn fresh_holdings(&self) -> Arc<Holdings> {
        let fresh = self.with_leases(|service| Ok(Arc::new(service.holdings())));
        match tokio::time::timeout(FRESH_HOLDINGS, fresh).await {
            Ok(Ok(holdings)) => holdings,
            _ => self.holdings(),
        }
    }

    pub fn publish_holdings(&self, holdings: Holdings) {
        *lock(&self.holdings) = Arc::new(holdings);
    }

    /// Runs `work` on the lease thread, unless this future is dropped before its turn.
    pub async fn with_leases<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut LeaseService) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.send_lease_job(move |service, _| {
            if !reply.is_closed() {
                let _ = reply.send(work(service)); // The client has gone.
            }
        });
        answer.await.unwrap_or_else(|_| Err(Code::Failed.because("the agent has stopped keeping leases")))
    }

    pub fn send_lease_job(&self, job: impl FnOnce(&mut LeaseService, &mut WaitingRoom) + Send + 'static) {
        let _ = self.lease_thread.send(Box::new(job)); // Whoever waits for an answer learns that the thread has ended.
    }

    /// Returns once the exported files show what is published, or have had their time.
    pub async fn wait_for_exports(&self) {
        let progress = lock(&self.exports).clone();
        progress.wait().await;
    }

    /// Returns once the monitor and the lease thread have both answered.
    pub async fn ping(&self) -> Result<()> {
        self.ask(Input::Ping).await?;
        self.with_leases(|_| Ok(())).await
    }

    pub fn send(&self, input: Input) {
        let _ = self.monitor.send(input); // Whoever waits for an answer learns that the thread has ended.
    }

    /// Returns once the monitor has acted and published the result.
    pub async fn ask(&self, input: impl FnOnce(Reply) -> Input) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.send(input(reply));
        answer.await.unwrap_or_else(|_| Err(Code::Failed.because("the agent has stopped watching the devices")))
    }
}
