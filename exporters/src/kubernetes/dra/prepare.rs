//! Prepares a claim by writing a CDI spec for it. The spec follows from the claim and the inventory alone, so the call
//! can be repeated after any restart or reboot.

use std::io;
use std::path::PathBuf;

use devagent_catalog::{Device, HealthState, Held, HolderKind, Inventory, Owner, Preferences};
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult as Allotment, ResourceClaim};
use kube::{Api, ResourceExt};
use tonic::{Request, Response, Status};

use crate::kubernetes::api_server::{ApiError, call};
use crate::kubernetes::dra::state::Driver;
use crate::kubernetes::dra::{attributes, companions, prepared};
use crate::kubernetes::kubelet::allocation::{DRA_SLOT, PodAllocation};
use crate::kubernetes::kubelet::grpc::dra::dra_plugin_server::DraPlugin;
use crate::kubernetes::kubelet::grpc::dra::{self as api, Claim, Claims, Preparation, Preparations, Removal, Removals};
use crate::kubernetes::kubelet::plugin_devices::broken_unit_rule;
use crate::kubernetes::source::View;
use crate::settings::containers::DriverFiles;
use crate::shared::bundle::Bundle;
use crate::shared::cdi;
use crate::shared::domain::DOMAIN;
use crate::shared::resources::runtime_objection;

const CDI_CLASS: &str = "claim";

#[derive(Debug, thiserror::Error)]
enum ClaimError {
    #[error("{0:?} is not a claim's UID")]
    BadUid(String),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("the claim has been replaced by another of its name")]
    Replaced,
    #[error("the claim is not allocated")]
    NotAllocated,
    #[error("this node has no device {0}")]
    UnknownDevice(String),
    #[error("the owner of {device} is {owner}")]
    OtherOwner { device: String, owner: Owner },
    #[error("{device} is {obstacle}")]
    Occupied { device: String, obstacle: String },
    #[error("{device} is {state}: {reason}")]
    Absent { device: String, state: HealthState, reason: String },
    #[error("{rule}; {advice}")]
    BrokenRule { rule: String, advice: String },
    #[error("one request got two slots of {0}; make the claim anew")]
    SameDevice(String),
    #[error("cannot {verb} {}: {error}", path.display())]
    File { verb: &'static str, path: PathBuf, error: io::Error },
}

/// A container names a request without the alternative that was chosen.
fn request_of(allotment: &Allotment) -> &str {
    allotment.request.split('/').next().unwrap_or_default()
}

/// A fault or a cordon does not stop a pod that already has the device from starting again.
fn device_of<'a>(allotment: &Allotment, inventory: &'a Inventory) -> Result<&'a Device, ClaimError> {
    let id = allotment.device.split(DRA_SLOT).next().unwrap_or_default();
    let device = inventory.devices.iter().find(|device| device.id.as_str() == id);
    let device = device.ok_or_else(|| ClaimError::UnknownDevice(id.to_owned()))?;
    match device.health().state {
        state @ (HealthState::Missing | HealthState::Incomplete) => {
            let reason = device.health().reason.clone().unwrap_or_default();
            Err(ClaimError::Absent { device: device.name.clone(), state, reason })
        }
        _ => Ok(device),
    }
}

/// Refuses a device that is not Kubernetes' to give, unless one of the claim's own pods has it already.
fn check_free(allotments: &[Allotment], pods: &[String], view: &View) -> Result<(), ClaimError> {
    for allotment in allotments {
        let device = device_of(allotment, &view.inventory)?;
        let holders = view.occupancy.holders(&device.id);
        if holders.iter().any(|holder| holder.kind == HolderKind::Pod && pods.contains(&holder.id)) {
            continue;
        }
        if !device.serves(Owner::Kubernetes) {
            return Err(ClaimError::OtherOwner { device: device.name.clone(), owner: device.policy.owner });
        }
        if let Some(obstacle) = view.occupancy.obstacles(device, Owner::Kubernetes).first() {
            return Err(ClaimError::Occupied { device: device.name.clone(), obstacle: obstacle.to_string() });
        }
    }
    Ok(())
}

/// The devices of these allotments, in list order.
fn held<'a, 'b>(
    allotments: impl Iterator<Item = &'b Allotment>,
    inventory: &'a Inventory,
) -> Result<Vec<Held<'a>>, ClaimError> {
    let unit = |one: &Allotment| one.device.split_once(DRA_SLOT)?.1.strip_prefix("core")?.parse::<u32>().ok();
    let parts: Vec<_> =
        allotments.map(|one| device_of(one, inventory).map(|device| (&device.id, unit(one)))).try_collect()?;
    let by_device = parts.into_iter().into_group_map();
    let held = |device: &'a Device| {
        Some(Held { device, units: by_device.get(&device.id)?.iter().copied().sorted().dedup().collect() })
    };
    Ok(inventory.devices.iter().filter_map(held).collect())
}

fn broken_rule(held: &[Held<'_>]) -> Option<ClaimError> {
    let ruled = held.iter().filter(|held| !held.device.is_nic()).cloned().collect_vec();
    let rule = broken_unit_rule(&ruled).or_else(|| runtime_objection(&ruled))?;
    let units: usize = ruled.iter().filter_map(|held| held.units.as_ref()).map(Vec::len).sum();
    let (attribute, count) = if units > 0 { ("cores", units) } else { ("group", ruled.len()) };
    let has_attribute = attributes::of(ruled[0].device, (units > 0).then_some(0), String::new(), String::new())
        .contains_key(&format!("{attribute}{count}"));
    let advice = match has_attribute {
        true => format!(
            "use a claim with the constraint `matchAttribute: {DOMAIN}/{attribute}{count}`, as in the chart's templates"
        ),
        false => format!("ask for a count that works, with the constraint `matchAttribute: {DOMAIN}/{attribute}COUNT`"),
    };
    Some(ClaimError::BrokenRule { rule, advice })
}

impl Driver {
    fn spec_path(&self, claim: &Claim) -> Result<PathBuf, ClaimError> {
        if claim.uid.is_empty() || !claim.uid.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            return Err(ClaimError::BadUid(claim.uid.clone()));
        }
        Ok(self.source.current().settings.kubernetes.cdi_dir.join(cdi::file_name(CDI_CLASS, Some(&claim.uid))))
    }

    async fn fetch(&self, namespace: &str, name: &str) -> Result<ResourceClaim, ApiError> {
        let claims = Api::<ResourceClaim>::namespaced(self.api.client().await?, namespace);
        self.api.check(call(claims.get(name)).await).await
    }

    /// The devices of this node that the scheduler has given to a claim.
    fn allotments(&self, claim: &ResourceClaim) -> Result<Vec<Allotment>, ClaimError> {
        let allocation = claim
            .status
            .as_ref()
            .and_then(|status| status.allocation.as_ref()?.devices.clone())
            .ok_or(ClaimError::NotAllocated)?;
        if allocation
            .config
            .iter()
            .flatten()
            .any(|config| config.opaque.as_ref().is_some_and(|opaque| opaque.driver == DOMAIN))
        {
            tracing::warn!("the claim {} has opaque parameters, and this driver takes none", claim.name_any());
        }
        Ok(allocation
            .results
            .into_iter()
            .flatten()
            .filter(|one| one.driver == DOMAIN && one.pool == self.api.node)
            .collect())
    }

    /// `None` if the pod is gone, or the agent may not read pods.
    async fn pod(&self, namespace: &str, name: Option<&String>) -> Result<Option<Pod>, ApiError> {
        let Some(name) = name else { return Ok(None) };
        match call(Api::<Pod>::namespaced(self.api.client().await?, namespace).get_opt(name)).await {
            Err(ApiError::Forbidden(_)) => Ok(None),
            answer => answer,
        }
    }

    /// All that a container which uses this request has of this driver. Without the pod, that is taken to be the claim.
    async fn beside(
        &self,
        pod: Option<&Pod>,
        claim: &Claim,
        own: &[Allotment],
        request: &str,
    ) -> Result<Vec<Allotment>, ClaimError> {
        let Some(pod) = pod else { return Ok(own.to_vec()) };
        let uses = companions::of(pod, &claim.name, request);
        let mut all = Vec::new();
        for name in uses.iter().map(|(name, _)| name.clone()).unique().collect_vec() {
            let allotments = if name == claim.name {
                own.to_vec()
            } else {
                self.allotments(&self.fetch(&claim.namespace, &name).await?)?
            };
            all.extend(
                allotments
                    .into_iter()
                    .filter(|one| uses.iter().any(|used| companions::covers(used, &name, request_of(one)))),
            );
        }
        Ok(all)
    }

    async fn unprepare(&self, claim: &Claim) -> Result<(), ClaimError> {
        let path = self.spec_path(claim)?;
        prepared::remove(&path).await.map_err(|error| ClaimError::File { verb: "remove", path, error })
    }

    /// Each request is one CDI device, since containers may take requests one by one.
    async fn prepare(&self, claim: &Claim) -> Result<Vec<api::Device>, ClaimError> {
        let path = self.spec_path(claim)?;
        let found = self.fetch(&claim.namespace, &claim.name).await?;
        if found.uid().as_ref() != Some(&claim.uid) {
            return Err(ClaimError::Replaced);
        }
        let allotments = self.allotments(&found)?;
        let users = found.status.iter().flat_map(|status| status.reserved_for.iter().flatten());
        let pod_names = users.filter(|user| user.resource == "pods").map(|user| user.name.clone()).collect_vec();
        let pod = self.pod(&claim.namespace, pod_names.iter().exactly_one().ok()).await?;
        let pods = pod_names.iter().map(|name| format!("{}/{name}", claim.namespace)).collect_vec();
        let view = self.source.current();
        check_free(&allotments, &pods, &view)?;
        let inventory = view.inventory;
        let mut entries = Vec::new();
        let mut answer = Vec::new();
        for (number, request) in allotments.iter().map(request_of).unique().enumerate().collect_vec() {
            let beside = self.beside(pod.as_ref(), claim, &allotments, request).await?;
            let own = allotments.iter().filter(|one| request_of(one) == request);
            let name = format!("{}-{number}", claim.uid);
            answer.extend(own.clone().map(|one| api::Device {
                request_names: vec![request.to_owned()],
                pool_name: one.pool.clone(),
                device_name: one.device.clone(),
                cdi_names: vec![format!("{DOMAIN}/{CDI_CLASS}={name}")],
            }));
            entries.push((name, bundle(&own.collect_vec(), &beside, &inventory)?));
        }
        entries.iter().flat_map(|(_, bundle)| &bundle.warnings).for_each(|warning| tracing::warn!("{warning}"));
        let pod_name = format!("{}/{}", claim.namespace, pod_names.first().unwrap_or(&claim.name));
        let hold = |one: &Allotment| PodAllocation {
            pod: pod_name.clone(),
            resource: DOMAIN.to_owned(),
            id: one.device.replace(DRA_SLOT, "::"),
            container: String::new(),
        };
        let holds = allotments.iter().filter(|one| one.admin_access != Some(true)).map(hold).collect();
        if !entries.is_empty() {
            prepared::write(path.clone(), cdi::spec(CDI_CLASS, &entries), holds)
                .await
                .map_err(|error| ClaimError::File { verb: "write", path, error })?;
        }
        // The owner may have changed before the claim's file was there to show the hold.
        if let Err(error) = check_free(&allotments, &pods, &self.source.current()) {
            self.unprepare(claim).await?;
            return Err(error);
        }
        Ok(answer)
    }
}

/// One request's files, with the variables for all of its families' devices that are `beside` it in a container.
fn bundle(request: &[&Allotment], beside: &[Allotment], inventory: &Inventory) -> Result<Bundle, ClaimError> {
    let own = held(request.iter().copied(), inventory)?;
    let is_twice = |held: &&Held<'_>| {
        let slots = request.iter().filter(|one| {
            one.admin_access != Some(true) && one.device.split(DRA_SLOT).next() == Some(held.device.id.as_str())
        });
        !held.device.is_nic() && held.units.is_none() && slots.count() > 1
    };
    if let Some(twice) = own.iter().find(is_twice) {
        return Err(ClaimError::SameDevice(twice.device.name.clone()));
    }
    let mut together = held(beside.iter(), inventory)?;
    together.retain(|held| own.iter().any(|other| other.device.family == held.device.family));
    // Another pod may use the request by itself, so it is refused only if both sets break the grouping rule.
    if let Some(error) = broken_rule(&together).and(broken_rule(&own)) {
        return Err(error);
    }
    let [own, together] =
        [own, together].map(|held| Bundle::new(inventory, &held, DriverFiles::Mounts, &Preferences::default()));
    Ok(Bundle { env: together.env, ..own })
}

#[tonic::async_trait]
impl DraPlugin for Driver {
    async fn node_prepare_resources(&self, request: Request<Claims>) -> Result<Response<Preparations>, Status> {
        let mut answer = Preparations::default();
        for claim in &request.get_ref().claims {
            let result = self.prepare(claim).await.inspect_err(|why| {
                tracing::warn!("cannot prepare the claim {}/{}: {why}", claim.namespace, claim.name)
            });
            let error = result.as_ref().err().map(ToString::to_string).unwrap_or_default();
            answer.claims.insert(claim.uid.clone(), Preparation { devices: result.unwrap_or_default(), error });
        }
        self.claims_changed.notify_one();
        Ok(Response::new(answer))
    }

    async fn node_unprepare_resources(&self, request: Request<Claims>) -> Result<Response<Removals>, Status> {
        let mut answer = Removals::default();
        for claim in &request.get_ref().claims {
            let error = self.unprepare(claim).await.err().map(|error| error.to_string()).unwrap_or_default();
            answer.claims.insert(claim.uid.clone(), Removal { error });
        }
        self.claims_changed.notify_one();
        Ok(Response::new(answer))
    }
}
