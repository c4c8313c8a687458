//! Finds the devices that have been held and idle for too long. Each idle spell is told once.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use devagent_catalog::DeviceId;
use serde::{Deserialize, Serialize};

use crate::protocol::usage::Interval;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct IdleSpells(BTreeMap<DeviceId, Spell>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Spell {
    /// For how long readings have found the device idle. A time without readings does not count.
    seconds: f64,
    #[serde(with = "humantime_serde")]
    told: Option<SystemTime>,
}

impl IdleSpells {
    /// Takes a round of readings, and returns the devices whose spell has now become too long.
    /// `held_since` has the start of each held device's oldest hold.
    pub fn follow(
        &mut self,
        interval: &Interval,
        held_since: &HashMap<&DeviceId, SystemTime>,
        now: SystemTime,
    ) -> Vec<DeviceId> {
        self.0.retain(|device, _| held_since.contains_key(device));

        let mut overdue = Vec::new();
        for (device, work) in &interval.devices {
            let Some(&since) = held_since.get(device) else {
                continue;
            };
            match work.is_idle {
                Some(true) => {
                    let spell = self.0.entry(device.clone()).or_default();
                    spell.extend(interval.measured_seconds(), since, now);
                    if spell.is_due(interval.idle_after) {
                        spell.told = Some(now);
                        overdue.push(device.clone());
                    }
                }
                Some(false) => {
                    self.0.remove(device);
                }
                None => {}
            }
        }
        overdue
    }
}

impl Spell {
    /// What an earlier holder did, or was told, is not held against a later one.
    fn extend(&mut self, seconds: f64, held_since: SystemTime, now: SystemTime) {
        let held = now.duration_since(held_since).unwrap_or_default();
        self.seconds = (self.seconds + seconds).min(held.as_secs_f64());
        self.told.take_if(|told| *told < held_since);
    }

    fn is_due(&self, limit: Option<Duration>) -> bool {
        self.told.is_none() && limit.is_some_and(|limit| self.seconds >= limit.as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::testing::inventory_of;
    use crate::base::time::Moment;
    use crate::protocol::usage::Work;

    /// The times of the events, with a limit of 30 s. Each letter is a round of 10 s that finds the
    /// device `i`dle, `b`usy or `u`nknown, or idle under a `n`ew holder.
    fn events(rounds: &str) -> Vec<u64> {
        let device = inventory_of("goya").devices.remove(0).id;
        let mut spells = IdleSpells::default();
        let mut held_since = 0;
        let mut events = Vec::new();
        for (letter, now) in rounds.chars().zip((10..).step_by(10)) {
            if letter == 'n' {
                held_since = now - 1;
            }
            let work = Work {
                is_idle: (letter != 'u').then_some(letter != 'b'),
                ..Work::default()
            };
            let interval = Interval {
                seconds: 10.0,
                period: Duration::from_secs(10),
                idle_after: Some(Duration::from_secs(30)),
                devices: BTreeMap::from([(device.clone(), work)]),
            };
            let held = HashMap::from([(&device, Moment::at(held_since).time)]);
            let overdue = spells.follow(&interval, &held, Moment::at(now).time);
            events.extend(overdue.iter().map(|_| now));
        }
        events
    }

    #[test]
    fn each_spell_of_each_holder_is_told_once() {
        assert_eq!(events("iiiiiiii"), [30]);
        assert_eq!(events("iibiiibiii"), [60, 100]);
        assert_eq!(events("iuuuiiui"), [60]);
        assert_eq!(events("iiiniiii"), [30, 70]);
    }
}
