//! The self-tests of an AMD GPU, through HIP. They need no code on the GPU, which would have to be
//! compiled for each architecture.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::path::Path;

use crate::family::selftest::gpu::{Calls, Gpu, Names, check};
use crate::family::selftest::library::Library;
use crate::family::selftest::{TestRun, Tester, copies, not_offered};
use crate::model::device::Device;
use crate::model::selftest::{BuiltInTest, TestLibrary, TestSuite, Tested};

pub(super) const SUITE: TestSuite = TestSuite {
    tests: &[
        BuiltInTest::Memory,
        BuiltInTest::Bandwidth,
        BuiltInTest::HostCopy,
        BuiltInTest::PeerCopy,
    ],
    library: TestLibrary::Hip,
};

/// The library comes with ROCm, which does not always put its folder on the loader's path.
const LIBRARIES: [&str; 5] = [
    "libamdhip64.so",
    "libamdhip64.so.7",
    "libamdhip64.so.6",
    "libamdhip64.so.5",
    "/opt/rocm/lib/libamdhip64.so",
];

const NAMES: Names = Names {
    init: "hipInit",
    count: "hipGetDeviceCount",
    by_address: "hipDeviceGetByPCIBusId",
    select: "hipSetDevice",
    memory_info: "hipMemGetInfo",
    allocate: "hipMalloc",
    free: "hipFree",
    allocate_host: "hipHostMalloc",
    free_host: "hipHostFree",
    upload: "hipMemcpyHtoD",
    download: "hipMemcpyDtoH",
    copy: "hipMemcpyDtoD",
    can_reach: "hipDeviceCanAccessPeer",
    reach: "hipDeviceEnablePeerAccess",
    copy_to_peer: "hipMemcpyPeer",
    wait: "hipDeviceSynchronize",
};

/// `hipDeviceAttributeIntegrated`: the GPU works in the host's memory.
const INTEGRATED: c_int = 16;

struct Hip(Vec<Gpu<c_int>>);

pub(crate) fn open(devices: &[Device], library: Option<&Path>) -> Tested<Box<dyn Tester>> {
    let library = Library::load(library, &LIBRARIES)?;
    // SAFETY: hip_runtime_api.h gives these functions those types, with an `int` for a GPU.
    let calls = unsafe { Calls::start(library, &NAMES)? };
    // SAFETY: the same header gives it this type.
    let attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int =
        unsafe { library.function("hipDeviceGetAttribute")? };

    let mut gpus = Vec::new();
    for device in devices {
        let ordinal = calls.ordinal_of(device)?;
        let mut is_integrated = 0;
        // SAFETY: the pointer outlives the call.
        let status = unsafe { attribute(&raw mut is_integrated, INTEGRATED, ordinal) };
        check(status, "describe the GPU")?;

        let gpu = Gpu::new(calls, ordinal, ordinal, is_integrated != 0);
        gpu.select()?;
        gpus.push(gpu);
    }
    Ok(Box::new(Hip(gpus)))
}

impl Tester for Hip {
    fn run(&self, test: BuiltInTest, device: usize, peer: usize, run: &TestRun<'_>) -> Tested {
        let gpu = &self.0[device];
        match test {
            BuiltInTest::Memory => copies::memory(gpu, run),
            BuiltInTest::Bandwidth => copies::bandwidth(gpu, run),
            BuiltInTest::HostCopy => copies::host_copy(gpu, run),
            BuiltInTest::PeerCopy => copies::peer_copy(gpu, &self.0[peer], run),
            _ => Err(not_offered(test)),
        }
    }
}
