//! The ports' neighbours in a recording: the section `neighbours` of `probes.json`, by the NIC's
//! name and the port's number. A scan of a live machine asks no switch.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::kernel::recording::{Answers, Recording};
use crate::model::device::Device;
use crate::model::inventory::Inventory;
use crate::model::neighbour::Neighbour;
use crate::root::Root;

pub(crate) const SECTION: &str = "neighbours";

/// Replaces the section with the neighbours of an inventory, which is an agent's if there is one.
pub(crate) fn record(answers: &mut Answers, known: &Inventory) {
    let mut section = BTreeMap::<&str, BTreeMap<u32, &Neighbour>>::new();
    for device in &known.devices {
        for port in device.ports() {
            if let Some(neighbour) = &port.neighbour {
                let of_nic = section.entry(&device.name).or_default();
                of_nic.insert(port.number, neighbour);
            }
        }
    }

    if !section.is_empty() || answers.has_section(SECTION) {
        answers.set_section(SECTION, section);
    }
}

pub(super) fn replay(recording: &Recording<'_>, devices: &mut [Device]) {
    if !devices.iter().any(Device::is_nic) {
        return;
    }

    let section: BTreeMap<String, Value> = recording.section(SECTION).unwrap_or_default();
    for device in devices {
        let Some(nic) = &mut device.nic else { continue };
        let of_nic = section.get(&device.name).unwrap_or(&Value::Null);
        for port in &mut nic.ports {
            port.neighbour = match parse(&of_nic[port.number.to_string()]) {
                Ok(neighbour) => neighbour,
                Err(error) => {
                    let part = format!("the neighbour of {} in probes.json", device.name);
                    recording.note_damage(&part, error);
                    None
                }
            };
        }
    }
}

/// Reads the recording again if a poll has found a link that has come up, as an agent would ask a
/// live switch.
pub(super) fn replay_new_links(root: &Root, before: &[Device], polled: &mut [Device]) {
    let has_new_link = before
        .iter()
        .flat_map(Device::ports)
        .zip(polled.iter().flat_map(Device::ports))
        .any(|(old, new)| new.active == Some(true) && old.active != Some(true));
    if has_new_link && !root.is_live() {
        replay(&Recording::new(root), polled);
    }
}

fn parse(answer: &Value) -> serde_json::Result<Option<Neighbour>> {
    let Some(Neighbour { switch, name, port }) = Option::deserialize(answer)? else {
        return Ok(None);
    };
    Ok(Neighbour::new(&switch, name.as_deref(), port.as_deref()))
}
