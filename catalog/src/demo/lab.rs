//! A machine with the odd cases: GPUs with no driver or another one, and every sort of NIC.

use crate::demo::board::{Board, Host, PciClass, PciIds, address};
use crate::demo::nvidia::GpuModel;
use crate::demo::verbs::{CX7_INFINIBAND, MLX_NDR, MLX_ROCE, NicModel, PortState};
use crate::model::pci::PciAddress;

const L40S: PciIds = PciIds::new(0x10de, 0x26b9, PciClass::Controller3d);
const ROOT_PORT: PciIds = PciIds::new(0x8086, 0x347a, PciClass::PciBridge);
const CX6_DX: PciIds = PciIds::new(0x15b3, 0x101d, PciClass::Ethernet);
const CX6_DX_VIRTUAL: PciIds = PciIds::new(0x15b3, 0x101e, PciClass::Ethernet);
const CX3: PciIds = PciIds::new(0x15b3, 0x1003, PciClass::OtherNetwork);
const OMNI_PATH: PciIds = PciIds::new(0x8086, 0x24f0, PciClass::Fabric);
const SLINGSHOT: PciIds = PciIds::new(0x17db, 0x0501, PciClass::Ethernet);

pub(super) fn server() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "Lab server",
        sockets: 2,
        cores_per_socket: 16,
        threads_per_core: 2,
        memory_gib: 256,
    });
    board.bmc();
    add_gpus(&mut board);
    add_divided_nic(&mut board);
    add_uncabled_nic(&mut board);
    add_two_port_nic(&mut board);
    add_omni_path_nic(&mut board);
    add_slingshot_nic(&mut board);
    add_software_nics(&mut board);
    board
}

/// Adds four GPUs: one under NVIDIA's driver, one under vfio, one under nouveau and one with none.
fn add_gpus(board: &mut Board) {
    let gpus = board.switch(0x17, 0, &[L40S; 4]);
    let model = GpuModel {
        name: "NVIDIA L40S",
        memory_mib: 46068,
        compute_capability: (8, 9),
        has_nvswitch: false,
    };
    board.nvidia(&gpus[..1], &model);
    board.bind(&gpus[1], "vfio-pci");
    board.bind(&gpus[2], "nouveau");
}

/// Adds a RoCE card with two virtual functions and a sub-function.
fn add_divided_nic(board: &mut Board) {
    let model = NicModel {
        rate: "100 Gb/sec (2X HDR)",
        ..MLX_ROCE
    };
    let root_port = board.on_root_bus(address(0x3a, 1), 0, ROOT_PORT);
    let physical = board.below(&root_port, address(0x3b, 0), CX6_DX);
    board.nic("mlx5_0", 0, &physical, model, Some("eth0"));

    for (number, function) in [(1, 2), (2, 3)] {
        let address = PciAddress {
            function,
            ..physical.address
        };
        let slot = board.below(&root_port, address, CX6_DX_VIRTUAL);
        let netdev = format!("eth{number}");
        board.nic(
            &format!("mlx5_{number}"),
            number,
            &slot,
            model,
            Some(&netdev),
        );
        board.link(&format!("{}/physfn", slot.directory), &physical.directory);
    }

    let sub_function = format!("{}/mlx5_core.sf.2", physical.directory);
    board.attribute(&sub_function, "sfnum", 88);
    board.verbs("mlx5_3", 3, Some(&sub_function), model);
}

fn add_uncabled_nic(board: &mut Board) {
    let model = NicModel {
        rate: "10 Gb/sec (4X SDR)",
        ..MLX_NDR
    };
    let slot = board.on_root_bus(address(0x5e, 0), 0, CX7_INFINIBAND);
    let directory = board.nic("mlx5_4", 4, &slot, model, Some("ib0"));
    board.port(&directory, 1, model, PortState::Down);
}

/// Adds a card with one port that is up and one that is down.
fn add_two_port_nic(board: &mut Board) {
    let model = NicModel {
        driver: "mlx4_core",
        rate: "56 Gb/sec (4X FDR)",
        ..MLX_NDR
    };
    let slot = board.on_root_bus(address(0x86, 0), 1, CX3);
    let directory = board.nic("mlx4_0", 5, &slot, model, Some("ib1"));
    board.port(&directory, 2, model, PortState::Down);
}

fn add_omni_path_nic(board: &mut Board) {
    let model = NicModel {
        driver: "hfi1",
        rate: "100 Gb/sec (4X EDR)",
        ..MLX_NDR
    };
    let slot = board.on_root_bus(address(0xaf, 0), 1, OMNI_PATH);
    board.nic("hfi1_0", 6, &slot, model, Some("ib2"));
    board.device_file("hfi1_0");
}

fn add_slingshot_nic(board: &mut Board) {
    let slot = board.on_root_bus(address(0xc1, 0), 1, SLINGSHOT);
    board.slingshot(0, &slot);
}

/// Adds one Soft-RoCE and one Soft-iWARP device.
fn add_software_nics(board: &mut Board) {
    let soft_roce = NicModel {
        rate: "10 Gb/sec (1X QDR)",
        ..MLX_ROCE
    };
    let directory = board.verbs("rxe0", 7, None, soft_roce);
    board.attribute(&directory, "parent", "eno1");

    let soft_iwarp = NicModel {
        node_type: "4: RNIC",
        ..soft_roce
    };
    let directory = board.verbs("siw0", 8, None, soft_iwarp);
    board.attribute(&directory, "parent", "eno2");
}
