//! The files of RDMA drivers, and the NICs that several machines have.

use crate::demo::board::{Board, PciClass, PciIds, Slot, numa_node_of_bus};

pub(super) const CX7_INFINIBAND: PciIds = PciIds::new(0x15b3, 0x1021, PciClass::InfiniBand);
pub(super) const CX7_ETHERNET: PciIds = PciIds::new(0x15b3, 0x1021, PciClass::Ethernet);

pub(super) const MLX_NDR: NicModel = NicModel {
    driver: "mlx5_core",
    node_type: "1: CA",
    link_layer: "InfiniBand",
    rate: "400 Gb/sec (4X NDR)",
};
pub(super) const MLX_HDR: NicModel = NicModel {
    rate: "200 Gb/sec (4X HDR)",
    ..MLX_NDR
};
pub(super) const MLX_ROCE: NicModel = NicModel {
    link_layer: "Ethernet",
    ..MLX_NDR
};
pub(super) const EFA: NicModel = NicModel {
    driver: "efa",
    node_type: "7: unspecified",
    link_layer: "Unknown",
    rate: "100 Gb/sec (4X EDR)",
};

/// The root buses of eight switches, four to a socket.
const SWITCH_BUSES: [u8; 8] = [0x15, 0x37, 0x48, 0x59, 0x97, 0xb7, 0xc7, 0xd7];

/// An RDMA device's driver, and the contents of the files that show its fabric and rate.
#[derive(Clone, Copy)]
pub(super) struct NicModel {
    pub driver: &'static str,
    pub node_type: &'static str,
    pub link_layer: &'static str,
    pub rate: &'static str,
}

#[derive(Clone, Copy)]
pub(super) enum PortState {
    Up,
    Down,
}

/// PCIe switches that each have one GPU and one NIC.
pub(super) struct Rails {
    pub count: usize,
    pub gpu: PciIds,
    pub nic: PciIds,
    pub nic_model: NicModel,
    /// The name of a NIC's network interface, without its number.
    pub netdev_prefix: &'static str,
}

impl Board {
    /// Adds an RDMA device below `parent`, with one active port. Returns its directory.
    pub fn verbs(
        &mut self,
        name: &str,
        uverbs: usize,
        parent: Option<&str>,
        model: NicModel,
    ) -> String {
        let directory = self.class_device("infiniband", name, parent);
        self.attribute(&directory, "node_type", model.node_type);
        self.port(&directory, 1, model, PortState::Up);

        let verbs = self.class_device("infiniband_verbs", &format!("uverbs{uverbs}"), parent);
        self.attribute(&verbs, "ibdev", name);
        self.device_file(&format!("infiniband/uverbs{uverbs}"));
        self.device_file("infiniband/rdma_cm");
        directory
    }

    /// Adds a port to the RDMA device in this directory, or replaces one.
    pub fn port(&mut self, device: &str, number: u32, model: NicModel, state: PortState) {
        let (state, physical_state) = match state {
            PortState::Up => ("4: ACTIVE", "5: LinkUp"),
            PortState::Down => ("1: DOWN", "2: Polling"),
        };
        let port = format!("{device}/ports/{number}");
        self.attribute(&port, "state", state);
        self.attribute(&port, "phys_state", physical_state);
        self.attribute(&port, "link_layer", model.link_layer);
        self.attribute(&port, "rate", model.rate);
    }

    /// Makes a PCI function an RDMA NIC, and returns the RDMA device's directory.
    pub fn nic(
        &mut self,
        name: &str,
        uverbs: usize,
        slot: &Slot,
        model: NicModel,
        netdev: Option<&str>,
    ) -> String {
        self.bind(slot, model.driver);
        let directory = self.verbs(name, uverbs, Some(&slot.directory), model);
        if let Some(netdev) = netdev {
            self.netdev(netdev, slot);
            self.device_file(&format!("infiniband/umad{uverbs}"));
            self.device_file(&format!("infiniband/issm{uverbs}"));
        }
        directory
    }

    /// Adds the rails, spread evenly over two sockets. Returns the slots of the GPUs, which have no
    /// driver yet.
    pub fn rails(&mut self, rails: &Rails) -> Vec<Slot> {
        let buses = SWITCH_BUSES
            .into_iter()
            .step_by(SWITCH_BUSES.len() / rails.count);
        let mut gpus = Vec::new();
        for (number, bus) in buses.enumerate() {
            let slots = self.switch(bus, numa_node_of_bus(bus), &[rails.gpu, rails.nic]);
            let name = format!("mlx5_{number}");
            let uverbs = (number + 1) % rails.count;
            let netdev = format!("{}{number}", rails.netdev_prefix);
            self.nic(&name, uverbs, &slots[1], rails.nic_model, Some(&netdev));
            self.tune_nic(&slots[1]);
            gpus.push(slots[0].clone());
        }
        self.module("mlx5_core", "24.10-1.1.4");
        gpus
    }
}
