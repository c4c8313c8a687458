//! Makes a round of calls so that one that hangs or is slow holds up no other.
//!
//! A round starts with one thread, and gains another for as long as calls are left waiting. A call
//! that misses the round's deadline goes on, and its answer serves a later round.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// How long calls wait in line before another thread is started for them.
const THREAD_DELAY: Duration = Duration::from_millis(5);
/// How long a call has to hang before it is made a second time, and how long that one before a
/// third. There is no fourth, since each costs a thread until it returns.
const RETRY_DELAYS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];
/// A late answer stands in for the next one for at most this long.
const MAX_AGE: Duration = Duration::from_secs(20);

pub(super) type Job<T> = Box<dyn FnOnce() -> T + Send>;

#[derive(Debug, PartialEq)]
pub(super) enum Outcome<T> {
    InTime(T),
    /// The answer to an earlier round's call, which had missed that round.
    Late(T),
    Overdue,
}

pub(super) struct Pool<K, T>(Arc<Shared<K, T>>);

struct Shared<K, T> {
    state: Mutex<State<K, T>>,
    round_done: Condvar,
}

struct State<K, T> {
    line: VecDeque<(K, Job<T>)>,
    calls: HashMap<K, Call<T>>,
    /// The calls that the present round is still waiting for.
    awaited: Vec<K>,
}

/// All attempts at one call.
struct Call<T> {
    /// How many attempts have not returned.
    running: usize,
    /// When the last attempt began, unless an answer has come since.
    unanswered_since: Option<Instant>,
    answer: Option<Answer<T>>,
}

struct Answer<T> {
    value: T,
    asked: Instant,
    came: Instant,
}

impl<K: Copy + Eq + Hash + Send + 'static, T: Clone + Send + 'static> Pool<K, T> {
    pub fn new() -> Self {
        let state = State {
            line: VecDeque::new(),
            calls: HashMap::new(),
            awaited: Vec::new(),
        };
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            round_done: Condvar::new(),
        }))
    }

    /// Makes these calls, and returns their outcomes in the same order after at most `timeout`. A
    /// call that an earlier round has left running is not waited for.
    pub fn run(&self, jobs: Vec<(K, Job<T>)>, timeout: Duration) -> Vec<(K, Outcome<T>)> {
        let start = Instant::now();
        let keys: Vec<K> = jobs.iter().map(|(key, _)| *key).collect();

        let mut state = self.0.lock();
        for (key, job) in jobs {
            state.enqueue(key, job, start);
        }
        while let Some(mut left) = timeout.checked_sub(start.elapsed())
            && !state.is_round_done()
        {
            if !state.line.is_empty() {
                self.start_thread();
                left = left.min(THREAD_DELAY);
            }
            (state, _) = self
                .0
                .round_done
                .wait_timeout_while(state, left, |state| !state.is_round_done())
                .unwrap_or_else(PoisonError::into_inner);
        }
        state.line.clear();
        state.awaited.clear();

        let mut outcomes = Vec::new();
        for key in keys {
            let outcome = match state.calls.get(&key) {
                Some(call) => call.outcome(start, timeout),
                None => Outcome::Overdue,
            };
            outcomes.push((key, outcome));
        }
        outcomes
    }

    fn start_thread(&self) {
        let shared = self.0.clone();
        if let Err(error) = thread::Builder::new().spawn(move || shared.work()) {
            tracing::debug!("cannot start a thread for readings: {error}");
        }
    }
}

impl<K: Copy + Eq + Hash, T> Shared<K, T> {
    fn lock(&self) -> MutexGuard<'_, State<K, T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes one call after another, until none is left in line.
    fn work(&self) {
        let mut state = self.lock();
        while let Some((key, job)) = state.line.pop_front() {
            let asked = Instant::now();
            let call = state.call(key);
            call.running += 1;
            call.unanswered_since = Some(asked);
            self.wake_if_done(&state);
            drop(state);

            let value = job();

            state = self.lock();
            if state.call(key).finish(value, asked) {
                state.awaited.retain(|awaited| *awaited != key);
            }
            self.wake_if_done(&state);
        }
    }

    fn wake_if_done(&self, state: &State<K, T>) {
        if state.is_round_done() {
            self.round_done.notify_one();
        }
    }
}

impl<K: Copy + Eq + Hash, T> State<K, T> {
    fn call(&mut self, key: K) -> &mut Call<T> {
        self.calls.entry(key).or_insert(Call {
            running: 0,
            unanswered_since: None,
            answer: None,
        })
    }

    fn enqueue(&mut self, key: K, job: Job<T>, now: Instant) {
        let call = self.call(key);
        if call.unanswered_since.is_none() {
            self.awaited.push(key);
            self.line.push_back((key, job));
        } else if call.is_retry_due(now) {
            self.line.push_back((key, job));
        }
    }

    fn is_round_done(&self) -> bool {
        self.line.is_empty() && self.awaited.is_empty()
    }
}

impl<T> Call<T> {
    fn is_retry_due(&self, now: Instant) -> bool {
        let Some(since) = self.unanswered_since else {
            return false;
        };
        let delay = RETRY_DELAYS.get(self.running.saturating_sub(1));
        delay.is_some_and(|delay| now.saturating_duration_since(since) >= *delay)
    }

    /// Returns whether the answer is kept. It is not if a later attempt has answered already.
    fn finish(&mut self, value: T, asked: Instant) -> bool {
        self.running -= 1;
        if self.answer.as_ref().is_some_and(|last| last.asked > asked) {
            return false;
        }
        self.unanswered_since = None;
        self.answer = Some(Answer {
            value,
            asked,
            came: Instant::now(),
        });
        true
    }
}

impl<T: Clone> Call<T> {
    fn outcome(&self, round_start: Instant, timeout: Duration) -> Outcome<T> {
        let Some(answer) = &self.answer else {
            return Outcome::Overdue;
        };
        if answer.asked >= round_start {
            return Outcome::InTime(answer.value.clone());
        }

        // An answer that came in time has served its own round, and says nothing of this one.
        let was_slow = answer.came.duration_since(answer.asked) >= timeout / 2;
        if was_slow && answer.came.elapsed() < MAX_AGE {
            return Outcome::Late(answer.value.clone());
        }
        Outcome::Overdue
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Sender};

    use super::*;

    const SHORT: Duration = Duration::from_millis(50);
    const LONG: Duration = Duration::from_secs(120);

    fn quick(value: u32) -> Job<u32> {
        Box::new(move || value)
    }

    /// A call that returns what is sent to it, or 0 once the sender is gone.
    fn held() -> (Sender<u32>, Job<u32>) {
        let (sender, receiver) = mpsc::channel();
        (sender, Box::new(move || receiver.recv().unwrap_or(0)))
    }

    fn wait_until(pool: &Pool<char, u32>, key: char, condition: fn(&Call<u32>) -> bool) {
        let start = Instant::now();
        while !condition(pool.0.lock().call(key)) {
            assert!(start.elapsed() < LONG);
            thread::yield_now();
        }
    }

    /// Leaves a call running that has missed its round.
    fn hang(pool: &Pool<char, u32>, key: char) -> Sender<u32> {
        loop {
            let (sender, job) = held();
            let outcomes = pool.run(vec![(key, job)], SHORT);
            assert!(!matches!(outcomes[0].1, Outcome::InTime(_)));
            if pool.0.lock().call(key).unanswered_since.is_some() {
                return sender;
            }
        }
    }

    #[test]
    fn a_call_that_blocks_does_not_keep_the_next_from_starting() {
        let (sender, first) = held();
        let second: Job<u32> = Box::new(move || u32::from(sender.send(7).is_ok()));
        assert_eq!(
            Pool::new().run(vec![('a', first), ('b', second)], LONG),
            [('a', Outcome::InTime(7)), ('b', Outcome::InTime(1))]
        );
    }

    #[test]
    fn a_hung_call_gives_no_old_answer_and_is_not_waited_for_again() {
        let pool = Pool::new();
        pool.run(vec![('a', quick(1))], LONG);
        let _hung = hang(&pool, 'a');
        assert_eq!(
            pool.run(vec![('a', quick(2)), ('b', quick(3))], LONG),
            [('a', Outcome::Overdue), ('b', Outcome::InTime(3))]
        );
    }

    #[test]
    fn a_late_answer_serves_the_next_round() {
        let pool = Pool::new();
        let slow = hang(&pool, 'a');
        // A second round passes, so the call is slow however late its thread has started.
        let _other = hang(&pool, 'b');
        slow.send(7).unwrap();
        wait_until(&pool, 'a', |call| call.running == 0);

        let (_slow_again, job) = held();
        assert_eq!(pool.run(vec![('a', job)], SHORT), [('a', Outcome::Late(7))]);
    }

    #[test]
    fn a_hung_call_is_made_again_and_the_newer_answer_stands() {
        let pool = Pool::new();
        let hung = hang(&pool, 'a');
        pool.0.lock().call('a').unanswered_since = Some(Instant::now() - RETRY_DELAYS[0]);
        pool.run(vec![('a', quick(2))], LONG);
        wait_until(&pool, 'a', |call| call.unanswered_since.is_none());
        assert_eq!(
            pool.run(vec![('a', quick(3))], LONG),
            [('a', Outcome::InTime(3))]
        );

        drop(hung);
        wait_until(&pool, 'a', |call| call.running == 0);
        assert_eq!(pool.0.lock().call('a').answer.as_ref().unwrap().value, 3);
    }

    #[test]
    fn a_call_that_always_hangs_costs_three_threads() {
        let now = Instant::now();
        let due = [1, 2, 3].map(|running| {
            let call = Call::<u32> {
                running,
                unanswered_since: Some(now),
                answer: None,
            };
            [1, 10, 86_400].map(|seconds| call.is_retry_due(now + Duration::from_secs(seconds)))
        });
        assert_eq!(due, [[false, true, true], [false, false, true], [false; 3]]);
    }
}
