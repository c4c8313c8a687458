//! `/v1/recover`, and the words for what `devagent recover` has given up.

use std::path::PathBuf;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub const OF_PODS: &str = "the pods that were last seen no longer count as holders";

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Recovery {
    /// One line for each thing that was given up. There is none if nothing stood in the way.
    pub given_up: Vec<String>,
}

pub fn of_health(kept: &[PathBuf]) -> String {
    format!(
        "the cordons and faults are lost, so cordon again what must stay out; kept: {}",
        list(kept)
    )
}

pub fn of_ledger(kept: &[PathBuf]) -> String {
    format!(
        "the leases have ended, though their programs may still run; kept: {}",
        list(kept)
    )
}

fn list(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display()).join(", ")
}
