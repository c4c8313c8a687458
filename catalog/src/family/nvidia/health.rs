//! A card's health, from what NVML has said of it.

use crate::family::nvidia::card::is_driven;
use crate::family::nvidia::report::{FabricFault, NvmlGpu, NvmlReport, NvmlStatus, RecoveryAction};
use crate::family::nvidia::signs::Ecc;
use crate::model::device::{Device, Numbering};
use crate::model::fault::{Check, Counts, Fault, FaultSource, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::health::Health;
use crate::model::problem::Problem;
use crate::root::Root;
use crate::text;

const CLEARS_ON_RESET: &str = "the GPU is reset";
const FINISH_UPDATE: &str = "reboot, or reload the nvidia modules, to finish the driver update";

/// All that is known of one card.
pub(super) struct Evidence<'a> {
    pub report: Option<&'a NvmlReport>,
    /// NVML's last answer for this card.
    pub gpu: Option<&'a NvmlGpu>,
    /// The version of the installed `libcuda`, where it is not the loaded driver's.
    pub mismatched_libcuda: Option<&'a str>,
}

/// Whether the driver has a card that NVML has not opened. NVML looks for cards only when it
/// starts.
pub fn has_unopened_card(devices: &[Device], report: &NvmlReport) -> bool {
    if report.status != NvmlStatus::Answered {
        return false;
    }
    devices
        .iter()
        .filter(|card| is_driven(card) && card.number(Numbering::Minor).is_some())
        .any(|card| !report.has_gpu_at(card.pci))
}

/// Sets the card's health, and adds the notes that go with it.
pub(super) fn assess(root: &Root, card: &mut Device, evidence: &Evidence<'_>) {
    let health = health_of(root, card, evidence);
    card.set_health(health);

    if let Some(note) = evidence.gpu.and_then(recovery_note) {
        card.notes.push(note);
    }
}

fn health_of(root: &Root, card: &mut Device, evidence: &Evidence<'_>) -> Health {
    if card.nodes.is_empty() {
        return Health::incomplete(
            "/proc/driver/nvidia does not give its minor",
            "the driver has set it up",
        );
    }

    if let Some(report) = evidence.report
        && report.status == NvmlStatus::Pending
    {
        let mut health = Health::incomplete(
            "waiting for NVML's first answer",
            "NVML answers or times out",
        );
        health.awaits_first_answer = true;
        return health;
    }

    if let Some(installed) = evidence.mismatched_libcuda {
        let loaded = card.driver_version.as_deref().unwrap_or_default();
        let reason = format!("libcuda {installed} does not match the loaded driver, {loaded}");
        return card.advise_on(Health::incomplete(reason, "the two match"), FINISH_UPDATE);
    }

    let faults = evidence.gpu.map(faults_of).unwrap_or_default();
    if !faults.is_empty() {
        return Health::of_faults(faults);
    }
    health_without_fault(root, card, evidence)
}

/// The faults that an operator can acknowledge come last, so that the summary names the others.
fn faults_of(gpu: &NvmlGpu) -> Vec<Fault> {
    if let Some(fault) = reach_fault(gpu) {
        return vec![fault];
    }

    let faults = [
        remap_fault(gpu),
        repair_fault(&gpu.ecc),
        gpu.recovery_action.and_then(recovery_fault),
        gpu.fabric_fault.as_ref().map(fabric_fault),
        gpu.prohibited.then(compute_mode_fault),
        gpu.retirement_pending.then(retirement_fault),
        latched_fault(gpu),
    ];
    faults.into_iter().flatten().collect()
}

fn nvml_fault(code: FaultCode, remedy: Remedy, reason: impl Into<String>, clears: &str) -> Fault {
    Fault::new(code, remedy, reason, clears).with_source(FaultSource::Nvml)
}

/// A fault that a reset mends.
fn reset_fault(code: FaultCode, reason: impl Into<String>) -> Fault {
    nvml_fault(code, Remedy::Reset, reason, CLEARS_ON_RESET)
}

/// A fault that nothing mends.
fn final_fault(code: FaultCode, reason: &str) -> Fault {
    nvml_fault(code, Remedy::Replace, reason, "the GPU is replaced")
}

fn reach_fault(gpu: &NvmlGpu) -> Option<Fault> {
    let reason = if gpu.lost {
        "NVML reports that the GPU is lost".to_owned()
    } else {
        format!("NVML cannot open it: {}", gpu.unreachable.as_ref()?)
    };
    Some(nvml_fault(
        FaultCode::Lost,
        Remedy::Reboot,
        reason,
        "NVML reaches it again",
    ))
}

fn remap_fault(gpu: &NvmlGpu) -> Option<Fault> {
    let fault = if gpu.remap_failed {
        final_fault(FaultCode::RemapFailed, "a row remapping has failed")
    } else if gpu.remap_pending {
        reset_fault(FaultCode::RemapPending, "a row remapping is pending")
    } else {
        return None;
    };
    Some(fault.found_by(Check::Memory))
}

fn retirement_fault() -> Fault {
    let reason = "a page retirement after an ECC error is pending";
    reset_fault(FaultCode::RetirementPending, reason).found_by(Check::Memory)
}

fn compute_mode_fault() -> Fault {
    nvml_fault(
        FaultCode::ComputeMode,
        Remedy::Inspect,
        "its compute mode is Prohibited",
        "`nvidia-smi -c` sets another mode",
    )
}

/// The fault for memory or a processor that the card cannot repair, or repairs at its next reset.
fn repair_fault(ecc: &Ecc) -> Option<Fault> {
    if ecc.is_unrepairable {
        let reason = "it has memory that cannot be repaired";
        return Some(final_fault(FaultCode::Unrepairable, reason));
    }

    let reason = if ecc.channel_repair_pending {
        "the repair of a memory channel is pending"
    } else if ecc.tpc_repair_pending {
        "the repair of a TPC is pending"
    } else {
        return None;
    };
    Some(reset_fault(FaultCode::RepairPending, reason))
}

/// The fault for a recovery action that stops every job.
fn recovery_fault(action: RecoveryAction) -> Option<Fault> {
    match action {
        RecoveryAction::Reboot => Some(nvml_fault(
            FaultCode::RecoveryAction,
            Remedy::Reboot,
            "the driver's recovery action is a reboot",
            "the node reboots",
        )),
        RecoveryAction::Reset | RecoveryAction::DrainAndReset => Some(reset_fault(
            FaultCode::RecoveryAction,
            "the driver's recovery action is a reset",
        )),
        RecoveryAction::DrainPeerTraffic | RecoveryAction::RecoverImexDomain => None,
    }
}

/// The note for a recovery action that stops only some jobs.
fn recovery_note(gpu: &NvmlGpu) -> Option<Problem> {
    match gpu.recovery_action? {
        RecoveryAction::DrainPeerTraffic => Some(Problem::note(
            "the driver asks for its peer-to-peer traffic to stop",
            "end the jobs on it",
        )),
        RecoveryAction::RecoverImexDomain => Some(Problem::note(
            "the driver asks for its IMEX domain to be recovered",
            "restart nvidia-imex",
        )),
        RecoveryAction::Reboot | RecoveryAction::Reset | RecoveryAction::DrainAndReset => None,
    }
}

fn fabric_fault(fault: &FabricFault) -> Fault {
    let reason = match fault {
        FabricFault::Unfinished => "its NVLink fabric registration has not finished".to_owned(),
        FabricFault::Failed(error) => format!("its NVLink fabric registration has failed: {error}"),
        FabricFault::Unhealthy => "its NVLink fabric is unhealthy".to_owned(),
    };
    let remedy = match fault {
        FabricFault::Unfinished => Remedy::Wait,
        FabricFault::Failed(_) | FabricFault::Unhealthy => Remedy::Inspect,
    };
    nvml_fault(
        FaultCode::Fabric,
        remedy,
        reason,
        "Fabric Manager has registered it with a healthy fabric",
    )
}

/// ECC errors and lost links make one fault, so that a new error of either kind latches again after
/// the other kind was acknowledged.
fn latched_fault(gpu: &NvmlGpu) -> Option<Fault> {
    let count = gpu.uncorrected_errors.max(gpu.ecc.sram_errors);
    let errors = usize::try_from(count).unwrap_or(usize::MAX);
    let links_lost = gpu.links_lost.unwrap_or(0);
    if errors == 0 && links_lost == 0 {
        return None;
    }

    // SRAM errors stay in view while MIG instances hide the remapped rows.
    let (memory_errors, check) = if gpu.uncorrected_errors > 0 {
        (
            text::counted(errors, "uncorrected ECC error"),
            Check::Memory,
        )
    } else {
        let rounded = text::counted(errors, "uncorrected SRAM error");
        (format!("at least {rounded}"), Check::General)
    };
    let memory_reason = format!("{memory_errors} since its last reset");
    let links_reason = format!("it has lost {}", text::counted(links_lost, "NVLink"));
    let counts = Counts::from([
        ("ecc".to_owned(), count),
        ("links_lost".to_owned(), links_lost as u64),
    ]);

    let fault = if links_lost == 0 {
        reset_fault(FaultCode::Ecc, memory_reason).found_by(check)
    } else if errors == 0 {
        nvml_fault(
            FaultCode::PeerLinks,
            Remedy::Reset,
            links_reason,
            "they are up again",
        )
        .found_by(Check::Links)
    } else {
        reset_fault(
            FaultCode::Ecc,
            format!("{memory_reason}, and {links_reason}"),
        )
    };
    Some(fault.counted(counts))
}

/// The health of a card whose last answer shows no fault. That means only as much as NVML has
/// checked.
fn health_without_fault(root: &Root, card: &mut Device, evidence: &Evidence<'_>) -> Health {
    let Some(report) = evidence.report else {
        return Health::unchecked();
    };

    match &report.status {
        NvmlStatus::Answered => match evidence.gpu {
            Some(gpu) if gpu.denied => note_denial(card),
            Some(gpu) => health_as_far_as_checked(gpu),
            None if is_denied(root, card, report) => note_denial(card),
            None => Health::faulty(nvml_fault(
                FaultCode::Lost,
                Remedy::Inspect,
                "the driver has it, but NVML does not count it",
                "NVML reaches it",
            )),
        },
        NvmlStatus::Pending | NvmlStatus::Off => Health::unchecked(),
        NvmlStatus::Mismatch => {
            let health = Health::faulty(nvml_fault(
                FaultCode::DriverMismatch,
                Remedy::Reboot,
                "NVML's version does not match the loaded driver",
                "the two match",
            ));
            card.advise_on(health, FINISH_UPDATE)
        }
        NvmlStatus::Failed(error) => {
            let health = Health::unknown(format!("NVML failed: {error}"));
            card.advise_on(
                health,
                "see whether nvidia-smi answers, and read the kernel log",
            )
        }
        NvmlStatus::NoLibrary(error) => {
            card.notes.push(Problem::note(
                format!("memory, links and XID errors are unknown without NVML: {error}"),
                "install the driver's libnvidia-ml.so.1, or name it with --nvml-library",
            ));
            Health::unchecked()
        }
    }
}

/// NVML leaves out, or refuses, the cards that a device cgroup or a file's mode keeps from its
/// process.
fn is_denied(root: &Root, card: &Device, report: &NvmlReport) -> bool {
    card.nodes.iter().any(|node| root.at(node).is_denied())
        || report.gpus.iter().any(|gpu| gpu.denied)
}

/// Notes that this process may not open the card, and returns the health of such a card.
fn note_denial(card: &mut Device) -> Health {
    card.notes.push(Problem::note(
        "this process may not open it, so NVML's facts are unknown",
        "ask an agent, or run outside the job",
    ));
    Health::unchecked()
}

fn health_as_far_as_checked(gpu: &NvmlGpu) -> Health {
    for (query, error) in &gpu.failed {
        if query.can_find_fault() {
            return Health::unknown(format!("NVML failed to give its {query}: {error}"));
        }
    }

    let mut unchecked = Vec::new();
    if gpu.remap_hidden {
        unchecked.push(Check::Memory);
    }
    // A link that was down from the start may never have been connected, or may be one that an
    // earlier agent saw fail.
    if gpu.links_down > 0 && gpu.links_lost.is_none() {
        unchecked.push(Check::Links);
    }
    Health::healthy_without_checks(unchecked)
}
