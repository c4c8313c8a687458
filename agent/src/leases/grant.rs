//! Turns a decision into a grant, which has all that the holder needs to use its devices.

use std::collections::BTreeMap;

use devagent_catalog::{Device, DeviceId, Environment, Held, Inventory, Site};
use devagent_exporters::{
    Format, HpcRuntime, Options, Output, Settings, Subject, docker_arguments,
};
use itertools::Itertools;

use crate::base::failure::Result;
use crate::leases::ledger::lease::Hold;
use crate::leases::ledger::request::Decision;
use crate::leases::published::PublishedInventory;
use crate::leases::{binding, export};
use crate::protocol::leases::{Grant, LeaseRequest, RankPlan, Visible, container_mark};

const SHIFTING_NUMBERS: &str = "these devices go by numbers that shift as other users lease \
                                theirs; open them soon after the start";
const DIFFERENT_ORDERS: &str = "the ranks' bindings could not be learnt, so ranks see the job's \
                                devices in different orders";
const SHARED_BY_RANKS: &str = "ranks share devices, so a local rank is not a device's index; use \
                               --visible=rank and device 0";

/// `closed` are the devices that other users' leases keep the holder from opening.
pub(super) fn build(
    published: &PublishedInventory,
    request: &LeaseRequest,
    decision: &Decision,
    closed: &[DeviceId],
) -> Result<Grant> {
    let inventory = &*published.inventory;
    let lease = &decision.lease;
    let held = Hold::resolve(&lease.holds, inventory);
    let devices = held.iter().map(|held| held.device).collect_vec();
    let name = if request.dry_run {
        "dry-run"
    } else {
        &lease.id
    };
    let subject = Subject {
        inventory,
        held,
        numbering: &devices,
        grant: Some(name),
        hidden: &[&request.hidden[..], closed].concat(),
        preferences: &request.preferences,
    };

    let mut warnings = decision.warnings.clone();
    let ranks = plan_ranks(&subject, request, &lease.shares, &mut warnings);
    let shown = shown_devices(&subject, request, decision, &mut warnings);
    let environment = host_environment(&subject, &shown, subject.hidden);
    // A plan's warnings are those of its ranks, since no process is given the whole of it.
    if ranks.is_empty() {
        warnings.extend(environment.warnings);
    }
    if numbers_may_shift(&subject, &shown, request) {
        warnings.push(SHIFTING_NUMBERS.to_owned());
    }
    // A request with a size is granted only where that size fits beside the leak.
    if request.memory_bytes.is_none() {
        warnings.extend(devices.iter().copied().filter_map(leak_warning));
    }

    let mut grant = Grant {
        lease: if request.dry_run {
            None
        } else {
            Some(lease.id.clone())
        },
        devices: devices.iter().copied().cloned().collect(),
        units: lease.units(),
        nodes: device_files(&devices),
        env: environment.set,
        unset: environment.unset,
        cpus: binding::local_cpus(&lease.holds, inventory),
        binding: None,
        fits: decision.fits,
        reason: lease.reason.clone(),
        warnings,
        output: None,
        container_args: Vec::new(),
        ranks,
    };
    if request.container {
        adapt_to_docker(&mut grant, &subject, &published.settings, name);
    }
    if let Some(runtime) = request.runtime {
        let in_container = Subject {
            held: shown,
            ..subject.clone()
        };
        adapt_to_runtime(&mut grant, &in_container, &published.settings, runtime);
    }
    grant.warnings = grant.warnings.into_iter().unique().collect();

    if let Some(format) = request.format {
        grant.output = Some(render(&grant, &subject, &published.settings, format)?);
    }
    Ok(grant)
}

/// The devices and variables of each rank of a plan. Their CPUs are chosen afterwards.
fn plan_ranks(
    whole: &Subject<'_>,
    request: &LeaseRequest,
    shares: &[Vec<Hold>],
    warnings: &mut Vec<String>,
) -> Vec<RankPlan> {
    let inventory = whole.inventory;
    let sees_job =
        shares.len() > 1 && Visible::resolve(request.visible, &whole.held) == Visible::Job;
    let of_job = if sees_job {
        Some(distinct_devices(inventory, shares.iter(), warnings))
    } else {
        None
    };

    let mut ranks = Vec::new();
    for share in shares {
        let subject = Subject {
            held: Hold::resolve(share, inventory),
            ..whole.clone()
        };
        let shown = of_job.as_ref().unwrap_or(&subject.held);
        let environment = host_environment(&subject, shown, subject.hidden);
        warnings.extend(environment.warnings);
        if numbers_may_shift(&subject, shown, request) {
            warnings.push(SHIFTING_NUMBERS.to_owned());
        }

        let devices = subject.held.iter().map(|held| held.device).collect_vec();
        ranks.push(RankPlan {
            devices: devices.iter().copied().map(without_holders).collect(),
            units: Hold::units_by_device(share),
            nodes: device_files(&devices),
            env: environment.set,
            unset: environment.unset,
            cpus: None,
            numa_nodes: Vec::new(),
        });
    }
    ranks
}

fn without_holders(device: &Device) -> Device {
    let mut device = device.clone();
    device.occupancy.holders.clear();
    device
}

fn leak_warning(device: &Device) -> Option<String> {
    if !device.has_large_leak() {
        return None;
    }
    let gibibytes = |bytes: u64| bytes as f64 / f64::from(1 << 30);
    Some(format!(
        "{:.1} of the {:.1} GiB of {} are in use by no listed process, so the job may run out of \
         memory",
        gibibytes(device.vitals.leaked_memory_bytes?),
        gibibytes(device.memory_bytes?),
        device.name
    ))
}

/// The devices' own files, and then those that they share.
fn device_files(devices: &[&Device]) -> Vec<String> {
    let own = devices.iter().flat_map(|device| &device.nodes);
    let shared = devices.iter().flat_map(|device| &device.shared_nodes);
    own.chain(shared).unique().cloned().collect()
}

/// The devices that the holder's variables name: its own, or those of its whole job.
fn shown_devices<'a>(
    subject: &Subject<'a>,
    request: &LeaseRequest,
    decision: &Decision,
    warnings: &mut Vec<String>,
) -> Vec<Held<'a>> {
    let asked = request.gang.as_ref().and_then(|gang| gang.visible);
    if Visible::resolve(asked, &subject.held) == Visible::Job && !decision.shares.is_empty() {
        job_devices(subject.inventory, request, decision, warnings)
    } else {
        subject.held.clone()
    }
}

/// The job's devices in local-rank order.
fn job_devices<'a>(
    inventory: &'a Inventory,
    request: &LeaseRequest,
    decision: &Decision,
    warnings: &mut Vec<String>,
) -> Vec<Held<'a>> {
    let mut shares = decision.shares.iter().collect_vec();
    if let (Some(seat), Some(gang)) = (&decision.lease.seat, &request.gang) {
        let seat = seat.number as usize;
        let rank = gang.local_rank as usize;
        if seat.max(rank) < shares.len() && shares[seat] != shares[rank] {
            // This rank has taken a nearer share than its own, and must still find that share at
            // the index of its local rank.
            shares.swap(seat, rank);
            warnings.push(DIFFERENT_ORDERS.to_owned());
        }
    }

    distinct_devices(inventory, shares.into_iter(), warnings)
}

/// The devices of these shares, in order. A runtime takes no device twice, so ranks that share one
/// see it once.
fn distinct_devices<'a, 's>(
    inventory: &'a Inventory,
    shares: impl Iterator<Item = &'s Vec<Hold>>,
    warnings: &mut Vec<String>,
) -> Vec<Held<'a>> {
    let holds = shares.flatten().cloned().collect_vec();
    let all = Hold::resolve(&holds, inventory);
    let distinct = all
        .iter()
        .cloned()
        .unique_by(|held| (&held.device.id, held.units.clone()))
        .collect_vec();
    if count_accelerators(&distinct) < count_accelerators(&all) {
        warnings.push(SHARED_BY_RANKS.to_owned());
    }
    distinct
}

fn count_accelerators(held: &[Held<'_>]) -> usize {
    held.iter().filter(|held| !held.device.is_nic()).count()
}

/// The variables for a process on the host that is shown these devices, and cannot open `hidden`.
fn host_environment(subject: &Subject<'_>, shown: &[Held<'_>], hidden: &[DeviceId]) -> Environment {
    Environment::new(
        subject.inventory,
        shown,
        &subject.held,
        Site::Host { hidden },
        subject.preferences,
    )
}

/// Whether the variables would differ if enforcement closed all other devices to the holder.
fn numbers_may_shift(subject: &Subject<'_>, shown: &[Held<'_>], request: &LeaseRequest) -> bool {
    let inventory = subject.inventory;
    if !inventory.node.enforces_leases || request.container || request.runtime.is_some() {
        return false;
    }

    let others = inventory
        .devices
        .iter()
        .filter(|device| shown.iter().all(|held| held.device.id != device.id))
        .map(|device| device.id.clone())
        .collect_vec();
    let all_closed = host_environment(subject, shown, &others);
    let none_closed = host_environment(subject, shown, &request.hidden);
    all_closed.set != none_closed.set
}

fn adapt_to_docker(grant: &mut Grant, subject: &Subject<'_>, settings: &Settings, name: &str) {
    let (arguments, warnings) = docker_arguments(subject, settings);
    grant.container_args = arguments;
    grant.container_args.extend(container_mark(name));
    grant.warnings.extend(warnings);
}

/// Replaces the host's variables with those for an HPC container runtime. `subject` has the devices
/// that the container is shown.
fn adapt_to_runtime(
    grant: &mut Grant,
    subject: &Subject<'_>,
    settings: &Settings,
    runtime: HpcRuntime,
) {
    // The variables that tell a rank its own device among the job's are the same in a container.
    // They are those in which the rank differs from a holder of all of the job's devices.
    let whole_job = host_environment(subject, &subject.held, subject.hidden);
    let (of_rank, of_host): (BTreeMap<_, _>, _) = std::mem::take(&mut grant.env)
        .into_iter()
        .partition(|(name, value)| whole_job.set.get(name) != Some(value));

    let launch = runtime.launch(subject, settings);
    grant.container_args = launch.arguments;
    for (name, value) in &of_rank {
        grant.container_args.extend(runtime.variable(name, value));
    }
    grant.env = launch.env.into_iter().chain(of_rank).collect();
    grant.unset.extend(of_host.into_keys());
    grant.unset.retain(|name| !grant.env.contains_key(name));
    grant.warnings.extend(launch.warnings);
}

/// The grant in the format that was asked for, without the warnings that the grant itself has.
fn render(
    grant: &Grant,
    subject: &Subject<'_>,
    settings: &Settings,
    format: Format,
) -> Result<Output> {
    let mut output = format.render(subject, settings, &Options::default())?;
    output
        .warnings
        .retain(|warning| !grant.warnings.contains(warning));
    if let (Format::Env, Some(lease)) = (format, &grant.lease) {
        export::enter_lease(&mut output, lease);
    }
    Ok(output)
}
