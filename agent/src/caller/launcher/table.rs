//! The launchers that are known: the site's own, and the built-in ones of `table.toml`.

use devagent_catalog::text;
use itertools::Itertools;
use serde::Deserialize;

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::config::launcher::Launcher;

/// The value of `--launcher` that stands for no launcher at all.
pub(super) const NONE: &str = "none";

#[derive(Deserialize)]
struct BuiltIn {
    launchers: Vec<Launcher>,
}

/// The config's entries come first, from its last one backwards. Each replaces those of the same
/// name that follow.
pub(super) fn load(configured: &[Launcher]) -> Vec<Launcher> {
    let built_in: BuiltIn =
        toml::from_str(include_str!("table.toml")).expect("the built-in launchers are valid");
    configured
        .iter()
        .rev()
        .cloned()
        .chain(built_in.launchers)
        .unique_by(|launcher| launcher.name.clone())
        .collect()
}

/// The launcher that `--launcher` names. It must have given this process a rank.
pub(super) fn choose(table: &[Launcher], name: &str, variables: &Variables) -> Result<Launcher> {
    let Some(launcher) = table
        .iter()
        .find(|launcher| names_of(launcher).contains(&name))
    else {
        let known = table.iter().flat_map(names_of).chain([NONE]);
        return Err(Code::Usage.because(text::unknown("launcher", name, known)));
    };

    if launcher.rank.number(variables).is_none() {
        let rank_variables = text::listed(launcher.rank.iter(), "or");
        return Err(Code::Usage.because(format!(
            "{name} did not start this process: {rank_variables} holds no rank"
        )));
    }
    Ok(launcher.clone())
}

fn names_of(launcher: &Launcher) -> impl Iterator<Item = &str> {
    std::iter::once(launcher.name.as_str()).chain(launcher.aliases.iter())
}
