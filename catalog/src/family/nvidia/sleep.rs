//! Decides which cards are left alone, so that runtime power management can turn them off. Any
//! query wakes a card, and the driver turns one off only after some 10 s without a query.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use crate::family::nvidia::card::{driven_devices, information_file};
use crate::family::nvidia::report::NvmlReport;
use crate::kernel::link::is_asleep;
use crate::kernel::pci::function_directory;
use crate::model::device::DeviceId;
use crate::model::inventory::Inventory;
use crate::model::pci::PciAddress;
use crate::root::Root;
use crate::text;

/// How long an idle card is asked, at least. A program that has woken it takes a moment to be
/// listed.
const MIN_LOOK: Duration = Duration::from_secs(5);
/// How long an idle card is left alone. If it is still awake then, something else keeps it so.
const REST: Duration = Duration::from_secs(20);

/// Follows the cards' power states over time.
#[derive(Debug, Default)]
pub struct SleepWatch {
    cards: BTreeMap<PciAddress, Card>,
    /// The cards that the driver has said it never turns off.
    sleepless: BTreeSet<PciAddress>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Power {
    /// The system does not let the card sleep.
    AlwaysOn,
    /// The system lets it, as some do for every card, but the driver does not.
    Sleepless,
    Awake,
    Asleep,
}

/// A card that can sleep.
#[derive(Debug)]
struct Card {
    asked_until: Instant,
    /// Until then a request wants the card, which is therefore asked even if it sleeps.
    roused_until: Instant,
    was_asleep: bool,
}

impl SleepWatch {
    /// Returns the cards that NVML is not to be asked about for now. It is called once in each
    /// `interval`, and `held` has the devices that are leased or in use.
    pub fn resting_cards(
        &mut self,
        root: &Root,
        inventory: &Inventory,
        held: &HashSet<&DeviceId>,
        interval: Duration,
    ) -> BTreeSet<PciAddress> {
        let mut is_held = BTreeMap::<PciAddress, bool>::new();
        for device in driven_devices(inventory) {
            if let Some(pci) = device.pci
                && !self.sleepless.contains(&pci)
            {
                *is_held.entry(pci).or_default() |=
                    held.contains(&device.id) || !device.processes.is_empty();
            }
        }

        let now = Instant::now();
        let look = MIN_LOOK.max(2 * interval);
        let mut earlier = std::mem::take(&mut self.cards);
        let mut resting = BTreeSet::new();
        for (pci, is_held) in is_held {
            let power = read_power(root, pci);
            if power == Power::Sleepless {
                self.sleepless.insert(pci);
            }
            if matches!(power, Power::AlwaysOn | Power::Sleepless) {
                continue;
            }

            let mut card = earlier.remove(&pci).unwrap_or(Card {
                asked_until: now,
                roused_until: now,
                was_asleep: false,
            });
            if !card.is_asked(power, is_held, now, look) {
                resting.insert(pci);
            }
            self.cards.insert(pci, card);
        }
        resting
    }

    /// Ends the rest of these cards for a while, because a request may be granted them.
    pub fn rouse(&mut self, cards: &BTreeSet<PciAddress>) {
        let until = Instant::now() + MIN_LOOK;
        for pci in cards {
            if let Some(card) = self.cards.get_mut(pci) {
                card.roused_until = until;
                card.asked_until = card.asked_until.max(until);
            }
        }
    }

    /// Whether the card slept when its power was last read.
    pub fn is_asleep(&self, pci: PciAddress) -> bool {
        self.cards.get(&pci).is_some_and(|card| card.was_asleep)
    }

    /// Keeps in the report what procfs says of each card that can sleep. The driver wakes a card to
    /// make that text, so a scan must not read it again.
    pub fn keep_information(&self, root: &Root, report: &mut NvmlReport) {
        report
            .kept_information
            .retain(|pci, _| self.cards.contains_key(pci));
        for &pci in self.cards.keys() {
            // Until NVML has opened the card, the text may be incomplete.
            if report.kept_information.contains_key(&pci) || !report.has_gpu_at(Some(pci)) {
                continue;
            }
            // A scan tells of a file that cannot be read.
            if let Ok(text) = root.guarded(move |root| information_file(root, pci).read()) {
                report.kept_information.insert(pci, text);
            }
        }
    }
}

impl Card {
    fn is_asked(&mut self, power: Power, is_held: bool, now: Instant, look: Duration) -> bool {
        let was_asleep = std::mem::replace(&mut self.was_asleep, power == Power::Asleep);
        if power == Power::Asleep && !is_held {
            return now < self.roused_until;
        }
        if is_held || was_asleep || now >= self.asked_until + REST {
            self.asked_until = now + look;
        }
        now < self.asked_until
    }
}

/// None of these files wakes the card.
fn read_power(root: &Root, pci: PciAddress) -> Power {
    let function = function_directory(root, pci);
    if function.join("power/control").text().as_deref() != Some("auto") {
        return Power::AlwaysOn;
    }
    if is_asleep(&function) {
        return Power::Asleep;
    }

    // The driver takes a lock for this file, so the read can block.
    let text = root.guarded(move |root| {
        let file = root.proc(format_args!("driver/nvidia/gpus/{pci}/power"));
        file.contents().unwrap_or_default()
    });
    match text::field(&text, ':', "Runtime D3 status") {
        Some(status) if status.starts_with("Disabled") || status == "Not supported" => {
            Power::Sleepless
        }
        _ => Power::Awake,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a card is asked at each of these seconds, given its power and whether it is held.
    fn asked<const N: usize>(steps: [(u64, Power, bool); N]) -> [bool; N] {
        let start = Instant::now();
        let mut card = Card {
            asked_until: start,
            roused_until: start,
            was_asleep: false,
        };
        steps.map(|(second, power, is_held)| {
            let now = start + Duration::from_secs(second);
            card.is_asked(power, is_held, now, MIN_LOOK)
        })
    }

    #[test]
    fn an_idle_card_has_time_to_fall_asleep_and_is_looked_at_if_it_does_not() {
        let steps = [0, 19, 20, 24, 25, 44, 45].map(|second| (second, Power::Awake, false));
        assert_eq!(asked(steps), [false, false, true, true, false, false, true]);
    }

    #[test]
    fn a_roused_card_is_asked_for_a_while_and_then_rests_again() {
        let pci: PciAddress = "01:00.0".parse().unwrap();
        for power in [Power::Awake, Power::Asleep] {
            let start = Instant::now();
            let mut watch = SleepWatch::default();
            let card = Card {
                asked_until: start,
                roused_until: start,
                was_asleep: false,
            };
            watch.cards.insert(pci, card);

            watch.rouse(&[pci].into());
            let later = Instant::now() + MIN_LOOK;
            let card = watch.cards.get_mut(&pci).unwrap();
            assert!(card.is_asked(power, false, start, MIN_LOOK));
            assert!(!card.is_asked(power, false, later, MIN_LOOK));
        }
    }

    #[test]
    fn a_sleeping_card_is_asked_only_once_it_wakes_or_is_held() {
        let steps = [
            (1, Power::Asleep, false),
            (900, Power::Asleep, false),
            (901, Power::Awake, false),
            (906, Power::Awake, false),
            (907, Power::Asleep, true),
            (990, Power::Awake, true),
        ];
        assert_eq!(asked(steps), [false, false, true, false, true, true]);
    }
}
