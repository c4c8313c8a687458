//! Leases that are taken in batch jobs.

use devagent_catalog::{DeviceId, Owner};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::base::failure::Code;
use crate::leases::ledger::change::Change;
use crate::leases::ledger::decide::LEASES_PER_USER;
use crate::leases::ledger::lease::Lease;
use crate::leases::ledger::tests::bench::Bench;

fn all_gpus_in_job(job: &str, within: &[DeviceId]) -> Value {
    json!({"request": ["gpu:8"], "job": job, "within": within, "pid": 7})
}

#[test]
fn at_the_limit_only_another_jobs_unbound_lease_makes_room() {
    let mut bench = Bench::new();
    bench
        .take(json!({"request": ["rdma"], "job": "pbs:1"}))
        .unwrap();
    let first = Lease::clone(bench.ledger.live("1").unwrap());
    for number in 1..LEASES_PER_USER {
        bench.ledger.apply(Change::lease(Lease {
            id: format!("old{number}"),
            ..first.clone()
        }));
    }

    assert_eq!(
        bench.take(json!({"request": ["rdma"], "job": "pbs:1"})),
        Err(Code::Limit)
    );
    let decision = bench
        .decide(json!({"request": ["rdma"], "job": "pbs:2"}))
        .unwrap();
    assert_eq!(decision.evicts, ["1"]);
}

#[test]
fn what_one_slurm_job_claims_keeps_nothing_from_another() {
    let mut bench = Bench::new();
    for device in &mut bench.inventory.devices {
        device.policy.owner = Owner::Slurm;
    }
    let all = bench
        .inventory
        .devices
        .iter()
        .map(|device| device.id.clone())
        .collect_vec();

    bench.take(all_gpus_in_job("slurm:1", &all)).unwrap();
    bench.wait("w", all_gpus_in_job("slurm:1", &all));
    bench.take(all_gpus_in_job("slurm:2", &all)).unwrap();
    assert_eq!(bench.take(all_gpus_in_job("pbs:2", &all)), Err(Code::Never));
}

#[test]
fn what_a_batch_job_has_left_behind_gives_no_way_onto_anothers_device() {
    let mut bench = Bench::new();
    bench
        .take(json!({"request": ["gpu0-1"], "job": "pbs:1"}))
        .unwrap();
    assert_eq!(bench.allowed_users(), [[0; 0]; 0]);

    bench.uid = 5;
    bench.take(json!({"request": ["gpu0"]})).unwrap();
    bench.uid = 1000;
    assert_eq!(bench.allowed_users(), [[5]]);
    assert_eq!(
        bench.take(json!({"join": "1", "job": "pbs:1", "pid": 7})),
        Err(Code::Busy)
    );

    let child = json!({"request": ["gpu"], "parent": "1", "job": "pbs:1", "pid": 7});
    assert_eq!(bench.take(child.clone()).unwrap(), "gpu1");
    assert_eq!(bench.take(child), Err(Code::Busy));
}
