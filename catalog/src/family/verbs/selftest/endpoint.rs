//! One end of a transfer: a queue pair on a NIC's port, with its memory.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::time::{Duration, Instant};
use std::{io, ptr, slice};

use crate::family::selftest::pattern::WORD_BYTES;
use crate::family::verbs::selftest::abi::{
    self, Completion, Context, Destroy, Gid, Handle, Piece, QueuePair, QueuePairSettings,
    QueuePairShape, Region, Route, Transport, Verbs, field, state,
};
use crate::model::device::Device;
use crate::model::selftest::{TestError, Tested};

/// Two of these fit within the usual limit on locked memory.
pub(super) const BUFFER_BYTES: u32 = 1 << 20;
/// How many requests can be under way at once.
pub(super) const DEPTH: u32 = 32;
const QKEY: u32 = 0x1111_1111;

/// One of the library's objects, which is destroyed when this is dropped.
struct Owned(Handle, Destroy);

impl Owned {
    /// Takes what a call has just made. If that is null, `errno` has the cause.
    fn new(handle: Handle, destroy: Destroy, step: &str) -> Tested<Self> {
        if handle.is_null() {
            return Err(cannot(step, &io::Error::last_os_error()));
        }
        Ok(Self(handle, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the function is the one for this object, and all that depends on it has gone.
        let status = unsafe { (self.1)(self.0) };
        if let Err(error) = check(status, "release the NIC") {
            tracing::debug!("{error:?}");
        }
    }
}

fn cannot(step: &str, cause: &io::Error) -> TestError {
    TestError::Skipped(format!("cannot {step}: {cause}"))
}

fn check(status: c_int, step: &str) -> Tested<()> {
    match status {
        0 => Ok(()),
        1.. => Err(cannot(step, &io::Error::from_raw_os_error(status))),
        _ => Err(cannot(step, &io::Error::last_os_error())),
    }
}

/// The fields are dropped in this order, so the NIC has let go of the memory before it is freed.
pub(super) struct Endpoint {
    queue_pair: Owned,
    peer_address: Option<Owned>,
    completions: Owned,
    region: Owned,
    domain: Owned,
    context: Owned,
    buffer: Vec<u64>,
    verbs: Verbs,
    transport: Transport,
    port: ActivePort,
}

struct ActivePort {
    number: u8,
    facts: abi::Port,
    gid_index: u8,
    gid: Gid,
}

impl Endpoint {
    pub fn open(verbs: Verbs, device: &Device, transport: Transport) -> Tested<Self> {
        let context = open_context(verbs, &device.name)?;
        let port = find_port(verbs, &context, device)?;
        let mut buffer = vec![0; BUFFER_BYTES as usize / WORD_BYTES];
        let none = ptr::null_mut();

        // SAFETY: each object is made from ones that outlive it, and so does the buffer.
        unsafe {
            let domain = (verbs.create_domain)(context.0);
            let domain = Owned::new(domain, verbs.destroy_domain, "open the NIC")?;

            let (start, bytes) = (buffer.as_mut_ptr(), BUFFER_BYTES as usize);
            let region = (verbs.register)(domain.0, start, bytes, access_of(transport));
            let region = Owned::new(region, verbs.deregister, "lock memory (see `ulimit -l`)")?;

            let entries = (2 * DEPTH).cast_signed();
            let completions = (verbs.create_completions)(context.0, entries, none, none, 0);
            let completions = Owned::new(completions, verbs.destroy_completions, "make a queue")?;

            let mut shape = QueuePairShape {
                context: none,
                send_completions: completions.0,
                receive_completions: completions.0,
                shared_queue: none,
                sends: DEPTH,
                receives: DEPTH,
                send_pieces: 1,
                receive_pieces: 1,
                inline_bytes: 0,
                transport,
                signals_all: 1,
            };
            let queue_pair = (verbs.create_queue_pair)(domain.0, &raw mut shape);
            Ok(Self {
                queue_pair: Owned::new(queue_pair, verbs.destroy_queue_pair, "make a queue")?,
                peer_address: None,
                completions,
                region,
                domain,
                context,
                buffer,
                verbs,
                transport,
                port,
            })
        }
    }

    /// The NIC changes these words while a request is under way.
    pub fn words(&mut self) -> &mut [u64] {
        &mut self.buffer
    }

    pub fn mtu_bytes(&self) -> u32 {
        128 << self.port.facts.mtu.clamp(1, 5)
    }

    fn calls(&self) -> &Context {
        // SAFETY: the handle is an `ibv_context`, which lasts as long as this endpoint.
        unsafe { &*self.context.0.cast() }
    }

    fn keys(&self) -> &Region {
        // SAFETY: the handle is an `ibv_mr`, which lasts as long as this endpoint.
        unsafe { &*self.region.0.cast() }
    }

    fn number(&self) -> u32 {
        // SAFETY: the handle is an `ibv_qp`, which lasts as long as this endpoint.
        unsafe { (*self.queue_pair.0.cast::<QueuePair>()).number }
    }

    /// Makes the queue pair ready to send to the other's.
    pub fn connect(&mut self, peer: &Self) -> Tested<()> {
        let route = Route {
            gid: peer.port.gid,
            own_gid_index: self.port.gid_index,
            hop_limit: 64,
            lid: peer.port.facts.lid,
            is_global: u8::from(self.port.facts.link_layer != abi::LINK_INFINIBAND),
            own_port: self.port.number,
            ..Route::default()
        };
        let mut settings = QueuePairSettings {
            path_mtu: self.port.facts.mtu.min(peer.port.facts.mtu),
            qkey: QKEY,
            peer_number: peer.number(),
            access: access_of(self.transport),
            route,
            reads: 1,
            peer_reads: 1,
            rnr_timer: 12,
            port: self.port.number,
            // Three tries of about a quarter of a second.
            timeout: 16,
            retries: 2,
            rnr_retries: 2,
            ..QueuePairSettings::default()
        };

        for (state, fields) in steps_to_connect(self.transport) {
            settings.state = state;
            let (queue_pair, fields) = (self.queue_pair.0, field::STATE | fields);
            // SAFETY: the settings outlive the call.
            let status =
                unsafe { (self.verbs.modify_queue_pair)(queue_pair, &raw const settings, fields) };
            check(status, "find a way to the other end")?;
        }

        if self.transport == Transport::Datagram {
            // SAFETY: the route outlives the call.
            let address = unsafe { (self.verbs.create_address)(self.domain.0, &raw const route) };
            let destroy = self.verbs.destroy_address;
            self.peer_address = Some(Owned::new(address, destroy, "find a way to the other end")?);
        }
        Ok(())
    }

    fn piece(&self, offset: u32, bytes: u32) -> Piece {
        Piece {
            address: self.buffer.as_ptr() as u64 + u64::from(offset),
            bytes,
            local_key: self.keys().local_key,
        }
    }

    /// Starts to send this part of the buffer: as a datagram, or into the start of the other's.
    pub fn send(&self, peer: &Self, offset: u32, bytes: u32) -> Tested<()> {
        let (opcode, target, target_keys) = match &self.peer_address {
            Some(address) => (abi::SEND, address.0 as u64, [peer.number(), QKEY]),
            None => {
                let target = peer.buffer.as_ptr() as u64;
                (abi::RDMA_WRITE, target, [peer.keys().remote_key, 0])
            }
        };
        let piece = self.piece(offset, bytes);
        let request = abi::Send {
            id: 0,
            next: ptr::null(),
            pieces: &raw const piece,
            piece_count: 1,
            opcode,
            flags: abi::SIGNALED,
            immediate: 0,
            target,
            target_keys,
            unused: [0; 9],
        };

        let mut refused = ptr::null();
        // SAFETY: the request outlives the call, and the NIC keeps within the registered memory.
        let status =
            unsafe { (self.calls().send)(self.queue_pair.0, &raw const request, &raw mut refused) };
        check(status, "send")
    }

    /// Offers this part of the buffer for a datagram. Its completion has the offset as its id.
    pub fn receive(&self, offset: u32, bytes: u32) -> Tested<()> {
        let piece = self.piece(offset, bytes);
        let request = abi::Receive {
            id: u64::from(offset),
            next: ptr::null(),
            pieces: &raw const piece,
            piece_count: 1,
        };

        let mut refused = ptr::null();
        // SAFETY: the request outlives the call, and the NIC keeps within the registered memory.
        let status = unsafe {
            (self.calls().receive)(self.queue_pair.0, &raw const request, &raw mut refused)
        };
        check(status, "receive")
    }

    /// Waits until `count` requests are complete or the time is up, and returns their ids.
    pub fn wait(&self, count: u32, timeout: Duration) -> Tested<Vec<u64>> {
        let start = Instant::now();
        let mut ids = Vec::new();
        while ids.len() < count as usize && start.elapsed() < timeout {
            let mut completion = Completion::default();
            // SAFETY: there is room for the one completion that is asked for.
            let found = unsafe { (self.calls().poll)(self.completions.0, 1, &raw mut completion) };
            match (found, completion.status) {
                // A NIC in software needs the CPU.
                (0, _) => std::thread::yield_now(),
                (1, 0) => ids.push(completion.id),
                (1, abi::RETRIES_EXCEEDED) => return Err(unanswered()),
                (_, status) => {
                    let reason = format!("a request ended with status {status}");
                    return Err(TestError::Skipped(reason));
                }
            }
        }
        Ok(ids)
    }
}

/// The network may keep two ports apart on purpose, so this is no fault.
pub(super) fn unanswered() -> TestError {
    TestError::Skipped("nothing reached the other end".to_owned())
}

/// An EFA refuses memory with more rights than it supports.
fn access_of(transport: Transport) -> u32 {
    match transport {
        Transport::Reliable => abi::LOCAL_WRITE | abi::REMOTE_WRITE,
        Transport::Datagram => abi::LOCAL_WRITE,
    }
}

/// Each state on the way, with the fields that it needs.
fn steps_to_connect(transport: Transport) -> [(u32, c_int); 3] {
    let port = field::PKEY_INDEX | field::PORT;
    let path = field::ROUTE | field::PATH_MTU | field::PEER_NUMBER;
    let receiving = field::RECEIVE_PSN | field::PEER_READS | field::RNR_TIMER;
    let sending = field::READS | field::RETRIES | field::RNR_RETRIES | field::TIMEOUT;
    match transport {
        Transport::Reliable => [
            (state::INIT, port | field::ACCESS),
            (state::READY_TO_RECEIVE, path | receiving),
            (state::READY_TO_SEND, field::SEND_PSN | sending),
        ],
        Transport::Datagram => [
            (state::INIT, port | field::QKEY),
            (state::READY_TO_RECEIVE, 0),
            (state::READY_TO_SEND, field::SEND_PSN),
        ],
    }
}

fn open_context(verbs: Verbs, name: &str) -> Tested<Owned> {
    let mut count = 0;
    // SAFETY: the list has `count` devices, each with a name. It is kept until the process ends.
    unsafe {
        let list = (verbs.list_devices)(&raw mut count);
        if list.is_null() {
            return Err(cannot("list the NICs", &io::Error::last_os_error()));
        }
        for &device in slice::from_raw_parts(list, count.unsigned_abs() as usize) {
            if CStr::from_ptr((verbs.device_name)(device)).to_bytes() == name.as_bytes() {
                return Owned::new((verbs.open)(device), verbs.close, "open the NIC");
            }
        }
    }
    let reason = "libibverbs does not list it; is its provider installed?";
    Err(TestError::Skipped(reason.to_owned()))
}

/// The first port that is up.
fn find_port(verbs: Verbs, context: &Owned, device: &Device) -> Tested<ActivePort> {
    for port in device.nic.iter().flat_map(|nic| &nic.ports) {
        let Ok(number) = u8::try_from(port.number) else {
            continue;
        };
        let mut facts = abi::Port::default();
        // SAFETY: the answer has room for an `ibv_port_attr`.
        let status = unsafe { (verbs.query_port)(context.0, number, &raw mut facts) };
        check(status, "read the port")?;
        if facts.state != abi::PORT_ACTIVE {
            continue;
        }

        let mut gids = Vec::new();
        for index in (0..=u8::MAX).take_while(|&index| c_int::from(index) < facts.gids) {
            let mut gid = Gid::default();
            // SAFETY: the answer has room for a GID. The call fails for an entry that is empty.
            if unsafe { (verbs.query_gid)(context.0, number, index.into(), &raw mut gid) } == 0 {
                gids.push((index, gid));
            }
        }
        let (gid_index, gid) = best_gid(gids).unwrap_or_default();
        return Ok(ActivePort {
            number,
            facts,
            gid_index,
            gid,
        });
    }
    Err(TestError::Skipped("it has no port that is up".to_owned()))
}

/// Prefers an IPv4 address, and then any that can be routed. Of equals it takes the last, since the
/// kernel lists an address for RoCE v2 after the same one for v1.
fn best_gid(gids: Vec<(u8, Gid)>) -> Option<(u8, Gid)> {
    gids.into_iter()
        .filter(|(_, gid)| gid.0[8..] != [0; 8])
        .max_by_key(|(_, gid)| {
            let address = std::net::Ipv6Addr::from(gid.0);
            (
                address.to_ipv4_mapped().is_some(),
                !address.is_unicast_link_local(),
            )
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn best(addresses: &[&str]) -> Option<u8> {
        let gids = addresses
            .iter()
            .map(|text| Gid(text.parse::<std::net::Ipv6Addr>().unwrap().octets()));
        Some(best_gid((0..).zip(gids).collect())?.0)
    }

    #[test]
    fn the_gid_is_the_one_for_roce_v2_that_reaches_furthest() {
        let (local, v4) = ("fe80::1", "::ffff:192.0.2.1");
        assert_eq!(best(&[local, local, v4, v4, "2001:db8::1", "::"]), Some(3));
        assert_eq!(best(&[local, "2001:db8::1", local]), Some(1));
        assert_eq!(best(&[local, "fe80::", "::"]), Some(0));
        assert_eq!(best(&["::"]), None);
    }
}
