//! Kills and reboots at every step. The bench itself checks that no broken card is ever in service,
//! and that each act is saved, fenced and in its turn.

use devagent_catalog::{FaultCode, Remedy};
use proptest::prelude::*;

use crate::base::testing::seeded;
use crate::config::repair::Cure;
use crate::protocol::repairs::Step;
use crate::repair::tests::bench::{Bench, Damage};

const DAMAGES: [Damage; 3] = [Damage::CuredByReset, Damage::CuredByReboot, Damage::Lasting];
const ENOUGH_SECONDS: u64 = 40;

fn broken(damage: Damage) -> Bench {
    let mut bench = Bench::new("gh200", &[Cure::Reset, Cure::Reboot]);
    bench.world.fail("gpu0", Remedy::Reset, damage);
    bench
}

fn count(bench: &Bench, step: Step) -> usize {
    bench.world.acts.iter().filter(|act| **act == step).count()
}

fn check_end(bench: &Bench, damage: Damage) {
    let world = &bench.world;
    assert!(bench.runner.repairs.is_idle() || bench.status().contains("a person is needed"));
    assert!(!world.has_turn);
    assert!(count(bench, Step::Reset) <= 1 && count(bench, Step::Reboot) <= 1);

    let mut faults = world.device("gpu0").faults().iter();
    let is_given_up = faults.any(|fault| fault.code == FaultCode::RepairFailed);
    assert_eq!(is_given_up, damage == Damage::Lasting, "{:?}", world.acts);
    assert_eq!(world.unusable(), if is_given_up { "gpu0" } else { "" });
}

#[test]
fn a_kill_or_a_loss_of_power_at_any_call_repeats_no_cure_and_forgets_no_fence() {
    for damage in DAMAGES {
        for loses_power in [false, true] {
            for life in 1.. {
                let mut bench = broken(damage);
                bench.world.life = Some(life);
                bench.run(ENOUGH_SECONDS);
                if bench.world.life != Some(0) {
                    assert!(life > 20);
                    break;
                }

                if loses_power {
                    bench.reboot();
                } else {
                    bench.restart();
                }
                bench.run(ENOUGH_SECONDS);
                check_end(&bench, damage);
                assert_eq!(bench.world.has_counted_failure, damage == Damage::Lasting);
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_series_of_kills_and_jobs_makes_a_repair_loop(
        damage in prop::sample::select(&DAMAGES[..]),
        lives in prop::collection::vec((1..30_usize, any::<bool>()), 0..12),
    ) {
        let mut bench = broken(damage);
        for (life, has_job) in lives {
            // No job gets a fenced device, so only one that has it can go on.
            if !has_job {
                bench.world.held.clear();
            } else if bench.world.acts.is_empty() {
                bench.world.held = vec!["gpu0"];
            }
            bench.world.life = Some(life);
            bench.run(10);
            bench.restart();
        }
        bench.world.held.clear();
        bench.run(ENOUGH_SECONDS);

        // Three tests that are all cut off give even a cured card up.
        let was_cut_off = bench.status().contains("none of 3 tests");
        check_end(&bench, if was_cut_off { Damage::Lasting } else { damage });
        prop_assert!(count(&bench, Step::Test) <= 6);
    }
}
