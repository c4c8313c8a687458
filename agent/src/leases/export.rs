//! Renders an export.

use devagent_catalog::{
    Device, DeviceId, Held, Holder, Inventory, Occupancy, Owner, Preferences, Selector, text,
};
use devagent_exporters::kubernetes::Allocatable;
use devagent_exporters::{Body, Format, Options, Output, Subject, shell_quote};
use itertools::Itertools;

use crate::base::failure::{Code, Failure, Result};
use crate::leases::holdings::Holdings;
use crate::leases::ledger::lease::Hold;
use crate::leases::published::PublishedInventory;
use crate::protocol::exports::ExportQuery;
use crate::protocol::leases::LEASE_VARIABLE;
use crate::protocol::privacy::Viewer;

pub const HELD_BY_OTHERS: &str = "held by others";

/// Whether an export shows leases. The others need not wait for the ledger.
pub fn needs_holdings(format: Format, query: &ExportQuery) -> bool {
    format == Format::Json || query.lease.is_some() || takes_what_is_free(format, query)
}

/// Whether an export is for a launch, and its caller has left the choice of devices open.
fn takes_what_is_free(format: Format, query: &ExportQuery) -> bool {
    format.is_for_launch()
        && query.select.is_none()
        && query.within.is_none()
        && query.lease.is_none()
}

/// Adds the line by which a shell that evaluates an `env` export runs inside its lease.
pub(super) fn enter_lease(output: &mut Output, lease: &str) {
    if let Body::Text(text) = &mut output.body {
        *text += &format!("export {LEASE_VARIABLE}={}\n", shell_quote(lease));
    }
}

pub fn render(
    published: &PublishedInventory,
    holdings: &Holdings,
    format: Format,
    query: &ExportQuery,
    viewer: Viewer,
) -> Result<Output> {
    let mut with_holders;
    let inventory: &Inventory = if format == Format::Json {
        with_holders = holdings.devices(&published.inventory);
        viewer.hide_in_inventory(&mut with_holders);
        &with_holders
    } else {
        &published.inventory
    };

    let mut held = devices_in_scope(inventory, holdings, query)?;
    let mut left_out = Vec::new();
    if takes_what_is_free(format, query)
        && let Some(occupancy) = holdings.occupancy()
    {
        let devices = held.iter().map(|held| held.device).collect_vec();
        left_out = held_by_others(&devices, &occupancy, format, |_| false)?;
        held.retain(|held| left_out.iter().all(|device| device.id != held.device.id));
    }

    let numbering = held.iter().map(|held| held.device).collect_vec();
    let selectors = Selector::parse_all(query.select.as_slice(), inventory)?;
    if !selectors.is_empty() {
        held.retain(|held| {
            selectors
                .iter()
                .any(|selector| selector.matches(held.device))
        });
    }

    let subject = Subject {
        inventory,
        held,
        numbering: &numbering,
        grant: query.lease.as_deref(),
        hidden: &hidden_devices(inventory, query),
        preferences: &preferences(query)?,
    };
    let mut output = format.render(&subject, &published.settings, &options(query))?;

    if !left_out.is_empty() {
        output
            .warnings
            .push(format!("left out {}: {HELD_BY_OTHERS}", names(&left_out)));
    }
    if let (Format::Env, Some(lease)) = (format, &query.lease) {
        enter_lease(&mut output, lease);
    }
    Ok(output)
}

/// The devices of the query's lease, or those that it is limited to, or else all.
fn devices_in_scope<'a>(
    inventory: &'a Inventory,
    holdings: &Holdings,
    query: &ExportQuery,
) -> Result<Vec<Held<'a>>> {
    if let Some(id) = &query.lease {
        return Ok(Hold::resolve(&holdings.find(id)?.holds, inventory));
    }
    if let Some(within) = &query.within {
        return Ok(parse_device_list(inventory, within));
    }
    Ok(inventory.devices.iter().map(Held::whole).collect())
}

fn hidden_devices(inventory: &Inventory, query: &ExportQuery) -> Vec<DeviceId> {
    let Some(hidden) = &query.hidden else {
        return Vec::new();
    };
    parse_device_list(inventory, hidden)
        .iter()
        .map(|held| held.device.id.clone())
        .collect()
}

fn names(devices: &[&Device]) -> String {
    text::folded(devices.iter().map(|device| device.name.as_str()))
}

/// The devices among these that a launch must leave out. Variables that name none of a family's
/// devices hide none of them, so an `env` export that would leave out a whole family is refused.
pub fn held_by_others<'a>(
    devices: &[&'a Device],
    occupancy: &Occupancy,
    format: Format,
    is_callers: impl Fn(&Holder) -> bool,
) -> Result<Vec<&'a Device>> {
    let (taken, free): (Vec<&Device>, Vec<&Device>) = devices
        .iter()
        .copied()
        .filter(|device| device.usable() && !device.is_passed_over(devices.iter().copied()))
        .partition(|device| occupancy.has_other_user(device, &is_callers));

    if format == Format::Env && !taken.iter().all(|device| can_be_hidden(device, &free)) {
        return Err(refusal(&taken, occupancy));
    }
    Ok(taken)
}

/// Whether variables that name only the `free` devices keep a program from this one.
fn can_be_hidden(device: &Device, free: &[&Device]) -> bool {
    device.is_nic() || free.iter().any(|other| other.family == device.family)
}

fn refusal(taken: &[&Device], occupancy: &Occupancy) -> Failure {
    let names = names(taken);
    let mut obstacles = taken
        .iter()
        .flat_map(|device| occupancy.obstacles(device, Owner::Local));
    match obstacles.find(|obstacle| obstacle.owner().is_none()) {
        Some(obstacle) => Code::Failed.because(format!("{names}: {obstacle}")),
        None => Code::Busy.because(format!(
            "{names}: {HELD_BY_OTHERS}; name the devices that you mean, or give a lease of yours \
             with --lease"
        )),
    }
}

fn preferences(query: &ExportQuery) -> Result<Preferences> {
    let Some(text) = &query.preferences else {
        return Ok(Preferences::default());
    };
    serde_json::from_str(text)
        .map_err(|error| Code::Usage.because(format!("bad preferences: {error}")))
}

fn options(query: &ExportQuery) -> Options {
    let allocatable = match (query.allocatable_millicpu, query.allocatable_bytes) {
        (Some(millicpu), Some(memory_bytes)) => Some(Allocatable {
            millicpu,
            memory_bytes,
        }),
        _ => None,
    };
    Options {
        node_name: query.node_name.clone(),
        prefix: query.prefix,
        slots: query.slots,
        service: query.service.clone(),
        allocatable,
    }
}

/// Parses entries with commas between them. Unknown devices and units are left out.
fn parse_device_list<'a>(inventory: &'a Inventory, list: &str) -> Vec<Held<'a>> {
    list.split(',')
        .filter_map(|entry| parse_device(inventory, entry))
        .collect()
}

/// Parses `ID`, or `ID:0:1` for some of a device's units.
fn parse_device<'a>(inventory: &'a Inventory, entry: &str) -> Option<Held<'a>> {
    let (id, units) = match entry.split_once(':') {
        Some((id, units)) => (id, Some(units)),
        None => (entry, None),
    };
    let device = inventory
        .devices
        .iter()
        .find(|device| device.id.as_str() == id)?;
    Some(Held {
        device,
        units: units.map(|units| parse_units(device, units)),
    })
}

fn parse_units(device: &Device, list: &str) -> Vec<u32> {
    let count = device.units.unwrap_or(0);
    list.split(':')
        .filter_map(|unit| unit.parse().ok())
        .filter(|unit| *unit < count)
        .collect()
}
