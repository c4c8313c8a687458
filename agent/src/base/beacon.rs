//! Shows that an agent is running even when its socket has been deleted. A command that took the
//! agent for absent would keep leases by itself, and grant the agent's devices again. The beacon is
//! an abstract socket, which has no file to delete.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{self, Path};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use crate::base::{digest, process};

/// Binds the beacon of the agent at `socket`. A connection to the beacon means that some command
/// has not found the socket.
pub fn bind(socket: &Path) -> io::Result<UnixListener> {
    let address = SocketAddr::from_abstract_name(abstract_name(socket)?)?;
    UnixListener::bind_addr(&address)
}

/// Whether commands must go through an agent at this socket. A socket in a folder that cannot be
/// read counts as present.
pub fn has_agent(socket: &Path) -> bool {
    socket.try_exists().unwrap_or(true) || has_trusted_beacon(socket)
}

/// Anyone can take an abstract name, so only root's beacon and this user's own count.
fn has_trusted_beacon(socket: &Path) -> bool {
    beacon_owner(socket).is_ok_and(|uid| uid == 0 || uid == process::own_uid())
}

/// The uid that has bound the beacon. It fails if there is no beacon.
fn beacon_owner(socket: &Path) -> io::Result<u32> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let probe = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    let address = SocketAddrUnix::new_abstract_name(abstract_name(socket)?.as_bytes())?;
    net::connect(&probe, &address)?;
    Ok(sockopt::socket_peercred(&probe)?.uid.as_raw())
}

fn abstract_name(socket: &Path) -> io::Result<String> {
    let path = path::absolute(socket)?;
    Ok(format!("devagent {}", digest::of(&path.to_string_lossy())))
}
