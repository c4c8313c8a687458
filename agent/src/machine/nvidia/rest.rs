//! Tells the probe process which cards to leave alone, so that they can sleep.

use std::collections::HashSet;
use std::time::Duration;

use devagent_catalog::nvidia::{NvmlReport, SleepWatch};
use devagent_catalog::{DeviceId, Inventory, Root};

use crate::machine::probe_process::message::RestRequest;
use crate::machine::probe_process::sample_channel::SampleChannel;

#[derive(Default)]
pub struct RestKeeper {
    watch: SleepWatch,
    /// The probe process may still be leaving a card alone.
    has_resting_cards: bool,
}

impl RestKeeper {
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
