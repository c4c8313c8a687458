//! That each second of a device is counted once, and for the right holder.

use devagent_catalog::DeviceId;

use super::*;
use crate::protocol::job_report::JobPart;
use crate::protocol::usage::ProcessWork;

struct Bench {
    chronicle: Chronicle,
    parts: Vec<JobPart>,
}

fn gpu0() -> DeviceId {
    lease("", 0).devices.remove(0)
}

fn inside(parent: &str, id: &str, since: u64) -> LeaseFacts {
    LeaseFacts {
        parent: Some(parent.to_owned()),
        ..lease(id, since)
    }
}

fn in_job(id: &str, since: u64) -> LeaseFacts {
    let mut lease = lease(id, since);
    lease.holder.job = Some("7".to_owned());
    lease.scheduler = Some("slurm".to_owned());
    lease
}

/// A node on which the job 7 has had gpu0 since this time.
fn job_since(seconds: u64) -> Event {
    let mut inventory = inventory_of("h100");
    let mut job = Holder::new(HolderKind::Job, "7".to_owned());
    job.since = Some(Moment::at(seconds).time);
    inventory.devices[0].occupancy.holders.push(job);
    published(&inventory)
}

impl Bench {
    fn new() -> Self {
        Self {
            chronicle: started_with_no_leases(),
            parts: Vec::new(),
        }
    }

    fn at(&mut self, seconds: u64, event: Event) {
        let records = self.chronicle.on_event(event, Moment::at(seconds));
        self.parts.extend(
            records
                .into_iter()
                .filter_map(|record| record.part?.without_nested()),
        );
    }

    fn end(&mut self, seconds: u64, lease: LeaseFacts) {
        self.at(seconds, Event::LeaseEnded(lease, EndCause::Released));
    }

    /// A round of 10 s in which gpu0 draws 100 W. Each process is given as its lease and its load.
    fn round(&mut self, seconds: u64, busy: f64, processes: &[(&str, Option<f64>)]) {
        let processes = processes.iter().map(|&(holder, busy)| ProcessWork {
            holder: holder.to_owned(),
            busy,
            memory_bytes: Some(30),
        });
        let work = Work {
            busy: Some(busy),
            is_idle: Some(busy == 0.0),
            memory_bytes: Some(100),
            joules: Some(1000.0),
            processes: processes.collect(),
            ..Work::default()
        };
        let interval = Interval {
            seconds: 10.0,
            period: Duration::from_secs(10),
            idle_after: None,
            devices: [(gpu0(), work)].into(),
        };
        self.at(seconds, Event::Sampled(interval));
    }

    /// Each finished part, as `JOB busy/idle/unknown joules`.
    fn sums(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for part in &self.parts {
            let sums = part.devices[0].sums;
            let joules = sums.energy_joules.unwrap_or(0.0);
            lines.push(format!(
                "{} {}/{}/{} {joules}",
                part.job, sums.busy_seconds, sums.idle_seconds, sums.unknown_seconds
            ));
        }
        lines
    }
}

#[test]
fn sharers_that_come_and_go_between_rounds_split_each_second() {
    let mut bench = Bench::new();
    bench.at(0, Event::LeaseBegan(lease("a", 0)));
    bench.at(4, Event::LeaseBegan(lease("b", 4)));
    bench.round(10, 1.0, &[]);
    bench.end(12, lease("a", 0));
    bench.round(20, 1.0, &[]);
    bench.end(20, lease("b", 4));
    assert_eq!(bench.sums(), ["a 8/0/0 800", "b 12/0/0 1200"]);
}

#[test]
fn sharers_split_the_work_by_their_own_processes() {
    let by_load = [("a", Some(0.3)), ("inner", Some(0.1))];
    for (busy, processes, expected, peak_of_b) in [
        (0.4, &[][..], ["a 2/3/0 500", "b 2/3/0 500"], 50),
        (0.4, &[("a", None)], ["a 4/1/0 1000", "b 0/5/0 0"], 0),
        (0.9, &[("a", None)], ["a 9/0/0 1000", "b 0/1/0 0"], 0),
        (0.4, &by_load, ["a 3/2/0 750", "b 1/4/0 250"], 30),
    ] {
        let mut bench = Bench::new();
        for lease in [lease("a", 0), lease("b", 0), inside("b", "inner", 0)] {
            bench.at(0, Event::LeaseBegan(lease));
        }
        bench.round(0, busy, processes);
        bench.round(10, busy, processes);
        for lease in [inside("b", "inner", 0), lease("a", 0), lease("b", 0)] {
            bench.end(10, lease);
        }

        assert_eq!(bench.sums(), expected);
        assert_eq!(bench.parts[1].devices[0].peak_memory_bytes, Some(peak_of_b));
    }
}

#[test]
fn a_lease_inside_a_lease_counts_only_once_it_has_outlasted_that() {
    let mut bench = Bench::new();
    for lease in [lease("a", 0), inside("a", "b", 0), inside("b", "c", 0)] {
        bench.at(0, Event::LeaseBegan(lease));
    }
    bench.round(10, 1.0, &[]);
    bench.end(11, inside("a", "b", 0));
    bench.end(14, lease("a", 0));
    bench.round(20, 1.0, &[]);
    bench.end(20, inside("b", "c", 0));
    assert_eq!(bench.sums(), ["a 14/0/0 1400", "c 6/0/0 600"]);
}

#[test]
fn a_job_that_is_found_after_its_leases_counts_their_time_once() {
    let mut bench = Bench::new();
    bench.at(0, Event::LeaseBegan(in_job("a", 0)));
    bench.end(2, in_job("a", 0));
    bench.at(3, Event::LeaseBegan(in_job("b", 3)));
    bench.at(4, job_since(0));
    bench.round(10, 0.5, &[]);
    bench.end(10, in_job("b", 3));
    bench.at(10, published(&inventory_of("h100")));
    assert_eq!(bench.sums(), ["7 0/0/2 0", "7 4/4/0 800"]);
}

#[test]
fn the_time_that_the_agent_was_down_or_stopped_is_unknown() {
    let mut bench = Bench::new();
    bench.at(0, Event::LeaseBegan(lease("a", 0)));
    bench.round(10, 0.0, &[]);
    bench.chronicle.settle(Moment::at(15));

    (bench.chronicle, _) = restarted(&bench.chronicle, "boot", 100);
    bench
        .chronicle
        .align_leases(vec![lease("a", 0)], Moment::at(100));
    bench.round(110, 1.0, &[]);
    bench.round(500, 1.0, &[]);
    bench.end(500, lease("a", 0));
    assert_eq!(bench.sums(), ["a 23/15/462 3800"]);

    let part = &bench.parts[0];
    let early = part.sums_between(&part.devices[0], None, Some(Moment::at(96).time));
    assert_eq!((early.busy_seconds, early.held_seconds()), (0.0, 96.0));
}

#[test]
fn a_closed_job_is_not_opened_by_an_old_inventory_but_by_its_next_run() {
    let mut chronicle = started();
    chronicle.on_event(job_since(0), Moment::at(1));
    assert!(chronicle.close_job(7, Moment::at(9)).is_some());
    assert!(chronicle.close_job(7, Moment::at(9)).is_none());

    assert_eq!(chronicle.on_event(job_since(0), Moment::at(10)), []);
    assert_eq!(
        describe_holds(&chronicle.on_event(job_since(20), Moment::at(21))),
        "7 held"
    );
}

#[test]
fn the_totals_that_an_earlier_release_has_saved_go_on() {
    let saved = json!({"boot": "boot", "holds": {"lease a": {
        "holder": lease("a", 0).holder, "devices": [gpu0()], "seen": "1970-01-01T00:00:50Z",
        "watched_seconds": 40.0, "busy_seconds": 30.0, "peak_memory_bytes": 7, "energy_joules": 900.0
    }}});
    let saved = serde_json::from_value(saved).unwrap();

    let mut bench = Bench::new();
    (bench.chronicle, _) = Chronicle::new(saved, "boot".to_owned(), Moment::at(60));
    bench
        .chronicle
        .align_leases(vec![lease("a", 0)], Moment::at(60));
    bench.end(60, lease("a", 0));
    assert_eq!(bench.sums(), ["a 30/10/20 900"]);
}
