//! `devagent serve`. One thread watches the machine and publishes inventories; another answers requests from the last
//! one, so no request ever waits for a driver.

mod api;
mod bell;
mod chores;
mod connections;
mod exports;
mod kubelet;
mod metrics;
mod monitor;
mod nvml_state;
mod shared;
mod socket;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use devagent_catalog::text;
use devagent_exporters::kubernetes::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use self::monitor::{Input, Monitor};
use self::shared::Agent;
use crate::cli::Global;
use crate::failure::{Code, Result, cannot};
use crate::files;
use crate::machine::Machine;

const DEFAULT_STATE: &str = "/var/lib/devagent";

#[derive(Debug, Args)]
pub struct Serve {
    /// Where leases, cordons and faults are kept [default: /var/lib/devagent; with --demo, beside the socket]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Offer the devices to the kubelet, as a device plugin or as a DRA driver
    #[arg(long, value_name = "MODE", value_parser = PossibleValuesParser::new(["plugin", "dra"]).map(|mode| if mode == "dra" { Mode::Dra } else { Mode::Plugin }))]
    kubernetes: Option<Mode>,
}

pub fn serve(global: &Global, options: Serve) -> Result<()> {
    let (machine, config_file, socket) = (Machine::open(global)?, global.config_file(), global.socket_path());
    config_file.load()?;
    start_log();
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap_or_default();

    let _socket_lock = socket::lock(&socket)?;
    // A demo's devices must not be remembered as the real node's.
    let usual = || if global.demo.is_some() { socket.with_added_extension("state") } else { DEFAULT_STATE.into() };
    let state_dir = options.state_dir.unwrap_or_else(usual);
    std::fs::create_dir_all(&state_dir).map_err(cannot("create", &state_dir))?;
    let _state_lock = files::lock(&state_dir.join("lock"), || {
        tracing::info!("another agent uses {}; waiting for it to end", state_dir.display())
    })?;

    let agent = Monitor::start(machine, config_file, &state_dir, options.kubernetes)?;
    let listener = socket::bind(&socket)?;
    tracing::info!(
        "serving {} at {}",
        text::counted(agent.stock().inventory.devices.len(), "device"),
        socket.display()
    );
    let failed = |error: std::io::Error| Code::Failed.because(format!("cannot serve: {error}"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
    let result = runtime.block_on(run(agent, listener)).map_err(failed);
    // A name lookup for the API server may never return.
    runtime.shutdown_background();
    result
}

async fn run(agent: Arc<Agent>, listener: std::os::unix::net::UnixListener) -> std::io::Result<()> {
    let [mut terminate, mut interrupt, mut hangup] =
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?];
    tokio::spawn(connections::serve_socket(tokio::net::UnixListener::from_std(listener)?, api::router(agent.clone())));
    tokio::spawn(chores::serve_metrics(agent.clone()));
    tokio::spawn(chores::end_leases(agent.clone()));
    tokio::spawn(chores::feed_watchdog(agent.clone()));
    tokio::spawn(kubelet::serve(agent.clone()));
    sd_notify::notify(&[NotifyState::Ready]).unwrap_or_default();
    loop {
        tokio::select! {
            _ = hangup.recv() => agent.tell(Input::Reload),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    // The socket stays, so that commands wait for the next agent and do not start a ledger of their own.
    tracing::info!("stopping");
    Ok(())
}

fn start_log() {
    let log =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).with_max_level(tracing::Level::INFO);
    // The journal adds its own times.
    if std::env::var_os("JOURNAL_STREAM").is_some() && !std::io::stderr().is_terminal() {
        log.without_time().log_internal_errors(false).init();
    } else {
        log.log_internal_errors(false).init();
    }
}
