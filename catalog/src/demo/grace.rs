//! NVIDIA's arm64 machines, on which a GPU's memory is a NUMA node too.

use itertools::Itertools;

use crate::demo::board::{Board, Host, PciClass, PciIds, Slot};
use crate::demo::nvidia::{GpuModel, edit_nvml_report};
use crate::demo::verbs::{CX7_INFINIBAND, MLX_NDR};

/// Each GPU has a node for its memory, and seven that stay empty unless it is partitioned.
const NODES_PER_GPU: usize = 8;
/// The PCI domains below this number belong to the first socket, and the next as many to the
/// second.
const DOMAINS_PER_SOCKET: u32 = 0x10;

const GH200: PciIds = PciIds::new(0x10de, 0x2342, PciClass::Controller3d);
const GB200: PciIds = PciIds::new(0x10de, 0x2941, PciClass::Controller3d);

pub(super) fn gh200() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "GH200 server",
        sockets: 1,
        cores_per_socket: 72,
        threads_per_core: 1,
        memory_gib: 572,
    });
    add_nics(&mut board, &[0x00, 0x02]);

    let gpus = add_gpus(&mut board, GH200, &[0x09]);
    let model = GpuModel {
        name: "NVIDIA GH200 480GB",
        memory_mib: 97871,
        compute_capability: (9, 0),
        has_nvswitch: false,
    };
    board.nvidia(&gpus, &model);
    board
}

pub(super) fn gb200() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "GB200 NVL72 compute tray",
        sockets: 2,
        cores_per_socket: 72,
        threads_per_core: 1,
        memory_gib: 1690,
    });
    add_nics(&mut board, &[0x00, 0x02, 0x10, 0x12]);

    let gpus = add_gpus(&mut board, GB200, &[0x08, 0x09, 0x18, 0x19]);
    let model = GpuModel {
        name: "NVIDIA GB200",
        memory_mib: 189_471,
        compute_capability: (10, 0),
        has_nvswitch: true,
    };
    board.nvidia(&gpus, &model);
    join_clique(&mut board, "7f4c1e52-9b0d-4a63-8e21-5d3c6a90b7f8.32766");
    board
}

fn socket_of(domain: u32) -> usize {
    (domain / DOMAINS_PER_SOCKET) as usize
}

/// Adds one NIC in each of these PCI domains.
fn add_nics(board: &mut Board, domains: &[u32]) {
    for (number, &domain) in domains.iter().enumerate() {
        let slot = board.in_domain(domain, socket_of(domain), CX7_INFINIBAND);
        let netdev = format!("ib{number}");
        board.nic(
            &format!("mlx5_{number}"),
            number,
            &slot,
            MLX_NDR,
            Some(&netdev),
        );
    }
}

/// Adds one GPU in each of these PCI domains, and the GPUs' NUMA nodes, which have no CPUs.
fn add_gpus(board: &mut Board, ids: PciIds, domains: &[u32]) -> Vec<Slot> {
    let mut slots = Vec::new();
    let mut nodes_with_memory = (0..board.socket_count()).collect_vec();
    for (number, &domain) in domains.iter().enumerate() {
        slots.push(board.in_domain(domain, socket_of(domain), ids));

        let first_node = board.socket_count() + number * NODES_PER_GPU;
        nodes_with_memory.push(first_node);
        for node in first_node..first_node + NODES_PER_GPU {
            board.file(&format!("/sys/devices/system/node/node{node}/cpulist"), "");
        }
    }

    board.file(
        "/sys/devices/system/node/has_memory",
        nodes_with_memory.iter().join(","),
    );
    slots
}

/// Makes the GPUs part of an NVLink domain that spans nodes.
fn join_clique(board: &mut Board, clique: &str) {
    board.device_file("nvidia-caps-imex-channels/channel0");
    edit_nvml_report(board, |report| {
        for gpu in &mut report.gpus {
            gpu.clique = Some(clique.to_owned());
        }
    });
}
