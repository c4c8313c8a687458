//! A command's way to the inventory and the ledger: through the agent, or in its own process.

use std::time::{Duration, Instant};

use devagent_catalog::{Inventory, Request, Selector};
use devagent_exporters::{Format, Output};
use hyper::Method;

use crate::base::beacon;
use crate::base::failure::{Code, Result};
use crate::base::time::Moment;
use crate::client::agent::{Client, encode};
use crate::client::local::{Answer, Local, wait};
use crate::client::notice::{Notice, Notify};
use crate::client::own_ledger;
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::leases::credentials::Credentials;
use crate::leases::export;
use crate::leases::holdings::{Holdings, SampledProcesses};
use crate::machine::scanner::Purpose;
use crate::protocol::agent::SlurmPolicy;
use crate::protocol::devices::DeviceReport;
use crate::protocol::exports::ExportQuery;
use crate::protocol::leases::{Grant, LeaseList, LeaseRequest, RenewRequest};

pub enum Backend {
    Agent(Client),
    Local(Box<Local>),
}

/// The agent, if this command is to use one.
pub fn find_agent(global: &Global) -> Result<Option<Client>> {
    let Some(socket) = global.agent_socket() else {
        return Ok(None);
    };
    if !beacon::has_agent(&socket) {
        return Ok(None);
    }

    let client = Client::new(socket.clone());
    let Some(demo) = &global.demo else {
        return Ok(Some(client));
    };
    match client.status() {
        Ok(status) if status.demo.as_ref() == Some(demo) => Ok(Some(client)),
        Ok(_) if global.demo_overrides_socket => Ok(None),
        Ok(_) => Err(Code::Usage.because(format!(
            "the agent at {} does not serve the demo {demo}; name only the demo or only the socket",
            socket.display()
        ))),
        // The command itself then finds that the agent does not answer.
        Err(_) => Ok(Some(client)),
    }
}

/// The agent, for a command that means nothing without one. `what` names that command.
pub fn need_agent(global: &Global, what: &str) -> Result<Client> {
    if let Some(client) = find_agent(global)? {
        return Ok(client);
    }

    let is_other_machine = global.root.is_some() || global.demo.is_some();
    let names_socket = global.socket.is_some() && !global.demo_overrides_socket;
    let why = if is_other_machine && !names_socket {
        "with --root or --demo, name its socket with --socket".to_owned()
    } else {
        format!(
            "there is none at {}; start `devagent serve`",
            global.socket_path().display()
        )
    };
    Err(Code::Failed.because(format!("{what} needs the agent: {why}")))
}

impl Backend {
    /// For a command that only reads. It scans for itself if the agent does not answer.
    pub fn for_reading(
        global: &Global,
        purpose: Purpose,
        notify: Notify,
    ) -> Result<(Self, Inventory)> {
        Self::for_reading_with(global, purpose, notify, || global.config_file().load())
    }

    /// As [`Self::for_reading`], where `config` gives the config for a scan.
    pub fn for_reading_with(
        global: &Global,
        purpose: Purpose,
        notify: Notify,
        config: impl FnOnce() -> Result<Config>,
    ) -> Result<(Self, Inventory)> {
        if let Some(client) = find_agent(global)? {
            let client = if purpose == Purpose::Use {
                client.minimal()
            } else {
                client
            };
            match client.impatient().get("/v1/devices") {
                Ok(inventory) => return Ok((Self::Agent(client), inventory)),
                // The agent is there, and a scan would show its cordoned devices as usable.
                Err(failure) if failure.code == Code::Limit => return Err(failure),
                Err(failure) => notify(Notice::Warning(format!(
                    "{failure}; scanning instead, with what it has saved"
                ))),
            }
        }

        let local = Self::local(global, config()?, purpose, notify)?;
        let inventory = local.devices()?;
        Ok((local, inventory))
    }

    /// For a command that takes, lists or ends leases. It never goes around an agent.
    pub fn for_leases(global: &Global, purpose: Purpose, notify: Notify) -> Result<Self> {
        match find_agent(global)? {
            Some(client) => Ok(Self::hand_over_to(client, global, notify)),
            None => Self::local(global, global.config_file().load()?, purpose, notify),
        }
    }

    /// Uses the agent, once it has been given the leases that this user took without it.
    fn hand_over_to(client: Client, global: &Global, notify: Notify) -> Self {
        if let Err(failure) = own_ledger::hand_over(global, &client, notify) {
            notify(Notice::Warning(format!(
                "the agent may not know the leases that you took without it: {failure}"
            )));
        }
        Self::Agent(client)
    }

    pub fn local(
        global: &Global,
        config: Config,
        purpose: Purpose,
        notify: Notify,
    ) -> Result<Self> {
        if let Some(socket) = &global.socket
            && !socket.exists()
        {
            notify(Notice::Note(format!(
                "there is no agent at {}",
                socket.display()
            )));
        }
        Ok(Self::Local(Box::new(Local::open(
            global, config, purpose, notify,
        )?)))
    }

    /// The agent keeps its last good config, so a bad file does not stop its clients either.
    pub fn config(&self, global: &Global, notify: Notify) -> Config {
        if let Self::Local(local) = self {
            return local.config.clone();
        }
        match global.config_file().load() {
            Ok(config) => config,
            Err(failure) => {
                notify(Notice::Warning(failure.message));
                Config::default()
            }
        }
    }

    /// What the config says to Slurm's hooks. A running agent's config counts, wherever its file
    /// is.
    pub fn slurm_policy(&self, global: &Global, notify: Notify) -> SlurmPolicy {
        if let Self::Agent(client) = self
            && let Ok(status) = client.status()
            && let Some(policy) = status.slurm
        {
            return policy;
        }
        self.config(global, notify).slurm_policy()
    }

    pub fn devices(&self) -> Result<Inventory> {
        match self {
            Self::Agent(client) => client.get("/v1/devices"),
            Self::Local(local) => {
                let holdings = local.holdings(SampledProcesses::new());
                let mut inventory = holdings.devices(&local.published.inventory);
                local.viewer().hide_in_inventory(&mut inventory);
                Ok(inventory)
            }
        }
    }

    /// At least the devices that bear on a request, without their leases. NICs can be most of the
    /// list, and a launch pays for each entry.
    pub fn devices_for(&self, request: &[String]) -> Result<Inventory> {
        match self {
            Self::Agent(client) if Request::is_for_accelerators(request) => {
                let path = format!("/v1/devices?select={}", Selector::for_accelerators());
                client.minimal().get(&path)
            }
            Self::Agent(client) => client.minimal().get("/v1/devices"),
            Self::Local(local) => Ok(Inventory::clone(&local.published.inventory)),
        }
    }

    pub fn report(&self, inventory: &Inventory, term: &str) -> Result<DeviceReport> {
        let device = Selector::one(term, inventory)?;
        match self {
            Self::Agent(client) => {
                client.get(&format!("/v1/devices/{}", encode(device.id.as_str())))
            }
            Self::Local(_) => Ok(DeviceReport {
                device: device.clone(),
                history: Vec::new(),
            }),
        }
    }

    pub fn export(&self, format: Format, query: ExportQuery) -> Result<Output> {
        match self {
            Self::Agent(client) => client.export(format, query),
            Self::Local(local) => {
                let holdings = if export::needs_holdings(format, &query) {
                    local.holdings(SampledProcesses::new())
                } else {
                    Holdings::none()
                };
                export::render(&local.published, &holdings, format, &query, local.viewer())
            }
        }
    }

    /// Takes a lease. With `wait`, a busy request queues for that long, and the user is told why.
    pub fn take(
        &mut self,
        global: &Global,
        request: &LeaseRequest,
        wait: Option<Duration>,
        notify: Notify,
    ) -> Result<Grant> {
        let deadline = wait.map(|wait| Instant::now() + wait);
        match self.lease(global, request, None, notify) {
            Err(busy) if busy.code == Code::Busy && deadline.is_some() => {
                notify(Notice::Note(format!("waiting for {}", busy.as_wait())));
                self.lease(global, request, deadline, notify)
            }
            answer => answer,
        }
    }

    fn lease(
        &mut self,
        global: &Global,
        request: &LeaseRequest,
        deadline: Option<Instant>,
        notify: Notify,
    ) -> Result<Grant> {
        let local = match self {
            Self::Agent(client) => return client.lease(request, deadline),
            Self::Local(local) => local,
        };

        let viewer = local.viewer();
        // With no agent there is nobody to deceive, so the command believes its own job.
        let is_under_slurm = true;
        let caller = Credentials::own().caller(request, is_under_slurm, viewer)?;
        let answer = match deadline {
            Some(deadline) => wait::wait(local, request, &caller, deadline)?,
            None => local.lease(request, &caller)?,
        };

        match answer {
            Answer::Granted(mut grant) => {
                viewer
                    .hide_in_grant(&mut grant, request.format)
                    .map_err(|error| Code::Failed.because(error))?;
                Ok(*grant)
            }
            Answer::Overtaken => {
                Err(Code::Busy
                    .because("other users keep taking the same devices at the same moment"))
            }
            Answer::AskAgent(socket) => {
                *self = Self::hand_over_to(Client::new(socket), global, notify);
                self.lease(global, request, deadline, notify)
            }
        }
    }

    pub fn leases(&self) -> Result<LeaseList> {
        match self {
            Self::Agent(client) => client.get("/v1/leases"),
            Self::Local(local) => {
                let holdings = local.holdings(SampledProcesses::new());
                let mut list = holdings.list(&local.published.inventory, Moment::now())?;
                local.viewer().hide_in_leases(&mut list);
                Ok(list)
            }
        }
    }

    pub fn renew(&self, id: &str, ttl: Duration) -> Result<()> {
        let ttl_seconds = ttl.as_secs_f64();
        match self {
            Self::Agent(client) => client.send(
                &Method::PATCH,
                &lease_path(id),
                &RenewRequest { ttl_seconds },
            ),
            Self::Local(local) => local
                .renew(id, ttl_seconds)
                .map_err(|failure| local.viewer().redact_refusal(failure, id)),
        }
    }

    pub fn release(&self, id: &str) -> Result<()> {
        match self {
            Self::Agent(client) => client.send(&Method::DELETE, &lease_path(id), &()),
            Self::Local(local) => local
                .release(id)
                .map_err(|failure| local.viewer().redact_refusal(failure, id)),
        }
    }

    /// Gives up the state that cannot be read. Returns a line for each thing that was given up.
    pub fn recover(&self) -> Result<Vec<String>> {
        match self {
            Self::Agent(client) => Ok(client.recover()?.given_up),
            Self::Local(local) => local.recover(),
        }
    }
}

fn lease_path(id: &str) -> String {
    format!("/v1/leases/{}", encode(id))
}
