//! Which devices are tested against each other, and whose fault a pair's failure is.

use devagent_catalog::{BuiltInTest, Figures, SPEED, TestError, Tested};
use itertools::Itertools;

/// What the test of two devices has found. They are given by their places in their group.
pub(super) struct PairResult {
    pub ends: [usize; 2],
    pub tested: Tested,
}

/// Any two GPUs may have a link of their own. A NIC has one cable, so one partner is enough.
pub(super) fn choose(test: BuiltInTest, count: usize) -> Vec<[usize; 2]> {
    if test == BuiltInTest::PeerCopy || count < 2 {
        return (0..count).array_combinations().collect();
    }
    (0..count)
        .step_by(2)
        .map(|first| first.min(count - 2))
        .map(|first| [first, first + 1])
        .collect()
}

/// One device's result from those of all the pairs. Its speed is that of its best pair.
pub(super) fn judge(device: usize, pairs: &[PairResult], names: &[&str]) -> Tested {
    let mut best: Option<&Figures> = None;
    let mut passed = 0_u32;
    let mut skipped = None;
    for pair in pairs {
        let Some(other) = pair.other_end(device) else {
            continue;
        };
        let name = names[other];
        match &pair.tested {
            Ok(figures) => {
                passed += 1;
                if best.is_none_or(|best| figures.get(SPEED) > best.get(SPEED)) {
                    best = Some(figures);
                }
            }
            Err(TestError::Failed(_))
                if is_to_blame(other, pairs) && !is_to_blame(device, pairs) =>
            {
                skipped.get_or_insert(format!("{name} has failed"));
            }
            Err(TestError::Failed(reason)) => {
                return Err(TestError::Failed(format!("with {name}, {reason}")));
            }
            Err(error) => {
                skipped.get_or_insert(format!("with {name}, {}", error.reason()));
            }
        }
    }

    let Some(best) = best else {
        return Err(TestError::Skipped(skipped.unwrap_or_default()));
    };
    let mut figures = best.clone();
    figures.insert("peers".to_owned(), f64::from(passed));
    Ok(figures)
}

/// A device that has failed with several others, or has passed with none, is itself at fault.
/// Otherwise it may be the link, and both of its ends fail.
fn is_to_blame(device: usize, pairs: &[PairResult]) -> bool {
    let mut own = pairs.iter().filter(|pair| pair.ends.contains(&device));
    has_failed_with_several(device, pairs) || own.all(|pair| pair.tested.is_err())
}

pub(super) fn has_failed_with_several(device: usize, pairs: &[PairResult]) -> bool {
    let own = pairs.iter().filter(|pair| pair.ends.contains(&device));
    let failures = own.filter(|pair| matches!(pair.tested, Err(TestError::Failed(_))));
    failures.count() > 1
}

impl PairResult {
    fn other_end(&self, device: usize) -> Option<usize> {
        match self.ends {
            [first, second] if first == device => Some(second),
            [first, second] if second == device => Some(first),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The GPUs that fail, if these pairs do.
    fn failing(count: usize, bad: &[[usize; 2]]) -> Vec<usize> {
        let pairs = choose(BuiltInTest::PeerCopy, count)
            .into_iter()
            .map(|ends| PairResult {
                ends,
                tested: match bad.contains(&ends) {
                    true => Err(TestError::Failed("wrong".to_owned())),
                    false => Ok(Figures::new()),
                },
            })
            .collect_vec();
        (0..count)
            .filter(|&gpu| matches!(judge(gpu, &pairs, &["gpu"; 4]), Err(TestError::Failed(_))))
            .collect()
    }

    #[test]
    fn a_bad_gpu_fails_alone_and_a_bad_link_fails_both_its_ends() {
        assert_eq!(failing(4, &[[0, 2], [1, 2], [2, 3]]), [2]);
        assert_eq!(failing(4, &[[0, 2], [2, 3]]), [2]);
        assert_eq!(failing(4, &[[1, 3]]), [1, 3]);
        assert_eq!(failing(2, &[[0, 1]]), [0, 1]);
        assert!(failing(4, &[]).is_empty());
    }

    #[test]
    fn each_nic_gets_a_partner() {
        let pairs = |count| choose(BuiltInTest::PeerTransfer, count);
        assert_eq!(pairs(5), [[0, 1], [2, 3], [3, 4]]);
        assert_eq!(pairs(2), [[0, 1]]);
        assert!(pairs(1).is_empty());
    }
}
