//! Findings about Slurm's files.

use devagent_catalog::{Device, Inventory, Owner, Root};
use devagent_exporters::Format;
use itertools::Itertools;

use crate::base::process;
use crate::cli::commands::doctor::finding::{Finding, Level};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::protocol::exports::ExportQuery;
use crate::slurm::faults;
use crate::slurm::gres::{self, Gres};
use crate::slurm::node::SlurmNode;

pub(super) fn check(
    global: &Global,
    root: &Root,
    backend: &Backend,
    inventory: &Inventory,
) -> Vec<Finding> {
    let slurm_has_devices = inventory
        .devices
        .iter()
        .any(|device| device.policy.dedicated && device.configured_owner() == Owner::Slurm);
    if !slurm_has_devices && !root.is_live() && !backend.config(global, |_| ()).has_slurm(root) {
        return Vec::new();
    }

    let variables = process::own_environment();
    let configured = backend.slurm_policy(global, |_| ()).gres_conf;
    let node = SlurmNode::find(
        global.root.as_deref(),
        configured.as_deref(),
        inventory.node.hostname.as_deref(),
        &variables,
    );
    let mut findings = contested_devices(inventory, &node);
    if !slurm_has_devices {
        return findings;
    }

    let gres = node.gres(inventory, &variables);
    findings.extend(stale_gres_conf(root, inventory, &node, &gres));
    if let Some(finding) = isolation_gap(backend, &node) {
        findings.push(finding);
    }
    if let Some(finding) = task_prolog(&node, &gres, inventory) {
        findings.push(finding);
    }
    if let Some(finding) = missing_prolog(&node) {
        findings.push(finding);
    }
    findings
}

/// The accelerators that two owners would hand out.
fn contested_devices(inventory: &Inventory, node: &SlurmNode) -> Vec<Finding> {
    let Some(path) = &node.gres_path else {
        return Vec::new();
    };
    let next_step = "take it out of gres.conf and restart slurmd, or give it back to Slurm; \
                     the node is drained until then";

    let mut findings = Vec::new();
    for device in faults::given_away(inventory, node) {
        let problem = format!(
            "{} lists it, but its owner is {}",
            path.display(),
            device.configured_owner()
        );
        findings.push(Finding {
            devices: vec![device.name.clone()],
            ..Level::Error.finding(problem, next_step)
        });
    }
    findings
}

/// The files that gres.conf lists and the node lacks, and the devices that gres.conf lacks.
fn stale_gres_conf(
    root: &Root,
    inventory: &Inventory,
    node: &SlurmNode,
    gres: &[Gres<'_>],
) -> Vec<Finding> {
    let next_step = "drain the node, then compare with `devagent export gres`";
    let mut findings = Vec::new();

    let absent = gres
        .iter()
        .flat_map(|gres| &gres.files)
        .filter(|file| !root.exists(file))
        .join(", ");
    if let Some(path) = &node.gres_path
        && !absent.is_empty()
    {
        let problem = format!(
            "{} is stale: slurmd will not start without {absent}",
            path.display()
        );
        findings.push(Level::Error.finding(problem, next_step));
    }

    let unlisted = inventory
        .devices
        .iter()
        .filter(|device| should_be_listed(device, inventory) && !gres::lists(gres, device))
        .map(|device| device.name.clone())
        .collect_vec();
    if !unlisted.is_empty() {
        let problem = "Slurm's, but not in gres.conf, which may be stale";
        findings.push(Finding {
            devices: unlisted,
            ..Level::Warning.finding(problem, next_step)
        });
    }
    findings
}

fn should_be_listed(device: &Device, inventory: &Inventory) -> bool {
    !device.is_nic()
        && device.policy.owner == Owner::Slurm
        && device.usable()
        && !device.is_passed_over(&inventory.devices)
}

/// The devices to which this release of Slurm would not confine a job.
fn isolation_gap(backend: &Backend, node: &SlurmNode) -> Option<Finding> {
    let export = match backend.export(Format::SlurmDynamic, ExportQuery::default()) {
        Ok(output) => output.body.into_text(),
        Err(failure) => {
            tracing::debug!(
                "the gres names of the devices are unknown: {:?}",
                failure.message
            );
            return None;
        }
    };
    let gap = node.tools.isolation_gap(&export)?;
    Some(Level::Warning.finding(gap.problem, format!("{}\n{}", gap.next_step, gap.config)))
}

/// A task prolog where it breaks jobs, or none where jobs need it.
fn task_prolog(node: &SlurmNode, gres: &[Gres<'_>], inventory: &Inventory) -> Option<Finding> {
    // Without slurm.conf, it is unknown whether there is a prolog.
    node.read("slurm.conf")?;

    match node.setting("slurm.conf", "TaskProlog") {
        Some(prolog) if prolog.contains("devagent") && has_pyxis(node) => Some(Level::Error.finding(
            "pyxis looks for the TaskProlog inside each container, and ends the task when it is \
             not there",
            "take TaskProlog out of slurm.conf; GPUs do not need it",
        )),
        None if needs_prolog(node, gres, inventory) => Some(Level::Warning.finding(
            "Slurm's GPU numbers mean other GPUs to the runtime, and no device cgroup corrects \
             that",
            "set ConstrainDevices=yes in cgroup.conf, or use devagent's TaskProlog",
        )),
        _ => None,
    }
}

/// A site's own prolog may call devagent's in any way, so only the lack of one is reported.
fn missing_prolog(node: &SlurmNode) -> Option<Finding> {
    node.read("slurm.conf")?;
    if node.setting("slurm.conf", "Prolog").is_some() {
        return None;
    }
    Some(Level::Warning.finding(
        "slurm.conf has no Prolog, so a job that races a drain can start on the faulty device",
        "add Prolog=/usr/share/devagent/slurm/prolog to slurm.conf",
    ))
}

fn needs_prolog(node: &SlurmNode, gres: &[Gres<'_>], inventory: &Inventory) -> bool {
    if node.constrains_devices() || node.has_autodetect() {
        return false;
    }
    let gpus = gres
        .iter()
        .filter(|gres| gres.has_index_variable)
        .collect_vec();
    gres::in_runtime_order(inventory, &gpus).is_none()
}

fn has_pyxis(node: &SlurmNode) -> bool {
    if loads_pyxis(node, "plugstack.conf") {
        return true;
    }

    // A site usually includes this folder of plugins, but need not have it.
    let Some(gres_path) = &node.gres_path else {
        return false;
    };
    let Ok(entries) = gres_path.with_file_name("plugstack.conf.d").read_dir() else {
        return false;
    };
    entries.flatten().any(|entry| {
        entry
            .path()
            .to_str()
            .is_some_and(|file| loads_pyxis(node, file))
    })
}

fn loads_pyxis(node: &SlurmNode, file: &str) -> bool {
    let Some(text) = node.read(file) else {
        return false;
    };
    let mut without_comments = text.lines().filter_map(|line| line.split('#').next());
    without_comments.any(|line| line.contains("spank_pyxis"))
}
