//! The calls that drivers have in different versions. The crate binds only the newest of each.
//!
//! A library that has no version of a call gives an error for which `call::is_absent` holds, and
//! never an empty answer.

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{NvmlLib, nvmlDevice_t, nvmlMemory_t, nvmlReturn_t};

use crate::family::nvidia::library::call::is_absent;

/// How many entries the first call for a list has room for, and how many are spare in a later one.
const SPARE_ENTRIES: u32 = 64;
/// A list can outgrow its buffer between two calls, but not for ever.
const LIST_ATTEMPTS: usize = 4;

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Memory {
    pub total: u64,
    pub used: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ProcessKind {
    Compute,
    Graphics,
    /// The clients of an MPS server. The server itself is a compute process.
    Mps,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Process {
    pub pid: u32,
    pub memory_bytes: Option<u64>,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
}

/// The forms of an entry in a list of processes. Each is the start of the next.
#[derive(Clone, Copy)]
enum EntryForm {
    Plain,
    WithInstance,
    WithProtectedMemory,
}

type ListCall<Entry> = unsafe extern "C" fn(nvmlDevice_t, *mut u32, *mut Entry) -> nvmlReturn_t;

impl EntryForm {
    /// The entry's size, in words of 64 bits.
    fn words(self) -> usize {
        match self {
            Self::Plain => 2,
            Self::WithInstance => 3,
            Self::WithProtectedMemory => 4,
        }
    }
}

/// Version 2 came with driver 510. It is preferred, because it leaves what the driver reserves out
/// of the memory in use.
pub(super) fn memory(device: &Device<'_>) -> Result<Memory, NvmlError> {
    match device.memory_info() {
        Ok(info) => Ok(Memory {
            total: info.total,
            used: info.used,
        }),
        Err(error) if is_absent(&error) => memory_v1(device),
        Err(error) => Err(error),
    }
}

fn memory_v1(device: &Device<'_>) -> Result<Memory, NvmlError> {
    let get_info = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
    let mut info = nvmlMemory_t {
        total: 0,
        free: 0,
        used: 0,
    };

    // SAFETY: the handle is live and `info` is writable.
    let status = unsafe { get_info(device.handle(), &raw mut info) };
    nvml_try(status)?;

    Ok(Memory {
        total: info.total,
        used: info.used,
    })
}

/// Version 2 is preferred. It tells all that version 3 does, and has the same form in every driver.
pub(super) fn processes(device: &Device<'_>, kind: ProcessKind) -> Result<Vec<Process>, NvmlError> {
    for version in [processes_v2, processes_v3] {
        match version(device, kind) {
            Err(error) if is_absent(&error) => {}
            answer => return answer,
        }
    }
    processes_v1(device, kind)
}

fn processes_v1(device: &Device<'_>, kind: ProcessKind) -> Result<Vec<Process>, NvmlError> {
    let library = device.nvml().lib();
    let symbol = match kind {
        ProcessKind::Compute => &library.nvmlDeviceGetComputeRunningProcesses,
        ProcessKind::Graphics => &library.nvmlDeviceGetGraphicsRunningProcesses,
        ProcessKind::Mps => &library.nvmlDeviceGetMPSComputeRunningProcesses,
    };
    list(device, *nvml_sym(symbol.as_ref())?, EntryForm::Plain)
}

fn processes_v2(device: &Device<'_>, kind: ProcessKind) -> Result<Vec<Process>, NvmlError> {
    let library = device.nvml().lib();
    let symbol = match kind {
        ProcessKind::Compute => &library.nvmlDeviceGetComputeRunningProcesses_v2,
        ProcessKind::Graphics => &library.nvmlDeviceGetGraphicsRunningProcesses_v2,
        ProcessKind::Mps => &library.nvmlDeviceGetMPSComputeRunningProcesses_v2,
    };
    list(device, *nvml_sym(symbol.as_ref())?, EntryForm::WithInstance)
}

fn processes_v3(device: &Device<'_>, kind: ProcessKind) -> Result<Vec<Process>, NvmlError> {
    let library = device.nvml().lib();
    let symbol = match kind {
        ProcessKind::Compute => &library.nvmlDeviceGetComputeRunningProcesses_v3,
        ProcessKind::Graphics => &library.nvmlDeviceGetGraphicsRunningProcesses_v3,
        ProcessKind::Mps => &library.nvmlDeviceGetMPSComputeRunningProcesses_v3,
    };
    list(device, *nvml_sym(symbol.as_ref())?, form_of_v3(library))
}

/// Drivers 535.43 to 535.86 add protected memory to each entry. They are the ones that have
/// confidential computing, but not yet the list of details to which that field then moved.
fn form_of_v3(library: &NvmlLib) -> EntryForm {
    if library.nvmlDeviceGetConfComputeMemSizeInfo.is_ok()
        && library.nvmlDeviceGetRunningProcessDetailList.is_err()
    {
        EntryForm::WithProtectedMemory
    } else {
        EntryForm::WithInstance
    }
}

fn list<Entry>(
    device: &Device<'_>,
    get_list: ListCall<Entry>,
    form: EntryForm,
) -> Result<Vec<Process>, NvmlError> {
    let mut room = SPARE_ENTRIES;
    for _ in 0..LIST_ATTEMPTS {
        let mut words = vec![0_u64; room as usize * EntryForm::WithProtectedMemory.words()];
        let mut count = room;

        // SAFETY: the handle is live, and `words` has room for `count` entries of the largest form.
        let status =
            unsafe { get_list(device.handle(), &raw mut count, words.as_mut_ptr().cast()) };
        match nvml_try(status) {
            Ok(()) => return Ok(decode(&words, form, count.min(room) as usize)),
            Err(NvmlError::InsufficientSize(_)) => {
                room = count.max(room).saturating_add(SPARE_ENTRIES);
            }
            Err(error) => return Err(error),
        }
    }
    Err(NvmlError::InsufficientSize(None))
}

fn decode(words: &[u64], form: EntryForm, count: usize) -> Vec<Process> {
    let mut processes = Vec::new();
    for entry in words.chunks_exact(form.words()).take(count) {
        let (pid, _padding) = halves(entry[0]);
        let (gpu_instance, compute_instance) = halves(entry.get(2).copied().unwrap_or(u64::MAX));

        // A value with every bit set is NVML's "not available".
        processes.push(Process {
            pid,
            memory_bytes: unless_missing(entry[1], u64::MAX),
            gpu_instance: unless_missing(gpu_instance, u32::MAX),
            compute_instance: unless_missing(compute_instance, u32::MAX),
        });
    }
    processes
}

fn unless_missing<T: PartialEq>(value: T, missing: T) -> Option<T> {
    if value == missing { None } else { Some(value) }
}

/// The two integers in a word, in the order in which they lie in memory.
fn halves(word: u64) -> (u32, u32) {
    let [a, b, c, d, rest @ ..] = word.to_ne_bytes();
    (u32::from_ne_bytes([a, b, c, d]), u32::from_ne_bytes(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_list_gives_the_same_processes() {
        let whole = Process {
            pid: 41,
            memory_bytes: None,
            gpu_instance: None,
            compute_instance: None,
        };
        let sized = Process {
            pid: 42,
            memory_bytes: Some(4096),
            ..whole
        };
        let on_instance = Process {
            gpu_instance: Some(5),
            compute_instance: Some(1),
            ..sized
        };
        let none = u64::MAX;
        let ids = 5 | (1 << 32);

        let plain = [41, none, 42, 4096, 0, 0];
        assert_eq!(decode(&plain, EntryForm::Plain, 2), [whole, sized]);

        let usual = [41, none, none, 42, 4096, ids, 0, 0, 0];
        assert_eq!(
            decode(&usual, EntryForm::WithInstance, 2),
            [whole, on_instance]
        );

        let wide = [41, none, none, 7, 42, 4096, ids, 7];
        assert_eq!(
            decode(&wide, EntryForm::WithProtectedMemory, 2),
            [whole, on_instance]
        );
    }
}
