//! Drains this node, and undoes devagent's own drain.

use devagent_catalog::text;

use crate::base::failure::{Code, Result};
use crate::slurm::node::SlurmNode;
use crate::slurm::tools::DEADLINE;

/// Starts the reason of every drain that devagent makes, and so of those that it may undo.
const MARK: &str = "devagent: ";
const REASON_LIMIT: usize = 240;

/// The node as the controller has it.
#[derive(Debug)]
pub struct NodeState {
    flags: Vec<String>,
    reason: String,
}

/// What is to be done to the node.
#[derive(Debug, PartialEq)]
pub enum Step {
    Drain(String),
    Resume,
    /// It is in service, as it should be.
    LeaveInService,
    /// devagent has drained it for this very reason.
    LeaveDrained(String),
    /// Someone else has taken it out of service.
    LeaveToOthers,
    /// `scontrol reboot ASAP` drains a node too, and keeps the reason that it finds.
    LeaveForReboot,
}

/// Slurm strips quotes, and its reports have no way to escape anything.
pub fn reason(faults: &[String]) -> Option<String> {
    if faults.is_empty() {
        return None;
    }
    let text = text::printable(&format!("{MARK}{}", faults.join("; ")))
        .replace(['"', '\''], "")
        .replace('[', "(")
        .replace(']', ")");
    Some(text.chars().take(REASON_LIMIT).collect::<String>().trim_end().to_owned())
}

impl NodeState {
    /// For one node, sinfo fetches only that one, where scontrol would fetch all.
    pub fn ask(node: &SlurmNode) -> Result<Self> {
        let arguments =
            ["--noheader", "--all", "--Node", "--nodes", &node.name, "--Format", "StateComplete:200,Reason:1000"];
        let hint = "the node's name is SLURMD_NODENAME, else the host's";
        let report = node
            .tools
            .run("sinfo", &arguments, DEADLINE)
            .map_err(|failure| failure.code.because(format!("{failure} ({hint})")))?;
        Self::parse(&report)
            .ok_or_else(|| Code::Failed.because(format!("Slurm has no node {} in any partition ({hint})", node.name)))
    }

    fn parse(report: &str) -> Option<Self> {
        let (state, reason) = report.lines().next()?.split_once(' ')?;
        let flags = state.split('+').map(|flag| flag.trim_end_matches('*').to_ascii_uppercase()).collect();
        Some(Self { flags, reason: reason.trim().to_owned() })
    }

    fn has(&self, starts: &[&str]) -> bool {
        self.flags.iter().any(|flag| starts.iter().any(|start| flag.starts_with(start)))
    }

    /// Whether Slurm starts no job on it.
    pub fn is_out(&self) -> bool {
        self.has(&["DRAIN", "FAIL", "DOWN"])
    }

    pub fn has_jobs(&self) -> bool {
        self.has(&["ALLOC", "MIX", "COMPLETING"])
    }

    /// `wanted` is the reason for which it should be drained, if there is one.
    pub fn step(&self, wanted: Option<String>) -> Step {
        match wanted {
            _ if self.is_out() && !self.reason.starts_with(MARK) => Step::LeaveToOthers,
            Some(wanted) if self.is_out() && self.reason == wanted => Step::LeaveDrained(wanted),
            Some(wanted) => Step::Drain(wanted),
            None if !self.is_out() => Step::LeaveInService,
            None if self.has(&["REBOOT"]) => Step::LeaveForReboot,
            None => Step::Resume,
        }
    }
}

impl Step {
    pub fn take(&self, node: &SlurmNode) -> Result<()> {
        let name = format!("nodename={}", node.name);
        let update = |settings: &[&str]| node.tools.run("scontrol", &[&["update", &name], settings].concat(), DEADLINE);
        match self {
            Self::Drain(reason) => update(&["state=drain", &format!("reason={reason}")]).map(drop),
            // Unlike a resume, this leaves a node down that is down for another cause.
            Self::Resume => update(&["state=undrain"]).map(drop),
            _ => Ok(()),
        }
    }

    /// Whether a drain of devagent's is in force afterwards.
    pub fn leaves_own_drain(&self) -> bool {
        matches!(self, Self::Drain(_) | Self::LeaveDrained(_) | Self::LeaveForReboot)
    }
}

/// The jobs that the controller has put on this node, suspended ones included. This fetches the list of all jobs.
pub fn jobs_on(node: &SlurmNode) -> Result<Vec<u64>> {
    let arguments = ["--noheader", "--all", "--nodelist", &node.name, "--format", "%A"];
    Ok(node.tools.run("squeue", &arguments, DEADLINE)?.split_whitespace().filter_map(|id| id.parse().ok()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_devagents_own_drain_is_undone_and_never_before_a_reboot() {
        let fault = || Some("devagent: gpu0 cordoned".to_owned());
        for (report, wanted, step) in [
            ("idle none", None, Step::LeaveInService),
            ("mixed+reboot_requested none", fault(), Step::Drain(fault().unwrap())),
            ("idle+drain devagent: gpu0 cordoned", fault(), Step::LeaveDrained(fault().unwrap())),
            ("idle+drain devagent: gpu0 cordoned", None, Step::Resume),
            ("mixed+drain+reboot_requested devagent: gpu0 cordoned", None, Step::LeaveForReboot),
            ("down*+drain+reboot_issued devagent: gpu0 cordoned : reboot issued", None, Step::LeaveForReboot),
            ("idle+drain fans", fault(), Step::LeaveToOthers),
        ] {
            assert_eq!(NodeState::parse(report).unwrap().step(wanted), step, "{report}");
        }
    }
}
