//! Machines with AMD's GPUs, and the files of amdgpu and KFD.

use crate::demo::board::{Board, Host, PciClass, PciIds, Slot, scramble};
use crate::demo::verbs::{CX7_ETHERNET, MLX_ROCE, Rails};

const MI300X: PciIds = PciIds::new(0x1002, 0x74a1, PciClass::Accelerator);
/// A card has this many DRM devices, however many partitions are in use.
const DRM_DEVICES_PER_CARD: usize = 8;
const FIRST_RENDER_MINOR: usize = 128;

pub(super) fn mi300x() -> Board {
    server(Hive {
        cards: 8,
        partitions: 1,
    })
}

pub(super) fn mi300x_cpx() -> Board {
    server(Hive {
        cards: 2,
        partitions: 8,
    })
}

/// The cards of one XGMI hive.
#[derive(Clone, Copy)]
struct Hive {
    cards: usize,
    /// How many partitions each card has.
    partitions: usize,
}

fn server(hive: Hive) -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "MI300X server",
        sockets: 2,
        cores_per_socket: 48,
        threads_per_core: 2,
        memory_gib: 2048,
    });
    let mut gpus = board.rails(&Rails {
        count: hive.cards,
        gpu: MI300X,
        nic: CX7_ETHERNET,
        nic_model: MLX_ROCE,
        netdev_prefix: "eth",
    });
    board.bmc();

    // The first of KFD's nodes stands for the CPUs.
    let kfd_nodes = format!("{}/topology/nodes", board.class_device("kfd", "kfd", None));
    board.device_file("kfd");
    board.module("amdgpu", "6.10.5");
    board.attribute(
        &kfd_nodes,
        "0/properties",
        "cpu_cores_count 96\nsimd_count 0",
    );

    // KFD's order of the cards is not their PCI order.
    gpus.swap(0, 1);
    for (card, slot) in gpus.iter().enumerate() {
        add_card(&mut board, hive, card, slot);
        for partition in 0..hive.partitions {
            add_kfd_node(&mut board, &kfd_nodes, hive, card, partition, slot);
        }
    }
    board
}

fn add_card(board: &mut Board, hive: Hive, card: usize, slot: &Slot) {
    let mode = if hive.partitions == 1 { "SPX" } else { "CPX" };
    board.bind(slot, "amdgpu");
    board.attribute(&slot.directory, "product_name", "AMD Instinct MI300X");
    board.attribute(&slot.directory, "current_compute_partition", mode);
    board.attribute(&slot.directory, "current_memory_partition", "NPS1");

    // The first DRM device is below the PCI function, and each other has a platform device.
    for partition in 0..DRM_DEVICES_PER_CARD {
        let parent = if partition == 0 {
            slot.directory.clone()
        } else {
            let number = (DRM_DEVICES_PER_CARD - 1) * card + partition - 1;
            format!("/sys/devices/platform/amdgpu_xcp_{number}")
        };
        let number = DRM_DEVICES_PER_CARD * card + partition;
        board.drm(&parent, 1 + number, Some(FIRST_RENDER_MINOR + number));
    }
}

fn add_kfd_node(
    board: &mut Board,
    kfd_nodes: &str,
    hive: Hive,
    card: usize,
    partition: usize,
    slot: &Slot,
) {
    let node = 1 + card * hive.partitions + partition;
    let directory = format!("{kfd_nodes}/{node}");

    let simd_count = 1216 / hive.partitions;
    let location = (usize::from(slot.address.bus) << 8) | partition;
    let render_minor = FIRST_RENDER_MINOR + DRM_DEVICES_PER_CARD * card + partition;
    let unique_id = scramble(slot);
    let properties = format!(
        "simd_count {simd_count}\n\
         gfx_target_version 90402\n\
         location_id {location}\n\
         domain 0\n\
         drm_render_minor {render_minor}\n\
         hive_id 7\n\
         unique_id {unique_id}"
    );
    board.attribute(&directory, "properties", properties);
    board.attribute(&directory, "gpu_id", 4000 + node);

    let memory_bytes = (192_u64 << 30) / hive.partitions as u64;
    let bank = format!("heap_type 1\nsize_in_bytes {memory_bytes}");
    board.attribute(&directory, "mem_banks/0/properties", bank);

    let peers = (1..=hive.cards * hive.partitions).filter(|&peer| peer != node);
    for (link, peer) in peers.enumerate() {
        let path = format!("{directory}/io_links/{link}/properties");
        board.file(&path, format!("type 11\nnode_to {peer}"));
    }
}
