//! Has the Node's forget annotation carried out, and then removes it.

use std::time::Duration;

use devagent_catalog::Inventory;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::time::Instant;

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};
use crate::kubernetes::node::cordons;
use crate::kubernetes::node::problems::{NodeProblem, Reason};
use crate::kubernetes::source::{ForgetRequest, Source};
use crate::shared::domain::FORGET_ANNOTATION;

/// How long a refusal is among the Node's problems, in which time it gets its Event.
const REFUSAL_TIME: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct ForgetAnnotation {
    state: State,
    refusals: Vec<(Instant, NodeProblem)>,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Unread,
    Absent,
    /// It has been carried out, and the agent may not remove it.
    Stuck(String),
}

impl ForgetAnnotation {
    pub fn refusals(&mut self) -> impl Iterator<Item = NodeProblem> {
        self.refusals.retain(|(at, _)| at.elapsed() < REFUSAL_TIME);
        self.refusals.iter().map(|(_, problem)| problem.clone())
    }

    /// Replaces `node` with what the API server has stored.
    pub async fn follow(
        &mut self,
        source: &dyn Source,
        api: &ApiServer,
        node: &mut Node,
        inventory: &Inventory,
    ) -> Result<(), ApiError> {
        if let Some(text) = node.annotations().get(FORGET_ANNOTATION).cloned() {
            if self.state == State::Stuck(text.clone()) {
                return Ok(());
            }
            self.state = State::Unread;
            let request = ForgetRequest {
                selectors: cordons::parse(&text, inventory),
                text: text.clone(),
            };
            // With no answer, the agent is stopping, and the next one finds the annotation.
            let Ok(refusals) = source.forget(Some(request)).await else {
                return Ok(());
            };
            self.note_refusals(&refusals);

            match remove(api, node).await {
                Ok(stored) => *node = stored,
                Err(error @ ApiError::Forbidden(_)) => {
                    tracing::warn!("{FORGET_ANNOTATION} is done with, and stays: {error}");
                    self.state = State::Stuck(text);
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }

        if self.state != State::Absent {
            self.state = State::Absent;
            // Nothing is refused here. The same text is a new request from now on.
            drop(source.forget(None));
        }
        Ok(())
    }

    fn note_refusals(&mut self, refusals: &[String]) {
        if refusals.is_empty() {
            return;
        }
        let message = format!("{FORGET_ANNOTATION}: {}", refusals.join("; "));
        let problem = NodeProblem::new(Reason::ForgetRefused, &message);
        tracing::warn!("{}", problem.message);
        self.refusals.push((Instant::now(), problem));
    }
}

/// The API server refuses this if the Node has changed, so a newer request is not lost.
async fn remove(api: &ApiServer, node: &Node) -> Result<Node, ApiError> {
    let patch = Patch::Merge(json!({"metadata": {
        "resourceVersion": node.resource_version(),
        "annotations": {FORGET_ANNOTATION: null},
    }}));
    let nodes = api.nodes().await?;
    with_timeout(nodes.patch(&api.node_name, &PatchParams::default(), &patch)).await
}
