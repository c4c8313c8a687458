//! The agent's standing tasks beside the API.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::net::TcpListener;
use tokio::time::sleep;

use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::daemon::{acceptor, api};

/// How soon a metrics port that could not be bound is tried again.
const REBIND_INTERVAL: Duration = Duration::from_secs(5);

pub(super) fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Notifies systemd's watchdog while the runtime, the monitor and the lease thread are alive.
pub(super) async fn feed_watchdog(agent: Arc<Agent>) {
    let Some(limit) = sd_notify::watchdog_enabled() else {
        return;
    };
    while agent.ping().await.is_ok() {
        notify_systemd(NotifyState::Watchdog);
        sleep(limit / 3).await;
    }
}

/// Listens on TCP while the config says where.
pub(super) async fn serve_metrics(agent: Arc<Agent>) {
    let mut addresses = agent.metrics_address.subscribe();
    loop {
        let address = *addresses.borrow_and_update();
        tokio::select! {
            () = serve_metrics_at(&agent, address) => {}
            _ = addresses.changed() => agent.problems.clear(Topic::Metrics),
        }
    }
}

/// Never returns, even with no address.
async fn serve_metrics_at(agent: &Arc<Agent>, address: Option<SocketAddr>) {
    let Some(address) = address else {
        return std::future::pending().await;
    };
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => {
                agent.problems.clear(Topic::Metrics);
                tracing::info!(
                    "serving metrics at {}",
                    listener.local_addr().unwrap_or(address)
                );
                acceptor::serve_tcp(listener, api::public_router(agent.clone())).await;
            }
            Err(error) => agent.problems.set(
                Topic::Metrics,
                "free the port, or change metrics.listen",
                [format!("cannot listen at {address}: {error}")],
            ),
        }
        sleep(REBIND_INTERVAL).await;
    }
}
