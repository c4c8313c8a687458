//! NVLink's error counters. As in DCGM, any new replay, recovery or symbol error counts, and CRC
//! errors do at 100 a second. A high total counts too, so that one reading is enough.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::nv_link::ErrorCounter;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper_sys::bindings::field_id::{
    NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS,
    NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL, NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
    NVML_FI_DEV_NVLINK_ERROR_DL_CRC, NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
    NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
    NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
};

use crate::family::nvidia::library::call::{field_u64, supported, value_or_record};
use crate::family::nvidia::report::{NvmlGpu, Query};
use crate::family::nvidia::signs::LinkError;

/// The counters take several calls for each link, so they are read for one report in this many.
const REPORTS_PER_READING: u32 = 10;
/// How long a counter that has grown is reported.
const MEMORY_OF_GROWTH: Duration = Duration::from_secs(600);

/// The ways to read a counter. Which of them a card has depends on its generation.
#[derive(Clone, Copy)]
enum Source {
    /// A field with the sum of all links.
    Total(u32),
    FieldOfLink(u32),
    CallForLink(ErrorCounter),
}

struct Counter {
    error: LinkError,
    sources: &'static [Source],
    /// The total that is worth a warning. Sound links gather a few errors over the months.
    limit: u64,
    /// The growth in a second that is harmless.
    harmless_rate: f64,
}

const COUNTERS: [Counter; 5] = [
    Counter {
        error: LinkError::FlitCrc,
        sources: &[
            Source::FieldOfLink(NVML_FI_DEV_NVLINK_ERROR_DL_CRC),
            Source::CallForLink(ErrorCounter::DlCrcFlit),
            Source::Total(NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL),
        ],
        limit: 100_000,
        harmless_rate: 100.0,
    },
    Counter {
        error: LinkError::DataCrc,
        sources: &[
            Source::CallForLink(ErrorCounter::DlCrcData),
            Source::Total(NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL),
        ],
        limit: 100_000,
        harmless_rate: 100.0,
    },
    Counter {
        error: LinkError::Replay,
        sources: &[
            Source::FieldOfLink(NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY),
            Source::CallForLink(ErrorCounter::DlReplay),
            Source::Total(NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL),
        ],
        limit: 100,
        harmless_rate: 0.0,
    },
    Counter {
        error: LinkError::Recovery,
        sources: &[
            Source::FieldOfLink(NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS),
            Source::FieldOfLink(NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY),
            Source::CallForLink(ErrorCounter::DlRecovery),
            Source::Total(NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL),
        ],
        limit: 10,
        harmless_rate: 0.0,
    },
    Counter {
        error: LinkError::Symbol,
        sources: &[Source::FieldOfLink(NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS)],
        limit: 100,
        harmless_rate: 0.0,
    },
];

type Totals = BTreeMap<LinkError, u64>;

/// One GPU's counters over time.
#[derive(Debug, Default)]
pub(super) struct LinkErrorWatch {
    reports_to_skip: u32,
    last: Option<Reading>,
    grown_at: BTreeMap<LinkError, Instant>,
    found: BTreeSet<LinkError>,
}

#[derive(Debug)]
struct Reading {
    time: Instant,
    links: Vec<u32>,
    totals: Totals,
}

impl LinkErrorWatch {
    /// `links` has the indices of the links that are up.
    pub fn read(&mut self, device: &Device<'_>, links: &[u32], gpu: &mut NvmlGpu) {
        if links.is_empty() {
            return;
        }
        if self.reports_to_skip > 0 {
            self.reports_to_skip -= 1;
        } else if let Some(totals) = value_or_record(gpu, Query::LinkErrors, totals(device, links))
        {
            self.reports_to_skip = REPORTS_PER_READING - 1;
            self.judge(Reading {
                time: Instant::now(),
                links: links.to_vec(),
                totals,
            });
        }
        gpu.link_errors.clone_from(&self.found);
    }

    fn judge(&mut self, reading: Reading) {
        self.found.clear();
        for counter in &COUNTERS {
            let Some(&total) = reading.totals.get(&counter.error) else {
                continue;
            };

            // A link that comes up brings its old errors with it, which is no growth.
            if let Some(last) = &self.last
                && last.links == reading.links
                && let Some(&before) = last.totals.get(&counter.error)
            {
                let seconds = (reading.time - last.time).as_secs_f64();
                if total < before {
                    self.grown_at.remove(&counter.error);
                } else if (total - before) as f64 > counter.harmless_rate * seconds {
                    self.grown_at.insert(counter.error, reading.time);
                }
            }

            let grown_at = self.grown_at.get(&counter.error);
            let has_grown = grown_at.is_some_and(|&time| reading.time - time < MEMORY_OF_GROWTH);
            if has_grown || total >= counter.limit {
                self.found.insert(counter.error);
            }
        }
        self.last = Some(reading);
    }
}

fn totals(device: &Device<'_>, links: &[u32]) -> Result<Totals, NvmlError> {
    let mut totals = Totals::new();
    for counter in &COUNTERS {
        for &source in counter.sources {
            if let Some(total) = supported(total(device, source, links))? {
                totals.insert(counter.error, total);
                break;
            }
        }
    }
    Ok(totals)
}

fn total(device: &Device<'_>, source: Source, links: &[u32]) -> Result<u64, NvmlError> {
    let mut sum = 0_u64;
    for &link in links {
        let count = match source {
            Source::Total(field) => return field_u64(device, field, 0),
            Source::FieldOfLink(field) => field_u64(device, field, link)?,
            Source::CallForLink(counter) => device.link_wrapper_for(link).error_counter(counter)?,
        };
        sum = sum.saturating_add(count);
    }
    Ok(sum)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a counter is reported after each of these totals, at these seconds.
    fn reported<const N: usize>(error: LinkError, readings: [(u64, u64); N]) -> [bool; N] {
        let start = Instant::now();
        let mut watch = LinkErrorWatch::default();
        readings.map(|(second, total)| {
            watch.judge(Reading {
                time: start + Duration::from_secs(second),
                links: vec![0, 1],
                totals: [(error, total)].into(),
            });
            watch.found.contains(&error)
        })
    }

    #[test]
    fn a_new_replay_is_reported_for_a_while_and_a_high_total_until_a_reset() {
        let readings = [
            (0, 3),
            (30, 4),
            (600, 4),
            (630, 4),
            (660, 100),
            (9000, 100),
            (9030, 0),
        ];
        assert_eq!(
            reported(LinkError::Replay, readings),
            [false, true, true, false, true, true, false]
        );
    }

    #[test]
    fn crc_errors_count_only_at_a_high_rate() {
        assert_eq!(
            reported(LinkError::FlitCrc, [(0, 50), (30, 900), (60, 9000)]),
            [false, false, true]
        );
    }
}
