//! Clears up on a node that has left DRA: deletes its ResourceSlices, and stands in for the driver
//! until the last of its claims has ended.

use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::text;
use tokio::time::sleep;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::kubernetes::api_server::ApiServer;
use crate::kubernetes::dra::claim_error::ClaimError;
use crate::kubernetes::dra::open_claims::OpenClaims;
use crate::kubernetes::dra::slices;
use crate::kubernetes::dra::sockets::{self, DRA_SERVICE, Services};
use crate::kubernetes::kubelet::grpc::dra::dra_plugin_server::{DraPlugin, DraPluginServer};
use crate::kubernetes::kubelet::grpc::dra::{Claims, Preparation, Preparations, Removals};
use crate::kubernetes::source::{Part, Source};

/// The kubelet deletes a driver's ResourceSlices once the driver has been away for 30 s. An agent
/// that cannot delete them itself stays away for longer than that.
const SLICE_REMOVAL_DELAY: Duration = Duration::from_secs(35);
const POLL_INTERVAL: Duration = Duration::from_secs(5);

struct StandIn(OpenClaims);

#[tonic::async_trait]
impl DraPlugin for StandIn {
    async fn node_prepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<Preparations>, Status> {
        let mut answer = Preparations::default();
        for claim in &request.get_ref().claims {
            let error = match self.0.add(claim, None).await {
                Ok(()) => ClaimError::NoLongerDriver,
                Err(error) => error,
            };
            let preparation = Preparation {
                devices: Vec::new(),
                error: error.to_string(),
            };
            answer.claims.insert(claim.uid.clone(), preparation);
        }
        Ok(Response::new(answer))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<Claims>,
    ) -> Result<Response<Removals>, Status> {
        Ok(Response::new(self.0.unprepare(request.get_ref()).await))
    }
}

/// Keeps new claims away, and lets the kubelet end the pods that an earlier DRA driver has served.
/// Returns when none is left.
pub(crate) async fn wind_down(source: Arc<dyn Source>, api: &ApiServer) {
    // This fails on every cluster that has no DRA, and wherever the agent has no credentials.
    let deleted = slices::delete_all(api).await;
    if let Err(error) = &deleted {
        tracing::debug!("any ResourceSlices are left for the kubelet to delete: {error}");
    }

    let open = OpenClaims::new(&source.current().settings.kubernetes);
    let count = match open.list().await {
        Ok(claims) => claims.len(),
        Err(error) => {
            tracing::warn!("cannot look for the claims of an earlier DRA driver: {error}");
            return;
        }
    };
    if count == 0 {
        return;
    }

    let claims = text::counted(count, "claim");
    tracing::info!("the DRA driver has left {claims}, whose pods can still be deleted");
    if deleted.is_err() {
        sleep(SLICE_REMOVAL_DELAY).await;
    }
    let services = Services {
        routes: Routes::new(DraPluginServer::new(StandIn(open.clone()))),
        versions: &[DRA_SERVICE],
        is_needed_by_new_pods: false,
    };
    tokio::select! {
        () = sockets::serve(&source, services) => {}
        () = wait_for_last(&open) => {}
    }
    source.set_problem(Part::Sockets, None);
    tracing::info!("the last claim of the DRA driver has ended");
}

async fn wait_for_last(open: &OpenClaims) {
    loop {
        match open.list().await {
            Ok(claims) if claims.is_empty() => return,
            Ok(_) => {}
            Err(error) => tracing::debug!("cannot list the open claims: {error}"),
        }
        sleep(POLL_INTERVAL).await;
    }
}
