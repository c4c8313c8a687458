//! Orders the launchers whose variables are set. Variables are inherited, so several launchers may
//! seem to have started a process. The innermost one did.

use devagent_catalog::text;

use crate::base::failure::Result;
use crate::base::process::Variables;
use crate::caller::launcher::ancestors::Ancestors;
use crate::caller::launcher::table;
use crate::config::launcher::Launcher;

pub(super) struct Nesting {
    /// From the innermost launcher outwards.
    pub launchers: Vec<Launcher>,
    /// Why the first of them counts as the innermost, or why there is none.
    pub reason: String,
}

/// A launcher whose variables are set.
struct Candidate {
    launcher: Launcher,
    /// How many ancestors have the same variables of this launcher as this process has.
    depth: usize,
    is_started_by_daemon: bool,
}

impl Nesting {
    pub fn detect(table: Vec<Launcher>, variables: &Variables, ancestors: &mut Ancestors) -> Self {
        let mut present = table;
        present.retain(|launcher| launcher.is_present(variables));
        match present.len() {
            0 => Self::new(present, "no known launcher's rank variable is set"),
            1 => Self::new(present, "its variables are set, and no other launcher's"),
            _ => Self::of_several(present, variables, ancestors),
        }
    }

    /// The user has named the launcher with `--launcher`.
    pub fn chosen(table: &[Launcher], name: &str, variables: &Variables) -> Result<Self> {
        if name == table::NONE {
            return Ok(Self::new(Vec::new(), "--launcher says so"));
        }
        let launcher = table::choose(table, name, variables)?;
        Ok(Self::new(vec![launcher], "--launcher names it"))
    }

    fn new(launchers: Vec<Launcher>, reason: &str) -> Self {
        Self {
            launchers,
            reason: reason.to_owned(),
        }
    }

    fn of_several(
        present: Vec<Launcher>,
        variables: &Variables,
        ancestors: &mut Ancestors,
    ) -> Self {
        let mut candidates = Vec::new();
        for launcher in present {
            let starter = ancestors.find_starter(&launcher, variables);
            candidates.push(Candidate {
                launcher,
                depth: starter.map_or(usize::MAX, |starter| starter.depth),
                is_started_by_daemon: starter.is_some_and(|starter| starter.is_daemon),
            });
        }
        // The sort is stable, so a tie keeps the order of the table.
        candidates.sort_by_key(|candidate| (candidate.depth, !candidate.is_started_by_daemon));

        let why = why_first(&candidates[0], &candidates[1]);
        let launchers: Vec<Launcher> = candidates
            .into_iter()
            .map(|candidate| candidate.launcher)
            .collect();
        let others = text::listed(launchers[1..].iter().map(|other| &other.name), "and");
        let reason = format!("the variables of {others} are set too, but {why}");
        Self { launchers, reason }
    }
}

fn why_first(first: &Candidate, second: &Candidate) -> &'static str {
    if first.depth < second.depth {
        "those were inherited from further out"
    } else if first.is_started_by_daemon && !second.is_started_by_daemon {
        "its own daemon started this process"
    } else {
        "it comes first in the table"
    }
}
