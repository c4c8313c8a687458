//! Prepares a claim by writing a CDI spec for it. The spec follows from the claim and the inventory
//! alone, so the call can be repeated after any restart or reboot.

use std::path::PathBuf;

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{
    DeviceRequestAllocationResult as AllocatedDevice, ResourceClaim,
};
use kube::{Api, ResourceExt};
use tonic::{Request, Response, Status};

use crate::kubernetes::api_server::{ApiError, with_timeout};
use crate::kubernetes::dra::claim_devices::{self, check_free, is_admin_access, request_name};
use crate::kubernetes::dra::claim_error::ClaimError;
use crate::kubernetes::dra::driver::Driver;
use crate::kubernetes::dra::{companions, prepared};
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::dra_name;
use crate::kubernetes::kubelet::grpc::dra::dra_plugin_server::DraPlugin;
use crate::kubernetes::kubelet::grpc::dra::{
    self as api, Claim, Claims, Preparation, Preparations, Removal, Removals,
};
use crate::kubernetes::source::View;
use crate::shared::bundle::Bundle;
use crate::shared::cdi;
use crate::shared::domain::DOMAIN;

const CDI_CLASS: &str = "claim";

/// A claim's devices in the two forms that preparing it needs.
#[derive(Default)]
struct ClaimSpec {
    /// The name and the content of each CDI device.
    cdi_devices: Vec<(String, Bundle)>,
    /// The answer to the kubelet, which refers to those names.
    kubelet_devices: Vec<api::Device>,
}

#[tonic::async_trait]
impl DraPlugin for Driver {
    async fn node_prepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<Preparations>, Status> {
        let mut answer = Preparations::default();
        for claim in &request.get_ref().claims {
            let mut preparation = Preparation::default();
            match self.prepare(claim).await {
                Ok(devices) => preparation.devices = devices,
                Err(error) => {
                    let Claim {
                        namespace, name, ..
                    } = claim;
                    tracing::warn!("cannot prepare the claim {namespace}/{name}: {error}");
                    preparation.error = error.to_string();
                }
            }
            answer.claims.insert(claim.uid.clone(), preparation);
        }

        self.claims_changed.notify_one();
        Ok(Response::new(answer))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<Removals>, Status> {
        let mut answer = Removals::default();
        for claim in &request.get_ref().claims {
            let error = match self.unprepare(claim).await {
                Ok(()) => String::new(),
                Err(error) => error.to_string(),
            };
            answer.claims.insert(claim.uid.clone(), Removal { error });
        }

        self.claims_changed.notify_one();
        Ok(Response::new(answer))
    }
}

impl Driver {
    async fn prepare(&self, claim: &Claim) -> Result<Vec<api::Device>, ClaimError> {
        let path = self.spec_path(claim)?;
        let stored = self.get_claim(&claim.namespace, &claim.name).await?;
        if stored.uid().as_ref() != Some(&claim.uid) {
            return Err(ClaimError::Replaced);
        }
        let allocated = self.allocated_devices(&stored)?;

        let pod_names = reserving_pods(&stored);
        let pod = match pod_names.as_slice() {
            [name] => self.get_pod(&claim.namespace, name).await?,
            _ => None,
        };
        let pods = pod_names
            .iter()
            .map(|name| format!("{}/{name}", claim.namespace))
            .collect_vec();

        let view = self.source.current();
        check_free(&allocated, &pods, &view)?;
        let spec = self
            .build_spec(claim, pod.as_ref(), &allocated, &view)
            .await?;
        for warning in spec
            .cdi_devices
            .iter()
            .flat_map(|(_, bundle)| &bundle.warnings)
        {
            tracing::warn!("{warning}");
        }

        if !spec.cdi_devices.is_empty() {
            let text = cdi::spec(CDI_CLASS, &spec.cdi_devices);
            let holds = holds_of(claim, &pod_names, &allocated);
            prepared::write(path.clone(), text, holds)
                .await
                .map_err(|error| ClaimError::File {
                    verb: "write",
                    path,
                    error,
                })?;
        }

        // The owner may have changed before the claim's file was there to show the hold.
        if let Err(error) = check_free(&allocated, &pods, &self.source.current()) {
            self.unprepare(claim).await?;
            return Err(error);
        }
        Ok(spec.kubelet_devices)
    }

    async fn unprepare(&self, claim: &Claim) -> Result<(), ClaimError> {
        let path = self.spec_path(claim)?;
        prepared::remove(&path)
            .await
            .map_err(|error| ClaimError::File {
                verb: "remove",
                path,
                error,
            })
    }

    fn spec_path(&self, claim: &Claim) -> Result<PathBuf, ClaimError> {
        let is_plain = claim
            .uid
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if claim.uid.is_empty() || !is_plain {
            return Err(ClaimError::BadUid(claim.uid.clone()));
        }

        let settings = self.source.current().settings;
        let file_name = cdi::file_name(CDI_CLASS, Some(&claim.uid));
        Ok(settings.kubernetes.cdi_dir.join(file_name))
    }

    async fn get_claim(&self, namespace: &str, name: &str) -> Result<ResourceClaim, ApiError> {
        let claims = Api::<ResourceClaim>::namespaced(self.api.client().await?, namespace);
        let outcome = with_timeout(claims.get(name)).await;
        if let Err(error) = &outcome {
            self.api.reconnect_after(error).await;
        }
        outcome
    }

    /// `None` if the pod is gone, or if the agent may not read pods.
    async fn get_pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>, ApiError> {
        let pods = Api::<Pod>::namespaced(self.api.client().await?, namespace);
        match with_timeout(pods.get_opt(name)).await {
            Err(ApiError::Forbidden(_)) => Ok(None),
            outcome => outcome,
        }
    }

    /// The devices of this driver and this node that the scheduler has given to a claim.
    fn allocated_devices(&self, claim: &ResourceClaim) -> Result<Vec<AllocatedDevice>, ClaimError> {
        let allocation = claim
            .status
            .as_ref()
            .and_then(|status| status.allocation.as_ref());
        let Some(devices) = allocation.and_then(|allocation| allocation.devices.as_ref()) else {
            return Err(ClaimError::NotAllocated);
        };

        let configs = devices.config.as_deref().unwrap_or_default();
        let mut parameters = configs.iter().filter_map(|config| config.opaque.as_ref());
        if parameters.any(|opaque| opaque.driver == DOMAIN) {
            let name = claim.name_any();
            tracing::warn!("the claim {name} has opaque parameters, and this driver takes none");
        }

        let results = devices.results.as_deref().unwrap_or_default();
        let own = results
            .iter()
            .filter(|result| result.driver == DOMAIN && result.pool == self.api.node_name);
        Ok(own.cloned().collect())
    }

    /// Each request becomes one CDI device, since containers may take requests one by one.
    async fn build_spec(
        &self,
        claim: &Claim,
        pod: Option<&Pod>,
        allocated: &[AllocatedDevice],
        view: &View,
    ) -> Result<ClaimSpec, ClaimError> {
        let requests = allocated.iter().map(request_name).unique().collect_vec();
        let mut spec = ClaimSpec::default();
        for (number, request) in requests.into_iter().enumerate() {
            let of_request = allocated
                .iter()
                .filter(|entry| request_name(entry) == request)
                .cloned()
                .collect_vec();
            let of_container = match pod {
                Some(pod) => {
                    self.container_devices(pod, claim, allocated, request)
                        .await?
                }
                // Without the pod, a container is taken to have the whole claim and no other.
                None => allocated.to_vec(),
            };
            let bundle = claim_devices::bundle(&of_request, &of_container, view)?;

            let name = format!("{}-{number}", claim.uid);
            for entry in of_request {
                spec.kubelet_devices.push(api::Device {
                    request_names: vec![request.to_owned()],
                    pool_name: entry.pool,
                    device_name: entry.device,
                    cdi_names: vec![format!("{DOMAIN}/{CDI_CLASS}={name}")],
                });
            }
            spec.cdi_devices.push((name, bundle));
        }
        Ok(spec)
    }

    /// All devices of this driver that the containers which use this request have, from any claim.
    /// `allocated` are the devices of `claim`, which is not fetched again.
    async fn container_devices(
        &self,
        pod: &Pod,
        claim: &Claim,
        allocated: &[AllocatedDevice],
        request: &str,
    ) -> Result<Vec<AllocatedDevice>, ClaimError> {
        let uses = companions::of(pod, &claim.name, request);
        let claim_names = uses
            .iter()
            .map(|claim_use| claim_use.claim.as_str())
            .unique()
            .collect_vec();

        let mut devices = Vec::new();
        for name in claim_names {
            let of_claim = if name == claim.name {
                allocated.to_vec()
            } else {
                self.allocated_devices(&self.get_claim(&claim.namespace, name).await?)?
            };
            for entry in of_claim {
                if uses
                    .iter()
                    .any(|claim_use| claim_use.covers(name, request_name(&entry)))
                {
                    devices.push(entry);
                }
            }
        }
        Ok(devices)
    }
}

/// The names of the pods that a claim is reserved for.
fn reserving_pods(claim: &ResourceClaim) -> Vec<String> {
    let Some(status) = &claim.status else {
        return Vec::new();
    };
    let consumers = status.reserved_for.as_deref().unwrap_or_default();
    consumers
        .iter()
        .filter(|consumer| consumer.resource == "pods")
        .map(|consumer| consumer.name.clone())
        .collect()
}

/// What a prepared claim holds. The holds go by the name of its first pod, or else by its own.
/// Admin access holds nothing.
fn holds_of(
    claim: &Claim,
    pod_names: &[String],
    allocated: &[AllocatedDevice],
) -> Vec<PodAllocation> {
    let holder = pod_names.first().unwrap_or(&claim.name);
    allocated
        .iter()
        .filter(|entry| !is_admin_access(entry))
        .map(|entry| PodAllocation {
            pod: format!("{}/{holder}", claim.namespace),
            resource: DOMAIN.to_owned(),
            id: dra_name::to_token_id(&entry.device),
            container: String::new(),
        })
        .collect()
}
