//! The metrics of one scrape, and their text in the OpenMetrics format.

use std::fmt;

use devagent_catalog::{DeviceId, Kind, text};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::base::failure::{Code, Result};

pub(super) type Labels = Vec<(&'static str, String)>;

/// OpenMetrics and Prometheus's older format agree on all but a counter's `# TYPE` line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CounterTypes {
    Stated,
    /// Readers of both formats then take the text, as `promtool check metrics` must.
    LeftOut,
}

#[derive(Debug, Default)]
pub(super) struct Scrape {
    metrics: Vec<Metric>,
}

#[derive(Debug)]
pub(super) struct Metric {
    name: String,
    help: &'static str,
    kind: MetricType,
    series: Vec<(Labels, f64)>,
}

impl Scrape {
    /// Begins a metric with exactly this name. One that gets no series is left out of the text.
    pub fn metric(&mut self, kind: MetricType, name: String, help: &'static str) -> &mut Metric {
        self.metrics.push_mut(Metric {
            name,
            help,
            kind,
            series: Vec::new(),
        })
    }

    /// Begins a gauge whose name has devagent's prefix.
    pub fn gauge(&mut self, name: &str, help: &'static str) -> &mut Metric {
        self.metric(MetricType::Gauge, format!("devagent_{name}"), help)
    }

    /// Begins a counter whose name has devagent's prefix.
    pub fn counter(&mut self, name: &str, help: &'static str) -> &mut Metric {
        self.metric(MetricType::Counter, format!("devagent_{name}"), help)
    }

    pub fn into_text(self, counter_types: CounterTypes) -> Result<String> {
        let counters = self
            .metrics
            .iter()
            .filter(|metric| matches!(metric.kind, MetricType::Counter));
        let counters: Vec<String> = counters.map(|counter| counter.name.clone()).collect();
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self));

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .map_err(|error| Code::Failed.because(error))?;

        if counter_types == CounterTypes::LeftOut {
            for name in counters {
                text = text
                    .replacen(&format!("# TYPE {name} counter\n"), "", 1)
                    .replacen(
                        &format!("# HELP {name} "),
                        &format!("# HELP {name}_total "),
                        1,
                    );
            }
        }
        Ok(text)
    }
}

impl Metric {
    pub fn add(&mut self, labels: Labels, value: f64) {
        self.series.push((printable(labels), value));
    }

    pub fn add_unlabelled(&mut self, value: f64) {
        self.add(Labels::new(), value);
    }

    fn encode(&self, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
        let mut family = encoder.encode_descriptor(&self.name, self.help, None, self.kind)?;
        for (labels, value) in &self.series {
            if labels.is_empty() {
                encode_value(&mut family, self.kind, *value)?;
            } else {
                encode_value(&mut family.encode_family(labels)?, self.kind, *value)?;
            }
        }
        Ok(())
    }
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for metric in &self.metrics {
            if !metric.series.is_empty() {
                metric.encode(&mut encoder)?;
            }
        }
        Ok(())
    }
}

/// A whole number is written without a fraction, which scripts that read the metrics expect.
fn encode_value(series: &mut MetricEncoder<'_>, kind: MetricType, value: f64) -> fmt::Result {
    match (kind, whole_number(value)) {
        (MetricType::Counter, Some(whole)) => series.encode_counter::<Labels, _, f64>(&whole, None),
        (MetricType::Counter, None) => series.encode_counter::<Labels, _, f64>(&value, None),
        (_, Some(whole)) => series.encode_gauge(&whole),
        (_, None) => series.encode_gauge(&value),
    }
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "the value is whole and small enough"
)]
fn whole_number(value: f64) -> Option<u64> {
    if value.fract() == 0.0 && (0.0..9e15).contains(&value) {
        Some(value as u64)
    } else {
        None
    }
}

/// The labels with which every series about a device begins.
pub(super) fn device_labels(name: &str, id: &DeviceId, kind: Kind) -> Labels {
    vec![
        ("device", name.to_owned()),
        ("id", id.to_string()),
        ("kind", kind.to_string()),
    ]
}

/// The format escapes only quotes, backslashes and line breaks, and people read it in terminals.
pub(super) fn printable(mut labels: Labels) -> Labels {
    for (_, value) in &mut labels {
        if !value.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            *value = text::printable(value);
        }
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_numbers_have_no_fraction_and_a_metric_with_no_series_is_left_out() {
        let mut scrape = Scrape::default();
        scrape.gauge("empty", "Nothing");
        scrape.counter("scans", "Scans").add_unlabelled(3.0);
        scrape
            .gauge("busy", "Busy")
            .add(vec![("device", "gpu0".to_owned())], 0.5);

        let text = scrape.into_text(CounterTypes::Stated).unwrap();
        let series: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        assert_eq!(
            series,
            [
                "devagent_scans_total 3",
                "devagent_busy{device=\"gpu0\"} 0.5"
            ]
        );
        assert!(!text.contains("empty"));
    }

    #[test]
    fn a_counter_without_its_type_has_its_help_under_the_name_of_its_series() {
        let mut scrape = Scrape::default();
        scrape.counter("scans", "Scans").add_unlabelled(3.0);
        assert_eq!(
            scrape.into_text(CounterTypes::LeftOut).unwrap(),
            "# HELP devagent_scans_total Scans\ndevagent_scans_total 3\n# EOF\n"
        );
    }

    #[test]
    fn a_label_cannot_send_an_escape_sequence_to_a_terminal() {
        let mut scrape = Scrape::default();
        scrape
            .gauge("info", "Info")
            .add(vec![("model", "\u{1b}[2J".to_owned())], 1.0);
        assert!(
            !scrape
                .into_text(CounterTypes::Stated)
                .unwrap()
                .contains('\u{1b}')
        );
    }
}
