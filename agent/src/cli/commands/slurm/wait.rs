//! `slurm wait`: holds slurmd back until its device files exist.

use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::{Device, Grade, HealthState, Inventory, Owner, text};

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::cli::terminal;
use crate::cli::values::open_machine;
use crate::client::backend::{self, Backend};
use crate::config::global::Global;
use crate::machine::host::Machine;
use crate::machine::scanner::{Purpose, scan_once};
use crate::slurm::node::SlurmNode;

const WAIT_POLL: Duration = Duration::from_millis(250);

/// The files in gres.conf that do not exist. Where no file lists any, the accelerators that have yet to get theirs: a
/// node without config files has no gres.conf until slurmd has started.
fn lacking(machine: &Machine, node: &SlurmNode, inventory: &Inventory) -> String {
    let listed = node.listed(&inventory.devices);
    if !listed.is_empty() {
        return text::folded(
            listed.iter().flat_map(|gres| &gres.files).filter(|file| !machine.root.exists(file)).map(String::as_str),
        );
    }
    let is_for_jobs = |device: &&Device| {
        !device.is_nic()
            && !device.is_set_aside()
            && !device.is_passed_through()
            && device.grade() != Some(Grade::Lesser)
            && matches!(device.policy.owner, Owner::Slurm | Owner::Local)
    };
    let awaits_files = |device: &&Device| {
        device.health().state == HealthState::Incomplete
            && (device.nodes.is_empty() || !device.missing_nodes.is_empty())
    };
    let names = text::folded(
        inventory.devices.iter().filter(is_for_jobs).filter(awaits_files).map(|device| device.name.as_str()),
    );
    if names.is_empty() { names } else { format!("the device files of {names}") }
}

pub(super) fn wait(global: &Global, variables: &Variables, timeout: Duration) -> Result<()> {
    let machine = open_machine(global)?;
    // A mistake in the config must not keep slurmd from starting.
    let config = global.config_file().load().inspect_err(|failure| terminal::warn(failure)).unwrap_or_default();
    let agent = backend::find_agent(global)?.map(Backend::Agent);
    let gres_conf = agent.map_or(config.slurm.gres_conf.clone(), |agent| agent.slurm_policy(global, |_| ()).gres_conf);
    let start = Instant::now();
    let mut said = None;
    loop {
        // This also makes the device files that some drivers make only on first use, which would be the first job.
        let (inventory, _) = scan_once(&machine, &config, Purpose::Use)?;
        let node = SlurmNode::find(
            global.root.as_deref(),
            gres_conf.as_deref(),
            inventory.node.hostname.as_deref(),
            variables,
        );
        let lack = Some(lacking(&machine, &node, &inventory)).filter(|lack| !lack.is_empty());
        let Some(lack) = lack else { return Ok(()) };
        if start.elapsed() >= timeout {
            return Err(
                Code::Failed.because(format!("still missing after {}: {lack}", humantime::format_duration(timeout)))
            );
        }
        if said.replace(lack.clone()).is_none() {
            terminal::note(format_args!("waiting for {lack}"));
        }
        thread::sleep(WAIT_POLL.min(timeout.saturating_sub(start.elapsed())));
    }
}
