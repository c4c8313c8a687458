//! Why an AMD card runs slower than it could, from the bits or the counters in `gpu_metrics`.

use crate::family::amd::metrics::{Metrics, RESIDENCIES};
use crate::kernel::hwmon::Hwmon;
use crate::model::sample::Throttle;
use crate::root::Entry;

const THROTTLE_BITS: [(u64, Throttle); 3] = [
    (0xffff, Throttle::Power),
    (0xffff << 16, Throttle::Current),
    (0xffff << 32, Throttle::Thermal),
];
const HOTSPOT_BIT: u64 = 1 << 36;
/// How far below its limit a hotspot can be, in degrees, and still slow the chip.
const HOTSPOT_MARGIN: f64 = 5.0;
/// The hotspot's limit on most Radeons, for a card that does not state its own.
const USUAL_HOTSPOT_LIMIT: f64 = 110.0;

/// The firmware of RDNA 3 and 4 sets the hotspot's bit at nearly any temperature, so on a Radeon it
/// counts only near the hotspot's limit.
pub(super) fn from_bits(
    metrics: &Metrics,
    hwmon: &Hwmon<'_>,
    is_instinct: bool,
) -> Option<Vec<Throttle>> {
    let mut bits = metrics.throttle_bits?;
    if bits & HOTSPOT_BIT != 0 && !is_instinct && !is_hotspot_near_limit(metrics, hwmon) {
        bits &= !HOTSPOT_BIT;
    }
    Some(Throttle::from_bits(bits, &THROTTLE_BITS))
}

fn is_hotspot_near_limit(metrics: &Metrics, hwmon: &Hwmon<'_>) -> bool {
    let limit = hwmon
        .critical_celsius("junction")
        .unwrap_or(USUAL_HOTSPOT_LIMIT);
    metrics
        .hotspot_celsius
        .is_some_and(|celsius| celsius >= limit - HOTSPOT_MARGIN)
}

/// The reasons whose counters have grown since `file` was last read. They are unknown after the
/// first read, and after a reset.
pub(super) fn from_counters(metrics: &Metrics, file: &Entry<'_>) -> Option<Vec<Throttle>> {
    // Every count is remembered for the next read, even if this one tells nothing.
    let mut growths = Vec::new();
    for ((name, reason), count) in RESIDENCIES.into_iter().zip(metrics.residencies) {
        if let Some(count) = count {
            growths.push((reason, file.growth(name, count)));
        }
    }
    if growths.is_empty() {
        return None;
    }

    let mut reasons = Vec::new();
    for (reason, growth) in growths {
        if growth? > 0 && !reasons.contains(&reason) {
            reasons.push(reason);
        }
    }
    Some(reasons)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::Root;
    use crate::root::tree::{Item, Tree};

    /// The reasons of a card whose hotspot has a limit of 100 degrees.
    fn reasons(bits: u64, hotspot_celsius: f64, is_instinct: bool) -> Vec<Throttle> {
        let mut tree = Tree::default();
        for (name, text) in [("input", "1"), ("label", "junction"), ("crit", "100000")] {
            let path = format!("/card/hwmon/hwmon0/temp2_{name}");
            tree.insert(&path, Item::File(text.into()));
        }
        let root = Root::from(tree);
        let metrics = Metrics {
            throttle_bits: Some(bits),
            hotspot_celsius: Some(hotspot_celsius),
            ..Metrics::default()
        };
        from_bits(&metrics, &Hwmon::of(&root.at("/card")), is_instinct).unwrap()
    }

    #[test]
    fn a_radeons_hotspot_bit_counts_only_near_the_limit() {
        assert_eq!(reasons(HOTSPOT_BIT, 54.0, false), []);
        assert_eq!(reasons(HOTSPOT_BIT | 1, 90.0, false), [Throttle::Power]);
        assert_eq!(reasons(HOTSPOT_BIT, 98.0, false), [Throttle::Thermal]);
        assert_eq!(reasons(1 << 37, 54.0, false), [Throttle::Thermal]);
        assert_eq!(reasons(HOTSPOT_BIT, 54.0, true), [Throttle::Thermal]);
    }

    #[test]
    fn only_a_counter_that_has_just_grown_is_a_reason() {
        let root = Root::from(Tree::default());
        let file = root.at("/card/gpu_metrics");
        let reads = [
            [3, 70, 9, 0, 0],
            [3, 70, 9, 0, 0],
            [3, 75, 10, 0, 2],
            [0, 1, 0, 0, 0],
            [1, 1, 0, 0, 0],
        ];
        let found = reads.map(|counts| {
            let metrics = Metrics {
                residencies: counts.map(Some),
                ..Metrics::default()
            };
            from_counters(&metrics, &file)
        });
        assert_eq!(
            found,
            [
                None,
                Some(vec![]),
                Some(vec![Throttle::Power, Throttle::Thermal]),
                None,
                Some(vec![Throttle::Hardware]),
            ]
        );
        assert_eq!(from_counters(&Metrics::default(), &file), None);
    }
}
