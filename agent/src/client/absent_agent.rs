//! What an agent has left in its state folder. It stays in force for the commands that run while
//! the agent is gone.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use devagent_catalog::{Inventory, Owner};

use crate::base::failure::Result;
use crate::base::time::Moment;
use crate::base::versioned::{RECOVERY, Unreadable};
use crate::config::global::{Global, STATE_DIR, state_link};
use crate::config::keys::Config;
use crate::health::round::Round;
use crate::health::store::Store as HealthStore;
use crate::health::tracker::Tracker;
use crate::leases::copy::LedgerCopy;
use crate::leases::ledger::state::Ledger;
use crate::leases::store::Store;
use crate::machine::host::Machine;
use crate::occupancy::sightings::Sightings;
use crate::occupancy::store::{Saved, Store as HoldersStore};
use crate::protocol::recovery;

pub(super) struct AbsentAgent {
    state_dir: PathBuf,
    boot: String,
    machine: String,
}

impl AbsentAgent {
    /// `None` if no agent has served this machine.
    pub fn find(global: &Global, machine: &Machine) -> Option<Self> {
        let mut candidates = Vec::new();
        if let Some(socket) = global.agent_socket() {
            candidates.push(state_link(&socket));
        }
        if !machine.root.is_replay()
            && let Some(usual) = machine.root.locate(STATE_DIR)
        {
            candidates.push(usual);
        }

        let state_dir = candidates
            .into_iter()
            .find(|folder| is_state_of(machine, folder))?;
        Some(Self {
            state_dir: state_dir.canonicalize().unwrap_or(state_dir),
            boot: machine.boot(),
            machine: machine.key_for_users(),
        })
    }

    /// Adds the cordons, the faults and the missing devices to a scan. Returns who had the devices.
    pub fn fill_unknown_from(&self, inventory: &mut Inventory, config: &Config) -> Sightings {
        let (store, health) = match HealthStore::open(&self.state_dir) {
            Ok(opened) => opened,
            Err(failure) => return damaged(failure.message),
        };

        let has_kubelet = config.kubernetes.pod_resources_socket().exists();
        let mut sightings = match self.sightings() {
            Ok(Some(sightings)) => sightings,
            Ok(None) if has_kubelet && HealthStore::is_of_this_boot(&health, &self.boot) => {
                self.unknown_sightings("its list of pods is missing")
            }
            Ok(None) => Sightings::default(),
            Err(_) if HealthStore::is_of_earlier_boot(&health, &self.boot) => Sightings::default(),
            Err(problem) => self.unknown_sightings(problem),
        };
        sightings.agent_is_absent = true;
        if let Some(loss) = store.loss() {
            sightings.damage = Some(loss.clone());
        }

        // The tracker's events are dropped, since only an agent keeps a history.
        let round = Round {
            now: Moment::now(),
            config: &config.health,
            is_settling: false,
            holders_of: &|_| Vec::new(),
        };
        let _events = Tracker::new(health, self.boot.clone()).observe(inventory, round);
        sightings
    }

    /// The sightings that the agent has saved during this boot.
    fn sightings(&self) -> Result<Option<Sightings>, Unreadable> {
        match HoldersStore::new(&self.state_dir).load()? {
            Some(saved) if saved.boot == self.boot => Ok(Some(saved.sightings)),
            _ => Ok(None),
        }
    }

    fn unknown_sightings(&self, problem: impl Display) -> Sightings {
        damaged(format!(
            "the agent is not running, and what it has left in {} is unknown: {problem}. Start \
             it; {RECOVERY}",
            self.state_dir.display()
        ))
    }

    fn ledger_store(&self) -> Store {
        let copy = LedgerCopy::of_agent(&self.state_dir);
        let mut store = Store::new(&self.state_dir, copy, self.boot.clone());
        if let Ok((_, health)) = HealthStore::open(&self.state_dir) {
            store.is_first_of_boot = HealthStore::is_of_earlier_boot(&health, &self.boot);
        }
        store
    }

    pub fn ledger(&self) -> Result<Ledger> {
        let (ledger, _events) = self.ledger_store().read_only().load()?;
        Ok(ledger)
    }

    /// Gives up the agent's leases and pods, and its cordons if they cannot be read. Returns a line
    /// for each of these.
    pub fn recover(&self) -> Result<Vec<String>> {
        let mut given_up = Vec::new();

        let (mut health_store, _) = HealthStore::open(&self.state_dir)?;
        if health_store.loss().is_some() {
            given_up.push(recovery::of_health(&health_store.recover()?));
        }

        let may_have_leases = self.may_have_leases();
        let kept = self.ledger_store().abandon()?;
        if may_have_leases {
            given_up.push(recovery::of_ledger(&kept));
        }

        if self.may_have_pods() {
            given_up.push(recovery::OF_PODS.to_owned());
        }
        let nobody = Saved {
            boot: self.boot.clone(),
            machine: self.machine.clone(),
            sightings: Sightings::default(),
        };
        HoldersStore::new(&self.state_dir).save(&nobody, 0o644)?;
        Ok(given_up)
    }

    fn may_have_leases(&self) -> bool {
        match self.ledger() {
            Ok(ledger) => ledger.current().next().is_some(),
            Err(_) => true,
        }
    }

    fn may_have_pods(&self) -> bool {
        match self.sightings() {
            Ok(Some(sightings)) => sightings.owners.has(Owner::Kubernetes),
            Ok(None) => false,
            Err(_) => true,
        }
    }
}

/// A folder that does not say which machine it is for counts as this machine's.
fn is_state_of(machine: &Machine, state_dir: &Path) -> bool {
    match HoldersStore::new(state_dir).load() {
        Ok(Some(saved)) => saved.machine == machine.key_for_users(),
        _ => state_dir.is_dir(),
    }
}

fn damaged(damage: String) -> Sightings {
    Sightings {
        damage: Some(damage),
        ..Sightings::default()
    }
}
