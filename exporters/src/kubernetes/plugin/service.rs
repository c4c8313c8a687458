//! The calls that the kubelet makes for one resource.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::grpc::device_plugin::device_plugin_server::DevicePlugin;
use crate::kubernetes::kubelet::grpc::device_plugin::{self as api, Empty, Ids};
use crate::kubernetes::kubelet::plugin_devices::PluginDevices;
use crate::kubernetes::kubelet::plugin_devices::token::Token;
use crate::kubernetes::plugin::context::Context;
use crate::shared::bundle::Bundle;

pub(super) const OPTIONS: api::Options = api::Options {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};

/// `Allocate` does not name the pod, so this stands for it until the kubelet lists it.
const STARTING_POD: &str = "(starting)";

pub(super) struct Service {
    pub resource: String,
    pub context: Context,
    pub open_streams: watch::Sender<u32>,
    /// Closes when this registration is given up.
    pub registration: watch::Receiver<()>,
}

impl Service {
    fn devices(&self) -> Arc<PluginDevices> {
        self.context.devices.borrow().clone()
    }

    /// One bundle for each container. If any container is refused, all are.
    fn bundles(&self, containers: &[Ids]) -> Result<Vec<Bundle>, Status> {
        let devices = self.devices();
        let mut bundles = Vec::new();
        for container in containers {
            match devices.bundle(&self.resource, &container.ids) {
                Ok(bundle) => bundles.push(bundle),
                Err(error) => {
                    tracing::warn!("refused an allocation of {}: {error}", self.resource);
                    return Err(Status::failed_precondition(error.to_string()));
                }
            }
        }
        Ok(bundles)
    }

    fn record_allocation(&self, id: &str) {
        let allocation = PodAllocation {
            pod: STARTING_POD.to_owned(),
            resource: self.resource.clone(),
            id: id.to_owned(),
            container: String::new(),
        };
        // This fails only while the agent is stopping.
        let _ = self.context.allocations.send(allocation);
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = ReceiverStream<Result<api::TokenList, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<api::Options>, Status> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let (sender, receiver) = mpsc::channel(1);
        let resource = self.resource.clone();
        let open_streams = self.open_streams.clone();
        let devices = self.context.devices.clone();
        let mut registration = self.registration.clone();

        open_streams.send_modify(|count| *count += 1);
        tokio::spawn(async move {
            tokio::select! {
                () = send_token_lists(&resource, devices, &sender) => {}
                () = sender.closed() => {}
                _ = registration.changed() => {}
            }
            open_streams.send_modify(|count| *count -= 1);
        });
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<api::PreferenceRequest>,
    ) -> Result<Response<api::PreferenceResponse>, Status> {
        let devices = self.devices();
        let mut containers = Vec::new();
        for choice in &request.get_ref().containers {
            let size = choice.size.unsigned_abs();
            let ids =
                devices.preferred_ids(&self.resource, &choice.available, &choice.required, size);
            containers.push(Ids { ids });
        }
        Ok(Response::new(api::PreferenceResponse { containers }))
    }

    async fn allocate(
        &self,
        request: Request<api::AllocateRequest>,
    ) -> Result<Response<api::AllocateResponse>, Status> {
        let requested = &request.get_ref().containers;
        let bundles = self.bundles(requested)?;
        for warning in bundles.iter().flat_map(|bundle| &bundle.warnings) {
            tracing::warn!("{warning}");
        }

        for id in requested.iter().flat_map(|container| &container.ids) {
            self.record_allocation(id);
        }

        let containers = bundles.into_iter().map(encode_bundle).collect();
        Ok(Response::new(api::AllocateResponse { containers }))
    }

    async fn pre_start_container(&self, _: Request<Ids>) -> Result<Response<Empty>, Status> {
        Ok(Response::new(Empty {}))
    }
}

/// Sends the resource's list, and sends it again whenever it differs. Returns when the kubelet or
/// the agent has gone.
async fn send_token_lists(
    resource: &str,
    mut devices: watch::Receiver<Arc<PluginDevices>>,
    stream: &mpsc::Sender<Result<api::TokenList, Status>>,
) {
    let mut last_sent = None;
    loop {
        let list = encode_token_list(&devices.borrow_and_update(), resource);
        if last_sent.as_ref() != Some(&list) {
            if stream.send(Ok(list.clone())).await.is_err() {
                return;
            }
            last_sent = Some(list);
        }

        if devices.changed().await.is_err() {
            return;
        }
    }
}

fn encode_token_list(devices: &PluginDevices, resource: &str) -> api::TokenList {
    let tokens = devices
        .tokens(resource)
        .iter()
        .map(|token| encode_token(devices, resource, token))
        .collect();
    api::TokenList { tokens }
}

fn encode_token(devices: &PluginDevices, resource: &str, token: &Token) -> api::Token {
    let health = if token.is_offered {
        "Healthy"
    } else {
        "Unhealthy"
    };
    let topology = match devices.device_of(token).numa_node {
        Some(node) if devices.is_per_device(resource) => Some(api::Topology {
            nodes: vec![api::NumaNode { id: node.into() }],
        }),
        _ => None,
    };
    api::Token {
        id: token.id.clone(),
        health: health.to_owned(),
        topology,
    }
}

fn encode_bundle(bundle: Bundle) -> api::Allocation {
    let mounts = bundle.mounts.into_iter().map(|mount| api::Mount {
        container_path: mount.container,
        host_path: mount.host,
        read_only: !mount.writable,
    });
    let nodes = bundle.nodes.into_iter().map(|path| api::Node {
        container_path: path.clone(),
        host_path: path,
        permissions: "rw".to_owned(),
    });
    let cdi_names = bundle
        .cdi_names
        .into_iter()
        .map(|name| api::CdiName { name });

    api::Allocation {
        envs: bundle.env,
        mounts: mounts.collect(),
        nodes: nodes.collect(),
        cdi_names: cdi_names.collect(),
    }
}
