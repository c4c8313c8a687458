//! A card's health, from what NVML has said of it.

use crate::family::nvidia::card::is_driven;
use crate::family::nvidia::report::{FabricFault, NvmlGpu, NvmlReport, NvmlStatus, RecoveryAction};
use crate::family::nvidia::signs::Ecc;
use crate::model::device::{Device, Numbering};
use crate::model::health::{Check, Counts, Health};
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

    if let Some(fault) = evidence.gpu.and_then(first_fault) {
        return fault;
    }
    health_without_fault(root, card, evidence)
}

/// The faults that an operator can acknowledge come last, so that an acknowledgement hides no
/// other.
fn first_fault(gpu: &NvmlGpu) -> Option<Health> {
    if gpu.lost {
        return Some(Health::unhealthy(
            "NVML reports that the GPU is lost",
            "NVML reaches it again",
        ));
    }
    if let Some(error) = &gpu.unreachable {
        let reason = format!("NVML cannot open it: {error}");
        return Some(Health::unhealthy(reason, "NVML reaches it again"));
    }
    if gpu.remap_failed {
        return Some(memory_fault(
            "a row remapping has failed",
            "the GPU is replaced",
        ));
    }
    if gpu.remap_pending {
        return Some(memory_fault("a row remapping is pending", CLEARS_ON_RESET));
    }
    if let Some(fault) = repair_fault(&gpu.ecc) {
        return Some(fault);
    }
    if let Some(fault) = gpu.recovery_action.and_then(recovery_fault) {
        return Some(fault);
    }
    if let Some(fault) = &gpu.fabric_fault {
        return Some(fabric_fault(fault));
    }
    if gpu.prohibited {
        return Some(Health::unhealthy(
            "its compute mode is Prohibited",
            "`nvidia-smi -c` sets another mode",
        ));
    }
    if gpu.retirement_pending {
        return Some(memory_fault(
            "a page retirement after an ECC error is pending",
            CLEARS_ON_RESET,
        ));
    }
    latched_fault(gpu)
}

fn memory_fault(reason: &str, clears: &str) -> Health {
    Health::unhealthy(reason, clears).found_by(Check::Memory)
}

/// The fault for memory or a processor that the card cannot repair, or repairs at its next reset.
fn repair_fault(ecc: &Ecc) -> Option<Health> {
    let (reason, clears) = if ecc.is_unrepairable {
        (
            "it has memory that cannot be repaired",
            "the GPU is replaced",
        )
    } else if ecc.channel_repair_pending {
        ("the repair of a memory channel is pending", CLEARS_ON_RESET)
    } else if ecc.tpc_repair_pending {
        ("the repair of a TPC is pending", CLEARS_ON_RESET)
    } else {
        return None;
    };
    Some(Health::unhealthy(reason, clears))
}

/// The fault for a recovery action that stops every job.
fn recovery_fault(action: RecoveryAction) -> Option<Health> {
    match action {
        RecoveryAction::Reboot => Some(Health::unhealthy(
            "the driver's recovery action is a reboot",
            "the node reboots",
        )),
        RecoveryAction::Reset | RecoveryAction::DrainAndReset => Some(Health::unhealthy(
            "the driver's recovery action is a reset",
            CLEARS_ON_RESET,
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

fn fabric_fault(fault: &FabricFault) -> Health {
    let reason = match fault {
        FabricFault::Unfinished => "its NVLink fabric registration has not finished".to_owned(),
        FabricFault::Failed(error) => format!("its NVLink fabric registration has failed: {error}"),
        FabricFault::Unhealthy => "its NVLink fabric is unhealthy".to_owned(),
    };
    Health::unhealthy(
        reason,
        "Fabric Manager has registered it with a healthy fabric",
    )
}

/// ECC errors and lost links make one fault, so that a new error of either kind latches again after
/// the other kind was acknowledged.
fn latched_fault(gpu: &NvmlGpu) -> Option<Health> {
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

    let health = if links_lost == 0 {
        Health::counted(memory_reason, CLEARS_ON_RESET, counts).found_by(check)
    } else if errors == 0 {
        Health::counted(links_reason, "they are up again", counts).found_by(Check::Links)
    } else {
        let reason = format!("{memory_reason}, and {links_reason}");
        Health::counted(reason, CLEARS_ON_RESET, counts)
    };
    Some(health)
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
            None => Health::unhealthy(
                "the driver has it, but NVML does not count it",
                "NVML reaches it",
            ),
        },
        NvmlStatus::Pending | NvmlStatus::Off => Health::unchecked(),
        NvmlStatus::Mismatch => {
            let health = Health::unhealthy(
                "NVML's version does not match the loaded driver",
                "the two match",
            );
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
