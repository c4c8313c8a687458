//! Google's TPU virtual machines.

use crate::demo::board::{Board, Host, PciClass, PciIds, Slot, address};

const TPU_V4: PciIds = PciIds::new(0x1ae0, 0x005e, PciClass::Unassigned);
const TPU_V6E: PciIds = PciIds::new(0x1ae0, 0x006f, PciClass::Unassigned);
/// The NIC beside the chips has the same vendor id as they have.
const GVNIC: PciIds = PciIds::new(0x1ae0, 0x0042, PciClass::Ethernet);

pub(super) fn v4() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Google",
        product: "Google Compute Engine",
        sockets: 2,
        cores_per_socket: 60,
        threads_per_core: 2,
        memory_gib: 400,
    });
    add_nic(&mut board);

    for (number, slot) in add_chips(&mut board, TPU_V4, 4).iter().enumerate() {
        let name = format!("accel{number}");
        board.bind(slot, "tpuv4");
        board.class_device("accel", &name, Some(&slot.directory));
        board.device_file(&name);
    }
    board
}

pub(super) fn v6e() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Google",
        product: "Google Compute Engine",
        sockets: 2,
        cores_per_socket: 45,
        threads_per_core: 2,
        memory_gib: 1440,
    });
    add_nic(&mut board);
    board.device_file("vfio/vfio");

    for (group, slot) in add_chips(&mut board, TPU_V6E, 8).iter().enumerate() {
        board.bind(slot, "vfio-pci");
        board.link(
            &format!("{}/iommu_group", slot.directory),
            &format!("/sys/kernel/iommu_groups/{group}"),
        );
        board.device_file(&format!("vfio/{group}"));
    }
    board
}

fn add_nic(board: &mut Board) {
    let nic = board.on_root_bus(address(0, 0x10), 0, GVNIC);
    board.bind(&nic, "gvnic");
}

/// Adds the chips' PCI functions, all on one bus, with half of them on each NUMA node.
fn add_chips(board: &mut Board, ids: PciIds, count: u8) -> Vec<Slot> {
    let mut slots = Vec::new();
    for chip in 0..count {
        let numa_node = if chip < count / 2 { 0 } else { 1 };
        slots.push(board.on_root_bus(address(0, 4 + chip), numa_node, ids));
    }
    slots
}
