//! Writes what the kernel's core shows: CPUs, the PCI tree, classes and device files.

use std::fmt::Display;

use crate::kernel::recording::Answers;
use crate::model::cpu_list::CpuList;
use crate::model::pci::PciAddress;
use crate::root::shape::{Access, PROBES_FILE};
use crate::root::tree::{Item, Tree};

const BRIDGE: PciIds = PciIds::new(0x1000, 0xc030, PciClass::PciBridge);
const BMC_DISPLAY: PciIds = PciIds::new(0x1a03, 0x2000, PciClass::Vga);

/// A machine that is being built: a server with one NUMA node of CPUs on each socket.
pub(super) struct Board {
    pub tree: Tree,
    /// The CPUs of each socket.
    sockets: Vec<CpuList>,
    /// The answers of the machine's libraries and ioctls.
    pub answers: Answers,
}

/// A machine without its devices.
pub(super) struct Host<'a> {
    pub vendor: &'a str,
    pub product: &'a str,
    pub sockets: u32,
    pub cores_per_socket: u32,
    pub threads_per_core: u32,
    pub memory_gib: u64,
}

impl Host<'_> {
    fn cores(&self) -> u32 {
        self.sockets * self.cores_per_socket
    }

    /// The first threads of all cores are numbered before the second ones.
    fn threads_of(&self, core: u32) -> impl Iterator<Item = u32> {
        (0..self.threads_per_core).map(move |thread| core + thread * self.cores())
    }
}

/// A PCI function.
#[derive(Clone)]
pub(super) struct Slot {
    pub address: PciAddress,
    pub directory: String,
    numa_node: usize,
}

/// What a PCI function says that it is.
#[derive(Clone, Copy)]
pub(super) struct PciIds {
    vendor: u16,
    device: u16,
    class: PciClass,
}

impl PciIds {
    pub const fn new(vendor: u16, device: u16, class: PciClass) -> Self {
        Self {
            vendor,
            device,
            class,
        }
    }
}

/// A PCI base class and subclass.
#[derive(Clone, Copy)]
#[repr(u16)]
pub(super) enum PciClass {
    Ethernet = 0x0200,
    InfiniBand = 0x0207,
    Fabric = 0x0208,
    OtherNetwork = 0x0280,
    Vga = 0x0300,
    Controller3d = 0x0302,
    PciBridge = 0x0604,
    OtherBridge = 0x0680,
    OtherPeripheral = 0x0880,
    Accelerator = 0x1200,
    Unassigned = 0xff00,
}

/// The address of function 0 in domain 0.
pub(super) fn address(bus: u8, slot: u8) -> PciAddress {
    PciAddress {
        domain: 0,
        bus,
        slot,
        function: 0,
    }
}

/// On a machine with two sockets, the upper half of the buses belongs to the second.
pub(super) fn numa_node_of_bus(bus: u8) -> usize {
    usize::from(bus / 0x80)
}

/// A number for serials and UUIDs, which looks random and is the same each time.
pub(super) fn scramble(slot: &Slot) -> u64 {
    let address = slot.address;
    let number =
        (u64::from(address.domain) << 16) | (u64::from(address.bus) << 8) | u64::from(address.slot);
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Board {
    pub fn new(host: &Host<'_>) -> Self {
        let mut board = Self {
            tree: Tree::default(),
            sockets: Vec::new(),
            answers: Answers::default(),
        };

        let last_cpu = host.threads_per_core * host.cores() - 1;
        board.file("/sys/devices/system/cpu/online", format!("0-{last_cpu}"));
        for socket in 0..host.sockets {
            board.add_socket(host, socket);
        }

        let memory_kib = host.memory_gib << 20;
        board.file("/proc/meminfo", format!("MemTotal:       {memory_kib} kB"));
        board.file("/sys/class/dmi/id/sys_vendor", host.vendor);
        board.file("/sys/class/dmi/id/product_name", host.product);
        board.file("/sys/class/dmi/id/bios_version", "2.4.1");
        board.file("/proc/sys/kernel/osrelease", "6.14.0-37-generic");
        board.tree.insert("/dev", Item::Directory);
        board
    }

    fn add_socket(&mut self, host: &Host<'_>, socket: u32) {
        let cores = socket * host.cores_per_socket..(socket + 1) * host.cores_per_socket;
        let cpus: CpuList = cores
            .clone()
            .flat_map(|core| host.threads_of(core))
            .collect();

        for core in cores {
            let siblings: CpuList = host.threads_of(core).collect();
            for cpu in siblings.iter() {
                let topology = format!("/sys/devices/system/cpu/cpu{cpu}/topology");
                self.attribute(&topology, "thread_siblings_list", &siblings);
                self.attribute(&topology, "core_siblings_list", &cpus);
            }
        }

        self.file(
            &format!("/sys/devices/system/node/node{socket}/cpulist"),
            &cpus,
        );
        self.sockets.push(cpus);
    }

    /// Gives the machine a host name, which is made from its demo's name, and returns its files.
    pub fn finish(mut self, name: &str) -> Tree {
        let short_name = name.split('.').next().unwrap_or(name);
        self.file("/proc/sys/kernel/hostname", format!("demo-{short_name}"));
        self.tree
            .insert(PROBES_FILE, Item::File(self.answers.into_json()));
        self.tree
    }

    pub fn socket_count(&self) -> usize {
        self.sockets.len()
    }

    /// Writes a file, with a newline after its content.
    pub fn file(&mut self, path: &str, content: impl Display) {
        self.tree
            .insert(path, Item::File(format!("{content}\n").into_bytes()));
    }

    /// Writes a file in a directory.
    pub fn attribute(&mut self, directory: &str, name: &str, content: impl Display) {
        self.file(&format!("{directory}/{name}"), content);
    }

    /// Makes a relative link to a directory, as sysfs writes them.
    pub fn link(&mut self, path: &str, target: &str) {
        if !self.tree.items.contains_key(target) {
            self.tree.insert(target, Item::Directory);
        }
        let up_to_root = "../".repeat(path.matches('/').count() - 1);
        self.tree
            .insert(path, Item::Link(up_to_root + &target[1..]));
    }

    /// Makes a device file at this path below `/dev`.
    pub fn device_file(&mut self, path: &str) {
        self.tree
            .insert(&format!("/dev/{path}"), Item::Node(Access::default()));
    }

    /// Registers `/sys/class/CLASS/NAME` below `parent`, or as a virtual device. Returns its real
    /// directory.
    pub fn class_device(&mut self, class: &str, name: &str, parent: Option<&str>) -> String {
        let directory = format!(
            "{}/{class}/{name}",
            parent.unwrap_or("/sys/devices/virtual")
        );
        self.link(&format!("/sys/class/{class}/{name}"), &directory);
        if let Some(parent) = parent {
            self.link(&format!("{directory}/device"), parent);
        }
        directory
    }

    /// Adds a function on a root bus.
    pub fn on_root_bus(&mut self, address: PciAddress, numa_node: usize, ids: PciIds) -> Slot {
        let host_bridge = Slot {
            address,
            directory: format!("/sys/devices/pci{:04x}:{:02x}", address.domain, address.bus),
            numa_node,
        };
        self.below(&host_bridge, address, ids)
    }

    /// Adds a function below a bridge.
    pub fn below(&mut self, bridge: &Slot, address: PciAddress, ids: PciIds) -> Slot {
        let directory = format!("{}/{address}", bridge.directory);
        let cpus = self.sockets[bridge.numa_node].clone();
        self.attribute(&directory, "vendor", format!("{:#06x}", ids.vendor));
        self.attribute(&directory, "device", format!("{:#06x}", ids.device));
        self.attribute(&directory, "class", format!("{:#06x}00", ids.class as u16));
        self.attribute(&directory, "numa_node", bridge.numa_node);
        self.attribute(&directory, "local_cpulist", cpus);
        self.link(&format!("/sys/bus/pci/devices/{address}"), &directory);
        Slot {
            address,
            directory,
            numa_node: bridge.numa_node,
        }
    }

    /// Adds a root port on `root_bus` with a switch below it. The functions go below the switch, on
    /// the buses from `root_bus + 3`.
    pub fn switch(&mut self, root_bus: u8, numa_node: usize, functions: &[PciIds]) -> Vec<Slot> {
        let root_port = self.on_root_bus(address(root_bus, 1), numa_node, BRIDGE);
        let upstream = self.below(&root_port, address(root_bus + 1, 0), BRIDGE);

        let mut slots = Vec::new();
        for (port, &ids) in (0..).zip(functions) {
            let downstream = self.below(&upstream, address(root_bus + 2, port), BRIDGE);
            let slot = self.below(&downstream, address(root_bus + 3 + port, 0), ids);
            for end in [&root_port, &upstream, &downstream, &slot] {
                self.train_link(end);
            }
            self.open_to_peers(&downstream);
            slots.push(slot);
        }
        slots
    }

    /// Adds a function below a root port that has a PCI domain to itself, as on Grace.
    pub fn in_domain(&mut self, domain: u32, numa_node: usize, ids: PciIds) -> Slot {
        let port_address = PciAddress {
            domain,
            ..address(0, 0)
        };
        let root_port = self.on_root_bus(port_address, numa_node, BRIDGE);
        self.below(
            &root_port,
            PciAddress {
                bus: 1,
                ..port_address
            },
            ids,
        )
    }

    /// Gives a NIC a read request size of 4096 bytes.
    pub fn tune_nic(&mut self, nic: &Slot) {
        let mut config = vec![0; 0x100];
        config[0x06] = 0x10;
        config[0x34] = 0x40;
        config[0x40..0x4a].copy_from_slice(&[0x10, 0, 2, 0, 0, 0, 0, 0, 0, 0x50]);
        let file = format!("{}/config", nic.directory);
        self.tree.insert(&file, Item::File(config));
    }

    /// Gives a switch's port Access Control Services that are turned off.
    fn open_to_peers(&mut self, port: &Slot) {
        let mut config = vec![0; 0x100];
        config.extend([0x0d, 0, 1, 0, 0x5f, 0, 0, 0]);
        let file = format!("{}/config", port.directory);
        self.tree.insert(&file, Item::File(config));
    }

    /// Gives one end of a PCIe link its full width and speed.
    fn train_link(&mut self, end: &Slot) {
        self.attribute(&end.directory, "current_link_width", 16);
        self.attribute(&end.directory, "current_link_speed", "32.0 GT/s PCIe");
        self.attribute(&end.directory, "max_link_width", 16);
        self.attribute(&end.directory, "max_link_speed", "32.0 GT/s PCIe");
    }

    pub fn bind(&mut self, slot: &Slot, driver: &str) {
        let driver = format!("/sys/bus/pci/drivers/{driver}");
        self.link(&format!("{}/driver", slot.directory), &driver);
        self.link(&format!("{driver}/{}", slot.address), &slot.directory);
    }

    pub fn module(&mut self, name: &str, version: &str) {
        self.file(&format!("/sys/module/{name}/version"), version);
    }

    /// Adds a network interface that is up, and returns its directory.
    pub fn netdev(&mut self, name: &str, slot: &Slot) -> String {
        let directory = self.class_device("net", name, Some(&slot.directory));
        self.attribute(&directory, "dev_port", 0);
        self.attribute(&directory, "operstate", "up");
        directory
    }

    /// Adds a DRM card, and its render node if it has one.
    pub fn drm(&mut self, parent: &str, card: usize, render: Option<usize>) {
        if let Some(render) = render {
            self.class_device("drm", &format!("renderD{render}"), Some(parent));
            self.device_file(&format!("dri/renderD{render}"));
        }
        self.class_device("drm", &format!("card{card}"), Some(parent));
        self.device_file(&format!("dri/card{card}"));
    }

    /// Adds the display of a management controller, which is no GPU.
    pub fn bmc(&mut self) {
        let slot = self.on_root_bus(address(0x02, 0), 0, BMC_DISPLAY);
        self.bind(&slot, "ast");
        self.drm(&slot.directory, 0, None);
    }
}
