//! `show`: all about one device.

use std::time::SystemTime;

use clap::Args;
use devagent_catalog::{Device, Holder, Inventory, PcieHop, Port, text};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::cli::{terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::devices::DeviceReport;
use crate::protocol::events::HealthChange;

#[derive(Debug, Args)]
pub struct Show {
    /// A name, id, UUID or PCI address
    device: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Show {
    pub fn execute(self, global: &Global) -> Result<()> {
        let (backend, inventory) = Backend::for_reading(global, Purpose::Look, terminal::notify)?;
        let report = backend.report(&inventory, &self.device)?;
        if self.json { terminal::print_json(&report) } else { terminal::print(&describe(&report, &inventory)) }
    }
}

fn text(value: Option<impl ToString>) -> Option<String> {
    value.map(|value| value.to_string())
}

fn known(value: Option<impl ToString>) -> Option<String> {
    text(value).or_else(|| Some("unknown".to_owned()))
}

fn describe(DeviceReport { device, history }: &DeviceReport, inventory: &Inventory) -> String {
    let health = device.health();
    let state = [Some(health.state.to_string()), health.reason.clone()].into_iter().flatten().join(": ");
    let node =
        |node: &String| if device.missing_nodes.contains(node) { format!("{node} (missing)") } else { node.clone() };
    let mut rows = vec![
        ("name", text(Some(&device.name))),
        ("id", text(Some(&device.id))),
        (
            "kind",
            Some(
                [Some(device.kind.to_string()), text(device.vendor), device.architecture.clone(), device.form_noun()]
                    .into_iter()
                    .flatten()
                    .dedup()
                    .join(", "),
            ),
        ),
        ("model", known(words::model(device))),
        ("memory", if device.is_nic() { None } else { known(device.memory_bytes.map(terminal::size)) }),
        ("cores", text(device.units.or(device.cores))),
        ("health", Some(state)),
        ("since", health.since.map(moment)),
        ("clears when", health.clears.clone()),
        (
            "owner",
            Some(if device.policy.dedicated {
                device.policy.owner.to_string()
            } else {
                "serves every consumer".to_owned()
            }),
        ),
        ("next owner", device.policy.next_owner.map(|owner| format!("{owner}, once it is free"))),
        ("withheld", device.occupancy.withheld.clone()),
        ("slots", text(device.policy.slots)),
        ("numbers", Some(numbers(device, inventory))),
        ("uuid", device.uuid.clone()),
        ("serial", device.serial.clone()),
        ("pci", known(device.pci.map(|pci| device.pci_id.map_or(pci.to_string(), |id| format!("{pci} [{id}]"))))),
        ("pci path", device.pci_path.clone()),
        ("numa node", known(device.numa_node)),
        ("cpus", known(device.cpus.as_ref())),
        (
            "driver",
            Some(
                device
                    .driver
                    .as_ref()
                    .map_or("none".to_owned(), |driver| [driver].into_iter().chain(&device.driver_version).join(" ")),
            ),
        ),
        ("firmware", device.vitals.firmware_version.clone()),
        ("vbios", device.vitals.vbios_version.clone()),
        ("pcie links", Some(device.vitals.pcie.iter().map(hop).join(", then "))),
        ("errors", Some(device.vitals.errors.iter().map(|(name, count)| format!("{name} {count}")).join(", "))),
        ("sysfs", device.sysfs.clone()),
        ("nodes", Some(device.nodes.iter().map(node).join(" "))),
        ("shared nodes", Some(device.shared_nodes.iter().map(node).join(" "))),
        ("extra nodes", Some(device.policy.extras.nodes.join(" "))),
        ("extra mounts", Some(device.policy.extras.mounts.iter().map(|mount| &mount.host).join(" "))),
        ("rdma device", device.rdma_device.clone()),
    ];
    rows.extend(device.nic.iter().flat_map(|nic| &nic.ports).map(|one| ("ports", Some(port(one)))));
    rows.extend(links(device, inventory).into_iter().map(|link| ("links", Some(link))));
    rows.extend(device.occupancy.holders.iter().map(|one| ("holders", Some(holder(one)))));
    rows.push(("holders", device.occupancy.holders.is_empty().then(|| "none".to_owned())));
    rows.extend(device.warnings.iter().map(|warning| ("warnings", Some(warning.message.clone()))));
    rows.extend(device.notes.iter().map(|note| ("notes", Some(format!("{}; {}", note.message, note.next_step)))));
    rows.extend(history.iter().map(|change| ("history", Some(transition(change)))));
    words::rows(rows)
}

fn moment(time: SystemTime) -> String {
    format!("{} ({} ago)", terminal::time(time), terminal::span(time.elapsed().unwrap_or_default()))
}

/// The driver's numbers, and the runtime's where nothing narrows its view.
fn numbers(device: &Device, inventory: &Inventory) -> String {
    let visible = devagent_catalog::visible(inventory, &[], &|_| None);
    let mut kin =
        visible.iter().filter(|one| inventory.device(&one.device).is_some_and(|other| other.family == device.family));
    let index =
        device.index_variable().filter(|_| device.sysfs.is_some()).zip(kin.position(|one| one.device == device.id));
    let others = [
        device.module_id.map(|id| format!("module_id={id}")),
        device.partition.as_ref().map(|partition| format!("partition={}", partition.index)),
        index.map(|(variable, index)| format!("{variable}={index}")),
    ];
    device
        .numbers
        .iter()
        .map(|(numbering, number)| format!("{numbering}={number}"))
        .chain(others.into_iter().flatten())
        .join(" ")
}

fn hop(hop: &PcieHop) -> String {
    hop.speed_gts.map_or(format!("x{}", hop.width), |speed| format!("x{} at {speed} GT/s", hop.width))
}

fn port(port: &Port) -> String {
    let state = port.active.map_or("state unknown", |active| if active { "active" } else { "down" });
    let facts = [Some(state.to_owned()), port.rate_gbps.map(|rate| format!("{rate} Gb/s")), port.netdev.clone()];
    format!("{}: {}", port.number, facts.into_iter().flatten().join(", "))
}

fn links(device: &Device, inventory: &Inventory) -> Vec<String> {
    let sorts =
        device.links.iter().map(|link| (link.kind, link.count)).unique_by(|(kind, count)| (kind.to_string(), *count));
    let line = |(kind, count)| {
        let is_peer = |other: &&Device| {
            device.links.iter().any(|link| (link.kind, link.count) == (kind, count) && link.to.is(other))
        };
        let peers = text::folded(inventory.devices.iter().filter(is_peer).map(|other| other.name.as_str()));
        format!("{kind} x{count} to {}", if peers.is_empty() { "a device that is gone" } else { &peers })
    };
    sorts.map(line).collect()
}

fn holder(holder: &Holder) -> String {
    let facts = [
        Some(words::holder_in_full(holder)),
        holder.uid.filter(|_| holder.user.is_some()).map(|uid| format!("uid {uid}")),
        holder.trespass_on.as_ref().map(|lease| format!("trespassing on lease {lease}")),
        holder.pid.filter(|pid| pid.to_string() != holder.id).map(|pid| format!("pid {pid}")),
        holder.units.as_ref().map(|units| format!("cores {}", units.iter().join(","))),
        holder.shared.then(|| "shared".to_owned()),
        holder.since.map(|since| format!("since {}", terminal::time(since))),
    ];
    facts.into_iter().flatten().join(", ")
}

fn transition(change: &HealthChange) -> String {
    format!(
        "{} {}",
        terminal::time(change.time),
        [Some(change.state.to_string()), change.reason.clone()].into_iter().flatten().join(": ")
    )
}
