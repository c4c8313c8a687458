//! Which devices Slurm gets, under which names, and in which order.

use devagent_catalog::topology::Distance;
use devagent_catalog::{CpuList, Device, DeviceRole, Fabric, Grouping, Inventory, Node, Owner, Selector, Tenancy};
use itertools::Itertools;

use crate::formats::slurm::form::Form;
use crate::formats::slurm::types;
use crate::quote;
use crate::render::{RenderContext, RenderError};
use crate::settings::slurm::{GresOverride, GresWord};

pub(super) const GPU: &str = "gpu";
pub(super) const NPU: &str = "npu";
/// Partitions beside whole cards, if the config keeps them apart. Under the name `gpu`, Slurm would give one to a job that asks for any GPU.
pub(super) const SLICE: &str = "slice";
pub(super) const SHARD: &str = "shard";

pub(super) struct Entry<'a> {
    pub device: &'a Device,
    pub name: String,
    pub gres_type: String,
}

pub(super) struct Model<'a> {
    node: &'a Node,
    inventory: &'a Inventory,
    /// In the order of Slurm's indices: names together, types together, and otherwise as the runtime counts.
    pub entries: Vec<Entry<'a>>,
}

impl<'a> Model<'a> {
    pub fn new(context: &mut RenderContext<'a>) -> Result<Self, RenderError> {
        let inventory = context.subject.inventory;
        let overrides = &context.settings.slurm.overrides;
        let configured = |device: &Device, field: fn(&GresOverride) -> &Option<GresWord>| {
            let applies = |entry: &&GresOverride| {
                Selector::parse(&entry.selector, inventory).is_ok_and(|selector| selector.matches(device))
            };
            overrides.iter().rev().filter(applies).find_map(|entry| field(entry).as_ref()).map(|word| word.0.clone())
        };
        let configured_name = |device: &Device| configured(device, |entry| &entry.name);
        let is_wanted =
            |device: &&Device| !device.is_set_aside() && (!device.is_nic() || configured_name(device).is_some());
        let wanted = context.subject.held.iter().map(|held| held.device).filter(is_wanted).collect_vec();
        let mut devices = owned(context, wanted)?;
        devices.retain(|device| configured_name(device).is_some() || !context.passes_over(device));
        let has_partitions_apart = context.settings.slurm.partitions_apart;
        let usual_name = |device: &Device| match device.role() {
            DeviceRole::Gpu if has_partitions_apart && device.is_partition_beside_card(devices.iter().copied()) => {
                SLICE
            }
            DeviceRole::Gpu => GPU,
            _ => NPU,
        };
        let mut entries = Vec::new();
        for device in devices.iter().copied().sorted_by_key(|device| (device.family, device.runtime_order())) {
            // A sick device stays, because a shorter file aborts running jobs. One without its files would stop slurmd.
            if device.nodes.is_empty() || device.nodes.iter().any(|node| device.missing_nodes.contains(node)) {
                context.leave_out(device);
                continue;
            }
            let gres_type = configured(device, |entry| &entry.gres_type)
                .or_else(|| types::detect(device, &inventory.devices))
                .ok_or_else(|| {
                    let why = device.notes.first().map(|note| format!(" ({})", note.message)).unwrap_or_default();
                    RenderError(format!(
                        "the model of {} could not be read{why}; set `model` or `gres_type` for it in the config",
                        device.name
                    ))
                })?;
            let name = configured_name(device).unwrap_or_else(|| usual_name(device).to_owned());
            entries.push(Entry { device, name, gres_type });
        }
        if entries.is_empty() {
            let why = context.warnings.last().map(|warning| format!(": {warning}")).unwrap_or_default();
            return Err(RenderError(format!("no accelerator has its device files{why}")));
        }
        let keys = entries.iter().map(|entry| (entry.name.clone(), entry.gres_type.clone())).collect_vec();
        entries.sort_by_cached_key(|entry| {
            let first = |same_type: bool| {
                keys.iter().position(|key| key.0 == entry.name && (!same_type || key.1 == entry.gres_type))
            };
            (first(false), first(true))
        });
        Ok(Self { node: &inventory.node, inventory, entries })
    }

    /// The entries in the order of a form's lines. The types keep their places, so `Gres=` is the same for every form.
    pub fn in_order(&self, form: Form) -> Vec<&Entry<'a>> {
        let mut entries = self.entries.iter().collect_vec();
        if form == Form::GroupOrder {
            for same_type in entries.chunk_by_mut(|a, b| a.name == b.name && a.gres_type == b.gres_type) {
                if same_type.iter().all(|entry| self.has_groups(entry)) {
                    same_type.sort_by_key(|entry| (entry.device.family, entry.device.position()));
                }
            }
        }
        entries
    }

    /// The value of `Cores=`. Slurm takes devices from each socket on which a job has cores, which would split groups.
    pub fn cores_in(&self, form: Form, entry: &Entry<'_>) -> Option<CpuList> {
        let omits_them = match form {
            Form::GroupOrder => self.has_groups(entry) && !self.kin(entry).map(|other| self.cores(other)).all_equal(),
            Form::GroupLinks => self.is_in_split_group(entry),
            Form::Hardware => false,
        };
        if omits_them { None } else { self.cores(entry) }
    }

    /// The value of `Links=`. Slurm needs it on all lines of a name or on none.
    pub fn links_in(&self, form: Form, entry: &Entry<'_>) -> Option<String> {
        match form {
            Form::GroupOrder if self.entries.iter().any(|other| other.name == entry.name && self.has_groups(other)) => {
                None
            }
            Form::GroupLinks => self.group_links(entry).or_else(|| self.links(entry)),
            _ => self.links(entry),
        }
    }

    fn kin(&self, entry: &Entry<'_>) -> impl Iterator<Item = &Entry<'a>> {
        let family = entry.device.family;
        self.entries.iter().filter(move |other| other.device.family == family)
    }

    /// Whether it matters which of such devices a job gets, if it asks for several and not for all.
    fn has_groups(&self, entry: &Entry<'_>) -> bool {
        let count = self.kin(entry).count();
        let has_choice = match entry.device.grouping() {
            Grouping::Consecutive => count > 2,
            Grouping::Aligned(sizes) | Grouping::PreferAligned(sizes) => {
                sizes.iter().any(|&size| (2..count).contains(&(size as usize)))
            }
            Grouping::Any => false,
        };
        has_choice && entry.device.position().is_some()
    }

    /// Slurm 22.05 gives a type to each file of a `gpu`, and so confuses the devices of several types. A partition cannot
    /// be used without its first file, so among several types that one stands for it.
    pub fn files(&self, entry: &Entry<'a>) -> &'a [String] {
        let has_several_types =
            !self.entries.iter().filter(|other| other.name == GPU).map(|other| &other.gres_type).all_equal();
        let files = &entry.device.nodes;
        if entry.name == GPU && has_several_types && entry.device.partition.is_some() { &files[..1] } else { files }
    }

    /// Sockets, cores in each and threads in each, as Slurm derives them.
    pub fn shape(&self) -> Option<(u32, u32, u32)> {
        let sockets = self.node.sockets?;
        let cores = self.node.cores?;
        let cpus = self.node.cpus?;
        Some((sockets, cores.checked_div(sockets)?.max(1), cpus.checked_div(cores)?.max(1)))
    }

    /// Slurm's logical cores, which count socket after socket and have no threads. From 24.11 they must be exactly one
    /// socket's.
    fn cores(&self, entry: &Entry<'_>) -> Option<CpuList> {
        let socket = self.node.socket_of(entry.device.cpus.as_ref()?)?;
        let (_, each, _) = self.shape()?;
        Some((socket * each..(socket + 1) * each).collect())
    }

    /// The links to each device of the same name, and -1 for itself.
    fn links(&self, entry: &Entry<'_>) -> Option<String> {
        let peers = self.entries.iter().filter(|other| other.name == entry.name).collect_vec();
        let count = |other: &&Entry<'_>| match Distance::between(self.node, entry.device, other.device) {
            Distance::Same => -1,
            Distance::Link { count, .. } => i64::from(count.min(1000)),
            _ => 0,
        };
        peers.iter().any(|other| !other.device.links.is_empty()).then(|| peers.iter().map(count).join(","))
    }

    /// In place of wires, a weight for each device of the same name that is the higher the smaller their common group.
    fn group_links(&self, entry: &Entry<'_>) -> Option<String> {
        let own = entry.device.position().filter(|_| entry.device.grouping() != Grouping::Any)?;
        let weight =
            |other: &Entry<'_>| match other.device.position().filter(|_| other.device.family == entry.device.family) {
                _ if other.device.id == entry.device.id => -1,
                Some(position) => {
                    [2, 4, 8].iter().filter(|&size| own / size == position / size).fold(1, |weight, _| weight * 4) - 1
                }
                None => 0,
            };
        Some(self.entries.iter().filter(|other| other.name == entry.name).map(weight).join(","))
    }

    /// Whether the smallest group that its runtime insists on spans sockets, where there is another group to choose.
    fn is_in_split_group(&self, entry: &Entry<'_>) -> bool {
        let Grouping::Aligned(sizes) = entry.device.grouping() else { return false };
        let group = |entry: &Entry<'_>| {
            Some((entry.device.family, entry.device.position()? / sizes.iter().find(|&&size| size > 1)?))
        };
        let (members, others): (Vec<_>, Vec<_>) = self.kin(entry).partition(|other| group(other) == group(entry));
        !others.is_empty() && !members.into_iter().map(|other| self.cores(other)).all_equal()
    }

    /// Slurm wants one value on all `gpu` lines, and puts its own index into each variable that the flags name.
    pub fn gpu_flags(&self, warnings: &mut Vec<String>) -> &'static str {
        let gpus = self.entries.iter().filter(|entry| entry.name == GPU);
        if let Some(other) = gpus.clone().find_map(|entry| self.lesser_before(entry.device)) {
            let name = &other.name;
            warnings.push(format!("{name} shifts the runtime's numbers from Slurm's; use `devagent slurm task-prolog` to set the GPUs' variables"));
            return "no_gpu_env";
        }
        match gpus.map(|entry| entry.device.slurm_env_flag()).all_equal_value() {
            Ok(Some(flag)) => flag,
            Ok(None) | Err(None) => "no_gpu_env",
            Err(Some(_)) => {
                warnings.push("Slurm cannot number several vendors' GPUs; use `devagent slurm task-prolog` to set their variables".to_owned());
                "no_gpu_env"
            }
        }
    }

    /// A device that is too small to be a `gpu`, and that the runtime counts before this one.
    fn lesser_before(&self, gpu: &Device) -> Option<&'a Device> {
        let is_listed =
            |device: &Device| self.entries.iter().any(|entry| entry.name == GPU && entry.device.id == device.id);
        let kin = self.inventory.devices.iter().filter(|other| other.family == gpu.family && other.sysfs.is_some());
        kin.filter(|other| other.grade() != gpu.grade() && other.runtime_order() < gpu.runtime_order())
            .find(|other| !is_listed(other))
    }

    /// What jobs will run into with these lines.
    pub fn cautions(&self) -> Vec<String> {
        let is_efa = |entry: &Entry<'_>| entry.device.nic.as_ref().is_some_and(|nic| nic.fabric == Some(Fabric::Efa));
        let slices = self.entries.iter().any(|entry| entry.name == SLICE).then(|| {
            format!("partitions beside whole cards are listed as `{SLICE}`; use `devagent slurm task-prolog` to set their variables")
        });
        let gpus = || self.entries.iter().filter(|entry| entry.name == GPU).map(|entry| entry.device);
        let mixed = gpus().any(|gpu| gpu.is_partition_beside_card(gpus())).then(|| {
            "Slurm may give a partition to a job that names no type of GPU; `slurm.partitions_apart` prevents that"
                .to_owned()
        });
        let efas = (self.entries.iter().filter(|entry| is_efa(entry)).count() > 1).then(|| {
            "libfabric finds no EFA where a cgroup denies it some of them, so a job must ask for all or none".to_owned()
        });
        slices.into_iter().chain(mixed).chain(efas).collect()
    }

    /// The GPUs with more than one slot, and their slots.
    fn shards(&self) -> impl Iterator<Item = (&Entry<'a>, u32)> {
        let gpus =
            self.entries.iter().filter(|entry| entry.name == GPU && entry.device.tenancy() == Tenancy::Shareable);
        gpus.filter_map(|entry| Some((entry, entry.device.policy.slots.filter(|&slots| slots > 1)?)))
    }

    pub fn shard_lines(&self) -> Vec<String> {
        let gpus = self.entries.iter().filter(|entry| entry.name == GPU).count();
        match self.shards().map(|(_, slots)| u64::from(slots)).all_equal_value() {
            // Slurm spreads a bare count evenly.
            Ok(slots) if self.shards().count() == gpus => vec![format!("Name={SHARD} Count={}", slots * gpus as u64)],
            _ => self
                .shards()
                .map(|(entry, slots)| format!("Name={SHARD} Count={slots} File={}", entry.device.nodes[0]))
                .collect(),
        }
    }

    pub fn names(&self) -> Vec<&str> {
        self.entries
            .iter()
            .map(|entry| entry.name.as_str())
            .dedup()
            .chain(self.shards().next().map(|_| SHARD))
            .collect()
    }

    /// Words for `--constraint`, which no fault changes: `nvidia,h100,sm_90,nvswitch,infiniband`.
    pub fn features(&self) -> String {
        let accelerators = self.entries.iter().filter(|entry| !entry.device.is_nic());
        let of_accelerator = |entry: &Entry<'_>| {
            let device = entry.device;
            let facts = [
                device.vendor.map(|vendor| vendor.to_string()),
                Some(entry.gres_type.clone()),
                device.architecture.clone(),
            ];
            facts.into_iter().flatten().chain(device.links.iter().map(|link| link.kind.to_string())).collect_vec()
        };
        let nics = self.inventory.devices.iter().filter(|device| !device.is_set_aside() && device.serves(Owner::Slurm));
        let fabrics = nics.filter_map(|device| Some(device.nic.as_ref()?.fabric?.to_string()));
        let words =
            accelerators.flat_map(of_accelerator).chain(fabrics).map(|word| quote::label(&word).to_ascii_lowercase());
        let words = words.filter(|word| word.starts_with(|c: char| c.is_ascii_alphabetic())).unique().join(",");
        if words.is_empty() { self.names().join(",") } else { words }
    }

    /// `npu:hl205:8`
    pub fn gres(&self) -> String {
        let types = self.entries.iter().map(|entry| (&entry.name, &entry.gres_type)).dedup_with_count();
        let shards =
            self.shards().map(|(_, slots)| u64::from(slots)).sum1::<u64>().map(|count| format!("{SHARD}:{count}"));
        types.map(|(count, (name, gres_type))| format!("{name}:{gres_type}:{count}")).chain(shards).join(",")
    }
}

/// Slurm's devices or, if it has none, the local ones.
fn owned<'a>(context: &mut RenderContext<'_>, devices: Vec<&'a Device>) -> Result<Vec<&'a Device>, RenderError> {
    let has = |owner: Owner| devices.iter().any(|device| device.policy.dedicated && device.policy.owner == owner);
    let owner = match devices.iter().find(|device| device.policy.dedicated) {
        _ if has(Owner::Slurm) => Owner::Slurm,
        _ if has(Owner::Local) => {
            context.warnings.push("no device's owner is slurm, so the local ones are listed; installing /etc/slurm/gres.conf makes them Slurm's".to_owned());
            Owner::Local
        }
        Some(device) => {
            return Err(RenderError(format!(
                "no device is Slurm's to use: the owner of {} is {}",
                device.name, device.policy.owner
            )));
        }
        None if devices.is_empty() => {
            return Err(RenderError("there are no devices to give to Slurm: no accelerator was found".to_owned()));
        }
        None => Owner::Slurm,
    };
    Ok(devices.into_iter().filter(|device| device.serves(owner)).collect())
}
