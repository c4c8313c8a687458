//! What the agent does by itself, what it waits for, and where it stops.

use devagent_catalog::{FaultCode, Remedy, TestError, TestLevel};

use crate::config::repair::Cure;
use crate::health::tracker::OperatorAction;
use crate::protocol::repairs::Step::{Reboot, Reset, Test};
use crate::repair::order::Receipt;
use crate::repair::runner::Node;
use crate::repair::tests::bench::{Bench, Damage};

const BOTH: &[Cure] = &[Cure::Reset, Cure::Reboot];

fn broken(allow: &[Cure], damage: Damage) -> Bench {
    let mut bench = Bench::new("h100", allow);
    bench.world.fail("gpu1", Remedy::Reset, damage);
    bench
}

#[test]
fn each_cure_is_tried_once_and_only_if_it_is_allowed() {
    for (allow, damage, acts, end) in [
        (&[][..], Damage::CuredByReset, &[][..], ""),
        (BOTH, Damage::CuredByReset, &[Reset, Test], "is repaired"),
        (
            BOTH,
            Damage::CuredByReboot,
            &[Reset, Test, Reboot, Test],
            "is repaired",
        ),
        (
            BOTH,
            Damage::Lasting,
            &[Reset, Test, Reboot, Test],
            "is not cured",
        ),
        (
            &[Cure::Reset],
            Damage::CuredByReboot,
            &[Reset, Test],
            "is not cured",
        ),
        (
            &[Cure::Reboot],
            Damage::CuredByReset,
            &[Reboot, Test],
            "is repaired",
        ),
    ] {
        let mut bench = broken(allow, damage);
        bench.run(60);
        assert_eq!(bench.world.acts, acts);
        assert!(bench.status().starts_with(end), "{}", bench.status());
        let unusable = if end == "is repaired" { "" } else { "gpu1" };
        assert_eq!(bench.world.unusable(), unusable);
    }
}

#[test]
fn a_reset_waits_for_the_holders_of_all_that_it_hits_and_takes_no_turn_meanwhile() {
    let mut bench = Bench::new("mi300x", BOTH);
    bench.world.held = vec!["gpu5"];
    bench
        .world
        .fail("gpu1", Remedy::Reset, Damage::CuredByReset);
    bench.run(10);
    assert_eq!(bench.status(), "waits: job 7 holds gpu5");
    assert_eq!(bench.world.unusable(), "gpu0-7");
    assert!(!bench.world.has_turn);

    bench.world.held.clear();
    bench.world.opener = Some("pid 9 has gpu2 open".to_owned());
    bench.run(10);
    assert_eq!(bench.status(), "waits: pid 9 has gpu2 open");

    bench.world.opener = None;
    bench.world.operate(OperatorAction::Cordon(None), "gpu3");
    bench.run(10);
    assert_eq!(
        bench.status(),
        "waits: a reset would hit gpu3, which is cordoned"
    );

    bench.world.operate(OperatorAction::Uncordon, "gpu3");
    bench.run(10);
    assert_eq!(bench.world.events, ["gpu1 resetting", "gpu1 repaired"]);
    assert_eq!(bench.world.unusable(), "");
}

#[test]
fn a_node_that_cannot_go_on_gives_its_turn_back() {
    let mut bench = broken(BOTH, Damage::CuredByReboot);
    bench.world.held = vec!["gpu5"];
    bench.run(20);
    assert_eq!(bench.world.acts, [Reset, Test]);
    assert_eq!(bench.status(), "waits: job 7 holds gpu5");
    assert!(!bench.world.has_turn);

    let mut bench = broken(BOTH, Damage::CuredByReboot);
    bench.run(2);
    assert!(bench.world.has_turn);
    bench.world.cluster_wait = Some("the node has jobs");
    bench.run(20);
    assert_eq!(bench.status(), "waits: the node has jobs");
    assert!(!bench.world.has_turn);
}

#[test]
fn one_cure_serves_all_the_cards_that_it_hits() {
    for (code, remedy, cure) in [
        (FaultCode::Sxid(20034), Remedy::Reset, Reset),
        (FaultCode::Xid(79), Remedy::Reboot, Reboot),
    ] {
        let mut bench = Bench::new("h100", BOTH);
        for name in ["gpu0", "gpu4", "gpu7"] {
            bench.world.announce(name, code.clone(), remedy);
        }
        bench.run(20);
        assert_eq!(bench.world.acts, [cure, Test]);
        assert_eq!(bench.world.unusable(), "");
    }
}

#[test]
fn a_cordon_keeps_the_agent_away_and_withdraws_a_repair_that_waits() {
    let mut bench = broken(BOTH, Damage::CuredByReset);
    bench.world.held = vec!["gpu1"];
    bench.run(5);
    bench.world.operate(OperatorAction::Cordon(None), "gpu1");
    bench.world.held.clear();
    bench.run(20);
    assert_eq!(bench.world.events, ["gpu1 withdrawn"]);

    bench.ask("gpu1", false);
    bench.run(20);
    assert_eq!(bench.world.acts, [Reset, Test]);
    assert!(bench.world.device("gpu1").cordon.is_some());
}

#[test]
fn a_card_that_keeps_failing_is_reset_three_times_a_day_at_most() {
    let mut bench = Bench::new("gh200", &[Cure::Reset]);
    for _ in 0..5 {
        bench
            .world
            .fail("gpu0", Remedy::Reset, Damage::CuredByReset);
        bench.run(20);
    }
    assert_eq!(bench.world.acts, [Reset, Test].repeat(3));
    assert!(bench.status().contains("3 resets within a day"));

    // A person may try once more, and success ends `repair-failed`.
    bench.ask("gpu0", false);
    bench.run(20);
    assert_eq!(bench.world.unusable(), "");
}

#[test]
fn a_reset_that_cannot_be_made_clears_no_fault() {
    for refusal in [Receipt::Busy("in use".into()), Receipt::Failed("no".into())] {
        let mut bench = broken(&[Cure::Reset], Damage::CuredByReset);
        bench.world.reset_refusal = Some(refusal);
        bench.run(30);
        assert_eq!(bench.world.acts, []);
        assert_eq!(bench.world.device("gpu1").faults().len(), 2);
        assert!(bench.runner.repairs.is_idle());
    }
}

#[test]
fn a_card_is_tested_after_a_persons_reboot_whatever_is_allowed() {
    for (damage, has_tests, end, unusable) in [
        (Damage::CuredByReboot, true, "gpu1 repaired", ""),
        (Damage::CuredByReboot, false, "gpu1 untested", ""),
        (Damage::Lasting, true, "gpu1 failed", "gpu1"),
    ] {
        let mut bench = broken(&[], damage);
        bench.world.has_tests = has_tests;
        bench.reboot();
        assert_eq!(bench.world.unusable(), "gpu1");

        bench.run(20);
        assert_eq!(bench.world.acts, [Test]);
        assert_eq!(bench.world.events, [end]);
        assert_eq!(bench.world.unusable(), unusable);
        assert!(!bench.world.has_counted_failure);
    }
}

#[test]
fn a_card_that_has_failed_a_full_test_must_pass_one() {
    for allow in [BOTH, &[]] {
        let mut bench = broken(allow, Damage::CuredByReset);
        bench.world.test(&["gpu1".into()], TestLevel::Full).unwrap();
        if allow.is_empty() {
            bench.reboot();
        }
        bench.run(20);
        assert!(bench.status().starts_with("is repaired"));
        assert_eq!(bench.world.last_level, TestLevel::Full);
    }
}

#[test]
fn a_person_is_told_why_nothing_is_done() {
    let mut bench = Bench::new("h100", &[]);
    bench
        .world
        .fail("gpu1", Remedy::Reboot, Damage::CuredByReboot);
    bench.ask("gpu1", false);
    bench.run(5);
    assert!(bench.status().contains("needs `--reboot`"));

    bench.world.is_recording = true;
    bench.ask("gpu1", true);
    bench.run(5);
    assert!(bench.status().contains("this is a recording"));

    bench.world.is_recording = false;
    bench
        .world
        .announce("gpu1", FaultCode::BadPages, Remedy::Replace);
    bench.ask("gpu1", true);
    bench.run(5);
    assert!(bench.status().contains("have the card replaced"));
    assert_eq!(bench.world.acts, []);
}

#[test]
fn a_user_who_keeps_opening_the_card_causes_no_reboot() {
    let mut bench = broken(BOTH, Damage::CuredByReboot);
    bench.world.reset_refusal = Some(Receipt::Busy("in use".into()));
    bench.run(60);
    assert_eq!(bench.world.acts, []);
    assert_eq!(bench.world.unusable(), "gpu1");
    assert!(!bench.world.has_counted_failure);
}

#[test]
fn a_card_that_is_not_ready_is_tested_again_and_never_returns_untested() {
    for (is_ready_later, tests, unusable) in [(true, 2, ""), (false, 3, "gpu1")] {
        let mut bench = broken(&[], Damage::CuredByReboot);
        bench.world.test_error = Some(TestError::Unready("no fabric".to_owned()));
        bench.reboot();
        bench.run(30);
        assert_eq!(bench.world.acts, [Test]);
        assert_eq!(bench.world.unusable(), "gpu1");

        if is_ready_later {
            bench.world.test_error = None;
        }
        bench.run(330);
        assert_eq!(bench.world.acts, [Test].repeat(tests));
        assert_eq!(bench.world.unusable(), unusable);
    }
}

#[test]
fn a_card_must_pass_the_test_that_it_has_failed() {
    let mut bench = broken(&[Cure::Reset], Damage::CuredByReset);
    bench
        .world
        .test(&["gpu1".into()], TestLevel::Quick)
        .unwrap();
    bench.world.test_error = Some(TestError::Skipped("it crashed".to_owned()));
    bench.run(330);
    assert_eq!(bench.world.unusable(), "gpu1");
    assert!(bench.status().contains("memory was skipped: it crashed"));
}

#[test]
fn a_reboot_does_not_let_off_a_test_that_the_card_has_failed() {
    let mut bench = broken(&[], Damage::Lasting);
    bench.reboot();
    bench.run(20);

    bench.world.has_tests = false;
    bench.reboot();
    bench.run(330);
    assert_eq!(bench.world.unusable(), "gpu1");
}
