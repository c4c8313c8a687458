//! A repair's request that the cloud reboot the node. An annotation names the boot that is to end,
//! so the request lapses with that boot.

use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::ResourceExt;

use crate::shared::domain::REBOOT_ANNOTATION;

/// It is there only while it is True, for the controllers that look at no reason.
const CONDITION: &str = "RebootRequested";
const REASON: &str = "DevagentRebootRequested";

/// The boot that the kubelet has last told of.
pub(crate) fn boot_id(node: &Node) -> &str {
    let system = node.status.as_ref().and_then(|it| it.node_info.as_ref());
    system.map_or("", |system| &system.boot_id)
}

pub(super) fn is_requested(node: &Node) -> bool {
    let request = node.annotations().get(REBOOT_ANNOTATION);
    request.is_some_and(|boot| boot == boot_id(node))
}

pub(super) fn condition() -> NodeCondition {
    NodeCondition {
        type_: CONDITION.to_owned(),
        status: "True".to_owned(),
        reason: Some(REASON.to_owned()),
        message: Some("it is this node's turn to be rebooted for a repair".to_owned()),
        ..NodeCondition::default()
    }
}

/// Whether a condition asks for a reboot.
pub(super) fn is_request(condition: &NodeCondition) -> bool {
    condition.reason.as_deref() == Some(REASON)
}
