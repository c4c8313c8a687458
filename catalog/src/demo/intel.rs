//! A workstation with Intel's GPUs.

use crate::demo::board::{Board, Host, PciClass, PciIds, address};

const INTEGRATED_GRAPHICS: PciIds = PciIds::new(0x8086, 0xa780, PciClass::Vga);
const ARC_B580: PciIds = PciIds::new(0x8086, 0xe20b, PciClass::Vga);

pub(super) fn workstation() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "Workstation",
        sockets: 1,
        cores_per_socket: 12,
        threads_per_core: 2,
        memory_gib: 64,
    });

    let integrated = board.on_root_bus(address(0, 2), 0, INTEGRATED_GRAPHICS);
    board.bind(&integrated, "i915");
    board.drm(&integrated.directory, 1, Some(128));

    for (bus, card, render) in [(3, 2, 129), (8, 0, 130)] {
        let slot = board.on_root_bus(address(bus, 0), 0, ARC_B580);
        board.bind(&slot, "xe");
        board.drm(&slot.directory, card, Some(render));
        board.attribute(&slot.directory, "tile0/gt0/id", 0);
    }
    board
}
