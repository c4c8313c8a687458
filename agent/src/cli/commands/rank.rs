//! `rank`: which launcher started this process, and why devagent thinks so.

use clap::Args;
use strum::IntoEnumIterator;

use crate::base::failure::Result;
use crate::base::process;
use crate::caller::launcher::{Ancestors, DetectedLauncher, Field};
use crate::cli::{terminal, words};
use crate::config::global::Global;

#[derive(Debug, Args)]
pub struct Rank {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The launcher that started this process, in place of detecting it; or none
    #[arg(long, value_name = "NAME", env = "DEVAGENT_LAUNCHER")]
    launcher: Option<String>,
}

impl Rank {
    pub fn execute(self, global: &Global) -> Result<()> {
        let variables = process::own_environment();
        let config = global.config_file().load()?;
        let launcher = DetectedLauncher::detect(
            &config.launchers,
            self.launcher.as_deref(),
            &variables,
            Ancestors::of_this_process(),
        )?;

        if self.json {
            return terminal::print(&format!("{}\n", serde_json::json!(launcher.ranks)));
        }
        terminal::print(&describe(&launcher))
    }
}

fn describe(launcher: &DetectedLauncher<'_>) -> String {
    let name = launcher.ranks.launcher.as_deref().unwrap_or("none");
    let mut rows = vec![
        ("launcher".to_owned(), name.to_owned()),
        ("because".to_owned(), launcher.reason.clone()),
    ];
    if launcher.ranks.launcher.is_some() {
        for field in Field::iter() {
            rows.push((field.to_string(), describe_field(launcher, field)));
        }
    }
    words::rows(
        rows.iter()
            .map(|(label, text)| (label.as_str(), Some(text.clone()))),
    )
}

fn describe_field(launcher: &DetectedLauncher<'_>, field: Field) -> String {
    let Some(value) = launcher.ranks.get(field) else {
        return "unknown".to_owned();
    };
    match launcher.source(field) {
        Some(variable) => format!("{value}, from {variable}"),
        None => value.to_string(),
    }
}
