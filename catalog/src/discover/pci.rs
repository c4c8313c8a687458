//! PCI functions: `/sys/bus/pci` (`Documentation/ABI/testing/sysfs-bus-pci`).

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;

use crate::root::Entry;
use crate::{CpuList, Device, Family, Health, PciAddress, PciId, Root, Vendor};

pub(crate) struct Bus<'r> {
    root: &'r Root,
    /// The vendor id is all that is read of a function that no family asks for.
    vendors: BTreeMap<PciAddress, Option<u16>>,
    versions: RefCell<HashMap<String, Option<String>>>,
}

pub(crate) struct Function<'r> {
    pub address: PciAddress,
    pub directory: Entry<'r>,
    vendor: Option<u16>,
}

impl<'r> Bus<'r> {
    pub fn read(root: &'r Root) -> Self {
        let vendor = |entry: Entry<'_>| Some((entry.name().parse().ok()?, entry.join("vendor").hex()));
        Self {
            root,
            vendors: root.sys("bus/pci/devices").list().into_iter().filter_map(vendor).collect(),
            versions: RefCell::default(),
        }
    }

    pub fn function(&self, address: PciAddress) -> Function<'r> {
        let directory = self.root.sys(format_args!("bus/pci/devices/{address}"));
        Function { address, directory, vendor: self.vendors.get(&address).copied().flatten() }
    }

    pub fn has(&self, address: PciAddress) -> bool {
        self.vendors.contains_key(&address)
    }

    /// The functions of `vendor` that are `wanted`, in address order. Those bound to one of `drivers` count whatever
    /// their ids say, so that a garbled id does not hide a device.
    pub fn find(&self, vendor: u16, drivers: &[&str], wanted: impl Fn(&Function<'r>) -> bool) -> Vec<Function<'r>> {
        let bound = drivers.iter().flat_map(|driver| self.root.sys(format_args!("bus/pci/drivers/{driver}")).list());
        let bound: BTreeSet<PciAddress> = bound.filter_map(|entry| entry.name().parse().ok()).collect();
        let candidates = self.vendors.iter().filter(|(address, id)| **id == Some(vendor) || bound.contains(address));
        candidates
            .map(|(&address, _)| self.function(address))
            .filter(|f| bound.contains(&f.address) || wanted(f))
            .collect()
    }

    /// The nearest function above a class device, if it is not a virtual one.
    pub fn above(&self, class_device: &Entry<'_>) -> Option<Function<'r>> {
        let last_address = |link: String| link.rsplit('/').find_map(|part| part.parse().ok());
        let address = class_device
            .link()
            .and_then(last_address)
            .or_else(|| class_device.join("device").link().and_then(last_address));
        address.map(|address| self.function(address))
    }

    /// A device at `function`, identified by its address.
    pub fn device(&self, family: Family, function: &Function<'_>) -> Device {
        let mut device = Device::new(family, function.address);
        self.locate(&mut device, function);
        device
    }

    /// Fills in what a device's PCI function says.
    pub fn locate(&self, device: &mut Device, function: &Function<'_>) {
        let directory = &function.directory;
        device.pci = Some(function.address);
        device.pci_id = function.id();
        device.vendor = device.vendor.or(function.vendor.and_then(Vendor::from_pci));
        device.pci_path = directory
            .link()
            .map(|link| link.split('/').skip_while(|part| !(part.starts_with("pci") && part.contains(':'))).join("/"));
        device.pci_path.take_if(|path| path.is_empty());
        // -1, the kernel's "unknown", does not parse.
        device.numa_node = directory.join("numa_node").parse();
        device.cpus = directory.join("local_cpulist").parse::<CpuList>();
        device.driver = function.driver();
        device.driver_version = device.driver.as_deref().and_then(|driver| self.version(driver));
    }

    /// The version of a driver's module. Most drivers that ship with the kernel have none.
    pub fn version(&self, driver: &str) -> Option<String> {
        let read = || {
            let module = self.root.sys(format_args!("bus/pci/drivers/{driver}/module/version"));
            module.text().or_else(|| self.root.sys(format_args!("module/{}/version", driver.replace('-', "_"))).text())
        };
        self.versions.borrow_mut().entry(driver.to_owned()).or_insert_with(read).clone()
    }
}

impl Function<'_> {
    pub fn id(&self) -> Option<PciId> {
        Some(PciId { vendor: self.vendor?, device: self.directory.join("device").hex()? })
    }

    /// Class and subclass: `0x0302`.
    pub fn class(&self) -> Option<u32> {
        self.directory.join("class").hex::<u32>().map(|class| class >> 8)
    }

    pub fn driver(&self) -> Option<String> {
        Some(self.directory.join("driver").link()?.rsplit('/').next()?.to_owned())
    }
}

/// Why a known accelerator has none of the files that the driver `wanted` makes.
pub(crate) fn unclaimed(device: &Device, wanted: &str) -> Health {
    let bound = format!("the {wanted} driver is bound to it");
    match device.driver.as_deref() {
        None => Health::incomplete(format!("no driver is bound; it needs {wanted}"), bound),
        Some(driver) if driver.contains("vfio") => {
            Health::incomplete(format!("bound to {driver}, for a virtual machine"), bound)
        }
        Some(driver) if wanted.split(" or ").all(|wanted| !driver.starts_with(wanted)) => {
            Health::incomplete(format!("bound to {driver}; it needs {wanted}"), bound)
        }
        Some(driver) => {
            Health::incomplete(format!("{driver} is bound but has not set it up"), "the driver has set it up")
        }
    }
}

/// The trained and the best speed and width of a device's PCIe link.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PcieLink {
    pub width: u32,
    pub max_width: u32,
    pub speed_gts: f64,
    pub max_speed_gts: f64,
}

/// Reads a device's link. Each read wakes a sleeping device, so this is not part of a scan.
pub fn pcie_link(root: &Root, device: &Device) -> Option<PcieLink> {
    let address = device.pci?;
    root.guarded(move |root| {
        let directory = root.sys(format_args!("bus/pci/devices/{address}"));
        // `16.0 GT/s PCIe`. A virtual function has width 0 and speed `Unknown`.
        let speed = |name: &str| directory.join(name).text()?.split(' ').next()?.parse().ok();
        let width = |name: &str| directory.join(name).parse::<u32>().filter(|width| (1..=32).contains(width));
        Some(PcieLink {
            width: width("current_link_width")?,
            max_width: width("max_link_width")?,
            speed_gts: speed("current_link_speed")?,
            max_speed_gts: speed("max_link_speed")?,
        })
    })
}
