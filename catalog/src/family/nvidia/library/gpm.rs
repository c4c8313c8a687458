//! GPU Performance Monitoring (GPM), which gives the mean activity between two of its samples.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nvml_wrapper::Device;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};

use crate::model::pci::PciAddress;
use crate::model::sample::Sample;

/// DCGM's name for the share of time for which the compute engine was active.
pub(super) const ENGINE_ACTIVE: &str = "PROF_GR_ENGINE_ACTIVE";

const PERCENT: f64 = 0.01;
/// A share is a quotient of two counters that are not read at the same instant, so at full load it
/// can come out a little too high.
const NEARLY_FULL: Range<f64> = 100.0..102.0;
const MIB: f64 = 1_048_576.0;

const METRICS: [Metric; 5] = [
    Metric {
        id: GpmMetricId::GraphicsUtil,
        dcgm_name: ENGINE_ACTIVE,
        scale: PERCENT,
    },
    Metric {
        id: GpmMetricId::AnyTensorUtil,
        dcgm_name: "PROF_PIPE_TENSOR_ACTIVE",
        scale: PERCENT,
    },
    Metric {
        id: GpmMetricId::DramBwUtil,
        dcgm_name: "PROF_DRAM_ACTIVE",
        scale: PERCENT,
    },
    Metric {
        id: GpmMetricId::PcieTxPerSec,
        dcgm_name: "PROF_PCIE_TX_BYTES",
        scale: MIB,
    },
    Metric {
        id: GpmMetricId::PcieRxPerSec,
        dcgm_name: "PROF_PCIE_RX_BYTES",
        scale: MIB,
    },
];

/// Two samples must be this far apart. Beyond the upper end, their mean says nothing of the
/// present.
const USABLE_GAP: Range<Duration> = Duration::from_millis(100)..Duration::from_secs(300);

struct Metric {
    id: GpmMetricId,
    dcgm_name: &'static str,
    /// The factor from NVML's unit to DCGM's.
    scale: f64,
}

/// A whole card, or one of its GPU instances.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Target {
    pub pci: PciAddress,
    pub gpu_instance: Option<u32>,
}

/// Keeps each target's last sample. Its lock is never held during a call, which may hang.
#[derive(Default)]
pub(super) struct Gpm {
    previous: Mutex<HashMap<Target, TimedSample>>,
}

struct TimedSample {
    taken: Instant,
    counters: GpmSample<'static>,
}

impl Gpm {
    /// Adds the means since the target's last round to `sample`. The first round adds nothing.
    pub fn read(&self, card: &Device<'static>, target: Target, sample: &mut Sample) {
        let counters = match target.gpu_instance {
            Some(gpu_instance) => card.gpm_mig_sample(gpu_instance),
            None => card.gpm_sample(),
        };
        let Ok(counters) = counters else { return };
        let taken = Instant::now();

        let previous = self.previous().remove(&target);
        if let Some(previous) = previous
            && USABLE_GAP.contains(&previous.taken.elapsed())
        {
            add_means(card, &previous.counters, &counters, sample);
        }

        // Dropping a sample is a call too.
        let replaced = self
            .previous()
            .insert(target, TimedSample { taken, counters });
        drop(replaced);
    }

    fn previous(&self) -> MutexGuard<'_, HashMap<Target, TimedSample>> {
        self.previous.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn add_means(
    card: &Device<'static>,
    start: &GpmSample<'static>,
    end: &GpmSample<'static>,
    sample: &mut Sample,
) {
    let ids = METRICS.map(|metric| metric.id);
    let Ok(results) = gpm_metrics_get(card.nvml(), start, end, &ids) else {
        return;
    };

    for (metric, result) in METRICS.iter().zip(results) {
        let Ok(result) = result else { continue };
        let mut value = result.value * metric.scale;
        if metric.scale == PERCENT && NEARLY_FULL.contains(&result.value) {
            value = 1.0;
        }
        if value.is_finite() {
            sample
                .vendor_fields
                .insert(metric.dcgm_name.to_owned(), value);
        }
    }
}
