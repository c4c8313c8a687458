//! `ls`: the operator's daily view.

use clap::Args;
use devagent_catalog::text::by_remark;
use devagent_catalog::{Device, Grade, HealthState, HolderKind, Inventory, Owner, Selector};
use itertools::Itertools;
use serde_json::Value;

use crate::base::failure::Result;
use crate::cli::table::{self, Cell, Column, Fit};
use crate::cli::{terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::events::trespass;

const NO_DEVICES: &str = "No accelerators or RDMA NICs were found on this node.\n\
                          To see a node that has some: devagent --demo h100 ls\n";

#[derive(Debug, Args)]
pub struct Ls {
    /// Only these: a name, id, UUID or PCI address, or KIND[:MODEL] as in gpu:h100
    #[arg(value_name = "SELECTOR")]
    selectors: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Add CPUs, driver, owner, id and device files, and cut nothing
    #[arg(long, short, conflicts_with = "json")]
    wide: bool,
}

impl Ls {
    pub fn execute(self, global: &Global) -> Result<()> {
        let purpose = if self.json {
            Purpose::Inspect
        } else {
            Purpose::List
        };
        let (backend, mut inventory) = Backend::for_reading(global, purpose, terminal::notify)?;
        let node_has_devices = !inventory.devices.is_empty();
        let node_counts = words::device_counts(&inventory.devices);
        Selector::narrow(&self.selectors, &mut inventory)?;

        if self.json {
            return print_json(&backend, &inventory);
        }
        if !node_has_devices {
            return terminal::print(&describe_empty_node(&inventory));
        }
        if inventory.devices.is_empty() {
            let selectors = self.selectors.join(" ");
            let message = format!("No device matches {selectors}. This node has {node_counts}.");
            return terminal::print(&terminal::wrapped("", 0, &message));
        }

        let table = self.table(&inventory.devices);
        terminal::print_styled(&format!("{table}\n{}", summary(&inventory)))
    }

    fn table(&self, devices: &[Device]) -> String {
        let mut columns = vec![
            Column::new("NAME", Fit::Left, devices, |device| {
                Some(device.name.clone())
            }),
            Column::new("MODEL", Fit::Cut, devices, words::model),
            Column::new("SIZE", Fit::Right, devices, words::capacity),
            Column::new("PCI", Fit::Left, devices, |device| device.pci),
            Column::new("NUMA", Fit::Right, devices, |device| device.numa_node),
            Column::new("HEALTH", Fit::Left, devices, health_cell),
            Column::new("HELD BY", Fit::Cut, devices, |device| self.holders(device)),
        ];
        if self.wide {
            columns.extend(wide_columns(devices));
            return table::render(&columns, None);
        }

        columns.retain(|column| !column.is_empty());
        table::render(&columns, Some(terminal::width()))
    }

    fn holders(&self, device: &Device) -> Option<String> {
        let holders = &device.occupancy.holders;
        if holders.is_empty() {
            return None;
        }
        if holders.len() > 1 && !self.wide {
            return Some(format!("{} holders", holders.len()));
        }
        Some(holders.iter().map(words::holder).join(","))
    }
}

fn wide_columns(devices: &[Device]) -> Vec<Column> {
    vec![
        Column::new("OWNER", Fit::Left, devices, dedicated_owner),
        Column::new("CPUS", Fit::Left, devices, |device| device.cpus.clone()),
        Column::new("DRIVER", Fit::Left, devices, words::driver),
        Column::new("ID", Fit::Left, devices, |device| Some(device.id.clone())),
        Column::new("NODES", Fit::Left, devices, |device| {
            words::non_empty(device.nodes.join(","))
        }),
    ]
}

fn health_cell(device: &Device) -> Cell {
    let state = device.health().state;
    if state == HealthState::Cordoned && !device.faults().is_empty() {
        return Cell::styled(format!("{state}+fault"), terminal::BAD);
    }
    Cell::styled(state, terminal::health_style(state))
}

/// `None` for a device that serves every consumer.
fn dedicated_owner(device: &Device) -> Option<Owner> {
    if device.policy.dedicated {
        Some(device.policy.owner)
    } else {
        None
    }
}

/// Where a newer agent uses values that this release does not know, the agent's own answer is
/// printed, so that those values are kept.
fn print_json(backend: &Backend, inventory: &Inventory) -> Result<()> {
    if let Backend::Agent(agent) = backend
        && inventory.devices.iter().any(has_unrecognised_values)
    {
        let mut answer: Value = agent.get("/v1/devices")?;
        if let Some(Value::Array(entries)) = answer.get_mut("devices") {
            entries.retain(|entry| {
                inventory
                    .devices
                    .iter()
                    .any(|device| entry["id"] == device.id.as_str())
            });
        }
        return terminal::print_json(&answer);
    }
    terminal::print_json(inventory)
}

fn has_unrecognised_values(device: &Device) -> bool {
    let holders = &device.occupancy.holders;
    !device.is_recognised()
        || holders
            .iter()
            .any(|holder| holder.kind == HolderKind::Unrecognised)
}

fn describe_empty_node(inventory: &Inventory) -> String {
    let notes = node_notes(inventory);
    if notes.is_empty() {
        NO_DEVICES.to_owned()
    } else {
        format!("No device is listed.\n{notes}")
    }
}

/// What follows the table: a headline, the remarks on devices, and the notes on the node.
fn summary(inventory: &Inventory) -> String {
    let mut all_remarks = Vec::new();
    for device in &inventory.devices {
        for remark in remarks(device) {
            all_remarks.push((remark, device.name.as_str()));
        }
    }

    let mut lines = terminal::wrapped("", 2, &headline(inventory));
    for (names, remark) in by_remark(all_remarks.into_iter()) {
        lines += &terminal::wrapped("  ", 4, &format!("{names}  {remark}"));
    }
    lines + &node_notes(inventory)
}

/// `8 GPUs, 8 NICs on node1: 1 unusable, 2 held`
fn headline(inventory: &Inventory) -> String {
    let node = &inventory.node;
    let mut subject = words::device_counts(&inventory.devices);
    let host = words::host(node.hostname.as_deref(), node.instance_type.as_deref());
    if !host.is_empty() {
        subject += &format!(" on {host}");
    }
    format!("{subject}: {}", state_counts(&inventory.devices))
}

fn state_counts(devices: &[Device]) -> String {
    let set_aside = devices
        .iter()
        .filter(|device| device.is_set_aside())
        .count();
    let unusable = devices
        .iter()
        .filter(|device| !device.usable() && !device.is_set_aside())
        .count();
    let degraded = devices
        .iter()
        .filter(|device| !device.warnings.is_empty())
        .count();
    let held = devices
        .iter()
        .filter(|device| !device.occupancy.holders.is_empty())
        .count();

    let mut counts = Vec::new();
    if unusable > 0 {
        counts.push(format!("{unusable} unusable"));
    } else if set_aside == 0 {
        counts.push("all usable".to_owned());
    }
    if degraded > 0 {
        counts.push(format!("{degraded} degraded"));
    }
    if set_aside > 0 {
        counts.push(format!("{set_aside} not for jobs"));
    }
    if held > 0 {
        counts.push(format!("{held} held"));
    }
    counts.join(", ")
}

/// What is worth saying of a device, beyond its row in the table.
fn remarks(device: &Device) -> Vec<String> {
    let mut remarks = words::health(device);
    if let Some(reason) = &device.occupancy.withheld {
        remarks.push(reason.clone());
    }
    for warning in &device.warnings {
        remarks.push(format!("warning: {}", warning.message));
    }
    remarks.extend(device.occupancy.holders.iter().filter_map(trespass));

    if device.grade() == Some(Grade::Lesser)
        && let Some(form) = device.form_noun()
    {
        remarks.push(form);
    }
    if !device.is_recognised() {
        remarks.push("only a newer release of this command can use it".to_owned());
    }

    let owner = device.policy.owner;
    if let Some(next) = device.policy.next_owner {
        remarks.push(format!("owner: {owner}, and {next} once it is free"));
    } else if device.policy.dedicated && owner != Owner::Local {
        remarks.push(format!("owner: {owner}"));
    }
    remarks
}

fn node_notes(inventory: &Inventory) -> String {
    let mut lines = String::new();
    for unmet in &inventory.node.unmet {
        lines += &terminal::wrapped("  ", 4, &unmet.message);
    }
    for note in &inventory.node.notes {
        lines += &terminal::wrapped("  ", 4, &format!("{}; {}", note.message, note.next_step));
    }
    lines
}
