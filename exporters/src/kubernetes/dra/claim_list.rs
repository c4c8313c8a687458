//! Fetches several claims in one call. No selector finds a pod's claims, so the call lists their
//! namespace. Where that has many claims, a call for each is less work for the API server.

use std::collections::HashSet;

use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::Api;
use kube::api::ListParams;
use tokio::sync::Mutex;

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};

const MAX_LISTED_CLAIMS: u32 = 100;

#[derive(Default)]
pub(super) struct ClaimLister {
    /// The namespaces that have had too many claims, or that the agent may not list.
    unlisted: Mutex<HashSet<String>>,
}

impl ClaimLister {
    /// Some or all of a namespace's claims. The caller fetches any other by its name.
    pub async fn list(&self, api: &ApiServer, namespace: &str) -> Vec<ResourceClaim> {
        if self.unlisted.lock().await.contains(namespace) {
            return Vec::new();
        }

        let (claims, is_worth_repeating) = match first_page(api, namespace).await {
            Ok(page) => page,
            Err(error) => {
                tracing::debug!("cannot list the claims in {namespace}: {error}");
                (Vec::new(), !matches!(error, ApiError::Forbidden(_)))
            }
        };
        if !is_worth_repeating {
            self.unlisted.lock().await.insert(namespace.to_owned());
        }
        claims
    }
}

/// Also returns whether the page is the last.
async fn first_page(
    api: &ApiServer,
    namespace: &str,
) -> Result<(Vec<ResourceClaim>, bool), ApiError> {
    let claims = Api::<ResourceClaim>::namespaced(api.client().await?, namespace);
    let parameters = ListParams::default().limit(MAX_LISTED_CLAIMS);
    let page = with_timeout(claims.list(&parameters)).await?;
    let is_last = page.metadata.continue_.is_none_or(|token| token.is_empty());
    Ok((page.items, is_last))
}
