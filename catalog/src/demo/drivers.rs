//! Writes what each driver adds to a board.

use itertools::Itertools;

use super::board::{Board, Slot, address};
use crate::probes::nvml::{MigInstance, NvmlGpu};
use crate::probes::{Answer, HabanaFacts, NeuronFacts};
use crate::{Link, LinkKind, Peer};

/// Where a Habana driver keeps a card's attributes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum HabanaLayout {
    Legacy,
    EarlyAccel,
    VendorAccel,
    DrmAccel,
}

pub(super) struct NeuronChip {
    pub instance: &'static str,
    pub name: &'static str,
    pub cores: u32,
    pub driver: &'static str,
}

/// The files of an RDMA device that tell its fabric.
#[derive(Clone, Copy)]
pub(super) struct Wire {
    pub driver: &'static str,
    pub node_type: &'static str,
    pub link_layer: &'static str,
    pub rate: &'static str,
}

/// A number that looks random and is the same each time.
fn scramble(slot: &Slot) -> u64 {
    (u64::from(slot.address.bus) << 8 | u64::from(slot.address.slot)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn uuid(prefix: &str, seed: u64) -> String {
    let digits = format!("{seed:016x}{:016x}", seed.rotate_left(23).wrapping_mul(0xbf58_476d_1ce4_e5b9));
    format!("{prefix}-{}-{}-{}-{}-{}", &digits[..8], &digits[8..12], &digits[12..16], &digits[16..20], &digits[20..])
}

impl Board {
    pub fn neuron(&mut self, number: usize, slot: &Slot, chip: &NeuronChip, peers: &[usize]) {
        let (name, has_moved) = (format!("neuron{number}"), chip.driver.starts_with("2.31"));
        let at = self.class_device("neuron_device", &name, None);
        self.bind(slot, "neuron-driver");
        self.module("neuron", chip.driver);
        self.node(&name);
        let (links, reset) =
            if has_moved { ("info/connected_devices", "ctrl/reset") } else { ("connected_devices", "reset") };
        self.files(&at, &[("core_count", &chip.cores), (links, &peers.iter().join(", ")), (reset, &1)]);
        self.files(
            &format!("{at}/info/architecture"),
            &[("instance_type", &chip.instance), ("device_name", &chip.name)],
        );
        if chip.instance != "Inf1" {
            self.file(&format!("{at}/info/serial_number"), format_args!("{:016x}", scramble(slot)));
            self.files(&format!("{at}/stats/hardware"), &[("mem_ecc_uncorrected", &0), ("sram_ecc_uncorrected", &0)]);
        }
        if has_moved {
            self.file(&format!("{at}/health_status/unhealthy_components"), "");
            self.file("/sys/class/neuron_device/platform/family", chip.instance);
        }
        self.answers.neuron.insert(name, Answer::Given(NeuronFacts { pci: slot.address }));
    }

    pub fn habana(
        &mut self,
        number: usize,
        slot: &Slot,
        layout: HabanaLayout,
        module: Option<u32>,
        (product, gib): (&str, u64),
    ) {
        let (class, stem, folder) =
            if layout == HabanaLayout::Legacy { ("habanalabs", "hl", "") } else { ("accel", "accel", "accel/") };
        let parent = (layout == HabanaLayout::DrmAccel).then_some(slot.directory.as_str());
        let [at, _] = [format!("{stem}{number}"), format!("{stem}_controlD{number}")].map(|name| {
            self.node(format_args!("{folder}{name}"));
            self.class_device(class, name, parent)
        });
        let at = match layout {
            HabanaLayout::Legacy | HabanaLayout::EarlyAccel => at,
            HabanaLayout::VendorAccel => format!("{at}/device"),
            HabanaLayout::DrmAccel => slot.directory.clone(),
        };
        self.bind(slot, "habanalabs");
        self.module("habanalabs", "1.19.0-2427ed8");
        self.files(&at, &[("pci_addr", &slot.address), ("status", &"Operational")]);
        if let Some(module) = module {
            self.file(&format!("{at}/module_id"), module);
        }
        let facts = HabanaFacts { card_name: Some(product.to_owned()), memory_bytes: Some(gib << 30), module_id: None };
        self.answers.habana.insert(slot.address.to_string(), Answer::Given(facts));
    }

    /// An RDMA device below `parent`, with one active port. Returns its directory.
    pub fn verbs(&mut self, name: &str, uverbs: usize, parent: Option<&str>, wire: Wire) -> String {
        let at = self.class_device("infiniband", name, parent);
        self.file(&format!("{at}/node_type"), wire.node_type);
        self.port(&at, 1, wire, true);
        let verbs = self.class_device("infiniband_verbs", format_args!("uverbs{uverbs}"), parent);
        self.file(&format!("{verbs}/ibdev"), name);
        self.node(format_args!("infiniband/uverbs{uverbs}"));
        self.node("infiniband/rdma_cm");
        at
    }

    pub fn port(&mut self, device: &str, number: u32, wire: Wire, is_up: bool) {
        let (state, physical) = if is_up { ("4: ACTIVE", "5: LinkUp") } else { ("1: DOWN", "2: Polling") };
        let files: [(&str, &dyn std::fmt::Display); 4] =
            [("state", &state), ("phys_state", &physical), ("link_layer", &wire.link_layer), ("rate", &wire.rate)];
        self.files(&format!("{device}/ports/{number}"), &files);
    }

    pub fn nic(&mut self, name: &str, uverbs: usize, slot: &Slot, wire: Wire, netdev: Option<&str>) -> String {
        self.bind(slot, wire.driver);
        let at = self.verbs(name, uverbs, Some(&slot.directory), wire);
        if let Some(netdev) = netdev {
            self.netdev(netdev, slot);
            self.node(format_args!("infiniband/umad{uverbs}"));
            self.node(format_args!("infiniband/issm{uverbs}"));
        }
        at
    }

    fn netdev(&mut self, name: &str, slot: &Slot) -> String {
        let at = self.class_device("net", name, Some(&slot.directory));
        self.files(&at, &[("dev_port", &0), ("operstate", &"up")]);
        at
    }

    pub fn slingshot(&mut self, number: usize, slot: &Slot) {
        self.bind(slot, "cxi_ss1");
        self.class_device("cxi", format_args!("cxi{number}"), Some(&slot.directory));
        self.node(format_args!("cxi{number}"));
        let netdev = self.netdev(&format!("hsi{number}"), slot);
        self.file(&format!("{netdev}/speed"), 200_000);
    }

    /// GPUs with NVML's answers. With `switched`, every pair is joined through NVSwitches.
    pub fn nvidia(
        &mut self,
        slots: &[Slot],
        model: &str,
        mib: u64,
        capability: (u32, u32),
        switched: bool,
    ) -> &mut Vec<NvmlGpu> {
        self.module("nvidia", "570.86.15");
        for node in ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"] {
            self.node(node);
        }
        let describe = |(position, slot): (u32, &Slot)| {
            let (minor, uuid) = (position ^ 1, uuid("GPU", scramble(slot)));
            self.bind(slot, "nvidia");
            self.node(format_args!("nvidia{minor}"));
            self.file(
                &format!("/proc/driver/nvidia/gpus/{}/information", slot.address),
                format_args!("Model: \t\t {model}\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\nGPU Excluded:\t No"),
            );
            let peers = slots.iter().filter(|peer| switched && peer.address != slot.address);
            NvmlGpu {
                pci: Some(slot.address),
                uuid: Some(uuid),
                name: Some(model.to_owned()),
                minor: Some(minor),
                memory_bytes: Some(mib << 20),
                compute_capability: Some(capability),
                links: peers
                    .map(|peer| Link { kind: LinkKind::NvSwitch, to: Peer::Pci(peer.address), count: 18 })
                    .collect(),
                ..NvmlGpu::default()
            }
        };
        let gpus = (0..).zip(slots).map(describe).collect();
        let report = self.answers.nvml.get_or_insert_default();
        report.gpus = gpus;
        &mut report.gpus
    }

    /// Divides a GPU of [`Self::nvidia`] into instances, each given as its id, profile and MiB.
    pub fn mig(&mut self, position: usize, slot: &Slot, instances: &[(u32, &str, u64)]) {
        let minor = position ^ 1;
        let mut table = String::from("config 1\nmonitor 2");
        let describe = |&(gi, profile, mib): &(u32, &str, u64)| {
            let cap = 3 + 135 * minor + 9 * gi as usize;
            table += &format!("\ngpu{minor}/gi{gi}/access {cap}\ngpu{minor}/gi{gi}/ci0/access {}", cap + 1);
            self.node(format_args!("nvidia-caps/nvidia-cap{cap}"));
            self.node(format_args!("nvidia-caps/nvidia-cap{}", cap + 1));
            let access = format!("/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{gi}/ci0/access");
            self.file(&access, format_args!("DeviceFileMinor: {}", cap + 1));
            let (uuid, profile) = (Some(uuid("MIG", scramble(slot).rotate_left(gi + 1))), Some(profile.to_owned()));
            MigInstance { gpu_instance: gi, compute_instance: 0, uuid, memory_bytes: Some(mib << 20), profile }
        };
        let instances = instances.iter().map(describe).collect();
        self.file("/proc/driver/nvidia-caps/mig-minors", table);
        self.answers.nvml.get_or_insert_default().gpus[position].mig = Some(instances);
    }

    /// Returns the card's directory.
    pub fn drm(&mut self, parent: &str, card: usize, render: Option<usize>) -> String {
        if let Some(render) = render {
            self.class_device("drm", format_args!("renderD{render}"), Some(parent));
            self.node(format_args!("dri/renderD{render}"));
        }
        self.node(format_args!("dri/card{card}"));
        self.class_device("drm", format_args!("card{card}"), Some(parent))
    }

    /// The display of a management controller, which is no GPU.
    pub fn bmc(&mut self) {
        let slot = self.on_root_bus(address(0x02, 0), 0, (0x1a03, 0x2000, 0x0300));
        self.bind(&slot, "ast");
        self.drm(&slot.directory, 0, None);
    }

    /// MI300X cards in one XGMI hive, in KFD's order. Each has `partitions` of its eight render nodes in use.
    pub fn mi300x(&mut self, slots: &[Slot], partitions: usize) {
        let nodes = format!("{}/topology/nodes", self.class_device("kfd", "kfd", None));
        self.node("kfd");
        self.module("amdgpu", "6.10.5");
        self.file(&format!("{nodes}/0/properties"), "cpu_cores_count 96\nsimd_count 0");
        for (card, slot) in slots.iter().enumerate() {
            self.bind(slot, "amdgpu");
            let mode = if partitions == 1 { "SPX" } else { "CPX" };
            self.files(
                &slot.directory,
                &[("product_name", &"AMD Instinct MI300X"), ("current_compute_partition", &mode)],
            );
            self.file(&format!("{}/current_memory_partition", slot.directory), "NPS1");
            for part in 0..8 {
                let parent = if part == 0 {
                    slot.directory.clone()
                } else {
                    format!("/sys/devices/platform/amdgpu_xcp_{}", 7 * card + part - 1)
                };
                self.drm(&parent, 1 + 8 * card + part, Some(128 + 8 * card + part));
            }
            for part in 0..partitions {
                let node = 1 + card * partitions + part;
                let properties = format!(
                    "simd_count {}\ngfx_target_version 90402\nlocation_id {}\ndomain 0\ndrm_render_minor {}\nhive_id 7\nunique_id {}",
                    1216 / partitions,
                    usize::from(slot.address.bus) << 8 | part,
                    128 + 8 * card + part,
                    scramble(slot)
                );
                let bank = format!("heap_type 1\nsize_in_bytes {}", (192_u64 << 30) / partitions as u64);
                let at = format!("{nodes}/{node}");
                self.files(
                    &at,
                    &[("properties", &properties), ("gpu_id", &(4000 + node)), ("mem_banks/0/properties", &bank)],
                );
                for (link, peer) in (1..=slots.len() * partitions).filter(|&peer| peer != node).enumerate() {
                    self.file(&format!("{at}/io_links/{link}/properties"), format_args!("type 11\nnode_to {peer}"));
                }
            }
        }
    }
}
