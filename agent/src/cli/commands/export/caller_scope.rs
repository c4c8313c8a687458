//! Narrows an export to the devices that its caller may use.

use devagent_catalog::{
    Device, Holder, HolderKind, Inventory, Occupancy, Owner, Preferences, Selector, Visibility,
    place,
};
use devagent_exporters::Format;
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::process::{self, Variables};
use crate::caller::container::vendor_runtime;
use crate::caller::scope::{Leased, Scope};
use crate::cli::values::user_of;
use crate::cli::{terminal, words};
use crate::config::global::Global;
use crate::leases::export;
use crate::protocol::exports::ExportQuery;
use crate::protocol::leases::{BatchJob, LEASE_VARIABLE};

/// Adds to the query what only the caller knows: the devices that it cannot open, its preferences,
/// and the devices that are in its scope.
pub(super) fn narrow(
    query: &mut ExportQuery,
    global: &Global,
    inventory: &Inventory,
    format: Format,
    selectors: &[String],
) -> Result<()> {
    let variables = process::own_environment();
    let mut scope = Scope::of(
        global,
        inventory,
        &variables,
        user_of(format),
        Leased::Hidden,
    );
    query.hidden = words::non_empty(scope.hidden.iter().join(","));

    let preferences = Preferences::of_caller(inventory, &|name| variables.get(name).cloned());
    if preferences != Preferences::default() {
        query.preferences = Some(serde_json::json!(preferences).to_string());
    }

    // The lease that --lease names decides the devices, whatever the caller's scope is.
    if let Some(lease) = &query.lease {
        if format == Format::Enroot {
            let exported = devices_held_by(lease, inventory);
            vendor_runtime::check_for_enroot(inventory, &exported, &scope.hidden, &variables)?;
        }
        return Ok(());
    }

    if let Some(lease) = variables.get(LEASE_VARIABLE) {
        keep_to_lease(&mut scope, inventory, lease);
    }
    if format.is_for_launch() && selectors.is_empty() {
        leave_out_held(&mut scope, inventory, format, &variables)?;
    }

    let selectors = Selector::parse_all(selectors, inventory)?;
    check_selection(&scope, inventory, format, &selectors, &variables)?;
    query.within = Some(scope.within.iter().map(within_entry).join(","));
    Ok(())
}

fn devices_held_by<'a>(holder_id: &str, inventory: &'a Inventory) -> Vec<&'a Device> {
    let mut held = Vec::new();
    for device in &inventory.devices {
        if device
            .occupancy
            .holders
            .iter()
            .any(|holder| holder.id == holder_id)
        {
            held.push(device);
        }
    }
    held
}

fn devices_in_scope<'a>(scope: &Scope, inventory: &'a Inventory) -> Vec<&'a Device> {
    scope
        .within
        .iter()
        .filter_map(|visible| inventory.device(&visible.device))
        .collect()
}

/// Narrows the scope to the lease that the caller runs under, unless that lease holds nothing.
fn keep_to_lease(scope: &mut Scope, inventory: &Inventory, lease: &str) {
    if inventory
        .devices
        .iter()
        .any(|device| is_in_lease(device, lease))
    {
        scope.keep(&format!("not in lease {lease}"), |id| {
            inventory
                .device(id)
                .is_some_and(|device| is_in_lease(device, lease))
        });
    }
}

fn is_in_lease(device: &Device, lease: &str) -> bool {
    let holders = &device.occupancy.holders;
    holders
        .iter()
        .any(|holder| holder.kind == HolderKind::Lease && holder.id == lease)
}

/// Takes the devices that others hold out of the scope.
fn leave_out_held(
    scope: &mut Scope,
    inventory: &Inventory,
    format: Format,
    variables: &Variables,
) -> Result<()> {
    let caller = Caller {
        job: scope.job.as_ref().map(BatchJob::id),
        lease: variables.get(LEASE_VARIABLE),
        lineage: process::lineage(std::process::id()).collect(),
    };

    let mut devices = devices_in_scope(scope, inventory);
    // What Slurm has given to the caller's job is the caller's, whether or not the job is listed
    // yet.
    if scope.job.as_ref().is_some_and(BatchJob::is_slurm) {
        devices.retain(|device| device.policy.owner != Owner::Slurm);
    }
    if devices.iter().all(|device| device.is_nic()) {
        return Ok(());
    }

    let occupancy = Occupancy::from_inventory(inventory);
    let held = export::held_by_others(&devices, &occupancy, format, |holder| caller.is(holder))?;
    scope.keep(export::HELD_BY_OTHERS, |id| {
        held.iter().all(|device| device.id != *id)
    });
    Ok(())
}

/// What the caller is known by among a device's holders.
struct Caller<'a> {
    job: Option<&'a str>,
    lease: Option<&'a String>,
    /// The pids of this process and its ancestors.
    lineage: Vec<u32>,
}

impl Caller<'_> {
    fn is(&self, holder: &Holder) -> bool {
        if holder.kind == HolderKind::Job {
            return self.job == holder.job_number();
        }
        let is_own_lease = self.lease == Some(&holder.id);
        let is_own_process = holder.pid.is_some_and(|pid| self.lineage.contains(&pid));
        let is_in_own_job = self.job.is_some() && holder.job.as_deref() == self.job;
        is_own_lease || is_own_process || is_in_own_job
    }
}

/// Says which selected devices are left out, and fails if the rest would not work as exported.
fn check_selection(
    scope: &Scope,
    inventory: &Inventory,
    format: Format,
    selectors: &[Selector],
    variables: &Variables,
) -> Result<()> {
    scope.require_unambiguous(inventory, |device| is_selected(device, selectors))?;

    let mut exported = devices_in_scope(scope, inventory);
    exported.retain(|device| is_selected(device, selectors));
    if format == Format::Enroot {
        vendor_runtime::check_for_enroot(inventory, &exported, &scope.hidden, variables)?;
    }

    for reason in scope.explain(inventory, |device| is_selected(device, selectors)) {
        terminal::note(format_args!("left out {reason}"));
    }

    // CTest is given no NICs.
    if format != Format::Ctest
        && let Some(reason) = place::lost_fabric(&exported, &inventory.devices, 1)
    {
        return Err(Code::Busy.because(reason));
    }
    Ok(())
}

fn is_selected(device: &Device, selectors: &[Selector]) -> bool {
    selectors.is_empty() || selectors.iter().any(|selector| selector.matches(device))
}

/// `ID` for a whole device, and `ID:0:1` for some of its units.
fn within_entry(visible: &Visibility) -> String {
    let mut entry = visible.device.to_string();
    if let Some(units) = &visible.units {
        for unit in units {
            entry += &format!(":{unit}");
        }
    }
    entry
}
