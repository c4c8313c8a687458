//! The agent's standing tasks beside the API.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::monitor::Input;
use super::shared::{Agent, Topic};
use super::{api, connections};
use crate::desk::Desk;

/// How often holders are checked for life while someone waits for them, and otherwise.
const EAGER: Duration = Duration::from_millis(10);
const LAZY: Duration = Duration::from_secs(1);
const REBIND: Duration = Duration::from_secs(5);

/// Ends the leases whose time or process is over. Requests do so too; this is for waiters, events and the kubelet.
pub(super) async fn end_leases(agent: Arc<Agent>) {
    let mut changes = agent.lease_changes.subscribe();
    loop {
        let start = Instant::now();
        let ledger =
            agent.at_desk(|desk| desk.refresh().map(|ledger| (ledger.queue.is_empty(), ledger.leases.is_empty())));
        agent.at_desk(Desk::settle);
        agent.set_problems(
            Topic::Ledger,
            "requests for leases fail meanwhile",
            ledger.as_ref().err().map(ToString::to_string),
        );
        // However many leases there are, checking them takes a small part of the time.
        sleep(EAGER.max(start.elapsed() * 5)).await;
        match ledger {
            Ok((false, _)) => {}
            Ok((true, true)) => changes.changed().await.unwrap_or_default(),
            _ => tokio::time::timeout(LAZY, changes.changed()).await.map(drop).unwrap_or_default(),
        }
    }
}

/// Tells systemd that both threads are alive.
pub(super) async fn feed_watchdog(agent: Arc<Agent>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    while agent.ask(Input::Ping).await.is_ok() {
        sd_notify::notify(&[NotifyState::Watchdog]).unwrap_or_default();
        sleep(limit / 3).await;
    }
}

/// Listens on TCP while the config says where.
pub(super) async fn serve_metrics(agent: Arc<Agent>) {
    let mut addresses = agent.metrics_address.subscribe();
    loop {
        let address = *addresses.borrow_and_update();
        let report = |problem: Option<String>| {
            agent.set_problems(Topic::Metrics, "free the port, or change metrics.listen", problem)
        };
        let serve = async {
            let Some(address) = address else { return std::future::pending().await };
            loop {
                match TcpListener::bind(address).await {
                    Ok(listener) => {
                        report(None);
                        tracing::info!("serving metrics at {}", listener.local_addr().unwrap_or(address));
                        connections::serve_tcp(listener, api::public_router(agent.clone())).await;
                    }
                    Err(error) => report(Some(format!("cannot listen at {address}: {error}"))),
                }
                sleep(REBIND).await;
            }
        };
        tokio::select! {
            () = serve => {}
            _ = addresses.changed() => report(None),
        }
    }
}
