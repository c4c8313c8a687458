//! `ping`: whether the agent is at work, for probes and scripts.

use clap::Args;
use devagent_catalog::text;
use hyper::Method;

use crate::base::failure::{Code, Result};
use crate::client::backend;
use crate::config::global::Global;
use crate::protocol::agent::{Status, own_instance};

#[derive(Debug, Args)]
pub struct Ping {
    /// Also fail until the agent serves the kubelet, or if its DEVAGENT_INSTANCE is not this
    /// command's
    #[arg(long)]
    ready: bool,
}

impl Ping {
    pub fn execute(self, global: &Global) -> Result<()> {
        let agent = backend::need_agent(global, "ping")?;
        agent.send(&Method::GET, "/healthz", &())?;
        if self.ready {
            check_ready(agent.get("/v1/status")?)?;
        }
        Ok(())
    }
}

fn check_ready(status: Status) -> Result<()> {
    if let Some(own) = own_instance()
        && status.instance != Some(own)
    {
        let message = "another agent serves this node, and this one waits for it to end";
        return Err(Code::Failed.because(message));
    }
    if !status.awaits.is_empty() {
        let awaited = text::listed(status.awaits, "and");
        return Err(Code::Failed.because(format!("the agent waits for {awaited}")));
    }
    Ok(())
}
