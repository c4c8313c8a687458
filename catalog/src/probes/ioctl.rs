//! The two driver ioctls. Neither claims nor resets a device.
#![allow(unsafe_code)]

use std::fs::OpenOptions;
use std::io;
use std::os::fd::AsRawFd;

use rustix::ioctl::{Opcode, opcode};

use super::HabanaFacts;
use crate::root::{Entry, invalid};
use crate::{PciAddress, Root};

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

/// `struct hl_info_args` of `habanalabs.h`.
#[repr(C)]
struct HabanaInfoArgs {
    return_pointer: u64,
    return_size: u32,
    op: u32,
    unused: [u32; 2],
}

const HABANA_INFO_LEGACY: Opcode = opcode::read_write::<HabanaInfoArgs>(b'H', 0x01);
/// The first of the driver's own DRM commands.
const HABANA_INFO_ACCEL: Opcode = opcode::read_write::<HabanaInfoArgs>(b'd', 0x40);
const HABANA_INFO_HW_IP: u32 = 0;

// Offsets in `struct hl_info_hw_ip_info`. The driver fills no more than the size that it is given.
const DRAM_SIZE: usize = 16;
const MODULE_ID: usize = 36;
const CARD_NAME: usize = 200;
const REPLY_SIZE: u32 = 216;

/// Opens a node and makes one call on it.
///
/// # Safety
///
/// `argument` must be the struct that `request` reads and writes, and any pointer in it must be valid for the call.
unsafe fn call<T>(
    root: &Root,
    node: &Entry<'_>,
    mode: &OpenOptions,
    request: Opcode,
    argument: &mut T,
) -> io::Result<()> {
    let file = mode.open(root.locate(node.path()).ok_or(io::ErrorKind::Unsupported)?)?;
    // SAFETY: the descriptor is open, and the caller vouches for the argument.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), request.into(), std::ptr::from_mut(argument)) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub(super) fn neuron_address(root: &Root, node: &Entry<'_>, index: u32) -> io::Result<PciAddress> {
    let address = node.watched(|| {
        let mut bdf = NeuronBdf { index, ..NeuronBdf::default() };
        // Write-only is the driver's side door. Any other mode attaches this process and waits out resets.
        // SAFETY: `NeuronBdf` has the layout that this request reads and writes, and holds no pointer.
        unsafe { call(root, node, OpenOptions::new().write(true), NEURON_DEVICE_BDF_EXT, &mut bdf) }?;
        Ok(format!("{:x}:{:x}:{:x}.{:x}", bdf.domain, bdf.bus, bdf.slot, bdf.function).into_bytes())
    })?;
    String::from_utf8_lossy(&address).parse().map_err(|_| invalid("the answer is not a PCI address"))
}

/// Asks a control node. The card's main node must never be opened: it has one opener, and Gaudi 2 resets on close.
pub(super) fn habana_info(root: &Root, control_node: &Entry<'_>) -> io::Result<HabanaFacts> {
    let reply = control_node.watched(|| {
        let ask = |request: Opcode| {
            let mut reply = vec![0_u8; REPLY_SIZE as usize];
            let return_pointer = reply.as_mut_ptr().expose_provenance() as u64;
            let mut args =
                HabanaInfoArgs { return_pointer, return_size: REPLY_SIZE, op: HABANA_INFO_HW_IP, unused: [0; 2] };
            // SAFETY: `HabanaInfoArgs` has the layout that both requests take, and points at `return_size` bytes that
            // outlive the call.
            unsafe { call(root, control_node, OpenOptions::new().read(true), request, &mut args) }.map(|()| reply)
        };
        // Early accel drivers kept the old number, so the node's name does not tell which one works.
        match ask(HABANA_INFO_ACCEL) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTTY | libc::EINVAL)) => ask(HABANA_INFO_LEGACY),
            result => result,
        }
    })?;
    Ok(habana_facts(&reply))
}

fn habana_facts(reply: &[u8]) -> HabanaFacts {
    fn bytes<const N: usize>(reply: &[u8], at: usize) -> Option<[u8; N]> {
        reply.get(at..)?.first_chunk().copied()
    }
    let name = bytes::<16>(reply, CARD_NAME).unwrap_or_default();
    let name = String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default());
    HabanaFacts {
        card_name: Some(name.trim().to_owned()).filter(|name| !name.is_empty()),
        memory_bytes: bytes(reply, DRAM_SIZE).map(u64::from_ne_bytes).filter(|&size| size > 0),
        module_id: bytes(reply, MODULE_ID).map(u32::from_ne_bytes),
    }
}

#[cfg(test)]
mod tests;
