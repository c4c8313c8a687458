//! Which devices have worked in this boot, and since when the others have been awaited.

use std::collections::BTreeMap;
use std::time::Duration;

use devagent_catalog::{Device, DeviceId, FaultCode, Inventory, Stage};
use serde::{Deserialize, Serialize};

use crate::health::round::Round;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Startups(BTreeMap<DeviceId, Progress>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Progress {
    stage: Stage,
    /// The uptime at which its grace time began.
    since: Option<Duration>,
}

impl Startups {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// These devices get no grace time, unless they lose their driver.
    pub fn having_worked<'a>(ids: impl Iterator<Item = &'a DeviceId>) -> Self {
        Self(ids.map(|id| (id.clone(), Progress::default())).collect())
    }

    /// Takes a device that has its faults and no cordon yet, and tells it how far it has come.
    pub fn follow(&mut self, device: &mut Device, round: Round<'_>) {
        let now = round.now.uptime;
        let progress = self.0.entry(device.id.clone()).or_insert(Progress {
            stage: Stage::Starting,
            since: Some(now),
        });

        let mut codes = device.faults().iter().map(|fault| &fault.code);
        if device.usable() {
            progress.stage = Stage::HasWorked;
        } else if progress.stage == Stage::HasWorked && codes.any(FaultCode::concerns_installer) {
            progress.stage = Stage::Restarting;
            progress.since = Some(now);
        }

        device.startup.stage = progress.stage;
        device.startup.is_in_grace = progress.grace_end(round).is_some();
    }

    /// The uptime at which the next grace time ends.
    pub fn next_grace_end(&self, round: Round<'_>) -> Option<Duration> {
        let devices = self.0.values();
        devices
            .filter_map(|progress| progress.grace_end(round))
            .min()
    }

    pub fn drop_unlisted(&mut self, inventory: &Inventory) {
        self.0.retain(|id, _| inventory.device(id).is_some());
    }
}

impl Progress {
    /// `None` once the grace time is over.
    fn grace_end(&self, round: Round<'_>) -> Option<Duration> {
        let end = self.since?.saturating_add(round.config.startup_grace.0);
        (round.now.uptime < end).then_some(end)
    }
}
