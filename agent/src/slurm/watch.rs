//! Keeps track of Slurm on this node: its daemon, its gres.conf and its jobs. It asks the controller nothing.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use devagent_catalog::{Inventory, Owner, Root};

use crate::base::process::Process;
use crate::config::keys::Config;
use crate::occupancy::owners::Owners;
use crate::occupancy::slurm_report::SlurmReport;
use crate::slurm::jobs::{JobWatch, has_slurm};
use crate::slurm::node::SlurmNode;

/// How often Slurm's files are read though gres.conf itself has not changed. It may include others.
const REREAD: Duration = Duration::from_secs(30);

pub struct SlurmWatch {
    root: Root,
    pub jobs: JobWatch,
    node: Option<KnownNode>,
}

struct KnownNode {
    node: Arc<SlurmNode>,
    read: Instant,
    /// What it was read for.
    slurmd: Option<Process>,
    configured: Option<PathBuf>,
    modified: Option<SystemTime>,
}

fn modified(node: &SlurmNode) -> Option<SystemTime> {
    node.gres_path.as_ref()?.metadata().and_then(|file| file.modified()).ok()
}

/// The inventory as Slurm takes it to be: what it has not let go of is still its own.
fn as_slurms(inventory: &Inventory, owners: &Owners) -> Inventory {
    let mut inventory = inventory.clone();
    for device in inventory.devices.iter_mut().filter(|device| owners.was_owner(&device.id, Owner::Slurm)) {
        device.policy.owner = Owner::Slurm;
    }
    inventory
}

impl SlurmWatch {
    /// `last` is what an earlier agent knew.
    pub fn new(root: Root, last: &SlurmReport) -> Self {
        Self { root, jobs: JobWatch::resume(&last.jobs), node: None }
    }

    pub fn is_live(&self) -> bool {
        self.root.is_live()
    }

    /// Whether there is any sign of Slurm. A recording takes none from the host that it is played on.
    pub fn is_called_for(&self, inventory: &Inventory, owners: &Owners, config: &Config) -> bool {
        has_slurm(inventory)
            || owners.awaits(Owner::Slurm)
            || self.jobs.has_jobs()
            || self.jobs.slurmd().is_some()
            || config.has_slurm(&self.root)
    }

    /// Whether a slurmd runs that would start jobs on this machine's devices.
    pub fn has_slurmd(&self) -> bool {
        self.jobs.slurmd().is_some() && !self.root.is_replay()
    }

    pub fn node(&mut self, inventory: &Inventory, config: &Config) -> Arc<SlurmNode> {
        let slurmd = self.jobs.slurmd();
        let configured = &config.slurm.gres_conf;
        if let Some(known) = &self.node
            && known.read.elapsed() < REREAD
            && (known.slurmd, &known.configured) == (slurmd, configured)
            && known.modified == modified(&known.node)
            && (known.modified.is_some() || !config.has_slurm(&self.root))
        {
            return known.node.clone();
        }

        let node = Arc::new(SlurmNode::of_this_slurmd(
            slurmd.map(|slurmd| slurmd.pid),
            self.root.folder(),
            configured.as_deref(),
            inventory.node.hostname.as_deref(),
        ));
        let (read, modified) = (Instant::now(), modified(&node));
        self.node = Some(KnownNode { node: node.clone(), read, slurmd, configured: configured.clone(), modified });
        node
    }

    /// Reads `/proc`. The report says nothing yet of a drain.
    pub fn look(&mut self, inventory: &Inventory, owners: &Owners, config: &Config) -> SlurmReport {
        self.jobs.look();
        let node = self.node(inventory, config);
        let jobs = match owners.awaits(Owner::Slurm) {
            true => self.jobs.holds(&as_slurms(inventory, owners), &node),
            false => self.jobs.holds(inventory, &node),
        };
        SlurmReport {
            generation: owners.generation(),
            has_gres_conf: self.root.is_live() && self.jobs.slurmd().is_some() && node.gres_path.is_some(),
            listed: node.accelerators(inventory).into_iter().map(|device| device.id.clone()).collect(),
            jobs,
            ..SlurmReport::default()
        }
    }
}
