//! Accepts connections, on the agent's socket and on the metrics' TCP port.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use itertools::Itertools;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::{JoinHandle, JoinSet};

use crate::daemon::account::Account;
use crate::daemon::admission::{self, Admission};
use crate::daemon::connection::Connection;
use crate::daemon::conversation::converse;
use crate::daemon::state::Agent;
use crate::leases::credentials::Credentials;

const MAX_TCP_CONNECTIONS: usize = 32;
/// How many connections that are over a limit are kept at once.
const MAX_EXCESS_CONNECTIONS: usize = 48;
/// The pause after a failed accept, as when the descriptors have run out.
const BACK_OFF: Duration = Duration::from_millis(50);

struct Acceptor {
    agent: Arc<Agent>,
    router: Router,
    admission: Admission,
    /// The connections that are over a limit, oldest first.
    excess: Vec<ExcessConnection>,
}

struct ExcessConnection {
    uid: u32,
    task: JoinHandle<()>,
}

/// Serves the listeners that it is sent, each until the next one comes.
pub(super) async fn serve_socket(
    mut listeners: UnboundedReceiver<std::os::unix::net::UnixListener>,
    agent: Arc<Agent>,
    router: Router,
) {
    let admission = Admission::new(agent.limits);
    let mut acceptor = Acceptor {
        agent,
        router,
        admission,
        excess: Vec::new(),
    };

    let mut next = listeners.recv().await;
    while let Some(listener) = next {
        next = match UnixListener::from_std(listener) {
            Ok(listener) => tokio::select! {
                next = listeners.recv() => next,
                () = acceptor.accept_forever(listener) => None,
            },
            Err(error) => {
                tracing::error!("cannot listen: {error}");
                listeners.recv().await
            }
        };
    }
}

impl Acceptor {
    async fn accept_forever(&mut self, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => self.admit(stream),
                Err(error) => back_off(&error).await,
            }

            // A flood must not push out a connection before its request has been read.
            if !self.excess.is_empty() {
                tokio::task::yield_now().await;
            }
        }
    }

    fn admit(&mut self, stream: UnixStream) {
        let peer = match credentials_of(&stream) {
            Ok(peer) => peer,
            Err(error) => return tracing::debug!("cannot get a peer's credentials: {error}"),
        };
        self.excess
            .retain(|connection| !connection.task.is_finished());

        let (account, slot) = self.admission.admit(peer.uid);
        let excess = slot.as_ref().err().copied();
        let connection = Arc::new(Connection::new(Some(peer), account, excess));
        let conversation = converse(stream, self.router.clone(), connection);

        let agent = self.agent.clone();
        let task = tokio::spawn(async move {
            let _slot = slot;
            if let Some(unread_lease) = conversation.await {
                agent.send_lease_job(move |service, _| service.withdraw(&unread_lease));
            }
        });

        if excess.is_some() {
            self.keep_excess(ExcessConnection {
                uid: peer.uid,
                task,
            });
        }
    }

    fn keep_excess(&mut self, connection: ExcessConnection) {
        self.excess.push(connection);
        if self.excess.len() <= MAX_EXCESS_CONNECTIONS {
            return;
        }

        let uids = self
            .excess
            .iter()
            .map(|connection| connection.uid)
            .collect_vec();
        if let Some(index) = admission::choose_to_close(&uids) {
            self.excess.remove(index).task.abort();
        }
    }
}

fn credentials_of(stream: &UnixStream) -> io::Result<Credentials> {
    let credentials = stream.peer_cred()?;
    // The kernel gives 0 for a peer in a PID namespace that this process cannot see into.
    let pid = credentials
        .pid()
        .filter(|&pid| pid > 0)
        .map(i32::cast_unsigned);
    Ok(Credentials {
        uid: credentials.uid(),
        pid,
    })
}

async fn back_off(error: &io::Error) {
    tracing::debug!("cannot accept a connection: {error}");
    tokio::time::sleep(BACK_OFF).await;
}

/// All clients on the network share one account. Dropping this future ends their connections.
pub(super) async fn serve_tcp(listener: TcpListener, router: Router) {
    let account = Arc::new(Account::default());
    let mut conversations = JoinSet::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                back_off(&error).await;
                continue;
            }
        };

        // The set counts a conversation that has ended until that is joined.
        while conversations.try_join_next().is_some() {}
        if conversations.len() < MAX_TCP_CONNECTIONS {
            let connection = Arc::new(Connection::new(None, account.clone(), None));
            conversations.spawn(converse(stream, router.clone(), connection));
        }
    }
}
