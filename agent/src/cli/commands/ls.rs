//! `ls`: the operator's daily view.

use clap::Args;
use devagent_catalog::text::by_remark;
use devagent_catalog::{Device, Grade, HolderKind, Inventory, Owner, Selector};
use itertools::Itertools;
use serde_json::Value;

use crate::base::failure::Result;
use crate::cli::table::{self, Cell, Column, Fit};
use crate::cli::{terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::events::trespass;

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
        let (backend, mut inventory) =
            Backend::for_reading(global, if self.json { Purpose::Look } else { Purpose::List }, terminal::notify)?;
        let all = words::census(&inventory.devices);
        Selector::narrow(&self.selectors, &mut inventory)?;
        match (self.json, inventory.devices.is_empty()) {
            (true, _) => print_json(&backend, &inventory),
            (false, true) if all.is_empty() && node_notes(&inventory).is_empty() => terminal::print(NO_DEVICES),
            (false, true) if all.is_empty() => {
                terminal::print(&format!("No device is listed.\n{}", node_notes(&inventory)))
            }
            (false, true) => terminal::print(&terminal::wrapped(
                "",
                0,
                &format!("No device matches {}. This node has {all}.", self.selectors.join(" ")),
            )),
            (false, false) => {
                terminal::print_styled(&format!("{}\n{}", self.table(&inventory.devices), summary(&inventory)))
            }
        }
    }

    fn table(&self, devices: &[Device]) -> String {
        let holders = |device: &Device| match &device.occupancy.holders[..] {
            [] => None,
            several @ [_, _, ..] if !self.wide => Some(format!("{} holders", several.len())),
            all => Some(all.iter().map(words::holder).join(",")),
        };
        let owner =
            Column::new("OWNER", Fit::Left, devices, |device| device.policy.dedicated.then_some(device.policy.owner));
        let mut columns = vec![
            Column::new("NAME", Fit::Left, devices, |device| Some(device.name.clone())),
            Column::new("MODEL", Fit::Cut, devices, words::model),
            Column::new("SIZE", Fit::Right, devices, words::capacity),
            Column::new("PCI", Fit::Left, devices, |device| device.pci.map(|pci| pci.to_string())),
            Column::new("NUMA", Fit::Right, devices, |device| device.numa_node),
            Column::new("HEALTH", Fit::Left, devices, |device| {
                Cell::styled(device.health().state, terminal::health_style(device.health().state))
            }),
            Column::new("HELD BY", Fit::Cut, devices, holders),
        ];
        if self.wide {
            let driver = |device: &Device| {
                device.driver.as_ref().map(|driver| [driver].into_iter().chain(&device.driver_version).join(" "))
            };
            columns.extend([
                owner,
                Column::new("CPUS", Fit::Left, devices, |device| device.cpus.clone()),
                Column::new("DRIVER", Fit::Left, devices, driver),
                Column::new("ID", Fit::Left, devices, |device| Some(device.id.clone())),
                Column::new("NODES", Fit::Left, devices, |device| {
                    Some(device.nodes.join(",")).filter(|nodes| !nodes.is_empty())
                }),
            ]);
        } else {
            columns.retain(|column| !column.is_empty());
        }
        table::render(&columns, (!self.wide).then(terminal::width))
    }
}

/// Where a newer agent uses words that this release does not know, its own answer is printed, so that they are kept.
fn print_json(backend: &Backend, inventory: &Inventory) -> Result<()> {
    let has_new_words = |device: &Device| {
        !device.is_recognised() || device.occupancy.holders.iter().any(|holder| holder.kind == HolderKind::Unrecognised)
    };
    match backend {
        Backend::Agent(agent) if inventory.devices.iter().any(has_new_words) => {
            let mut answer: Value = agent.get("/v1/devices")?;
            if let Some(Value::Array(devices)) = answer.get_mut("devices") {
                devices.retain(|one| inventory.devices.iter().any(|device| one["id"] == device.id.as_str()));
            }
            terminal::print_json(&answer)
        }
        _ => terminal::print_json(inventory),
    }
}

const NO_DEVICES: &str =
    "No accelerators or RDMA NICs were found on this node.\nTo see a node that has some: devagent --demo h100 ls\n";

fn summary(inventory: &Inventory) -> String {
    let node = &inventory.node;
    let devices = &inventory.devices;
    let set_aside = devices.iter().filter(|device| device.is_set_aside()).count();
    let unusable = devices.iter().filter(|device| !device.usable() && !device.is_set_aside()).count();
    let degraded = devices.iter().filter(|device| !device.warnings.is_empty()).count();
    let held = devices.iter().filter(|device| !device.occupancy.holders.is_empty()).count();
    let counts = [
        (unusable + set_aside == 0).then(|| "all usable".to_owned()),
        (unusable > 0).then(|| format!("{unusable} unusable")),
        (degraded > 0).then(|| format!("{degraded} degraded")),
        (set_aside > 0).then(|| format!("{set_aside} not for jobs")),
        (held > 0).then(|| format!("{held} held")),
    ];
    let place = [node.hostname.clone(), node.instance_type.as_ref().map(|name| format!("({name})"))]
        .into_iter()
        .flatten()
        .join(" ");
    let place = if place.is_empty() { place } else { format!(" on {place}") };
    let mut lines = terminal::wrapped(
        "",
        2,
        &format!("{}{place}: {}", words::census(devices), counts.into_iter().flatten().join(", ")),
    );

    let remarks = |device: &Device| {
        let health = device.health();
        let reason = health.reason.as_ref().map(|reason| format!("{}: {reason}", health.state));
        let withheld = device.occupancy.withheld.clone();
        let lesser = device.form_noun().filter(|_| device.grade() == Some(Grade::Lesser));
        reason
            .into_iter()
            .chain(withheld)
            .chain(device.warnings.iter().map(|warning| format!("warning: {}", warning.message)))
            .chain(device.occupancy.holders.iter().filter_map(trespass))
            .chain(lesser)
            .chain((!device.is_recognised()).then(|| "only a newer release of this command can use it".to_owned()))
            .chain(owner_remark(device))
            .collect_vec()
    };
    let pairs =
        devices.iter().flat_map(|device| remarks(device).into_iter().map(|remark| (remark, device.name.as_str())));
    for (names, remark) in by_remark(pairs) {
        lines += &terminal::wrapped("  ", 4, &format!("{names}  {remark}"));
    }
    lines + &node_notes(inventory)
}

fn owner_remark(device: &Device) -> Option<String> {
    let owner = device.policy.owner;
    match device.policy.next_owner {
        Some(next) => Some(format!("owner: {owner}, and {next} once it is free")),
        None => (device.policy.dedicated && owner != Owner::Local).then(|| format!("owner: {owner}")),
    }
}

fn node_notes(inventory: &Inventory) -> String {
    let notes = inventory.node.notes.iter().map(|note| format!("{}; {}", note.message, note.next_step));
    let unmet = inventory.node.unmet.iter().map(|unmet| unmet.message.clone());
    unmet.chain(notes).map(|line| terminal::wrapped("  ", 4, &line)).collect()
}
