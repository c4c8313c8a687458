//! A card's health, from what NVML has said of it.

use crate::family::nvidia::card::is_driven;
use crate::family::nvidia::report::{FabricFault, NvmlGpu, NvmlReport, NvmlStatus, RecoveryAction};
use crate::model::device::{Device, Numbering};
use crate::model::health::{Check, Counts, Health};
use crate::model::problem::Problem;
use crate::root::Root;
use crate::text;

const RESET: &str = "the GPU is reset";
const FINISH_UPDATE: &str = "reboot, or reload the nvidia modules, to finish the driver update";

/// All that is known of one card.
pub(super) struct Evidence<'a> {
    pub report: Option<&'a NvmlReport>,
    /// NVML's last answer for this card.
    pub gpu: Option<&'a NvmlGpu>,
    /// The version of the installed libraries, where it is not the loaded driver's.
    pub other_libraries: Option<&'a str>,
}

/// Whether the driver has a card that NVML has not opened. NVML looks for cards only when it starts.
pub fn has_unopened_card(devices: &[Device], report: &NvmlReport) -> bool {
    let is_opened = |card: &Device| report.gpus.iter().any(|gpu| gpu.pci == card.pci);
    report.status == NvmlStatus::Answered
        && devices.iter().any(|card| is_driven(card) && card.number(Numbering::Minor).is_some() && !is_opened(card))
}

pub(super) fn judge(root: &Root, card: &mut Device, evidence: &Evidence<'_>) {
    let status = evidence.report.map(|report| &report.status);
    let health = if card.nodes.is_empty() {
        Health::incomplete("/proc/driver/nvidia does not give its minor", "the driver has set it up")
    } else if status == Some(&NvmlStatus::Pending) {
        let mut waiting = Health::incomplete("waiting for NVML's first answer", "NVML answers or times out");
        waiting.awaits_first_answer = true;
        waiting
    } else if let Some(installed) = evidence.other_libraries {
        let loaded = card.driver_version.as_deref().unwrap_or_default();
        let problem = format!("libcuda {installed} does not match the loaded driver, {loaded}");
        card.advise_on(Health::incomplete(problem, "the two match"), FINISH_UPDATE)
    } else if let Some(fault) = evidence.gpu.and_then(fault) {
        fault
    } else {
        without_fault(root, card, evidence)
    };
    card.set_health(health);
    card.notes.extend(evidence.gpu.and_then(recovery_note));
}

/// The faults that an operator can acknowledge come last, so that an acknowledgement hides no other.
fn fault(gpu: &NvmlGpu) -> Option<Health> {
    let of_memory = |health: Health| health.found_by(Check::Memory);
    Some(match gpu {
        NvmlGpu { lost: true, .. } => Health::unhealthy("NVML reports that the GPU is lost", "NVML reaches it again"),
        NvmlGpu { unreachable: Some(why), .. } => {
            Health::unhealthy(format!("NVML cannot open it: {why}"), "NVML reaches it again")
        }
        NvmlGpu { remap_failed: true, .. } => {
            of_memory(Health::unhealthy("a row remapping has failed", "the GPU is replaced"))
        }
        NvmlGpu { remap_pending: true, .. } => of_memory(Health::unhealthy("a row remapping is pending", RESET)),
        NvmlGpu { recovery_action: Some(RecoveryAction::Reboot), .. } => {
            Health::unhealthy("the driver's recovery action is a reboot", "the node reboots")
        }
        NvmlGpu { recovery_action: Some(RecoveryAction::Reset | RecoveryAction::DrainAndReset), .. } => {
            Health::unhealthy("the driver's recovery action is a reset", RESET)
        }
        NvmlGpu { fabric_fault: Some(fault), .. } => {
            let reason = match fault {
                FabricFault::Unfinished => "its NVLink fabric registration has not finished".to_owned(),
                FabricFault::Failed(why) => format!("its NVLink fabric registration has failed: {why}"),
                FabricFault::Unhealthy => "its NVLink fabric is unhealthy".to_owned(),
            };
            Health::unhealthy(reason, "Fabric Manager has registered it with a healthy fabric")
        }
        NvmlGpu { prohibited: true, .. } => {
            Health::unhealthy("its compute mode is Prohibited", "`nvidia-smi -c` sets another mode")
        }
        NvmlGpu { retirement_pending: true, .. } => {
            of_memory(Health::unhealthy("a page retirement after an ECC error is pending", RESET))
        }
        NvmlGpu { uncorrected_errors: 1.., .. } | NvmlGpu { links_lost: Some(1..), .. } => latched_fault(gpu),
        _ => return None,
    })
}

/// One reason names both kinds, so that a new error latches again after the other was acknowledged.
fn latched_fault(gpu: &NvmlGpu) -> Health {
    let errors = usize::try_from(gpu.uncorrected_errors).unwrap_or(usize::MAX);
    let links = gpu.links_lost.unwrap_or(0);
    let of_memory = format!("{} since its last reset", text::counted(errors, "uncorrected ECC error"));
    let of_links = format!("it has lost {}", text::counted(links, "NVLink"));
    let counts = Counts::from([("ecc".to_owned(), gpu.uncorrected_errors), ("links_lost".to_owned(), links as u64)]);
    match (errors, links) {
        (_, 0) => Health::counted(of_memory, RESET, counts).found_by(Check::Memory),
        (0, _) => Health::counted(of_links, "they are up again", counts).found_by(Check::Links),
        _ => Health::counted(format!("{of_memory}, and {of_links}"), RESET, counts),
    }
}

/// NVML's last answer shows no fault, which means only as much as NVML has checked.
fn without_fault(root: &Root, card: &mut Device, evidence: &Evidence<'_>) -> Health {
    let Some(report) = evidence.report else { return Health::unchecked() };
    let note = match &report.status {
        NvmlStatus::Answered => match evidence.gpu {
            Some(gpu) if !gpu.denied => return answered(gpu),
            None if !is_denied(root, card, report) => {
                return Health::unhealthy("the driver has it, but NVML does not count it", "NVML reaches it");
            }
            _ => Problem::note(
                "this process may not open it, so NVML's facts are unknown",
                "ask an agent, or run outside the job",
            ),
        },
        NvmlStatus::Pending | NvmlStatus::Off => return Health::unchecked(),
        NvmlStatus::Mismatch => {
            let health = Health::unhealthy("NVML's version does not match the loaded driver", "the two match");
            return card.advise_on(health, FINISH_UPDATE);
        }
        NvmlStatus::Failed(why) => {
            let health = Health::unknown(format!("NVML failed: {why}"));
            return card.advise_on(health, "see whether nvidia-smi answers, and read the kernel log");
        }
        NvmlStatus::NoLibrary(why) => {
            let problem = format!("memory, links and XID errors are unknown without NVML: {why}");
            Problem::note(problem, "install the driver's libnvidia-ml.so.1, or name it with --nvml-library")
        }
    };
    card.notes.push(note);
    Health::unchecked()
}

/// NVML leaves out, or refuses, the cards that a device cgroup or a file's mode keeps from its process.
fn is_denied(root: &Root, card: &Device, report: &NvmlReport) -> bool {
    card.nodes.iter().any(|node| root.at(node).is_denied()) || report.gpus.iter().any(|gpu| gpu.denied)
}

fn answered(gpu: &NvmlGpu) -> Health {
    if let Some((query, why)) = gpu.failed.iter().find(|(query, _)| query.can_find_fault()) {
        return Health::unknown(format!("NVML failed to give its {query}: {why}"));
    }
    // A link that was down from the start may never have been connected, or may be one that an earlier agent saw fail.
    let has_doubtful_links = gpu.links_down > 0 && gpu.links_lost.is_none();
    let unchecked = [gpu.remap_hidden.then_some(Check::Memory), has_doubtful_links.then_some(Check::Links)];
    Health::healthy_but_for(unchecked.into_iter().flatten())
}

/// What stops only some jobs.
fn recovery_note(gpu: &NvmlGpu) -> Option<Problem> {
    match gpu.recovery_action? {
        RecoveryAction::DrainPeerTraffic => {
            Some(Problem::note("the driver asks for its peer-to-peer traffic to stop", "end the jobs on it"))
        }
        RecoveryAction::RecoverImexDomain => {
            Some(Problem::note("the driver asks for its IMEX domain to be recovered", "restart nvidia-imex"))
        }
        _ => None,
    }
}
