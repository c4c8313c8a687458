//! Whose turn it is.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, SystemTime};

use itertools::Itertools;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::base::testing::{inventory_of, seeded};
use crate::leases::ledger::queue::MAX_PASSES;
use crate::leases::ledger::tests::bench::Bench;

/// A queue that is served as the agent serves it. A ticket is a user's letter and a number.
struct Line {
    bench: Bench,
    requests: HashMap<String, Value>,
    /// The tickets in the order in which they were served.
    served: Vec<String>,
    /// The leases that are still held, the oldest first.
    running: VecDeque<String>,
}

impl Line {
    fn on(bench: Bench) -> Self {
        Self {
            bench,
            requests: HashMap::new(),
            served: Vec::new(),
            running: VecDeque::new(),
        }
    }

    /// Takes a lease that never ends.
    fn hold(&mut self, user: char, terms: &str) {
        self.bench.uid = user.into();
        self.bench.take(json!({"request": [terms]})).unwrap();
    }

    fn ask(&mut self, ticket: &str, terms: &str) {
        self.requests
            .insert(ticket.to_owned(), json!({"request": [terms]}));
        self.try_once(ticket);
        self.serve();
    }

    fn try_once(&mut self, ticket: &str) -> bool {
        let uid = ticket.as_bytes()[0].into();
        let request = self.requests[ticket].clone();
        let Some(lease) = self.bench.try_waiting(uid, ticket, request) else {
            return false;
        };
        self.served.push(ticket.to_owned());
        self.running.push_back(lease);
        true
    }

    fn serve(&mut self) {
        loop {
            let ledger = &self.bench.ledger;
            let worth_trying = ledger.queue.from(0).filter(|one| !ledger.is_stuck(one));
            let tickets = worth_trying.map(|one| one.ticket.clone()).collect_vec();
            if !tickets.iter().any(|ticket| self.try_once(ticket)) {
                return;
            }
        }
    }

    fn end(&mut self, index: usize) {
        let lease = self.running.remove(index).unwrap();
        self.bench.end(&lease);
        self.serve();
    }

    fn drain(&mut self) -> String {
        while !self.running.is_empty() {
            self.end(0);
        }
        self.served.join(" ")
    }
}

#[test]
fn a_second_users_request_goes_before_the_rest_of_a_sweep() {
    let mut line = Line::on(Bench::new());
    for number in 0..5 {
        line.ask(&format!("a{number}"), "gpu:4");
    }
    line.ask("b0", "gpu:4");
    line.ask("b1", "gpu:4");

    let waiters = line.bench.ledger.waiters_in_turn();
    let expected = waiters.iter().map(|waiter| &waiter.ticket).join(" ");
    assert_eq!(expected, "b0 b1 a2 a3 a4");
    assert_eq!(line.drain(), "a0 a1 b0 a2 b1 a3 a4");
}

#[test]
fn users_who_hold_as_much_take_turns() {
    let mut line = Line::on(Bench::new());
    for ticket in ["a0", "a1", "a2", "b0", "b1", "c0", "c1"] {
        line.ask(ticket, "gpu0");
    }
    assert_eq!(line.drain(), "a0 b0 c0 a1 b1 c1 a2");
}

#[test]
fn nics_and_children_do_not_count_as_holding_more() {
    let mut line = Line::on(Bench::new());
    line.hold('a', "gpu1 rdma:all");
    let child = json!({"request": ["gpu"], "parent": "1"});
    line.bench.take(child).unwrap();
    line.hold('b', "gpu2-3");

    for ticket in ["c0", "b0", "a0"] {
        line.ask(ticket, "gpu0");
    }
    assert_eq!(line.drain(), "c0 a0 b0");
}

#[test]
fn an_overdue_request_does_not_pass_its_own_users_earlier_one() {
    let mut line = Line::on(Bench::new());
    line.hold('a', "gpu6-7");
    line.ask("c0", "gpu0");
    line.ask("a0", "gpu0");
    line.ask("a1", "gpu0-1");
    for number in 0..=MAX_PASSES {
        line.ask(&format!("b{number}"), "gpu1");
        if line.running.len() > 1 {
            line.end(1);
        }
    }
    assert_eq!(line.drain(), "c0 b0 b1 b2 b3 b4 b5 b6 b7 a0 a1 b8");
}

/// Three users keep asking while one request waits for all the GPUs that its own user has left.
#[test]
fn a_large_request_cannot_starve_and_each_users_requests_keep_their_order() {
    let inventory = inventory_of("h100");
    let step = (0..3_u8, 1..4_u32, 0..8_usize);
    proptest!(seeded(), |(held in 0..4_u32, steps in prop::collection::vec(step, 24))| {
        let mut line = Line::on(Bench::on(inventory.clone()));
        for _ in 0..held {
            line.hold('z', "gpu");
        }
        line.ask("a0", "gpu:2");
        line.ask("z0", &format!("gpu:{}", 8 - held));

        // A lease ends only once the next request is there to take its place.
        for (number, (user, count, victim)) in (1..).zip(steps) {
            line.ask(&format!("{}{number}", char::from(b'a' + user)), &format!("gpu:{count}"));
            prop_assert!(!line.running.is_empty(), "nobody runs, and some wait");
            line.end(victim % line.running.len());
        }
        line.drain();

        prop_assert_eq!(line.served.len(), 26);
        let large = line.served.iter().position(|ticket| ticket == "z0").unwrap();
        prop_assert!(large <= 1 + MAX_PASSES as usize, "{:?}", line.served);
        for tickets in line.served.iter().into_group_map_by(|ticket| &ticket[..1]).values() {
            prop_assert!(tickets.is_sorted_by_key(|ticket| ticket[1..].parse::<u32>().unwrap()));
        }
    });
}

#[test]
fn of_two_users_with_no_agent_exactly_one_gives_way() {
    let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    let now = SystemTime::now() + Duration::from_secs(1000);
    let waiting_user = |uid: u32, held: &str, turns: &[SystemTime]| {
        let mut bench = Bench::new();
        bench.uid = 0;
        bench.take(json!({"request": ["gpu0"]})).unwrap();
        bench.uid = uid;
        bench.take(json!({"request": [held]})).unwrap();
        bench.try_waiting(uid, "w", json!({"request": ["gpu0"]}));
        for turn in turns {
            bench.ledger.standing = bench.ledger.standing.clone().with_turn_at(*turn);
        }
        bench.ledger.present_standing(uid)
    };

    for (held, turns, second_goes_first) in [
        (["gpu1-2", "gpu3"], [vec![], vec![at(9)]], true),
        (["gpu1", "gpu3"], [vec![at(9)], vec![at(8)]], true),
        (["gpu1", "gpu3"], [vec![at(8)], vec![at(9)]], false),
        (["gpu1-2", "gpu3"], [vec![], vec![now; 8]], false),
    ] {
        let first = waiting_user(1, held[0], &turns[0]);
        let second = waiting_user(2, held[1], &turns[1]);
        let by_first = first.devices_to_yield(1, &[(2, second.clone())], now);
        let by_second = second.devices_to_yield(2, &[(1, first)], now);
        assert_eq!(
            by_second.is_empty(),
            second_goes_first,
            "{held:?} {turns:?}"
        );
        assert_ne!(by_first.is_empty(), by_second.is_empty());
    }
}
