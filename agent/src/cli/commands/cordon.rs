//! `cordon`, `uncordon` and `forget`: what an operator can do to a device.

use clap::Args;
use devagent_catalog::{Device, Inventory};
use hyper::Method;

use crate::base::failure::{Code, Result};
use crate::cli::{terminal, values, words};
use crate::client::backend;
use crate::config::global::Global;
use crate::protocol::devices::{CordonRequest, DeviceReport};

#[derive(Debug, Args)]
pub struct Target {
    /// Names, ids or UUIDs; a range such as gpu0-3; a kind or model such as gpu:a100; or a card's
    /// PCI address
    #[arg(required = true, value_name = "SELECTOR")]
    selectors: Vec<String>,
}

#[derive(Debug, Args)]
pub struct Cordon {
    #[command(flatten)]
    target: Target,
    /// Shown wherever the device is, and in Slurm's drain reason
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

enum Action {
    Cordon(CordonRequest),
    Uncordon,
    Forget,
}

impl Cordon {
    pub fn execute(self, global: &Global) -> Result<()> {
        let request = CordonRequest {
            reason: self.reason,
        };
        self.target.apply(global, &Action::Cordon(request))
    }
}

impl Target {
    pub fn uncordon(self, global: &Global) -> Result<()> {
        self.apply(global, &Action::Uncordon)
    }

    pub fn forget(self, global: &Global) -> Result<()> {
        self.apply(global, &Action::Forget)
    }

    /// Applies the action to each selected device, and prints how that device is afterwards.
    fn apply(&self, global: &Global, action: &Action) -> Result<()> {
        let agent = backend::need_agent(global, action.command())?;
        let inventory: Inventory = agent.minimal().get("/v1/devices")?;

        for device in values::select(&self.selectors, &inventory, "changed")? {
            let route = format!("/v1/devices/{}", device.id);
            match action {
                Action::Cordon(request) => {
                    agent.send(&Method::PUT, &format!("{route}/cordon"), request)?
                }
                Action::Uncordon => agent.send(&Method::DELETE, &format!("{route}/cordon"), &())?,
                Action::Forget => agent.send(&Method::POST, &format!("{route}/forget"), &())?,
            }

            let line = match agent.get::<DeviceReport>(&route) {
                Ok(report) => describe_state(&report.device),
                Err(failure) if failure.code == Code::Unknown => {
                    format!("{} is no longer listed", device.name)
                }
                Err(failure) => return Err(failure),
            };
            terminal::print(&terminal::wrapped("", 2, &line))?;
        }
        Ok(())
    }
}

impl Action {
    fn command(&self) -> &'static str {
        match self {
            Self::Cordon(_) => "cordon",
            Self::Uncordon => "uncordon",
            Self::Forget => "forget",
        }
    }
}

/// `gpu3 is cordoned: overheating; job 4711 still holds it`
fn describe_state(device: &Device) -> String {
    let state = words::non_empty(words::health(device).join("; also "))
        .unwrap_or_else(|| device.health().state.to_string());
    let mut line = format!("{} is {state}", device.name);
    if !device.usable() {
        for holder in &device.occupancy.holders {
            line += &format!("; {} {} still holds it", holder.kind, holder.id);
        }
    }
    line
}
