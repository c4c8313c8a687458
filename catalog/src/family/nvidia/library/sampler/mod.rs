//! Takes a round of NVML's readings, and puts those that came together into samples.

mod pool;
mod reading;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use strum::IntoEnumIterator;

use self::pool::{Job, Outcome, Pool};
use self::reading::Reading;
use crate::family::nvidia::library::call::OpenGpu;
use crate::family::nvidia::library::gpm::Gpm;
use crate::model::pci::PciAddress;
use crate::model::sample::{Effort, ProbedSample, Sample};

/// How long a round waits for its readings. Whoever asks for one waits a little longer.
const ROUND_TIMEOUT: Duration = Duration::from_millis(1500);

/// GPUs by NVML's index.
type OpenGpus = BTreeMap<u32, Arc<OpenGpu>>;

pub struct NvmlSampler {
    nvml: &'static Nvml,
    open_gpus: OpenGpus,
    gpm: Arc<Gpm>,
    openings: Pool<(), OpenGpus>,
    readings: Pool<(PciAddress, Reading), Vec<ProbedSample>>,
}

impl std::fmt::Debug for NvmlSampler {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("NvmlSampler")
            .finish_non_exhaustive()
    }
}

impl NvmlSampler {
    pub(super) fn new(nvml: &'static Nvml) -> Self {
        Self {
            nvml,
            open_gpus: OpenGpus::new(),
            gpm: Arc::default(),
            openings: Pool::new(),
            readings: Pool::new(),
        }
    }

    /// Samples these cards and their MIG instances, and reads no other. A reading that does not
    /// come in time is named in its card's sample.
    pub fn take(&mut self, cards: &[(PciAddress, Effort)]) -> Vec<ProbedSample> {
        let start = Instant::now();
        let is_opening_overdue = !self.open(cards);

        let mut samples = Vec::new();
        let mut jobs = Vec::new();
        for &(pci, effort) in cards {
            if let Some(card) = find(&self.open_gpus, pci) {
                for reading in Reading::iter().filter(|reading| reading.effort() <= effort) {
                    jobs.push(((pci, reading), self.job(reading, card, effort)));
                }
            } else if is_opening_overdue {
                let card = sample_of(&mut samples, pci, None);
                card.overdue.push("all readings".to_owned());
            }
        }

        let timeout = ROUND_TIMEOUT.saturating_sub(start.elapsed());
        for ((pci, reading), outcome) in self.readings.run(jobs, timeout) {
            add_outcome(&mut samples, pci, reading, outcome);
        }
        samples
    }

    /// Opens those of the cards that are not open yet. Returns false if NVML does not answer.
    fn open(&mut self, cards: &[(PciAddress, Effort)]) -> bool {
        let wanted: Vec<PciAddress> = cards.iter().map(|(pci, _)| *pci).collect();
        if has_all(&self.open_gpus, &wanted) {
            return true;
        }

        let nvml = self.nvml;
        let known = self.open_gpus.clone();
        let job: Job<OpenGpus> = Box::new(move || open_more(nvml, known, &wanted));
        match self.openings.run(vec![((), job)], ROUND_TIMEOUT / 2).pop() {
            Some(((), Outcome::InTime(gpus) | Outcome::Late(gpus))) => {
                self.open_gpus.extend(gpus);
                true
            }
            Some(((), Outcome::Overdue)) | None => false,
        }
    }

    fn job(&self, reading: Reading, card: &Arc<OpenGpu>, effort: Effort) -> Job<Vec<ProbedSample>> {
        let card = card.clone();
        let gpm = self.gpm.clone();
        Box::new(move || reading.take(&card, effort, &gpm))
    }
}

fn find(gpus: &OpenGpus, pci: PciAddress) -> Option<&Arc<OpenGpu>> {
    gpus.values().find(|gpu| gpu.pci == pci)
}

fn has_all(gpus: &OpenGpus, wanted: &[PciAddress]) -> bool {
    wanted.iter().all(|&pci| find(gpus, pci).is_some())
}

/// No GPU is opened twice, since that could wake it. The report tells of a failure to count the
/// GPUs, or to open one of them.
fn open_more(nvml: &'static Nvml, mut gpus: OpenGpus, wanted: &[PciAddress]) -> OpenGpus {
    for index in 0..nvml.device_count().unwrap_or(0) {
        if has_all(&gpus, wanted) {
            break;
        }
        if !gpus.contains_key(&index)
            && let Ok(gpu) = OpenGpu::open(nvml, index)
        {
            gpus.insert(index, Arc::new(gpu));
        }
    }
    gpus
}

fn add_outcome(
    samples: &mut Vec<ProbedSample>,
    pci: PciAddress,
    reading: Reading,
    outcome: Outcome<Vec<ProbedSample>>,
) {
    let card = sample_of(samples, pci, None);
    let parts = match outcome {
        Outcome::InTime(parts) => parts,
        Outcome::Late(parts) => {
            card.overdue.push(reading.to_string());
            card.has_old_counters |= reading.gives_rates();
            parts
        }
        Outcome::Overdue => {
            card.overdue.push(reading.to_string());
            Vec::new()
        }
    };
    for part in parts {
        sample_of(samples, pci, part.partition).add_readings(part.sample);
    }
}

/// The sample of a card or of one of its instances. An empty one is added if there is none.
fn sample_of(
    samples: &mut Vec<ProbedSample>,
    pci: PciAddress,
    partition: Option<[u32; 2]>,
) -> &mut Sample {
    let position = samples
        .iter()
        .position(|probed| probed.pci == pci && probed.partition == partition);
    let probed = match position {
        Some(position) => &mut samples[position],
        None => samples.push_mut(ProbedSample {
            pci,
            partition,
            sample: Sample::default(),
        }),
    };
    &mut probed.sample
}
