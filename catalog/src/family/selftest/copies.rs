//! The tests of a GPU that need no code on it: checked and timed copies.
//!
//! A speed is that of the best round, since a busy host can only make a round slower.

use std::time::Instant;

use crate::family::selftest::gpu::Gpu;
use crate::family::selftest::pattern::{Pattern, WORD_BYTES};
use crate::family::selftest::{TestRun, figures, speed};
use crate::model::selftest::{SPEED, TestError, Tested};

const MIB: usize = 1 << 20;
/// Long enough to hide the time that a copy takes to start.
const HOST_COPY_BYTES: usize = 128 * MIB;
const PEER_COPY_BYTES: usize = 64 * MIB;
/// Larger than any GPU's cache.
const BANDWIDTH_BYTES: usize = 1024 * MIB;
const COPIES_IN_A_ROUND: usize = 8;

/// Half of the spare memory, or `most` if that is less.
fn size<C: Copy>(gpu: &Gpu<C>, most: usize) -> Tested<usize> {
    Ok(most.min(gpu.spare_bytes()? / 2))
}

/// Fills the memory from the host, and reads it back. The host's link limits how much of it a quick
/// test can cover.
pub(crate) fn memory<C: Copy>(gpu: &Gpu<C>, run: &TestRun<'_>) -> Tested {
    const PASSES: u32 = 2;

    let total = gpu.spare_bytes()?;
    let total = run.level.choose(total.min(4096 * MIB), total);
    let buffers = gpu.allocate_many(total, HOST_COPY_BYTES)?;
    let mut host = gpu.allocate_host(total.min(HOST_COPY_BYTES))?;

    let steps = f64::from(PASSES) * 2.0 * buffers.len() as f64;
    let mut done = 0.0;
    for pass in 0..PASSES {
        let pattern = Pattern::of_pass(pass);
        // All is written before any is read, so that two addresses of one cell show.
        for buffer in &buffers {
            pattern.fill(host.words(), buffer.address);
            buffer.upload(host.words())?;
            done += 1.0;
            (run.progress)(done / steps);
        }
        for buffer in &buffers {
            let words = &mut host.words()[..buffer.bytes / WORD_BYTES];
            buffer.download(words)?;
            pattern.check(words, buffer.address, "of its memory")?;
            done += 1.0;
            (run.progress)(done / steps);
        }
    }

    let tested: usize = buffers.iter().map(|buffer| buffer.bytes).sum();
    Ok(figures([
        ("tested_bytes", tested as f64),
        ("passes", f64::from(PASSES)),
    ]))
}

/// Times copies inside the GPU's memory. The speed counts the bytes that are read and those that
/// are written.
pub(crate) fn bandwidth<C: Copy>(gpu: &Gpu<C>, run: &TestRun<'_>) -> Tested {
    let bytes = size(gpu, BANDWIDTH_BYTES)?;
    let (source, target) = (gpu.allocate(bytes)?, gpu.allocate(bytes)?);

    let rounds = run.level.choose(6, 60);
    let mut best: f64 = 0.0;
    for round in 1..=rounds {
        let start = Instant::now();
        source.copy_to(&target, COPIES_IN_A_ROUND)?;
        best = best.max(speed(2 * bytes * COPIES_IN_A_ROUND, start.elapsed()));
        (run.progress)(f64::from(round) / f64::from(rounds));
    }
    Ok(figures([(SPEED, best)]))
}

/// Copies to the GPU and back. The speed is the mean of the two ways.
pub(crate) fn host_copy<C: Copy>(gpu: &Gpu<C>, run: &TestRun<'_>) -> Tested {
    let bytes = size(gpu, HOST_COPY_BYTES)?;
    let buffer = gpu.allocate(bytes)?;
    let (mut sent, mut returned) = (gpu.allocate_host(bytes)?, gpu.allocate_host(bytes)?);

    let passes = run.level.choose(2, 24);
    let (mut up, mut down): (f64, f64) = (0.0, 0.0);
    for pass in 0..passes {
        let pattern = Pattern::of_pass(pass);
        pattern.fill(sent.words(), 0);
        for _ in 0..COPIES_IN_A_ROUND / 2 {
            let start = Instant::now();
            buffer.upload(sent.words())?;
            up = up.max(speed(bytes, start.elapsed()));

            let start = Instant::now();
            buffer.download(returned.words())?;
            down = down.max(speed(bytes, start.elapsed()));
            (run.progress)(f64::from(pass) / f64::from(passes));
        }
        pattern.check(returned.words(), 0, "copied to it and back")?;
    }

    Ok(figures([
        (SPEED, up.midpoint(down)),
        ("to_device_gb_per_second", up),
        ("to_host_gb_per_second", down),
    ]))
}

/// Copies to a peer and back. The speed is that of the slower way.
pub(crate) fn peer_copy<C: Copy>(gpu: &Gpu<C>, peer: &Gpu<C>, run: &TestRun<'_>) -> Tested {
    // Without this the library would copy through the host, and not say so.
    if !gpu.reach(peer)? || !peer.reach(gpu)? {
        let reason = "the two have no direct way to each other's memory";
        return Err(TestError::Skipped(reason.to_owned()));
    }

    let bytes = size(gpu, PEER_COPY_BYTES)?.min(size(peer, PEER_COPY_BYTES)?);
    let (sent, returned) = (gpu.allocate(bytes)?, gpu.allocate(bytes)?);
    let remote = peer.allocate(bytes)?;
    let mut host = gpu.allocate_host(bytes)?;

    let passes = run.level.choose(2, 16);
    let (mut out, mut back): (f64, f64) = (0.0, 0.0);
    for pass in 0..passes {
        let pattern = Pattern::of_pass(pass);
        pattern.fill(host.words(), 0);
        sent.upload(host.words())?;

        let start = Instant::now();
        sent.copy_to(&remote, COPIES_IN_A_ROUND)?;
        out = out.max(speed(bytes * COPIES_IN_A_ROUND, start.elapsed()));

        let start = Instant::now();
        remote.copy_to(&returned, COPIES_IN_A_ROUND)?;
        back = back.max(speed(bytes * COPIES_IN_A_ROUND, start.elapsed()));

        returned.download(host.words())?;
        pattern.check(host.words(), 0, "copied between them")?;
        (run.progress)(f64::from(pass + 1) / f64::from(passes));
    }
    Ok(figures([(SPEED, out.min(back))]))
}
