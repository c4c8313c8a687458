//! `show`: all about one device.

use std::time::SystemTime;

use clap::Args;
use devagent_catalog::{
    Cordon, Device, Fault, HealthState, Holder, Inventory, Link, PcieHop, Port, text,
};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::cli::{terminal, words};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::machine::scanner::Purpose;
use crate::protocol::devices::DeviceReport;
use crate::protocol::events::HealthChange;

/// A label and its text, as [`words::rows`] takes them. A row without text is not printed.
type Row = (&'static str, Option<String>);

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
        let (backend, inventory) = Backend::for_reading(global, Purpose::Survey, terminal::notify)?;
        let report = backend.report(&inventory, &self.device)?;
        if self.json {
            terminal::print_json(&report)
        } else {
            terminal::print(&describe(&report, &inventory))
        }
    }
}

fn describe(report: &DeviceReport, inventory: &Inventory) -> String {
    let device = &report.device;
    let mut rows = summary_rows(device);
    rows.extend(health_rows(device));
    rows.extend(owner_rows(device));
    rows.extend(hardware_rows(device, inventory));
    rows.extend(file_rows(device));
    rows.extend(connection_rows(device, inventory));

    if device.occupancy.holders.is_empty() {
        rows.push(row("holders", "none"));
    }
    for holder in &device.occupancy.holders {
        rows.push(row("holders", describe_holder(holder)));
    }
    for warning in &device.warnings {
        rows.push(row("warnings", &warning.message));
    }
    for note in &device.notes {
        if !words::is_advice_on_a_fault(note, device) {
            rows.push(row(
                "notes",
                format!("{}; {}", note.message, note.next_step),
            ));
        }
    }
    for change in &report.history {
        rows.push(row("history", describe_change(change)));
    }
    words::rows(rows)
}

fn row(label: &'static str, value: impl ToString) -> Row {
    (label, Some(value.to_string()))
}

fn optional_row(label: &'static str, value: Option<impl ToString>) -> Row {
    (label, value.map(|value| value.to_string()))
}

fn row_or_unknown(label: &'static str, value: Option<impl ToString>) -> Row {
    match value {
        Some(value) => row(label, value),
        None => row(label, "unknown"),
    }
}

fn summary_rows(device: &Device) -> Vec<Row> {
    let mut rows = vec![
        row("name", &device.name),
        row("id", &device.id),
        row("kind", describe_kind(device)),
        row_or_unknown("model", words::model(device)),
    ];
    if !device.is_nic() {
        rows.push(row_or_unknown(
            "memory",
            device.memory_bytes.map(terminal::size),
        ));
    }
    rows.push(optional_row("cores", device.units.or(device.cores)));
    rows
}

/// The summary, and then the cordon and each fault in full.
fn health_rows(device: &Device) -> Vec<Row> {
    let health = device.health();
    let mut rows = vec![row(
        "health",
        describe_health(health.state, health.reason.as_deref()),
    )];
    if !words::is_summary_redundant(device) {
        rows.push(optional_row("since", health.since.map(time_and_age)));
        rows.push(optional_row("clears when", health.clears.as_ref()));
    }

    if let Some(cordon) = &device.cordon {
        rows.extend(cordon_rows(device, cordon));
    }
    for fault in device.faults() {
        rows.extend(fault_rows(device, fault));
    }
    rows
}

fn cordon_rows(device: &Device, cordon: &Cordon) -> Vec<Row> {
    let mut rows = vec![
        row("cordon", &cordon.reason),
        optional_row("  by", cordon.by.as_ref()),
        optional_row("  since", cordon.since.map(time_and_age)),
    ];
    let health = device.health();
    if health.state == HealthState::Cordoned {
        rows.push(optional_row("  clears when", health.clears.as_ref()));
    }
    rows
}

fn fault_rows(device: &Device, fault: &Fault) -> Vec<Row> {
    let advice = words::advice(device, fault);
    vec![
        row("fault", &fault.code),
        row("  reason", &fault.reason),
        row("  source", fault.source),
        optional_row("  since", fault.since.map(time_and_age)),
        row("  remedy", format!("{}: {advice}", fault.remedy)),
        row("  clears when", &fault.clears),
    ]
}

/// Who may hand the device out.
fn owner_rows(device: &Device) -> Vec<Row> {
    let policy = &device.policy;
    let owner = if policy.dedicated {
        policy.owner.to_string()
    } else {
        "serves every consumer".to_owned()
    };
    let next_owner = policy
        .next_owner
        .map(|owner| format!("{owner}, once it is free"));

    vec![
        row("owner", owner),
        optional_row("next owner", next_owner),
        optional_row("withheld", device.occupancy.withheld.as_ref()),
        optional_row("slots", policy.slots),
    ]
}

fn hardware_rows(device: &Device, inventory: &Inventory) -> Vec<Row> {
    let vitals = &device.vitals;
    let driver = words::driver(device);
    let pcie_links = vitals.pcie.iter().map(describe_hop).join(", then ");
    let errors = vitals
        .errors
        .iter()
        .map(|(name, count)| format!("{name} {count}"))
        .join(", ");

    vec![
        row("numbers", describe_numbers(device, inventory)),
        optional_row("uuid", device.uuid.as_ref()),
        optional_row("serial", device.serial.as_ref()),
        row_or_unknown("pci", describe_pci(device)),
        optional_row("pci path", device.pci_path.as_ref()),
        row_or_unknown("numa node", device.numa_node),
        row_or_unknown("cpus", device.cpus.as_ref()),
        row("driver", driver.as_deref().unwrap_or("none")),
        optional_row("firmware", vitals.firmware_version.as_ref()),
        optional_row("vbios", vitals.vbios_version.as_ref()),
        row("pcie links", pcie_links),
        row("errors", errors),
    ]
}

fn file_rows(device: &Device) -> Vec<Row> {
    let extras = &device.policy.extras;
    let mounts = extras.mounts.iter().map(|mount| &mount.host).join(" ");

    vec![
        optional_row("sysfs", device.sysfs.as_ref()),
        row("nodes", describe_nodes(device, &device.nodes)),
        row("shared nodes", describe_nodes(device, &device.shared_nodes)),
        row("extra nodes", extras.nodes.join(" ")),
        row("extra mounts", mounts),
    ]
}

fn connection_rows(device: &Device, inventory: &Inventory) -> Vec<Row> {
    let mut rows = vec![optional_row("rdma device", device.rdma_device.as_ref())];
    for port in device.ports() {
        rows.push(row("ports", describe_port(port)));
    }
    rows.push(optional_row("nvlink domain", device.clique()));

    // Links of the same kind and count share a row.
    for link in device
        .links
        .iter()
        .unique_by(|link| (link.kind.to_string(), link.count))
    {
        rows.push(row("links", describe_links_like(link, device, inventory)));
    }
    rows
}

/// `gpu, nvidia, sm_90`
fn describe_kind(device: &Device) -> String {
    let mut parts = vec![device.kind.to_string()];
    if let Some(vendor) = device.vendor {
        parts.push(vendor.to_string());
    }
    if let Some(architecture) = &device.architecture {
        parts.push(architecture.clone());
    }
    if let Some(form) = device.form_noun() {
        parts.push(form);
    }
    parts.dedup();
    parts.join(", ")
}

fn describe_health(state: HealthState, reason: Option<&str>) -> String {
    match reason {
        Some(reason) => format!("{state}: {reason}"),
        None => state.to_string(),
    }
}

fn describe_change(change: &HealthChange) -> String {
    let health = describe_health(change.state, change.reason.as_deref());
    format!("{} {health}", terminal::time(change.time))
}

fn time_and_age(time: SystemTime) -> String {
    format!("{} ({} ago)", terminal::time(time), words::age(time))
}

/// The numbers by which the driver and the runtime know the device.
fn describe_numbers(device: &Device, inventory: &Inventory) -> String {
    let mut numbers = Vec::new();
    for (numbering, number) in &device.numbers {
        numbers.push(format!("{numbering}={number}"));
    }
    if let Some(id) = device.module_id {
        numbers.push(format!("module_id={id}"));
    }
    if let Some(partition) = &device.partition {
        numbers.push(format!("partition={}", partition.index));
    }
    if device.sysfs.is_some()
        && let Some(variable) = device.index_variable()
        && let Some(index) = runtime_index(device, inventory)
    {
        numbers.push(format!("{variable}={index}"));
    }
    numbers.join(" ")
}

/// The index that the device's runtime gives it, where nothing narrows the runtime's view.
fn runtime_index(device: &Device, inventory: &Inventory) -> Option<usize> {
    devagent_catalog::visible(inventory, &[], &|_| None)
        .iter()
        .filter_map(|visible| inventory.device(&visible.device))
        .filter(|other| other.family == device.family)
        .position(|other| other.id == device.id)
}

fn describe_pci(device: &Device) -> Option<String> {
    let address = device.pci?;
    match device.pci_id {
        Some(id) => Some(format!("{address} [{id}]")),
        None => Some(address.to_string()),
    }
}

fn describe_hop(hop: &PcieHop) -> String {
    match hop.speed_gts {
        Some(speed) => format!("x{} at {speed} GT/s", hop.width),
        None => format!("x{}", hop.width),
    }
}

fn describe_nodes(device: &Device, nodes: &[String]) -> String {
    let mut parts = Vec::new();
    for node in nodes {
        parts.push(node.as_str());
        if device.missing_nodes.contains(node) {
            parts.push("(missing)");
        }
    }
    parts.join(" ")
}

/// `1: active, 400 Gb/s, ib0, MTU 4092, cabled to port 3 of leaf0 (0x0002c90300000001)`
fn describe_port(port: &Port) -> String {
    let state = match port.active {
        Some(true) => "active",
        Some(false) => "down",
        None => "state unknown",
    };

    let mut description = format!("{}: {state}", port.number);
    if let Some(rate) = port.rate_gbps {
        description += &format!(", {rate} Gb/s");
    }
    if let Some(netdev) = &port.netdev {
        description += &format!(", {netdev}");
    }
    if let Some(mtu) = port.settings.mtu {
        description += &format!(", MTU {mtu}");
    }
    if let Some(subnet) = &port.settings.subnet {
        description += &format!(", subnet {subnet}");
    }
    if let Some(neighbour) = &port.neighbour {
        let when = if port.active == Some(true) {
            ""
        } else {
            "last "
        };
        description += &format!(", {when}cabled to {neighbour}");
    }
    description
}

/// `NVLink x4 to gpu1-3`: all of the device's links that have the kind and the count of `link`.
fn describe_links_like(link: &Link, device: &Device, inventory: &Inventory) -> String {
    let Link { kind, count, .. } = *link;
    let alike = device
        .links
        .iter()
        .filter(|other| other.kind == kind && other.count == count)
        .collect_vec();
    let peers = inventory
        .devices
        .iter()
        .filter(|peer| alike.iter().any(|link| link.to.is(peer)));

    let names = text::folded(peers.map(|peer| peer.name.as_str()));
    if names.is_empty() {
        format!("{kind} x{count} to a device that is gone")
    } else {
        format!("{kind} x{count} to {names}")
    }
}

fn describe_holder(holder: &Holder) -> String {
    let mut facts = vec![words::holder_in_full(holder)];
    // A user who has no name is already given by uid.
    if holder.user.is_some()
        && let Some(uid) = holder.uid
    {
        facts.push(format!("uid {uid}"));
    }
    if let Some(lease) = &holder.trespass_on {
        facts.push(format!("trespassing on lease {lease}"));
    }
    if let Some(pid) = holder.pid
        && pid.to_string() != holder.id
    {
        facts.push(format!("pid {pid}"));
    }
    if let Some(units) = &holder.units {
        facts.push(format!("cores {}", units.iter().join(",")));
    }
    if holder.shared {
        facts.push("shared".to_owned());
    }
    if let Some(since) = holder.since {
        facts.push(format!("since {}", terminal::time(since)));
    }
    facts.join(", ")
}
