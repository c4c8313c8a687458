//! A device's sums over time, in a bounded number of slices. As a hold grows, neighbouring slices
//! are merged.

use serde::{Deserialize, Serialize};

use crate::protocol::job_report::{MAX_SLICES, Sums};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Series {
    /// How often the slices have been merged. They start at one second each.
    merges: u8,
    slices: Vec<Sums>,
}

/// The length of the slices of a hold that has lasted this long.
pub(super) fn slice_seconds(length: f64) -> f64 {
    let mut series = Series::default();
    series.fit(length);
    series.slice_seconds()
}

impl Series {
    fn slice_seconds(&self) -> f64 {
        2f64.powi(self.merges.into())
    }

    /// Adds `rate` for each second from `from` to `to`, which count from the hold's start.
    pub fn add(&mut self, from: f64, to: f64, rate: Sums) {
        self.fit(to);
        let step = self.slice_seconds();
        for index in 0..MAX_SLICES {
            let begin = index as f64 * step;
            if begin >= to {
                break;
            }
            if index == self.slices.len() {
                self.slices.push(Sums::default());
            }

            let seconds = to.min(begin + step) - from.max(begin);
            if seconds > 0.0 {
                self.slices[index] += rate.scaled(seconds);
            }
        }
    }

    /// The slices of a hold that has lasted this long.
    pub fn into_slices(mut self, length: f64) -> Vec<Sums> {
        self.fit(length);
        self.slices
    }

    fn fit(&mut self, length: f64) {
        while length > self.slice_seconds() * MAX_SLICES as f64 && self.merges < u8::MAX {
            let pairs = self.slices.chunks(2);
            self.slices = pairs.map(|pair| pair.iter().copied().sum()).collect();
            self.merges += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_week_fits_and_keeps_its_sum_and_its_shape() {
        let busy = Sums {
            busy_seconds: 1.0,
            ..Sums::default()
        };
        let mut series = Series::default();
        for minute in 0..7 * 24 * 60 {
            let from = f64::from(minute) * 60.0;
            let rate = if from < 86_400.0 {
                busy
            } else {
                Sums::default()
            };
            series.add(from, from + 60.0, rate);
        }

        assert_eq!(slice_seconds(604_800.0), 32_768.0);
        let slices = series.into_slices(604_800.0);
        let busy: Vec<f64> = slices.iter().map(|slice| slice.busy_seconds).collect();
        assert_eq!(busy.len(), 19);
        assert_eq!(busy[..4], [32_768.0, 32_768.0, 20_864.0, 0.0]);
    }
}
