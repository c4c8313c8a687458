//! The thread that samples the devices. It causes no scan and no export, and no scrape waits for it.

use std::time::Instant;

use devagent_catalog::{Device, Effort};

use crate::base::time::Moment;
use crate::daemon::state::Agent;
use crate::leases::holdings::SampledProcesses;
use crate::machine::probe_process::sample_line::SampleLine;
use crate::protocol::events::Event;
use crate::telemetry::readings::Readings;
use crate::telemetry::source::SampleSource;

pub(super) fn run(agent: &Agent, mut source: SampleSource, line: &SampleLine) {
    let mut readings = Readings::default();
    let mut processes = SampledProcesses::new();
    let mut due = Instant::now();
    loop {
        let is_full = agent.demand.wait(due);
        due = Instant::now() + agent.config().telemetry.interval.0;
        let inventory = agent.published().inventory;
        let holdings = agent.holdings();
        let leased = holdings.leased_devices();
        let effort = |device: &Device| match is_full {
            true => Effort::Full,
            false if leased.contains(&device.id) || !device.occupancy.holders.is_empty() => Effort::Held,
            false => Effort::Cheap,
        };
        let samples = source.take(&inventory, &effort, &|cards| line.ask(cards));
        agent.events.publish(Event::Sampled(readings.add(&inventory, samples, Moment::now())));
        if readings.processes() != processes {
            processes = readings.processes();
            let sampled = processes.clone();
            agent.send_lease_job(move |service, _| service.sampled = sampled);
        }
        // A round in which a probe was still starting is soon taken again.
        let is_complete = !inventory.devices.iter().any(|device| device.health().awaits_first_answer);
        agent.demand.publish(readings.clone(), is_full && is_complete);
    }
}
