//! Records what a pod's report has to say as one Event on that pod.

use std::time::Duration;

use devagent_catalog::Inventory;
use k8s_openapi::api::core::v1::ObjectReference;
use tokio::sync::mpsc::Receiver;
use tokio::time::sleep;

use crate::kubernetes::api_server::{ApiError, ApiServer};
use crate::kubernetes::node::events;
use crate::kubernetes::node::problems::{NodeProblem, Reason};
use crate::kubernetes::retry::jittered;

/// The pause after each Event, so that many short pods do not flood the API server.
const PAUSE: Duration = Duration::from_secs(1);
const TRIES: u32 = 4;
const FIRST_RETRY: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct PodRemarks {
    /// `namespace/name`
    pub pod: String,
    pub text: String,
}

/// Runs until the channel closes. A pod that has been deleted gets no Event.
pub async fn record_remarks(inventory: &Inventory, mut queue: Receiver<PodRemarks>) {
    let api = ApiServer::new(inventory);
    while let Some(PodRemarks { pod, text }) = queue.recv().await {
        let problem = NodeProblem {
            pod: Some(pod),
            ..NodeProblem::new(Reason::DeviceUse, &text)
        };
        if let Err(error) = publish(&api, &problem).await {
            tracing::warn!("cannot record the Event {}: {error}", problem.reason);
        }
        sleep(PAUSE).await;
    }
}

async fn publish(api: &ApiServer, problem: &NodeProblem) -> Result<(), ApiError> {
    let mut tries = 1;
    loop {
        let Err(error) = events::publish(api, ObjectReference::default(), problem).await else {
            return Ok(());
        };
        api.reconnect_after(&error).await;
        // An Event whose answer did not come may have been recorded.
        if tries == TRIES || matches!(error, ApiError::Forbidden(_) | ApiError::TimedOut) {
            return Err(error);
        }
        sleep(jittered(FIRST_RETRY * 2u32.pow(tries - 1))).await;
        tries += 1;
    }
}
