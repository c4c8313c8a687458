//! Fetches what is needed to prepare one pod's claims, which the kubelet sends in one call. Nothing
//! is fetched twice, and the pod only if its containers can make a difference.

use std::collections::HashMap;

use devagent_catalog::Inventory;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{
    DeviceRequestAllocationResult as AllocatedDevice, ResourceClaim,
};
use kube::{Api, ResourceExt};

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};
use crate::kubernetes::dra::claim::{self, allocated_devices, reserving_pods};
use crate::kubernetes::dra::claim_devices::{self, request_name};
use crate::kubernetes::dra::claim_error::ClaimError;
use crate::kubernetes::dra::claim_list::ClaimLister;
use crate::kubernetes::dra::companions;
use crate::kubernetes::dra::open_claims::{OpenClaims, Owners};
use crate::kubernetes::kubelet::grpc::dra::Claim;

pub(super) struct Batch<'a> {
    api: &'a ApiServer,
    open: &'a OpenClaims,
    /// The claims and the pods that have been fetched, by their namespaces and names.
    claims: HashMap<(String, String), ResourceClaim>,
    pods: HashMap<(String, String), Option<Pod>>,
    /// The claims of any pod that a list has given, under the same keys.
    listed: HashMap<(String, String), ResourceClaim>,
}

impl<'a> Batch<'a> {
    pub fn new(api: &'a ApiServer, open: &'a OpenClaims) -> Self {
        Self {
            api,
            open,
            claims: HashMap::new(),
            pods: HashMap::new(),
            listed: HashMap::new(),
        }
    }

    /// Lists the claims' namespace, if fetching them one by one might take more than `spare_calls`.
    /// The pod may also have any open claim that pods can share.
    pub async fn list_if_dear(
        &mut self,
        claims: &[Claim],
        spare_calls: usize,
        lister: &ClaimLister,
    ) {
        let Some(Claim { namespace, .. }) = claims.first() else {
            return;
        };
        let mut shareable = self.open.list().await.unwrap_or_else(|error| {
            tracing::debug!("cannot list the open claims: {error}");
            Owners::new()
        });
        shareable.retain(|uid, owner| owner.is_none() && claims.iter().all(|it| it.uid != *uid));
        if claims.len() + shareable.len() <= spare_calls {
            return;
        }

        for claim in lister.list(self.api, namespace).await {
            self.listed
                .insert((namespace.clone(), claim.name_any()), claim);
        }
    }

    /// Fetches a claim. It is open from now on, whether or not it can be prepared.
    pub async fn open(&mut self, claim: &Claim) -> Result<ResourceClaim, ClaimError> {
        let stored = self.get_claim(&claim.namespace, &claim.name).await;
        let owner = stored.as_ref().ok().and_then(claim::owning_pod);
        self.open.add(claim, owner).await?;

        let stored = stored?;
        if stored.uid().as_ref() != Some(&claim.uid) {
            return Err(ClaimError::Replaced);
        }
        if claim::has_opaque_parameters(&stored) {
            let name = &claim.name;
            tracing::warn!("the claim {name} has opaque parameters, and this driver takes none");
        }
        Ok(stored)
    }

    /// Whether two requests for devices of one family may meet in a container. Call it once the
    /// claims are open.
    pub async fn may_have_companions(&self, inventory: &Inventory) -> bool {
        let mut families = Vec::new();
        for claim in self.claims.values() {
            let Ok(allocated) = allocated_devices(claim, &self.api.node_name) else {
                return true;
            };
            families.extend(claim_devices::families_by_request(&allocated, inventory));
        }
        !families.iter().all_unique() || self.may_have_other_claims().await
    }

    /// The kubelet leaves out those of a pod's claims that are prepared already.
    async fn may_have_other_claims(&self) -> bool {
        let mut others = match self.open.list().await {
            Ok(owners) => owners,
            Err(error) => {
                tracing::debug!("cannot list the open claims: {error}");
                return true;
            }
        };
        for uid in self.claims.values().filter_map(ResourceExt::uid) {
            others.remove(&uid);
        }

        let pods = self.claims.values().flat_map(reserving_pods).collect_vec();
        others.values().any(|owner| match owner {
            Some(owner) => pods.iter().any(|pod| pod.uid == *owner),
            None => true,
        })
    }

    /// All devices of this driver that the containers which use this request have, from any claim.
    /// `None` if the claim has several pods, or if its pod cannot be read.
    pub async fn container_devices(
        &mut self,
        claim: &ResourceClaim,
        request: &str,
    ) -> Result<Option<Vec<AllocatedDevice>>, ClaimError> {
        let namespace = claim.namespace().unwrap_or_default();
        let pod_names = reserving_pods(claim).map(|pod| &pod.name).collect_vec();
        let [pod_name] = pod_names[..] else {
            return Ok(None);
        };
        let Some(pod) = self.get_pod(&namespace, pod_name).await? else {
            return Ok(None);
        };

        let uses = companions::of(&pod, &claim.name_any(), request);
        let claim_names = uses
            .iter()
            .map(|claim_use| claim_use.claim.as_str())
            .unique()
            .collect_vec();
        let mut devices = Vec::new();
        for name in claim_names {
            let companion = self.get_claim(&namespace, name).await?;
            for entry in allocated_devices(&companion, &self.api.node_name)? {
                if uses
                    .iter()
                    .any(|claim_use| claim_use.covers(name, request_name(&entry)))
                {
                    devices.push(entry);
                }
            }
        }
        Ok(Some(devices))
    }

    async fn get_claim(&mut self, namespace: &str, name: &str) -> Result<ResourceClaim, ApiError> {
        let key = (namespace.to_owned(), name.to_owned());
        if let Some(claim) = self.listed.remove(&key) {
            self.claims.insert(key.clone(), claim);
        }
        if let Some(claim) = self.claims.get(&key) {
            return Ok(claim.clone());
        }

        let claims = Api::<ResourceClaim>::namespaced(self.api.client().await?, namespace);
        let outcome = with_timeout(claims.get(name)).await;
        match &outcome {
            Ok(claim) => {
                self.claims.insert(key, claim.clone());
            }
            Err(error) => self.api.reconnect_after(error).await,
        }
        outcome
    }

    /// `None` if the pod is gone, or if the agent may not read pods.
    async fn get_pod(&mut self, namespace: &str, name: &str) -> Result<Option<Pod>, ApiError> {
        let key = (namespace.to_owned(), name.to_owned());
        if let Some(pod) = self.pods.get(&key) {
            return Ok(pod.clone());
        }

        let pods = Api::<Pod>::namespaced(self.api.client().await?, namespace);
        let pod = match with_timeout(pods.get_opt(name)).await {
            Err(ApiError::Forbidden(_)) => None,
            outcome => outcome?,
        };
        self.pods.insert(key, pod.clone());
        Ok(pod)
    }
}
