//! Reads the parts of a ResourceClaim that the driver needs.

use k8s_openapi::api::resource::v1::{
    DeviceAllocationResult, DeviceRequestAllocationResult as AllocatedDevice, ResourceClaim,
    ResourceClaimConsumerReference,
};
use kube::ResourceExt;

use crate::kubernetes::dra::claim_error::ClaimError;
use crate::shared::domain::DOMAIN;

fn allocation(claim: &ResourceClaim) -> Option<&DeviceAllocationResult> {
    claim.status.as_ref()?.allocation.as_ref()?.devices.as_ref()
}

/// The devices of all drivers that the scheduler has given to a claim.
pub(super) fn results(claim: &ResourceClaim) -> &[AllocatedDevice] {
    allocation(claim)
        .and_then(|devices| devices.results.as_deref())
        .unwrap_or_default()
}

/// The devices of this driver and this node that the scheduler has given to a claim.
pub(super) fn allocated_devices(
    claim: &ResourceClaim,
    node_name: &str,
) -> Result<Vec<AllocatedDevice>, ClaimError> {
    if allocation(claim).is_none() {
        return Err(ClaimError::NotAllocated);
    }
    let own = results(claim)
        .iter()
        .filter(|result| result.driver == DOMAIN && result.pool == node_name);
    Ok(own.cloned().collect())
}

pub(super) fn has_opaque_parameters(claim: &ResourceClaim) -> bool {
    let configs = allocation(claim).and_then(|devices| devices.config.as_deref());
    configs
        .unwrap_or_default()
        .iter()
        .filter_map(|config| config.opaque.as_ref())
        .any(|opaque| opaque.driver == DOMAIN)
}

/// The pods that a claim is reserved for.
pub(super) fn reserving_pods(
    claim: &ResourceClaim,
) -> impl Iterator<Item = &ResourceClaimConsumerReference> {
    let status = claim.status.as_ref();
    let consumers = status.and_then(|status| status.reserved_for.as_deref());
    consumers
        .unwrap_or_default()
        .iter()
        .filter(|consumer| consumer.resource == "pods")
}

/// The UID of the pod for which a claim was made, from a template or for its extended resources.
pub(super) fn owning_pod(claim: &ResourceClaim) -> Option<&str> {
    let owners = claim.owner_references();
    let owner = owners.iter().find(|owner| owner.kind == "Pod")?;
    Some(&owner.uid)
}
