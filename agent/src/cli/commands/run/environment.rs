//! The variables that give the command its ranks and its devices.

use std::process::Command;

use devagent_catalog::text;
use devagent_exporters::HpcRuntime;
use itertools::Itertools;
use strum::IntoEnumIterator;

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::caller::container::apptainer;
use crate::caller::launcher::{Field, Ranks};
use crate::cli::commands::run::container::Runtime;
use crate::cli::request::Allocation;
use crate::cli::terminal;
use crate::protocol::leases::Grant;

/// A variable that `--rank-env` asks for.
#[derive(Clone, Debug)]
pub(super) struct RankVariable {
    name: String,
    field: Field,
}

impl RankVariable {
    /// Parses `NAME=FIELD`.
    pub fn parse(text: &str) -> Result<Self> {
        match text.split_once('=') {
            None | Some(("", _)) => {
                Err(Code::Usage.because("give NAME=FIELD, as in SLURM_NTASKS=size"))
            }
            Some((name, field)) => Ok(Self {
                name: name.to_owned(),
                field: parse_field(field)?,
            }),
        }
    }
}

fn parse_field(word: &str) -> Result<Field> {
    let name = word.replace('-', "_");
    if let Some(field) = Field::iter().find(|field| field.to_string() == name) {
        return Ok(field);
    }

    let known = Field::iter().map(|field| field.to_string()).collect_vec();
    let message = text::unknown("field", word, known.iter().map(String::as_str));
    Err(Code::Usage.because(message))
}

/// devagent's own variable for a field, such as `DEVAGENT_LOCAL_RANK`.
fn own_variable(field: Field) -> String {
    format!("DEVAGENT_{}", field.to_string().to_ascii_uppercase())
}

/// devagent's own rank variables and the `extra` ones, as far as their values are known.
pub(super) fn rank_variables(ranks: &Ranks, extra: &[RankVariable]) -> Vec<(String, String)> {
    let mut variables = Vec::new();
    for field in Field::iter() {
        if let Some(value) = ranks.get(field) {
            variables.push((own_variable(field), value.to_string()));
        }
    }

    for RankVariable { name, field } in extra {
        match ranks.get(*field) {
            Some(value) => variables.push((name.clone(), value.to_string())),
            None => terminal::warn(format_args!(
                "{name} is left as it is: the {field} is unknown (see `devagent rank`)"
            )),
        }
    }
    variables
}

/// Where a value is unknown, the command must not inherit the value of an outer launcher.
pub(super) fn remove_rank_variables(command: &mut Command) {
    for field in Field::iter() {
        command.env_remove(own_variable(field));
    }
}

pub(super) fn set_devices(
    command: &mut Command,
    allocation: &Allocation,
    runtime: Option<Runtime>,
    inherited: &Variables,
) {
    let grant = allocation.grant_under(inherited);
    for name in &grant.unset {
        command.env_remove(name);
    }
    command.envs(&grant.env);

    if runtime == Some(Runtime::Hpc(HpcRuntime::Apptainer)) {
        remove_apptainer_overrides(command, &allocation.grant);
    }
}

/// Removes the variables by which Apptainer would override the grant's values, or add devices.
fn remove_apptainer_overrides(command: &mut Command, grant: &Grant) {
    for name in grant.unset.iter().chain(grant.env.keys()) {
        command.env_remove(format!("APPTAINERENV_{name}"));
        command.env_remove(format!("SINGULARITYENV_{name}"));
    }
    for name in apptainer::device_variables() {
        command.env_remove(name);
    }
}
