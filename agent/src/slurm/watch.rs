//! Keeps track of Slurm on this node: its daemon, its gres.conf and its jobs. It asks the
//! controller nothing.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use devagent_catalog::{Inventory, Owner, Root};

use crate::base::process::Process;
use crate::config::keys::Config;
use crate::occupancy::owners::Owners;
use crate::occupancy::slurm_report::SlurmReport;
use crate::slurm::gres;
use crate::slurm::host::{self, Host};
use crate::slurm::jobs::JobWatch;
use crate::slurm::node::{NodeSearch, SlurmNode};

/// How often Slurm's files are read though gres.conf itself has not changed. It may include others.
const REREAD_INTERVAL: Duration = Duration::from_secs(30);

pub struct SlurmWatch {
    host: Arc<dyn Host>,
    root: Root,
    pub(super) jobs: JobWatch,
    known: Option<KnownNode>,
}

/// The node as it was last read, with the facts that it was read for.
struct KnownNode {
    node: Arc<SlurmNode>,
    /// An uptime.
    read_at: Duration,
    slurmd: Option<Process>,
    /// The gres.conf that the config named.
    configured: Option<PathBuf>,
    /// When gres.conf had last been written.
    modified: Option<SystemTime>,
}

fn gres_conf_modified(node: &SlurmNode) -> Option<SystemTime> {
    let metadata = node.gres_path.as_ref()?.metadata().ok()?;
    metadata.modified().ok()
}

/// The inventory as Slurm takes it to be: a device that Slurm has not let go of is still its own.
fn as_slurm_sees_it(inventory: &Inventory, owners: &Owners) -> Inventory {
    let mut inventory = inventory.clone();
    for device in &mut inventory.devices {
        if owners.was_owner(&device.id, Owner::Slurm) {
            device.policy.owner = Owner::Slurm;
        }
    }
    inventory
}

impl SlurmWatch {
    /// `last` is what an earlier agent knew.
    pub fn new(root: Root, last: &SlurmReport) -> Self {
        Self::on_host(host::real(), root, last)
    }

    pub(super) fn on_host(host: Arc<dyn Host>, root: Root, last: &SlurmReport) -> Self {
        let jobs = JobWatch::resume(host.clone(), &last.jobs);
        Self {
            host,
            root,
            jobs,
            known: None,
        }
    }

    /// Looks for a slurmd of which there is no other sign. A recording takes none from the host
    /// that it is played on.
    pub(super) fn search_for_slurmd(&mut self) {
        if self.root.is_live() {
            self.jobs.look();
        }
    }

    /// Whether there is any sign of Slurm.
    pub fn is_called_for(&self, inventory: &Inventory, owners: &Owners, config: &Config) -> bool {
        gres::slurm_owns_devices(inventory)
            || owners.awaits(Owner::Slurm)
            || self.jobs.has_jobs()
            || self.jobs.slurmd().is_some()
            || config.has_slurm(&self.root)
    }

    /// Whether a slurmd runs that would start jobs on this machine's devices.
    pub fn has_slurmd(&self) -> bool {
        self.jobs.slurmd().is_some() && !self.root.is_replay()
    }

    /// The node, whose files are read again only if they may have changed.
    pub fn node(&mut self, inventory: &Inventory, config: &Config) -> Arc<SlurmNode> {
        if let Some(known) = &self.known
            && self.is_current(known, config)
        {
            return known.node.clone();
        }

        let slurmd = self.jobs.slurmd();
        let search = NodeSearch {
            host: self.host.clone(),
            root: self.root.folder(),
            configured: config.slurm.gres_conf.as_deref(),
            hostname: inventory.node.hostname.as_deref(),
        };
        let node = Arc::new(search.of_slurmd(slurmd.map(|slurmd| slurmd.pid)));

        self.known = Some(KnownNode {
            node: node.clone(),
            read_at: self.host.now().uptime,
            slurmd,
            configured: config.slurm.gres_conf.clone(),
            modified: gres_conf_modified(&node),
        });
        node
    }

    fn is_current(&self, known: &KnownNode, config: &Config) -> bool {
        let is_unchanged = self.host.now().uptime < known.read_at + REREAD_INTERVAL
            && known.slurmd == self.jobs.slurmd()
            && known.configured == config.slurm.gres_conf
            && known.modified == gres_conf_modified(&known.node);
        // Where no gres.conf was found, one may have appeared since.
        is_unchanged && (known.modified.is_some() || !config.has_slurm(&self.root))
    }

    /// Looks at the host's processes. The report says nothing yet of a drain.
    pub fn look(&mut self, inventory: &Inventory, owners: &Owners, config: &Config) -> SlurmReport {
        self.jobs.look();
        let node = self.node(inventory, config);
        let jobs = if owners.awaits(Owner::Slurm) {
            self.jobs.holds(&as_slurm_sees_it(inventory, owners), &node)
        } else {
            self.jobs.holds(inventory, &node)
        };

        SlurmReport {
            generation: owners.generation(),
            has_gres_conf: self.root.is_live()
                && self.jobs.slurmd().is_some()
                && node.gres_path.is_some(),
            listed: node
                .accelerators(inventory)
                .into_iter()
                .map(|device| device.id.clone())
                .collect(),
            jobs,
            ..SlurmReport::default()
        }
    }
}
