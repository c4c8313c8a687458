//! Finds the requests, of any of a pod's claims, that meet in one container. An engine keeps only
//! the last value of a variable, so each of those requests must list the devices of all.

use itertools::Itertools;
use k8s_openapi::api::core::v1::{Container, Pod};

/// A container's use of a claim.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct ClaimUse {
    /// The name of the ResourceClaim in the pod's namespace.
    pub claim: String,
    /// `None` stands for all of the claim's requests.
    request: Option<String>,
}

impl ClaimUse {
    pub fn covers(&self, claim: &str, request: &str) -> bool {
        self.claim == claim && self.request.as_ref().is_none_or(|own| own == request)
    }
}

/// All uses of the containers that use this request, and the request itself.
pub(super) fn of(pod: &Pod, claim: &str, request: &str) -> Vec<ClaimUse> {
    let mut companions = Vec::new();
    for container in containers(pod) {
        let uses = uses_of(container, pod);
        if uses
            .iter()
            .any(|claim_use| claim_use.covers(claim, request))
        {
            companions.extend(uses);
        }
    }

    companions.push(ClaimUse {
        claim: claim.to_owned(),
        request: Some(request.to_owned()),
    });
    companions.into_iter().unique().collect()
}

fn containers(pod: &Pod) -> Vec<&Container> {
    let Some(spec) = &pod.spec else {
        return Vec::new();
    };
    let init_containers = spec.init_containers.as_deref().unwrap_or_default();
    spec.containers.iter().chain(init_containers).collect()
}

fn uses_of(container: &Container, pod: &Pod) -> Vec<ClaimUse> {
    let Some(resources) = &container.resources else {
        return Vec::new();
    };

    let mut uses = Vec::new();
    for reference in resources.claims.as_deref().unwrap_or_default() {
        if let Some(claim) = claim_name(pod, &reference.name) {
            uses.push(ClaimUse {
                claim,
                request: reference.request.clone(),
            });
        }
    }
    uses
}

/// The name of the ResourceClaim that a pod calls `name_in_pod`.
fn claim_name(pod: &Pod, name_in_pod: &str) -> Option<String> {
    if let Some(name) = name_from_template(pod, name_in_pod) {
        return Some(name);
    }

    let claims = pod.spec.as_ref()?.resource_claims.as_ref()?;
    let claim = claims.iter().find(|claim| claim.name == name_in_pod)?;
    claim.resource_claim_name.clone()
}

/// A claim that was made from a template is named in the pod's status.
fn name_from_template(pod: &Pod, name_in_pod: &str) -> Option<String> {
    let statuses = pod.status.as_ref()?.resource_claim_statuses.as_ref()?;
    let status = statuses.iter().find(|status| status.name == name_in_pod)?;
    status.resource_claim_name.clone()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn companion_claims(pod: &Pod, request: &str) -> Vec<String> {
        let companions = of(pod, "A", request);
        companions
            .into_iter()
            .map(|companion| companion.claim)
            .collect()
    }

    #[test]
    fn only_what_shares_a_container_is_a_companion() {
        let first = json!({"claims": [{"name": "a", "request": "x"}, {"name": "b"}]});
        let second = json!({"claims": [{"name": "a", "request": "y"}]});
        let pod = json!({
            "spec": {
                "resourceClaims": [{"name": "a", "resourceClaimName": "A"}, {"name": "b"}],
                "containers": [
                    {"name": "first", "resources": first},
                    {"name": "second", "resources": second},
                ],
            },
            "status": {"resourceClaimStatuses": [{"name": "b", "resourceClaimName": "B"}]},
        });
        let pod: Pod = serde_json::from_value(pod).unwrap();

        assert_eq!(companion_claims(&pod, "x"), ["A", "B"]);
        assert_eq!(companion_claims(&pod, "y"), ["A"]);
    }
}
