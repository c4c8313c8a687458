//! What has been there or has answered earlier, for as long as this process lives.

use std::sync::PoisonError;
use std::time::{Duration, Instant};

use crate::root::pulse::Pulses;
use crate::root::{Entry, Root};

impl Entry<'_> {
    /// For how long this file has shown an outage. `None` if it shows none, or if the start was not
    /// seen. A recording's outage has no start either, since nothing in it is ever reset.
    pub fn outage(&self, is_out: bool) -> Option<Duration> {
        if !self.root.live {
            return None;
        }
        self.root.pulses.outage(&self.path, is_out, Instant::now())
    }

    /// Keeps this path for [`Root::remembered`].
    pub fn remember(&self) {
        let paths = &self.root.pulses.remembered;
        let mut paths = paths.lock().unwrap_or_else(PoisonError::into_inner);
        paths.insert(self.path.clone());
    }
}

impl Root {
    /// The paths that [`Entry::remember`] has kept, whether or not they still exist.
    pub(crate) fn remembered(&self) -> Vec<Entry<'_>> {
        let paths = &self.pulses.remembered;
        let paths = paths.lock().unwrap_or_else(PoisonError::into_inner);
        paths.iter().map(|path| self.at(path)).collect()
    }
}

impl Pulses {
    fn outage(&self, path: &str, is_out: bool, now: Instant) -> Option<Duration> {
        let mut outages = self.outages.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_out {
            outages.insert(path.to_owned(), None);
            return None;
        }

        let start = outages.get_mut(path)?.get_or_insert(now);
        Some(now - *start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_has_a_length_only_if_its_start_was_seen() {
        let start = Instant::now();
        let pulses = Pulses::default();
        let readings = [
            (true, 0),
            (false, 1),
            (true, 2),
            (true, 9),
            (false, 10),
            (true, 11),
        ];
        let lengths = readings.map(|(is_out, second)| {
            let outage = pulses.outage("config", is_out, start + Duration::from_secs(second));
            outage.map(|length| length.as_secs())
        });
        assert_eq!(lengths, [None, None, Some(0), Some(7), None, Some(0)]);
    }
}
