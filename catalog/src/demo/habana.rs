//! Machines with Gaudi and Goya cards, and the files of the Habana driver.

use crate::demo::board::{Board, Host, PciClass, PciIds, Slot, address, numa_node_of_bus};
use crate::demo::verbs::{EFA, MLX_HDR, NicModel};
use crate::family::habana::ioctl::{HabanaFacts, SECTION};

const CX6_INFINIBAND: PciIds = PciIds::new(0x15b3, 0x101b, PciClass::InfiniBand);
/// The RDMA device that is part of a Gaudi card.
const GAUDI_NIC: NicModel = NicModel {
    link_layer: "Ethernet",
    ..EFA
};

/// The card number of each slot of a Gaudi server.
const CARD_NUMBERS: [usize; 8] = [4, 6, 5, 7, 3, 2, 1, 0];
/// The module id of each slot of a Gaudi server.
const MODULE_IDS: [u32; 8] = [2, 3, 0, 1, 6, 7, 4, 5];

/// Where a Habana driver keeps a card's attributes.
#[derive(Clone, Copy, PartialEq)]
enum SysfsLayout {
    /// In a virtual device of the class `habanalabs`.
    Legacy,
    /// In a virtual device of the class `accel`.
    EarlyAccel,
    /// In the folder `device` of a virtual device of the class `accel`.
    VendorAccel,
    /// In the PCI function, which is the parent of the device of the class `accel`.
    DrmAccel,
}

struct CardModel {
    name: &'static str,
    pci_device: u16,
    memory_gib: u64,
    layout: SysfsLayout,
}

impl CardModel {
    fn pci_ids(&self) -> PciIds {
        PciIds::new(0x1da3, self.pci_device, PciClass::Accelerator)
    }
}

pub(super) fn hl205() -> Board {
    gaudi_server(&CardModel {
        name: "HL205",
        pci_device: 0x1010,
        memory_gib: 32,
        layout: SysfsLayout::EarlyAccel,
    })
}

pub(super) fn gaudi2() -> Board {
    gaudi_server(&CardModel {
        name: "HL225",
        pci_device: 0x1020,
        memory_gib: 96,
        layout: SysfsLayout::VendorAccel,
    })
}

pub(super) fn gaudi3() -> Board {
    gaudi_server(&CardModel {
        name: "HL-325L",
        pci_device: 0x1060,
        memory_gib: 128,
        layout: SysfsLayout::DrmAccel,
    })
}

pub(super) fn goya() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "Goya server",
        sockets: 2,
        cores_per_socket: 8,
        threads_per_core: 2,
        memory_gib: 128,
    });
    let model = CardModel {
        name: "HL1000",
        pci_device: 0x0001,
        memory_gib: 16,
        layout: SysfsLayout::Legacy,
    };
    for (number, bus) in [0xaf, 0x3b].into_iter().enumerate() {
        let slot = board.on_root_bus(address(bus, 0), numa_node_of_bus(bus), model.pci_ids());
        add_card(&mut board, number, &slot, &model);
    }
    board
}

fn gaudi_server(model: &CardModel) -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "Gaudi server",
        sockets: 2,
        cores_per_socket: 24,
        threads_per_core: 2,
        memory_gib: 1024,
    });
    let mut slots = Vec::new();
    for bus in [0x16, 0x30, 0xb0, 0xc9] {
        slots.extend(board.switch(bus, numa_node_of_bus(bus), &[model.pci_ids(); 2]));
    }

    for (position, slot) in slots.iter().enumerate() {
        let number = CARD_NUMBERS[position];
        let attributes = add_card(&mut board, number, slot, model);
        board.attribute(&attributes, "module_id", MODULE_IDS[position]);
        if model.layout != SysfsLayout::EarlyAccel {
            let name = format!("hbl_{number}");
            board.verbs(&name, 8 - number, Some(&slot.directory), GAUDI_NIC);
        }
    }

    let nic = board.on_root_bus(address(0x4b, 0), 0, CX6_INFINIBAND);
    board.nic("mlx5_0", 0, &nic, MLX_HDR, Some("ib0"));
    board.bmc();
    board
}

/// Writes one card's files, and returns the directory of its attributes.
fn add_card(board: &mut Board, number: usize, slot: &Slot, model: &CardModel) -> String {
    let stem = if model.layout == SysfsLayout::Legacy {
        "hl"
    } else {
        "accel"
    };
    let directory = add_class_device(board, &format!("{stem}{number}"), slot, model.layout);
    add_class_device(
        board,
        &format!("{stem}_controlD{number}"),
        slot,
        model.layout,
    );
    board.bind(slot, "habanalabs");
    board.module("habanalabs", "1.19.0-2427ed8");

    let attributes = match model.layout {
        SysfsLayout::Legacy | SysfsLayout::EarlyAccel => directory,
        SysfsLayout::VendorAccel => format!("{directory}/device"),
        SysfsLayout::DrmAccel => slot.directory.clone(),
    };
    board.attribute(&attributes, "pci_addr", slot.address);
    board.attribute(&attributes, "status", "Operational");

    let facts = HabanaFacts {
        card_name: Some(model.name.to_owned()),
        memory_bytes: Some(model.memory_gib << 30),
        module_id: None,
    };
    board.answers.set(SECTION, &slot.address.to_string(), facts);
    attributes
}

/// Adds one of a card's two class devices, with its device file. Returns its directory.
fn add_class_device(board: &mut Board, name: &str, slot: &Slot, layout: SysfsLayout) -> String {
    if layout == SysfsLayout::Legacy {
        board.device_file(name);
        return board.class_device("habanalabs", name, None);
    }

    board.device_file(&format!("accel/{name}"));
    if layout == SysfsLayout::DrmAccel {
        board.class_device("accel", name, Some(&slot.directory))
    } else {
        board.class_device("accel", name, None)
    }
}
