//! Which cure a card gets next, and what stands in its way.

use devagent_catalog::{Device, DeviceId, Fault, FaultCode, Inventory, Remedy, ResetScope, text};

use crate::health::card::{by_card, card_of};
use crate::protocol::repairs::Step;

/// A whole card, or all the partitions of one.
pub struct Card<'a> {
    pub id: DeviceId,
    /// There is at least one.
    pub devices: Vec<&'a Device>,
}

/// The next thing to try.
#[derive(Clone, Debug, PartialEq)]
pub enum Treatment {
    Reset(ResetScope),
    Reboot,
}

/// For each cure, why it may not be used.
#[derive(Default)]
pub struct Bans {
    pub reset: Option<String>,
    pub reboot: Option<String>,
}

pub fn cards(inventory: &Inventory) -> Vec<Card<'_>> {
    let cards = by_card(&inventory.devices).into_iter();
    cards.map(|(id, devices)| Card { id, devices }).collect()
}

impl<'a> Card<'a> {
    pub fn find(id: &DeviceId, inventory: &'a Inventory) -> Option<Self> {
        let devices = inventory.devices.iter();
        let devices: Vec<&Device> = devices.filter(|it| card_of(it) == *id).collect();
        if devices.is_empty() {
            return None;
        }
        Some(Self {
            id: id.clone(),
            devices,
        })
    }

    /// The device that stands for the card: its first faulty one.
    pub fn main_device(&self) -> &'a Device {
        let mut devices = self.devices.iter().copied();
        let faulty = devices.find(|device| !device.faults().is_empty());
        faulty.unwrap_or(self.devices[0])
    }

    pub fn is_cordoned(&self) -> bool {
        self.devices.iter().any(|device| device.cordon.is_some())
    }

    /// A person who asks for a repair overrules an earlier one that has failed.
    pub fn faults(&self, is_asked: bool) -> Vec<&'a Fault> {
        let faults = self.devices.iter().flat_map(|device| device.faults());
        faults
            .filter(|fault| !is_asked || fault.code != FaultCode::RepairFailed)
            .collect()
    }

    /// What to try for a card that needs this remedy, or else why there is nothing. A reboot does
    /// all that a reset does.
    pub fn treatment(
        &self,
        remedy: Remedy,
        bans: Bans,
        inventory: &Inventory,
    ) -> Result<Treatment, String> {
        if !remedy.is_restart() {
            return Err(format!("its remedy is {remedy}: {}", remedy.next_step()));
        }

        let mut reasons = Vec::new();
        if remedy == Remedy::Reset {
            match (bans.reset, self.main_device().reset_scope(inventory)) {
                (None, Some(scope)) => return Ok(Treatment::Reset(scope)),
                (None, None) => reasons.push("devagent resets no such device".to_owned()),
                (Some(ban), _) => reasons.push(ban),
            }
        }
        let Some(ban) = bans.reboot else {
            return Ok(Treatment::Reboot);
        };
        if !reasons.contains(&ban) {
            reasons.push(ban);
        }
        Err(reasons.join(", and "))
    }
}

impl Treatment {
    pub fn step(&self) -> Step {
        match self {
            Self::Reset(_) => Step::Reset,
            Self::Reboot => Step::Reboot,
        }
    }

    /// The devices that must be unused.
    pub fn hits<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        match self {
            Self::Reset(scope) => scope.devices(inventory),
            Self::Reboot => inventory.devices.iter().collect(),
        }
    }
}

/// The remedy that takes the most. `None` if there is no fault.
pub fn remedy_of(faults: &[&Fault]) -> Option<Remedy> {
    faults.iter().map(|fault| fault.remedy).max()
}

/// Why one of these devices is, or may be, in use. It names no user.
pub fn first_holder(devices: &[&Device]) -> Option<String> {
    for device in devices {
        let occupancy = &device.occupancy;
        if let Some(holder) = occupancy.holders.first() {
            let id = text::printable(&holder.id);
            return Some(format!("{} {id} holds {}", holder.kind, device.name));
        }
        if let Some(doubt) = &occupancy.withheld {
            return Some(format!("{} may be in use: {doubt}", device.name));
        }
    }
    None
}
