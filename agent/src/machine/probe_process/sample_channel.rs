//! Asks whichever probe process is running for samples, apart from its reports and with a timeout
//! of its own.

use std::io::Write;
use std::process::ChildStdin;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use devagent_catalog::{Effort, PciAddress, ProbedSample};

use crate::base::sync::lock;
use crate::machine::probe_process::message::{RestRequest, SampleRequest, to_line};

/// The child answers before this, with the readings that it has by then.
const TIMEOUT: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub struct SampleChannel {
    state: Mutex<State>,
    answered: Condvar,
}

#[derive(Default)]
struct State {
    input: Option<ChildStdin>,
    /// The number of the last request.
    number: u64,
    /// The answer to the last request, once it has come.
    answer: Option<Vec<ProbedSample>>,
}

impl SampleChannel {
    pub(super) fn connect(&self, input: Option<ChildStdin>) {
        lock(&self.state).input = input.and_then(non_blocking);
    }

    pub(super) fn set_answer(&self, number: u64, samples: Vec<ProbedSample>) {
        let mut state = lock(&self.state);
        if state.number == number {
            state.answer = Some(samples);
            self.answered.notify_all();
        }
    }

    /// Returns whether a child has been sent the request.
    pub fn tell(&self, request: &RestRequest) -> bool {
        match &mut lock(&self.state).input {
            Some(input) => input.write_all(to_line(request).as_bytes()).is_ok(),
            None => false,
        }
    }

    /// Returns no samples while no child runs, and if the child does not answer in time.
    pub fn ask(&self, cards: &[(PciAddress, Effort)]) -> Vec<ProbedSample> {
        let mut state = lock(&self.state);
        state.number += 1;
        state.answer = None;

        let line = to_line(&SampleRequest {
            number: state.number,
            cards: cards.to_vec(),
        });
        let Some(input) = &mut state.input else {
            return Vec::new();
        };
        // A write fails if the child has ended or hangs, which its supervisor reports.
        if input.write_all(line.as_bytes()).is_err() {
            return Vec::new();
        }

        let waited = self
            .answered
            .wait_timeout_while(state, TIMEOUT, |state| state.answer.is_none());
        let Ok((mut state, _timeout)) = waited else {
            return Vec::new();
        };
        state.answer.take().unwrap_or_default()
    }
}

/// A child that has been stopped must not block whoever writes to it.
fn non_blocking(input: ChildStdin) -> Option<ChildStdin> {
    if let Err(error) = rustix::io::ioctl_fionbio(&input, true) {
        tracing::debug!("cannot make the input of NVML's process non-blocking: {error}");
        return None;
    }
    Some(input)
}
