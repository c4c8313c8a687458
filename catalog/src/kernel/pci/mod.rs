//! The PCI bus: `/sys/bus/pci` (`Documentation/ABI/testing/sysfs-bus-pci`).

pub(crate) mod aer;
pub(crate) mod capabilities;
mod function;
pub(crate) mod presence;
pub(crate) mod recovery;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};

pub(crate) use self::function::{
    Classes, Function, INFINIBAND_BUS, function_directory, path_to_root,
};
use crate::kernel::numa;
use crate::kernel::pci_names::PciNames;
use crate::model::cpu_list::CpuList;
use crate::model::device::Device;
use crate::model::family::{FamilySpec, Vendor};
use crate::model::form::DeviceForm;
use crate::model::health::Health;
use crate::model::nic::{Fabric, Nic, NicForm};
use crate::model::pci::{PciAddress, PciId};
use crate::root::{Entry, Root};
use crate::text;

/// The driver of most bridges. One listing of its functions spares a read of each one's class.
const BRIDGE_DRIVER: &str = "pcieport";

/// The bus as one scan sees it. What has been read is kept, so that nothing is read twice.
pub(crate) struct Bus<'r> {
    root: &'r Root,
    /// The drivers that bind only NICs.
    nic_drivers: Vec<&'static str>,
    /// The functions that are bound to one of `nic_drivers`, each with its driver.
    bound_nics: OnceCell<BTreeMap<PciAddress, &'static str>>,
    /// The functions whose driver does not rule out that they are accelerators.
    candidates: OnceCell<BTreeSet<PciAddress>>,
    functions: RefCell<HashMap<PciAddress, Function<'r>>>,
    classes: Classes,
    driver_versions: RefCell<HashMap<String, Option<String>>>,
    /// The CPUs that are local to the NICs of each NUMA node.
    nic_cpus: RefCell<HashMap<u32, CpuList>>,
    names: OnceCell<PciNames>,
}

impl<'r> Bus<'r> {
    pub fn new(root: &'r Root, nic_drivers: Vec<&'static str>, classes: Classes) -> Self {
        Self {
            root,
            nic_drivers,
            bound_nics: OnceCell::new(),
            candidates: OnceCell::new(),
            functions: RefCell::default(),
            classes,
            driver_versions: RefCell::default(),
            nic_cpus: RefCell::default(),
            names: OnceCell::new(),
        }
    }

    /// The functions that a folder below `/sys/bus/pci` lists.
    fn addresses_in(&self, folder: &str) -> BTreeSet<PciAddress> {
        let entries = self
            .root
            .sys(format_args!("bus/pci/{folder}"))
            .list_unsorted();
        entries
            .iter()
            .filter_map(|entry| entry.name().parse().ok())
            .collect()
    }

    fn bound_to(&self, driver: &str) -> BTreeSet<PciAddress> {
        self.addresses_in(&format!("drivers/{driver}"))
    }

    fn bound_nics(&self) -> &BTreeMap<PciAddress, &'static str> {
        self.bound_nics.get_or_init(|| {
            let mut nics = BTreeMap::new();
            for &driver in &self.nic_drivers {
                for address in self.bound_to(driver) {
                    nics.insert(address, driver);
                }
            }
            nics
        })
    }

    fn candidates(&self) -> &BTreeSet<PciAddress> {
        self.candidates.get_or_init(|| {
            let bridges = self.bound_to(BRIDGE_DRIVER);
            let mut candidates = self.addresses_in("devices");
            candidates.retain(|address| {
                !bridges.contains(address) && !self.bound_nics().contains_key(address)
            });
            candidates
        })
    }

    /// The network functions that are `wanted` and not among the `known` devices, in address order.
    /// Virtual functions are left out, since one with no RDMA device is usually a virtual
    /// machine's.
    pub fn network_functions(
        &self,
        known: &[Device],
        wanted: impl Fn(&Function<'r>) -> bool,
    ) -> Vec<Function<'r>> {
        let mut addresses: BTreeSet<PciAddress> = self.bound_nics().keys().copied().collect();
        for &address in self.candidates() {
            if self.function(address).is_network() {
                addresses.insert(address);
            }
        }
        for address in known.iter().filter_map(|device| device.pci) {
            addresses.remove(&address);
        }

        addresses
            .into_iter()
            .map(|address| self.function(address))
            .filter(|function| wanted(function) && !function.is_virtual())
            .collect()
    }

    /// The functions whose class says that they are accelerators, in address order.
    pub fn processing_accelerators(&self) -> Vec<Function<'r>> {
        self.candidates()
            .iter()
            .map(|&address| self.function(address))
            .filter(Function::is_processing_accelerator)
            .collect()
    }

    /// The functions of this class that are neither a PCIe port nor a NIC, in address order.
    pub fn of_class(&self, class: u32) -> Vec<Function<'r>> {
        self.candidates()
            .iter()
            .map(|&address| self.function(address))
            .filter(|function| function.class() == Some(class))
            .collect()
    }

    /// A NIC for which no driver has made an RDMA device. It has no other name than its address.
    pub fn undriven_nic(
        &self,
        spec: &FamilySpec,
        function: &Function<'_>,
        fabric: Fabric,
    ) -> Device {
        let mut device = self.device(spec, function);
        device.name = function.address.to_string();
        device.nic = Some(Nic::new(Some(fabric), NicForm::Physical, Vec::new()));
        device
    }

    pub fn function(&self, address: PciAddress) -> Function<'r> {
        self.functions
            .borrow_mut()
            .entry(address)
            .or_insert_with(|| Function::new(self.root, address, self.classes.clone()))
            .clone()
    }

    /// Whether there is a function at `address` whose driver does not rule out an accelerator.
    pub fn has(&self, address: PciAddress) -> bool {
        self.candidates().contains(&address)
    }

    /// The accelerators of `vendor` that are `wanted`, in address order. Those bound to one of
    /// `drivers` count whatever their ids say, so that a garbled id does not hide a device.
    pub fn find(
        &self,
        vendor: u16,
        drivers: &[&str],
        wanted: impl Fn(&Function<'r>) -> bool,
    ) -> Vec<Function<'r>> {
        let mut bound = BTreeSet::new();
        for driver in drivers {
            bound.extend(self.bound_to(driver));
        }

        let mut found = Vec::new();
        for &address in self.candidates() {
            let function = self.function(address);
            if bound.contains(&address)
                || (function.may_be_accelerator()
                    && function.vendor() == Some(vendor)
                    && wanted(&function))
            {
                found.push(function);
            }
        }
        found
    }

    /// The nearest function above a class device. A class device that is made in software has none.
    pub fn above(&self, class_device: &Entry<'_>) -> Option<Function<'r>> {
        if let Some(link) = class_device.link()
            && let Some(address) = last_address(&link)
        {
            let function = self.function(address);
            function.assume_path_from(&link);
            if let Some(driver) = self.bound_nics().get(&address) {
                function.assume_driver(driver);
            }
            return Some(function);
        }

        let link = class_device.join("device").link()?;
        Some(self.function(last_address(&link)?))
    }

    /// A device at `function`, identified by its address.
    pub fn device(&self, spec: &FamilySpec, function: &Function<'_>) -> Device {
        let mut device = Device::new(spec, function.address);
        self.locate(&mut device, function);
        device
    }

    /// A GPU at `function`. A virtual function is set aside.
    pub fn gpu(&self, spec: &FamilySpec, function: &Function<'_>) -> Device {
        let mut gpu = self.device(spec, function);
        gpu.drives_screens = function.is_vga();
        if function.is_virtual() {
            gpu.name = function.address.to_string();
            gpu.set_aside(
                DeviceForm::VirtualFunction,
                "it is a virtual function, for a virtual machine",
            );
        }
        gpu
    }

    /// Fills in what a device's PCI function says.
    pub fn locate(&self, device: &mut Device, function: &Function<'_>) {
        device.pci = Some(function.address);
        device.pci_id = function.id();
        if device.vendor.is_none() {
            device.vendor = function.vendor().and_then(Vendor::from_pci);
        }
        device.pci_path = function.path();

        // The kernel writes -1 for an unknown node, which does not parse.
        device.numa_node = function.directory.join("numa_node").parse();
        device.cpus = match device.numa_node {
            Some(node) if device.is_nic() => self.local_cpus_of_nic(function, node),
            node => self.local_cpus(function, node),
        };

        device.driver = function.driver();
        device.driver_version = device
            .driver
            .as_deref()
            .and_then(|driver| self.version(driver));
    }

    fn local_cpus(&self, function: &Function<'_>, numa_node: Option<u32>) -> Option<CpuList> {
        if let Some(cpus) = function.directory.join("local_cpulist").parse() {
            return Some(cpus);
        }
        numa::nearest_cpus(self.root, numa_node?)
    }

    /// The kernel derives a function's CPUs from its NUMA node. NICs are many, so those of one node
    /// share one reading.
    fn local_cpus_of_nic(&self, function: &Function<'_>, numa_node: u32) -> Option<CpuList> {
        if let Some(cpus) = self.nic_cpus.borrow().get(&numa_node) {
            return Some(cpus.clone());
        }

        let cpus = self.local_cpus(function, Some(numa_node))?;
        self.nic_cpus.borrow_mut().insert(numa_node, cpus.clone());
        Some(cpus)
    }

    /// The name in the system's `pci.ids`, which is read only if a name is needed.
    pub fn name(&self, id: PciId) -> Option<String> {
        self.names().find(id)
    }

    pub fn names(&self) -> &PciNames {
        self.names.get_or_init(|| PciNames::read(self.root))
    }

    /// The version of a driver's module. Most drivers that ship with the kernel have none.
    pub fn version(&self, driver: &str) -> Option<String> {
        self.driver_versions
            .borrow_mut()
            .entry(driver.to_owned())
            .or_insert_with(|| read_version(self.root, driver))
            .clone()
    }
}

fn read_version(root: &Root, driver: &str) -> Option<String> {
    let file = root.sys(format_args!("bus/pci/drivers/{driver}/module/version"));
    if let Some(version) = file.text() {
        return Some(version);
    }

    let module = driver.replace('-', "_");
    root.sys(format_args!("module/{module}/version")).text()
}

/// The last part of a link that is a PCI address.
fn last_address(link: &str) -> Option<PciAddress> {
    link.rsplit('/').find_map(|part| part.parse().ok())
}

/// Why a known device has none of the files that one of `drivers` would make.
pub(crate) fn health_without_driver(device: &Device, drivers: &[&str]) -> Health {
    let wanted = text::listed(drivers, "or");
    let clears = format!("{wanted} is bound to it");

    let Some(driver) = &device.driver else {
        return Health::incomplete(format!("no driver is bound; it needs {wanted}"), clears);
    };
    if device.is_passed_through() {
        return Health::incomplete(format!("bound to {driver}, for a virtual machine"), clears);
    }
    if !drivers.iter().any(|name| driver.starts_with(name)) {
        return Health::incomplete(format!("bound to {driver}; it needs {wanted}"), clears);
    }
    Health::incomplete(
        format!("{driver} is bound but has not set it up"),
        "the driver has set it up",
    )
}
