//! The ledger's rules, with a made-up clock and made-up processes.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use devagent_catalog::{Inventory, Owner, Vendor};
use itertools::Itertools;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::base::failure::Code;
use crate::base::process::Process;
use crate::base::testing::{inventory_of, seeded};
use crate::base::time::Moment;
use crate::config::leases::LeasePolicy;
use crate::leases::ledger::adopt::{Adopted, Adoption, Occasion, ProcessFacts};
use crate::leases::ledger::change::Change;
use crate::leases::ledger::decide::{LEASES_PER_USER, MOST_NESTING};
use crate::leases::ledger::job::Job;
use crate::leases::ledger::lease::{Heir, Hold, Lease, Sharing};
use crate::leases::ledger::request::{Caller, Decision, RequestContext};
use crate::leases::ledger::state::Ledger;
use crate::occupancy::sightings::Sightings;
use crate::protocol::events::Event;
use crate::protocol::history::EndCause;
use crate::protocol::leases::LeaseRequest;
use crate::protocol::limits::FOREVER;

/// A ledger for the eight GPUs of a demo machine.
struct Bench {
    ledger: Ledger,
    inventory: Inventory,
    seconds: u64,
    dead: Vec<u32>,
    heir: Option<Heir>,
    uid: u32,
    policy: LeasePolicy,
    sightings: Sightings,
    ids: Cell<u32>,
}

fn causes(events: Vec<Event>) -> Vec<String> {
    let cause = |event| match event {
        Event::LeaseEnded(lease, cause) => format!("{} {cause}", lease.holder.id),
        other => panic!("{other:?}"),
    };
    events.into_iter().map(cause).collect()
}

impl Bench {
    fn new() -> Self {
        Self::on(inventory_of("h100"))
    }

    fn on(inventory: Inventory) -> Self {
        Self {
            ledger: Ledger::default(),
            inventory,
            seconds: 0,
            dead: Vec::new(),
            heir: None,
            uid: 1000,
            policy: LeasePolicy::default(),
            sightings: Sightings::default(),
            ids: Cell::new(0),
        }
    }

    /// `body` is as for `POST /v1/leases`. Leases are called 1, 2 and so on.
    fn decide(&self, body: Value) -> Result<Decision, Code> {
        self.ask(body, None, |context| self.ledger.decide(context)).map_err(|refused| refused.failure.code)
    }

    /// Queues a request that is busy.
    fn wait(&mut self, ticket: &str, body: Value) {
        let mut ledger = std::mem::take(&mut self.ledger);
        self.ask(body, Some(ticket), |context| {
            let refused = ledger.decide(context).err().unwrap();
            assert_eq!(refused.failure.code, Code::Busy);
            drop(ledger.enqueue(context, ticket, None, &refused));
        });
        self.ledger = ledger;
    }

    fn end(&mut self, id: &str) -> Vec<String> {
        causes(self.ledger.end(id, EndCause::Released).events)
    }

    fn reboot(&mut self) -> Vec<String> {
        causes(std::mem::take(&mut self.ledger).end_by_reboot())
    }

    fn ask<T>(&self, body: Value, ticket: Option<&str>, work: impl FnOnce(&RequestContext<'_>) -> T) -> T {
        let body: LeaseRequest = serde_json::from_value(body).unwrap();
        let new_id = || {
            self.ids.set(self.ids.get() + 1);
            self.ids.get().to_string()
        };
        let caller = Caller {
            uid: self.uid,
            pid: None,
            process: body.pid.map(Process::made_up),
            command: None,
            job: Job::new(body.job.clone(), self.uid, true),
            viewer: crate::protocol::privacy::Viewer::Everything,
        };
        let context = RequestContext {
            inventory: &self.inventory,
            occupancy: &self.sightings.occupancy(&self.inventory, None),
            policy: &self.policy,
            request: &body,
            caller: &caller,
            newest_pid: None,
            sharing: Sharing::of(&body),
            ttl: body.ttl_seconds.map(Duration::from_secs_f64),
            ticket,
            now: Moment::at(self.seconds),
            new_id: &new_id,
            is_running: &|_| true,
            user_name: &|_| None,
        };
        work(&context)
    }

    /// The names of the devices that are granted.
    fn take(&mut self, body: Value) -> Result<String, Code> {
        let decision = self.decide(body)?;
        self.ledger.changes_for(&decision, None).into_iter().for_each(|change| self.ledger.apply(change));
        Ok(Hold::resolve(&decision.lease.holds, &self.inventory).iter().map(|held| &held.device.name).join(" "))
    }

    fn reap(&mut self) -> Vec<String> {
        let exited = self.dead.iter().copied().map(Process::made_up).collect_vec();
        causes(self.ledger.reap(Moment::at(self.seconds), &exited, &|_| self.heir).events)
    }

    /// Takes over all that is in another user's ledger. Returns the names of the devices that its leases lose.
    fn adopt(&mut self, other: &Self, occasion: Occasion) -> String {
        let adoption = Adoption {
            uid: other.uid,
            inventory: &self.inventory,
            occupancy: &self.sightings.occupancy(&self.inventory, None),
            owners: &self.sightings.owners,
            policy: &self.policy,
            now: Moment::at(self.seconds),
            occasion,
        };
        let mut all = Vec::new();
        for transfer in other.ledger.transfers() {
            let transfer = serde_json::from_value(json!(transfer)).unwrap();
            let Adopted { lost, .. } = self.ledger.adopt(&adoption, &transfer, &ProcessFacts::default());
            all.extend(lost);
        }
        all.join(" ")
    }

    /// Another user, whose leases are called 101, 102 and so on.
    fn of_other_user() -> Self {
        Self { uid: 5, ids: Cell::new(100), ..Self::new() }
    }

    fn with_cap(most: u32) -> Self {
        Self {
            policy: LeasePolicy { max_devices_per_user: most.try_into().ok(), ..LeasePolicy::default() },
            ..Self::new()
        }
    }

    fn allowed_users(&self) -> Vec<Vec<u32>> {
        crate::leases::enforcement::allowed_users(&self.ledger, &self.inventory)
            .into_values()
            .map(Vec::from_iter)
            .collect()
    }
}

#[test]
fn every_lease_ends_with_its_cause() {
    let mut bench = Bench::new();
    for mut body in [json!({"ttl_seconds": 10}), json!({"pid": 7}), json!({}), json!({})] {
        body["request"] = json!(["gpu:2"]);
        bench.take(body).unwrap();
    }
    bench.seconds = 9;
    assert_eq!(bench.reap(), [""; 0]);
    bench.seconds = 10;
    bench.dead.push(7);
    assert_eq!(bench.reap(), ["1 expired", "2 process exited"]);
    assert_eq!(bench.end("3"), ["3 released"]);
    assert_eq!(bench.end("3"), [""; 0]);
    assert_eq!(bench.reboot(), ["4 rebooted"]);
}

#[test]
fn a_lease_passes_to_its_container() {
    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu:8"], "pid": 7, "container": true})).unwrap();
    bench.dead.push(7);
    bench.heir = Some(Heir { process: Process::made_up(8), open_by: None });
    assert_eq!(bench.reap(), [""; 0]);
    bench.dead.push(8);
    bench.heir = None;
    assert_eq!(bench.reap(), ["1 process exited"]);
}

#[test]
fn an_ended_parent_keeps_only_what_its_children_hold() {
    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu0-1"]})).unwrap();
    assert_eq!(bench.take(json!({"request": ["gpu:3"], "parent": "1"})), Err(Code::Never));
    assert_eq!(bench.take(json!({"request": ["gpu"], "parent": "1"})).unwrap(), "gpu0");
    assert_eq!(bench.end("1"), ["1 released"]);
    assert_eq!(bench.take(json!({"request": ["gpu0"]})), Err(Code::Busy));
    assert_eq!(bench.take(json!({"request": ["gpu1"]})).unwrap(), "gpu1");
}

#[test]
fn a_gangs_reservations_last_a_minute_or_as_long_as_the_gang() {
    let rank = |rank: u32| json!({"request": ["gpu:4"], "pid": 7, "gang": {"key": "job", "local_rank": rank, "local_size": 2}});
    let mut bench = Bench::new();
    bench.take(rank(0)).unwrap();
    assert_eq!(bench.take(json!({"request": ["gpu"]})), Err(Code::Busy));
    bench.seconds = 60;
    assert_eq!(bench.reap(), ["2 expired"]);

    let mut bench = Bench::new();
    bench.take(rank(1)).unwrap();
    bench.dead.push(7);
    assert_eq!(bench.reap(), ["2 process exited", "1 unclaimed"]);
}

#[test]
fn a_repeated_token_gets_the_same_lease() {
    let mut bench = Bench::new();
    let body = json!({"request": ["gpu:8"], "token": "t"});
    assert_eq!(bench.take(body.clone()), bench.take(body));
    assert_eq!(bench.ledger.leases.iter().count(), 1);
    for other in [
        json!({"request": ["rdma"]}),
        json!({"request": ["gpu:8"], "within": []}),
        json!({"request": ["gpu:8"], "pid": 7}),
    ] {
        let mut body = other;
        body["token"] = json!("t");
        assert_eq!(bench.take(body), Err(Code::Usage));
    }
}

#[test]
fn at_the_limit_only_another_jobs_unbound_lease_makes_room() {
    let mut bench = Bench::new();
    bench.take(json!({"request": ["rdma"], "job": "pbs:1"})).unwrap();
    let first = Lease::clone(bench.ledger.live("1").unwrap());
    for number in 1..LEASES_PER_USER {
        bench.ledger.apply(Change::lease(Lease { id: format!("old{number}"), ..first.clone() }));
    }
    assert_eq!(bench.take(json!({"request": ["rdma"], "job": "pbs:1"})), Err(Code::Limit));
    let decision = bench.decide(json!({"request": ["rdma"], "job": "pbs:2"})).unwrap();
    assert_eq!(decision.evicts, ["1"]);
}

#[test]
fn what_a_newer_release_holds_is_not_granted() {
    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu0"], "shared": true})).unwrap();
    let newer = json!(bench.ledger.live("1"))
        .to_string()
        .replace(r#""held""#, r#""parked""#)
        .replace(r#"{"shared":null}"#, r#""timed""#);
    bench.ledger.apply(Change::lease(serde_json::from_str(&newer).unwrap()));
    bench.inventory.devices[2].vendor = Some(Vendor::Unrecognised);
    let answers = ["gpu0", "gpu2"].map(|name| bench.take(json!({"request": [name], "shared": true})));
    assert_eq!(answers, [Err(Code::Busy), Err(Code::Never)]);
}

#[test]
fn no_device_is_granted_twice_and_every_lease_ends_once() {
    let inventory = inventory_of("h100");
    let step = (0..5_u8, 1..4_u32, 1..5_u32, prop::option::of(1..4_u32));
    proptest!(seeded(), |(steps in prop::collection::vec(step, 1..24))| {
        let mut bench = Bench::on(inventory.clone());
        let mut made = BTreeSet::new();
        let mut ended = Vec::new();
        for (action, count, number, cap) in steps {
            let request = [format!("gpu:{count}")];
            // A refusal is as good an outcome as a grant.
            let _ = match action {
                0 => bench.take(json!({"request": request, "pid": number, "shared": cap})),
                1 => bench.take(json!({"request": request, "ttl_seconds": number, "shared": cap})),
                2 => bench.take(json!({"request": request, "parent": number.to_string()})),
                3 => {
                    ended.extend(bench.end(&number.to_string()));
                    continue;
                }
                _ => {
                    bench.seconds += 1;
                    bench.dead.push(number);
                    ended.extend(bench.reap());
                    continue;
                }
            };
            made.extend(bench.ledger.current().map(|lease| lease.id.clone()));
            for device in &bench.inventory.devices {
                let holders = bench.ledger.leases.iter().filter(|lease| lease.hold_on(&device.id).is_some());
                for siblings in holders.into_group_map_by(|lease| &lease.parent).values() {
                    let fits = |lease: &&Arc<Lease>| lease.sharing.is_shared() && siblings.len() <= lease.sharing.cap() as usize;
                    prop_assert!(siblings.len() == 1 || siblings.iter().all(fits), "{:?}", siblings);
                }
            }
        }
        for id in &made {
            ended.extend(bench.end(id));
        }
        prop_assert!(bench.ledger.leases.is_bare(), "{:?}", bench.ledger);
        let ended = ended.iter().filter_map(|line| line.split(' ').next()).sorted().collect_vec();
        prop_assert_eq!(ended, made.iter().collect_vec());
    });
}

#[test]
fn leases_nest_only_so_deep() {
    let mut bench = Bench::new();
    for parent in 0..MOST_NESTING {
        bench.take(json!({"request": ["gpu0"], "parent": parent.to_string()})).unwrap();
    }
    assert_eq!(bench.take(json!({"request": ["gpu0"], "parent": MOST_NESTING.to_string()})), Err(Code::Limit));
    assert_eq!(bench.take(json!({"join": MOST_NESTING.to_string()})), Err(Code::Limit));
}

#[test]
fn a_waiter_behind_its_own_jobs_lease_holds_up_only_that_job() {
    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu0"], "job": "pbs:1"})).unwrap();
    bench.wait("w", json!({"request": ["gpu0-1"], "job": "pbs:1", "pid": 7}));
    assert_eq!(bench.take(json!({"request": ["gpu1"], "job": "pbs:1"})), Err(Code::Busy));
    assert_eq!(bench.take(json!({"request": ["gpu1"], "job": "pbs:2"})).unwrap(), "gpu1");
}

#[test]
fn what_one_slurm_job_claims_keeps_nothing_from_another() {
    let mut bench = Bench::new();
    bench.inventory.devices.iter_mut().for_each(|device| device.policy.owner = Owner::Slurm);
    let all = bench.inventory.devices.iter().map(|device| device.id.clone()).collect_vec();
    let of = |job: &str| json!({"request": ["gpu:8"], "job": job, "within": all, "pid": 7});
    bench.take(of("slurm:1")).unwrap();
    bench.wait("w", of("slurm:1"));
    bench.take(of("slurm:2")).unwrap();
    assert_eq!(bench.take(of("pbs:2")), Err(Code::Never));
}

#[test]
fn a_waiter_keeps_its_place_over_a_restart_but_not_for_ever() {
    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu0"]})).unwrap();
    ["first", "second", "third"].into_iter().for_each(|ticket| bench.wait(ticket, json!({"request": ["gpu:8"]})));
    drop(bench.ledger.await_waiters(Moment::at(0), &|_| true));
    ["third", "second"].into_iter().for_each(|ticket| bench.wait(ticket, json!({"request": ["gpu:8"]})));
    let order = |bench: &Bench| {
        bench.ledger.queue.from(0).map(|waiter| (waiter.ticket.clone(), bench.ledger.is_stuck(waiter))).collect_vec()
    };
    assert_eq!(json!(order(&bench)), json!([["first", false], ["second", true], ["third", true]]));
    bench.seconds = 10;
    bench.reap();
    assert_eq!(json!(order(&bench)), json!([["second", false], ["third", true]]));
}

#[test]
fn a_users_own_record_is_taken_over_once_and_within_bounds() {
    let mut own = Bench::of_other_user();
    own.take(json!({"request": ["gpu0-1"], "ttl_seconds": 1e18})).unwrap();
    let mut bench = Bench::new();
    bench.inventory.devices[1].policy.owner = Owner::Kubernetes;
    bench.adopt(&own, Occasion::Start);
    let adopted = bench.ledger.live("101").unwrap();
    assert_eq!((adopted.uid, adopted.holds.len(), adopted.deadline), (5, 1, Some(FOREVER)));
    bench.end("101");
    bench.adopt(&own, Occasion::Start);
    assert!(bench.ledger.leases.is_bare());
}

#[test]
fn a_hand_over_makes_no_second_holder_and_opens_nothing() {
    let mut other = Bench::of_other_user();
    other.take(json!({"request": ["gpu0", "gpu2"], "pid": 7})).unwrap();
    other.take(json!({"request": ["gpu1"], "shared": true})).unwrap();
    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu0-1"]})).unwrap();
    assert_eq!(bench.adopt(&other, Occasion::HandOver), "gpu0 gpu1");
    assert_eq!(bench.allowed_users(), [[1000], [1000], [5]]);
    assert!(bench.ledger.knows("102") && bench.ledger.live("102").is_none());

    // The process that was given gpu0 may still be using it.
    bench.end("1");
    assert_eq!(bench.take(json!({"request": ["gpu0"]})), Err(Code::Busy));
    bench.dead.push(7);
    bench.reap();
    assert_eq!(bench.take(json!({"request": ["gpu0-2"]})).unwrap(), "gpu0 gpu1 gpu2");
}

#[test]
fn a_hand_over_keeps_a_gangs_reservations() {
    let rank = |rank: u32| json!({"request": ["gpu:2"], "pid": 7, "gang": {"key": "job", "local_rank": rank, "local_size": 4}});
    let mut other = Bench::of_other_user();
    other.take(rank(2)).unwrap();
    let mut bench = Bench::new();
    bench.adopt(&other, Occasion::HandOver);
    assert_eq!(bench.take(json!({"request": ["gpu"]})), Err(Code::Busy));
    bench.uid = other.uid;
    assert_eq!([0, 1, 3].map(|number| bench.take(rank(number)).unwrap()), ["gpu0 gpu1", "gpu2 gpu3", "gpu6 gpu7"]);
}

#[test]
fn what_a_batch_job_has_left_behind_gives_no_way_onto_anothers_device() {
    let mut bench = Bench::new();
    bench.take(json!({"request": ["gpu0-1"], "job": "pbs:1"})).unwrap();
    assert_eq!(bench.allowed_users(), [[0; 0]; 0]);
    bench.uid = 5;
    bench.take(json!({"request": ["gpu0"]})).unwrap();
    bench.uid = 1000;
    assert_eq!(bench.allowed_users(), [[5]]);
    assert_eq!(bench.take(json!({"join": "1", "job": "pbs:1", "pid": 7})), Err(Code::Busy));
    let child = json!({"request": ["gpu"], "parent": "1", "job": "pbs:1", "pid": 7});
    assert_eq!([bench.take(child.clone()), bench.take(child)], [Ok("gpu1".to_owned()), Err(Code::Busy)]);
}

#[test]
fn a_program_in_the_background_keeps_the_lease_until_its_time_is_up_or_it_has_opened_a_device() {
    let heir = |pid, open_by: Option<u64>| {
        Some(Heir { process: Process::made_up(pid), open_by: open_by.map(Duration::from_secs) })
    };
    for (later, ends) in [(heir(9, Some(120)), 1), (heir(8, None), 0)] {
        let mut bench = Bench::new();
        bench.take(json!({"request": ["gpu0"], "pid": 7})).unwrap();
        bench.dead.push(7);
        bench.heir = heir(8, Some(60));
        assert_eq!(bench.reap(), [""; 0]);
        bench.seconds = 60;
        bench.heir = later;
        assert_eq!(bench.reap().len(), ends);
        assert_eq!(bench.ledger.next_deadline(), None);
    }
}

#[test]
fn sharers_fit_on_a_capped_users_own_devices() {
    let mut bench = Bench::with_cap(2);
    let body = json!({"request": ["gpu:1"], "shared": 3});
    let granted = (0..6).map(|_| bench.take(body.clone()).unwrap()).counts();
    assert_eq!(granted.into_values().collect_vec(), [3, 3]);
    assert_eq!(bench.take(body), Err(Code::Busy));
    assert_eq!(bench.take(json!({"request": ["gpu:3"], "shared": true})), Err(Code::Never));

    let gang = json!({"request": ["gpu:1"], "shared": 3, "gang": {"key": "job", "local_rank": 0, "local_size": 6}});
    assert!(Bench::with_cap(2).take(gang).is_ok());
    let count = json!({"request": ["gpu:1"], "memory_bytes": 10_u64 << 30, "dry_run": true, "count_fits": true});
    assert_eq!(Bench::with_cap(2).decide(count).unwrap().fits, Some(14));
}

#[test]
fn a_capped_waiter_keeps_nothing_from_others_and_a_finished_job_uses_up_nothing() {
    let mut bench = Bench::with_cap(4);
    bench.take(json!({"request": ["gpu:4"], "job": "pbs:1"})).unwrap();
    bench.take(json!({"request": ["gpu:4"], "job": "pbs:2", "pid": 7})).unwrap();
    bench.uid = 5;
    bench.take(json!({"request": ["gpu:1"]})).unwrap();
    bench.uid = 1000;
    bench.wait("w", json!({"request": ["gpu:4"]}));
    bench.uid = 6;
    assert!(bench.take(json!({"request": ["gpu:3"]})).is_ok());
}

#[test]
fn a_size_counts_against_the_device_through_leases_that_have_none() {
    let sized =
        |gib: u64, parent: Option<&str>| json!({"request": ["gpu0"], "memory_bytes": gib << 30, "parent": parent});
    let mut bench = Bench::new();
    bench.take(sized(40, None)).unwrap();
    bench.take(json!({"request": ["gpu0"], "shared": true})).unwrap();
    bench.take(sized(30, Some("2"))).unwrap();
    assert_eq!([bench.take(sized(30, Some("2"))), bench.take(sized(30, None))], [Err(Code::Busy), Err(Code::Busy)]);
    bench.take(json!({"request": ["gpu0"], "shared": true, "parent": "1"})).unwrap();
    assert_eq!(bench.take(sized(41, Some("4"))), Err(Code::Never));
    bench.take(sized(40, Some("4"))).unwrap();
    assert_eq!(bench.take(sized(1, Some("1"))), Err(Code::Busy));
}
