//! A machine with several drivers of the kernel's accel class.

use crate::demo::board::{Board, Host, PciClass, PciIds, Slot, address};

const INTEL_NPU: PciIds = PciIds::new(0x8086, 0xad1d, PciClass::Accelerator);
const CLOUD_AI_100: PciIds = PciIds::new(0x17cb, 0xa100, PciClass::Accelerator);

pub(super) fn workstation() -> Board {
    let mut board = Board::new(&Host {
        vendor: "Demo",
        product: "Inference workstation",
        sockets: 1,
        cores_per_socket: 16,
        threads_per_core: 2,
        memory_gib: 128,
    });

    let npu = board.on_root_bus(address(0, 0x0b), 0, INTEL_NPU);
    board.attribute(&npu.directory, "npu_busy_time_us", 0);
    board.attribute(&npu.directory, "npu_memory_utilization", 0);
    board.attribute(&npu.directory, "npu_current_frequency_mhz", 0);
    add_accel_device(&mut board, 0, &npu, "intel_vpu");

    // These are the four chips of one Ultra card.
    let chips = board.switch(0x17, 0, &[CLOUD_AI_100; 4]);
    for (number, chip) in (1..).zip(&chips) {
        add_accel_device(&mut board, number, chip, "qaic");
    }
    board
}

fn add_accel_device(board: &mut Board, number: usize, slot: &Slot, driver: &str) {
    board.bind(slot, driver);
    board.class_device("accel", &format!("accel{number}"), Some(&slot.directory));
    board.device_file(&format!("accel/accel{number}"));
}
