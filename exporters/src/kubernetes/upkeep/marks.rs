//! What a Node has during its turn: a taint, and perhaps a request for a reboot.

use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};
use crate::kubernetes::node::desired::{TAINT_VALUE, is_repair_taint, taints};
use crate::kubernetes::node::reboot;
use crate::shared::domain::{REBOOT_ANNOTATION, REPAIR_TAINT};

const EFFECT: &str = "NoSchedule";
/// How often a Node that keeps changing is patched.
const MAX_TRIES: usize = 5;

pub(super) async fn taint(api: &ApiServer, node: Node) -> Result<(), ApiError> {
    update(api, node, tainting).await
}

pub(super) async fn request_reboot(api: &ApiServer) -> Result<(), ApiError> {
    update(api, api.get_own_node().await?, |node| {
        let annotations = json!({REBOOT_ANNOTATION: reboot::boot_id(node)});
        Some(json!({"metadata": {"annotations": annotations}}))
    })
    .await
}

pub(super) async fn clear(api: &ApiServer) -> Result<(), ApiError> {
    update(api, api.get_own_node().await?, clearing).await
}

/// An administrator's taint of the same key serves as well, and a Node cannot have both.
fn tainting(node: &Node) -> Option<Value> {
    let mut taints = taints(node).to_vec();
    let mut present = taints.iter();
    if present.any(|taint| taint.key == REPAIR_TAINT && taint.effect == EFFECT) {
        return None;
    }
    taints.push(Taint {
        key: REPAIR_TAINT.to_owned(),
        effect: EFFECT.to_owned(),
        value: Some(TAINT_VALUE.to_owned()),
        time_added: None,
    });
    Some(json!({"spec": {"taints": taints}}))
}

fn clearing(node: &Node) -> Option<Value> {
    let (own, others): (Vec<&Taint>, Vec<&Taint>) =
        taints(node).iter().partition(|it| is_repair_taint(it));
    if own.is_empty() && !node.annotations().contains_key(REBOOT_ANNOTATION) {
        return None;
    }
    Some(json!({
        "metadata": {"annotations": {REBOOT_ANNOTATION: null}},
        "spec": {"taints": others},
    }))
}

/// A patch replaces the whole list of taints, so it holds only for the Node that it was made for.
async fn update(
    api: &ApiServer,
    mut node: Node,
    patch_for: fn(&Node) -> Option<Value>,
) -> Result<(), ApiError> {
    let nodes = api.nodes().await?;
    let mut tries = 1;
    while let Some(mut patch) = patch_for(&node) {
        patch["metadata"]["resourceVersion"] = json!(node.resource_version());
        let (parameters, patch) = (PatchParams::default(), Patch::Merge(patch));
        match with_timeout(nodes.patch(&api.node_name, &parameters, &patch)).await {
            Err(ApiError::Conflict(_)) if tries < MAX_TRIES => tries += 1,
            outcome => return outcome.map(drop),
        }
        node = api.get_own_node().await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_administrators_taint_of_the_same_key_is_neither_doubled_nor_cleared() {
        let taint = json!({"key": REPAIR_TAINT, "value": "ticket-7", "effect": EFFECT});
        let node = serde_json::from_value(json!({"spec": {"taints": [taint]}})).unwrap();
        assert_eq!(tainting(&node), None);
        assert_eq!(clearing(&node), None);
    }
}
