//! The backend of a command that has no agent: its own scan, and the user's own ledger under a
//! lock.
//!
//! This file has the scan. `leases.rs` reads and changes the ledger, and `wait.rs` waits in its
//! queue.

mod leases;
mod place;
mod presence;
pub(super) mod wait;

use std::path::PathBuf;
use std::sync::Arc;

use devagent_catalog::{Inventory, Owner};

use crate::base::beacon;
use crate::base::failure::Result;
use crate::client::absent_agent::AbsentAgent;
use crate::client::notice::{Notice, Notify};
use crate::config::file::ConfigFile;
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::leases::published::PublishedInventory;
use crate::machine::host::Machine;
use crate::machine::scanner::{Purpose, read_once};
use crate::occupancy::sightings::Sightings;
use crate::occupancy::slurm_report::SlurmReport;
use crate::protocol::leases::Grant;
use crate::protocol::privacy::Viewer;
use crate::site_rules;
use crate::slurm::drain::NodeState;
use crate::slurm::faults;
use crate::slurm::watch::SlurmWatch;

pub struct Local {
    pub(super) machine: Machine,
    pub(super) config: Config,
    pub(super) published: PublishedInventory,
    config_file: ConfigFile,
    /// Where an agent for this machine may yet appear.
    socket: Option<PathBuf>,
    notify: Notify,
    purpose: Purpose,
    absent_agent: Option<AbsentAgent>,
    slurm: Option<SlurmWatch>,
}

/// What comes of a request that is not refused.
pub(super) enum Answer {
    Granted(Box<Grant>),
    /// An agent has started meanwhile at this socket, and must be asked instead.
    AskAgent(PathBuf),
    /// Another user has taken the same devices at the same moment, so the request is to be tried
    /// again.
    Overtaken,
}

impl Local {
    pub(super) fn open(
        global: &Global,
        config: Config,
        purpose: Purpose,
        notify: Notify,
    ) -> Result<Self> {
        let machine = Machine::open(global)?;
        if let Some(warning) = machine.warning() {
            notify(Notice::Warning(warning));
        }

        let mut local = Self {
            published: PublishedInventory::empty(),
            absent_agent: AbsentAgent::find(global, &machine),
            machine,
            config_file: global.config_file(),
            config,
            socket: if global.demo_overrides_socket {
                None
            } else {
                global.agent_socket()
            },
            notify,
            purpose,
            slurm: None,
        };
        tracing::debug!(
            config = ?local.config_file.path(),
            has_config = local.config_file.path().exists(),
            has_state_of_agent = local.absent_agent.is_some(),
            "scanning the node and keeping leases without an agent"
        );
        local.scan()?;
        Ok(local)
    }

    fn scan(&mut self) -> Result<()> {
        let (inventory, _) = read_once(&self.machine, &self.config, self.purpose)?;
        self.publish(inventory);
        Ok(())
    }

    /// A config that has turned invalid leaves the last one in force, as it does for the agent.
    fn rescan(&mut self) -> Result<()> {
        match self.config_file.load() {
            Ok(config) if !self.config_file.is_being_written() => self.config = config,
            Ok(_) => {}
            Err(failure) => tracing::debug!("keeping the last config: {:?}", failure.message),
        }
        self.scan()
    }

    /// Completes a scan with the config, with what an agent has left, and with Slurm's jobs.
    pub(super) fn publish(&mut self, mut inventory: Inventory) {
        let mut sightings = match &self.absent_agent {
            Some(agent) => agent.fill_unknown_from(&mut inventory, &self.config),
            None => Sightings::default(),
        };
        self.machine.configure(&mut inventory, &self.config, None);
        sightings.owners.follow(&inventory, &[]);
        sightings.slurm = self.find_slurm_jobs(&inventory, &sightings);

        let settings = Arc::new(self.config.settings());
        self.published = PublishedInventory::with_sightings(inventory, settings, sightings)
            .with_policy(self.config.lease_policy());
    }

    /// Finds the jobs whose tasks this user may look at. Only an agent asks the controller about
    /// the others.
    fn find_slurm_jobs(&mut self, inventory: &Inventory, sightings: &Sightings) -> SlurmReport {
        let owners = &sightings.owners;
        let watch = self
            .slurm
            .get_or_insert_with(|| SlurmWatch::new(self.machine.root.clone(), &sightings.slurm));

        // Where Slurm owns every device, a launch is in a job and need not know the other jobs.
        let is_launch_in_job = self.purpose == Purpose::Use && is_all_slurms(inventory);
        if is_launch_in_job || !watch.is_called_for(inventory, owners, &self.config) {
            return SlurmReport {
                generation: owners.generation(),
                ..SlurmReport::default()
            };
        }

        let mut report = watch.look(inventory, owners, &self.config);
        let node = watch.node(inventory, &self.config);
        if watch.has_slurmd() && !faults::given_away(inventory, &node).is_empty() {
            report.undrained = match NodeState::ask(&node) {
                Ok(state) if state.is_out() && !state.has_jobs() => None,
                Ok(_) => {
                    Some("no agent is running, and the node is not drained of jobs".to_owned())
                }
                Err(failure) => Some(failure.message),
            };
        }
        report
    }

    pub(super) fn viewer(&self) -> Viewer {
        site_rules::own_viewer(&self.machine.root, &self.config)
    }

    /// The socket of an agent that has started since this command did.
    fn new_agent(&self) -> Option<PathBuf> {
        self.socket
            .clone()
            .filter(|socket| beacon::has_agent(socket))
    }

    /// Gives up what an agent has left. Returns a line for each thing that was given up.
    pub(super) fn recover(&self) -> Result<Vec<String>> {
        match &self.absent_agent {
            Some(agent) => agent.recover(),
            None => Ok(Vec::new()),
        }
    }
}

fn is_all_slurms(inventory: &Inventory) -> bool {
    let mut dedicated = inventory
        .devices
        .iter()
        .filter(|device| device.policy.dedicated);
    dedicated.all(|device| device.policy.owner == Owner::Slurm)
}
