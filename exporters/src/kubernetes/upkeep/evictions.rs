//! Evicts the pods that hold a repair's devices, by the API that heeds disruption budgets.

use devagent_catalog::text;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};

const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

pub(super) struct Evictions {
    client: Client,
    /// Those that have yet to be told to go.
    pods: Vec<Pod>,
    pub has_leaving_pod: bool,
}

impl Evictions {
    /// `names` are `namespace/name`.
    pub async fn plan(api: &ApiServer, names: &[String]) -> Result<Self, ApiError> {
        let mut evictions = Self {
            client: api.client().await?,
            pods: Vec::new(),
            has_leaving_pod: false,
        };
        for (namespace, name) in names.iter().filter_map(|name| name.split_once('/')) {
            let pods = Api::<Pod>::namespaced(evictions.client.clone(), namespace);
            match with_timeout(pods.get_opt(name)).await? {
                Some(pod) if is_staying(&pod, &api.node_name) => evictions.pods.push(pod),
                _ => evictions.has_leaving_pod = true,
            }
        }
        Ok(evictions)
    }

    /// Says why one of the pods would not go. It changes nothing.
    pub async fn rehearse(&self) -> Result<Option<String>, ApiError> {
        for pod in &self.pods {
            let refusal = match why_exempt(pod) {
                Some(reason) => Some(reason.to_owned()),
                None => self.evict(pod, true).await?,
            };
            if let Some(reason) = refusal {
                let message = format!("the pod {} is not evicted: {reason}", full_name(pod));
                return Ok(Some(text::printable(&message)));
            }
        }
        Ok(None)
    }

    /// One pod's eviction may use up another's budget. The next rehearsal tells of that.
    pub async fn carry_out(&self) -> Result<(), ApiError> {
        for pod in &self.pods {
            if self.evict(pod, false).await?.is_none() {
                tracing::warn!("evicted the pod {} for a repair", full_name(pod));
            }
        }
        Ok(())
    }

    /// Returns why the API server has refused.
    async fn evict(&self, pod: &Pod, dry_run: bool) -> Result<Option<String>, ApiError> {
        // A StatefulSet's next pod has the same name.
        let delete_options = DeleteParams::default().preconditions(Preconditions {
            uid: pod.uid(),
            resource_version: None,
        });
        let parameters = EvictParams {
            delete_options: Some(delete_options),
            post_options: PostParams {
                dry_run,
                field_manager: None,
            },
        };
        let namespace = pod.namespace().unwrap_or_default();
        let pods = Api::<Pod>::namespaced(self.client.clone(), &namespace);

        let eviction = async {
            match pods.evict(&pod.name_any(), &parameters).await {
                Ok(_) => Ok(None),
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
                // A budget gives 429, and two budgets 500. An admission webhook chooses its code.
                Err(kube::Error::Api(status)) => Ok(Some(status.message)),
                Err(error) => Err(error),
            }
        };
        with_timeout(eviction).await
    }
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

/// The kubelet lists a pod for a while after its end, when its name may be another node's pod's.
fn is_staying(pod: &Pod, node: &str) -> bool {
    let its_node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
    let phase = pod.status.as_ref().and_then(|it| it.phase.as_deref());
    its_node == Some(node)
        && pod.metadata.deletion_timestamp.is_none()
        && !matches!(phase, Some("Succeeded" | "Failed"))
}

/// These pods cannot move to another node.
fn why_exempt(pod: &Pod) -> Option<&'static str> {
    if pod.annotations().contains_key(MIRROR_ANNOTATION) {
        return Some("it is a static pod");
    }
    let mut owners = pod.owner_references().iter();
    if owners.any(|owner| owner.kind == "DaemonSet") {
        return Some("it is a DaemonSet's");
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(metadata: &Value, phase: &str) -> Pod {
        let status = json!({"phase": phase});
        let spec = json!({"nodeName": "n1", "containers": []});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status}))
            .unwrap()
    }

    #[test]
    fn only_a_pod_that_runs_on_here_needs_an_eviction() {
        let deleted = json!({"deletionTimestamp": "2026-01-01T00:00:00Z"});
        assert!(is_staying(&pod(&json!({}), "Running"), "n1"));
        assert!(!is_staying(&pod(&json!({}), "Running"), "n2"));
        assert!(!is_staying(&pod(&json!({}), "Failed"), "n1"));
        assert!(!is_staying(&pod(&deleted, "Running"), "n1"));
    }

    #[test]
    fn static_pods_and_those_of_daemonsets_are_exempt() {
        let owned_by = |kind| {
            let owner = json!({"apiVersion": "apps/v1", "kind": kind, "name": "a", "uid": "1"});
            json!({"ownerReferences": [owner]})
        };
        for (metadata, is_exempt) in [
            (owned_by("DaemonSet"), true),
            (owned_by("ReplicaSet"), false),
            (json!({"annotations": {MIRROR_ANNOTATION: "1"}}), true),
        ] {
            assert_eq!(why_exempt(&pod(&metadata, "Running")).is_some(), is_exempt);
        }
    }
}
