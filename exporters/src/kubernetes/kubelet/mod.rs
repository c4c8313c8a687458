//! What the device plugin and the DRA driver both need of the kubelet.

pub(crate) mod allocation;
pub(crate) mod dra_name;
pub(crate) mod grouping_rule;
pub(crate) mod grpc;
pub(crate) mod known_pods;
pub(crate) mod plugin_devices;
pub(crate) mod pod_resources;
