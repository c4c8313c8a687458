//! The connection to the API server. The agent makes one only where `KUBECONFIG` or a pod's own
//! environment says where the server is.

use std::time::Duration;

use devagent_catalog::Inventory;
use k8s_openapi::api::core::v1::Node;
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config};
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use crate::kubernetes::cause::root_cause;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A watch ends after at most 294 s, so a connection that is silent for longer is lost.
const READ_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Debug, thiserror::Error)]
pub(super) enum ApiError {
    #[error("KUBECONFIG is not set, and this is not a pod")]
    NotConfigured,
    #[error("KUBECONFIG: {0}")]
    Kubeconfig(#[from] kube::config::KubeconfigError),
    #[error("the pod's credentials: {0}")]
    InCluster(#[from] kube::config::InClusterError),
    #[error("{0}")]
    Client(Box<dyn std::error::Error + Send + Sync>),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    /// Someone else has changed the object meanwhile.
    #[error("{0}")]
    Conflict(String),
    #[error("the API server cannot be reached: {}", root_cause(.0))]
    Unreachable(Box<kube::Error>),
    #[error("the API server does not answer")]
    TimedOut,
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => match status.code {
                403 => Self::Forbidden(status.message),
                404 => Self::NotFound(status.message),
                409 => Self::Conflict(status.message),
                _ => Self::Refused(status.message),
            },
            other => Self::Unreachable(Box::new(other)),
        }
    }
}

/// Connects on first use, and again after a failure. Connecting again picks up a credential that
/// has been rotated.
pub(super) struct ApiServer {
    client: Mutex<Option<Client>>,
    pub node_name: String,
    retries: bool,
}

impl ApiServer {
    pub fn new(inventory: &Inventory) -> Self {
        Self {
            client: Mutex::default(),
            node_name: node_name(inventory),
            retries: true,
        }
    }

    /// The client library would take an eviction's refusal for a busy server's, and try on.
    pub fn without_retries(mut self) -> Self {
        self.retries = false;
        self
    }

    pub async fn client(&self) -> Result<Client, ApiError> {
        let mut cached = self.client.lock().await;
        if let Some(client) = &*cached {
            return Ok(client.clone());
        }

        let (runtime, retries) = (Handle::current(), self.retries);
        let client = tokio::task::spawn_blocking(move || connect(&runtime, retries))
            .await
            .map_err(|error| ApiError::Client(error.into()))??;
        *cached = Some(client.clone());
        Ok(client)
    }

    /// Makes the next request connect anew if the credential or the connection may have caused this
    /// error.
    pub async fn reconnect_after(&self, error: &ApiError) {
        if matches!(
            error,
            ApiError::Refused(_)
                | ApiError::NotFound(_)
                | ApiError::Unreachable(_)
                | ApiError::TimedOut
        ) {
            *self.client.lock().await = None;
        }
    }

    pub async fn nodes(&self) -> Result<Api<Node>, ApiError> {
        Ok(Api::all(self.client().await?))
    }

    pub async fn get_own_node(&self) -> Result<Node, ApiError> {
        with_timeout(self.nodes().await?.get(&self.node_name)).await
    }
}

/// Awaits one request to the API server.
pub(super) async fn with_timeout<T>(
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(ApiError::TimedOut),
    }
}

/// Finds the API server as kubectl does, for a person who asks about the whole cluster.
pub(super) async fn connect_as_kubectl() -> Result<Client, ApiError> {
    let config = match Config::from_kubeconfig(&KubeConfigOptions::default()).await {
        Ok(config) => config,
        Err(error) => Config::incluster().map_err(|_| ApiError::Kubeconfig(error))?,
    };
    Client::try_from(config).map_err(|error| ApiError::Client(error.into()))
}

/// This reads the credentials' files, so it must not run on the runtime's thread.
fn connect(runtime: &Handle, retries: bool) -> Result<Client, ApiError> {
    let mut config = if is_set("KUBECONFIG") {
        runtime.block_on(Config::from_kubeconfig(&KubeConfigOptions::default()))?
    } else if is_set("KUBERNETES_SERVICE_HOST") {
        Config::incluster()?
    } else {
        return Err(ApiError::NotConfigured);
    };
    config.read_timeout = Some(READ_TIMEOUT);
    config.default_retry = retries;
    Client::try_from(config).map_err(|error| ApiError::Client(error.into()))
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// By default the kubelet names its Node by the host name in lower case.
fn node_name(inventory: &Inventory) -> String {
    if let Ok(name) = std::env::var("NODE_NAME")
        && !name.is_empty()
    {
        return name;
    }
    let hostname = inventory.node.hostname.as_deref().unwrap_or_default();
    hostname.to_ascii_lowercase()
}
