//! The DRA driver: it publishes ResourceSlices, the scheduler picks devices, and the kubelet has
//! each claim prepared.

mod attributes;
mod claim_devices;
mod claim_error;
mod companions;
mod driver;
mod health;
mod offer;
mod pods;
mod prepare;
mod prepared;
mod slices;
mod sockets;

use std::sync::Arc;

use tokio::sync::watch;

use self::driver::Driver;
use crate::kubernetes::api_server::ApiServer;
use crate::kubernetes::source::Source;

/// Serves the kubelet until the future is dropped.
pub(super) async fn serve(source: Arc<dyn Source>, api: Arc<ApiServer>) {
    let (holds_sender, holds) = watch::channel(None);
    let driver = Driver {
        source,
        api,
        claims_changed: Arc::default(),
        holds,
    };
    tokio::join!(
        pods::track(&driver, holds_sender),
        slices::run(&driver),
        sockets::serve(&driver)
    );
}
