//! The calls into the driver's own `libcuda`. The names with no `_v2` would be those for 32 bits.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr;

use crate::family::selftest::gpu::{Calls, Gpu, Names, check};
use crate::family::selftest::library::Library;
use crate::model::device::Device;
use crate::model::selftest::Tested;

pub(super) const THREADS_IN_A_BLOCK: u32 = 256;
const PTX: &str = include_str!("kernels.ptx");

const NAMES: Names = Names {
    init: "cuInit",
    count: "cuDeviceGetCount",
    by_address: "cuDeviceGetByPCIBusId",
    select: "cuCtxSetCurrent",
    memory_info: "cuMemGetInfo_v2",
    allocate: "cuMemAlloc_v2",
    free: "cuMemFree_v2",
    allocate_host: "cuMemHostAlloc",
    free_host: "cuMemFreeHost",
    upload: "cuMemcpyHtoD_v2",
    download: "cuMemcpyDtoH_v2",
    copy: "cuMemcpyDtoD_v2",
    can_reach: "cuDeviceCanAccessPeer",
    reach: "cuCtxEnablePeerAccess",
    copy_to_peer: "cuMemcpyPeer",
    wait: "cuCtxSynchronize",
};

pub(super) type Handle = *mut c_void;

/// The function, the grid, the block, the shared memory, the stream, and two lists of arguments.
type Launch = unsafe extern "C" fn(
    Handle,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    Handle,
    *const *const u64,
    *const Handle,
) -> c_int;

#[derive(Clone, Copy)]
pub(super) enum Attribute {
    Multiprocessors = 16,
    MemoryKilohertz = 36,
    MemoryBusBits = 37,
}

#[derive(Clone, Copy)]
pub(super) struct Cuda {
    calls: Calls<Handle>,
    retain_context: unsafe extern "C" fn(*mut Handle, c_int) -> c_int,
    attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int,
    load_module: unsafe extern "C" fn(*mut Handle, *const c_char) -> c_int,
    find_function: unsafe extern "C" fn(*mut Handle, Handle, *const c_char) -> c_int,
    launch: Launch,
}

pub(super) struct CudaGpu {
    cuda: Cuda,
    pub gpu: Gpu<Handle>,
    pub is_partition: bool,
}

/// One function of `kernels.ptx`, compiled for a GPU.
pub(super) struct Kernel<'a> {
    owner: &'a CudaGpu,
    function: Handle,
}

/// `libcuda` asks the loader for its compiler by name. Outside the loader's folders, that finds only
/// a library that is already loaded.
fn load_compiler_beside(libcuda: &Path) {
    let name = libcuda.file_name().unwrap_or_default().to_string_lossy();
    let Some(version) = name.strip_prefix("libcuda.so.") else {
        return;
    };
    for part in ["gpucomp", "nvvm", "ptxjitcompiler"] {
        let path = libcuda.with_file_name(format!("libnvidia-{part}.so.{version}"));
        // Not every driver has them all.
        if let Err(error) = Library::load(Some(&path), &[]) {
            tracing::debug!("{error:?}");
        }
    }
}

impl Cuda {
    pub fn start(library: Option<&Path>) -> Tested<Self> {
        if let Some(path) = library {
            load_compiler_beside(path);
        }
        let library = Library::load(library, &["libcuda.so.1"])?;
        // SAFETY: cuda.h gives these functions those types, with a `CUcontext` for a GPU.
        unsafe {
            Ok(Self {
                retain_context: library.function("cuDevicePrimaryCtxRetain")?,
                attribute: library.function("cuDeviceGetAttribute")?,
                load_module: library.function("cuModuleLoadData")?,
                find_function: library.function("cuModuleGetFunction")?,
                launch: library.function("cuLaunchKernel")?,
                calls: Calls::start(library, &NAMES)?,
            })
        }
    }

    pub fn open(self, device: &Device) -> Tested<CudaGpu> {
        let ordinal = self.calls.ordinal_of(device)?;
        let mut context = ptr::null_mut();
        // SAFETY: the pointer outlives the call.
        let status = unsafe { (self.retain_context)(&raw mut context, ordinal) };
        check(status, "open the GPU")?;

        let shares_host_memory = device.vitals.shares_host_memory;
        Ok(CudaGpu {
            cuda: self,
            gpu: Gpu::new(self.calls, ordinal, context, shares_host_memory),
            is_partition: device.partition.is_some(),
        })
    }
}

impl CudaGpu {
    pub fn attribute(&self, attribute: Attribute) -> Tested<u32> {
        let mut value = 0;
        // SAFETY: the pointer outlives the call.
        let status =
            unsafe { (self.cuda.attribute)(&raw mut value, attribute as c_int, self.gpu.ordinal) };
        check(status, "describe the GPU")?;
        Ok(value.unsigned_abs())
    }

    /// Has the driver compile the PTX. The module stays loaded until the process ends.
    pub fn kernel(&self, name: &CStr) -> Tested<Kernel<'_>> {
        self.gpu.select()?;
        let text = CString::new(PTX).unwrap_or_default();
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers outlive the calls, and both strings end in a NUL.
        unsafe {
            let status = (self.cuda.load_module)(&raw mut module, text.as_ptr());
            check(status, "load the test")?;
            let status = (self.cuda.find_function)(&raw mut function, module, name.as_ptr());
            check(status, "load the test")?;
        }
        Ok(Kernel {
            owner: self,
            function,
        })
    }
}

impl Kernel<'_> {
    /// Runs the function, and waits for its end.
    ///
    /// # Safety
    ///
    /// There must be one argument for each of the function's parameters, all of which have 64 bits.
    pub unsafe fn run(&self, blocks: u32, arguments: &[u64]) -> Tested<()> {
        let pointers: Vec<*const u64> = arguments.iter().map(ptr::from_ref).collect();
        // SAFETY: the driver copies the arguments before the call returns.
        let status = unsafe {
            (self.owner.cuda.launch)(
                self.function,
                blocks,
                1,
                1,
                THREADS_IN_A_BLOCK,
                1,
                1,
                0,
                ptr::null_mut(),
                pointers.as_ptr(),
                ptr::null(),
            )
        };
        check(status, "start the work")?;
        self.owner.gpu.wait()
    }
}
