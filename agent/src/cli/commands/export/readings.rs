//! `export report --readings`: what the devices do over a few seconds.

use std::thread;
use std::time::Duration;

use devagent_catalog::fleet::{Reading, Report};
use devagent_catalog::topology::Distance;
use devagent_catalog::{Device, HolderKind, Inventory, Throttle};
use devagent_exporters::{Body, Output};
use itertools::Itertools;
use serde_json::value::RawValue;

use crate::base::failure::{Code, Result};
use crate::base::process;
use crate::caller::scope::{Leased, Scope, User};
use crate::cli::terminal;
use crate::client::watcher::Watcher;
use crate::config::global::Global;
use crate::protocol::leases::{BatchJob, LEASE_VARIABLE};
use crate::protocol::usage::{DeviceUsage, Usage};

/// A training step computes and communicates by turns, so one sample says little.
const ROUNDS: usize = 9;
const PAUSE: Duration = Duration::from_millis(250);

/// A device whose readings are compared.
struct Subject<'a> {
    device: &'a Device,
    job: Option<String>,
}

/// Adds the readings to the report that `output` is.
pub(super) fn add(
    output: &mut Output,
    global: &Global,
    inventory: &Inventory,
    selectors: &[String],
) -> Result<()> {
    let Body::Text(text) = &mut output.body else {
        return Ok(());
    };
    let mut report: Report<Box<RawValue>> =
        serde_json::from_str(text).map_err(|error| Code::Failed.because(error))?;

    let rounds = watch(global, selectors)?;
    let mut subjects = accelerators(global, inventory);
    subjects.extend(nearest_nics(&subjects, inventory));
    report.readings = subjects
        .iter()
        .filter_map(|subject| mean(subject, &rounds))
        .collect();
    if report.readings.is_empty() {
        terminal::warn("no device that this job or user has gives any readings");
    }

    *text = serde_json::to_string(&report).map_err(|error| Code::Failed.because(error))? + "\n";
    Ok(())
}

fn watch(global: &Global, selectors: &[String]) -> Result<Vec<Usage>> {
    let mut watcher = Watcher::open(global, terminal::notify)?;
    let mut rounds = vec![watcher.usage(selectors, Duration::ZERO)?];
    while rounds.len() < ROUNDS {
        thread::sleep(PAUSE);
        rounds.push(watcher.usage(selectors, Duration::ZERO)?);
    }
    Ok(rounds)
}

/// In a job or under a lease, the caller's own accelerators, and otherwise all.
fn accelerators<'a>(global: &Global, inventory: &'a Inventory) -> Vec<Subject<'a>> {
    let variables = process::own_environment();
    let scope = Scope::of(global, inventory, &variables, User::Caller, Leased::Hidden);
    let own_job = scope.job.as_ref().map(BatchJob::id);
    let is_limited = own_job.is_some() || variables.contains_key(LEASE_VARIABLE);

    let mut subjects = Vec::new();
    for device in inventory.devices.iter().filter(|device| !device.is_nic()) {
        // A step may have been given fewer devices than its job has.
        let is_own = scope
            .within
            .iter()
            .any(|visible| visible.device == device.id)
            || own_job.is_some_and(|own| jobs_on(device).contains(own));
        if (is_limited && !is_own) || device.is_passed_over(&inventory.devices) {
            continue;
        }

        let job = own_job.or(jobs_on(device).next()).map(str::to_owned);
        subjects.push(Subject { device, job });
    }
    subjects
}

fn jobs_on(device: &Device) -> impl Iterator<Item = &str> {
    device
        .occupancy
        .holders
        .iter()
        .filter_map(|holder| match holder.kind {
            HolderKind::Job => Some(holder.id.as_str()),
            _ => holder.job.as_deref(),
        })
}

/// The NICs that the accelerators' traffic takes. The others have none, and are no stragglers.
fn nearest_nics<'a>(accelerators: &[Subject<'a>], inventory: &'a Inventory) -> Vec<Subject<'a>> {
    let nics = inventory
        .devices
        .iter()
        .filter(|nic| nic.is_nic() && nic.usable() && !nic.is_passed_over(&inventory.devices))
        .collect_vec();
    if inventory.devices.iter().all(Device::is_nic) {
        return nics
            .into_iter()
            .map(|device| Subject { device, job: None })
            .collect();
    }

    let mut subjects = Vec::new();
    for accelerator in accelerators {
        let nearest = nics.iter().copied().min_set_by_key(|nic| {
            Distance::between(&inventory.node, accelerator.device, nic).cost()
        });
        for device in nearest {
            let job = accelerator.job.clone();
            subjects.push(Subject { device, job });
        }
    }
    subjects
        .into_iter()
        .unique_by(|subject| &subject.device.id)
        .collect()
}

/// `None` for a device that has told nothing.
fn mean(subject: &Subject<'_>, rounds: &[Usage]) -> Option<Reading> {
    let device = subject.device;
    let samples = rounds
        .iter()
        .flat_map(|round| &round.devices)
        .filter(|sample| sample.id == device.id)
        .collect_vec();

    let mut reading = Reading {
        busy: mean_of(&samples, |sample| sample.busy),
        clock_mhz: mean_of(&samples, |sample| sample.clock_mhz.map(f64::from)),
        power_watts: mean_of(&samples, |sample| sample.power_watts),
        temperature_celsius: mean_of(&samples, |sample| sample.temperature_celsius),
        throttled: lasting_reasons(&samples),
        ..Reading::default()
    };
    if device.is_nic() {
        // An agent's first rate is that since its last round, which may be long ago.
        reading.bytes_per_second = mean_of(samples.get(1..)?, |sample| {
            Some(sample.sent_bytes_per_second? + sample.received_bytes_per_second?)
        });
    }
    if reading == Reading::default() {
        return None;
    }

    Some(Reading {
        device: device.name.clone(),
        model: device
            .model
            .clone()
            .or(device.pci_id.map(|id| id.to_string())),
        job: subject.job.clone(),
        ..reading
    })
}

/// The mean is rounded to hundredths.
fn mean_of(samples: &[&DeviceUsage], value: fn(&DeviceUsage) -> Option<f64>) -> Option<f64> {
    let values = samples
        .iter()
        .filter_map(|sample| value(sample))
        .collect_vec();
    if values.is_empty() {
        return None;
    }
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    Some((mean * 100.0).round() / 100.0)
}

/// The reasons that at least half of the samples give.
fn lasting_reasons(samples: &[&DeviceUsage]) -> Vec<Throttle> {
    let reasons = samples
        .iter()
        .flat_map(|sample| sample.throttled.iter().flatten().copied());
    let counts = reasons.clone().counts();
    reasons
        .unique()
        .filter(|reason| 2 * counts[reason] >= samples.len())
        .collect()
}
