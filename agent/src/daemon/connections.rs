//! Accepts connections, within a limit for each user and one for all.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use itertools::Itertools;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{JoinHandle, JoinSet};

use crate::daemon::account::{Account, Connection, Excess};
use crate::daemon::conversation::converse;
use crate::daemon::limits::Limits;
use crate::daemon::state::Agent;
use crate::leases::credentials::Credentials;

const OVER_TCP: usize = 32;
/// How many connections that are over a limit are kept at once.
const EXTRA: usize = 48;
/// After a failed accept, as when descriptors have run out.
const BACK_OFF: Duration = Duration::from_millis(50);

struct User {
    connections: Arc<Semaphore>,
    account: Arc<Account>,
}

struct Acceptor {
    agent: Arc<Agent>,
    router: Router,
    limits: Limits,
    connections: Arc<Semaphore>,
    users: HashMap<u32, User>,
    /// The connections that are over a limit, oldest first, each with its uid.
    extra: Vec<(u32, JoinHandle<()>)>,
}

/// Serves the listeners that it is sent, each until the next one comes.
pub(super) async fn serve_socket(
    mut listeners: UnboundedReceiver<std::os::unix::net::UnixListener>,
    agent: Arc<Agent>,
    router: Router,
) {
    let limits = agent.limits;
    let connections = Arc::new(Semaphore::new(limits.connections));
    let mut acceptor = Acceptor { agent, router, limits, connections, users: HashMap::new(), extra: Vec::new() };
    let mut next = listeners.recv().await;
    while let Some(listener) = next {
        let listener = UnixListener::from_std(listener).inspect_err(|error| tracing::error!("cannot listen: {error}"));
        next = tokio::select! {
            next = listeners.recv() => next,
            Some(()) = acceptor.run(listener.ok()) => None,
        };
    }
}

impl Acceptor {
    async fn run(&mut self, listener: Option<UnixListener>) -> Option<()> {
        let listener = listener?;
        loop {
            match listener.accept().await {
                Ok((stream, _)) => self.admit(stream),
                Err(_) => tokio::time::sleep(BACK_OFF).await,
            }
            // A flood must not push out a connection before its request has been read.
            if !self.extra.is_empty() {
                tokio::task::yield_now().await;
            }
        }
    }

    fn admit(&mut self, stream: UnixStream) {
        let Ok(credentials) = stream.peer_cred() else { return };
        let uid = credentials.uid();
        let peer =
            Credentials { uid, pid: credentials.pid().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid != 0) };
        let per_user = self.limits.connections_per_user;
        self.users.retain(|_, user| Arc::strong_count(&user.account) > 1);
        self.extra.retain(|(_, task)| !task.is_finished());
        let user = self
            .users
            .entry(uid)
            .or_insert_with(|| User { connections: Arc::new(Semaphore::new(per_user)), account: Arc::default() });
        let places =
            user.connections.clone().try_acquire_owned().map_err(|_| Excess::OfUser(per_user)).and_then(|own| {
                let general =
                    self.connections.clone().try_acquire_owned().map_err(|_| Excess::InAll(self.limits.connections))?;
                Ok([own, general])
            });
        let excess = places.as_ref().err().copied();
        let conversation =
            converse(stream, self.router.clone(), Arc::new(Connection::new(Some(peer), user.account.clone(), excess)));
        let agent = self.agent.clone();
        let task = tokio::spawn(async move {
            let _places = places;
            if let Some(lease) = conversation.await {
                agent.send_lease_job(move |service, _| service.withdraw(&lease));
            }
        });
        if excess.is_some() {
            self.extra.push((uid, task));
            self.make_room();
        }
    }

    /// Closes the oldest extra connection of the user who has the most of them.
    fn make_room(&mut self) {
        if self.extra.len() > EXTRA {
            let counts = self.extra.iter().counts_by(|(uid, _)| *uid);
            let most = counts.values().max();
            if let Some(oldest) = self.extra.iter().position(|(uid, _)| counts.get(uid) == most) {
                self.extra.remove(oldest).1.abort();
            }
        }
    }
}

/// Its connections end with it.
pub(super) async fn serve_tcp(listener: TcpListener, router: Router) {
    let account = Arc::new(Account::default());
    let mut conversations = JoinSet::new();
    loop {
        let accepted = listener.accept().await;
        while conversations.try_join_next().is_some() {}
        match accepted {
            Ok((stream, _)) if conversations.len() < OVER_TCP => {
                conversations.spawn(converse(
                    stream,
                    router.clone(),
                    Arc::new(Connection::new(None, account.clone(), None)),
                ));
            }
            Ok(_) => {}
            Err(_) => tokio::time::sleep(BACK_OFF).await,
        }
    }
}
