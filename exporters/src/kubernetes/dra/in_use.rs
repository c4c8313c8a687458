//! Finds the cluster's pods that have claims on this driver's devices, for a person who is about to
//! remove the driver.

use std::collections::BTreeSet;

use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use crate::kubernetes::api_server::{ApiError, connect_as_kubectl, with_timeout};
use crate::kubernetes::dra::claim::{reserving_pods, results};
use crate::shared::domain::DOMAIN;

const PAGE_SIZE: u32 = 500;

/// Each pod is given as `namespace/name`.
pub async fn pods_with_claims() -> Result<BTreeSet<String>, impl std::error::Error> {
    let claims = Api::<ResourceClaim>::all(connect_as_kubectl().await?);
    let mut pods = BTreeSet::new();
    let mut parameters = ListParams::default().limit(PAGE_SIZE);
    loop {
        let request = async {
            match claims.list(&parameters).await {
                // A cluster before 1.34 has no such resource.
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
                outcome => outcome.map(Some),
            }
        };
        let Some(page) = with_timeout(request).await? else {
            break;
        };

        for claim in &page.items {
            if results(claim).iter().any(|result| result.driver == DOMAIN) {
                let namespace = claim.namespace().unwrap_or_default();
                pods.extend(reserving_pods(claim).map(|pod| format!("{namespace}/{}", pod.name)));
            }
        }
        match page.metadata.continue_ {
            Some(token) if !token.is_empty() => parameters.continue_token = Some(token),
            _ => break,
        }
    }
    Ok::<_, ApiError>(pods)
}
