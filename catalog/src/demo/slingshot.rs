//! The files of the Slingshot driver.

use crate::demo::board::{Board, Slot};

impl Board {
    pub fn slingshot(&mut self, number: usize, slot: &Slot) {
        self.bind(slot, "cxi_ss1");
        self.attribute(&slot.directory, "sriov_totalvfs", 64);
        let name = format!("cxi{number}");
        self.class_device("cxi", &name, Some(&slot.directory));
        self.device_file(&name);

        let netdev = self.netdev(&format!("hsi{number}"), slot);
        self.attribute(&netdev, "speed", 200_000);
    }
}
