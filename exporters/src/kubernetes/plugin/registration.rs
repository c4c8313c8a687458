//! Keeps one resource registered, which means that the kubelet has a live stream of its devices.
//!
//! The kubelet never dials a plugin again by itself, and when it starts it deletes every socket in
//! the folder.

use std::mem::discriminant;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::{Channel, Server};

use crate::kubernetes::blocking;
use crate::kubernetes::cause::root_cause;
use crate::kubernetes::kubelet::grpc::device_plugin::RegisterRequest;
use crate::kubernetes::kubelet::grpc::device_plugin::device_plugin_server::DevicePluginServer;
use crate::kubernetes::kubelet::grpc::device_plugin::registration_client::RegistrationClient;
use crate::kubernetes::kubelet::grpc::{self, SocketFile};
use crate::kubernetes::plugin::context::Context;
use crate::kubernetes::plugin::service::{OPTIONS, Service};
use crate::kubernetes::retry::Backoff;
use crate::kubernetes::source::Source;

const SOCKET_PREFIX: &str = "devagent-";
/// This is short, because a new kubelet's socket exists only a moment before it accepts
/// connections.
const MIN_RETRY_PAUSE: Duration = Duration::from_millis(5);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How often our socket is looked for, in case inotify does not report its removal.
const SOCKET_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long the kubelet has to open its stream after it has accepted a registration.
const STREAM_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
enum RegistrationError {
    #[error("{}: {}", path.display(), root_cause(error))]
    Dial {
        path: PathBuf,
        error: tonic::transport::Error,
    },
    #[error("cannot make a socket in {}: {error}", folder.display())]
    Bind { folder: PathBuf, error: io::Error },
    #[error("{}", .0.message())]
    Refused(#[from] tonic::Status),
    #[error("the kubelet did not ask for the devices")]
    NoStream,
}

/// Removes what a killed agent left. The agent's lock ensures that no other agent is running.
pub(super) async fn remove_stale_sockets(folder: &Path) {
    let owned_folder = folder.to_owned();
    if let Err(error) = blocking::run(move || remove_own_sockets(&owned_folder)).await {
        // Without a kubelet there is no folder, and a stale socket does no harm.
        tracing::debug!(
            "cannot remove stale sockets in {}: {error}",
            folder.display()
        );
    }
}

fn remove_own_sockets(folder: &Path) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        let is_own = entry
            .file_name()
            .to_string_lossy()
            .starts_with(SOCKET_PREFIX);
        if is_own && entry.file_type()?.is_socket() {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// The name of a resource's registration among the steps that the agent awaits.
pub(super) fn step_name(resource: &str) -> String {
    format!("the registration of {resource} with the kubelet")
}

pub(super) async fn keep_registered(resource: String, mut context: Context) {
    let kubelet_socket = context.folder.join("kubelet.sock");
    let mut backoff = Backoff::new(MIN_RETRY_PAUSE, MAX_RETRY_PAUSE);
    let mut last_error_kind = None;
    loop {
        let socket_time = modified_time(&kubelet_socket).await;
        let start = Instant::now();
        let outcome = serve_once(&resource, &kubelet_socket, &mut context).await;
        context.source.awaits(&step_name(&resource), true);

        match outcome {
            Ok(()) => {
                tracing::info!("the kubelet has dropped {resource}; registering again");
                last_error_kind = None;
                if start.elapsed() > MAX_RETRY_PAUSE {
                    backoff.reset();
                }
            }
            Err(error) => {
                let kind = Some(discriminant(&error));
                if kind != last_error_kind {
                    tracing::warn!("cannot register {resource} yet: {error}");
                }
                last_error_kind = kind;
            }
        }

        // A new kubelet ends the pause at once.
        let new_kubelet =
            wait_for_new_socket(&kubelet_socket, socket_time, &mut context.folder_changes);
        if timeout(backoff.next_pause(), new_kubelet).await.is_ok() {
            backoff.reset();
        }
    }
}

/// `None` if there is no such socket.
async fn modified_time(socket: &Path) -> Option<SystemTime> {
    tokio::fs::metadata(socket).await.ok()?.modified().ok()
}

async fn wait_for_new_socket(
    socket: &Path,
    old_time: Option<SystemTime>,
    folder_changes: &mut watch::Receiver<()>,
) {
    while modified_time(socket).await == old_time {
        if folder_changes.changed().await.is_err() {
            return;
        }
    }
}

/// Starts a server, registers it, and returns when the kubelet has gone.
async fn serve_once(
    resource: &str,
    kubelet_socket: &Path,
    context: &mut Context,
) -> Result<(), RegistrationError> {
    let kubelet = grpc::dial(kubelet_socket)
        .await
        .map_err(|error| RegistrationError::Dial {
            path: kubelet_socket.to_owned(),
            error,
        })?;

    // This kubelet's pods may hold another plugin's ids, which must be known before anything is
    // offered.
    if !context.refresh_pods().await {
        return Ok(());
    }

    let endpoint = new_socket_name();
    let (socket, connections) = SocketFile::bind(context.folder.join(&endpoint))
        .await
        .map_err(|error| RegistrationError::Bind {
            folder: context.folder.clone(),
            error,
        })?;

    // When this function returns, dropping `server` stops the server, and dropping `_registered`
    // ends its streams.
    let (stream_counter, open_streams) = watch::channel(0_u32);
    let (_registered, registration) = watch::channel(());
    let service = DevicePluginServer::new(Service {
        resource: resource.to_owned(),
        context: context.clone(),
        open_streams: stream_counter,
        registration,
    });
    let mut server = JoinSet::new();
    server.spawn(Server::builder().serve_with_incoming(service, connections));

    let outcome = tokio::select! {
        outcome = register(kubelet, resource, endpoint, open_streams, &*context.source) => outcome,
        () = wait_for_removal(&socket, &mut context.folder_changes) => Ok(()),
    };
    socket.remove().await;
    outcome
}

/// Each registration has a socket of a new name, so that the kubelet cannot take the end of the old
/// connection for the new one's.
fn new_socket_name() -> String {
    static COUNT: AtomicU64 = AtomicU64::new(0);

    let millis = std::time::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis();
    let count = COUNT.fetch_add(1, Ordering::Relaxed);
    format!("{SOCKET_PREFIX}{millis:x}-{count}.sock")
}

/// Registers an endpoint, and returns when the kubelet has closed its last stream.
async fn register(
    kubelet: Channel,
    resource: &str,
    endpoint: String,
    mut open_streams: watch::Receiver<u32>,
    source: &dyn Source,
) -> Result<(), RegistrationError> {
    let request = RegisterRequest {
        version: "v1beta1".to_owned(),
        endpoint,
        resource_name: resource.to_owned(),
        options: Some(OPTIONS),
    };
    RegistrationClient::new(kubelet).register(request).await?;

    let first_stream = open_streams.wait_for(|&count| count > 0);
    if timeout(STREAM_TIMEOUT, first_stream).await.is_err() {
        return Err(RegistrationError::NoStream);
    }
    tracing::info!("registered {resource} with the kubelet");
    source.awaits(&step_name(resource), false);

    // An error means that the server has ended, and then it has no stream either.
    let _ = open_streams.wait_for(|&count| count == 0).await;
    Ok(())
}

async fn wait_for_removal(socket: &SocketFile, folder_changes: &mut watch::Receiver<()>) {
    while socket.exists().await {
        tokio::select! {
            Ok(()) = folder_changes.changed() => {}
            () = sleep(SOCKET_POLL_INTERVAL) => {}
        }
    }
}
