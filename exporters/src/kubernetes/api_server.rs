//! The API server. It is reached only where `KUBECONFIG` or a pod's own environment says where it is.

use std::time::Duration;

use devagent_catalog::Inventory;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::config::KubeConfigOptions;
use kube::{Api, Client, Config};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::Allocatable;
use super::grpc::cause;

const TIMEOUT: Duration = Duration::from_secs(10);
/// For a person who waits for an export.
const QUICK_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const FIRST_RETRY: Duration = Duration::from_millis(250);
pub(super) const LAST_RETRY: Duration = Duration::from_secs(15);

/// Connects on first use, and again for as long as that fails.
pub(super) struct ApiServer {
    client: OnceCell<Client>,
    pub node: String,
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

pub(super) fn resource(group: &str, kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind))
}

/// One request, with a deadline and an error in words.
pub(super) async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    match tokio::time::timeout(TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(status.message),
        Ok(Err(error)) => Err(format!("the API server cannot be reached: {}", cause(&error))),
        Err(_) => Err("the API server does not answer".to_owned()),
    }
}

impl ApiServer {
    /// The kubelet names its Node by the host name in lower case, unless told otherwise.
    pub fn new(inventory: &Inventory) -> Self {
        let named = std::env::var("NODE_NAME").ok().filter(|name| !name.is_empty());
        let node = named.or_else(|| inventory.node.hostname.as_deref().map(str::to_ascii_lowercase));
        Self { client: OnceCell::new(), node: node.unwrap_or_default() }
    }

    pub async fn client(&self) -> Result<Client, String> {
        let connect = async || {
            let config = match (is_set("KUBECONFIG"), is_set("KUBERNETES_SERVICE_HOST")) {
                (true, _) => Config::from_kubeconfig(&KubeConfigOptions::default())
                    .await
                    .map_err(|error| format!("KUBECONFIG: {error}"))?,
                (false, true) => Config::incluster().map_err(|error| format!("the pod's credentials: {error}"))?,
                (false, false) => return Err("KUBECONFIG is not set, and this is not a pod".to_owned()),
            };
            Client::try_from(config).map_err(|error| error.to_string())
        };
        self.client.get_or_try_init(connect).await.cloned()
    }

    pub async fn nodes(&self) -> Result<Api<DynamicObject>, String> {
        Ok(Api::all_with(self.client().await?, &resource("", "Node")))
    }

    pub async fn own_node(&self) -> Result<DynamicObject, String> {
        call(self.nodes().await?.get(&self.node)).await
    }
}

/// What the kubelet leaves to pods on this node, if the API server is configured and says.
pub async fn allocatable(inventory: &Inventory) -> Option<Allocatable> {
    let node = tokio::time::timeout(QUICK_TIMEOUT, ApiServer::new(inventory).own_node()).await.ok()?.ok()?;
    let amounts = &node.data["status"]["allocatable"];
    Some(Allocatable {
        millicpu: thousandths(&amounts["cpu"])?.try_into().ok()?,
        memory_bytes: (thousandths(&amounts["memory"])? / 1000).try_into().ok()?,
    })
}

/// A quantity as the API server writes it: a whole number and a suffix.
fn thousandths(quantity: &Value) -> Option<u128> {
    let text = quantity.as_str()?;
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = |suffixes: [&str; 7], base: u128| {
        (0..).zip(suffixes).find(|(_, other)| *other == suffix).map(|(power, _)| 1000 * base.pow(power))
    };
    let factor = power(["", "k", "M", "G", "T", "P", "E"], 1000)
        .or_else(|| power(["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"], 1024));
    number.parse::<u128>().ok()?.checked_mul(factor.or((suffix == "m").then_some(1))?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn quantities_are_read_in_thousandths() {
        let read = |text: &str| super::thousandths(&text.into());
        assert_eq!(
            ["1930m", "96", "2Ki", "3M", "1x"].map(read),
            [Some(1930), Some(96_000), Some(2_048_000), Some(3_000_000_000), None]
        );
    }
}
