//! The nodes that a cluster's file can name, and those that it lacks.

use devagent_catalog::fleet::Report;
use devagent_catalog::text;
use itertools::Itertools;

use crate::formats::slurm::hostlist;

/// In slurm.conf, these stand for other nodes.
const RESERVED_NAMES: [&str; 2] = ["all", "default"];

#[derive(Debug, Default)]
pub struct ClusterFile {
    pub text: String,
    /// The nodes that have given a report, and that the text lacks.
    pub left_out: Vec<LeftOut>,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct LeftOut {
    pub node: String,
    pub reason: String,
}

#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    /// The node's name in Slurm: its own, up to the first dot.
    pub name: &'a str,
    pub full_name: &'a str,
    pub report: &'a Report,
}

impl ClusterFile {
    /// The nodes whose names Slurm takes, in the order of those names. The others are left out.
    pub(super) fn members<'a>(&mut self, reports: &'a [Report]) -> Vec<Member<'a>> {
        let candidates = reports.iter().map(Member::of).collect_vec();
        let uses = candidates.iter().counts_by(|member| member.name);

        let mut members = Vec::new();
        for member in candidates {
            if !is_node_name(member.name) {
                self.leave_out(
                    member,
                    "Slurm takes no such name; give the report --node-name",
                );
            } else if uses[member.name] > 1 {
                self.leave_out(member, "another node has the same name up to the first dot");
            } else {
                members.push(member);
            }
        }
        members.sort_by(|a, b| text::natural(a.name, b.name));
        members
    }

    pub(super) fn leave_out(&mut self, member: Member<'_>, reason: &str) {
        self.left_out.push(LeftOut {
            node: member.full_name.to_owned(),
            reason: reason.to_owned(),
        });
    }
}

impl<'a> Member<'a> {
    fn of(report: &'a Report) -> Self {
        let full_name = report.node.as_deref().unwrap_or_default();
        Self {
            name: full_name.split('.').next().unwrap_or_default(),
            full_name,
            report,
        }
    }
}

fn is_node_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        && !RESERVED_NAMES
            .iter()
            .any(|reserved| name.eq_ignore_ascii_case(reserved))
}

/// A list that every release reads. Slurm 22.05 takes no text after a range, so a name that does
/// not end in its number stays whole.
pub(super) fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let (numbered, others): (Vec<&str>, Vec<&str>) = names
        .into_iter()
        .partition(|name| name.ends_with(|c: char| c.is_ascii_digit()));
    let folded = hostlist::fold(numbered);

    let mut parts = others;
    if !folded.is_empty() {
        parts.insert(0, &folded);
    }
    parts.join(",")
}
