//! Sets of CPU numbers, in the kernel's list form.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

/// This is above any kernel's `NR_CPUS`, and keeps a garbled range from costing gigabytes.
const LIMIT: u32 = 1 << 16;

/// A set of small numbers, written `0-31,64-95`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CpuList {
    /// The runs ascend, and neither overlap nor touch.
    runs: Vec<Run>,
}

/// Consecutive numbers, with both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Run {
    first: u32,
    last: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a CPU list such as 0-31,64-95")]
pub struct NotACpuList(String);

impl Run {
    /// Parses `0-31` or `7`.
    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let first = first.parse().ok()?;
        let last = last.parse().ok()?;
        if first > last || last >= LIMIT {
            return None;
        }
        Some(Self { first, last })
    }

    fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last {
            write!(f, "{}", self.first)
        } else {
            write!(f, "{}-{}", self.first, self.last)
        }
    }
}

impl CpuList {
    /// Parses the kernel's mask form, `00000000,00000101`, whose last word has the lowest CPUs.
    pub(crate) fn from_mask(mask: &str) -> Option<Self> {
        let mut cpus = Vec::new();
        let mut base = 0;
        for word in mask.rsplit(',') {
            let bits = u32::from_str_radix(word, 16).ok()?;
            for bit in 0..u32::BITS {
                if bits & (1 << bit) != 0 {
                    cpus.push(base + bit);
                }
            }
            base += u32::BITS;
        }
        Some(Self::from_iter(cpus))
    }

    /// Sorts the runs, and merges those that overlap or touch.
    fn from_runs(runs: impl IntoIterator<Item = Run>) -> Self {
        let mut merged: Vec<Run> = Vec::new();
        for run in runs.into_iter().sorted_unstable() {
            match merged.last_mut() {
                Some(previous) if run.first <= previous.last + 1 => {
                    previous.last = previous.last.max(run.last);
                }
                _ => merged.push(run),
            }
        }
        Self { runs: merged }
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.runs.iter().flat_map(|run| run.first..=run.last)
    }

    pub(crate) fn lowest(&self) -> Option<u32> {
        self.runs.first().map(|run| run.first)
    }

    pub fn len(&self) -> u32 {
        self.runs.iter().map(|run| run.last - run.first + 1).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn contains(&self, cpu: u32) -> bool {
        self.runs
            .iter()
            .any(|run| (run.first..=run.last).contains(&cpu))
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.runs
            .iter()
            .any(|a| other.runs.iter().any(|b| a.overlaps(*b)))
    }

    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        let mut common = Vec::new();
        for a in &self.runs {
            for b in &other.runs {
                if a.overlaps(*b) {
                    common.push(Run {
                        first: a.first.max(b.first),
                        last: a.last.min(b.last),
                    });
                }
            }
        }
        Self::from_runs(common)
    }

    pub fn union<'a>(lists: impl IntoIterator<Item = &'a Self>) -> Self {
        Self::from_runs(lists.into_iter().flat_map(|list| &list.runs).copied())
    }
}

impl FromIterator<u32> for CpuList {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let runs = cpus.into_iter().filter(|&cpu| cpu < LIMIT).map(|cpu| Run {
            first: cpu,
            last: cpu,
        });
        Self::from_runs(runs)
    }
}

impl FromStr for CpuList {
    type Err = NotACpuList;

    fn from_str(text: &str) -> Result<Self, NotACpuList> {
        let mut runs = Vec::new();
        for part in text.split_terminator(',') {
            let Some(run) = Run::parse(part.trim()) else {
                return Err(NotACpuList(text.to_owned()));
            };
            runs.push(run);
        }
        Ok(Self::from_runs(runs))
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.runs.iter().format(","))
    }
}

crate::text::serde_as_text!(CpuList);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_normalised() {
        assert_eq!(
            "64-95,0-15,16-31,3".parse::<CpuList>().unwrap().to_string(),
            "0-31,64-95"
        );
        assert_eq!(
            CpuList::from_mask("00000001,00000103").unwrap().to_string(),
            "0-1,8,32"
        );
    }

    #[test]
    fn garbage_is_refused() {
        for text in ["3-1", "0-4294967295", "a", "1,,2", "-1"] {
            assert!(text.parse::<CpuList>().is_err(), "{text}");
        }
    }
}
