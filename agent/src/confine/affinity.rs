//! Moves this process to some CPUs, and has it prefer their memory. Both settings survive an
//! `exec`.

use std::io;

use devagent_catalog::CpuList;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::base::process;

/// From `linux/mempolicy.h`.
const MPOL_PREFERRED: libc::c_int = 1;
/// From `linux/mempolicy.h`, since Linux 5.15.
const MPOL_PREFERRED_MANY: libc::c_int = 5;
/// No kernel has more NUMA nodes.
const MAX_NODES: usize = 1024;
const BITS_PER_WORD: usize = libc::c_ulong::BITS as usize;

/// Returns the CPUs that the process then has. Its cpuset may make them fewer than `cpus`.
pub fn run_on(cpus: &CpuList) -> io::Result<CpuList> {
    let mut set = CpuSet::new();
    for cpu in cpus.iter() {
        let cpu = cpu as usize;
        if cpu < CpuSet::MAX_CPU {
            set.set(cpu);
        }
    }

    sched_setaffinity(None, &set)?;
    Ok(process::affinity(std::process::id()).unwrap_or_else(|| cpus.clone()))
}

/// Prefers the memory of these NUMA nodes. Memory comes from other nodes once these are full.
///
/// Returns the nodes that are now preferred. An old kernel takes only the first.
pub fn prefer_memory(nodes: &[u32]) -> io::Result<&[u32]> {
    if nodes.is_empty() {
        return Err(io::Error::other(
            "no NUMA node with memory is known for its CPUs",
        ));
    }
    if nodes.len() > 1 {
        match set_policy(MPOL_PREFERRED_MANY, nodes) {
            Ok(()) => return Ok(nodes),
            Err(error) => tracing::debug!("cannot prefer several NUMA nodes: {error}"),
        }
    }

    let first = &nodes[..1];
    set_policy(MPOL_PREFERRED, first)?;
    Ok(first)
}

fn set_policy(mode: libc::c_int, nodes: &[u32]) -> io::Result<()> {
    let mut mask: [libc::c_ulong; MAX_NODES / BITS_PER_WORD] = [0; _];
    for &node in nodes {
        let node = node as usize;
        if node < MAX_NODES {
            mask[node / BITS_PER_WORD] |= 1 << (node % BITS_PER_WORD);
        }
    }

    #[allow(unsafe_code)]
    // SAFETY: The kernel reads one bit fewer than the count that it is given, which is the whole of
    // `mask`.
    let result =
        unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), MAX_NODES + 1) };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
