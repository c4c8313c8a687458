//! One entry of the launcher table: the variables in which a launcher gives a process its ranks.

use itertools::Itertools;
use serde::Deserialize;

use crate::base::process::Variables;
use crate::protocol::leases::Visible;

/// Slurm gives the steps of a batch script and of an interactive shell the ids from this one up.
pub const FIRST_RESERVED_STEP: u32 = 0xffff_fff0;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Launcher {
    pub name: String,
    #[serde(default)]
    pub aliases: Names,
    /// Each of these variables must hold a number, or this launcher did not start the process.
    #[serde(default)]
    requires: Names,
    pub rank: Names,
    #[serde(default)]
    pub size: Names,
    #[serde(default)]
    pub local_rank: Names,
    #[serde(default)]
    pub local_size: Names,
    #[serde(default)]
    pub node_rank: Names,
    /// How many nodes the launch has.
    #[serde(default)]
    nodes: Names,
    #[serde(default)]
    job: Names,
    #[serde(default)]
    step: Names,
    /// While one of these variables is set, the launcher gives each rank its own devices to choose
    /// among, so the ranks form no gang.
    #[serde(default)]
    pub binding: Names,
    /// The programs that fork the launcher's ranks.
    #[serde(default)]
    pub daemons: Names,
    pub visible: Option<Visible>,
    /// The CPUs of the launcher's daemon are the job's, so `--bind cores` may replace the binding
    /// that the launcher has given a rank.
    #[serde(default)]
    pub rebind: bool,
}

/// One name, or several to try in turn.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "OneOrMany")]
pub struct Names(Vec<String>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a name or a list of names")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl From<OneOrMany> for Names {
    fn from(names: OneOrMany) -> Self {
        match names {
            OneOrMany::One(name) => Self(vec![name]),
            OneOrMany::Many(names) => Self(names),
        }
    }
}

/// A variable that is set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Variable<'v> {
    pub name: &'v str,
    pub value: &'v str,
}

impl Names {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.iter().any(|other| other == name)
    }

    /// The first of these variables that is set.
    pub fn find<'v>(&self, variables: &'v Variables) -> Option<Variable<'v>> {
        self.iter()
            .find_map(|pattern| find_variable(pattern, variables))
    }

    pub fn number(&self, variables: &Variables) -> Option<u32> {
        self.find(variables)?.value.trim().parse().ok()
    }
}

/// A pattern is a name, which may have a `*`. It must then match exactly one variable.
fn find_variable<'v>(pattern: &str, variables: &'v Variables) -> Option<Variable<'v>> {
    let (name, value) = match pattern.split_once('*') {
        None => variables.get_key_value(pattern)?,
        Some((prefix, suffix)) => variables
            .iter()
            .filter(|(name, _)| name.starts_with(prefix) && name.ends_with(suffix))
            .exactly_one()
            .ok()?,
    };
    Some(Variable { name, value })
}

impl Launcher {
    /// Whether this launcher's variables are set. They may have been inherited from further out.
    pub fn is_present(&self, variables: &Variables) -> bool {
        self.rank.number(variables).is_some()
            && self
                .requires
                .iter()
                .all(|name| holds_ordinary_number(name, variables))
    }

    /// The variables that one rank shares with its own wrappers, and with no other process.
    pub fn signature<'v>(&self, variables: &'v Variables) -> [Option<Variable<'v>>; 6] {
        [
            &self.rank,
            &self.size,
            &self.local_rank,
            &self.local_size,
            &self.job,
            &self.step,
        ]
        .map(|names| names.find(variables))
    }

    /// The job and the step, as in `1234.0`, if the launcher names them.
    pub fn job(&self, variables: &Variables) -> Option<String> {
        let job = self.job.find(variables)?.value;
        // torchrun's id is `none` unless the user gives one.
        if job.is_empty() || job == "none" {
            return None;
        }

        match self.step.find(variables) {
            Some(step) => Some(format!("{job}.{}", step.value)),
            None => Some(job.to_owned()),
        }
    }

    /// How many ranks run on this node.
    pub fn local_size(&self, variables: &Variables) -> Option<u32> {
        self.local_size
            .number(variables)
            .or_else(|| self.local_size_from_list(variables))
            .or_else(|| self.local_size_from_totals(variables))
    }

    /// Slurm lists the counts of all nodes in one variable.
    fn local_size_from_list(&self, variables: &Variables) -> Option<u32> {
        let list = self.local_size.find(variables)?.value;
        count_at(list, self.node_rank.number(variables)?)
    }

    /// The totals give the local size of a launch on one node, or with one rank on each node.
    fn local_size_from_totals(&self, variables: &Variables) -> Option<u32> {
        let size = self.size.number(variables)?;
        let nodes = self.nodes.number(variables)?;
        if nodes == 1 {
            Some(size)
        } else if nodes == size {
            Some(1)
        } else {
            None
        }
    }
}

/// Whether the variable holds a number that is not the id of one of Slurm's reserved steps.
fn holds_ordinary_number(name: &str, variables: &Variables) -> bool {
    let Some(value) = variables.get(name) else {
        return false;
    };
    value
        .parse::<u32>()
        .is_ok_and(|number| number < FIRST_RESERVED_STEP)
}

/// One node's entry in a list such as `2(x3),1`, which stands for 2, 2, 2, 1.
fn count_at(list: &str, node: u32) -> Option<u32> {
    let mut nodes_to_skip = node;
    for entry in list.split(',') {
        let repeated = entry
            .strip_suffix(')')
            .and_then(|entry| entry.split_once("(x"));
        let (count, times) = repeated.unwrap_or((entry, "1"));
        let times: u32 = times.parse().ok()?;
        if nodes_to_skip < times {
            return count.parse().ok();
        }
        nodes_to_skip -= times;
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_counts_is_read_at_the_node() {
        let counts = (0..5)
            .map(|node| super::count_at("2(x3),1", node))
            .collect::<Vec<_>>();
        assert_eq!(counts, [Some(2), Some(2), Some(2), Some(1), None]);
    }
}
