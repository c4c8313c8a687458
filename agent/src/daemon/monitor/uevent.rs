//! The netlink socket on which the kernel and udevd announce devices. It is read directly, so that
//! the binary needs no libudev.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

/// The kernel's messages have up to 2 KiB, and udevd's rules add properties to them.
const BUFFER_SIZE: usize = 16 << 10;
const KERNEL_PORT: u32 = 0;

/// A message of udevd starts with this name and magic number.
const UDEVD_PREFIX: &[u8] = b"libudev\0\xfe\xed\xca\xfe";
/// Where udevd's header has the offset of the properties, in the host's byte order.
const UDEVD_OFFSET_FIELD: usize = 16;

/// Who sends the events. Each has a multicast group of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sender {
    Kernel,
    /// It repeats each event of the kernel once its rules have run.
    Udevd,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Uevent {
    pub devpath: String,
    pub subsystem: String,
    /// The step that the recovery from a PCIe error has reached.
    pub error_event: Option<String>,
}

pub(super) struct UeventSocket {
    pub sender: Sender,
    socket: OwnedFd,
}

impl UeventSocket {
    pub fn open(sender: Sender) -> io::Result<Self> {
        let socket = rustix::net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            Some(netlink::KOBJECT_UEVENT),
        )?;
        let groups = match sender {
            Sender::Kernel => 1,
            Sender::Udevd => 2,
        };
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self { sender, socket })
    }

    /// The next event, or `None` if none is waiting. `Errno::NOBUFS` means that some were lost.
    pub fn receive(&self) -> Result<Option<Uevent>, Errno> {
        let mut buffer = [0; BUFFER_SIZE];
        loop {
            let (length, _, address) =
                match rustix::net::recvfrom(&self.socket, &mut buffer[..], RecvFlags::empty()) {
                    Ok(received) => received,
                    Err(Errno::AGAIN) => return Ok(None),
                    Err(Errno::INTR) => continue,
                    Err(error) => return Err(error),
                };

            // Sending here takes CAP_NET_ADMIN. Even so, only the kernel may speak as the kernel.
            let is_from_kernel = address.is_some_and(|address| {
                SocketAddrNetlink::try_from(address).is_ok_and(|from| from.pid() == KERNEL_PORT)
            });
            if self.sender == Sender::Kernel && !is_from_kernel {
                continue;
            }
            if let Some(event) = parse(self.sender, &buffer[..length]) {
                return Ok(Some(event));
            }
        }
    }
}

impl AsFd for UeventSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// After its header, a message has properties such as `SUBSYSTEM=pci`, each ended by a NUL. The
/// kernel's header is one such string, as in `add@/devices/pci0000:00`.
fn parse(sender: Sender, message: &[u8]) -> Option<Uevent> {
    let start = match sender {
        Sender::Kernel => memchr::memchr(0, message)?,
        Sender::Udevd if message.starts_with(UDEVD_PREFIX) => {
            let field = message.get(UDEVD_OFFSET_FIELD..)?.first_chunk()?;
            u32::from_ne_bytes(*field) as usize
        }
        Sender::Udevd => return None,
    };

    let mut event = Uevent::default();
    for property in String::from_utf8_lossy(message.get(start..)?).split('\0') {
        match property.split_once('=') {
            Some(("DEVPATH", value)) => event.devpath = value.to_owned(),
            Some(("SUBSYSTEM", value)) => event.subsystem = value.to_owned(),
            Some(("ERROR_EVENT", value)) => event.error_event = Some(value.to_owned()),
            _ => {}
        }
    }
    Some(event)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROPERTIES: &[u8] =
        b"ACTION=change\0DEVPATH=/devices/a\0SUBSYSTEM=pci\0ERROR_EVENT=BEGIN_RECOVERY\0";

    fn from_udevd(offset: u32) -> Vec<u8> {
        let sizes = [40_u32.to_ne_bytes(), offset.to_ne_bytes()].concat();
        [UDEVD_PREFIX, &sizes, &[0xff; 20], PROPERTIES].concat()
    }

    #[test]
    fn the_kernel_and_udevd_tell_the_same_behind_their_own_headers() {
        let expected = Some(Uevent {
            devpath: "/devices/a".to_owned(),
            subsystem: "pci".to_owned(),
            error_event: Some("BEGIN_RECOVERY".to_owned()),
        });
        let from_kernel = [b"change@/devices/a\0", PROPERTIES].concat();
        assert_eq!(parse(Sender::Kernel, &from_kernel), expected);
        assert_eq!(parse(Sender::Udevd, &from_udevd(40)), expected);
    }

    #[test]
    fn a_damaged_message_is_no_event() {
        assert_eq!(parse(Sender::Kernel, b"add@/devices/a"), None);
        for message in [PROPERTIES, &from_udevd(40)[..18], &from_udevd(u32::MAX)] {
            assert_eq!(parse(Sender::Udevd, message), None);
        }
    }
}
