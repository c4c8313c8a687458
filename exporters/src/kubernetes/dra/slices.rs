//! Keeps the node's ResourceSlices equal to the offer. The kubelet deletes them whenever it starts,
//! so they are watched. While nobody else touches them, a change of the offer costs only its write.

use std::collections::HashSet;
use std::time::Duration;

use devagent_catalog::{DeviceId, text};
use itertools::Itertools;
use k8s_openapi::api::resource::v1::{
    Device, DeviceTaint, ResourcePool, ResourceSlice, ResourceSliceSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams};
use kube::runtime::watcher::Event;
use kube::{Api, Resource, ResourceExt};
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};
use crate::kubernetes::dra::driver::Driver;
use crate::kubernetes::dra::offer::FeatureGates;
use crate::kubernetes::list_watch;
use crate::kubernetes::retry::Backoff;
use crate::kubernetes::source::Part;
use crate::shared::domain::DOMAIN;

/// The API's limit for devices that have taints. The limit for other devices is twice this.
const DEVICES_PER_SLICE: usize = 64;
/// The pause after each reconciliation, so that nothing can make a busy loop of them.
const MIN_RECONCILE_INTERVAL: Duration = Duration::from_millis(100);
const MAX_QUEUED_CHANGES: usize = 1024;
const PUBLICATION_STEP: &str = "the publication of the ResourceSlices";

struct SliceController<'a> {
    driver: &'a Driver,
    api: &'a ApiServer,
    /// The highest generation of the pool that has been seen or tried.
    generation: i64,
    last_write: Option<LastWrite>,
    /// `None` whenever the API server must be asked again.
    known: Option<Known>,
    /// The versions that the driver has written, and that the watch has yet to show.
    own_versions: HashSet<String>,
}

/// A server may store more than it was given, so slices can be right and still differ from the
/// offer. They are then known by their versions.
struct LastWrite {
    offer: Vec<Device>,
    resource_versions: Vec<Option<String>>,
}

/// What the API server has, as of the last reconciliation.
struct Known {
    gates: FeatureGates,
    /// The ids of the devices that were unusable when the gates were probed.
    unusable: Vec<DeviceId>,
    slices: Vec<ResourceSlice>,
}

/// What the slices have after a reconciliation.
struct Published {
    gates: FeatureGates,
    offer: Vec<Device>,
}

/// What the watch has seen.
enum Change {
    /// A slice has been written, and has this version.
    Version(String),
    Other,
}

/// Runs until the future is dropped.
pub(super) async fn run(driver: &Driver) {
    let controller = SliceController {
        driver,
        api: &driver.api,
        generation: 0,
        last_write: None,
        known: None,
        own_versions: HashSet::new(),
    };
    let (sender, watched) = mpsc::channel(MAX_QUEUED_CHANGES);
    let selector = field_selector(&driver.api.node_name);
    tokio::join!(
        list_watch::run(&driver.api, &selector, |event| forward_event(
            event, &sender
        )),
        controller.run(watched)
    );
}

/// Deletes the slices that an earlier driver has left for this node.
pub(super) async fn delete_all(api: &ApiServer) -> Result<(), ApiError> {
    let slices = Api::<ResourceSlice>::all(api.client().await?);
    let parameters = ListParams::default().fields(&field_selector(&api.node_name));
    for slice in with_timeout(slices.list(&parameters)).await? {
        let name = slice.name_any();
        with_timeout(slices.delete_opt(&name, &DeleteParams::default())).await?;
        tracing::info!("deleted the ResourceSlice {name} of the DRA driver");
    }
    Ok(())
}

/// The first list counts as one change, at its end.
fn forward_event(event: Result<Event<ResourceSlice>, &ApiError>, sender: &mpsc::Sender<Change>) {
    let change = match event {
        Ok(Event::Init | Event::InitApply(_)) => return,
        Ok(Event::Apply(slice)) => Change::Version(slice.resource_version().unwrap_or_default()),
        Ok(Event::Delete(_) | Event::InitDone) | Err(_) => Change::Other,
    };
    // The queue fills only while reconciliations fail, and the next one then asks the API server.
    if sender.try_send(change).is_err() {
        tracing::debug!("a change of the ResourceSlices was not queued");
    }
}

impl SliceController<'_> {
    async fn run(mut self, mut watched: mpsc::Receiver<Change>) {
        let source = &*self.driver.source;
        let mut holds = self.driver.holds.clone();
        let mut changes = source.changes();
        let mut backoff = Backoff::for_api_server();
        source.awaits(PUBLICATION_STEP, true);

        // Nothing is published until it is known what pods hold.
        while holds.wait_for(Option::is_some).await.is_ok() {
            while let Ok(change) = watched.try_recv() {
                self.take_in(change);
            }
            let published = match self.reconcile().await {
                Ok(published) => published,
                Err(error) => {
                    self.api.reconnect_after(&error).await;
                    let problem = format!("cannot publish the ResourceSlices: {error}");
                    source.set_problem(Part::Slices, Some(problem));
                    sleep(backoff.next_pause()).await;
                    continue;
                }
            };
            source.set_problem(Part::Slices, None);
            backoff.reset();
            source.awaits(PUBLICATION_STEP, false);

            // The API server is left alone until the offer or the slices change.
            sleep(MIN_RECONCILE_INTERVAL).await;
            while self.known.is_some()
                && self.driver.offer(published.gates).as_ref() == Some(&published.offer)
            {
                tokio::select! {
                    Some(change) = watched.recv() => self.take_in(change),
                    Ok(()) = changes.changed() => {}
                    Ok(()) = holds.changed() => {}
                }
            }
        }
    }

    /// Forgets what is known, unless the change is the driver's own write.
    fn take_in(&mut self, change: Change) {
        match change {
            Change::Version(version) if self.own_versions.remove(&version) => {}
            _ => self.known = None,
        }
    }

    /// Writes the slices, unless they are already right.
    async fn reconcile(&mut self) -> Result<Published, ApiError> {
        let slices = Api::all(self.api.client().await?);
        let unusable = self.unusable_devices();
        let mut known = match self.known.take() {
            Some(known) if known.unusable == unusable => known,
            _ => self.ask(&slices, unusable).await?,
        };
        let gates = known.gates;
        let offer = self.driver.offer(gates).unwrap_or_default();

        if !self.is_up_to_date(&known.slices, &offer) {
            self.generation += 1;
            known.slices = self.write(&slices, &offer, &known.slices).await?;
            let devices = text::counted(offer.len(), "DRA device");
            tracing::info!("published {devices} as generation {}", self.generation);
        }
        self.known = Some(known);
        Ok(Published { gates, offer })
    }

    fn unusable_devices(&self) -> Vec<DeviceId> {
        let inventory = self.driver.source.current().inventory;
        let unusable = inventory.devices.iter().filter(|device| !device.usable());
        unusable.map(|device| device.id.clone()).collect()
    }

    async fn ask(
        &mut self,
        slices: &Api<ResourceSlice>,
        unusable: Vec<DeviceId>,
    ) -> Result<Known, ApiError> {
        self.own_versions.clear();
        let gates = self.probe_feature_gates(slices).await?;
        let slices = self.list(slices).await?;
        for slice in &slices {
            self.generation = self.generation.max(slice.spec.pool.generation);
        }
        Ok(Known {
            gates,
            unusable,
            slices,
        })
    }

    /// Finds out with a dry run which fields the server keeps. A server drops the fields whose
    /// gates are off, which would offer a tainted device, so it is asked again at each new fault.
    async fn probe_feature_gates(
        &self,
        slices: &Api<ResourceSlice>,
    ) -> Result<FeatureGates, ApiError> {
        let dry_run = PostParams {
            dry_run: true,
            ..PostParams::default()
        };
        let trial = trial_slice(&self.api.node_name);
        let stored = with_timeout(slices.create(&dry_run, &trial)).await?;

        let Some(device) = stored.spec.devices.as_deref().unwrap_or_default().first() else {
            return Ok(FeatureGates::default());
        };
        Ok(FeatureGates {
            taints: device.taints.is_some(),
        })
    }

    /// The node's slices, in the order of their numbers.
    async fn list(&self, slices: &Api<ResourceSlice>) -> Result<Vec<ResourceSlice>, ApiError> {
        let parameters = ListParams::default().fields(&field_selector(&self.api.node_name));
        let mut current = with_timeout(slices.list(&parameters)).await?.items;
        current.sort_by(|a, b| text::natural(&a.name_any(), &b.name_any()));
        Ok(current)
    }

    fn is_up_to_date(&self, current: &[ResourceSlice], offer: &[Device]) -> bool {
        let versions = current
            .iter()
            .map(ResourceExt::resource_version)
            .collect_vec();
        if let Some(last_write) = &self.last_write
            && last_write.offer == offer
            && last_write.resource_versions == versions
        {
            return true;
        }

        let desired = specs(&self.api.node_name, offer, self.generation);
        current.iter().map(|slice| &slice.spec).eq(&desired)
    }

    /// Returns the slices as they are stored.
    async fn write(
        &mut self,
        slices: &Api<ResourceSlice>,
        offer: &[Device],
        current: &[ResourceSlice],
    ) -> Result<Vec<ResourceSlice>, ApiError> {
        let node_name = &self.api.node_name;
        let owners = self.owner_references(current).await?;

        let mut names = Vec::new();
        let mut written = Vec::new();
        for (number, spec) in specs(node_name, offer, self.generation)
            .into_iter()
            .enumerate()
        {
            let name = format!("{node_name}-{DOMAIN}-{number}");
            let existing = current.iter().find(|slice| slice.name_any() == name);
            let metadata = ObjectMeta {
                name: Some(name.clone()),
                resource_version: existing.and_then(ResourceExt::resource_version),
                owner_references: Some(owners.clone()),
                ..ObjectMeta::default()
            };
            let stored =
                create_or_replace(slices, &name, &ResourceSlice { metadata, spec }).await?;
            names.push(name);
            self.own_versions.extend(stored.resource_version());
            written.push(stored);
        }

        for slice in current {
            let name = slice.name_any();
            if !names.contains(&name) {
                with_timeout(slices.delete_opt(&name, &DeleteParams::default())).await?;
            }
        }

        self.last_write = Some(LastWrite {
            offer: offer.to_vec(),
            resource_versions: written.iter().map(ResourceExt::resource_version).collect(),
        });
        Ok(written)
    }

    /// The Node owns the slices, so that they are deleted with it.
    async fn owner_references(
        &self,
        current: &[ResourceSlice],
    ) -> Result<Vec<OwnerReference>, ApiError> {
        if let Some(slice) = current.first()
            && !slice.owner_references().is_empty()
        {
            return Ok(slice.owner_references().to_vec());
        }

        let node = self.api.get_own_node().await?;
        let Some(mut owner) = node.owner_ref(&()) else {
            return Ok(Vec::new());
        };
        owner.controller = Some(true);
        Ok(vec![owner])
    }
}

/// A slice that has a version replaces the stored one of that version.
async fn create_or_replace(
    slices: &Api<ResourceSlice>,
    name: &str,
    slice: &ResourceSlice,
) -> Result<ResourceSlice, ApiError> {
    let parameters = PostParams::default();
    if slice.metadata.resource_version.is_some() {
        with_timeout(slices.replace(name, &parameters, slice)).await
    } else {
        with_timeout(slices.create(&parameters, slice)).await
    }
}

fn field_selector(node_name: &str) -> String {
    format!("spec.nodeName={node_name},spec.driver={DOMAIN}")
}

/// The specs for one generation. With no devices there is still one, so that the pool is known to
/// be empty.
fn specs(node_name: &str, offer: &[Device], generation: i64) -> Vec<ResourceSliceSpec> {
    let count = offer.len().div_ceil(DEVICES_PER_SLICE).max(1);
    let empty = ResourceSliceSpec {
        driver: DOMAIN.to_owned(),
        node_name: Some(node_name.to_owned()),
        pool: ResourcePool {
            name: node_name.to_owned(),
            generation,
            resource_slice_count: count.try_into().unwrap_or(i64::MAX),
        },
        ..ResourceSliceSpec::default()
    };

    let mut specs = vec![empty; count];
    for (spec, devices) in specs.iter_mut().zip(offer.chunks(DEVICES_PER_SLICE)) {
        spec.devices = Some(devices.to_vec());
    }
    specs
}

/// A slice whose one device has each field that depends on a feature gate.
fn trial_slice(node_name: &str) -> ResourceSlice {
    let taint = DeviceTaint {
        key: format!("{DOMAIN}/trial"),
        effect: "NoSchedule".to_owned(),
        ..DeviceTaint::default()
    };
    let device = Device {
        name: "trial".to_owned(),
        taints: Some(vec![taint]),
        ..Device::default()
    };
    ResourceSlice {
        metadata: ObjectMeta {
            generate_name: Some("devagent-trial-".to_owned()),
            ..ObjectMeta::default()
        },
        spec: specs(node_name, &[device], 0).remove(0),
    }
}
