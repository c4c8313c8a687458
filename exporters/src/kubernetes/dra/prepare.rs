//! Prepares a claim by writing a CDI spec for it. The spec follows from the claim and the inventory
//! alone, so the call can be repeated after any restart or reboot.

use devagent_catalog::Owner;
use itertools::Itertools;
use k8s_openapi::api::resource::v1::{
    DeviceRequestAllocationResult as AllocatedDevice, ResourceClaim,
};
use tonic::{Request, Response, Status};

use crate::kubernetes::dra::batch::Batch;
use crate::kubernetes::dra::claim::{allocated_devices, reserving_pods};
use crate::kubernetes::dra::claim_devices::{self, check_free, is_admin_access, request_name};
use crate::kubernetes::dra::claim_error::ClaimError;
use crate::kubernetes::dra::driver::Driver;
use crate::kubernetes::dra::open_claims::OpenClaims;
use crate::kubernetes::dra::prepared::{self, CDI_CLASS};
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::dra_name;
use crate::kubernetes::kubelet::grpc::dra::dra_plugin_server::DraPlugin;
use crate::kubernetes::kubelet::grpc::dra::{
    self as api, Claim, Claims, Preparation, Preparations, Removals,
};
use crate::kubernetes::source::View;
use crate::shared::bundle::Bundle;
use crate::shared::cdi;
use crate::shared::domain::DOMAIN;
use crate::shared::resources::Division;

/// All that the API server says of one claim.
struct Plan {
    /// The names of the pods that the claim is reserved for.
    pod_names: Vec<String>,
    allocated: Vec<AllocatedDevice>,
    /// Each request's name, with the devices of the containers that use the request.
    requests: Vec<(String, Vec<AllocatedDevice>)>,
}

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
        let claims = &request.get_ref().claims;
        let open = self.open_claims();
        let plans = self.plan_all(claims, &open).await;

        let mut answer = Preparations::default();
        for (claim, plan) in claims.iter().zip(plans) {
            let outcome = match plan {
                Ok(plan) => self.prepare(claim, &plan, &open).await,
                Err(error) => Err(error),
            };
            let mut preparation = Preparation::default();
            match outcome {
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
        let answer = self.open_claims().unprepare(request.get_ref()).await;
        self.claims_changed.notify_one();
        Ok(Response::new(answer))
    }
}

impl Driver {
    fn open_claims(&self) -> OpenClaims {
        OpenClaims::new(&self.source.current().settings.kubernetes)
    }

    fn check_free(&self, plan: &Plan, pods: &[String], view: &View) -> Result<(), ClaimError> {
        check_free(&plan.allocated, pods, &self.plugin_tokens.borrow(), view)
    }

    async fn plan_all(&self, claims: &[Claim], open: &OpenClaims) -> Vec<Result<Plan, ClaimError>> {
        let mut batch = Batch::new(&self.api, open);
        let spare_calls = spare_calls(&self.source.current());
        batch
            .list_if_dear(claims, spare_calls, &self.claim_lister)
            .await;

        let mut fetched = Vec::new();
        for claim in claims {
            fetched.push(batch.open(claim).await);
        }

        let inventory = self.source.current().inventory;
        let may_have_companions = batch.may_have_companions(&inventory).await;
        let mut plans = Vec::new();
        for stored in fetched {
            plans.push(match stored {
                Ok(stored) => self.plan(&stored, &mut batch, may_have_companions).await,
                Err(error) => Err(error),
            });
        }
        plans
    }

    async fn plan(
        &self,
        claim: &ResourceClaim,
        batch: &mut Batch<'_>,
        may_have_companions: bool,
    ) -> Result<Plan, ClaimError> {
        let allocated = allocated_devices(claim, &self.api.node_name)?;
        let names = allocated.iter().map(request_name).unique().collect_vec();
        let mut requests = Vec::new();
        for request in names {
            let of_container = if may_have_companions {
                batch.container_devices(claim, request).await?
            } else {
                None
            };
            // Without the pod, a container is taken to have the whole claim and no other.
            let of_container = of_container.unwrap_or_else(|| allocated.clone());
            requests.push((request.to_owned(), of_container));
        }

        Ok(Plan {
            pod_names: reserving_pods(claim).map(|pod| pod.name.clone()).collect(),
            allocated,
            requests,
        })
    }

    async fn prepare(
        &self,
        claim: &Claim,
        plan: &Plan,
        open: &OpenClaims,
    ) -> Result<Vec<api::Device>, ClaimError> {
        let path = open.spec_path(claim)?;
        let pods = plan
            .pod_names
            .iter()
            .map(|name| format!("{}/{name}", claim.namespace))
            .collect_vec();

        let view = self.source.current();
        self.check_free(plan, &pods, &view)?;
        let spec = build_spec(claim, plan, &view)?;
        for warning in spec
            .cdi_devices
            .iter()
            .flat_map(|(_, bundle)| &bundle.warnings)
        {
            tracing::warn!("{warning}");
        }

        if !spec.cdi_devices.is_empty() {
            let text = cdi::spec(CDI_CLASS, &spec.cdi_devices);
            prepared::write(path.clone(), text, holds_of(claim, plan))
                .await
                .map_err(|error| ClaimError::file("write", &path, error))?;
        }

        // The owner may have changed before the claim's file was there to show the hold.
        if let Err(error) = self.check_free(plan, &pods, &self.source.current()) {
            prepared::remove(&path).await?;
            return Err(error);
        }
        Ok(spec.kubelet_devices)
    }
}

/// How many of a pod's three calls are left for its claims. One may be needed to read the pod, and
/// one to publish the next slot of a shared device.
fn spare_calls(view: &View) -> usize {
    let settings = &view.settings.kubernetes;
    let has_shared_device = view.inventory.devices.iter().any(|device| {
        device.serves(Owner::Kubernetes)
            && matches!(settings.division(device), Division::Slots(2..))
    });
    if has_shared_device { 1 } else { 2 }
}

/// Each request becomes one CDI device, since containers may take requests one by one.
fn build_spec(claim: &Claim, plan: &Plan, view: &View) -> Result<ClaimSpec, ClaimError> {
    let mut spec = ClaimSpec::default();
    for (number, (request, of_container)) in plan.requests.iter().enumerate() {
        let of_request = plan
            .allocated
            .iter()
            .filter(|entry| request_name(entry) == request)
            .cloned()
            .collect_vec();
        let bundle = claim_devices::bundle(&of_request, of_container, view)?;

        let name = format!("{}-{number}", claim.uid);
        let mut cdi_names = bundle.cdi_names.clone();
        cdi_names.push(format!("{DOMAIN}/{CDI_CLASS}={name}"));
        for entry in of_request {
            spec.kubelet_devices.push(api::Device {
                request_names: vec![request.clone()],
                pool_name: entry.pool,
                device_name: entry.device,
                cdi_names: cdi_names.clone(),
            });
        }
        spec.cdi_devices.push((name, bundle));
    }
    Ok(spec)
}

/// What a prepared claim holds. The holds go by the name of its first pod, or else by its own.
/// Admin access holds nothing.
fn holds_of(claim: &Claim, plan: &Plan) -> Vec<PodAllocation> {
    let holder = plan.pod_names.first().unwrap_or(&claim.name);
    plan.allocated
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
