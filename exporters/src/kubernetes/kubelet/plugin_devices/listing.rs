//! Goes through the inventory, and works out each device's tokens and the pods that hold it.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{Device, Owner};
use itertools::Itertools;

use crate::kubernetes::kubelet::allocation::{PodAllocation, parse_unit};
use crate::kubernetes::kubelet::plugin_devices::token::Token;
use crate::kubernetes::source::{PodHold, PodReport, View};
use crate::settings::kubernetes::{KubernetesSettings, MAX_TOKENS, NicPool};
use crate::shared::resources::{Division, NIC_SLOTS};

pub(super) struct Listing<'a> {
    view: &'a View,
    settings: &'a KubernetesSettings,
    allocations: &'a [PodAllocation],
    /// The allocations whose ids name no device that we know.
    unmatched: Vec<&'a PodAllocation>,
    /// The devices that Kubernetes may give out.
    served: Vec<&'a Device>,

    /// The tokens of each resource that is not a pool.
    pub resources: BTreeMap<String, Vec<Token>>,
    pub pools: BTreeMap<String, Pool>,
    pub report: PodReport,
}

pub(super) struct Pool {
    /// The indices of its NICs in the inventory.
    pub nics: Vec<usize>,
    pub tokens: Vec<Token>,
}

impl<'a> Listing<'a> {
    pub fn of(view: &'a View, allocations: &'a [PodAllocation]) -> Self {
        let devices = &view.inventory.devices;
        let unmatched = allocations
            .iter()
            .filter(|allocation| !devices.iter().any(|device| allocation.is_for(device)))
            .collect();
        let served = devices
            .iter()
            .filter(|device| device.serves(Owner::Kubernetes))
            .collect();
        let mut listing = Self {
            view,
            settings: &view.settings.kubernetes,
            allocations,
            unmatched,
            served,
            resources: BTreeMap::new(),
            pools: BTreeMap::new(),
            report: PodReport {
                generation: view.generation,
                allocations: allocations.to_vec(),
                ..PodReport::default()
            },
        };

        for (index, device) in devices.iter().enumerate() {
            listing.add_device(index, device);
        }
        listing
    }

    fn add_device(&mut self, index: usize, device: &Device) {
        // What virtual machines are offered, and what they hold, is listed by whole IOMMU groups.
        let vfio_resource = self.settings.vfio_resource(device, &self.view.inventory);

        // Holds are reported whoever owns the device now, since a pod outlives a change of owner.
        let held = self
            .allocations
            .iter()
            .filter(|allocation| allocation.is_for(device))
            .filter(|allocation| Some(allocation.resource.as_str()) != vfio_resource)
            .collect_vec();
        self.report_holds(device, self.settings.division(device), &held);
        let possibly_held = self.find_possible_hold(device);
        if let Some(allocation) = possibly_held {
            let pod = allocation.pod.clone();
            self.report.possible_holds.push((device.id.clone(), pod));
        }

        if !device.serves(Owner::Kubernetes) || vfio_resource.is_some() {
            return;
        }
        if let Some(pool) = self.settings.pool_of(device, &self.view.inventory) {
            self.add_to_pool(index, device, pool);
        } else if self.gets_tokens(device, &held) {
            self.add_tokens(index, device, &held, possibly_held);
        }
    }

    /// Reports one hold of the device for each pod in these allocations.
    fn report_holds(
        &mut self,
        device: &Device,
        division: Division,
        allocations: &[&PodAllocation],
    ) {
        let mut by_pod = BTreeMap::<&str, Vec<&PodAllocation>>::new();
        for &allocation in allocations {
            by_pod.entry(&allocation.pod).or_default().push(allocation);
        }

        for (pod, allocations) in by_pod {
            let container = allocations
                .iter()
                .map(|allocation| &allocation.container)
                .find(|name| !name.is_empty());
            // If any of the tokens is not a unit, the pod holds the whole device.
            let units: Option<Vec<u32>> = allocations
                .iter()
                .map(|allocation| parse_unit(allocation.suffix()))
                .unique()
                .collect();
            self.report.holds.push(PodHold {
                pod: pod.to_owned(),
                container: container.cloned(),
                device: device.id.clone(),
                units,
                shared: matches!(division, Division::Slots(2..)),
            });
        }
    }

    /// An allocation that may be this device under another plugin's id.
    fn find_possible_hold(&self, device: &Device) -> Option<&'a PodAllocation> {
        if self.unmatched.is_empty() {
            return None;
        }
        let resources = self.settings.possible_resources(device);
        self.unmatched
            .iter()
            .copied()
            .find(|allocation| resources.contains(&allocation.resource))
    }

    /// Whether the device works, and no other owner stands in the way.
    fn is_available(&self, device: &Device) -> bool {
        device.usable() && self.view.occupancy.is_free_for(device, Owner::Kubernetes)
    }

    /// Whether a pod would start with this device, and find no driver to use it with.
    fn lacks_libraries(&self, device: &Device) -> bool {
        let inventory = &self.view.inventory;
        let driver_files = self.view.settings.containers.driver_files;
        device.usable()
            && !inventory.node.libraries_are_unrecorded
            && driver_files.lacks_libraries(inventory, device)
    }

    /// A pool's tokens are offered for as long as any of its NICs is available.
    fn add_to_pool(&mut self, index: usize, nic: &Device, config: &NicPool) {
        let name = &config.name.0;
        let held_through_pool = self
            .allocations
            .iter()
            .filter(|allocation| allocation.resource == *name && !allocation.is_for(nic))
            .collect_vec();
        self.report_holds(nic, Division::Slots(NIC_SLOTS), &held_through_pool);

        let is_available = self.is_available(nic);
        let pool = self
            .pools
            .entry(name.clone())
            .or_insert_with(|| Pool::new(config, index));
        pool.nics.push(index);
        if is_available {
            for token in &mut pool.tokens {
                token.is_offered = true;
            }
        }
    }

    fn gets_tokens(&self, device: &Device, held: &[&PodAllocation]) -> bool {
        // Until its driver has answered, a partition's profile, and so its resource, is unknown.
        if device.partition.is_some() && device.health().awaits_first_answer {
            return false;
        }
        if device.is_passed_over(self.served.iter().copied()) {
            return false;
        }
        // A device that no driver has set up may turn out to be several, under other ids and names.
        // It is listed only if a pod already holds it.
        !device.nodes.is_empty() || !held.is_empty()
    }

    fn add_tokens(
        &mut self,
        index: usize,
        device: &Device,
        held: &[&PodAllocation],
        possibly_held: Option<&PodAllocation>,
    ) {
        let resource = self.settings.resource(device, &self.served);
        let division = self.settings.division(device);

        // The resource is registered even if it ends up with no tokens.
        let listed = self.resources.entry(resource.clone()).or_default().len();
        let (Division::Slots(count) | Division::Units(count)) = division;
        if listed + count as usize > MAX_TOKENS as usize {
            let why = format!(
                "{resource} is withheld: its devices times slots would pass {MAX_TOKENS}; lower \
                 `slots`"
            );
            self.report.withheld.push((device.id.clone(), why));
            return;
        }

        let mut tokens = Token::all_of_device(index, &id_stem(device, held), division);
        if matches!(division, Division::Slots(_)) {
            adopt_held_slots(&mut tokens, &resource, held);
        }
        // A claim on a shared device takes one slot, and leaves the others.
        let is_shared = matches!(division, Division::Slots(2..));
        let (claimed_slots, held): (Vec<_>, Vec<_>) = held
            .iter()
            .copied()
            .partition(|it| is_shared && it.is_claim() && it.is_slot());

        let conflict = find_conflict(device, &resource, &tokens, &held, possibly_held);
        if let Some(allocation) = conflict {
            let why = why_in_conflict(&resource, allocation);
            self.report.withheld.push((device.id.clone(), why));
        }

        let lacks_libraries = self.lacks_libraries(device);
        if lacks_libraries {
            let why = why_without_libraries(device);
            self.report.withheld.push((device.id.clone(), why));
        }

        let is_offered = self.is_available(device) && conflict.is_none() && !lacks_libraries;
        for token in &mut tokens {
            token.is_offered = is_offered;
        }
        withdraw_slots(&mut tokens, &claimed_slots, &held);
        self.resources.entry(resource).or_default().extend(tokens);
    }
}

impl Pool {
    /// The pool has no NICs yet, and offers none of its tokens.
    fn new(config: &NicPool, first_nic: usize) -> Self {
        let slots = match config.slots {
            Some(slots) => u32::from(slots.get()).min(MAX_TOKENS),
            None => NIC_SLOTS,
        };
        Self {
            nics: Vec::new(),
            tokens: (0..slots)
                .map(|slot| Token::new(slot.to_string(), first_nic))
                .collect(),
        }
    }
}

/// The stem of the ids of a device's tokens. A device keeps the one under which a pod holds it.
fn id_stem(device: &Device, held: &[&PodAllocation]) -> String {
    match held.first() {
        Some(allocation) => allocation.stem().to_owned(),
        None => device.vendor_id().unwrap_or_else(|| device.id.to_string()),
    }
}

/// Gives free slots the ids under which pods hold slots that another plugin, or an earlier config,
/// has numbered. NVIDIA's plugin calls the first `ID::0`, for one.
fn adopt_held_slots(tokens: &mut [Token], resource: &str, held: &[&PodAllocation]) {
    let held_ids: BTreeSet<&String> = held
        .iter()
        .filter(|allocation| allocation.resource == resource && allocation.is_slot())
        .map(|allocation| &allocation.id)
        .collect();

    let mut unlisted_ids = held_ids.clone();
    for token in &*tokens {
        unlisted_ids.remove(&token.id);
    }

    let free = tokens
        .iter_mut()
        .rev()
        .filter(|token| !held_ids.contains(&token.id));
    for (token, id) in free.zip(unlisted_ids) {
        token.id.clone_from(id);
    }
}

/// Withdraws a free token for each slot that is claimed. Pods that share a claim have one slot.
fn withdraw_slots(tokens: &mut [Token], claimed: &[&PodAllocation], held: &[&PodAllocation]) {
    let count = claimed.iter().unique_by(|claim| &claim.id).count();
    let free = tokens
        .iter_mut()
        .rev()
        .filter(|token| held.iter().all(|allocation| allocation.id != token.id));
    for token in free.take(count) {
        token.is_offered = false;
    }
}

fn why_in_conflict(resource: &str, allocation: &PodAllocation) -> String {
    let pod = &allocation.pod;
    if allocation.is_claim() {
        return format!("{resource} is withheld: pod {pod} still has it through a DRA claim");
    }
    format!(
        "{resource} is withheld: pod {pod} holds {} under the id {:?}, which devagent does not \
         offer; drain the node",
        allocation.resource, allocation.id
    )
}

fn why_without_libraries(device: &Device) -> String {
    let version = device
        .driver_version
        .as_deref()
        .unwrap_or("of unknown version");
    format!(
        "it is withheld: the libraries of driver {version} were not found; install them, or set \
         `containers.driver_files` if the vendor's tools supply them"
    )
}

/// An allocation because of which these tokens must not be offered. The kubelet keeps two pods
/// apart only if they would hold the same id of the same resource, so any other hold is a conflict.
fn find_conflict<'a>(
    device: &Device,
    resource: &str,
    tokens: &[Token],
    held: &[&'a PodAllocation],
    possibly_held: Option<&'a PodAllocation>,
) -> Option<&'a PodAllocation> {
    for &allocation in held {
        let is_listed =
            allocation.resource == resource && tokens.iter().any(|token| token.id == allocation.id);
        if !is_listed {
            return Some(allocation);
        }
    }

    let is_shared_nic = device.is_nic() && tokens.len() > 1;
    if is_shared_nic { None } else { possibly_held }
}
