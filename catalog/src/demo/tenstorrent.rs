//! A machine with the files of Tenstorrent's driver.

use crate::demo::board::{Board, Host, PciClass, PciIds, Slot, address, scramble};
use crate::root::tree::Item;

const WORMHOLE: PciIds = PciIds::new(0x1e52, 0x401e, PciClass::Accelerator);

pub(super) fn quiet_box() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "Wormhole workstation",
        sockets: 1,
        cores_per_socket: 16,
        threads_per_core: 2,
        memory_gib: 512,
    });
    board.module("tenstorrent", "2.4.1");
    board.tree.insert("/dev/hugepages-1G", Item::Directory);

    for (number, bus) in [(2, 0x01), (3, 0x41), (1, 0x81), (0, 0xc1)] {
        let slot = board.on_root_bus(address(bus, 0), 0, WORMHOLE);
        add_card(&mut board, number, &slot);
    }
    board
}

fn add_card(board: &mut Board, number: usize, slot: &Slot) {
    board.bind(slot, "tenstorrent");
    board.device_file(&format!("tenstorrent/{number}"));

    let name = format!("tenstorrent!{number}");
    let directory = board.class_device("tenstorrent", &name, Some(&slot.directory));
    board.attribute(&directory, "tt_card_type", "n300");
    board.attribute(&directory, "tt_serial", format!("{:016X}", scramble(slot)));
    board.attribute(&directory, "tt_fw_bundle_ver", "18.10.0.0");
    board.attribute(&directory, "tt_aiclk", 500);
    board.attribute(&directory, "tt_heartbeat", 4711);

    let hwmon = format!("{}/hwmon/hwmon{number}", slot.directory);
    board.attribute(&hwmon, "temp1_input", 41_000);
    board.attribute(&hwmon, "power1_input", 14_000_000);

    let pids = format!("/proc/driver/tenstorrent/{number}/pids");
    board.tree.insert(&pids, Item::File(Vec::new()));
}
