//! `ping`: whether the agent is at work, for probes and scripts.

use crate::cli::Global;
use crate::door::{self, Method};
use crate::failure::Result;

pub fn execute(global: &Global) -> Result<()> {
    door::need_agent(global, "ping")?.order(Method::Get, "/healthz", &())
}
