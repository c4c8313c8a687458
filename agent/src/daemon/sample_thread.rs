//! The thread that samples the devices. It causes no scan and no export, and no scrape waits for
//! it.

use std::collections::HashSet;
use std::time::Instant;

use devagent_catalog::{Device, DeviceId, Effort};

use crate::base::time::Moment;
use crate::daemon::problems::Topic;
use crate::daemon::state::Agent;
use crate::leases::holdings::SampledProcesses;
use crate::machine::probe_process::sample_channel::SampleChannel;
use crate::protocol::events::Event;
use crate::telemetry::interval;
use crate::telemetry::overdue::Overdue;
use crate::telemetry::readings::Readings;
use crate::telemetry::source::SampleSource;

pub(super) fn run(agent: &Agent, mut source: SampleSource, line: &SampleChannel) {
    let mut readings = Readings::default();
    let mut known_processes = SampledProcesses::new();
    let mut overdue = Overdue::default();
    let mut due = Instant::now();
    loop {
        let is_full = agent.demand.wait(due);
        let config = agent.config();
        due = Instant::now() + config.telemetry.interval.0;

        let inventory = agent.published().inventory;
        let holdings = agent.holdings();
        let leased = holdings.leased_devices();
        source.set_leased(&leased);
        let samples = source.take(
            &inventory,
            &|device| effort_for(device, &leased, is_full),
            &|cards| line.ask(cards),
        );
        let problems = overdue.follow(&inventory, &samples);
        agent.problems.replace(Topic::Readings, problems);

        let mut interval = readings.add(&inventory, samples, Moment::now());
        interval::add_processes(&mut interval, &readings.samples, |device| {
            holdings.processes(device)
        });
        interval.period = config.telemetry.interval.0;
        interval.idle_after = config.telemetry.idle_after;
        agent
            .idle_time
            .add(&interval, &holdings.devices(&inventory));
        agent.events.publish(Event::Sampled(interval));

        let processes = readings.processes();
        if processes != known_processes {
            known_processes.clone_from(&processes);
            agent.send_lease_job(move |service, _| service.sampled = processes);
        }

        // A round in which a probe was still starting does not count as full, so the next reader
        // has it taken again.
        let is_probe_starting = inventory
            .devices
            .iter()
            .any(|device| device.health().awaits_first_answer);
        agent
            .demand
            .publish(readings.clone(), is_full && !is_probe_starting);
    }
}

fn effort_for(device: &Device, leased: &HashSet<&DeviceId>, is_full_round: bool) -> Effort {
    let is_held = leased.contains(&device.id) || !device.occupancy.holders.is_empty();
    // Only a full sample of a NIC has its traffic, which its holder's report needs.
    if is_full_round || (is_held && device.is_nic()) {
        Effort::Full
    } else if is_held {
        Effort::Held
    } else {
        Effort::Cheap
    }
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Holder, HolderKind};

    use super::*;
    use crate::base::testing::inventory_of;

    #[test]
    fn with_nobody_watching_only_held_devices_get_more_than_the_cheap_readings() {
        let mut devices = inventory_of("h100").devices;
        devices[1]
            .occupancy
            .holders
            .push(Holder::new(HolderKind::Job, "7".to_owned()));
        let leased = HashSet::from([&devices[0].id]);

        assert_eq!(effort_for(&devices[0], &leased, false), Effort::Held);
        assert_eq!(effort_for(&devices[1], &leased, false), Effort::Held);
        assert_eq!(effort_for(&devices[2], &leased, false), Effort::Cheap);
        assert_eq!(effort_for(&devices[2], &leased, true), Effort::Full);
    }
}
