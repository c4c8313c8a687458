//! `cordon`, `uncordon` and `forget`: what an operator can do to a device.

use clap::Args;
use devagent_catalog::{Inventory, SelectError, Selector};
use itertools::Itertools;
use serde::Serialize;
use ureq_proto::http::Method;

use crate::base::failure::{Code, Result};
use crate::cli::terminal;
use crate::client::backend;
use crate::config::global::Global;
use crate::protocol::devices::{CordonRequest, DeviceReport};

#[derive(Debug, Args)]
pub struct Target {
    /// Names, ids or UUIDs; a range such as gpu0-3; a kind or model such as gpu:a100; or a card's PCI address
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

impl Cordon {
    pub fn execute(self, global: &Global) -> Result<()> {
        self.target.apply(global, "cordon", &Method::PUT, "cordon", &CordonRequest { reason: self.reason })
    }
}

impl Target {
    pub fn uncordon(self, global: &Global) -> Result<()> {
        self.apply(global, "uncordon", &Method::DELETE, "cordon", &())
    }

    pub fn forget(self, global: &Global) -> Result<()> {
        self.apply(global, "forget", &Method::POST, "forget", &())
    }

    /// Prints how each device is afterwards.
    fn apply(
        &self,
        global: &Global,
        command: &str,
        method: &Method,
        route: &str,
        body: &(impl Serialize + Default),
    ) -> Result<()> {
        let agent = backend::need_agent(global, command)?;
        let inventory: Inventory = agent.minimal().get("/v1/devices")?;
        let selectors = Selector::parse_all(&self.selectors, &inventory)?;
        let is_idle = |selector: &&Selector| !inventory.devices.iter().any(|device| selector.matches(device));
        if let Some(idle) = selectors.iter().find(is_idle) {
            return Err(Code::Usage.because(format!("no device matches \"{idle}\", so nothing was changed")));
        }
        if selectors.is_empty() {
            return Err(SelectError::Empty.into());
        }
        let devices =
            inventory.devices.iter().filter(|device| selectors.iter().any(|selector| selector.matches(device)));
        for device in devices {
            agent.send(method, &format!("/v1/devices/{}/{route}", device.id), body)?;
            let line = match agent.get(&format!("/v1/devices/{}", device.id)) {
                Ok(DeviceReport { device, .. }) => {
                    let reason =
                        device.health().reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
                    let holders = device
                        .occupancy
                        .holders
                        .iter()
                        .filter(|_| !device.usable())
                        .map(|holder| format!("; {} {} still holds it", holder.kind, holder.id))
                        .join("");
                    format!("{} is {}{reason}{holders}", device.name, device.health().state)
                }
                Err(failure) if failure.code == Code::Unknown => format!("{} is no longer listed", device.name),
                Err(failure) => return Err(failure),
            };
            terminal::print(&terminal::wrapped("", 2, &line))?;
        }
        Ok(())
    }
}
