//! What the monitor remembers of holders and owners, from one agent of a boot to the next.

use std::path::Path;

use devagent_catalog::{Inventory, Owner};

use crate::base::failure::Result;
use crate::config::keys::Config;
use crate::leases::holdings::Holdings;
use crate::occupancy::sightings::Sightings;
use crate::occupancy::store::{Saved, Store};

pub(super) struct LastHolders {
    store: Store,
    saved: Saved,
    /// The owners that may have had a device which has no owner on record.
    possible_owners: Vec<Owner>,
}

/// The circumstances in which an agent starts.
pub(super) struct Start<'a> {
    pub boot: String,
    pub machine: String,
    /// No agent has run since the boot, so devagent has given nothing to a pod.
    pub is_first_of_boot: bool,
    /// An agent has run since the boot, and should have saved its holders.
    pub is_restart: bool,
    pub serves_kubernetes: bool,
    pub config: &'a Config,
}

impl LastHolders {
    pub fn load(state_dir: &Path, start: Start<'_>) -> Self {
        let store = Store::new(state_dir);
        let mut sightings = Sightings::default();
        let mut has_lost_holders = false;
        match store.load() {
            Ok(Some(last)) if last.boot == start.boot => sightings = last.sightings,
            // Only the node's drain outlives a boot.
            Ok(Some(last)) => sightings.slurm.has_drained = last.sightings.slurm.has_drained,
            Ok(None) => has_lost_holders = start.is_restart,
            Err(problem) => {
                let path = store.path().display();
                tracing::warn!("{path} is not used, so the schedulers are asked anew: {problem}");
                has_lost_holders = true;
            }
        }
        if start.is_first_of_boot {
            sightings.pods.get_or_insert_default();
        }

        let may_have_pods = start.serves_kubernetes
            || (has_lost_holders && start.config.kubernetes.pod_resources_socket().exists());
        let mut possible_owners = vec![Owner::Local];
        if may_have_pods && sightings.pods.is_none() {
            possible_owners.push(Owner::Kubernetes);
        }

        let saved = Saved {
            boot: start.boot,
            machine: start.machine,
            sightings,
        };
        Self {
            store,
            saved,
            possible_owners,
        }
    }

    pub fn sightings(&self) -> &Sightings {
        &self.saved.sightings
    }

    pub fn sightings_mut(&mut self) -> &mut Sightings {
        &mut self.saved.sightings
    }

    /// Takes the owners that the config gives.
    pub fn follow(&mut self, inventory: &Inventory) {
        self.saved
            .sightings
            .owners
            .follow(inventory, &self.possible_owners);
    }

    /// Forgets the earlier owners that have let go. Returns whether there were any.
    pub fn settle(&mut self, holdings: &Holdings) -> bool {
        let owners = &mut self.saved.sightings.owners;
        let before = owners.former().len();
        if before == 0 {
            return false;
        }

        // Holdings from before the last change of owner prove nothing.
        let Some(followed) = holdings.published() else {
            return false;
        };
        if followed.generation() != owners.generation() {
            return false;
        }

        if let Some(occupancy) = holdings.occupancy() {
            owners.settle(&occupancy);
        }
        owners.former().len() != before
    }

    /// Whether the last save has failed, or its file is gone.
    pub fn needs_save(&self) -> bool {
        self.store.needs_save()
    }

    pub fn save(&mut self, mode: u32) -> Result<()> {
        self.store.save(&self.saved, mode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start_agent(state_dir: &Path, boot: &str, is_first_of_boot: bool) -> LastHolders {
        let start = Start {
            boot: boot.to_owned(),
            machine: "/".to_owned(),
            is_first_of_boot,
            is_restart: !is_first_of_boot,
            serves_kubernetes: true,
            config: &Config::default(),
        };
        LastHolders::load(state_dir, start)
    }

    #[test]
    fn pods_may_hold_devices_after_a_restart_that_finds_no_file_but_not_after_a_boot() {
        let state = tempfile::tempdir().unwrap();
        let after_restart = start_agent(state.path(), "boot", false);
        assert_eq!(
            after_restart.possible_owners,
            [Owner::Local, Owner::Kubernetes]
        );

        let after_boot = start_agent(state.path(), "boot", true);
        assert_eq!(after_boot.possible_owners, [Owner::Local]);
    }

    #[test]
    fn all_sightings_outlive_a_restart_and_only_a_drain_outlives_a_boot() {
        let state = tempfile::tempdir().unwrap();
        let mut first = start_agent(state.path(), "boot", true);
        first.sightings_mut().slurm.has_drained = true;
        first.sightings_mut().slurm.has_gres_conf = true;
        first.save(0o644).unwrap();

        let slurm = start_agent(state.path(), "boot", false)
            .saved
            .sightings
            .slurm;
        assert!(slurm.has_drained && slurm.has_gres_conf);

        let slurm = start_agent(state.path(), "next boot", true)
            .saved
            .sightings
            .slurm;
        assert!(slurm.has_drained && !slurm.has_gres_conf);
    }
}
