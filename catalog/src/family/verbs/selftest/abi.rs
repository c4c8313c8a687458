//! The parts of libibverbs's interface that the self-tests use, as `infiniband/verbs.h` lays them
//! out on a 64-bit machine.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::offset_of;
use std::path::Path;

use crate::family::selftest::library::Library;
use crate::model::selftest::Tested;

pub(super) type Handle = *mut c_void;
pub(super) type Destroy = unsafe extern "C" fn(Handle) -> c_int;

pub(super) const PORT_ACTIVE: c_uint = 4;
pub(super) const LINK_INFINIBAND: u8 = 1;
pub(super) const LOCAL_WRITE: c_uint = 1;
pub(super) const REMOTE_WRITE: c_uint = 2;
pub(super) const RDMA_WRITE: c_uint = 0;
pub(super) const SEND: c_uint = 2;
pub(super) const SIGNALED: c_uint = 2;
pub(super) const RETRIES_EXCEEDED: c_uint = 12;

/// The states of a queue pair.
pub(super) mod state {
    pub const INIT: u32 = 1;
    pub const READY_TO_RECEIVE: u32 = 2;
    pub const READY_TO_SEND: u32 = 3;
}

/// Which fields of [`QueuePairSettings`] a change sets.
pub(super) mod field {
    pub const STATE: i32 = 1;
    pub const ACCESS: i32 = 1 << 3;
    pub const PKEY_INDEX: i32 = 1 << 4;
    pub const PORT: i32 = 1 << 5;
    pub const QKEY: i32 = 1 << 6;
    pub const ROUTE: i32 = 1 << 7;
    pub const PATH_MTU: i32 = 1 << 8;
    pub const TIMEOUT: i32 = 1 << 9;
    pub const RETRIES: i32 = 1 << 10;
    pub const RNR_RETRIES: i32 = 1 << 11;
    pub const RECEIVE_PSN: i32 = 1 << 12;
    pub const READS: i32 = 1 << 13;
    pub const RNR_TIMER: i32 = 1 << 15;
    pub const SEND_PSN: i32 = 1 << 16;
    pub const PEER_READS: i32 = 1 << 17;
    pub const PEER_NUMBER: i32 = 1 << 20;
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub(super) enum Transport {
    Reliable = 2,
    Datagram = 4,
}

#[derive(Clone, Copy)]
pub(super) struct Verbs {
    pub list_devices: unsafe extern "C" fn(*mut c_int) -> *const Handle,
    pub device_name: unsafe extern "C" fn(Handle) -> *const c_char,
    pub open: unsafe extern "C" fn(Handle) -> Handle,
    pub close: Destroy,
    pub query_port: unsafe extern "C" fn(Handle, u8, *mut Port) -> c_int,
    pub query_gid: unsafe extern "C" fn(Handle, u8, c_int, *mut Gid) -> c_int,
    pub create_domain: unsafe extern "C" fn(Handle) -> Handle,
    pub destroy_domain: Destroy,
    pub register: unsafe extern "C" fn(Handle, *mut u64, usize, c_uint) -> Handle,
    pub deregister: Destroy,
    pub create_completions: unsafe extern "C" fn(Handle, c_int, Handle, Handle, c_int) -> Handle,
    pub destroy_completions: Destroy,
    pub create_queue_pair: unsafe extern "C" fn(Handle, *mut QueuePairShape) -> Handle,
    pub modify_queue_pair: unsafe extern "C" fn(Handle, *const QueuePairSettings, c_int) -> c_int,
    pub destroy_queue_pair: Destroy,
    pub create_address: unsafe extern "C" fn(Handle, *const Route) -> Handle,
    pub destroy_address: Destroy,
}

impl Verbs {
    pub fn load(library: Option<&Path>) -> Tested<Self> {
        let library = Library::load(library, &["libibverbs.so.1"])?;
        // SAFETY: verbs.h gives these functions those types.
        unsafe {
            Ok(Self {
                list_devices: library.function("ibv_get_device_list")?,
                device_name: library.function("ibv_get_device_name")?,
                open: library.function("ibv_open_device")?,
                close: library.function("ibv_close_device")?,
                query_port: library.function("ibv_query_port")?,
                query_gid: library.function("ibv_query_gid")?,
                create_domain: library.function("ibv_alloc_pd")?,
                destroy_domain: library.function("ibv_dealloc_pd")?,
                register: library.function("ibv_reg_mr")?,
                deregister: library.function("ibv_dereg_mr")?,
                create_completions: library.function("ibv_create_cq")?,
                destroy_completions: library.function("ibv_destroy_cq")?,
                create_queue_pair: library.function("ibv_create_qp")?,
                modify_queue_pair: library.function("ibv_modify_qp")?,
                destroy_queue_pair: library.function("ibv_destroy_qp")?,
                create_address: library.function("ibv_create_ah")?,
                destroy_address: library.function("ibv_destroy_ah")?,
            })
        }
    }
}

/// The start of `ibv_context`. The header calls these three through it, and the library has no
/// symbol for them.
#[repr(C)]
pub(super) struct Context {
    before_poll: [usize; 12],
    pub poll: unsafe extern "C" fn(Handle, c_int, *mut Completion) -> c_int,
    before_send: [usize; 13],
    pub send: unsafe extern "C" fn(Handle, *const Send, *mut *const Send) -> c_int,
    pub receive: unsafe extern "C" fn(Handle, *const Receive, *mut *const Receive) -> c_int,
}

/// `ibv_mr`
#[repr(C)]
pub(super) struct Region {
    before_keys: [u32; 9],
    pub local_key: u32,
    pub remote_key: u32,
}

/// The start of `ibv_qp`.
#[repr(C)]
pub(super) struct QueuePair {
    before_number: [u32; 13],
    pub number: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C, align(8))]
pub(super) struct Gid(pub [u8; 16]);

/// `ibv_port_attr`, with room for the fields that later releases add.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Port {
    pub state: c_uint,
    best_mtu: c_uint,
    /// 1 for 256 bytes, and one more for each doubling.
    pub mtu: c_uint,
    pub gids: c_int,
    before_lid: [u16; 9],
    pub lid: u16,
    before_link_layer: [u8; 10],
    pub link_layer: u8,
    later_fields: [u8; 17],
}

/// `ibv_ah_attr`
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Route {
    pub gid: Gid,
    pub flow_label: u32,
    pub own_gid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: [u8; 2],
    pub lid: u16,
    pub level_path_and_rate: [u8; 3],
    pub is_global: u8,
    pub own_port: u8,
}

/// `ibv_qp_init_attr`
#[repr(C)]
pub(super) struct QueuePairShape {
    pub context: Handle,
    pub send_completions: Handle,
    pub receive_completions: Handle,
    pub shared_queue: Handle,
    pub sends: u32,
    pub receives: u32,
    pub send_pieces: u32,
    pub receive_pieces: u32,
    pub inline_bytes: u32,
    pub transport: Transport,
    pub signals_all: c_int,
}

/// `ibv_qp_attr`
#[derive(Default)]
#[repr(C)]
pub(super) struct QueuePairSettings {
    pub state: c_uint,
    pub present_state: c_uint,
    pub path_mtu: c_uint,
    pub migration_state: c_uint,
    pub qkey: u32,
    pub receive_psn: u32,
    pub send_psn: u32,
    pub peer_number: u32,
    pub access: c_uint,
    pub capacities: [u32; 5],
    pub route: Route,
    pub other_route: Route,
    pub pkey_indices: [u16; 2],
    pub draining: [u8; 2],
    pub reads: u8,
    pub peer_reads: u8,
    pub rnr_timer: u8,
    pub port: u8,
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub other_port_and_timeout: [u8; 2],
    pub rate_limit: u32,
}

/// `ibv_sge`
#[repr(C)]
pub(super) struct Piece {
    pub address: u64,
    pub bytes: u32,
    pub local_key: u32,
}

/// `ibv_send_wr`. For a write, the target is an address and its key. For a datagram, it is an
/// address handle, a queue pair's number and its Q_Key.
#[repr(C)]
pub(super) struct Send {
    pub id: u64,
    pub next: *const Send,
    pub pieces: *const Piece,
    pub piece_count: c_int,
    pub opcode: c_uint,
    pub flags: c_uint,
    pub immediate: u32,
    pub target: u64,
    pub target_keys: [u32; 2],
    pub unused: [u64; 9],
}

/// `ibv_recv_wr`
#[repr(C)]
pub(super) struct Receive {
    pub id: u64,
    pub next: *const Receive,
    pub pieces: *const Piece,
    pub piece_count: c_int,
}

/// `ibv_wc`
#[derive(Default)]
#[repr(C)]
pub(super) struct Completion {
    pub id: u64,
    pub status: c_uint,
    rest: [u32; 9],
}

const _: () = {
    assert!(offset_of!(Context, poll) == 96 && offset_of!(Context, send) == 208);
    assert!(offset_of!(Region, local_key) == 36 && offset_of!(QueuePair, number) == 52);
    assert!(offset_of!(Port, lid) == 34 && offset_of!(Port, link_layer) == 46);
    assert!(offset_of!(Route, lid) == 24 && size_of::<Route>() == 32);
    assert!(offset_of!(QueuePairShape, transport) == 52);
    assert!(offset_of!(QueuePairSettings, port) == 129 && size_of::<QueuePairSettings>() == 144);
    assert!(offset_of!(Send, target) == 40 && size_of::<Send>() == 128);
    assert!(size_of::<Receive>() == 32 && size_of::<Completion>() == 48);
};
