//! `/metrics`, built anew from the inventory and the last readings for each scrape, so that no series outlives its device.

use std::fmt;
use std::sync::atomic::Ordering;

use devagent_catalog::{Device, HealthState, Holder, HolderKind, Inventory, Throttle, text};
use itertools::Itertools;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use strum::IntoEnumIterator;

use crate::base::failure::{Code, Result};
use crate::base::sync::lock;
use crate::base::time::Moment;
use crate::daemon::state::Agent;
use crate::leases::holdings::Holdings;
use crate::machine::nvidia::dcgm;
use crate::protocol::privacy::Viewer;
use crate::protocol::usage::DeviceUsage;

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Metric {
    name: String,
    help: &'static str,
    kind: MetricType,
    series: Vec<(Labels, f64)>,
}

#[derive(Debug, Default)]
struct Scrape(Vec<Metric>);

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for metric in self.0.iter().filter(|metric| !metric.series.is_empty()) {
            let mut family = encoder.encode_descriptor(&metric.name, metric.help, None, metric.kind)?;
            for (labels, value) in &metric.series {
                if labels.is_empty() {
                    encode_value(&mut family, metric.kind, *value)?;
                } else {
                    encode_value(&mut family.encode_family(labels)?, metric.kind, *value)?;
                }
            }
        }
        Ok(())
    }
}

/// A whole number is written as one, as scripts that read the first release's metrics expect.
fn encode_value(series: &mut MetricEncoder<'_>, kind: MetricType, value: f64) -> fmt::Result {
    #[expect(clippy::cast_possible_truncation, reason = "the value is checked to be whole and small enough")]
    let whole = (value.fract() == 0.0 && (0.0..9e15).contains(&value)).then_some(value as u64);
    match (kind, whole) {
        (MetricType::Counter, Some(whole)) => series.encode_counter::<Labels, _, f64>(&whole, None),
        (MetricType::Counter, None) => series.encode_counter::<Labels, _, f64>(&value, None),
        (_, Some(whole)) => series.encode_gauge(&whole),
        (_, None) => series.encode_gauge(&value),
    }
}

impl Scrape {
    fn add(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &'static str,
        series: impl IntoIterator<Item = (Labels, f64)>,
    ) {
        let series = series.into_iter().map(|(labels, value)| (printable(labels), value)).collect();
        self.0.push(Metric { name: format!("devagent_{name}"), help, kind, series });
    }

    fn gauge(&mut self, name: &str, help: &'static str, series: impl IntoIterator<Item = (Labels, f64)>) {
        self.add(MetricType::Gauge, name, help, series);
    }

    fn add_devices(&mut self, inventory: &Inventory) {
        let devices = || inventory.devices.iter();
        let facts = |device: &Device| {
            let facts = [
                ("vendor", device.vendor.map(|vendor| vendor.to_string())),
                ("model", device.model.clone()),
                ("pci", device.pci.map(|pci| pci.to_string())),
                ("driver_version", device.driver_version.clone()),
                ("owner", Some(device.policy.owner.to_string())),
                ("uuid", device.uuid.clone()),
            ];
            (labels(device, facts), 1.0)
        };
        let state = |(device, state): (&Device, HealthState)| {
            (labels(device, [("state", Some(state.to_string()))]), f64::from(device.health().state == state))
        };
        let count = |device: &Device, counts: &dyn Fn(&Holder) -> bool| {
            device.occupancy.holders.iter().filter(|holder| counts(holder)).count() as f64
        };
        let holders = |(device, kind): (&Device, HolderKind)| {
            (labels(device, [("type", Some(kind.to_string()))]), count(device, &|holder| holder.kind == kind))
        };
        let kinds = [HolderKind::Lease, HolderKind::Pod, HolderKind::Process, HolderKind::Job];
        let joined = devices()
            .flat_map(|device| device.occupancy.holders.iter().map(|holder| holder_labels(device, holder)).unique());
        let trespassers = devices()
            .filter(|device| !device.is_nic())
            .map(|device| (labels(device, []), count(device, &|holder| holder.trespass_on.is_some())));
        self.gauge("device_info", "What each device is", devices().map(facts));
        self.gauge(
            "device_usable",
            "1 if the device can be handed out",
            devices().map(|device| (labels(device, []), device.usable().into())),
        );
        self.gauge(
            "device_health",
            "1 for the state that the device is in",
            devices().cartesian_product(HealthState::iter()).map(state),
        );
        let warnings = devices().flat_map(|device| {
            device.warnings.iter().map(|warning| (labels(device, [("code", Some(warning.code.to_string()))]), 1.0))
        });
        self.gauge(
            "device_warnings",
            "How many warnings the device has",
            devices().map(|device| (labels(device, []), device.warnings.len() as f64)),
        );
        self.gauge("device_warning_info", "Each warning of a degraded device", warnings);
        self.gauge(
            "unmet_expectations",
            "The config's [[expect]] entries that are not met",
            [(Labels::new(), inventory.node.unmet.len() as f64)],
        );
        self.gauge(
            "device_holders",
            "The device's holders of each type",
            devices().cartesian_product(kinds).map(holders),
        );
        self.gauge("device_holder_info", "Who holds each device", joined.map(|labels| (labels, 1.0)));
        self.gauge("device_trespassers", "Processes that use another user's exclusive lease", trespassers);
    }

    fn add_readings(&mut self, devices: &[DeviceUsage]) {
        type Reading = fn(&DeviceUsage) -> Option<f64>;
        let own = |device: &DeviceUsage| {
            vec![("device", device.name.clone()), ("id", device.id.to_string()), ("kind", device.kind.to_string())]
        };
        let with =
            |device: &DeviceUsage, name: &'static str, value: String| [own(device), vec![(name, value)]].concat();
        let gauges: [(&str, &'static str, Reading); 7] = [
            ("busy_ratio", "The share of time for which the device is at work", |device| device.busy),
            ("memory_used_bytes", "The device's memory in use", |device| Some(device.memory_used_bytes? as f64)),
            ("memory_bytes", "All of the device's memory", |device| Some(device.memory_bytes? as f64)),
            ("power_watts", "A card's power, on its first partition", |device| device.power_watts),
            ("temperature_celsius", "The chip's temperature", |device| device.temperature_celsius),
            ("clock_hertz", "The clock of the chip's cores", |device| Some(f64::from(device.clock_mhz?) * 1e6)),
            ("idle_seconds", "For how long the device has done nothing", |device| Some(device.idle_seconds? as f64)),
        ];
        let counters: [(&str, &'static str, Reading); 3] = [
            ("energy_joules", "A card's energy, on its first partition", |device| device.energy_joules),
            ("sent_bytes", "What a NIC, or an accelerator's direct links, have sent", |device| {
                Some(device.sent_bytes? as f64)
            }),
            ("received_bytes", "What a NIC, or an accelerator's direct links, have received", |device| {
                Some(device.received_bytes? as f64)
            }),
        ];
        for (kind, readings) in [(MetricType::Gauge, &gauges[..]), (MetricType::Counter, &counters[..])] {
            for (name, help, reading) in readings {
                self.add(
                    kind,
                    &format!("device_{name}"),
                    help,
                    devices.iter().filter_map(|device| Some((own(device), reading(device)?))),
                );
            }
        }
        let reasons = [Throttle::Power, Throttle::Thermal, Throttle::Current, Throttle::Hardware, Throttle::PowerBrake];
        let throttled = |(device, reason): (&DeviceUsage, Throttle)| {
            let is_set = device.throttled.as_ref()?.contains(&reason);
            Some((with(device, "reason", reason.to_string()), is_set.into()))
        };
        self.gauge(
            "device_throttled",
            "1 while the device is slowed for this reason",
            devices.iter().cartesian_product(reasons).filter_map(throttled),
        );
        let errors = devices.iter().flat_map(|device| {
            device.errors.iter().map(|(name, count)| (with(device, "error", name.clone()), *count as f64))
        });
        self.add(MetricType::Counter, "device_errors", "The driver's error counters", errors);
    }
}

/// The format escapes only quotes, backslashes and line breaks, and people read it in terminals.
fn printable(mut labels: Labels) -> Labels {
    for (_, value) in &mut labels {
        if !value.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            *value = text::printable(value);
        }
    }
    labels
}

fn labels<const N: usize>(device: &Device, more: [(&'static str, Option<String>); N]) -> Labels {
    let own = [("device", device.name.clone()), ("id", device.id.to_string()), ("kind", device.kind.to_string())];
    own.into_iter().chain(more.map(|(name, value)| (name, value.unwrap_or_default()))).collect()
}

/// No label names a lease or a process, since each new value would be a new series. `job` is Prometheus's own label.
fn holder_labels(device: &Device, holder: &Holder) -> Labels {
    let (namespace, pod) = holder.id.split_once('/').filter(|_| holder.kind == HolderKind::Pod).unzip();
    let more = [
        ("uuid", device.uuid.clone()),
        ("type", Some(holder.kind.to_string())),
        ("user", holder.user.clone().or(holder.uid.map(|uid| uid.to_string()))),
        ("job_id", if holder.kind == HolderKind::Job { Some(holder.id.clone()) } else { holder.job.clone() }),
        ("pod", pod.map(str::to_owned)),
        ("namespace", namespace.map(str::to_owned)),
    ];
    printable(labels(device, more))
}

pub(super) fn render(agent: &Agent, holdings: &Holdings, viewer: Viewer) -> Result<String> {
    let config = agent.config();
    let readings = agent.demand.last(config.telemetry.interval.0);
    let mut inventory = holdings.devices(&agent.published().inventory);
    viewer.hide_in_inventory(&mut inventory);
    let total = |count: usize| [(Labels::new(), count as f64)];
    let mut scrape = Scrape::default();
    scrape.gauge("build_info", "The agent's version", [(vec![("version", env!("CARGO_PKG_VERSION").to_owned())], 1.0)]);
    scrape.gauge(
        "demo_info",
        "The built-in machine whose made-up readings these are",
        agent.demo.clone().map(|demo| (vec![("demo", demo)], 1.0)),
    );
    scrape.add_devices(&inventory);
    if let Some((leases, waiters)) = holdings.counts() {
        scrape.gauge("leases", "Leases, reservations for ranks included", total(leases));
        scrape.gauge("waiting_requests", "Requests in the queue", total(waiters));
    }
    scrape.gauge(
        "problems",
        "What keeps the agent from part of its work; `devagent doctor` names them",
        total(agent.problems.all().len()),
    );
    scrape.add(
        MetricType::Counter,
        "scans",
        "Full scans of the machine",
        [(Labels::new(), agent.scans.load(Ordering::Relaxed) as f64)],
    );
    if config.metrics.dcgm_names {
        // An OpenMetrics counter's name must end in `_total`, so these are all gauges.
        let metrics = dcgm::metrics(&inventory, &readings.samples, &lock(&agent.vendor_facts));
        scrape.0.extend(metrics.into_iter().map(|metric| Metric {
            name: metric.name,
            help: metric.help,
            kind: MetricType::Gauge,
            series: metric.series.into_iter().map(|(labels, value)| (printable(labels), value)).collect(),
        }));
    }
    scrape.add_readings(&readings.usage(inventory, |_| &[], false, Moment::now()).devices);
    let mut registry = Registry::default();
    registry.register_collector(Box::new(scrape));
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).map_err(|error| Code::Failed.because(error))?;
    Ok(text)
}
