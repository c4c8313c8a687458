//! Tells the probe process which cards to leave alone, so that they can sleep.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use devagent_catalog::nvidia::{NvmlReport, SleepWatch};
use devagent_catalog::{DeviceId, Inventory, PciAddress, Root};

use crate::machine::probe_process::message::RestRequest;
use crate::machine::probe_process::sample_channel::SampleChannel;

/// The cards whose state in the inventory may be out of date, because they are left alone.
pub type RestingCards = BTreeMap<PciAddress, Rest>;

#[derive(Clone, Copy, PartialEq)]
pub enum Rest {
    Awake,
    Asleep,
}

#[derive(Default)]
pub struct RestKeeper {
    pub watch: SleepWatch,
    /// The probe process may still be leaving a card alone.
    has_resting_cards: bool,
}

impl RestKeeper {
    pub fn rest_of(&self, card: PciAddress) -> Rest {
        if self.watch.is_asleep(card) {
            Rest::Asleep
        } else {
            Rest::Awake
        }
    }

    /// The request is repeated in each round, because the probe process may be a new one.
    pub fn adjust(
        &mut self,
        root: &Root,
        inventory: &Inventory,
        held: &HashSet<&DeviceId>,
        interval: Duration,
        channel: &SampleChannel,
        report: &mut NvmlReport,
    ) {
        let resting = self.watch.resting_cards(root, inventory, held, interval);
        self.watch.keep_information(root, report);

        if !resting.is_empty() {
            self.has_resting_cards = true;
        }
        let request = RestRequest { resting };
        if self.has_resting_cards && channel.tell(&request) {
            self.has_resting_cards = !request.resting.is_empty();
        }
    }
}
