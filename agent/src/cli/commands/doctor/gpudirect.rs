//! Whether data can go straight between each GPU and its nearest NIC.

use std::iter::once;

use devagent_catalog::gpudirect::{self, Path, Unknown};
use devagent_catalog::topology::Distance;
use devagent_catalog::{Device, Inventory, Problem, ProblemCode, text};
use itertools::Itertools;
use serde::Serialize;

use crate::cli::commands::doctor::finding::{Finding, Level};
use crate::cli::{direct_paths, terminal};

const GID_VARIABLE: &str = "NCCL_IB_GID_INDEX";

/// A GPU and one of its nearest NICs.
#[derive(Serialize)]
pub(super) struct Pair<'a> {
    gpu: &'a str,
    nic: &'a str,
    verdict: Verdict,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Direct,
    Hindered,
    Unknown,
    /// No PCIe switch joins the GPU to a usable NIC.
    ThroughCpu,
    /// The node is a virtual machine, or the host of one.
    Unchecked,
}

impl Verdict {
    fn of(path: &Path<'_>) -> Self {
        if !path.obstacles.is_empty() {
            Self::Hindered
        } else if !path.unknowns.is_empty() {
            Self::Unknown
        } else {
            Self::Direct
        }
    }

    fn heading(self) -> &'static str {
        match self {
            Self::Direct => "Data can go straight between",
            Self::Hindered => "Data is hindered between",
            Self::Unknown => "It is unknown whether data can go straight between",
            Self::ThroughCpu => {
                "With no usable NIC on the same PCIe switch, data goes through the CPU between"
            }
            Self::Unchecked => "For virtual machines and their hosts, nothing is checked between",
        }
    }
}

pub(super) fn pairs(inventory: &Inventory) -> Vec<Pair<'_>> {
    let mut pairs = Vec::new();
    for gpu in &inventory.devices {
        if !gpudirect::is_gpu_end(gpu) || !gpu.usable() {
            continue;
        }

        let paths = gpudirect::paths(gpu, &inventory.devices);
        for path in &paths {
            pairs.push(Pair {
                gpu: &gpu.name,
                nic: &path.nic.name,
                verdict: Verdict::of(path),
            });
        }
        if paths.is_empty() {
            pairs.extend(pair_without_path(gpu, inventory));
        }
    }
    pairs
}

fn pair_without_path<'a>(gpu: &'a Device, inventory: &'a Inventory) -> Option<Pair<'a>> {
    let nic = inventory
        .devices
        .iter()
        .filter(|nic| gpudirect::is_nic_end(nic) && nic.usable())
        .min_by_key(|nic| Distance::between(&inventory.node, gpu, nic).cost())?;

    let verdict = if inventory.node.is_virtual || gpudirect::share_switch(gpu, nic) {
        Verdict::Unchecked
    } else {
        Verdict::ThroughCpu
    };
    Some(Pair {
        gpu: &gpu.name,
        nic: &nic.name,
        verdict,
    })
}

/// A sentence for each verdict, with the pairs that have it.
pub(super) fn describe(pairs: &[Pair<'_>]) -> String {
    let mut sentences = String::new();
    for verdict in pairs.iter().map(|pair| pair.verdict).unique() {
        let alike = pairs.iter().filter(|pair| pair.verdict == verdict);
        let gpus_by_nic = text::by_remark(alike.map(|pair| (pair.nic.to_owned(), pair.gpu)));
        let list = gpus_by_nic
            .iter()
            .map(|(gpus, nic)| format!("{gpus} and {nic}"))
            .join("; ");
        sentences += &terminal::wrapped("", 2, &format!("{} {list}.", verdict.heading()));
    }
    sentences
}

pub(super) fn check(inventory: &Inventory) -> Vec<Finding> {
    let paths = direct_paths::all(inventory);
    let mut findings = check_obstacles(&paths);
    findings.extend(check_unknowns(&paths));
    if let Ok(index) = std::env::var(GID_VARIABLE)
        && let Ok(index) = index.parse()
    {
        findings.extend(check_gid_index(&paths, index));
    }
    findings
}

/// One finding for each setting that is wrong, however many paths it hinders.
fn check_obstacles(paths: &[Path<'_>]) -> Vec<Finding> {
    let mut found = Vec::new();
    for path in paths {
        found.extend(path.obstacles.iter().map(|obstacle| (path, obstacle)));
    }

    let mut findings = Vec::new();
    for next_step in found
        .iter()
        .map(|(_, obstacle)| obstacle.next_step())
        .unique()
    {
        let alike = found
            .iter()
            .filter(|(_, obstacle)| obstacle.next_step() == next_step);
        let message = alike
            .clone()
            .map(|(_, obstacle)| obstacle)
            .unique()
            .join("; ");
        let commands = alike.clone().flat_map(|(_, obstacle)| obstacle.commands());
        let next_step = once(next_step.to_owned())
            .chain(commands.unique())
            .join("\n");
        findings.push(Finding {
            devices: gpu_names(alike.map(|(path, _)| *path)),
            ..Level::Warning.of(Problem::new(ProblemCode::Gpudirect, message, next_step))
        });
    }
    findings
}

fn check_unknowns(paths: &[Path<'_>]) -> Option<Finding> {
    let unknowns = paths
        .iter()
        .flat_map(|path| &path.unknowns)
        .unique()
        .collect_vec();
    if unknowns.is_empty() {
        return None;
    }

    let message = format!(
        "unknown on the way to the nearest NIC: {}",
        text::listed(&unknowns, "and")
    );
    let needs_config_space =
        unknowns.contains(&&Unknown::Acs) || unknowns.contains(&&Unknown::ReadRequest);
    let next_step = if needs_config_space {
        "run `devagent doctor` as root on the node itself, while no card sleeps"
    } else {
        "run a job with NCCL_DEBUG=INFO, and look for GDRDMA in its channels"
    };
    Some(Finding {
        devices: gpu_names(paths.iter().filter(|path| !path.unknowns.is_empty())),
        ..Level::Note.of(Problem::note(message, next_step))
    })
}

/// Finds the NICs on which the caller's fixed index is not that of a RoCE v2 address.
fn check_gid_index(paths: &[Path<'_>], index: u32) -> Option<Finding> {
    let mut nics = Vec::new();
    for path in paths {
        if let Some(gids) = path.routable_gids()
            && !gids.is_empty()
            && !gids.contains(&index)
        {
            nics.push(path.nic.name.clone());
        }
    }
    if nics.is_empty() {
        return None;
    }

    let problem = Problem::new(
        ProblemCode::Gpudirect,
        format!("{GID_VARIABLE} is {index}, and that GID is no RoCE v2 address here"),
        format!("unset {GID_VARIABLE}, since NCCL 2.21 and newer choose the GID by themselves"),
    );
    Some(Finding {
        devices: nics.into_iter().unique().collect(),
        ..Level::Warning.of(problem)
    })
}

fn gpu_names<'a, 'b: 'a>(paths: impl Iterator<Item = &'a Path<'b>>) -> Vec<String> {
    paths.map(|path| path.gpu.name.clone()).dedup().collect()
}
