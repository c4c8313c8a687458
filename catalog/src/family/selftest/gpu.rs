//! A GPU's memory and copies, through the calls that CUDA and HIP have in common. The two give them
//! the same arguments and the same error codes.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::{ptr, slice};

use crate::family::selftest::library::Library;
use crate::family::selftest::pattern::WORD_BYTES;
use crate::model::device::Device;
use crate::model::selftest::{TestError, Tested};

const MIB: usize = 1 << 20;
const OUT_OF_MEMORY: c_int = 2;
const PEER_ACCESS_IS_ON: c_int = 704;

/// One vendor's names for the [`Calls`].
pub(crate) struct Names {
    pub init: &'static str,
    pub count: &'static str,
    pub by_address: &'static str,
    pub select: &'static str,
    pub memory_info: &'static str,
    pub allocate: &'static str,
    pub free: &'static str,
    pub allocate_host: &'static str,
    pub free_host: &'static str,
    pub upload: &'static str,
    pub download: &'static str,
    pub copy: &'static str,
    pub can_reach: &'static str,
    pub reach: &'static str,
    pub copy_to_peer: &'static str,
    pub wait: &'static str,
}

/// `C` stands for a GPU: CUDA's context, or HIP's number.
#[derive(Clone, Copy)]
pub(crate) struct Calls<C> {
    init: unsafe extern "C" fn(c_uint) -> c_int,
    count: unsafe extern "C" fn(*mut c_int) -> c_int,
    by_address: unsafe extern "C" fn(*mut c_int, *const c_char) -> c_int,
    select: unsafe extern "C" fn(C) -> c_int,
    memory_info: unsafe extern "C" fn(*mut usize, *mut usize) -> c_int,
    allocate: unsafe extern "C" fn(*mut u64, usize) -> c_int,
    free: unsafe extern "C" fn(u64) -> c_int,
    allocate_host: unsafe extern "C" fn(*mut *mut u64, usize, c_uint) -> c_int,
    free_host: unsafe extern "C" fn(*mut u64) -> c_int,
    upload: unsafe extern "C" fn(u64, *const u64, usize) -> c_int,
    download: unsafe extern "C" fn(*mut u64, u64, usize) -> c_int,
    copy: unsafe extern "C" fn(u64, u64, usize) -> c_int,
    can_reach: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int,
    reach: unsafe extern "C" fn(C, c_uint) -> c_int,
    copy_to_peer: unsafe extern "C" fn(u64, C, u64, C, usize) -> c_int,
    wait: unsafe extern "C" fn() -> c_int,
}

pub(crate) struct Gpu<C> {
    calls: Calls<C>,
    pub ordinal: c_int,
    context: C,
    /// Its memory is the host's, which others need too.
    shares_host_memory: bool,
}

/// Memory of a GPU.
pub(crate) struct Buffer<'a, C: Copy> {
    gpu: &'a Gpu<C>,
    pub address: u64,
    pub bytes: usize,
}

/// Memory of the host that the GPU can copy at full speed.
pub(crate) struct PinnedBuffer<'a, C> {
    gpu: &'a Gpu<C>,
    start: *mut u64,
    words: usize,
}

/// Judges a call's status. Only an error that a sound device never gives is a failure.
pub(crate) fn check(status: c_int, step: &str) -> Tested<()> {
    use TestError::{Failed, Skipped, Unready};

    let (error, cause): (fn(String) -> TestError, _) = match status {
        0 => return Ok(()),
        214 => (Failed, "an uncorrectable ECC error"),
        220 => (Failed, "an uncorrectable NVLink error"),
        226 => (Failed, "an error that the GPU has contained"),
        700 | 714..=719 => (Failed, "the GPU stopped the work"),
        46 => (Unready, "the GPU is busy, or its compute mode forbids it"),
        100 | 101 => (Unready, "the library does not see the GPU"),
        802 => (Unready, "Fabric Manager is not ready"),
        3 | 999 => (Unready, "the driver does not answer as it should"),
        OUT_OF_MEMORY => (Skipped, "there is not enough memory"),
        34 => (Skipped, "the library is a stub"),
        209 | 218 | 221..=223 => (Skipped, "the driver cannot compile the test for this GPU"),
        702 => (Skipped, "the display's watchdog ended the work"),
        803 | 804 => (Skipped, "the library does not match the driver"),
        _ => (Skipped, "the library refused"),
    };
    Err(error(format!("cannot {step}: {cause} (error {status})")))
}

impl<C: Copy> Calls<C> {
    /// Finds the calls, and starts the library.
    ///
    /// # Safety
    ///
    /// Each name must be that of a function of the type that its field has here.
    pub unsafe fn start(library: Library, names: &Names) -> Tested<Self> {
        // SAFETY: the caller vouches for the types.
        let calls = unsafe {
            Self {
                init: library.function(names.init)?,
                count: library.function(names.count)?,
                by_address: library.function(names.by_address)?,
                select: library.function(names.select)?,
                memory_info: library.function(names.memory_info)?,
                allocate: library.function(names.allocate)?,
                free: library.function(names.free)?,
                allocate_host: library.function(names.allocate_host)?,
                free_host: library.function(names.free_host)?,
                upload: library.function(names.upload)?,
                download: library.function(names.download)?,
                copy: library.function(names.copy)?,
                can_reach: library.function(names.can_reach)?,
                reach: library.function(names.reach)?,
                copy_to_peer: library.function(names.copy_to_peer)?,
                wait: library.function(names.wait)?,
            }
        };
        // SAFETY: it takes no pointer.
        check(unsafe { (calls.init)(0) }, "start the library")?;
        Ok(calls)
    }

    /// The library's number for a device. Partitions share their address, so one must be the only
    /// device that this process sees.
    pub fn ordinal_of(&self, device: &Device) -> Tested<c_int> {
        let mut answer = 0;
        if let (Some(address), None) = (device.pci, &device.partition) {
            let address = CString::new(address.to_string()).unwrap_or_default();
            // SAFETY: both pointers outlive the call.
            let status = unsafe { (self.by_address)(&raw mut answer, address.as_ptr()) };
            check(status, "find the GPU")?;
            return Ok(answer);
        }

        // SAFETY: the pointer outlives the call.
        check(unsafe { (self.count)(&raw mut answer) }, "count the GPUs")?;
        if answer != 1 {
            return Err(TestError::Skipped(format!(
                "the library sees {answer} GPUs, and not this one alone"
            )));
        }
        Ok(0)
    }
}

impl<C: Copy> Gpu<C> {
    pub fn new(calls: Calls<C>, ordinal: c_int, context: C, shares_host_memory: bool) -> Self {
        Self {
            calls,
            ordinal,
            context,
            shares_host_memory,
        }
    }

    /// Makes it the GPU that later calls are about.
    pub fn select(&self) -> Tested<()> {
        // SAFETY: the context lasts as long as the process.
        check(unsafe { (self.calls.select)(self.context) }, "open the GPU")
    }

    pub fn wait(&self) -> Tested<()> {
        // SAFETY: it takes no pointer.
        check(unsafe { (self.calls.wait)() }, "finish the work")
    }

    /// How much memory a test may take.
    pub fn spare_bytes(&self) -> Tested<usize> {
        self.select()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers outlive the call.
        let status = unsafe { (self.calls.memory_info)(&raw mut free, &raw mut total) };
        check(status, "ask for the free memory")?;

        // The driver needs some memory of its own for each launch.
        let spare = if self.shares_host_memory {
            free / 4
        } else {
            free - (free / 8).min(256 * MIB)
        };
        if spare < 2 * MIB {
            return Err(TestError::Skipped(format!(
                "only {} MiB of its memory are free",
                free / MIB
            )));
        }
        Ok(spare / MIB * MIB)
    }

    /// `None` if there is not that much memory.
    fn try_allocate(&self, bytes: usize) -> Tested<Option<Buffer<'_, C>>> {
        self.select()?;
        let mut address = 0;
        // SAFETY: the pointer outlives the call.
        let status = unsafe { (self.calls.allocate)(&raw mut address, bytes) };
        if status == OUT_OF_MEMORY {
            return Ok(None);
        }
        check(status, "take memory")?;
        Ok(Some(Buffer {
            gpu: self,
            address,
            bytes,
        }))
    }

    pub fn allocate(&self, bytes: usize) -> Tested<Buffer<'_, C>> {
        self.try_allocate(bytes)?.ok_or_else(no_memory)
    }

    /// Takes up to `total` bytes, in pieces of at most `piece` bytes.
    pub fn allocate_many(&self, total: usize, mut piece: usize) -> Tested<Vec<Buffer<'_, C>>> {
        let mut buffers = Vec::new();
        let mut left = total;
        while left > 0 && piece >= MIB {
            match self.try_allocate(piece.min(left))? {
                Some(buffer) => {
                    left -= buffer.bytes;
                    buffers.push(buffer);
                }
                None => piece /= 2,
            }
        }
        if buffers.is_empty() {
            return Err(no_memory());
        }
        Ok(buffers)
    }

    pub fn allocate_host(&self, bytes: usize) -> Tested<PinnedBuffer<'_, C>> {
        self.select()?;
        let mut start = ptr::null_mut();
        // SAFETY: the pointer outlives the call.
        let status = unsafe { (self.calls.allocate_host)(&raw mut start, bytes, 0) };
        check(status, "pin the host's memory")?;

        let words = bytes / WORD_BYTES;
        // SAFETY: the library has just handed out that many words.
        unsafe { start.write_bytes(0, words) };
        Ok(PinnedBuffer {
            gpu: self,
            start,
            words,
        })
    }

    /// Lets this GPU reach the other's memory. Returns whether the hardware allows that.
    pub fn reach(&self, peer: &Self) -> Tested<bool> {
        self.select()?;
        let mut answer = 0;
        // SAFETY: the pointer outlives the call.
        let status = unsafe { (self.calls.can_reach)(&raw mut answer, self.ordinal, peer.ordinal) };
        check(status, "ask for its peers")?;
        if answer == 0 {
            return Ok(false);
        }

        // SAFETY: the context lasts as long as the process.
        let status = unsafe { (self.calls.reach)(peer.context, 0) };
        if status != PEER_ACCESS_IS_ON {
            check(status, "reach its peer")?;
        }
        Ok(true)
    }
}

fn no_memory() -> TestError {
    TestError::Skipped("not enough of its memory is free".to_owned())
}

/// Each copy is as long as the shorter of its two ends, and is complete when it returns.
impl<C: Copy> Buffer<'_, C> {
    pub fn upload(&self, words: &[u64]) -> Tested<()> {
        self.gpu.select()?;
        let bytes = self.bytes.min(size_of_val(words));
        // SAFETY: both ends have that many bytes, and the copy is waited for.
        let status = unsafe { (self.gpu.calls.upload)(self.address, words.as_ptr(), bytes) };
        check(status, "copy to the GPU")?;
        self.gpu.wait()
    }

    pub fn download(&self, words: &mut [u64]) -> Tested<()> {
        self.gpu.select()?;
        let bytes = self.bytes.min(size_of_val(words));
        // SAFETY: both ends have that many bytes, and the call returns once they are copied.
        let status = unsafe { (self.gpu.calls.download)(words.as_mut_ptr(), self.address, bytes) };
        check(status, "copy from the GPU")
    }

    /// Copies to another buffer, of this GPU or of a peer, so many times in a row.
    pub fn copy_to(&self, target: &Self, times: usize) -> Tested<()> {
        let (from, to) = (self.gpu, target.gpu);
        let bytes = self.bytes.min(target.bytes);
        let calls = &from.calls;
        from.select()?;
        for _ in 0..times {
            // SAFETY: both ends have that many bytes, and the copy is waited for.
            let status = unsafe {
                if from.ordinal == to.ordinal {
                    (calls.copy)(target.address, self.address, bytes)
                } else {
                    (calls.copy_to_peer)(
                        target.address,
                        to.context,
                        self.address,
                        from.context,
                        bytes,
                    )
                }
            };
            check(status, "copy")?;
        }
        from.wait()?;
        to.select()?;
        to.wait()
    }
}

impl<C: Copy> Drop for Buffer<'_, C> {
    fn drop(&mut self) {
        let freed = self.gpu.select().and_then(|()| {
            // SAFETY: the memory is this buffer's, and is freed once.
            check(
                unsafe { (self.gpu.calls.free)(self.address) },
                "free memory",
            )
        });
        if let Err(error) = freed {
            tracing::debug!("{error:?}");
        }
    }
}

impl<C> PinnedBuffer<'_, C> {
    pub fn words(&mut self) -> &mut [u64] {
        // SAFETY: the words were zeroed when they were allocated, and last until the drop.
        unsafe { slice::from_raw_parts_mut(self.start, self.words) }
    }
}

impl<C> Drop for PinnedBuffer<'_, C> {
    fn drop(&mut self) {
        // SAFETY: the memory is this buffer's, and is freed once.
        let status = unsafe { (self.gpu.calls.free_host)(self.start) };
        if let Err(error) = check(status, "free the host's memory") {
            tracing::debug!("{error:?}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_error_of_the_hardware_is_a_failure() {
        for status in [214, 220, 226, 700, 719] {
            assert!(matches!(check(status, "copy"), Err(TestError::Failed(_))));
        }
        for status in [46, 100, 802, 999] {
            assert!(matches!(check(status, "copy"), Err(TestError::Unready(_))));
        }
        for status in [1, 2, 34, 217, 218, 221, 702, 803] {
            assert!(matches!(check(status, "copy"), Err(TestError::Skipped(_))));
        }
    }
}
