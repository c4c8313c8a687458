//! One PCI function, whose attributes are read when they are first needed.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use itertools::Itertools;

use crate::model::pci::{PciAddress, PciId};
use crate::root::{Entry, Root};

// A base class is the first byte of a class.
const MASS_STORAGE: u32 = 0x01;
const NETWORK: u32 = 0x02;
const BRIDGE: u32 = 0x06;
const PROCESSING_ACCELERATOR: u32 = 0x12;

const VGA: u32 = 0x0300;
/// The class that older InfiniBand cards have.
pub(crate) const INFINIBAND_BUS: u32 = 0x0c06;

#[derive(Clone)]
pub(crate) struct Function<'r> {
    pub address: PciAddress,
    pub directory: Entry<'r>,
    attributes: Rc<Attributes>,
    classes: Classes,
}

/// The classes that a scan has read. Each of its threads needs that of every function. The lock is
/// never held during a read, which may block.
#[derive(Clone, Default)]
pub(crate) struct Classes(Arc<Mutex<HashMap<PciAddress, u32>>>);

impl Classes {
    fn lock(&self) -> MutexGuard<'_, HashMap<PciAddress, u32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A function and its clones share these, so that each is read once at most.
#[derive(Default)]
struct Attributes {
    vendor: OnceCell<Option<u16>>,
    device: OnceCell<Option<u16>>,
    class: OnceCell<Option<u32>>,
    driver: OnceCell<Option<String>>,
    path: OnceCell<Option<String>>,
}

/// The directory of a function's attributes.
pub(crate) fn function_directory(root: &Root, address: PciAddress) -> Entry<'_> {
    root.sys(format_args!("bus/pci/devices/{address}"))
}

/// The function at `address`, and then the bridges above it.
pub(crate) fn path_to_root(address: PciAddress, pci_path: Option<&str>) -> Vec<PciAddress> {
    let mut path = vec![address];
    if let Some(pci_path) = pci_path {
        for part in pci_path.rsplit('/').skip(1) {
            let Ok(bridge) = part.parse() else {
                break;
            };
            path.push(bridge);
        }
    }
    path
}

impl<'r> Function<'r> {
    pub(super) fn new(root: &'r Root, address: PciAddress, classes: Classes) -> Self {
        Self {
            address,
            directory: function_directory(root, address),
            attributes: Rc::default(),
            classes,
        }
    }

    /// Spares a read where the driver implies the vendor.
    pub fn assume_vendor(&self, vendor: u16) {
        self.attributes.vendor.get_or_init(|| Some(vendor));
    }

    /// Spares a read where a driver has listed the function as its own.
    pub(super) fn assume_driver(&self, driver: &str) {
        self.attributes
            .driver
            .get_or_init(|| Some(driver.to_owned()));
    }

    /// Spares a read where the link to a device below this function has the function's whole path
    /// in it.
    pub(super) fn assume_path_from(&self, link: &str) {
        let name = self.directory.name();
        if let Some((above, _)) = link.rsplit_once(name)
            && let Some(bridges) = from_host_bridge(above)
        {
            self.attributes.path.get_or_init(|| Some(bridges + name));
        }
    }

    pub fn vendor(&self) -> Option<u16> {
        *self
            .attributes
            .vendor
            .get_or_init(|| self.directory.join("vendor").hex())
    }

    /// The second half of the PCI id. That alone rules out most cards, which spares a read of the
    /// vendor.
    pub fn product(&self) -> Option<u16> {
        *self
            .attributes
            .device
            .get_or_init(|| self.directory.join("device").hex())
    }

    pub fn id(&self) -> Option<PciId> {
        Some(PciId {
            vendor: self.vendor()?,
            device: self.product()?,
        })
    }

    /// The base class and the subclass, such as `0x0302`.
    pub fn class(&self) -> Option<u32> {
        *self.attributes.class.get_or_init(|| self.read_class())
    }

    fn read_class(&self) -> Option<u32> {
        if let Some(&class) = self.classes.lock().get(&self.address) {
            return Some(class);
        }

        // The file's last byte is the programming interface.
        let class = self.directory.join("class").hex::<u32>()? >> 8;
        self.classes.lock().insert(self.address, class);
        Some(class)
    }

    fn base_class(&self) -> Option<u32> {
        self.class().map(|class| class >> 8)
    }

    pub(super) fn is_network(&self) -> bool {
        self.base_class() == Some(NETWORK) || self.class() == Some(INFINIBAND_BUS)
    }

    pub(super) fn is_processing_accelerator(&self) -> bool {
        self.base_class() == Some(PROCESSING_ACCELERATOR)
    }

    pub(super) fn is_vga(&self) -> bool {
        self.class() == Some(VGA)
    }

    /// Most functions have one of three base classes that no accelerator has.
    pub(super) fn may_be_accelerator(&self) -> bool {
        !matches!(self.base_class(), Some(MASS_STORAGE | NETWORK | BRIDGE))
    }

    /// Whether this is an SR-IOV virtual function, as its host sees it. To a guest, one looks like
    /// any other function.
    pub fn is_virtual(&self) -> bool {
        self.directory.join("physfn").exists()
    }

    pub fn has_virtual_functions(&self) -> bool {
        let count = self.directory.join("sriov_numvfs").parse::<u32>();
        count.is_some_and(|count| count > 0)
    }

    pub fn driver(&self) -> Option<String> {
        let driver = self.attributes.driver.get_or_init(|| {
            let link = self.directory.join("driver").link()?;
            link.rsplit('/').next().map(str::to_owned)
        });
        driver.clone()
    }

    /// The path from the host bridge down to this function.
    pub(super) fn path(&self) -> Option<String> {
        let path = self
            .attributes
            .path
            .get_or_init(|| from_host_bridge(&self.directory.link()?));
        path.clone()
    }
}

/// The part of a link into `/sys/devices` that starts at the host bridge, such as
/// `pci0000:00/0000:00:01.0`.
fn from_host_bridge(link: &str) -> Option<String> {
    let path = link
        .split('/')
        .skip_while(|part| !is_host_bridge(part))
        .join("/");
    if path.is_empty() { None } else { Some(path) }
}

fn is_host_bridge(name: &str) -> bool {
    name.starts_with("pci") && name.contains(':')
}
