//! The self-tests of an NVIDIA GPU. They need the driver's libraries, and no toolkit.
#![allow(unsafe_code)]

mod cuda;

use std::path::Path;
use std::time::{Duration, Instant};

use itertools::Itertools;

use self::cuda::{Attribute, Cuda, CudaGpu, THREADS_IN_A_BLOCK};
use crate::family::selftest::pattern::{Pattern, WORD_BYTES, require_none_wrong};
use crate::family::selftest::{TestRun, Tester, copies, figures, not_offered};
use crate::model::device::Device;
use crate::model::selftest::{BuiltInTest, RATED_SPEED, TestError, TestLibrary, TestSuite, Tested};

pub(super) const SUITE: TestSuite = TestSuite {
    tests: &[
        BuiltInTest::Memory,
        BuiltInTest::Compute,
        BuiltInTest::Bandwidth,
        BuiltInTest::HostCopy,
        BuiltInTest::PeerCopy,
    ],
    library: TestLibrary::Cuda,
};

/// One launch over this much memory ends long before a display's watchdog would end it.
const PIECE_BYTES: usize = 1 << 30;
/// As many blocks as an SM can run at once.
const BLOCKS_FOR_AN_SM: u32 = 8;
/// How many SMs the tally of `compute` has room for.
const MAX_SMS: usize = 1024;
/// The host computes each answer too, which limits the rounds.
const MAX_ROUNDS: u32 = 16_384;
/// The rounds grow until a launch takes this long.
const LAUNCH_TIME: Duration = Duration::from_millis(5);

struct Gpus(Vec<CudaGpu>);

pub(crate) fn open(devices: &[Device], library: Option<&Path>) -> Tested<Box<dyn Tester>> {
    let cuda = Cuda::start(library)?;
    let gpus = devices.iter().map(|device| cuda.open(device));
    Ok(Box::new(Gpus(gpus.try_collect()?)))
}

impl Tester for Gpus {
    fn run(&self, test: BuiltInTest, device: usize, peer: usize, run: &TestRun<'_>) -> Tested {
        let card = &self.0[device];
        match test {
            BuiltInTest::Memory => memory(card, run),
            BuiltInTest::Compute => compute(card, run),
            BuiltInTest::Bandwidth => bandwidth(card, run),
            BuiltInTest::HostCopy => copies::host_copy(&card.gpu, run),
            BuiltInTest::PeerCopy => copies::peer_copy(&card.gpu, &self.0[peer].gpu, run),
            _ => Err(not_offered(test)),
        }
    }
}

/// Writes all the free memory and reads it back, with one pattern after another.
fn memory(card: &CudaGpu, run: &TestRun<'_>) -> Tested {
    let sweep = card.kernel(c"sweep")?;
    let blocks = card.attribute(Attribute::Multiprocessors)? * BLOCKS_FOR_AN_SM;
    let counter = card.gpu.allocate(WORD_BYTES)?;
    counter.upload(&[0])?;
    let spare = card.gpu.spare_bytes()?;
    let buffers = card.gpu.allocate_many(spare, PIECE_BYTES)?;

    let most_passes = run.level.choose(8, 1024);
    let time = Duration::from_secs(run.level.choose(2, 60));
    let start = Instant::now();
    let mut passes = 0;
    // The passes come in pairs, of a pattern and its inverse.
    while passes % 2 == 1 || (passes < most_passes && start.elapsed() < time) {
        let Pattern { seed, mask } = Pattern::of_pass(passes);
        // All is written before any is read, so that two addresses of one cell show.
        for counter in [0, counter.address] {
            for buffer in &buffers {
                let arguments = [buffer.address, buffer.bytes as u64, seed, mask, counter];
                // SAFETY: `sweep` has these five parameters.
                unsafe { sweep.run(blocks, &arguments)? };

                let by_passes = f64::from(passes) / f64::from(most_passes);
                (run.progress)(by_passes.max(start.elapsed().div_duration_f64(time)));
            }
        }

        let mut wrong = [0];
        counter.download(&mut wrong)?;
        require_none_wrong(wrong[0], "of its memory")?;
        passes += 1;
    }

    let tested: usize = buffers.iter().map(|buffer| buffer.bytes).sum();
    Ok(figures([
        ("tested_bytes", tested as f64),
        ("passes", f64::from(passes)),
    ]))
}

/// Keeps every SM busy with arithmetic whose answer the host knows.
fn compute(card: &CudaGpu, run: &TestRun<'_>) -> Tested {
    let kernel = card.kernel(c"compute")?;
    let sms = card.attribute(Attribute::Multiprocessors)?;
    let answers = card
        .gpu
        .allocate(THREADS_IN_A_BLOCK as usize * WORD_BYTES)?;
    let mut words = vec![0; 2 * MAX_SMS];
    let tally = card.gpu.allocate(size_of_val(&words[..]))?;
    tally.upload(&words)?;

    let time = Duration::from_secs(run.level.choose(1, 60));
    let start = Instant::now();
    let mut rounds = 16;
    answers.upload(&answers_after(rounds))?;
    loop {
        let launched = Instant::now();
        let arguments = [answers.address, u64::from(rounds), tally.address];
        // SAFETY: `compute` has these three parameters.
        unsafe { kernel.run(sms * BLOCKS_FOR_AN_SM, &arguments)? };
        if start.elapsed() >= time {
            break;
        }

        (run.progress)(start.elapsed().div_duration_f64(time));
        if launched.elapsed() < LAUNCH_TIME && rounds < MAX_ROUNDS {
            rounds *= 4;
            answers.upload(&answers_after(rounds))?;
        }
    }

    tally.download(&mut words)?;
    judge_tally(&words, sms)?;
    Ok(figures([("sms", f64::from(sms))]))
}

/// What each thread of a block of `compute` must arrive at. IEEE 754 fixes every bit of it.
fn answers_after(rounds: u32) -> Vec<u64> {
    let mut answers = Vec::new();
    for mut state in 0..THREADS_IN_A_BLOCK {
        for _ in 0..rounds {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let single = f32::from_bits((state >> 9) | 0x3f80_0000);
            let single = single.mul_add(single, single);
            state ^= single.to_bits();

            let double = f64::from(single);
            let bits = double.mul_add(double, double).to_bits();
            state = state.wrapping_add((bits & 0xffff_ffff) as u32) ^ (bits >> 32) as u32;
        }
        answers.push(u64::from(state));
    }
    answers
}

fn judge_tally(tally: &[u64], sms: u32) -> Tested<()> {
    let (entries, _) = tally.as_chunks::<2>();
    let wrong = entries.iter().positions(|[_, wrong]| *wrong > 0);
    match wrong.collect_vec()[..] {
        [] => {}
        [sm] => return Err(TestError::Failed(format!("SM {sm} gave wrong answers"))),
        ref many => {
            let reason = format!("{} of its {sms} SMs gave wrong answers", many.len());
            return Err(TestError::Failed(reason));
        }
    }

    let used = entries.iter().filter(|[has_run, _]| *has_run > 0).count();
    if used < sms as usize {
        return Err(TestError::Skipped(format!(
            "the driver gave work to only {used} of its {sms} SMs"
        )));
    }
    Ok(())
}

fn bandwidth(card: &CudaGpu, run: &TestRun<'_>) -> Tested {
    let mut figures = copies::bandwidth(&card.gpu, run)?;
    // A partition has only a share of the bus, and some drivers do not tell its rate.
    if !card.is_partition
        && let Ok(kilohertz @ 1..) = card.attribute(Attribute::MemoryKilohertz)
        && let Ok(bits @ 1..) = card.attribute(Attribute::MemoryBusBits)
    {
        // The memory moves data on both edges of its clock.
        let rate = 2.0 * f64::from(kilohertz) * f64::from(bits) / 8.0 / 1e6;
        figures.insert(RATED_SPEED.to_owned(), rate);
    }
    Ok(figures)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_answer_names_its_sm_and_an_unused_sm_is_no_fault() {
        assert_eq!(judge_tally(&[1, 0, 0, 0, 1, 0], 2), Ok(()));
        assert_eq!(
            judge_tally(&[1, 0, 1, 7, 0, 0], 3),
            Err(TestError::Failed("SM 1 gave wrong answers".to_owned()))
        );
        assert!(matches!(
            judge_tally(&[1, 0, 0, 0], 2),
            Err(TestError::Skipped(_))
        ));
    }

    #[test]
    fn each_thread_has_an_answer_of_its_own() {
        assert!(answers_after(64).iter().all_unique());
    }
}
