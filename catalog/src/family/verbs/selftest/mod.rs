//! The self-tests of an RDMA NIC: checked transfers to itself, and to another NIC.

mod abi;
mod endpoint;

use std::path::Path;
use std::time::{Duration, Instant};

use self::abi::{Transport, Verbs};
use self::endpoint::{BUFFER_BYTES, DEPTH, Endpoint, unanswered};
use crate::family::selftest::pattern::{Pattern, WORD_BYTES};
use crate::family::selftest::{TestRun, Tester, figures, not_offered, speed};
use crate::model::device::Device;
use crate::model::nic::Fabric;
use crate::model::selftest::{BuiltInTest, SPEED, TestLibrary, TestSuite, Tested};

/// The NIC gives a write up long before this.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// Nothing says that a datagram is lost.
const DATAGRAM_TIMEOUT: Duration = Duration::from_millis(300);
/// The room for one datagram.
const SLOT_BYTES: u32 = 2048;
/// The NIC puts the packet's header before each datagram.
const HEADER_BYTES: u32 = 40;

/// `None` for iWARP, whose connections only the connection manager can make.
pub(super) fn suite(device: &Device) -> Option<TestSuite> {
    let tests: &[BuiltInTest] = match device.fabric() {
        Some(Fabric::Iwarp) => return None,
        Some(Fabric::Efa) => &[BuiltInTest::Datagrams, BuiltInTest::PeerTransfer],
        _ => &[
            BuiltInTest::Datagrams,
            BuiltInTest::Transfer,
            BuiltInTest::PeerTransfer,
        ],
    };
    Some(TestSuite {
        tests,
        library: TestLibrary::Verbs,
    })
}

struct Nics {
    verbs: Verbs,
    devices: Vec<Device>,
}

pub(crate) fn open(devices: &[Device], library: Option<&Path>) -> Tested<Box<dyn Tester>> {
    Ok(Box::new(Nics {
        verbs: Verbs::load(library)?,
        devices: devices.to_vec(),
    }))
}

impl Tester for Nics {
    fn run(&self, test: BuiltInTest, device: usize, peer: usize, run: &TestRun<'_>) -> Tested {
        let (device, peer) = (&self.devices[device], &self.devices[peer]);
        let has_connections =
            suite(device).is_some_and(|suite| suite.tests.contains(&BuiltInTest::Transfer));
        let transport = match test {
            BuiltInTest::Transfer => Transport::Reliable,
            BuiltInTest::PeerTransfer if has_connections => Transport::Reliable,
            BuiltInTest::Datagrams | BuiltInTest::PeerTransfer => Transport::Datagram,
            _ => return Err(not_offered(test)),
        };

        let mut first = Endpoint::open(self.verbs, device, transport)?;
        let mut second = Endpoint::open(self.verbs, peer, transport)?;
        first.connect(&second)?;
        second.connect(&first)?;
        match transport {
            Transport::Reliable => writes(first, second, run),
            Transport::Datagram => datagrams(first, second, run),
        }
    }
}

/// Writes from each end to the other in turn. The speed is that of the best round.
fn writes(mut sender: Endpoint, mut receiver: Endpoint, run: &TestRun<'_>) -> Tested {
    let time = Duration::from_millis(run.level.choose(100, 3000));
    let start = Instant::now();
    let (mut pass, mut count) = (0, 1);
    let mut best: f64 = 0.0;
    while pass < 2 || start.elapsed() < time {
        let pattern = Pattern::of_pass(pass);
        pattern.fill(sender.words(), 0);

        let sent = Instant::now();
        for _ in 0..count {
            sender.send(&receiver, 0, BUFFER_BYTES)?;
        }
        if sender.wait(count, SEND_TIMEOUT)?.len() < count as usize {
            return Err(unanswered());
        }
        let elapsed = sent.elapsed();
        best = best.max(speed((count * BUFFER_BYTES) as usize, elapsed));
        if elapsed < Duration::from_millis(5) {
            count = DEPTH;
        }

        wait_for_pattern(&mut receiver, pattern)?;

        (run.progress)(start.elapsed().div_duration_f64(time));
        std::mem::swap(&mut sender, &mut receiver);
        pass += 1;
    }
    Ok(figures([(SPEED, best)]))
}

/// A NIC may acknowledge a write before it is in memory. A word that is wrong stays wrong.
fn wait_for_pattern(receiver: &mut Endpoint, pattern: Pattern) -> Tested<()> {
    if pattern.check(receiver.words(), 0, "sent").is_ok() {
        return Ok(());
    }
    std::thread::sleep(Duration::from_millis(100));
    pattern.check(receiver.words(), 0, "sent")
}

/// Sends from each end to the other in turn. All the datagrams of a pass are alike, since they may
/// arrive in any order, or not at all.
fn datagrams(mut sender: Endpoint, mut receiver: Endpoint, run: &TestRun<'_>) -> Tested {
    let bytes = sender.mtu_bytes().min(receiver.mtu_bytes()).min(1024);
    let outbox = DEPTH * SLOT_BYTES;
    let passes = run.level.choose(2, 200);
    let (mut sent, mut arrived) = (0, 0);
    for pass in 0..passes {
        let pattern = Pattern::of_pass(pass);
        pattern.fill(part(&mut sender, u64::from(outbox), bytes), 0);
        for slot in 0..DEPTH {
            receiver.receive(slot * SLOT_BYTES, SLOT_BYTES)?;
        }
        for _ in 0..DEPTH {
            sender.send(&receiver, outbox, bytes)?;
        }
        sender.wait(DEPTH, SEND_TIMEOUT)?;

        let slots = receiver.wait(DEPTH, DATAGRAM_TIMEOUT)?;
        for &slot in &slots {
            let words = part(&mut receiver, slot + u64::from(HEADER_BYTES), bytes);
            pattern.check(words, 0, "sent")?;
        }
        sent += DEPTH;
        arrived += slots.len();
        // A late datagram would be taken for one of the next pass.
        if slots.len() < DEPTH as usize {
            break;
        }

        (run.progress)(f64::from(pass + 1) / f64::from(passes));
        std::mem::swap(&mut sender, &mut receiver);
    }

    if arrived == 0 {
        return Err(unanswered());
    }
    Ok(figures([
        ("datagrams_sent", f64::from(sent)),
        ("datagrams_received", arrived as f64),
    ]))
}

/// The words at an offset of an endpoint's buffer.
fn part(endpoint: &mut Endpoint, offset: u64, bytes: u32) -> &mut [u64] {
    let first = usize::try_from(offset).unwrap_or_default() / WORD_BYTES;
    &mut endpoint.words()[first..][..bytes as usize / WORD_BYTES]
}
