//! The stream from which the kubelet fills in the health of each pod's devices.

use std::time::Duration;

use devagent_catalog::{HealthState, Inventory, text};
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
use crate::kubernetes::kubelet::grpc::dra_health_v1_server;

/// The kubelet takes a device's health for unknown 30 s after the last report of it.
const RESEND_INTERVAL: Duration = Duration::from_secs(12);

type Stream = ReceiverStream<Result<Devices, Status>>;

#[tonic::async_trait]
impl DraResourceHealth for Driver {
    type NodeWatchResourcesStream = Stream;

    async fn node_watch_resources(
        &self,
        _: Request<WatchRequest>,
    ) -> Result<Response<Stream>, Status> {
        Ok(Response::new(self.health_stream()))
    }
}

#[tonic::async_trait]
impl dra_health_v1_server::DraResourceHealth for Driver {
    type NodeWatchResourcesStream = Stream;

    async fn node_watch_resources(
        &self,
        _: Request<WatchRequest>,
    ) -> Result<Response<Stream>, Status> {
        Ok(Response::new(self.health_stream()))
    }
}

impl Driver {
    fn health_stream(&self) -> Stream {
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
        ReceiverStream::new(receiver)
    }

    fn health_report(&self) -> Devices {
        let inventory = self.source.current().inventory;
        let mut devices = Vec::new();
        for name in self.offered_and_held_names() {
            let (verdict, message) = judge(&name, &inventory);
            devices.push(DeviceHealth {
                health: verdict.into(),
                message,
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
        let offered = self
            .offer(FeatureGates { taints: true })
            .unwrap_or_default();
        let mut names = offered.into_iter().map(|entry| entry.name).collect_vec();

        if let Some(holds) = &*self.holds.borrow() {
            for allocation in &holds.allocations {
                names.push(dra_name::from_token_id(&allocation.id));
            }
        }
        names.into_iter().unique().collect()
    }
}

/// The verdict, and the message for the pod's status. The kubelet shortens a message that is too long.
fn judge(name: &str, inventory: &Inventory) -> (Verdict, String) {
    let id = dra_name::device_id(name);
    let Some(device) = inventory
        .devices
        .iter()
        .find(|device| device.id.as_str() == id)
    else {
        return (Verdict::Unhealthy, format!("this node has no device {id}"));
    };

    // A cordoned device still works for the pod that has it, unless it has a fault as well.
    let health = device.health();
    let reason = match (health.state, device.faults().first()) {
        (HealthState::Cordoned, Some(fault)) => fault.reason.as_str(),
        (HealthState::Cordoned, None) => return (Verdict::Healthy, String::new()),
        _ if device.usable() => return (Verdict::Healthy, String::new()),
        _ => health.reason.as_deref().unwrap_or_default(),
    };
    let verdict = if health.awaits_first_answer {
        Verdict::Unknown
    } else {
        Verdict::Unhealthy
    };
    (
        verdict,
        format!("{}: {}", device.name, text::printable(reason)),
    )
}
