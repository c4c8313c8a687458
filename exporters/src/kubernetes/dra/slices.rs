//! Keeps the node's ResourceSlices equal to the offer. The kubelet deletes them whenever it starts, so they are watched.

use std::time::Duration;

use itertools::Itertools;
use kube::api::{DeleteParams, DynamicObject, ListParams, PostParams, WatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_stream::StreamExt;

use crate::DOMAIN;
use crate::kubernetes::api_server::{ApiServer, FIRST_RETRY, LAST_RETRY, call, resource};
use crate::kubernetes::{Part, Source};

const DEVICES_PER_SLICE: usize = 128;
/// Between rounds, so that nothing can make this a busy loop.
const BREATH: Duration = Duration::from_millis(100);

struct Keeper<'a> {
    api: &'a ApiServer,
    generation: i64,
    /// The offer that was last written, and the slices' versions then. A server may store more than it was given.
    written: Option<(Vec<Value>, Vec<Option<String>>)>,
}

pub(super) async fn keep(source: &dyn Source, api: &ApiServer, mut offered: watch::Receiver<Option<Vec<Value>>>) {
    let (mut keeper, mut retry) = (Keeper { api, generation: 0, written: None }, FIRST_RETRY);
    while let Ok(Some(offer)) = offered.wait_for(Option::is_some).await.map(|offer| offer.clone()) {
        let round = async {
            let Some(version) = keeper.reconcile(&offer).await? else { return Ok(()) };
            source.complain(Part::Slices, None);
            let parameters = WatchParams::default().fields(&keeper.selector()).disable_bookmarks();
            let mut events = std::pin::pin!(call(keeper.slices().await?.watch(&parameters, &version)).await?);
            tokio::select! {
                _ = events.next() => {}
                _ = offered.changed() => {}
            }
            Ok::<(), String>(())
        };
        match round.await {
            Ok(()) => retry = FIRST_RETRY,
            Err(why) => {
                source.complain(Part::Slices, Some(format!("cannot publish the ResourceSlices: {why}")));
                sleep(retry).await;
                retry = LAST_RETRY.min(retry * 2);
            }
        }
        sleep(BREATH).await;
    }
}

impl Keeper<'_> {
    async fn slices(&self) -> Result<Api<DynamicObject>, String> {
        Ok(Api::all_with(self.api.client().await?, &resource("resource.k8s.io", "ResourceSlice")))
    }

    fn selector(&self) -> String {
        format!("spec.nodeName={},spec.driver={DOMAIN}", self.api.node)
    }

    /// The specs for one generation. With no devices there is still one, so that the pool is known to be empty.
    fn specs(&self, offer: &[Value], generation: i64) -> Vec<Value> {
        let (node, count) = (&self.api.node, offer.len().div_ceil(DEVICES_PER_SLICE).max(1));
        let mut specs = vec![
            json!({"driver": DOMAIN, "nodeName": node, "pool": {"name": node, "generation": generation, "resourceSliceCount": count}});
            count
        ];
        specs
            .iter_mut()
            .zip(offer.chunks(DEVICES_PER_SLICE))
            .for_each(|(spec, devices)| spec["devices"] = devices.into());
        specs
    }

    /// Returns the version to watch from if the slices were already right, and `None` after writing them.
    async fn reconcile(&mut self, offer: &[Value]) -> Result<Option<String>, String> {
        let slices = self.slices().await?;
        let list = call(slices.list(&ListParams::default().fields(&self.selector()))).await?;
        let present = list
            .items
            .iter()
            .sorted_by(|a, b| devagent_catalog::text::natural(&a.name_any(), &b.name_any()))
            .collect_vec();
        let generations = present.iter().filter_map(|slice| slice.data["spec"]["pool"]["generation"].as_i64());
        self.generation = generations.fold(self.generation, i64::max);
        let versions = present.iter().map(|slice| slice.resource_version()).collect_vec();
        let is_as_written = self.written.as_ref().is_some_and(|written| written.0 == offer && written.1 == versions);
        if is_as_written || present.iter().map(|slice| &slice.data["spec"]).eq(&self.specs(offer, self.generation)) {
            return Ok(Some(list.metadata.resource_version.unwrap_or_default()));
        }

        self.generation += 1;
        let node = self.api.own_node().await?;
        let owner =
            json!({"apiVersion": "v1", "kind": "Node", "name": self.api.node, "uid": node.uid(), "controller": true});
        let (mut names, mut versions) = (Vec::new(), Vec::new());
        for (number, spec) in self.specs(offer, self.generation).into_iter().enumerate() {
            let name = format!("{}-{DOMAIN}-{number}", self.api.node);
            let version =
                present.iter().find(|slice| slice.name_any() == name).and_then(|slice| slice.resource_version());
            let metadata = json!({"name": name, "resourceVersion": version, "ownerReferences": [owner]});
            let slice = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec});
            let (slice, parameters) =
                (serde_json::from_value(slice).map_err(|error| error.to_string())?, PostParams::default());
            let stored = match version {
                Some(_) => call(slices.replace(&name, &parameters, &slice)).await?,
                None => call(slices.create(&parameters, &slice)).await?,
            };
            names.push(name);
            versions.push(stored.resource_version());
        }
        for surplus in present.iter().map(|slice| slice.name_any()).filter(|name| !names.contains(name)) {
            call(slices.delete_opt(&surplus, &DeleteParams::default())).await?;
        }
        tracing::info!(
            "published {} as generation {}",
            devagent_catalog::text::counted(offer.len(), "DRA device"),
            self.generation
        );
        self.written = Some((offer.to_vec(), versions));
        Ok(None)
    }
}
