//! `slurm wait`: holds slurmd back until its device files exist.

use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::{Device, Grade, HealthState, Inventory, Owner, Root, text};

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::cli::terminal;
use crate::cli::values::open_machine;
use crate::client::backend::{self, Backend};
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::machine::scanner::{Purpose, scan_once};
use crate::slurm::node::SlurmNode;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) fn wait(global: &Global, variables: &Variables, timeout: Duration) -> Result<()> {
    let machine = open_machine(global)?;
    let config = load_config(global);
    let gres_conf = match backend::find_agent(global)? {
        Some(client) => {
            Backend::Agent(client)
                .slurm_policy(global, |_| ())
                .gres_conf
        }
        None => config.slurm.gres_conf.clone(),
    };

    let start = Instant::now();
    let mut has_announced = false;
    loop {
        // Some drivers make their device files only on first use, which would be the first job.
        // This scan makes them.
        let (inventory, _) = scan_once(&machine, &config, Purpose::Use)?;
        let node = SlurmNode::find(
            global.root.as_deref(),
            gres_conf.as_deref(),
            inventory.node.hostname.as_deref(),
            variables,
        );
        let missing = missing_files(&machine.root, &node, &inventory);
        if missing.is_empty() {
            return Ok(());
        }

        if start.elapsed() >= timeout {
            let timeout = humantime::format_duration(timeout);
            return Err(Code::Failed.because(format!("still missing after {timeout}: {missing}")));
        }
        if !has_announced {
            terminal::note(format_args!("waiting for {missing}"));
            has_announced = true;
        }
        thread::sleep(POLL_INTERVAL.min(timeout.saturating_sub(start.elapsed())));
    }
}

/// A mistake in the config must not keep slurmd from starting.
fn load_config(global: &Global) -> Config {
    match global.config_file().load() {
        Ok(config) => config,
        Err(failure) => {
            terminal::warn(&failure);
            Config::default()
        }
    }
}

/// Names the files in gres.conf that do not exist. The text is empty if none is missing.
fn missing_files(root: &Root, node: &SlurmNode, inventory: &Inventory) -> String {
    let listed = node.listed(&inventory.devices);
    if !listed.is_empty() {
        let files = listed.iter().flat_map(|gres| &gres.files);
        return text::folded(files.filter(|file| !root.exists(file)).map(String::as_str));
    }

    // A node without config files has no gres.conf until slurmd has started.
    let awaited = inventory
        .devices
        .iter()
        .filter(|device| is_for_jobs(device) && awaits_files(device));
    let names = text::folded(awaited.map(|device| device.name.as_str()));
    if names.is_empty() {
        return String::new();
    }
    format!("the device files of {names}")
}

fn is_for_jobs(device: &Device) -> bool {
    !device.is_nic()
        && !device.is_set_aside()
        && !device.is_passed_through()
        && device.grade() != Some(Grade::Lesser)
        && matches!(device.policy.owner, Owner::Slurm | Owner::Local)
}

fn awaits_files(device: &Device) -> bool {
    device.health().state == HealthState::Incomplete
        && (device.nodes.is_empty() || !device.missing_nodes.is_empty())
}
