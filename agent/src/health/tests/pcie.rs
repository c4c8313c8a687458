//! Fatal PCIe errors, which the kernel's counters keep for longer than they matter.

use devagent_catalog::Announcement;

use super::*;

fn counted(count: u64) -> Health {
    let fault = Fault::new(FaultCode::PcieFatal, Remedy::Reboot, "fatal", "it reboots");
    Health::faulty(fault.counted(Counts::from([("aer_fatal".to_owned(), count)])))
}

fn announce(bench: &mut Bench, verdict: Verdict) {
    bench.tracker.announce(Announcement {
        code: FaultCode::PcieFatal,
        ..xid(0, verdict)
    });
}

#[test]
fn a_recovery_ends_the_counted_fault_for_good_but_not_the_next_one() {
    let mut bench = Bench::new("h100");
    announce(&mut bench, Verdict::Recovering);
    assert_eq!(bench.read(0, counted(1)), HealthState::Unhealthy);

    announce(&mut bench, Verdict::Recovered);
    assert_eq!(bench.read(1, counted(1)), HealthState::Unhealthy);
    assert_eq!(bench.read(60, counted(1)), HealthState::Healthy);

    bench.restart("boot", |text| text);
    assert_eq!(bench.read(61, counted(1)), HealthState::Healthy);
    assert_eq!(bench.read(62, counted(2)), HealthState::Unhealthy);
    assert_eq!(bench.read(3600, counted(2)), HealthState::Unhealthy);
}
