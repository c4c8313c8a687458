//! The three `bpf` calls that put a device program on a cgroup. Each struct has the leading fields
//! of one member of `union bpf_attr`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use crate::confine::program::Instruction;

const PROG_LOAD: libc::c_int = 5;
const LINK_CREATE: libc::c_int = 28;
const LINK_UPDATE: libc::c_int = 29;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;

#[repr(C)]
struct ProgramLoad {
    program_type: u32,
    instruction_count: u32,
    instructions: u64,
    licence: u64,
    /// The verifier's log, the kernel's version and the flags, which all stay zero.
    unused: [u32; 6],
    name: [u8; 16],
}

#[repr(C)]
struct LinkCreate {
    program: RawFd,
    cgroup: RawFd,
    attach_type: u32,
}

#[repr(C)]
struct LinkUpdate {
    link: RawFd,
    new_program: RawFd,
    flags: u32,
}

/// # Safety
///
/// `attributes` must be what `command` expects, with no padding, and any pointer in it must be
/// valid.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<RawFd> {
    // SAFETY: The kernel reads `size_of::<T>()` bytes, and the caller vouches for what they say.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            std::ptr::from_ref(attributes),
            size_of::<T>(),
        )
    };
    match RawFd::try_from(result) {
        Ok(result) if result >= 0 => Ok(result),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn load(program: &[Instruction]) -> io::Result<OwnedFd> {
    let attributes = ProgramLoad {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        instruction_count: program.len().try_into().map_err(io::Error::other)?,
        instructions: program.as_ptr().expose_provenance() as u64,
        licence: c"Apache-2.0".as_ptr().expose_provenance() as u64,
        unused: [0; 6],
        name: *b"devagent_leases\0",
    };
    // SAFETY: Both pointers outlive the call, which returns a new descriptor that nothing else
    // owns.
    unsafe { bpf(PROG_LOAD, &attributes).map(|program| OwnedFd::from_raw_fd(program)) }
}

/// Returns a link. The program is in force until the last copy of the link is closed.
pub(super) fn attach(program: BorrowedFd<'_>, cgroup: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let attributes = LinkCreate {
        program: program.as_raw_fd(),
        cgroup: cgroup.as_raw_fd(),
        attach_type: ATTACH_CGROUP_DEVICE,
    };
    // SAFETY: The attributes hold no pointer, and the call returns a new descriptor that nothing
    // else owns.
    unsafe { bpf(LINK_CREATE, &attributes).map(|link| OwnedFd::from_raw_fd(link)) }
}

/// Swaps a link's program in one step.
pub(super) fn replace(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    let attributes = LinkUpdate {
        link: link.as_raw_fd(),
        new_program: program.as_raw_fd(),
        flags: 0,
    };
    // SAFETY: The attributes hold no pointer.
    unsafe { bpf(LINK_UPDATE, &attributes) }?;
    Ok(())
}
