//! Test data in which each word depends on its place, so that a word in the wrong place is wrong.

use crate::model::selftest::{TestError, Tested};

pub(crate) const WORD_BYTES: usize = size_of::<u64>();

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    pub seed: u64,
    /// All zeros or all ones.
    pub mask: u64,
}

impl Pattern {
    /// The pattern of a pass. Each odd pass inverts the one before, so every bit takes both values.
    pub fn of_pass(pass: u32) -> Self {
        Self {
            seed: u64::from(pass / 2 + 1).wrapping_mul(0x5851_f42d_4c95_7f2d),
            mask: if pass.is_multiple_of(2) { 0 } else { u64::MAX },
        }
    }

    /// NVIDIA's kernels compute the same.
    fn word_at(self, address: u64) -> u64 {
        let product = address
            .wrapping_add(self.seed)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ (product >> 29) ^ self.mask
    }

    /// `start` is the address at which the words are to lie.
    pub fn fill(self, words: &mut [u64], start: u64) {
        for (word, address) in words.iter_mut().zip((start..).step_by(WORD_BYTES)) {
            *word = self.word_at(address);
        }
    }

    /// Fails unless the words are as [`Self::fill`] has left them. `what` says which words they are.
    pub fn check(self, words: &[u64], start: u64, what: &str) -> Tested<()> {
        let mut wrong = 0;
        for (word, address) in words.iter().zip((start..).step_by(WORD_BYTES)) {
            wrong += u64::from(*word != self.word_at(address));
        }
        require_none_wrong(wrong, what)
    }
}

pub(crate) fn require_none_wrong(wrong: u64, what: &str) -> Tested<()> {
    match wrong {
        0 => Ok(()),
        1 => Err(TestError::Failed(format!("1 word {what} was wrong"))),
        _ => Err(TestError::Failed(format!(
            "{wrong} words {what} were wrong"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(pass: u32) -> Vec<u64> {
        let mut words = vec![0; 64];
        Pattern::of_pass(pass).fill(&mut words, 4096);
        words
    }

    #[test]
    fn a_flipped_bit_a_moved_word_and_an_old_pass_are_all_wrong() {
        let pattern = Pattern::of_pass(2);
        let wrong = |words: &[u64]| match pattern.check(words, 4096, "read") {
            Err(TestError::Failed(reason)) => reason,
            other => format!("{other:?}"),
        };
        assert_eq!(wrong(&filled(2)), "Ok(())");

        let mut words = filled(2);
        words[9] ^= 1 << 40;
        assert_eq!(wrong(&words), "1 word read was wrong");

        let mut words = filled(2);
        words.swap(0, 32);
        assert_eq!(wrong(&words), "2 words read were wrong");
        assert_eq!(wrong(&filled(0)), "64 words read were wrong");
    }

    #[test]
    fn two_passes_give_each_bit_both_values() {
        for (first, second) in filled(0).iter().zip(filled(1)) {
            assert_eq!(*first, !second);
        }
    }
}
