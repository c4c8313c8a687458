//! Sets of CPU numbers, in the kernel's list form.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

/// Above any kernel's `NR_CPUS`. It keeps a garbled range from costing gigabytes.
const LIMIT: u32 = 1 << 16;

/// A set of small numbers, written `0-31,64-95`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CpuList {
    /// Inclusive, ascending, and neither overlapping nor adjacent.
    runs: Vec<(u32, u32)>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a CPU list such as 0-31,64-95")]
pub struct NotACpuList(String);

impl CpuList {
    /// Parses the kernel's mask form, `00000000,00000101`.
    pub(crate) fn from_mask(mask: &str) -> Option<Self> {
        let words: Vec<u32> = mask.rsplit(',').map(|word| u32::from_str_radix(word, 16).ok()).collect::<Option<_>>()?;
        let bits = words.iter().flat_map(|word| (0..32).map(move |bit| word >> bit & 1 == 1));
        Some((0..LIMIT).zip(bits).filter_map(|(cpu, set)| set.then_some(cpu)).collect())
    }

    fn from_runs(runs: impl Iterator<Item = (u32, u32)>) -> Self {
        let merge = |a: (u32, u32), b: (u32, u32)| if b.0 <= a.1 + 1 { Ok((a.0, a.1.max(b.1))) } else { Err((a, b)) };
        Self { runs: runs.sorted_unstable().coalesce(merge).collect() }
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.runs.iter().flat_map(|&(first, last)| first..=last)
    }

    pub fn len(&self) -> u32 {
        self.runs.iter().map(|(first, last)| last - first + 1).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn contains(&self, cpu: u32) -> bool {
        self.runs.iter().any(|&(first, last)| (first..=last).contains(&cpu))
    }

    pub fn intersects(&self, other: &Self) -> bool {
        self.runs.iter().any(|a| other.runs.iter().any(|b| a.0 <= b.1 && b.0 <= a.1))
    }

    #[must_use]
    pub fn intersection(&self, other: &Self) -> Self {
        let overlaps = self.runs.iter().cartesian_product(&other.runs).map(|(a, b)| (a.0.max(b.0), a.1.min(b.1)));
        Self::from_runs(overlaps.filter(|(first, last)| first <= last))
    }

    pub fn union<'a>(lists: impl IntoIterator<Item = &'a Self>) -> Self {
        Self::from_runs(lists.into_iter().flat_map(|list| list.runs.iter().copied()))
    }
}

impl FromIterator<u32> for CpuList {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        Self::from_runs(cpus.into_iter().filter(|&cpu| cpu < LIMIT).map(|cpu| (cpu, cpu)))
    }
}

impl FromStr for CpuList {
    type Err = NotACpuList;

    fn from_str(text: &str) -> Result<Self, NotACpuList> {
        let run = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some((first.parse().ok()?, last.parse().ok()?)).filter(|&(first, last)| first <= last && last < LIMIT)
        };
        let runs: Option<Vec<_>> = text.split_terminator(',').map(|part| run(part.trim())).collect();
        runs.map(|runs| Self::from_runs(runs.into_iter())).ok_or_else(|| NotACpuList(text.to_owned()))
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let run =
            |&(first, last): &(u32, u32)| if first == last { first.to_string() } else { format!("{first}-{last}") };
        write!(f, "{}", self.runs.iter().map(run).format(","))
    }
}

crate::text::serde_as_text!(CpuList);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_normalised() {
        assert_eq!("64-95,0-15,16-31,3".parse::<CpuList>().unwrap().to_string(), "0-31,64-95");
        assert_eq!(CpuList::from_mask("00000001,00000103").unwrap().to_string(), "0-1,8,32");
    }

    #[test]
    fn garbage_is_refused() {
        for text in ["3-1", "0-4294967295", "a", "1,,2", "-1"] {
            assert!(text.parse::<CpuList>().is_err(), "{text}");
        }
    }
}
