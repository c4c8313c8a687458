//! How a command reaches the inventory and the ledger: through the agent, or in its own process.

mod client;
mod local;
pub mod private_folder;

use std::time::{Duration, Instant};

use devagent_catalog::{Device, Inventory, Request, Selector};
use devagent_exporters::{Format, Output};

pub use self::client::{Client, Method, encode};
use self::local::Local;
use crate::cli::Global;
use crate::config::Config;
use crate::desk::protocol::{DeviceReport, ExportQuery, Grant, LeaseList, LeaseRequest};
use crate::failure::{Code, Result};
use crate::machine::Purpose;
use crate::terminal;

pub enum Door {
    Agent(Client),
    Local(Box<Local>),
}

/// The agent, if this command is to use one.
pub fn agent(global: &Global) -> Option<Client> {
    let is_this_machine = global.socket.is_some() || (global.root.is_none() && global.demo.is_none());
    let socket = global.socket_path();
    // A socket behind a closed folder may well be there, and a second ledger would grant its devices twice.
    let exists = is_this_machine && socket.try_exists().unwrap_or(true);
    exists.then(|| Client::new(socket))
}

/// The agent, for a command that means nothing without one.
pub fn need_agent(global: &Global, what: &str) -> Result<Client> {
    agent(global).ok_or_else(|| {
        let why = match (&global.socket, global.root.is_some() || global.demo.is_some()) {
            (None, true) => "with --root or --demo, name its socket with --socket".to_owned(),
            _ => format!("there is none at {}; start `devagent serve`", global.socket_path().display()),
        };
        Code::Failed.because(format!("{what} needs the agent: {why}"))
    })
}

impl Door {
    /// For a command that only looks. It scans for itself if the agent does not answer.
    pub fn look(global: &Global) -> Result<(Self, Inventory)> {
        Self::look_for(global, Purpose::Look)
    }

    pub fn look_for(global: &Global, purpose: Purpose) -> Result<(Self, Inventory)> {
        if let Some(client) = agent(global) {
            match client.impatient().get("/v1/devices") {
                Ok(inventory) => return Ok((Self::Agent(client), inventory)),
                Err(failure) => {
                    terminal::warn(format_args!("{failure}; scanning instead, without its leases and cordons"))
                }
            }
        }
        let local = Self::local(global, purpose)?;
        let inventory = local.devices()?;
        Ok((local, inventory))
    }

    /// For a command that takes, lists or ends leases. It never goes around an agent.
    pub fn lease(global: &Global, purpose: Purpose) -> Result<Self> {
        agent(global).map_or_else(|| Self::local(global, purpose), |client| Ok(Self::Agent(client)))
    }

    fn local(global: &Global, purpose: Purpose) -> Result<Self> {
        if let Some(socket) = global.socket.as_ref().filter(|socket| !socket.exists()) {
            terminal::note(format_args!("there is no agent at {}", socket.display()));
        }
        Ok(Self::Local(Box::new(Local::open(global, purpose)?)))
    }

    /// The agent keeps its last good config, so a bad file does not stop its clients either.
    pub fn config(&self, global: &Global) -> Config {
        match self {
            Self::Local(local) => local.config.clone(),
            Self::Agent(_) => {
                global.config_file().load().inspect_err(|failure| terminal::warn(failure)).unwrap_or_default()
            }
        }
    }

    pub fn devices(&self) -> Result<Inventory> {
        match self {
            Self::Agent(client) => client.get("/v1/devices"),
            Self::Local(local) => local.look(|desk| Ok(desk.devices())),
        }
    }

    /// At least the devices that bear on a request. NICs can be most of the list, and a launch pays for each entry.
    pub fn devices_for(&self, request: &[String]) -> Result<Inventory> {
        match self {
            Self::Agent(client) if Request::is_for_accelerators(request) => client.get("/v1/devices?select=gpu,npu"),
            _ => self.devices(),
        }
    }

    pub fn report(&self, inventory: &Inventory, term: &str) -> Result<DeviceReport> {
        let device: &Device = Selector::one(term, inventory)?;
        match self {
            Self::Agent(client) => client.get(&format!("/v1/devices/{}", device.id)),
            Self::Local(_) => Ok(DeviceReport { device: device.clone(), history: Vec::new() }),
        }
    }

    pub fn export(&self, format: Format, query: ExportQuery) -> Result<Output> {
        match self {
            Self::Agent(client) => {
                client.get(&format!("/v1/export/{format}?{}", client::query(&ExportQuery { details: true, ..query })))
            }
            Self::Local(local) => local.look(|desk| desk.export(format, &query)),
        }
    }

    /// With `wait`, queues for that long and says for what.
    pub fn take(&mut self, request: &LeaseRequest, wait: Option<Duration>) -> Result<Grant> {
        let deadline = wait.map(|wait| Instant::now() + wait);
        let first_try = match self {
            Self::Agent(client) => client.lease(request, None),
            Self::Local(local) => local.lease(request, None),
        };
        let (busy, deadline) = match (first_try, deadline) {
            (Err(busy), Some(deadline)) if busy.code == Code::Busy => (busy, deadline),
            (answer, _) => return answer,
        };
        terminal::note(format_args!("waiting for {busy}"));
        match self {
            Self::Agent(client) => client.lease(request, Some(deadline)),
            Self::Local(local) => local.lease(request, Some(deadline)),
        }
    }

    pub fn leases(&self) -> Result<LeaseList> {
        match self {
            Self::Agent(client) => client.get("/v1/leases"),
            Self::Local(local) => local.look(crate::desk::Desk::leases),
        }
    }

    pub fn release(&self, id: &str) -> Result<()> {
        match self {
            Self::Agent(client) => client.order(Method::Delete, &format!("/v1/leases/{}", encode(id)), &()),
            Self::Local(local) => local.change(|desk| desk.release(crate::desk::Peer::own(), id)),
        }
    }
}
