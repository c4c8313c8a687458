//! The agent's neighbours over time. The asking is done on a thread of its own, so that a silent
//! switch holds up no poll.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use devagent_catalog::{Inventory, Root};

use crate::config::keys::Config;
use crate::machine::neighbours::query::{self, Answer, Link};

/// lldpd is asked again once in this many polls. By default that is how often switches speak.
const POLLS_PER_REPEAT: u32 = 10;
/// A starting agent waits this long, so that its first inventory has the neighbours.
const FIRST_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct NeighbourWatch {
    links: Links,
    /// Only one round of asking runs at a time.
    pending: Option<Receiver<Vec<(Link, Answer)>>>,
    last_repeat: Option<Instant>,
}

/// The links that are up, and what is known of each.
#[derive(Default)]
struct Links(HashMap<Link, State>);

#[derive(Default)]
struct State {
    was_asked: bool,
    answer: Answer,
}

impl NeighbourWatch {
    /// Follows the links of a reading. Returns whether what is known of them has changed.
    pub fn update(&mut self, root: &Root, config: &Config, reading: &Inventory) -> bool {
        let wait = match self.last_repeat {
            Some(_) => Duration::ZERO,
            None => FIRST_WAIT,
        };
        let mut has_changed = self.links.follow(query::links(root, config, reading));
        has_changed |= self.collect(Duration::ZERO);

        if self.pending.is_none() {
            let interval = config.health.poll.0 * POLLS_PER_REPEAT;
            let repeats = self
                .last_repeat
                .is_none_or(|last| last.elapsed() >= interval);
            if repeats {
                self.last_repeat = Some(Instant::now());
            }
            let due = self.links.take_due(repeats);
            self.start(root, due);
            has_changed |= self.collect(wait);
        }
        has_changed
    }

    /// Adds what is known to a copy of the reading.
    pub fn apply(&self, inventory: &mut Inventory) {
        let mut links = Vec::from_iter(&self.links.0);
        links.sort_by_key(|(link, _)| link.port);
        for (link, state) in links {
            state.answer.apply(link, inventory);
        }
    }

    fn start(&mut self, root: &Root, links: Vec<Link>) {
        if links.is_empty() {
            return;
        }

        let (sender, receiver) = mpsc::channel();
        let root = root.clone();
        match thread::Builder::new().spawn(move || sender.send(query::ask(&root, links))) {
            Ok(_) => self.pending = Some(receiver),
            Err(error) => tracing::warn!("cannot start a thread to find the switches: {error}"),
        }
    }

    fn collect(&mut self, wait: Duration) -> bool {
        let Some(pending) = &self.pending else {
            return false;
        };
        let answers = match pending.recv_timeout(wait) {
            Ok(answers) => answers,
            Err(RecvTimeoutError::Timeout) => return false,
            Err(RecvTimeoutError::Disconnected) => Vec::new(),
        };
        self.pending = None;
        self.links.accept(answers)
    }
}

impl Links {
    /// Returns whether a link has gone.
    fn follow(&mut self, current: Vec<Link>) -> bool {
        let mut earlier = std::mem::take(&mut self.0);
        for link in current {
            let state = earlier.remove(&link).unwrap_or_default();
            self.0.insert(link, state);
        }
        !earlier.is_empty()
    }

    /// The new links and, if it `repeats`, those that can be asked about without a packet.
    fn take_due(&mut self, repeats: bool) -> Vec<Link> {
        let mut due = Vec::new();
        for (link, state) in &mut self.0 {
            if !state.was_asked || (repeats && !state.answer.is_final) {
                state.was_asked = true;
                due.push(link.clone());
            }
        }
        due
    }

    /// An answer is dropped if its link has gone down since the question. Returns whether any is
    /// new.
    fn accept(&mut self, answers: Vec<(Link, Answer)>) -> bool {
        let mut has_changed = false;
        for (link, answer) in answers {
            if let Some(state) = self.0.get_mut(&link)
                && state.was_asked
                && state.answer != answer
            {
                state.answer = answer;
                has_changed = true;
            }
        }
        has_changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;
    use crate::machine::neighbours::query::Source;

    fn link() -> Vec<Link> {
        vec![Link {
            device: inventory_of("h100").devices[8].id.clone(),
            port: 1,
            source: Source::Switch {
                nic: "mlx5_0".to_owned(),
                flaps: 0,
            },
        }]
    }

    fn answer(is_final: bool) -> Vec<(Link, Answer)> {
        let answer = Answer {
            is_final,
            ..Answer::default()
        };
        vec![(link().remove(0), answer)]
    }

    #[test]
    fn a_switch_gets_one_query_for_each_time_that_the_link_comes_up() {
        let mut links = Links::default();
        links.follow(link());
        assert_eq!(links.take_due(false), link());

        links.accept(answer(false));
        assert_eq!(links.take_due(false), []);
        assert_eq!(links.take_due(true), link());

        links.accept(answer(true));
        links.follow(link());
        assert_eq!(links.take_due(true), []);

        assert!(links.follow(Vec::new()));
        links.follow(link());
        assert_eq!(links.take_due(false), link());
    }

    #[test]
    fn an_answer_from_before_a_flap_is_dropped() {
        let mut links = Links::default();
        links.follow(link());
        links.take_due(false);
        links.follow(Vec::new());
        links.follow(link());

        assert!(!links.accept(answer(true)));
        assert_eq!(links.take_due(false), link());
    }
}
