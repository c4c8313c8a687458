//! The calls that the kubelet makes for one resource.

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::DeviceId;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::grpc::device_plugin::device_plugin_server::DevicePlugin;
use crate::kubernetes::kubelet::grpc::device_plugin::{self as api, Empty, Ids};
use crate::kubernetes::kubelet::plugin_devices::PluginDevices;
use crate::kubernetes::kubelet::plugin_devices::token::Token;
use crate::kubernetes::plugin::admission::Call;
use crate::kubernetes::plugin::context::Context;
use crate::shared::bundle::Bundle;

pub(super) const OPTIONS: api::Options = api::Options {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};

/// How long a pod's admission may wait for a fresh list of pods.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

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

    /// The devices that the container which is being admitted has of other resources.
    async fn chosen_devices(&self) -> Vec<DeviceId> {
        let call = Call::now(&self.context.folder).await;
        let admission = self.context.admission.lock().await;
        admission.devices(&self.resource, call).to_vec()
    }

    fn record_allocation(&self, id: &str) {
        let allocation = PodAllocation {
            pod: PodAllocation::STARTING_POD.to_owned(),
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
        let chosen = self.chosen_devices().await;

        // NICs that come first are placed near free accelerators, and a pod may just have ended.
        if chosen.is_empty()
            && self.devices().is_for_nics(&self.resource)
            && timeout(REFRESH_TIMEOUT, self.context.refresh_pods())
                .await
                .is_err()
        {
            tracing::debug!("choosing {} by the last list of pods", self.resource);
        }

        let devices = self.devices();
        let mut containers = Vec::new();
        for choice in &request.get_ref().containers {
            let size = choice.size.unsigned_abs();
            let ids = devices.preferred_ids(
                &self.resource,
                &choice.available,
                &choice.required,
                size,
                &chosen,
            );
            containers.push(Ids { ids });
        }
        Ok(Response::new(api::PreferenceResponse { containers }))
    }

    async fn allocate(
        &self,
        request: Request<api::AllocateRequest>,
    ) -> Result<Response<api::AllocateResponse>, Status> {
        let call = Call::now(&self.context.folder).await;
        let mut admission = self.context.admission.lock().await;

        // Nothing is awaited from here on, so the offer cannot change before these are recorded.
        let requested = &request.get_ref().containers;
        let bundles = self.bundles(requested)?;
        for warning in bundles.iter().flat_map(|bundle| &bundle.warnings) {
            tracing::warn!("{warning}");
        }

        let devices = self.devices();
        for container in requested {
            let chosen = devices.chosen_devices(&self.resource, &container.ids);
            admission.add(&self.resource, chosen, call);
            for id in &container.ids {
                self.record_allocation(id);
            }
        }

        // KubeVirt's own plugin also lets a pod make vfio's files.
        let permissions = if devices.is_vfio(&self.resource) {
            "mrw"
        } else {
            "rw"
        };
        let containers = bundles
            .into_iter()
            .map(|bundle| encode_bundle(bundle, permissions))
            .collect();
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

fn encode_bundle(bundle: Bundle, permissions: &str) -> api::Allocation {
    let mounts = bundle.mounts.into_iter().map(|mount| api::Mount {
        container_path: mount.container,
        host_path: mount.host,
        read_only: !mount.writable,
    });
    let nodes = bundle.nodes.into_iter().map(|path| api::Node {
        container_path: path.clone(),
        host_path: path,
        permissions: permissions.to_owned(),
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
