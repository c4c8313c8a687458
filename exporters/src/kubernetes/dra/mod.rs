//! The DRA driver: it publishes ResourceSlices, the scheduler picks devices, and the kubelet has
//! each claim prepared.

mod attributes;
mod batch;
mod claim;
mod claim_devices;
mod claim_error;
mod claim_list;
mod companions;
mod driver;
mod health;
mod in_use;
mod leftovers;
mod offer;
mod open_claims;
mod plain_efas;
mod pods;
mod prepare;
mod prepared;
mod slices;
mod sockets;

use std::sync::Arc;

use tokio::sync::watch;
use tonic::service::Routes;

use self::driver::Driver;
pub use self::in_use::pods_with_claims;
pub(super) use self::leftovers::wind_down;
use self::sockets::{DRA_SERVICE, Services};
use crate::kubernetes::api_server::ApiServer;
use crate::kubernetes::kubelet::grpc::dra::dra_plugin_server::DraPluginServer;
use crate::kubernetes::kubelet::grpc::dra_health::dra_resource_health_server::DraResourceHealthServer;
use crate::kubernetes::kubelet::grpc::dra_health_v1_server;
use crate::kubernetes::source::Source;

/// Serves the kubelet until the future is dropped.
pub(super) async fn serve(source: Arc<dyn Source>, api: Arc<ApiServer>) {
    let (holds_sender, holds) = watch::channel(None);
    let (claims_sender, claims) = watch::channel(Vec::new());
    let (tokens_sender, plugin_tokens) = watch::channel(Vec::new());
    let driver = Driver {
        source,
        api,
        claims_changed: Arc::default(),
        holds,
        plugin_tokens,
        claim_lister: Arc::default(),
    };
    tokio::join!(
        pods::track(&driver, holds_sender, claims_sender),
        plain_efas::serve(&driver, claims, tokens_sender),
        slices::run(&driver),
        sockets::serve(&driver.source, services(&driver))
    );
}

/// A kubelet takes the newest version of the health stream that it knows.
fn services(driver: &Driver) -> Services {
    let routes = Routes::new(DraPluginServer::new(driver.clone()))
        .add_service(dra_health_v1_server::DraResourceHealthServer::new(
            driver.clone(),
        ))
        .add_service(DraResourceHealthServer::new(driver.clone()));
    Services {
        routes,
        versions: &[
            DRA_SERVICE,
            "v1.DRAResourceHealth",
            "v1alpha1.DRAResourceHealth",
        ],
        is_needed_by_new_pods: true,
    }
}
