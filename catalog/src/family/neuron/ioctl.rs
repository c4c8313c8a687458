//! The ioctl that gives a device's PCI address. It neither claims nor resets the device.
#![allow(unsafe_code)]

use std::fs::OpenOptions;
use std::io;

use rustix::ioctl::{Opcode, opcode};
use serde::{Deserialize, Serialize};

use crate::kernel::ioctl::call;
use crate::model::pci::PciAddress;
use crate::root::shape::invalid;
use crate::root::{Entry, Root};

/// This ioctl's section of `probes.json`, in which answers are keyed by device name.
pub(crate) const SECTION: &str = "neuron";

/// `struct neuron_ioctl_device_bdf_ext` of `neuron_ioctl.h`.
#[repr(C)]
#[derive(Default)]
struct NeuronBdf {
    index: u32,
    domain: u32,
    bus: u32,
    slot: u8,
    function: u8,
}

/// `NEURON_IOCTL_DEVICE_BDF_EXT`. The header sizes it by a pointer to the struct.
const NEURON_DEVICE_BDF_EXT: Opcode = opcode::read::<*const NeuronBdf>(b'N', 106);

/// Asks the driver for the PCI address of the device with this `index`.
pub(super) fn read_facts(root: &Root, node: &Entry<'_>, index: u32) -> io::Result<NeuronFacts> {
    let address = node.watched(|| query_address(root, node, index).map(String::into_bytes))?;
    match String::from_utf8_lossy(&address).parse() {
        Ok(pci) => Ok(NeuronFacts { pci }),
        Err(_) => Err(invalid("the answer is not a PCI address")),
    }
}

fn query_address(root: &Root, node: &Entry<'_>, index: u32) -> io::Result<String> {
    let mut bdf = NeuronBdf {
        index,
        ..NeuronBdf::default()
    };
    // The driver treats a write-only open as one that only makes queries. Any other mode attaches
    // this process to the device, and waits for a reset to end.
    let mut mode = OpenOptions::new();
    mode.write(true);

    // SAFETY: `NeuronBdf` has the layout that this request reads and writes, and holds no pointer.
    unsafe { call(root, node, &mode, NEURON_DEVICE_BDF_EXT, &mut bdf) }?;
    Ok(format!(
        "{:x}:{:x}:{:x}.{:x}",
        bdf.domain, bdf.bus, bdf.slot, bdf.function
    ))
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NeuronFacts {
    pub pci: PciAddress,
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// The figures of `neuron_ioctl.h` (driver 2.24), which distributions do not ship.
    #[test]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn requests_have_the_drivers_numbers() {
        assert_eq!(NEURON_DEVICE_BDF_EXT, 0x8008_4e6a);
        let offsets = [
            offset_of!(NeuronBdf, domain),
            offset_of!(NeuronBdf, bus),
            offset_of!(NeuronBdf, slot),
            offset_of!(NeuronBdf, function),
        ];
        assert_eq!(offsets, [4, 8, 12, 13]);
        assert_eq!(size_of::<NeuronBdf>(), 16);
    }

    #[test]
    fn a_node_of_another_driver_gives_an_error() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("node"), "").unwrap();
        let root = Root::open(folder.path()).unwrap();

        let error = read_facts(&root, &root.at("/node"), 0).unwrap_err();
        // qemu-user gives ENOSYS for a request that it does not know.
        assert!(matches!(
            error.raw_os_error(),
            Some(libc::ENOTTY | libc::ENOSYS)
        ));
    }
}
