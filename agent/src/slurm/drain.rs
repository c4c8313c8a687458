//! Drains this node, and undoes devagent's own drain.

use devagent_catalog::text;

use crate::base::failure::{Code, Result};
use crate::slurm::node::SlurmNode;
use crate::slurm::tools::TIMEOUT;

/// The reason of every drain that devagent makes starts with this. It undoes no other drain.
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
pub enum Action {
    Drain(String),
    Resume,
    /// The node is in service, as it should be.
    LeaveInService,
    /// devagent has drained the node for this very reason.
    LeaveDrained(String),
    /// Someone else has taken the node out of service.
    LeaveToOthers,
    /// `scontrol reboot ASAP` drains a node too, and keeps the reason that it finds.
    LeaveForReboot,
}

/// The reason of a drain for these faults, or `None` if there is no fault.
pub(super) fn reason(faults: &[String]) -> Option<String> {
    if faults.is_empty() {
        return None;
    }

    // Slurm strips quotes, and its reports have no way to escape anything.
    let whole = text::printable(&format!("{MARK}{}", faults.join("; ")))
        .replace(['"', '\''], "")
        .replace('[', "(")
        .replace(']', ")");
    let cut: String = whole.chars().take(REASON_LIMIT).collect();
    Some(cut.trim_end().to_owned())
}

impl NodeState {
    pub fn ask(node: &SlurmNode) -> Result<Self> {
        let hint = "the node's name is SLURMD_NODENAME, else the host's";
        let report = node
            .tools
            .node_info(&node.name, "StateComplete:200,Reason:1000")
            .map_err(|failure| failure.code.because(format!("{failure} ({hint})")))?;
        Self::parse(&report).ok_or_else(|| {
            Code::Failed.because(format!(
                "Slurm has no node {} in any partition ({hint})",
                node.name
            ))
        })
    }

    fn parse(report: &str) -> Option<Self> {
        let (state, reason) = report.lines().next()?.split_once(' ')?;
        let flags = state
            .split('+')
            .map(|flag| flag.trim_end_matches('*').to_ascii_uppercase())
            .collect();
        Some(Self {
            flags,
            reason: reason.trim().to_owned(),
        })
    }

    fn has_flag(&self, prefixes: &[&str]) -> bool {
        self.flags
            .iter()
            .any(|flag| prefixes.iter().any(|prefix| flag.starts_with(prefix)))
    }

    /// Whether Slurm starts no job on the node.
    pub fn is_out(&self) -> bool {
        self.has_flag(&["DRAIN", "FAIL", "DOWN"])
    }

    pub(super) fn is_drained(&self) -> bool {
        self.has_flag(&["DRAIN"])
    }

    pub(super) fn is_rebooting(&self) -> bool {
        self.has_flag(&["REBOOT"])
    }

    /// A reboot has been asked for, and has not begun.
    pub(super) fn awaits_reboot(&self) -> bool {
        self.has_flag(&["REBOOT_REQUESTED"])
    }

    pub(super) fn is_silent(&self) -> bool {
        self.has_flag(&["NOT_RESPONDING"])
    }

    pub(super) fn has_own_reason(&self) -> bool {
        self.reason.starts_with(MARK)
    }

    pub fn has_jobs(&self) -> bool {
        self.has_flag(&["ALLOC", "MIX", "COMPLETING"])
    }

    /// `wanted` is the reason for which the node should be drained, if there is one.
    pub(super) fn action(&self, wanted: Option<String>) -> Action {
        if self.is_out() && !self.has_own_reason() {
            return Action::LeaveToOthers;
        }
        match wanted {
            Some(wanted) if self.is_out() && self.reason == wanted => Action::LeaveDrained(wanted),
            Some(wanted) => Action::Drain(wanted),
            None if !self.is_out() => Action::LeaveInService,
            None if self.is_rebooting() => Action::LeaveForReboot,
            None => Action::Resume,
        }
    }
}

impl Action {
    pub(super) fn apply(&self, node: &SlurmNode) -> Result<()> {
        match self {
            Self::Drain(reason) => node
                .tools
                .update_node(&node.name, &["state=drain", &format!("reason={reason}")]),
            // Unlike `state=resume`, this leaves a node down that is down for another cause.
            Self::Resume => node.tools.update_node(&node.name, &["state=undrain"]),
            _ => Ok(()),
        }
    }

    /// Whether a drain of devagent's is in force afterwards.
    pub(super) fn leaves_own_drain(&self) -> bool {
        matches!(
            self,
            Self::Drain(_) | Self::LeaveDrained(_) | Self::LeaveForReboot
        )
    }
}

/// The jobs that the controller has put on this node, suspended ones included. This fetches the
/// list of all jobs.
pub(super) fn jobs_on(node: &SlurmNode) -> Result<Vec<u64>> {
    let arguments = [
        "--noheader",
        "--all",
        "--nodelist",
        &node.name,
        "--format",
        "%A",
    ];
    let report = node.tools.run("squeue", &arguments, TIMEOUT)?;
    Ok(report
        .split_whitespace()
        .filter_map(|id| id.parse().ok())
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAULT: &str = "devagent: gpu0 cordoned";

    #[test]
    fn only_devagents_own_drain_is_undone_and_never_before_a_reboot() {
        for (report, wanted, action) in [
            ("idle none", None, Action::LeaveInService),
            (
                "mixed+reboot_requested none",
                Some(FAULT),
                Action::Drain(FAULT.to_owned()),
            ),
            (
                "idle+drain devagent: gpu0 cordoned",
                Some(FAULT),
                Action::LeaveDrained(FAULT.to_owned()),
            ),
            ("idle+drain devagent: gpu0 cordoned", None, Action::Resume),
            (
                "mixed+drain+reboot_requested devagent: gpu0 cordoned",
                None,
                Action::LeaveForReboot,
            ),
            (
                "down*+drain+reboot_issued devagent: gpu0 cordoned : reboot issued",
                None,
                Action::LeaveForReboot,
            ),
            ("idle+drain fans", Some(FAULT), Action::LeaveToOthers),
        ] {
            let state = NodeState::parse(report).unwrap();
            assert_eq!(state.action(wanted.map(str::to_owned)), action, "{report}");
        }
    }

    #[test]
    fn a_reason_has_only_what_slurm_gives_back_unchanged() {
        assert_eq!(reason(&[]), None);
        let faults = ["gpu0 \"hot\" [now]".to_owned(), "it's\nlost".to_owned()];
        assert_eq!(
            reason(&faults).unwrap(),
            "devagent: gpu0 hot (now); its\\nlost"
        );
        assert_eq!(
            reason(&["é".repeat(500)]).unwrap().chars().count(),
            REASON_LIMIT
        );
    }
}
