//! The stream from which the kubelet fills in the health of each pod's devices.

use std::time::Duration;

use devagent_catalog::{HealthState, Inventory};
use itertools::Itertools;
use k8s_openapi::jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use crate::kubernetes::dra::driver::Driver;
use crate::kubernetes::dra::offer::FeatureGates;
use crate::kubernetes::kubelet::dra_name;
use crate::kubernetes::kubelet::grpc::dra_health::dra_resource_health_server::DraResourceHealth;
use crate::kubernetes::kubelet::grpc::dra_health::{
    DeviceHealth, Devices, Name, Verdict, WatchRequest,
};

/// The kubelet takes a device's health for unknown 30 s after the last report of it.
const RESEND_INTERVAL: Duration = Duration::from_secs(12);

#[tonic::async_trait]
impl DraResourceHealth for Driver {
    type NodeWatchResourcesStream = ReceiverStream<Result<Devices, Status>>;

    async fn node_watch_resources(
        &self,
        _: Request<WatchRequest>,
    ) -> Result<Response<Self::NodeWatchResourcesStream>, Status> {
        let (sender, receiver) = mpsc::channel(1);
        let mut driver = self.clone();
        let mut changes = self.source.changes();
        tokio::spawn(async move {
            while sender.send(Ok(driver.health_report())).await.is_ok() {
                tokio::select! {
                    () = tokio::time::sleep(RESEND_INTERVAL) => {}
                    Ok(()) = changes.changed() => {}
                    Ok(()) = driver.holds.changed() => {}
                }
            }
        });
        Ok(Response::new(ReceiverStream::new(receiver)))
    }
}

impl Driver {
    fn health_report(&self) -> Devices {
        let inventory = self.source.current().inventory;
        let mut devices = Vec::new();
        for name in self.offered_and_held_names() {
            devices.push(DeviceHealth {
                health: verdict(&name, &inventory).into(),
                device: Some(Name {
                    pool_name: self.api.node_name.clone(),
                    device_name: name,
                }),
                unix_seconds: Timestamp::now().as_second(),
            });
        }
        Devices { devices }
    }

    fn offered_and_held_names(&self) -> Vec<String> {
        let gates = FeatureGates {
            taints: true,
            multiple_allocations: false,
        };
        let offered = self.offer(gates).unwrap_or_default();
        let mut names = offered.into_iter().map(|entry| entry.name).collect_vec();

        if let Some(holds) = &*self.holds.borrow() {
            for allocation in &holds.allocations {
                names.push(dra_name::from_token_id(&allocation.id));
            }
        }
        names.into_iter().unique().collect()
    }
}

fn verdict(name: &str, inventory: &Inventory) -> Verdict {
    let id = dra_name::device_id(name);
    let Some(device) = inventory
        .devices
        .iter()
        .find(|device| device.id.as_str() == id)
    else {
        return Verdict::Unhealthy;
    };

    // A cordoned device still works for the pod that has it.
    if device.usable() || device.health().state == HealthState::Cordoned {
        Verdict::Healthy
    } else if device.health().awaits_first_answer {
        Verdict::Unknown
    } else {
        Verdict::Unhealthy
    }
}
