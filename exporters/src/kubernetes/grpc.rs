//! The kubelet's generated gRPC types, and its sockets.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tonic::transport::{Channel, Endpoint, Error};

pub(super) mod device_plugin {
    tonic::include_proto!("v1beta1");
}

pub(super) mod pod_resources {
    tonic::include_proto!("v1");
}

pub(super) mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub(super) mod plugin_registration {
    tonic::include_proto!("pluginregistration");
}

/// Removes its socket when dropped.
pub(super) struct SocketFile(pub PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        std::fs::remove_file(&self.0).unwrap_or_default();
    }
}

pub(super) const KUBELET_FOLDER: &str = "/var/lib/kubelet";

/// Longer than the 10 s in which the kubelet dials a plugin back.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) async fn dial(socket: &Path) -> Result<Channel, Error> {
    Endpoint::from_shared(format!("unix://{}", socket.display()))?.timeout(CALL_TIMEOUT).connect().await
}

/// An error with its innermost cause, since tonic's own text is only "transport error".
pub(super) fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}
