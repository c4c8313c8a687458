//! Whose turn it is to be repaired. Slurm keeps a cluster's turns as reservations, and Kubernetes as
//! Leases. In both, only one can have a name.

use std::collections::BTreeSet;

use devagent_catalog::text;

/// A turn's name is this and a number, which is at most `repair.max_nodes`.
pub const TURN_PREFIX: &str = "devagent-repair-";
pub const FAILURE_PREFIX: &str = "devagent-failed-";

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_nodes: u16,
    /// `None` for a repair that a person has asked for.
    pub max_failures: Option<u16>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Go,
    /// The turn of this name is free.
    Take(String),
    Wait(String),
    /// Too many repairs have failed.
    Stop(String),
}

/// A turn or a failure, as the cluster keeps it.
#[derive(Debug)]
pub struct Entry {
    pub name: String,
    pub node: String,
}

#[derive(Debug, Default)]
pub struct Count {
    pub turns: Vec<Entry>,
    pub failures: Vec<Entry>,
}

impl Count {
    pub fn why_stopped(&self, limits: Limits) -> Option<String> {
        let failed = nodes_of(&self.failures);
        if failed.len() < usize::from(limits.max_failures?) {
            return None;
        }
        Some(format!(
            "repairs have failed on {}, so all have stopped until `devagent repair --resume`",
            text::printable(&text::folded(failed))
        ))
    }

    pub fn decide(&self, node: &str, limits: Limits) -> Decision {
        if self.turns.iter().any(|turn| turn.node == node) {
            return Decision::Go;
        }
        if let Some(reason) = self.why_stopped(limits) {
            return Decision::Stop(reason);
        }

        let max_nodes = limits.max_nodes;
        if self.turns.len() < usize::from(max_nodes) {
            for number in 1..=max_nodes {
                let name = format!("{TURN_PREFIX}{number}");
                if self.turns.iter().all(|turn| turn.name != name) {
                    return Decision::Take(name);
                }
            }
        }
        Decision::Wait(format!(
            "repair.max_nodes is {max_nodes}, and it is the turn of {}",
            text::printable(&text::folded(nodes_of(&self.turns)))
        ))
    }
}

fn nodes_of(entries: &[Entry]) -> BTreeSet<&str> {
    entries.iter().map(|entry| entry.node.as_str()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decide(turns: &[(u8, &str)], failed: &[&str], max_nodes: u16) -> Decision {
        let mut count = Count::default();
        for (number, node) in turns {
            count.turns.push(Entry {
                name: format!("devagent-repair-{number}"),
                node: node.to_string(),
            });
        }
        for node in failed {
            count.failures.push(Entry {
                name: format!("devagent-failed-{node}"),
                node: node.to_string(),
            });
        }
        let limits = Limits {
            max_nodes,
            max_failures: Some(2),
        };
        count.decide("n1", limits)
    }

    #[test]
    fn a_turn_is_the_lowest_free_name_while_few_enough_nodes_have_one() {
        let take = |number| Decision::Take(format!("devagent-repair-{number}"));
        assert_eq!(decide(&[], &[], 1), take(1));
        assert_eq!(decide(&[(1, "n2"), (3, "n3")], &[], 3), take(2));

        // The limit has been lowered.
        assert_eq!(decide(&[(4, "n1")], &[], 1), Decision::Go);
        let wait = "repair.max_nodes is 1, and it is the turn of n2".to_owned();
        assert_eq!(decide(&[(4, "n2")], &[], 1), Decision::Wait(wait));
    }

    #[test]
    fn failures_count_once_a_node_and_stop_no_repair_that_has_begun() {
        assert!(matches!(decide(&[], &["n2", "n2"], 1), Decision::Take(_)));
        assert!(matches!(decide(&[], &["n2", "n3"], 1), Decision::Stop(_)));
        assert_eq!(decide(&[(1, "n1")], &["n2", "n3"], 1), Decision::Go);
    }
}
