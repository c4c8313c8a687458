//! What a person does with all Nodes: read their summaries, or remove what agents have left on
//! them.

use std::fmt::Debug;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde::de::DeserializeOwned;

use crate::kubernetes::api_server::{ApiError, connect_as_kubectl, with_timeout};
use crate::kubernetes::node::conditions;
use crate::kubernetes::node::desired::DesiredState;
use crate::kubernetes::upkeep::remove_leases;
use crate::shared::domain::SUMMARY_ANNOTATION;

const PAGE_SIZE: u32 = 500;
/// How often the cleaning of a Node that keeps changing is tried.
const MAX_TRIES: usize = 5;

#[derive(Clone, Debug)]
pub struct NodeSummary {
    pub name: String,
    pub is_ready: bool,
    pub summary: Option<String>,
}

impl NodeSummary {
    pub(super) fn of(node: &Node) -> Self {
        let is_ready = conditions::all(node)
            .iter()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True");
        Self {
            name: node.name_any(),
            is_ready,
            summary: node.annotations().get(SUMMARY_ANNOTATION).cloned(),
        }
    }
}

pub async fn summaries() -> Result<Vec<NodeSummary>, impl std::error::Error> {
    let nodes = Api::all(connect_as_kubectl().await?);
    let mut summaries = Vec::new();
    visit_all(&nodes, |node| summaries.push(NodeSummary::of(node))).await?;
    Ok::<_, ApiError>(summaries)
}

/// Removes devagent's labels, annotations, conditions and taints from the named Nodes, or from all
/// if none is named, and then their repairs' Leases. Returns how many Nodes had any of the first.
pub async fn clean(mut names: Vec<String>) -> Result<usize, impl std::error::Error> {
    let client = connect_as_kubectl().await?;
    let nodes = Api::all(client.clone());
    let cleans_all = names.is_empty();
    let now = Time(Timestamp::now());
    if cleans_all {
        visit_all(&nodes, |node| {
            if needs_cleaning(node, &now) {
                names.push(node.name_any());
            }
        })
        .await?;
    }

    let mut cleaned = 0;
    for name in &names {
        match clean_with_retries(&nodes, name, &now).await {
            Ok(had_any) => cleaned += usize::from(had_any),
            // An autoscaler has removed it since the list.
            Err(ApiError::NotFound(_)) if cleans_all => {}
            Err(error) => return Err(error),
        }
    }

    match remove_leases(client, |node| {
        cleans_all || names.iter().any(|it| it == node)
    })
    .await
    {
        Err(error @ ApiError::Forbidden(_)) => tracing::warn!("any repair's Lease stays: {error}"),
        outcome => outcome?,
    }
    Ok::<_, ApiError>(cleaned)
}

async fn visit_all(nodes: &Api<Node>, visit: impl FnMut(&Node)) -> Result<(), ApiError> {
    visit_pages(nodes, ListParams::default(), visit).await
}

/// Lists objects page by page, so that only one page is in memory at a time.
pub(super) async fn visit_pages<K: Clone + Debug + DeserializeOwned>(
    objects: &Api<K>,
    parameters: ListParams,
    mut visit: impl FnMut(&K),
) -> Result<(), ApiError> {
    let mut parameters = parameters.limit(PAGE_SIZE);
    loop {
        let page = with_timeout(objects.list(&parameters)).await?;
        for object in &page.items {
            visit(object);
        }

        match page.metadata.continue_ {
            Some(token) if !token.is_empty() => parameters.continue_token = Some(token),
            _ => return Ok(()),
        }
    }
}

fn needs_cleaning(node: &Node, now: &Time) -> bool {
    let desired = DesiredState::cleaned();
    desired.patch(node).is_some() || desired.status_patch(node, now).is_some()
}

async fn clean_with_retries(nodes: &Api<Node>, name: &str, now: &Time) -> Result<bool, ApiError> {
    let mut tries = 1;
    loop {
        match clean_node(nodes, name, now).await {
            Err(ApiError::Conflict(_)) if tries < MAX_TRIES => tries += 1,
            outcome => return outcome,
        }
    }
}

/// Returns whether there was anything to remove.
async fn clean_node(nodes: &Api<Node>, name: &str, now: &Time) -> Result<bool, ApiError> {
    let node = with_timeout(nodes.get(name)).await?;
    let desired = DesiredState::cleaned();
    let parameters = PatchParams::default();

    if let Some(patch) = desired.patch(&node) {
        with_timeout(nodes.patch(name, &parameters, &Patch::Merge(patch))).await?;
    }
    if let Some(patch) = desired.status_patch(&node, now) {
        with_timeout(nodes.patch_status(name, &parameters, &Patch::Strategic(patch))).await?;
    }
    Ok(needs_cleaning(&node, now))
}
