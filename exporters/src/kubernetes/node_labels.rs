//! Keeps the labels on the agent's own Node, while the config asks for that.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::{Map, Value, json};

use super::api_server::{ApiServer, FIRST_RETRY, LAST_RETRY, call};
use super::pod::INSTANCE_TYPE;
use super::{Part, Source, labels, until_changed};
use crate::quote;

/// How soon labels that someone else has changed are put back.
const RECHECK: Duration = Duration::from_secs(300);

#[derive(PartialEq)]
struct Wanted {
    labels: BTreeMap<String, String>,
    instance_type: Option<String>,
}

pub(super) async fn keep(source: &dyn Source, api: &ApiServer) {
    let wanted = || {
        let (inventory, settings) = source.current();
        let instance_type = inventory.node.instance_type.as_deref().map(quote::label);
        settings.kubernetes.labels.then(|| Wanted { labels: labels::of(inventory.devices.iter()), instance_type })
    };
    let (mut changes, mut retry) = (source.changes(), FIRST_RETRY);
    loop {
        let current = wanted();
        let error = match &current {
            Some(current) => apply(api, current).await.err(),
            None => None,
        };
        let pause = if error.is_some() { retry } else { RECHECK };
        retry = if error.is_some() { LAST_RETRY.min(retry * 2) } else { FIRST_RETRY };
        source.complain(Part::Labels, error.map(|why| format!("cannot label the Node {}: {why}", api.node)));
        tokio::time::timeout(pause, until_changed(&mut changes, || wanted() != current)).await.ok();
    }
}

async fn apply(api: &ApiServer, wanted: &Wanted) -> Result<(), String> {
    let node = api.own_node().await?;
    let present = node.labels();
    let stale = present
        .keys()
        .filter(|key| labels::is_own(key) && !wanted.labels.contains_key(*key))
        .map(|key| (key.clone(), Value::Null));
    let new = wanted
        .labels
        .iter()
        .filter(|(key, value)| present.get(*key) != Some(value))
        .map(|(key, value)| (key.clone(), json!(value)));
    let instance_type = wanted
        .instance_type
        .iter()
        .filter(|_| !present.contains_key(INSTANCE_TYPE))
        .map(|name| (INSTANCE_TYPE.to_owned(), json!(name)));
    let changes: Map<String, Value> = stale.chain(new).chain(instance_type).collect();
    if !changes.is_empty() {
        // With the version, the patch fails if a cloud controller has set the instance type meanwhile.
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": node.resource_version(), "labels": changes}}));
        call(api.nodes().await?.patch(&api.node, &PatchParams::default(), &patch)).await?;
        tracing::info!("updated the labels of the Node {}", api.node);
    }
    Ok(())
}
