//! The agent. Each kind of work that can block has a thread of its own:
//!
//! - `monitor/` watches the machine, and publishes inventories;
//! - `lease_thread.rs` keeps the ledger and serves the queue;
//! - `export_threads.rs` writes the exported files;
//! - `sample_thread.rs` takes the readings, and `recorder/` writes the history;
//! - `hooks/` runs the site's hooks;
//! - `repair_thread.rs` resets, reboots and tests;
//! - `job_reports.rs` has the jobs' reports written to the shared folder;
//! - `slurm_thread.rs` finds Slurm's jobs, drains the node and tells a fault's victims;
//! - `summary_thread.rs` keeps the node's summary in Slurm;
//! - `socket.rs` makes the socket again if it is deleted.
//!
//! A single-threaded runtime answers the API and the kubelet from what those have published.

mod acceptor;
mod account;
mod admission;
mod api;
mod connection;
mod conversation;
mod demand;
mod event_stream;
mod export_threads;
mod hooks;
mod idle_time;
mod input;
mod job_reports;
mod kubelet;
pub mod last_config;
mod last_holders;
mod lease_schedule;
mod lease_thread;
mod limits;
mod metrics;
mod monitor;
mod peer;
mod peer_limits;
mod pod_remarks;
mod privacy;
mod problems;
mod recorder;
mod repair_desk;
mod repair_thread;
mod report_queue;
mod rousing;
mod sample_thread;
mod slurm_thread;
mod socket;
mod state;
mod summary_thread;
mod tasks;
#[cfg(test)]
mod tests;
mod waiting_room;

use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use devagent_catalog::text;
use devagent_exporters::kubernetes::{Mode, PodRemarks};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{Receiver, UnboundedReceiver, unbounded_channel};

use self::input::Input;
use self::lease_thread::LeaseThread;
use self::monitor::Monitor;
use self::repair_thread::RepairSettings;
use self::slurm_thread::{RequestQueues, SlurmThread};
use self::socket::SocketKeeper;
use self::state::Agent;
use crate::base::failure::{Code, Failure, Result, cannot};
use crate::base::{beacon, digest, files, private_folder};
use crate::caller::job;
use crate::config::file::ConfigFile;
use crate::config::global::{Global, state_link};
use crate::confine::guard::Guard;
use crate::leases::binding::LayoutCache;
use crate::leases::copy::LedgerCopy;
use crate::leases::exits::ExitWatch;
use crate::leases::service::LeaseService;
use crate::leases::store::{self, Store};
use crate::machine::host::Machine;
use crate::slurm::controller::Request;
use crate::telemetry::source::SampleSource;

pub struct ServeSettings {
    pub global: Global,
    pub machine: Machine,
    /// The name of the built-in machine, if it is one.
    pub demo: Option<String>,
    pub config_file: ConfigFile,
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub kubernetes: Option<Mode>,
}

/// Serves until a signal ends the agent.
pub fn serve(settings: ServeSettings) -> Result<()> {
    // This comes before any other program is started, which would inherit the guard's descriptor.
    let guard = Guard::inherit(&settings.machine.root);
    limits::raise_file_limit();

    let socket = settings.socket.clone();
    let socket_lock = socket::lock(&socket)?;
    let _state_lock = lock_state_folder(&settings.state_dir)?;
    if let Err(failure) = link_state_folder(&socket, &settings.state_dir) {
        tracing::warn!("{failure}");
    }
    let config_copy = last_config::copy_in(&settings.state_dir);

    let mut repair = RepairSettings {
        machine: settings.machine.clone(),
        global: settings.global.clone(),
        state_dir: settings.state_dir.clone(),
    };
    repair.global.socket = Some(socket.clone());

    // Once the beacon is lit, no command keeps leases by itself. The leases that `start_threads`
    // takes over are therefore all that there are.
    let beacon = beacon::bind(&socket)
        .inspect_err(|error| tracing::warn!("cannot announce the agent beside its socket: {error}"))
        .ok();
    let (agent, remarks) = start_threads(settings, guard)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(cannot_serve)?;
    runtime.block_on(agent.wait_for_exports());
    runtime.spawn(pod_remarks::record(agent.clone(), remarks));

    let (listener_sender, listeners) = unbounded_channel();
    let keeper = SocketKeeper {
        path: socket.clone(),
        lock: socket_lock,
        beacon,
        listeners: listener_sender,
    };
    keeper.listen()?;
    spawn_with("socket", &agent, move |agent| keeper.run(&agent.problems))?;
    spawn_with("repair", &agent, move |agent| {
        repair_thread::run(agent, &repair)
    })?;

    let devices = text::counted(agent.published().inventory.devices.len(), "device");
    tracing::info!("serving {devices} at {}", socket.display());
    let result = runtime.block_on(run(agent, listeners));

    // Dropping the runtime would drop the connections, and so take their waiters out of the queue
    // that the next agent is to find.
    std::mem::forget(runtime);
    result.map_err(cannot_serve)?;
    files::remove(&config_copy)
}

/// Waits for as long as another agent uses the folder.
fn lock_state_folder(state_dir: &Path) -> Result<File> {
    fs::create_dir_all(state_dir).map_err(cannot("create", state_dir))?;
    files::lock(&state_dir.join("lock"), || {
        tracing::info!(
            "another agent uses {}; waiting for it to end",
            state_dir.display()
        );
    })
}

/// Lets a command find the state folder after the agent and its socket have gone.
fn link_state_folder(socket: &Path, state_dir: &Path) -> Result<()> {
    let link = state_link(socket);
    let target = state_dir
        .canonicalize()
        .map_err(cannot("find", state_dir))?;
    if link.canonicalize().is_ok_and(|found| found == target) {
        return Ok(());
    }

    files::remove(&link)?;
    std::os::unix::fs::symlink(target, &link).map_err(cannot("create", &link))
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(work)
        .map_err(cannot_serve)?;
    Ok(())
}

fn spawn_with(
    name: &str,
    agent: &Arc<Agent>,
    work: impl FnOnce(&Agent) + Send + 'static,
) -> Result<()> {
    let agent = agent.clone();
    spawn(name, move || work(&agent))
}

/// Starts a thread that sends requests to Slurm's controller.
fn spawn_slurm_queue(
    name: &str,
    answers: &mpsc::Sender<slurm_thread::Message>,
) -> Result<mpsc::Sender<Request>> {
    let (sender, requests) = mpsc::channel();
    let answers = answers.clone();
    spawn(name, move || {
        slurm_thread::ask_controller(&requests, &answers)
    })?;
    Ok(sender)
}

fn cannot_serve(error: io::Error) -> Failure {
    Code::Failed.because(format!("cannot serve: {error}"))
}

/// Returns once a first inventory and the ledger are published.
fn start_threads(
    settings: ServeSettings,
    guard: Guard,
) -> Result<(Arc<Agent>, Receiver<PodRemarks>)> {
    let ServeSettings {
        machine,
        demo,
        config_file,
        state_dir,
        kubernetes,
        ..
    } = settings;
    let (input_sender, inputs) = mpsc::channel();
    let (job_sender, jobs) = mpsc::channel();
    let (slurm_sender, slurm_messages) = mpsc::channel();
    let (history, mut recorder) = recorder::channel(&state_dir, machine.boot());
    let remarks = pod_remarks::follow(&mut recorder);

    let sample_source = SampleSource::new(machine.root.clone(), demo.is_some());
    let agent = Agent::new(
        input_sender.clone(),
        job_sender,
        kubernetes,
        demo,
        &machine,
        history,
    );
    let agent = Arc::new(agent);
    let mut monitor = Monitor::new(
        agent.clone(),
        machine.clone(),
        config_file,
        &state_dir,
        input_sender,
        slurm_sender.clone(),
    )?;

    // Slurm's jobs must be known before any device is handed out.
    let last_report = agent.published().sightings.slurm.clone();
    let queues = RequestQueues {
        questions: spawn_slurm_queue("slurm-questions", &slurm_sender)?,
        states: spawn_slurm_queue("slurm-drain", &slurm_sender)?,
        victims: spawn_slurm_queue("slurm-victims", &slurm_sender)?,
    };
    let mut slurm = SlurmThread::new(&machine.root, &last_report, queues);
    monitor.handle_batch(slurm.look(&agent));

    let mut store = Store::new(&state_dir, LedgerCopy::of_agent(&state_dir), machine.boot());
    store.is_first_of_boot = monitor.is_first_of_boot;
    let exits = ExitWatch::with_pidfds(agent.limits.pidfds);
    let exit_signal = exits.signal();
    let mut service = LeaseService::new(agent.published(), store, exits);
    take_over_users_ledgers(&mut service, &machine);
    service.layout = LayoutCache::new(machine.root.clone());
    service.enforcer = Some(lease_thread::enforcer(guard, agent.problems.clone()));
    let leases = LeaseThread::new(agent.clone(), service);

    let is_restart = monitor.is_restart;
    let sample_channel = monitor.sample_channel();
    let root = machine.root.folder().map(Path::to_owned);
    job_reports::start(&agent, &mut recorder, &machine.root, &state_dir).map_err(cannot_serve)?;
    spawn("monitor", move || monitor.run(&inputs))?;
    spawn("leases", move || leases.run(&jobs))?;
    spawn_with("history", &agent, move |agent| {
        recorder.run(&agent.problems, &agent.hooks, is_restart)
    })?;
    spawn_with("samples", &agent, move |agent| {
        sample_thread::run(agent, sample_source, &sample_channel);
    })?;
    spawn_with("summary", &agent, move |agent| {
        summary_thread::run(agent, root)
    })?;
    spawn_with("slurm", &agent, move |agent| {
        slurm.run(agent, &slurm_messages)
    })?;
    if let Some(signal) = exit_signal {
        spawn_with("exits", &agent, move |agent| {
            lease_thread::follow_exits(agent, &signal)
        })?;
    }
    Ok((agent, remarks))
}

/// Takes over the leases that users took while there was no agent. A ledger that is not in the
/// usual place is handed over by its user's next command.
fn take_over_users_ledgers(service: &mut LeaseService, machine: &Machine) {
    let parent = parent_of_users_folders(machine);
    let name = digest::of(&machine.key_for_users());

    for (uid, folder) in private_folder::of_all_users(&parent, &name) {
        let copy = private_folder::public_file(&parent, uid, &name);
        let result = match store::read_users_ledger(Some(&folder), &copy, uid, &machine.boot()) {
            Ok(Some(ledger)) => service.take_over_ledger(uid, &ledger, job::of_process),
            Ok(None) => Ok(()),
            Err(failure) => Err(failure),
        };
        if let Err(failure) = result {
            tracing::warn!(
                "the leases that uid {uid} took without an agent are not in force: {}",
                text::printable(&failure.message)
            );
        }
    }
}

/// An agent in a container finds the users' folders below the host's root.
fn parent_of_users_folders(machine: &Machine) -> PathBuf {
    let own = private_folder::parent();
    if !machine.root.is_live() {
        return own;
    }
    machine.root.locate(&own.to_string_lossy()).unwrap_or(own)
}

async fn run(agent: Arc<Agent>, listeners: UnboundedReceiver<UnixListener>) -> io::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;

    tokio::spawn(acceptor::serve_socket(
        listeners,
        agent.clone(),
        api::router(agent.clone()),
    ));
    tokio::spawn(tasks::serve_metrics(agent.clone()));
    tokio::spawn(tasks::feed_watchdog(agent.clone()));
    let kubelet = tokio::spawn(kubelet::serve(agent.clone()));
    tasks::notify_systemd(NotifyState::Ready);

    loop {
        tokio::select! {
            _ = hangup.recv() => agent.send(Input::Reload),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }

    // The socket stays, so that commands wait for the next agent and start no ledger of their own.
    tracing::info!("stopping");
    // The task removes the kubelet's sockets as it is dropped, which the runtime's end would not do.
    kubelet.abort();
    if let Err(error) = kubelet.await
        && error.is_panic()
    {
        tracing::warn!("the kubelet's side had failed: {error}");
    }
    agent.close_history().await;
    Ok(())
}
