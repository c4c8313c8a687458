//! What a task's variables say of its job: the id that `squeue` shows, the account and the run.

use devagent_exporters::slurm::JobLabel;

use crate::base::process::Variables;

const ARRAY_JOB_ID: &str = "SLURM_ARRAY_JOB_ID";
const COMPONENT_PREFIX: &str = "SLURM_JOB_ID_HET_GROUP_";

pub(super) fn from_variables(job: u64, variables: &Variables) -> JobLabel {
    JobLabel {
        id: as_component(job, variables).or_else(|| as_task(variables)),
        account: variables
            .get("SLURM_JOB_ACCOUNT")
            .filter(|name| !name.is_empty())
            .cloned(),
        restarts: number(variables, "SLURM_RESTART_COUNT").unwrap_or(0),
    }
}

/// A job that an array's task has submitted inherits that task's variables, so only the controller
/// can tell the two apart. The task that has the array's own number is beyond doubt.
pub(super) fn may_be_inherited(job: u64, variables: &Variables) -> bool {
    number::<u64>(variables, ARRAY_JOB_ID).is_some_and(|array| array != job)
}

fn as_task(variables: &Variables) -> Option<String> {
    let array: u64 = number(variables, ARRAY_JOB_ID)?;
    let task: u64 = number(variables, "SLURM_ARRAY_TASK_ID")?;
    Some(format!("{array}_{task}"))
}

fn as_component(job: u64, variables: &Variables) -> Option<String> {
    let leader: u64 = number(variables, &format!("{COMPONENT_PREFIX}0"))?;
    for name in variables.keys() {
        if let Some(offset) = name.strip_prefix(COMPONENT_PREFIX)
            && let Ok(offset) = offset.parse::<u32>()
            && number(variables, name) == Some(job)
        {
            return Some(format!("{leader}+{offset}"));
        }
    }
    None
}

fn number<T: std::str::FromStr>(variables: &Variables, name: &str) -> Option<T> {
    variables.get(name)?.parse().ok()
}
