//! The call that every driver ioctl goes through.
#![allow(unsafe_code)]

use std::fs::OpenOptions;
use std::io;
use std::os::fd::AsRawFd;

use rustix::ioctl::Opcode;

use crate::root::{Entry, Root};

/// Opens a node and makes one call on it.
///
/// # Safety
///
/// `argument` must be the struct that `request` reads and writes, and any pointer in it must be
/// valid for the call.
pub(crate) unsafe fn call<T>(
    root: &Root,
    node: &Entry<'_>,
    mode: &OpenOptions,
    request: Opcode,
    argument: &mut T,
) -> io::Result<()> {
    let Some(path) = root.locate(node.path()) else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    let file = mode.open(path)?;

    // SAFETY: the descriptor is open, and the caller vouches for the argument.
    let status = unsafe {
        libc::ioctl(
            file.as_raw_fd(),
            request.into(),
            std::ptr::from_mut(argument),
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
