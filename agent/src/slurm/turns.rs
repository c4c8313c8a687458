//! Counts a cluster's repairs by reservations, of which the controller lets only one have a name.
//!
//! A node in repair has `devagent-repair-N`, where N is at most `repair.max_nodes`. A node whose
//! repair has failed leaves `devagent-failed-NODE`, which starts too late to keep any job away.

use devagent_exporters::turns::{Count, Decision, Entry, FAILURE_PREFIX, TURN_PREFIX};

use crate::base::failure::{Code, Result};
use crate::config::repair::RepairConfig;
use crate::slurm::node::SlurmNode;
use crate::slurm::tools::TIMEOUT;

fn count(node: &SlurmNode) -> Result<Count> {
    let arguments = ["--oneliner", "show", "reservation"];
    parse(&node.tools.run("scontrol", &arguments, TIMEOUT)?)
}

fn parse(report: &str) -> Result<Count> {
    if !report.contains("ReservationName=") && !report.contains("No reservations") {
        return Err(Code::Failed.because("Slurm's list of reservations cannot be read"));
    }

    let mut count = Count::default();
    for line in report.lines() {
        let reservation = Entry {
            name: field(line, "ReservationName=").to_owned(),
            node: field(line, "Nodes=").to_owned(),
        };
        if reservation.name.starts_with(TURN_PREFIX) {
            count.turns.push(reservation);
        } else if reservation.name.starts_with(FAILURE_PREFIX) {
            count.failures.push(reservation);
        }
    }
    Ok(count)
}

fn field<'a>(line: &'a str, key: &str) -> &'a str {
    let mut words = line.split_whitespace();
    words
        .find_map(|word| word.strip_prefix(key))
        .unwrap_or_default()
}

/// Takes a turn for this node, unless it has one. Returns why it has to wait. It fails while
/// the cluster's repairs are stopped.
pub fn take(node: &SlurmNode, config: &RepairConfig, is_asked: bool) -> Result<Option<String>> {
    let limits = config.limits(is_asked);
    let name = match count(node)?.decide(&node.name, limits) {
        Decision::Go => return Ok(None),
        Decision::Wait(reason) => return Ok(Some(reason)),
        Decision::Stop(reason) => return Err(Code::Failed.because(reason)),
        Decision::Take(name) => name,
    };
    let created = reserve(node, &name, "StartTime=now", "Duration=infinite");

    // Another node may have been faster, or have had the turn and failed since the first look.
    let reservations = count(node)?;
    match reservations.decide(&node.name, limits) {
        Decision::Wait(reason) => Ok(Some(reason)),
        Decision::Stop(reason) => Err(Code::Failed.because(reason)),
        Decision::Take(_) => {
            created?;
            Ok(Some("its turn has been taken away".to_owned()))
        }
        Decision::Go => match reservations.why_stopped(limits) {
            Some(reason) => {
                delete(node, &name)?;
                Err(Code::Failed.because(reason))
            }
            None => Ok(None),
        },
    }
}

pub fn end(node: &SlurmNode) -> Result<()> {
    for turn in count(node)?.turns {
        if turn.node == node.name {
            delete(node, &turn.name)?;
        }
    }
    Ok(())
}

pub fn count_failure(node: &SlurmNode) -> Result<()> {
    let name = format!("{FAILURE_PREFIX}{}", node.name);
    let failures = count(node)?.failures;
    if failures.iter().any(|failure| failure.name == name) {
        return Ok(());
    }
    reserve(node, &name, "StartTime=now+520weeks", "Duration=1")
}

pub fn forget_failures(node: &SlurmNode) -> Result<()> {
    for failure in count(node)?.failures {
        delete(node, &failure.name)?;
    }
    Ok(())
}

fn reserve(node: &SlurmNode, name: &str, start: &str, duration: &str) -> Result<()> {
    let arguments = [
        "create",
        "reservation",
        &format!("ReservationName={name}"),
        &format!("Nodes={}", node.name),
        "Users=root",
        start,
        duration,
        // Without the last, Slurm may put another node in the place of one that is drained.
        "Flags=IGNORE_JOBS,OVERLAP,STATIC_ALLOC",
    ];
    node.tools.run("scontrol", &arguments, TIMEOUT)?;
    Ok(())
}

fn delete(node: &SlurmNode, name: &str) -> Result<()> {
    let arguments = ["delete", &format!("ReservationName={name}")];
    node.tools.run("scontrol", &arguments, TIMEOUT)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decide(reservations: &[(&str, &str)], is_asked: bool) -> Decision {
        let mut report = "ReservationName=course Nodes=n[1-9] NodeCnt=9\n".to_owned();
        for (name, node) in reservations {
            report += &format!("ReservationName=devagent-{name} Duration=1 Nodes={node}\n");
        }
        parse(&report)
            .unwrap()
            .decide("n1", RepairConfig::default().limits(is_asked))
    }

    #[test]
    fn only_devagents_reservations_are_turns() {
        assert!(matches!(decide(&[], false), Decision::Take(_)));
        assert_eq!(decide(&[("repair-1", "n1")], false), Decision::Go);
        // A person's request waits too.
        assert!(matches!(
            decide(&[("repair-1", "n2")], true),
            Decision::Wait(_)
        ));
    }

    #[test]
    fn failures_stop_the_agents_but_not_a_person() {
        let failures = [
            ("failed-n2", "n2"),
            ("failed-n3", "n3"),
            ("failed-n4", "n4"),
        ];
        assert!(matches!(decide(&failures, false), Decision::Stop(_)));
        assert!(matches!(decide(&failures, true), Decision::Take(_)));
        assert!(matches!(decide(&failures[1..], false), Decision::Take(_)));
    }

    #[test]
    fn an_empty_answer_is_no_count() {
        assert!(parse("").is_err());
        assert!(parse("No reservations in the system\n").is_ok());
    }
}
