//! The tracker's rules, with a made-up clock.

mod faults;
mod pcie;

use devagent_catalog::{
    Counts, Device, Fabric, Fault, FaultCode, Health, HealthState, Holder, HolderKind, Inventory,
    LostLink, Remedy, Verdict,
};
use itertools::Itertools;
use proptest::prelude::*;
use serde_json::json;

use crate::base::failure::{Code, Result};
use crate::base::testing::{inventory_of, seeded, xid};
use crate::base::time::Moment;
use crate::config::keys::HealthConfig;
use crate::health::fences::{RepairChange, is_untested};
use crate::health::round::Round;
use crate::health::saved::SavedHealth;
use crate::health::tracker::{OperatorAction, Tracker};
use crate::protocol::events::Event;
use crate::protocol::history::Actor;

struct Bench {
    tracker: Tracker,
    /// What a scan would find.
    scan: Inventory,
    published: Inventory,
    config: HealthConfig,
    /// Who uses every device.
    holders: Vec<Holder>,
}

fn broken() -> Health {
    Health::unhealthy("broken", "it is mended")
}

fn blind() -> Health {
    Health::new(HealthState::Unknown, "no answer", "it answers")
}

fn errors(reason: &str, count: u64) -> Health {
    let fault = Fault::new(FaultCode::Ecc, Remedy::Reset, reason, "they are 0");
    Health::faulty(fault.counted(Counts::from([("ecc".to_owned(), count)])))
}

impl Bench {
    fn new(machine: &str) -> Self {
        let scan = inventory_of(machine);
        Self {
            tracker: Tracker::new(SavedHealth::default(), "boot".to_owned()),
            published: scan.clone(),
            scan,
            config: HealthConfig::default(),
            holders: Vec::new(),
        }
    }

    fn observe(&mut self, seconds: u64) -> Vec<Event> {
        self.published = self.scan.clone();
        let round = Round {
            now: Moment::at(seconds),
            config: &self.config,
            is_settling: false,
            holders_of: &|_| self.holders.clone(),
        };
        self.tracker.observe(&mut self.published, round)
    }

    /// The state that is published for the first device, after this reading of it.
    fn read(&mut self, seconds: u64, reading: Health) -> HealthState {
        self.scan.devices[0].set_health(reading);
        self.observe(seconds);
        self.published.devices[0].health().state
    }

    fn apply(&mut self, action: OperatorAction, index: usize) -> Result<()> {
        let device = &self.published.devices[index];
        let reading = self.scan.device(&device.id).map(Device::reading);
        let root = Actor {
            uid: 0,
            user: Some("root".to_owned()),
            login: None,
        };
        self.tracker.apply(
            action,
            &root,
            device,
            &self.published,
            reading.as_ref(),
            Moment::at(0),
        )
    }

    /// Starts anew from the saved state, after `edit` has changed that state's JSON.
    fn restart(&mut self, boot: &str, edit: impl Fn(String) -> String) {
        let text = edit(json!(self.tracker.saved()).to_string());
        self.tracker = Tracker::new(serde_json::from_str(&text).unwrap(), boot.to_owned());
    }

    /// Does what the repair thread does once the fenced cards have passed their tests.
    fn lift_fences(&mut self) {
        let change = RepairChange::Fence(Default::default());
        self.tracker.apply_repair(change, &self.scan, Moment::at(0));
    }

    fn unusable(&mut self) -> String {
        self.observe(0);
        self.published
            .devices
            .iter()
            .filter(|device| !device.usable())
            .map(|device| &device.name)
            .join(" ")
    }
}

#[test]
fn a_device_must_stay_well_and_twice_as_long_after_a_relapse() {
    let mut bench = Bench::new("goya");
    for (fault, well, offered) in [(0, 1, 11), (20, 21, 41), (700, 701, 711)] {
        bench.read(fault, broken());
        bench.read(well, Health::healthy());
        assert_eq!(
            bench.read(offered - 1, Health::healthy()),
            HealthState::Unhealthy
        );
        assert_eq!(bench.read(offered, Health::healthy()), HealthState::Healthy);
    }
}

#[test]
fn each_change_is_one_event() {
    let mut bench = Bench::new("goya");
    assert_eq!(bench.observe(0), []);

    bench.scan.devices.remove(0);
    let events = bench.observe(5);
    let [Event::FaultBegan { device, fault, .. }] = events.as_slice() else {
        panic!("{events:?}");
    };
    assert_eq!(
        (device.name.as_str(), &fault.code),
        ("hl0", &FaultCode::Missing)
    );
    assert_eq!(fault.since, Some(Moment::at(5).time));
    assert_eq!(bench.observe(9), []);
    assert_eq!(
        bench.published.devices[0].health().since,
        Some(Moment::at(5).time)
    );

    bench.apply(OperatorAction::Forget, 0).unwrap();
    assert_eq!(bench.unusable(), "");
}

#[test]
fn an_acknowledgement_follows_the_counters_and_not_the_words() {
    let mut bench = Bench::new("goya");
    bench.read(0, errors("3 errors", 3));
    bench.apply(OperatorAction::Forget, 0).unwrap();
    assert_eq!(
        bench.read(1, errors("three faults", 3)),
        HealthState::Healthy
    );

    // As the first release saved it.
    bench.restart("boot", |text| {
        text.replace(
            r#""acknowledged_counts""#,
            r#""acknowledged_reason":"3 errors","other""#,
        )
    });
    assert_eq!(
        bench.read(2, errors("three faults", 3)),
        HealthState::Healthy
    );
    assert_eq!(bench.read(3, errors("3 errors", 4)), HealthState::Unhealthy);
}

#[test]
fn a_fault_that_still_stands_cannot_be_forgotten() {
    let mut bench = Bench::new("goya");
    bench.read(0, broken());
    assert_eq!(
        bench.apply(OperatorAction::Forget, 0).unwrap_err().code,
        Code::Busy
    );
}

#[test]
fn a_reboot_ends_latched_faults_and_keeps_cordons() {
    let mut bench = Bench::new("h100");
    bench
        .tracker
        .announce(xid(62, Verdict::Fault(Remedy::Reset)));
    bench.observe(0);
    bench.apply(OperatorAction::Cordon(None), 1).unwrap();

    bench.restart("boot", |text| text);
    assert_eq!(bench.unusable(), "gpu0 gpu1");
    bench.restart("next", |text| text);
    assert_eq!(bench.observe(0).len(), 1);
    assert!(is_untested(&bench.published.devices[0]));

    bench.lift_fences();
    assert!(matches!(bench.observe(0)[..], [_, Event::Recovered(_)]));
    assert_eq!(bench.unusable(), "gpu1");
}

#[test]
fn a_link_is_remembered_after_a_reboot_unless_it_was_never_up() {
    let mut bench = Bench::new("h100");
    bench.scan.devices[9].nic.as_mut().unwrap().ports[0].active = Some(false);
    bench.observe(0);
    bench.restart("next", |text| text);
    bench.scan.devices[8].nic.as_mut().unwrap().ports[0].active = Some(false);
    bench.observe(1);

    let lost = [8, 9, 10].map(|index| {
        bench.published.devices[index]
            .nic
            .as_ref()
            .unwrap()
            .lost_link
    });
    let link = LostLink {
        rate_gbps: Some(400.0),
        since: Some(Moment::at(1).time),
    };
    assert_eq!(lost, [Some(link), None, None]);
}

#[test]
fn a_cards_ethernet_port_does_not_replace_its_infiniband_port_until_that_is_forgotten() {
    let mut bench = Bench::new("h100");
    bench.observe(0);
    bench.restart("next", |text| text);

    let nic = bench.scan.devices[8].nic.as_mut().unwrap();
    nic.fabric = Some(Fabric::Roce);
    nic.ports[0].number = 2;
    assert_eq!(bench.unusable(), "mlx5_0");
    assert_eq!(
        bench.published.devices[8].nic.as_ref().unwrap().fabric,
        Some(Fabric::InfiniBand)
    );

    bench.apply(OperatorAction::Forget, 8).unwrap();
    assert_eq!(bench.unusable(), "");
}

#[test]
fn a_card_is_cordoned_with_its_last_partition() {
    let mut bench = Bench::new("a100-mig");
    for index in 3..7 {
        bench.apply(OperatorAction::Cordon(None), index).unwrap();
    }
    assert_eq!(
        bench.tracker.saved().cordons.0.keys().join(" "),
        "gpu-0000-b4-00-0"
    );

    bench.apply(OperatorAction::Uncordon, 4).unwrap();
    assert_eq!(bench.unusable(), "gpu3 gpu5 gpu6");
}

#[test]
fn a_device_is_offered_only_after_an_unbroken_time_of_good_readings() {
    proptest!(seeded(), |(steps in prop::collection::vec((0..6_u8, 1..8_u64), 1..40))| {
        let mut bench = Bench::new("goya");
        let mut seconds = 0;
        let mut has_fault = false;
        let mut well_since = None;
        for (choice, pause) in steps {
            seconds += pause;
            let reading = match choice {
                0 => broken(),
                1 => blind(),
                _ => Health::healthy(),
            };
            if reading.state == HealthState::Unhealthy {
                has_fault = true;
            }
            if reading.state == HealthState::Healthy {
                well_since.get_or_insert(seconds);
            } else {
                well_since = None;
            }

            let is_offered = bench.read(seconds, reading) != HealthState::Unhealthy;
            let well_for = well_since.map_or(0, |since| seconds - since);
            if has_fault && is_offered {
                prop_assert!(well_for >= 10, "offered after {} s", well_for);
                has_fault = false;
            } else if has_fault {
                prop_assert!(well_for < 20, "not offered after {} s", well_for);
            }
        }
    });
}

#[test]
fn a_grace_time_begins_with_the_boot_or_the_loss_of_the_driver_and_outlives_a_restart() {
    let no_driver = || {
        let fault = Fault::new(FaultCode::Incomplete, Remedy::Inspect, "no driver", "");
        Health::new(HealthState::Incomplete, "no driver", "").with_faults(vec![fault])
    };
    let may_yet_start = |bench: &mut Bench, seconds, reading| {
        bench.read(seconds, reading);
        bench.published.devices[0].startup.may_yet_start()
    };

    let mut bench = Bench::new("goya");
    assert!(may_yet_start(&mut bench, 100, no_driver()));
    bench.restart("boot", |text| text);
    assert!(may_yet_start(&mut bench, 1899, no_driver()));
    assert!(!bench.tracker.has_grace_ended(Moment::at(1899)));
    assert!(bench.tracker.has_grace_ended(Moment::at(1900)));
    assert!(!may_yet_start(&mut bench, 1900, no_driver()));
    assert!(!bench.tracker.has_grace_ended(Moment::at(1901)));

    bench.read(2000, Health::healthy());
    assert!(may_yet_start(&mut bench, 5000, no_driver()));
    bench.read(5001, Health::healthy());
    assert!(!may_yet_start(&mut bench, 5002, broken()));
    bench.restart("boot", |text| text.replace("startups", "unknown"));
    assert!(!may_yet_start(&mut bench, 5003, broken()));
    bench.restart("another", |text| text);
    assert!(may_yet_start(&mut bench, 10, broken()));
}
