//! Asks the switch at the other end of an InfiniBand cable who it is, through
//! `/dev/infiniband/umadN` (`Documentation/infiniband/user_mad.rst`).
//!
//! The packets are directed over one hop, so they need no subnet manager and reach nothing beyond
//! that switch.

use std::ffi::{CString, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::model::neighbour::Neighbour;
use crate::root::Root;

/// `IB_USER_MAD_REGISTER_AGENT`
const REGISTER_AGENT: u32 = 0xc01c_1b01;
/// The size of `ib_user_mad_hdr_old`. Every kernel takes that header, and ibsim takes no other. The
/// newer one adds only a P_Key, which these packets do not use.
const HEADER_BYTES: usize = 56;
const PACKET_BYTES: usize = 256;
const DATA_BYTES: usize = 64;

const DIRECTED_ROUTE_CLASS: u8 = 0x81;
const GET: u8 = 0x01;
const GET_RESPONSE: u8 = 0x81;
const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
/// The address of whatever is at the end of a directed route.
const PERMISSIVE_LID: [u8; 2] = [0xff, 0xff];
/// The top bit of a directed packet's status is its direction.
const STATUS_MASK: u16 = 0x7fff;

const TIMEOUT_MS: u32 = 1000;
const RETRIES: u32 = 2;
/// The kernel itself reports a timeout before this.
const POLL_TIMEOUT_MS: c_int = 5000;

/// The kernel's header, and then the packet.
type Record = [u8; HEADER_BYTES + PACKET_BYTES];
type Data = [u8; DATA_BYTES];

#[derive(Debug, thiserror::Error)]
pub enum SwitchError {
    #[error("it has no file in /sys/class/infiniband_mad")]
    NoFile,
    #[error("cannot use {path}: {cause}")]
    Unusable { path: String, cause: io::Error },
    #[error("the switch did not answer: {0}")]
    Unanswered(#[from] io::Error),
    #[error("the switch refused with the status {0:#x}")]
    Refused(u16),
    #[error("the switch's answer is garbled")]
    Garbled,
}

impl SwitchError {
    /// Whether a packet may have reached the switch.
    pub fn was_sent(&self) -> bool {
        !matches!(self, Self::NoFile | Self::Unusable { .. })
    }
}

/// Asks the neighbour of one port of an RDMA device. It takes up to 3 s if there is no answer.
pub fn ask_switch(root: &Root, device: &str, port: u32) -> Result<Neighbour, SwitchError> {
    let path = find_file(root, device, port).ok_or(SwitchError::NoFile)?;
    let (Some(located), Ok(port)) = (root.locate(&path), u8::try_from(port)) else {
        return Err(SwitchError::NoFile);
    };
    let file = UmadFile::open(&located).map_err(|cause| SwitchError::Unusable { path, cause })?;

    let info = file.get(NODE_INFO, port)?;
    let description = match file.get(NODE_DESCRIPTION, port) {
        Ok(description) => description,
        Err(error) => {
            tracing::debug!("the name of {device:?}'s switch is unknown: {error}");
            [0; DATA_BYTES]
        }
    };
    neighbour_of(&info, &description).ok_or(SwitchError::Garbled)
}

fn find_file(root: &Root, device: &str, port: u32) -> Option<String> {
    for (number, entry) in root.sys("class/infiniband_mad").numbered("umad") {
        if entry.join("ibdev").text().as_deref() == Some(device)
            && entry.join("port").parse() == Some(port)
        {
            return Some(
                root.dev(format_args!("infiniband/umad{number}"))
                    .into_path(),
            );
        }
    }
    None
}

/// A Get of one attribute, which leaves by the local `port`.
fn request(agent: u32, attribute: u16, port: u8) -> Record {
    let mut record = [0; HEADER_BYTES + PACKET_BYTES];
    let (header, packet) = record.split_at_mut(HEADER_BYTES);
    header[..4].copy_from_slice(&agent.to_ne_bytes());
    header[8..12].copy_from_slice(&TIMEOUT_MS.to_ne_bytes());
    header[12..16].copy_from_slice(&RETRIES.to_ne_bytes());
    header[28..30].copy_from_slice(&PERMISSIVE_LID);

    let (base_version, class_version, hops) = (1, 1, 1);
    packet[..4].copy_from_slice(&[base_version, DIRECTED_ROUTE_CLASS, class_version, GET]);
    packet[7] = hops;
    // The attribute also serves as the low end of the transaction's id.
    packet[14..16].copy_from_slice(&attribute.to_be_bytes());
    packet[16..18].copy_from_slice(&attribute.to_be_bytes());
    packet[32..34].copy_from_slice(&PERMISSIVE_LID);
    packet[34..36].copy_from_slice(&PERMISSIVE_LID);
    packet[129] = port;
    record
}

fn data_of(record: &Record, attribute: u16) -> Result<Data, SwitchError> {
    let (header, packet) = record.split_at(HEADER_BYTES);
    let errno = i32::from_ne_bytes([header[4], header[5], header[6], header[7]]);
    if errno != 0 {
        return Err(io::Error::from_raw_os_error(errno).into());
    }
    if packet[3] != GET_RESPONSE || packet[16..18] != attribute.to_be_bytes() {
        return Err(SwitchError::Garbled);
    }
    let status = u16::from_be_bytes([packet[4], packet[5]]) & STATUS_MASK;
    if status != 0 {
        return Err(SwitchError::Refused(status));
    }

    let mut data = [0; DATA_BYTES];
    data.copy_from_slice(&packet[64..64 + DATA_BYTES]);
    Ok(data)
}

/// NodeInfo has the node's GUID at 12, and at 36 the port by which the packet came in.
fn neighbour_of(info: &Data, description: &Data) -> Option<Neighbour> {
    let guid = u64::from_be_bytes(*info[12..].first_chunk()?);
    if guid == 0 {
        return None;
    }

    let name = String::from_utf8_lossy(description.split(|&byte| byte == 0).next()?);
    let port = info[36].to_string();
    Neighbour::new(&format!("{guid:#018x}"), Some(&name), Some(&port))
}

/// An open umad file with a registered agent. It uses the C library's own calls, since those are
/// the only ones that a fabric's simulator replaces.
struct UmadFile {
    descriptor: c_int,
    agent: u32,
}

/// `ib_user_mad_reg_req`
#[repr(C)]
#[derive(Default)]
struct Registration {
    id: u32,
    /// With no method, the agent gets only the answers to its own requests.
    methods: [u32; 4],
    queue_pair: u8,
    class: u8,
    class_version: u8,
    oui: [u8; 3],
    rmpp_version: u8,
}

#[allow(unsafe_code)]
impl UmadFile {
    fn open(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        let flags = libc::O_RDWR | libc::O_NONBLOCK | libc::O_CLOEXEC;
        // SAFETY: the path ends in a zero byte, and outlives the call.
        let descriptor = checked(unsafe { libc::open(path.as_ptr(), flags) })?;
        let mut file = Self {
            descriptor,
            agent: 0,
        };

        let mut registration = Registration {
            class: DIRECTED_ROUTE_CLASS,
            class_version: 1,
            ..Registration::default()
        };
        // SAFETY: the descriptor is open, and this is the struct that the request reads and writes.
        checked(unsafe { libc::ioctl(descriptor, REGISTER_AGENT.into(), &raw mut registration) })?;
        file.agent = registration.id;
        Ok(file)
    }

    fn get(&self, attribute: u16, port: u8) -> Result<Data, SwitchError> {
        let mut record = request(self.agent, attribute, port);
        // SAFETY: the descriptor is open, and the buffer has this length.
        checked(unsafe { libc::write(self.descriptor, record.as_ptr().cast(), record.len()) })?;
        self.wait()?;
        // SAFETY: as for the write.
        checked(unsafe { libc::read(self.descriptor, record.as_mut_ptr().cast(), record.len()) })?;
        data_of(&record, attribute)
    }

    fn wait(&self) -> io::Result<()> {
        let mut wanted = libc::pollfd {
            fd: self.descriptor,
            events: libc::POLLIN,
            revents: 0,
        };
        loop {
            // SAFETY: the pointer is to one `pollfd`.
            match checked(unsafe { libc::poll(&raw mut wanted, 1, POLL_TIMEOUT_MS) }) {
                Ok(0) => return Err(io::ErrorKind::TimedOut.into()),
                Ok(_) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl Drop for UmadFile {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        // SAFETY: nothing else closes the descriptor. Closing it also unregisters the agent.
        unsafe { libc::close(self.descriptor) };
    }
}

/// The result of a C call that fails with a negative number.
fn checked<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_registration_has_the_size_that_the_ioctl_names() {
        assert_eq!(
            size_of::<Registration>(),
            (REGISTER_AGENT >> 16 & 0xff) as usize
        );
    }

    #[test]
    fn only_a_good_response_to_the_request_is_taken() {
        let mut record = request(7, NODE_INFO, 1);
        assert!(matches!(
            data_of(&record, NODE_INFO),
            Err(SwitchError::Garbled)
        ));

        record[HEADER_BYTES + 3] = GET_RESPONSE;
        record[HEADER_BYTES + 4] = 0x80;
        assert!(data_of(&record, NODE_INFO).is_ok());
        assert!(matches!(
            data_of(&record, NODE_DESCRIPTION),
            Err(SwitchError::Garbled)
        ));

        record[HEADER_BYTES + 5] = 0x0c;
        assert!(matches!(
            data_of(&record, NODE_INFO),
            Err(SwitchError::Refused(0x0c))
        ));

        record[4..8].copy_from_slice(&libc::ETIMEDOUT.to_ne_bytes());
        assert!(
            data_of(&record, NODE_INFO)
                .unwrap_err()
                .to_string()
                .contains("timed out")
        );
    }

    #[test]
    fn a_description_may_be_empty_or_fill_its_field() {
        let mut info = [0; DATA_BYTES];
        assert_eq!(neighbour_of(&info, &[b'x'; DATA_BYTES]), None);

        info[19] = 0xab;
        info[36] = 3;
        let unnamed = neighbour_of(&info, &[0; DATA_BYTES]).unwrap();
        assert_eq!(unnamed.to_string(), "port 3 of 0x00000000000000ab");
        let named = neighbour_of(&info, &[b'x'; DATA_BYTES]).unwrap();
        assert_eq!(named.name, Some("x".repeat(DATA_BYTES)));
    }
}
