//! What in NVML's answer holds a job back, and leaves the GPU usable.

use crate::family::nvidia::report::{NvmlGpu, Query};
use crate::model::device::{Device, Numbering};
use crate::model::problem::{Problem, ProblemCode};
use crate::model::vitals::BusySpeed;
use crate::text;

/// How the kernel's name for NVIDIA's MPS server starts. It keeps 15 characters.
const MPS_SERVER: &str = "nvidia-cuda-mps";

/// Adds what concerns the whole card, and so each of its instances.
pub(super) fn add_to_card(card: &mut Device, gpu: &NvmlGpu) {
    card.driver_warnings.extend(of_card(gpu));
    card.vitals.has_root_only_facts = gpu.ecc.is_sram_status_denied;

    if let Some(link) = gpu.busy_generation
        && let Some(speed_gts) = speed_of(link.generation)
        && let Some(best_speed_gts) = speed_of(link.best)
    {
        card.vitals.busy_speed = Some(BusySpeed {
            speed_gts,
            best_speed_gts,
            is_current: link.is_slow_now,
        });
    }

    if gpu.lacks_xid_events {
        card.notes.push(Problem::note(
            "NVML has no XID events for it, so its XIDs are heard only from the kernel log",
            "nothing is lost as long as the agent can read /dev/kmsg",
        ));
    }

    for query in [Query::Identity, Query::Processes] {
        if let Some(error) = gpu.failed.get(&query)
            && !gpu.lost
            && gpu.unreachable.is_none()
        {
            let what = match query {
                Query::Processes => "its processes",
                _ => "all of its name, UUID and size",
            };
            card.notes.push(Problem::note(
                format!("NVML failed to give {what}: {error}"),
                "see whether nvidia-smi answers, and whether the driver is a supported one",
            ));
        }
    }
}

/// Adds what concerns a whole card or one instance. Its processes must be in `device` already.
pub(super) fn add_to_device(device: &mut Device, gpu: &NvmlGpu) {
    let has_mps_server = device
        .processes
        .iter()
        .filter_map(|process| process.command.as_ref())
        .any(|command| command.starts_with(MPS_SERVER));
    device.vitals.admits_one_process =
        gpu.exclusive_process && !gpu.has_mps_clients && !has_mps_server;

    let gpu_instance = device.number(Numbering::GpuInstance);
    let mut leaks = gpu.leaks.iter();
    let Some(leak) = leaks.find(|leak| leak.gpu_instance == gpu_instance) else {
        return;
    };
    device.vitals.leaked_memory_bytes = Some(leak.bytes);
    if leak.is_certain && device.has_large_leak() {
        let message = format!(
            "{} GiB of its memory are in use, though it has no job",
            leak.bytes >> 30
        );
        device
            .driver_warnings
            .push(Problem::warning(ProblemCode::LeakedMemory, message));
    }
}

fn of_card(gpu: &NvmlGpu) -> Vec<Problem> {
    let mut warnings = Vec::new();
    if gpu.ecc.storm > 0 {
        let message = format!(
            "it has corrected at least {} million memory errors since its last reset",
            gpu.ecc.storm / 1_000_000
        );
        warnings.push(Problem::warning(ProblemCode::Memory, message));
    }
    if gpu.ecc.has_unplaced_errors {
        let message = "it has had uncorrected ECC errors that no remapped row explains";
        warnings.push(Problem::warning(ProblemCode::Memory, message));
    }
    if gpu.ecc.is_over_sram_threshold {
        let message = "its SRAM errors have passed NVIDIA's threshold for a replacement";
        warnings.push(Problem::warning(ProblemCode::SramThreshold, message));
    }
    if let Some(limit) = gpu.fabric_limit {
        let message = format!("its NVLink fabric {limit}");
        warnings.push(Problem::warning(ProblemCode::Fabric, message));
    }
    if !gpu.link_errors.is_empty() {
        let errors = text::listed(&gpu.link_errors, "and");
        let message = format!("its NVLinks have counted {errors}");
        warnings.push(Problem::warning(ProblemCode::Errors, message));
    }
    if gpu.unlicensed {
        let message = "it has no vGPU licence, without which the driver slows it down";
        warnings.push(Problem::warning(ProblemCode::Unlicensed, message));
    }
    warnings
}

/// The speed of a generation of PCIe, in GT/s.
fn speed_of(generation: u32) -> Option<f64> {
    let index = generation.checked_sub(1)? as usize;
    [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0].get(index).copied()
}
