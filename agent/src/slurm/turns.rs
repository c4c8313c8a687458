//! Counts a cluster's repairs by reservations, of which the controller lets only one have a name.
//!
//! A node in repair has `devagent-repair-N`, where N is at most `repair.max_nodes`. A node whose
//! repair has failed leaves `devagent-failed-NODE`, which starts too late to keep any job away.

use devagent_catalog::text;

use crate::base::failure::{Code, Result};
use crate::config::repair::RepairConfig;
use crate::slurm::node::SlurmNode;
use crate::slurm::tools::TIMEOUT;

const TURN: &str = "devagent-repair-";
const FAILURE: &str = "devagent-failed-";

/// devagent's reservations.
#[derive(Debug, Default)]
struct Reservations {
    turns: Vec<Reservation>,
    failures: Vec<Reservation>,
}

#[derive(Debug)]
struct Reservation {
    name: String,
    node: String,
}

#[derive(Debug, PartialEq)]
enum Decision {
    Go,
    Reserve(String),
    Wait(String),
    /// Too many repairs have failed.
    Stop(String),
}

impl Reservations {
    fn ask(node: &SlurmNode) -> Result<Self> {
        let arguments = ["--oneliner", "show", "reservation"];
        Self::parse(&node.tools.run("scontrol", &arguments, TIMEOUT)?)
    }

    fn parse(report: &str) -> Result<Self> {
        let mut found = Self::default();
        if !report.contains("ReservationName=") && !report.contains("No reservations") {
            return Err(Code::Failed.because("Slurm's list of reservations cannot be read"));
        }
        for line in report.lines() {
            let reservation = Reservation {
                name: field(line, "ReservationName=").to_owned(),
                node: field(line, "Nodes=").to_owned(),
            };
            if reservation.name.starts_with(TURN) {
                found.turns.push(reservation);
            } else if reservation.name.starts_with(FAILURE) {
                found.failures.push(reservation);
            }
        }
        Ok(found)
    }

    fn why_stopped(&self, limits: &RepairConfig) -> Option<String> {
        if self.failures.len() < usize::from(limits.max_failures.get()) {
            return None;
        }
        Some(format!(
            "repairs have failed on {}, so all have stopped until `devagent repair --resume`",
            nodes_of(&self.failures)
        ))
    }

    fn decide(&self, node: &str, limits: &RepairConfig, is_asked: bool) -> Decision {
        if self.turns.iter().any(|turn| turn.node == node) {
            return Decision::Go;
        }
        if !is_asked && let Some(reason) = self.why_stopped(limits) {
            return Decision::Stop(reason);
        }

        let max_nodes = limits.max_nodes.get();
        if self.turns.len() < usize::from(max_nodes) {
            for number in 1..=max_nodes {
                let name = format!("{TURN}{number}");
                if self.turns.iter().all(|turn| turn.name != name) {
                    return Decision::Reserve(name);
                }
            }
        }
        let nodes = nodes_of(&self.turns);
        Decision::Wait(format!(
            "repair.max_nodes is {max_nodes}, and it is the turn of {nodes}"
        ))
    }
}

fn field<'a>(line: &'a str, key: &str) -> &'a str {
    let mut words = line.split_whitespace();
    words
        .find_map(|word| word.strip_prefix(key))
        .unwrap_or_default()
}

fn nodes_of(reservations: &[Reservation]) -> String {
    let nodes = reservations.iter().map(|it| it.node.as_str());
    text::printable(&text::folded(nodes))
}

/// Takes a turn for this node, unless it has one. Returns why it has to wait. It fails while
/// the cluster's repairs are stopped.
pub fn take(node: &SlurmNode, limits: &RepairConfig, is_asked: bool) -> Result<Option<String>> {
    let name = match Reservations::ask(node)?.decide(&node.name, limits, is_asked) {
        Decision::Go => return Ok(None),
        Decision::Wait(reason) => return Ok(Some(reason)),
        Decision::Stop(reason) => return Err(Code::Failed.because(reason)),
        Decision::Reserve(name) => name,
    };
    let created = reserve(node, &name, "StartTime=now", "Duration=infinite");

    // Another node may have been faster, or have had the turn and failed since the first look.
    let reservations = Reservations::ask(node)?;
    match reservations.decide(&node.name, limits, is_asked) {
        Decision::Wait(reason) => Ok(Some(reason)),
        Decision::Stop(reason) => Err(Code::Failed.because(reason)),
        Decision::Reserve(_) => {
            created?;
            Ok(Some("its turn has been taken away".to_owned()))
        }
        Decision::Go => match reservations.why_stopped(limits) {
            Some(reason) if !is_asked => {
                delete(node, &name)?;
                Err(Code::Failed.because(reason))
            }
            _ => Ok(None),
        },
    }
}

pub fn end(node: &SlurmNode) -> Result<()> {
    for turn in Reservations::ask(node)?.turns {
        if turn.node == node.name {
            delete(node, &turn.name)?;
        }
    }
    Ok(())
}

pub fn count_failure(node: &SlurmNode) -> Result<()> {
    let name = format!("{FAILURE}{}", node.name);
    let failures = Reservations::ask(node)?.failures;
    if failures.iter().any(|failure| failure.name == name) {
        return Ok(());
    }
    reserve(node, &name, "StartTime=now+520weeks", "Duration=1")
}

pub fn forget_failures(node: &SlurmNode) -> Result<()> {
    for failure in Reservations::ask(node)?.failures {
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

    fn decide(reservations: &[(&str, &str)], max_nodes: u16, is_asked: bool) -> Decision {
        let mut report = "ReservationName=course Nodes=n[1-9] NodeCnt=9\n".to_owned();
        for (name, node) in reservations {
            report += &format!("ReservationName=devagent-{name} Duration=1 Nodes={node}\n");
        }
        let limits = RepairConfig {
            max_nodes: max_nodes.try_into().unwrap(),
            ..RepairConfig::default()
        };
        let reservations = Reservations::parse(&report).unwrap();
        reservations.decide("n1", &limits, is_asked)
    }

    #[test]
    fn a_turn_is_the_lowest_free_name_while_few_enough_nodes_have_one() {
        let reserve = |number| Decision::Reserve(format!("devagent-repair-{number}"));
        assert_eq!(decide(&[], 1, false), reserve(1));
        assert_eq!(decide(&[("repair-1", "n2")], 2, false), reserve(2));
        assert_eq!(decide(&[("repair-4", "n1")], 1, false), Decision::Go);

        // The limit has been lowered, and a person's request waits too.
        let wait = "repair.max_nodes is 1, and it is the turn of n2".to_owned();
        assert_eq!(decide(&[("repair-4", "n2")], 1, true), Decision::Wait(wait));
    }

    #[test]
    fn failures_stop_the_agents_but_not_a_person() {
        let failures = [
            ("failed-n2", "n2"),
            ("failed-n3", "n3"),
            ("failed-n4", "n4"),
        ];
        assert!(matches!(decide(&failures, 1, false), Decision::Stop(_)));
        assert!(matches!(decide(&failures, 1, true), Decision::Reserve(_)));
        assert!(matches!(
            decide(&failures[1..], 1, false),
            Decision::Reserve(_)
        ));
    }

    #[test]
    fn an_empty_answer_is_no_count() {
        assert!(Reservations::parse("").is_err());
        assert!(Reservations::parse("No reservations in the system\n").is_ok());
    }
}
