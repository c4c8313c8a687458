//! `/metrics`. Each scrape is built anew from the inventory and the last readings, so that no
//! series outlives its device.

mod devices;
mod readings;
mod scrape;

use std::sync::atomic::Ordering;

use devagent_catalog::{Inventory, Samples};
use prometheus_client::metrics::MetricType;

pub(super) use self::scrape::CounterTypes;
use self::scrape::Scrape;
use crate::base::failure::Result;
use crate::base::sync::lock;
use crate::daemon::state::Agent;
use crate::leases::holdings::Holdings;
use crate::machine::nvidia::dcgm;
use crate::protocol::privacy::Viewer;

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) fn render(
    agent: &Agent,
    holdings: &Holdings,
    viewer: Viewer,
    counter_types: CounterTypes,
) -> Result<String> {
    let config = agent.config();
    let last_readings = agent.demand.last(config.telemetry.interval.0);
    let mut inventory = holdings.devices(&agent.published().inventory);
    viewer.hide_in_inventory(&mut inventory);

    let mut scrape = Scrape::default();
    add_build_info(&mut scrape, agent);
    devices::add(&mut scrape, &inventory);
    devices::add_fault_xids(&mut scrape, &inventory.devices);
    add_agent_counts(&mut scrape, agent, holdings);
    add_hook_events(&mut scrape, agent);
    add_idle_time(&mut scrape, agent, viewer);
    if config.metrics.dcgm_names {
        add_dcgm_names(&mut scrape, agent, &inventory, &last_readings.samples);
    }

    readings::add(&mut scrape, &last_readings, inventory);
    scrape.into_text(counter_types)
}

fn add_build_info(scrape: &mut Scrape, agent: &Agent) {
    scrape
        .gauge("build_info", "The agent's version")
        .add(vec![("version", env!("CARGO_PKG_VERSION").to_owned())], 1.0);

    if let Some(demo) = &agent.demo {
        scrape
            .gauge(
                "demo_info",
                "The built-in machine whose made-up readings these are",
            )
            .add(vec![("demo", demo.clone())], 1.0);
    }
}

fn add_agent_counts(scrape: &mut Scrape, agent: &Agent, holdings: &Holdings) {
    if let Some((leases, waiters)) = holdings.counts() {
        scrape
            .gauge("leases", "Leases, reservations for ranks included")
            .add_unlabelled(leases as f64);
        scrape
            .gauge("waiting_requests", "Requests in the queue")
            .add_unlabelled(waiters as f64);
    }

    let help = "What keeps the agent from part of its work; `devagent doctor` names them";
    scrape
        .gauge("problems", help)
        .add_unlabelled(agent.all_problems().len() as f64);

    let topics = scrape.gauge("problem_info", "The parts of the agent that have a problem");
    for topic in agent.problems.topics() {
        topics.add(vec![("topic", topic.to_owned())], 1.0);
    }
    if !agent.hooks.problems().is_empty() {
        topics.add(vec![("topic", "hooks".to_owned())], 1.0);
    }

    let scans = agent.scans.load(Ordering::Relaxed);
    scrape
        .counter("scans", "Full scans of the machine")
        .add_unlabelled(scans as f64);
}

fn add_idle_time(scrape: &mut Scrape, agent: &Agent, viewer: Viewer) {
    let help = "The time for which a user's accelerators have been held and not at work";
    let counter = scrape.counter("user_idle_device_seconds", help);
    for ((user, namespace), seconds) in agent.idle_time.seen_by(viewer) {
        counter.add(vec![("user", user), ("namespace", namespace)], seconds);
    }
}

fn add_hook_events(scrape: &mut Scrape, agent: &Agent) {
    let events = scrape.counter("hook_events", "What has become of each hook's events");
    for (index, (hook, totals)) in agent.hooks.totals().into_iter().enumerate() {
        for (outcome, count) in [
            ("succeeded", totals.succeeded),
            ("failed", totals.failed),
            ("dropped", totals.dropped),
        ] {
            let labels = vec![
                ("hook", (index + 1).to_string()),
                ("program", hook.run.program.display().to_string()),
                ("outcome", outcome.to_owned()),
            ];
            events.add(labels, count as f64);
        }
    }
}

/// Adds the series that stand in for dcgm-exporter's. All are gauges, because the name of an
/// OpenMetrics counter must end in `_total`.
fn add_dcgm_names(scrape: &mut Scrape, agent: &Agent, inventory: &Inventory, samples: &Samples) {
    let per_holder = agent.config().metrics.dcgm_per_holder;
    let metrics = dcgm::metrics(inventory, samples, &lock(&agent.vendor_facts), per_holder);
    for metric in metrics {
        let gauge = scrape.metric(MetricType::Gauge, metric.name, metric.help);
        for (labels, value) in metric.series {
            gauge.add(labels, value);
        }
    }
}
