//! What the families' self-tests share. Any call into a vendor's library can hang or crash, so only
//! a child process should make them.
#![allow(unsafe_code)]

pub(crate) mod copies;
pub(crate) mod gpu;
pub(crate) mod library;
pub(crate) mod pattern;

use std::time::Duration;

use crate::model::selftest::{BuiltInTest, Figures, TestError, TestLevel, Tested};

/// Some devices of one family, opened through its library.
pub trait Tester {
    /// Tests the device at this place in the list that was opened. `peer` is the place of the other
    /// device, for a test that needs two, and otherwise the same.
    fn run(&self, test: BuiltInTest, device: usize, peer: usize, run: &TestRun<'_>) -> Tested;
}

/// One run of one test.
pub struct TestRun<'a> {
    pub level: TestLevel,
    /// Takes the share that is done. It is called after each step, so that a device which hangs can
    /// be told from one that is slow.
    pub progress: &'a dyn Fn(f64),
}

impl std::fmt::Debug for TestRun<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a {} run", self.level)
    }
}

pub(crate) fn figures<const N: usize>(values: [(&str, f64); N]) -> Figures {
    values
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}

/// In GB/s.
pub(crate) fn speed(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.as_nanos().max(1) as f64
}

pub(crate) fn not_offered(test: BuiltInTest) -> TestError {
    TestError::Skipped(format!("this family has no test {test}"))
}
