//! Machines with Trainium and Inferentia chips, and the files of the Neuron driver.

use itertools::Itertools;

use crate::demo::board::{
    Board, Host, PciClass, PciIds, Slot, address, numa_node_of_bus, scramble,
};
use crate::demo::verbs::EFA;
use crate::family::neuron::ioctl::{NeuronFacts, SECTION};

const EFA_FUNCTION: PciIds = PciIds::new(0x1d0f, 0xefa1, PciClass::Ethernet);

/// The bus and slot of neuron0, neuron1 and so on: the numbers follow the links, not the addresses.
const TRAINIUM_ADDRESSES: [u16; 16] = [
    0x101c, 0x101d, 0xa01c, 0xa01d, 0x201b, 0x201c, 0x901b, 0x901c, 0x201d, 0x201e, 0x901d, 0x901e,
    0x101e, 0x101b, 0xa01e, 0xa01b,
];

struct Chip {
    instance_type: &'static str,
    name: &'static str,
    pci_device: u16,
    cores: u32,
    driver_version: &'static str,
    /// Its driver has the sysfs layout of version 2.31, in which some attributes have moved.
    has_new_layout: bool,
    has_serial_and_ecc: bool,
}

impl Chip {
    fn pci_ids(&self) -> PciIds {
        PciIds::new(0x1d0f, self.pci_device, PciClass::OtherPeripheral)
    }
}

pub(super) fn trn1() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Amazon EC2",
        product: "trn1.32xlarge",
        sockets: 2,
        cores_per_socket: 32,
        threads_per_core: 2,
        memory_gib: 512,
    });
    let chip = Chip {
        instance_type: "Trn1",
        name: "Trainium1",
        pci_device: 0x7164,
        cores: 2,
        driver_version: "2.24.7.0",
        has_new_layout: false,
        has_serial_and_ecc: true,
    };
    add_trainium_chips(&mut board, &chip);
    add_efa_nics(&mut board);
    board
}

pub(super) fn trn3() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Amazon EC2",
        product: "trn3.48xlarge",
        sockets: 2,
        cores_per_socket: 48,
        threads_per_core: 2,
        memory_gib: 2048,
    });
    let chip = Chip {
        instance_type: "Trn3",
        name: "Trainium3",
        pci_device: 0x7564,
        cores: 8,
        driver_version: "2.31.7.0",
        has_new_layout: true,
        has_serial_and_ecc: true,
    };
    add_trainium_chips(&mut board, &chip);
    add_efa_nics(&mut board);
    board
}

pub(super) fn inf1() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Amazon EC2",
        product: "inf1.6xlarge",
        sockets: 1,
        cores_per_socket: 12,
        threads_per_core: 2,
        memory_gib: 48,
    });
    let chip = Chip {
        instance_type: "Inf1",
        name: "Inferentia",
        pci_device: 0x7064,
        cores: 4,
        driver_version: "2.24.7.0",
        has_new_layout: false,
        has_serial_and_ecc: false,
    };

    // The four chips are linked in a chain.
    for (number, slot) in (0x1c..=0x1f).enumerate() {
        let function = board.on_root_bus(address(0, slot), 0, chip.pci_ids());
        let peers = (0..4_usize)
            .filter(|peer| peer.abs_diff(number) == 1)
            .collect_vec();
        add_chip(&mut board, number, &function, &chip, &peers);
    }
    board
}

fn add_trainium_chips(board: &mut Board, chip: &Chip) {
    for (number, bus_and_slot) in TRAINIUM_ADDRESSES.into_iter().enumerate() {
        let [bus, slot] = bus_and_slot.to_be_bytes();
        let function = board.on_root_bus(address(bus, slot), numa_node_of_bus(bus), chip.pci_ids());
        add_chip(board, number, &function, chip, &torus_peers(number));
    }
}

/// The chips above, to the left of, below and to the right of one chip in a torus of four by four.
fn torus_peers(number: usize) -> [usize; 4] {
    let row_start = number / 4 * 4;
    [
        (number + 12) % 16,
        row_start + (number + 3) % 4,
        (number + 4) % 16,
        row_start + (number + 1) % 4,
    ]
}

fn add_efa_nics(board: &mut Board) {
    let addresses = [0x10, 0x20, 0x90, 0xa0]
        .into_iter()
        .cartesian_product([0x19, 0x1a]);
    for (number, (bus, slot)) in addresses.enumerate() {
        let function = board.on_root_bus(address(bus, slot), numa_node_of_bus(bus), EFA_FUNCTION);
        let uverbs = (number + 3) % 8;
        board.nic(&format!("rdmap{bus}s{slot}"), uverbs, &function, EFA, None);
    }
    board.module("efa", "2.13.0g");
}

fn add_chip(board: &mut Board, number: usize, slot: &Slot, chip: &Chip, peers: &[usize]) {
    let name = format!("neuron{number}");
    let directory = board.class_device("neuron_device", &name, None);
    board.bind(slot, "neuron-driver");
    board.module("neuron", chip.driver_version);
    board.device_file(&name);

    board.attribute(&directory, "core_count", chip.cores);
    board.attribute(
        &directory,
        "info/architecture/instance_type",
        chip.instance_type,
    );
    board.attribute(&directory, "info/architecture/device_name", chip.name);
    if chip.has_serial_and_ecc {
        let serial = format!("{:016x}", scramble(slot));
        board.attribute(&directory, "info/serial_number", serial);
        board.attribute(&directory, "stats/hardware/mem_ecc_uncorrected", 0);
        board.attribute(&directory, "stats/hardware/sram_ecc_uncorrected", 0);
    }

    let peers = peers.iter().join(", ");
    if chip.has_new_layout {
        board.attribute(&directory, "info/connected_devices", peers);
        board.attribute(&directory, "ctrl/reset", 1);
        board.attribute(&directory, "health_status/unhealthy_components", "");
        board.file(
            "/sys/class/neuron_device/platform/family",
            chip.instance_type,
        );
    } else {
        board.attribute(&directory, "connected_devices", peers);
        board.attribute(&directory, "reset", 1);
    }

    board
        .answers
        .set(SECTION, &name, NeuronFacts { pci: slot.address });
}
