//! The kubelet's generated gRPC types, and its sockets.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Channel, Endpoint, Error};

// The code of the package `v1` refers to the health stream's messages by their package's name.
use self::dra_health as v1alpha1;
// The second version of the health stream is in the same package as the list of pods.
pub(crate) use self::pod_resources::dra_resource_health_server as dra_health_v1_server;
use crate::kubernetes::blocking;

pub(crate) mod device_plugin {
    tonic::include_proto!("v1beta1");
}

pub(crate) mod pod_resources {
    tonic::include_proto!("v1");
}

pub(crate) mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub(crate) mod dra_health {
    tonic::include_proto!("v1alpha1");
}

pub(crate) mod plugin_registration {
    tonic::include_proto!("pluginregistration");
}

/// This is longer than the 10 s in which the kubelet dials a plugin back.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) async fn dial(socket: &Path) -> Result<Channel, Error> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?;
    endpoint.timeout(CALL_TIMEOUT).connect().await
}

/// The file of a listening socket. Dropping this removes the file, so a stopping agent leaves none.
pub(crate) struct SocketFile {
    /// `None` once the file has been removed.
    path: Option<PathBuf>,
}

impl SocketFile {
    /// Listens at `path`, in place of whatever is there.
    pub async fn bind(path: PathBuf) -> io::Result<(Self, UnixListenerStream)> {
        let file = Self {
            path: Some(path.clone()),
        };
        let listener = blocking::run(move || listen_at(&path)).await?;
        let connections = UnixListenerStream::new(UnixListener::from_std(listener)?);
        Ok((file, connections))
    }

    pub async fn exists(&self) -> bool {
        match &self.path {
            Some(path) => matches!(tokio::fs::try_exists(path).await, Ok(true)),
            None => false,
        }
    }

    /// Removes the file without blocking the runtime.
    pub async fn remove(mut self) {
        if let Some(path) = self.path.take()
            && let Err(error) = tokio::fs::remove_file(&path).await
        {
            log_failed_removal(&path, &error);
        }
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // If this fails, the next agent removes the file.
        if let Some(path) = &self.path
            && let Err(error) = fs::remove_file(path)
        {
            log_failed_removal(path, &error);
        }
    }
}

fn listen_at(path: &Path) -> io::Result<std::os::unix::net::UnixListener> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    if let Err(error) = fs::remove_file(path) {
        log_failed_removal(path, &error);
    }

    let listener = std::os::unix::net::UnixListener::bind(path)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// An absent file is normal: usually there is no old socket, or a new kubelet has removed it.
fn log_failed_removal(path: &Path, error: &io::Error) {
    if error.kind() != io::ErrorKind::NotFound {
        tracing::debug!("cannot remove {}: {error}", path.display());
    }
}
