//! Announced faults, repeat offenders and cards that change places.

use super::*;

const DAY: u64 = 86_400;

impl Bench {
    /// The codes of a device's published faults.
    fn codes(&self, index: usize) -> String {
        let faults = self.published.devices[index].faults();
        faults.iter().map(|fault| &fault.code).join(" ")
    }

    fn announce(&mut self, seconds: u64, number: u32, verdict: Verdict) -> Vec<Event> {
        self.tracker.announce(xid(number, verdict));
        self.observe(seconds)
    }

    /// The first GPU falls off the bus, and a reboot brings it back.
    fn fail_and_reboot(&mut self, seconds: u64) {
        self.announce(seconds, 79, Verdict::Fault(Remedy::Reboot));
        self.restart(&format!("boot after {seconds}"), |text| text);
        self.lift_fences();
        self.observe(seconds + 1);
    }

    fn run_job(&mut self, id: &str) {
        self.holders = vec![Holder::new(HolderKind::Job, id.to_owned())];
    }
}

fn repeat_offender() -> Bench {
    let mut bench = Bench::new("h100");
    for round in 0..3 {
        bench.observe(round * 100);
        assert_eq!(bench.codes(0), "");
        bench.fail_and_reboot(round * 100);
    }
    assert_eq!(bench.codes(0), "repeats");
    bench
}

fn began(events: &[Event]) -> String {
    let mut codes = Vec::new();
    for event in events {
        match event {
            Event::FaultBegan { fault, .. } => codes.push(fault.code.to_string()),
            Event::Recovered(_) => codes.push("recovered".to_owned()),
            Event::Notice { .. } => codes.push("notice".to_owned()),
            _ => {}
        }
    }
    codes.join(" ")
}

#[test]
fn a_cordon_hides_no_fault_and_no_recovery() {
    let mut bench = Bench::new("h100");
    bench.apply(OperatorAction::Cordon(None), 0).unwrap();
    assert_eq!(
        began(&bench.announce(0, 48, Verdict::Fault(Remedy::Reset))),
        "xid-48"
    );
    assert_eq!(bench.read(1, broken()), HealthState::Cordoned);
    assert_eq!(bench.codes(0), "uncoded xid-48");
    assert_eq!(
        bench.published.devices[0]
            .cordon
            .as_ref()
            .unwrap()
            .by
            .as_deref(),
        Some("root")
    );

    bench.read(2, Health::healthy());
    bench.apply(OperatorAction::Forget, 0).unwrap();
    assert_eq!(began(&bench.observe(3)), "recovered");
    assert_eq!(bench.unusable(), "gpu0");
}

#[test]
fn a_fault_begins_once_whatever_restarts_but_anew_when_it_is_announced_in_another_boot() {
    let mut bench = Bench::new("h100");
    bench.scan.devices[0].set_health(errors("1 error", 1));
    assert_eq!(
        began(&bench.announce(0, 48, Verdict::Fault(Remedy::Reset))),
        "xid-48 ecc"
    );
    assert_eq!(
        began(&bench.announce(1, 48, Verdict::Fault(Remedy::Reset))),
        ""
    );

    bench.restart("boot", |text| text);
    assert_eq!(began(&bench.observe(2)), "");
    bench.restart("next", |text| text);
    assert_eq!(
        began(&bench.announce(3, 48, Verdict::Fault(Remedy::Reset))),
        "xid-48"
    );
}

#[test]
fn the_third_failure_keeps_a_card_out_until_it_is_forgotten() {
    let mut bench = repeat_offender();
    bench.observe(30 * DAY);
    assert_eq!(bench.codes(0), "repeats");

    bench.apply(OperatorAction::Forget, 0).unwrap();
    bench.fail_and_reboot(31 * DAY);
    assert_eq!(bench.codes(0), "");
}

#[test]
fn a_reset_and_a_forget_do_not_wipe_out_the_count() {
    let mut bench = Bench::new("h100");
    for round in 0..2 {
        bench.announce(round, 119, Verdict::Fault(Remedy::Reset));
        bench.apply(OperatorAction::Forget, 0).unwrap();
        assert_eq!(bench.unusable(), "");
    }
    bench.announce(2, 119, Verdict::Fault(Remedy::Reset));
    assert_eq!(bench.codes(0), "repeats xid-119");
}

#[test]
fn old_failures_and_one_jobs_failures_do_not_add_up() {
    let mut bench = Bench::new("h100");
    for round in 0..4 {
        bench.fail_and_reboot(round * 4 * DAY);
    }
    assert_eq!(bench.codes(0), "");

    let mut bench = Bench::new("h100");
    for (round, job) in (0..).zip(["7", "7", "7", "8"]) {
        bench.run_job(job);
        bench.fail_and_reboot(round * 100);
    }
    assert_eq!(bench.codes(0), "");
    bench.run_job("9");
    bench.fail_and_reboot(900);
    assert_eq!(bench.codes(0), "repeats");
}

#[test]
fn a_fault_that_outlasts_reboots_counts_once() {
    let mut bench = Bench::new("h100");
    for round in 0..5 {
        bench.restart(&round.to_string(), |text| text);
        bench.read(round * 100, blind());
        bench.read(round * 100 + 50, errors("1 error", 1));
        assert_eq!(bench.codes(0), "ecc");
    }
}

#[test]
fn repeats_can_be_turned_off() {
    let mut bench = repeat_offender();
    bench.config.repeats = 0;
    for round in 4..8 {
        bench.fail_and_reboot(round * 100);
        assert_eq!(bench.codes(0), "");
    }
}

#[test]
fn an_error_that_a_program_can_cause_never_condemns_a_card() {
    let mut bench = Bench::new("h100");
    for round in 0..5 {
        bench.announce(round * 100, 109, Verdict::Fault(Remedy::Reset));
        assert_eq!(bench.codes(0), "xid-109");
        bench.restart(&round.to_string(), |text| text);
        bench.lift_fences();
        bench.observe(round * 100 + 1);
        assert_eq!(bench.codes(0), "");
    }
}

#[test]
fn a_past_goes_with_the_card_and_not_with_the_slot() {
    let mut bench = repeat_offender();
    let bad = bench.scan.devices[0].clone();
    bench.scan.devices[0].uuid = Some("GPU-new".to_owned());
    assert_eq!(bench.unusable(), "");

    bench.restart("later", |text| text);
    let slot = &bench.scan.devices[5];
    let (id, pci) = (slot.id.clone(), slot.pci);
    bench.scan.devices[5] = bad;
    bench.scan.devices[5].id = id;
    bench.scan.devices[5].pci = pci;
    assert_eq!(bench.unusable(), "gpu5");
}

#[test]
fn a_hot_swap_ends_the_old_cards_faults() {
    let mut bench = Bench::new("h100");
    bench.announce(0, 79, Verdict::Fault(Remedy::Reboot));
    bench.scan.devices[0].uuid = Some("GPU-new".to_owned());
    assert_eq!(bench.unusable(), "");
}

#[test]
fn a_card_that_tells_nothing_keeps_its_serial_and_its_past() {
    let mut bench = Bench::new("h100");
    bench.scan.devices[0].serial = Some("165".to_owned());
    bench.announce(0, 1, Verdict::Fault(Remedy::Replace));

    bench.restart("next", |text| text);
    bench.scan.devices[0].serial = None;
    bench.scan.devices[0].uuid = None;
    bench.observe(1);
    assert_eq!(bench.codes(0), "xid-1");
    assert_eq!(bench.published.devices[0].serial.as_deref(), Some("165"));
}

#[test]
fn an_error_that_a_program_can_cause_is_a_fault_once_two_jobs_have_met_it() {
    let mut bench = Bench::new("h100");
    let suspect = Verdict::Suspect(Remedy::Reset);
    assert_eq!(began(&bench.announce(0, 109, suspect)), "notice");
    for task in ["7_1", "7_1", "7_2"] {
        bench.run_job(task);
        assert_eq!(began(&bench.announce(1, 109, suspect)), "notice");
    }
    bench.run_job("8");
    assert_eq!(began(&bench.announce(2, 109, suspect)), "xid-109");
}

#[test]
fn only_a_fault_of_the_card_itself_confirms_a_line() {
    let mut bench = Bench::new("h100");
    let doubtful = Verdict::IfConfirmed(Remedy::Reboot);
    assert_eq!(began(&bench.announce(0, 79, doubtful)), "notice");
    bench.read(1, broken());
    assert_eq!(began(&bench.announce(2, 79, doubtful)), "notice");
    bench.read(3, errors("1 error", 1));
    assert_eq!(began(&bench.announce(4, 79, doubtful)), "xid-79");
}

#[test]
fn a_recovering_device_returns_when_its_driver_says_so_and_needs_a_reset_if_that_never_comes() {
    let mut bench = Bench::new("h100");
    bench.announce(0, 1, Verdict::Recovering);
    bench.observe(100);
    assert_eq!(bench.published.devices[0].faults()[0].remedy, Remedy::Wait);
    bench.observe(300);
    assert_eq!(bench.published.devices[0].faults()[0].remedy, Remedy::Reset);

    bench.announce(301, 1, Verdict::Recovered);
    assert_eq!(began(&bench.observe(311)), "recovered");
}

#[test]
fn an_announced_warning_leaves_the_device_usable_and_lasts_a_day() {
    let mut bench = Bench::new("h100");
    bench.announce(
        0,
        1,
        Verdict::Warning(devagent_catalog::ProblemCode::Errors),
    );
    assert_eq!(bench.unusable(), "");
    assert_eq!(bench.published.devices[0].warnings[0].message, "XID 1");
    bench.observe(DAY);
    assert_eq!(bench.published.devices[0].warnings, []);
}

#[test]
fn the_faults_and_acknowledgements_of_version_1_stand() {
    let mut bench = Bench::new("h100");
    let ids = bench
        .scan
        .devices
        .iter()
        .map(|device| device.id.to_string())
        .collect_vec();
    let health = |reason: &str, latched: bool| {
        json!({"state": "unhealthy", "reason": reason, "since": "2026-12-25T12:00:00Z",
               "clears": "the node reboots", "latched": latched})
    };
    let mut file = json!(bench.tracker.saved());
    file["records"] = json!({
        &ids[0]: {"fault": null, "latched": health("XID 79: fallen off the bus", true), "acknowledged": null},
        &ids[1]: {"fault": health("it is lost", false), "latched": null, "acknowledged": null},
        &ids[2]: {"fault": null, "latched": null, "acknowledged_counts": {"ecc": 2}, "acknowledged": "2 errors"},
    });
    crate::health::migration::from_version_1(&mut file);
    bench.restart("boot", |_| file.to_string());

    bench.scan.devices[2].set_health(errors("2 errors", 2));
    assert_eq!(began(&bench.observe(0)), "uncoded");
    assert_eq!(bench.unusable(), "gpu0 gpu1");
    let fault = &bench.published.devices[0].faults()[0];
    assert_eq!(
        (&fault.code, fault.remedy),
        (&FaultCode::Xid(79), Remedy::Reboot)
    );
    assert_eq!(json!(fault)["since"], "2026-12-25T12:00:00Z");
}

fn pcie_error(verdict: Verdict) -> devagent_catalog::Announcement {
    devagent_catalog::Announcement {
        code: FaultCode::PcieFatal,
        ..xid(0, verdict)
    }
}

fn counted_pcie_error() -> Fault {
    Fault::new(FaultCode::PcieFatal, Remedy::Reboot, "fatal", "a reboot")
        .counted(Counts::from([("fatal".to_owned(), 1)]))
}

#[test]
fn a_fault_that_a_poll_and_then_the_log_reports_begins_once() {
    let mut bench = Bench::new("h100");
    bench.scan.devices[0].add_fault(counted_pcie_error());
    assert_eq!(began(&bench.observe(0)), "pcie-fatal");
    bench
        .tracker
        .announce(pcie_error(Verdict::Fault(Remedy::Reboot)));
    assert_eq!(began(&bench.observe(1)), "");
}

#[test]
fn errors_that_the_kernel_recovers_from_do_not_add_up() {
    let mut bench = Bench::new("h100");
    for round in 0..5 {
        for verdict in [Verdict::Fault(Remedy::Reboot), Verdict::Recovered] {
            bench.tracker.announce(pcie_error(verdict));
            bench.observe(round * 100);
        }
        bench.observe(round * 100 + 50);
        assert_eq!(bench.codes(0), "");
    }
}

#[test]
fn an_acknowledged_counter_does_not_make_a_blind_probe_see() {
    let mut bench = Bench::new("h100");
    bench.scan.devices[0].add_fault(counted_pcie_error());
    bench.observe(0);
    bench.apply(OperatorAction::Forget, 0).unwrap();

    for (seconds, reading) in [(1, broken()), (2, blind()), (100, blind())] {
        bench.scan.devices[0].set_health(reading);
        bench.scan.devices[0].add_fault(counted_pcie_error());
        bench.observe(seconds);
        assert_eq!(bench.codes(0), "uncoded");
    }
}

#[test]
fn a_switch_that_has_gone_is_remembered_until_a_reboot() {
    let mut bench = Bench::new("h100");
    let gone = Fault::new(
        FaultCode::NvswitchLost,
        Remedy::Reboot,
        "gone",
        "it returns",
    );
    bench.read(
        0,
        Health::faulty(gone.with_source(devagent_catalog::FaultSource::Agent)),
    );

    bench.restart("boot", |text| text);
    bench.read(1, Health::healthy());
    assert_eq!(bench.read(100, Health::healthy()), HealthState::Unhealthy);
    bench.restart("next", |text| text);
    bench.lift_fences();
    assert_eq!(bench.unusable(), "");
}
