//! A ledger, with all that it must be handed.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::time::Duration;

use devagent_catalog::Inventory;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::base::failure::Code;
use crate::base::process::Process;
use crate::base::testing::inventory_of;
use crate::base::time::Moment;
use crate::config::leases::LeasePolicy;
use crate::leases::enforcement;
use crate::leases::ledger::adopt::{Adoption, Occasion, ProcessFacts};
use crate::leases::ledger::job::Job;
use crate::leases::ledger::lease::{Heir, Hold, Sharing};
use crate::leases::ledger::request::{Caller, Decision, RequestContext};
use crate::leases::ledger::state::Ledger;
use crate::occupancy::sightings::Sightings;
use crate::protocol::events::Event;
use crate::protocol::history::EndCause;
use crate::protocol::leases::LeaseRequest;
use crate::protocol::privacy::Viewer;

/// Requests are given as the JSON of `POST /v1/leases`. Leases get the ids 1, 2 and so on.
pub struct Bench {
    pub ledger: Ledger,
    pub inventory: Inventory,
    /// The uptime.
    pub seconds: u64,
    /// The pids of the processes that have exited.
    pub dead: Vec<u32>,
    /// The heir of any lease that needs one.
    pub heir: Option<Heir>,
    /// The user who makes the requests.
    pub uid: u32,
    policy: LeasePolicy,
    sightings: Sightings,
    last_id: Cell<u32>,
}

impl Bench {
    /// A bench for a demo machine with eight GPUs.
    pub fn new() -> Self {
        Self::on(inventory_of("h100"))
    }

    pub fn on(inventory: Inventory) -> Self {
        Self {
            ledger: Ledger::default(),
            inventory,
            seconds: 0,
            dead: Vec::new(),
            heir: None,
            uid: 1000,
            policy: LeasePolicy::default(),
            sightings: Sightings::default(),
            last_id: Cell::new(0),
        }
    }

    /// Another user's bench, whose leases get the ids 101, 102 and so on.
    pub fn of_other_user() -> Self {
        Self {
            uid: 5,
            last_id: Cell::new(100),
            ..Self::new()
        }
    }

    pub fn with_cap(max_devices: u32) -> Self {
        let mut bench = Self::new();
        bench.policy.max_devices_per_user = NonZeroU32::new(max_devices);
        bench
    }

    pub fn decide(&self, request: Value) -> Result<Decision, Code> {
        let answer = self.with_context(request, None, |context| self.ledger.decide(context));
        answer.map_err(|refused| refused.failure.code)
    }

    /// Takes a lease, and returns the names of its devices.
    pub fn take(&mut self, request: Value) -> Result<String, Code> {
        let decision = self.decide(request)?;
        for change in self.ledger.changes_for(&decision, None) {
            self.ledger.apply(change);
        }
        let held = Hold::resolve(&decision.lease.holds, &self.inventory);
        Ok(held.iter().map(|held| &held.device.name).join(" "))
    }

    /// Queues a request, which must be refused as busy.
    pub fn wait(&mut self, ticket: &str, request: Value) {
        let mut ledger = std::mem::take(&mut self.ledger);
        self.with_context(request, Some(ticket), |context| {
            let refused = ledger.decide(context).err().unwrap();
            assert_eq!(refused.failure.code, Code::Busy);
            drop(ledger.enqueue(context, ticket, None, &refused));
        });
        self.ledger = ledger;
    }

    /// Tries a request that may wait. Returns its lease, or queues it and returns `None`.
    pub fn try_waiting(&mut self, uid: u32, ticket: &str, request: Value) -> Option<String> {
        self.uid = uid;
        let mut ledger = std::mem::take(&mut self.ledger);
        let lease = self.with_context(request, Some(ticket), |context| {
            let decision = match ledger.decide(context) {
                Ok(decision) => decision,
                Err(refused) => {
                    assert_eq!(refused.failure.code, Code::Busy);
                    drop(ledger.enqueue(context, ticket, Some(Process::made_up(uid)), &refused));
                    return None;
                }
            };
            for change in ledger.changes_for(&decision, Some(ticket)) {
                ledger.apply(change);
            }
            Some(decision.lease.id)
        });
        self.ledger = ledger;
        lease
    }

    pub fn end(&mut self, id: &str) -> Vec<String> {
        describe_ends(self.ledger.end(id, EndCause::Released).events)
    }

    pub fn reap(&mut self) -> Vec<String> {
        let exited = self
            .dead
            .iter()
            .copied()
            .map(Process::made_up)
            .collect_vec();
        let outcome = self
            .ledger
            .reap(Moment::at(self.seconds), &exited, &|_| self.heir);
        describe_ends(outcome.events)
    }

    pub fn reboot(&mut self) -> Vec<String> {
        describe_ends(std::mem::take(&mut self.ledger).end_by_reboot())
    }

    /// Takes over all that is in another user's ledger. Returns the names of the devices that its
    /// leases lose.
    pub fn adopt(&mut self, other: &Self, occasion: Occasion) -> String {
        let adoption = Adoption {
            uid: other.uid,
            inventory: &self.inventory,
            occupancy: &self.sightings.occupancy(&self.inventory, None),
            owners: &self.sightings.owners,
            policy: &self.policy,
            now: Moment::at(self.seconds),
            occasion,
        };

        let mut lost = Vec::new();
        for transfer in other.ledger.transfers() {
            let received = serde_json::from_value(json!(transfer)).unwrap();
            let adopted = self
                .ledger
                .adopt(&adoption, &received, &ProcessFacts::default());
            lost.extend(adopted.lost);
        }
        lost.join(" ")
    }

    /// The users who may open each leased device, where leases are enforced.
    pub fn allowed_users(&self) -> Vec<Vec<u32>> {
        let by_device = enforcement::allowed_users(&self.ledger, &self.inventory);
        by_device.into_values().map(Vec::from_iter).collect()
    }

    fn with_context<T>(
        &self,
        request: Value,
        ticket: Option<&str>,
        work: impl FnOnce(&RequestContext<'_>) -> T,
    ) -> T {
        let request: LeaseRequest = serde_json::from_value(request).unwrap();
        let caller = Caller {
            uid: self.uid,
            pid: None,
            process: request.pid.map(Process::made_up),
            command: None,
            job: Job::new(request.job.clone(), self.uid, true),
            viewer: Viewer::Everything,
        };
        work(&RequestContext {
            inventory: &self.inventory,
            occupancy: &self.sightings.occupancy(&self.inventory, None),
            policy: &self.policy,
            request: &request,
            caller: &caller,
            newest_pid: None,
            sharing: Sharing::of(&request),
            ttl: request.ttl_seconds.map(Duration::from_secs_f64),
            ticket,
            now: Moment::at(self.seconds),
            new_id: &|| self.new_id(),
            is_running: &|_| true,
            user_name: &|_| None,
        })
    }

    fn new_id(&self) -> String {
        self.last_id.set(self.last_id.get() + 1);
        self.last_id.get().to_string()
    }
}

/// The request of one rank of a gang.
pub fn gang_rank(term: &str, rank: u32, size: u32) -> Value {
    let gang = json!({"key": "job", "local_rank": rank, "local_size": size});
    json!({"request": [term], "pid": 7, "gang": gang})
}

/// The id and the cause of each lease that has ended, such as `1 expired`.
fn describe_ends(events: Vec<Event>) -> Vec<String> {
    let mut ends = Vec::new();
    for event in events {
        let Event::LeaseEnded(lease, cause) = event else {
            panic!("{event:?}")
        };
        ends.push(format!("{} {cause}", lease.holder.id));
    }
    ends
}
