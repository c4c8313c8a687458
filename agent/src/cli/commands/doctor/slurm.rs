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
use crate::slurm::node::{Gres, SlurmNode};
use crate::slurm::share::in_runtime_order;

pub(super) fn check(global: &Global, root: &Root, backend: &Backend, inventory: &Inventory) -> Vec<Finding> {
    let has_slurms =
        inventory.devices.iter().any(|device| device.policy.dedicated && device.configured_owner() == Owner::Slurm);
    if !has_slurms && !root.is_live() && !backend.config(global, |_| ()).has_slurm(root) {
        return Vec::new();
    }
    let variables = process::own_environment();
    let configured = backend.slurm_policy(global, |_| ()).gres_conf;
    let node =
        SlurmNode::find(global.root.as_deref(), configured.as_deref(), inventory.node.hostname.as_deref(), &variables);
    let mut findings = owners(inventory, &node);
    if !has_slurms {
        return findings;
    }

    let gres = node.gres(inventory, &variables);
    let path = node.gres_path.as_ref();
    let next_step = "drain the node, then compare with `devagent export gres`";
    let absent = gres.iter().flat_map(|gres| &gres.files).filter(|file| !root.exists(file)).join(", ");
    findings.extend(path.filter(|_| !absent.is_empty()).map(|path| {
        Level::Error.finding(format!("{} is stale: slurmd will not start without {absent}", path.display()), next_step)
    }));
    let is_unlisted = |device: &&Device| {
        !device.is_nic()
            && device.policy.owner == Owner::Slurm
            && device.usable()
            && !device.is_passed_over(&inventory.devices)
            && gres.iter().all(|gres| gres.device.is_none_or(|other| other.id != device.id))
    };
    let unlisted = inventory.devices.iter().filter(is_unlisted).map(|device| device.name.clone()).collect_vec();
    if !unlisted.is_empty() {
        findings.push(Finding {
            devices: unlisted,
            ..Level::Warning.finding("Slurm's, but not in gres.conf, which may be stale", next_step)
        });
    }
    let names = backend
        .export(Format::SlurmDynamic, ExportQuery::default())
        .map(|output| output.body.into_text())
        .unwrap_or_default();
    if let Some(gap) = node.tools.isolation_gap(&names) {
        findings.push(Level::Warning.finding(gap.problem, format!("{}\n{}", gap.next_step, gap.config)));
    }
    findings.extend(task_prolog(&node, &gres, inventory));
    findings
}

/// The accelerators that two owners would hand out.
fn owners(inventory: &Inventory, node: &SlurmNode) -> Vec<Finding> {
    let Some(path) = &node.gres_path else { return Vec::new() };
    let finding = |device: &Device| Finding {
        devices: vec![device.name.clone()],
        ..Level::Error.finding(
            format!("{} lists it, but its owner is {}", path.display(), device.configured_owner()),
            "take it out of gres.conf and restart slurmd, or give it back to Slurm; the node is drained until then",
        )
    };
    faults::given_away(inventory, node).into_iter().map(finding).collect()
}

/// A task prolog where it breaks jobs, or none where jobs need it.
fn task_prolog(node: &SlurmNode, gres: &[Gres<'_>], inventory: &Inventory) -> Option<Finding> {
    node.read("slurm.conf")?;
    if let Some(prolog) = node.setting("slurm.conf", "TaskProlog") {
        // A site usually includes a folder of plugins.
        let folder = node.gres_path.as_ref()?.with_file_name("plugstack.conf.d");
        let included =
            folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| node.read(entry.path().to_str()?));
        let is_pyxis = |line: &str| line.split('#').next().is_some_and(|line| line.contains("spank_pyxis"));
        let has_pyxis = node.read("plugstack.conf").into_iter().chain(included).any(|text| text.lines().any(is_pyxis));
        let problem = "pyxis looks for the TaskProlog inside each container, and ends the task when it is not there";
        return (has_pyxis && prolog.contains("devagent"))
            .then(|| Level::Error.finding(problem, "take TaskProlog out of slurm.conf; GPUs do not need it"));
    }
    let gpus: Vec<&Gres<'_>> = gres.iter().filter(|gres| gres.has_index_variable).collect();
    (!node.constrains_devices() && !node.has_autodetect() && in_runtime_order(inventory, &gpus).is_none()).then(|| {
        Level::Warning.finding(
            "Slurm's GPU numbers mean other GPUs to the runtime, and no device cgroup corrects that",
            "set ConstrainDevices=yes in cgroup.conf, or use devagent's TaskProlog",
        )
    })
}
