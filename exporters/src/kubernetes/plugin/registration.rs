//! Keeps one resource registered. Registered means that the kubelet has a live stream of its devices: it never dials
//! again by itself, and when it starts it deletes every socket in the folder.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::UnixListenerStream;

use super::Context;
use super::service::{OPTIONS, Service};
use crate::kubernetes::grpc::device_plugin::RegisterRequest;
use crate::kubernetes::grpc::device_plugin::device_plugin_server::DevicePluginServer;
use crate::kubernetes::grpc::device_plugin::registration_client::RegistrationClient;
use crate::kubernetes::grpc::{self, SocketFile, cause};

const SOCKET_PREFIX: &str = "devagent-";
/// A new kubelet's socket exists a moment before it accepts connections.
const FIRST_RETRY: Duration = Duration::from_millis(5);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// How long the kubelet has to open its stream after it has accepted a registration.
const STREAM_DEADLINE: Duration = Duration::from_secs(10);

/// Removes what a killed agent left. The agent's lock ensures that no other is running.
pub(super) fn remove_stale_sockets(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(SOCKET_PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_socket())
        {
            drop(SocketFile(entry.path()));
        }
    }
}

pub(super) async fn keep_registered(resource: String, mut context: Context) {
    let (mut retry, mut last_failure) = (FIRST_RETRY, None);
    let kubelet = context.folder.join("kubelet.sock");
    let identity = || kubelet.metadata().and_then(|socket| socket.modified()).ok();
    loop {
        let (tried, start) = (identity(), Instant::now());
        match session(&resource, &kubelet, &mut context).await {
            Ok(()) => {
                tracing::info!("the kubelet has dropped {resource}; registering again");
                last_failure = None;
                if start.elapsed() > LAST_RETRY {
                    retry = FIRST_RETRY;
                }
            }
            Err(why) if last_failure.replace(why.clone()).as_ref() != Some(&why) => {
                tracing::warn!("cannot register {resource} yet: {why}")
            }
            Err(_) => {}
        }
        let new_kubelet = async {
            while identity() == tried {
                context.folder_changes.changed().await.unwrap_or_default();
            }
        };
        retry = if timeout(retry, new_kubelet).await.is_ok() { FIRST_RETRY } else { LAST_RETRY.min(retry * 2) };
    }
}

/// Serves, registers, and returns when the kubelet has gone.
async fn session(resource: &str, kubelet: &Path, context: &mut Context) -> Result<(), String> {
    let channel = grpc::dial(kubelet).await.map_err(|error| format!("{}: {}", kubelet.display(), cause(&error)))?;
    // This kubelet's pods may hold another plugin's ids, which must be known before anything is offered.
    let (done, refreshed) = oneshot::channel();
    context.refreshes.send(done).unwrap_or_default();
    refreshed.await.unwrap_or_default();

    // A new name each time, so that the kubelet cannot take the end of the old connection for the new one's.
    static SESSIONS: AtomicU64 = AtomicU64::new(0);
    let epoch = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    let endpoint = format!("{SOCKET_PREFIX}{epoch:x}-{}.sock", SESSIONS.fetch_add(1, Ordering::Relaxed));
    let socket = SocketFile(context.folder.join(&endpoint));
    let listener = UnixListener::bind(&socket.0)
        .map_err(|error| format!("cannot make a socket in {}: {error}", context.folder.display()))?;
    let (streams, mut stream_count) = watch::channel(0_u32);
    let (_alive, session) = watch::channel(());
    let service =
        DevicePluginServer::new(Service { resource: resource.to_owned(), context: context.clone(), streams, session });
    let mut server = JoinSet::new();
    server.spawn(tonic::transport::Server::builder().serve_with_incoming(service, UnixListenerStream::new(listener)));

    let request = RegisterRequest {
        version: "v1beta1".to_owned(),
        endpoint,
        resource_name: resource.to_owned(),
        options: Some(OPTIONS),
    };
    let serve = async {
        RegistrationClient::new(channel).register(request).await.map_err(|status| status.message().to_owned())?;
        let opened = timeout(STREAM_DEADLINE, stream_count.wait_for(|&count| count > 0)).await.is_ok();
        if !opened {
            return Err("the kubelet did not ask for the devices".to_owned());
        }
        tracing::info!("registered {resource} with the kubelet");
        stream_count.wait_for(|&count| count == 0).await.map(drop).map_err(|error| error.to_string())
    };
    let deleted = async {
        while socket.0.exists() {
            tokio::select! {
                Ok(()) = context.folder_changes.changed() => {}
                () = sleep(LAST_RETRY * 2) => {}
            }
        }
    };
    tokio::select! {
        result = serve => result,
        () = deleted => Ok(()),
    }
}
