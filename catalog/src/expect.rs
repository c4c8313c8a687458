//! What a node must have, and whether it has that.

use itertools::Itertools;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::model::device::Device;
use crate::model::health::HealthState;
use crate::model::inventory::{Inventory, UnmetExpectation};
use crate::model::nic::Nic;
use crate::select::selector::Selector;
use crate::text;

/// One `[[expect]]` entry of the config.
///
/// With a count, at least that many usable devices must be as stated. Without one, every usable
/// device must be, and there must be one. A fact that is unknown fails nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expectation {
    #[serde(rename = "match")]
    pub selector: String,
    pub count: Option<usize>,
    /// The least width of every PCIe link from the device up to the root.
    pub pcie_width: Option<u32>,
    /// The least rate of a NIC.
    pub rate_gbps: Option<f64>,
    /// The driver's whole version, or its first parts.
    #[serde(default, deserialize_with = "deserialize_version")]
    pub driver_version: Option<String>,
    /// The whole version of the firmware or the VBIOS, or its first parts.
    #[serde(default, deserialize_with = "deserialize_version")]
    pub firmware_version: Option<String>,
}

/// Whether the entries that describe a node state its versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Versions {
    Any,
    Pinned,
}

/// How one device compares with one fact that an entry states.
enum Verdict {
    Met,
    /// The device does not report the fact that has this key in the config.
    Unknown(&'static str),
    /// The device falls short. The text is worded to follow its name.
    Short(String),
}

impl Expectation {
    /// `None` if the entry is met, or while a driver has yet to say what the devices are.
    pub fn check(&self, inventory: &Inventory) -> Option<UnmetExpectation> {
        let devices = self.matching_devices(inventory);
        if self.is_met(&devices, Device::usable) {
            return None;
        }
        if inventory
            .devices
            .iter()
            .any(|device| device.health().awaits_first_answer)
        {
            return None;
        }

        let message = self.describe_failure(inventory, &devices);
        let is_due_to_cordons = self.is_met(&devices, is_usable_or_cordoned);
        let mut unmet = UnmetExpectation::new(self.selector.clone(), message, is_due_to_cordons);
        for device in devices {
            if device.usable() && self.shortfall(device).is_some() {
                unmet.devices.push(device.id.clone());
            }
        }
        Some(unmet)
    }

    /// Each stated key that cannot be checked, with a device that does not report it.
    pub fn unknowns<'a>(&self, inventory: &'a Inventory) -> Vec<(&'static str, &'a Device)> {
        let mut unknowns = Vec::new();
        for device in self.matching_devices(inventory) {
            if !device.usable() {
                continue;
            }
            for verdict in self.verdicts(device) {
                if let Verdict::Unknown(key) = verdict {
                    unknowns.push((key, device));
                }
            }
        }
        unknowns
    }

    /// The entries that this node meets as it is now.
    pub fn of(inventory: &Inventory, versions: Versions) -> Vec<Self> {
        let devices = inventory
            .devices
            .iter()
            .filter(|device| is_usable_hardware(device))
            .collect_vec();

        let mut entries = Vec::new();
        for device in &devices {
            let mut entry = Self::describing(device, selector_for(device, &devices), versions);
            let count = entry
                .matching_devices(inventory)
                .into_iter()
                .filter(|other| is_usable_hardware(other) && entry.shortfall(other).is_none())
                .count();
            entry.count = Some(count);
            if !entries.contains(&entry) {
                entries.push(entry);
            }
        }
        entries
    }

    /// An entry with no count, which states the facts of one device.
    fn describing(device: &Device, selector: String, versions: Versions) -> Self {
        let mut entry = Self {
            selector,
            pcie_width: device.vitals.pcie_width(),
            rate_gbps: rate_gbps(device),
            ..Self::default()
        };
        if versions == Versions::Pinned {
            entry.driver_version = device.driver_version.clone();
            entry.firmware_version = firmware_versions(device)
                .first()
                .map(|&version| version.to_owned());
        }
        entry
    }

    fn matching_devices<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        // A bad selector matches nothing, and `describe_failure` reports its error.
        let Ok(selector) = Selector::parse(&self.selector, inventory) else {
            return Vec::new();
        };
        inventory
            .devices
            .iter()
            .filter(|device| !device.is_set_aside() && selector.matches(device))
            .collect()
    }

    /// Whether the entry is met by those of `devices` that pass `is_counted`.
    fn is_met(&self, devices: &[&Device], is_counted: fn(&Device) -> bool) -> bool {
        let counted = devices
            .iter()
            .filter(|device| is_counted(device))
            .collect_vec();
        let good = counted
            .iter()
            .filter(|device| self.shortfall(device).is_none())
            .count();
        match self.count {
            Some(count) => good >= count,
            None => good > 0 && good == counted.len(),
        }
    }

    /// `expected 8 of gpu, found 6: gpu1 is cordoned; gpu3 is at PCIe x4, not x16`
    fn describe_failure(&self, inventory: &Inventory, devices: &[&Device]) -> String {
        let selector = &self.selector;
        if let Err(error) = Selector::parse(selector, inventory) {
            return format!("expected {selector}, but {error}");
        }

        let mut remarks = Vec::new();
        for device in devices {
            if !device.usable() {
                remarks.push((
                    format!("is {}", device.health().state),
                    device.name.as_str(),
                ));
            } else if let Some(shortfall) = self.shortfall(device) {
                remarks.push((shortfall, device.name.as_str()));
            }
        }

        let good = devices.len() - remarks.len();
        let summary = match self.count {
            Some(count) => format!("expected {count} of {selector}, found {good}"),
            None if devices.is_empty() => format!("expected {selector}, found none"),
            None => format!("{selector} is not as expected"),
        };
        if remarks.is_empty() {
            return summary;
        }

        let reasons = text::by_remark(remarks.into_iter())
            .into_iter()
            .map(|(names, remark)| format!("{names} {remark}"))
            .join("; ");
        format!("{summary}: {reasons}")
    }

    /// The first way in which a device falls short of the entry.
    fn shortfall(&self, device: &Device) -> Option<String> {
        for verdict in self.verdicts(device) {
            if let Verdict::Short(why) = verdict {
                return Some(why);
            }
        }
        None
    }

    /// One verdict for each fact that the entry states.
    fn verdicts(&self, device: &Device) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        if let Some(least) = self.pcie_width {
            verdicts.push(check_pcie_width(device, least));
        }
        if let Some(least) = self.rate_gbps {
            verdicts.push(check_rate(device, least));
        }
        if let Some(wanted) = &self.driver_version {
            verdicts.push(check_driver(device, wanted));
        }
        if let Some(wanted) = &self.firmware_version {
            verdicts.push(check_firmware(device, wanted));
        }
        verdicts
    }
}

fn check_pcie_width(device: &Device, least: u32) -> Verdict {
    match device.vitals.pcie_width() {
        None => Verdict::Unknown("pcie_width"),
        Some(width) if width >= least => Verdict::Met,
        Some(width) => Verdict::Short(format!("is at PCIe x{width}, not x{least}")),
    }
}

fn check_rate(device: &Device, least: f64) -> Verdict {
    match rate_gbps(device) {
        None => Verdict::Unknown("rate_gbps"),
        Some(rate) if rate >= least => Verdict::Met,
        Some(rate) => Verdict::Short(format!("runs at {rate} Gb/s, not {least}")),
    }
}

fn check_driver(device: &Device, wanted: &str) -> Verdict {
    match &device.driver_version {
        None => Verdict::Unknown("driver_version"),
        Some(version) if matches_version(version, wanted) => Verdict::Met,
        Some(version) => Verdict::Short(format!("has driver {version}, not {wanted}")),
    }
}

fn check_firmware(device: &Device, wanted: &str) -> Verdict {
    let versions = firmware_versions(device);
    if versions
        .iter()
        .any(|version| matches_version(version, wanted))
    {
        return Verdict::Met;
    }
    match versions.first() {
        Some(version) => Verdict::Short(format!("has firmware {version}, not {wanted}")),
        None => Verdict::Unknown("firmware_version"),
    }
}

/// Whether `wanted` is the whole of `version`, or its first parts.
fn matches_version(version: &str, wanted: &str) -> bool {
    let version = version.to_lowercase();
    let wanted = wanted.trim().to_lowercase();
    version
        .strip_prefix(&wanted)
        .is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
}

/// The versions that an entry's `firmware_version` may mean: the VBIOS's, then the firmware's.
fn firmware_versions(device: &Device) -> Vec<&str> {
    let mut versions = Vec::new();
    if let Some(version) = &device.vitals.vbios_version {
        versions.push(version.as_str());
    }
    if let Some(version) = &device.vitals.firmware_version {
        versions.push(version.as_str());
    }
    versions
}

fn rate_gbps(device: &Device) -> Option<f64> {
    device.nic.as_ref().and_then(Nic::rate_gbps)
}

fn is_usable_hardware(device: &Device) -> bool {
    device.usable() && device.is_physical()
}

fn is_usable_or_cordoned(device: &Device) -> bool {
    device.usable() || device.health().state == HealthState::Cordoned
}

/// The device's kind, followed by its model if `devices` has other models of that kind.
fn selector_for(device: &Device, devices: &[&Device]) -> String {
    let has_other_models = devices
        .iter()
        .any(|other| other.kind == device.kind && other.label_model() != device.label_model());
    let model = text::words(device.label_model().unwrap_or_default()).join("-");
    if has_other_models && !model.is_empty() {
        format!("{}:{model}", device.kind)
    } else {
        device.kind.to_string()
    }
}

/// A version as the config has it.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a version needs quotes, as in \"570.86\"")]
enum WrittenVersion {
    Text(String),
    WholeNumber(u64),
}

/// An entry that no version could meet would drain every node, so it is refused.
fn deserialize_version<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    let text = match Option::deserialize(deserializer)? {
        Some(WrittenVersion::Text(text)) => text,
        Some(WrittenVersion::WholeNumber(number)) => number.to_string(),
        None => return Ok(None),
    };
    if !text.trim().starts_with(char::is_alphanumeric) || text.contains('*') {
        return Err(D::Error::custom(format!(
            "{text:?} is not a version or its first parts, such as \"570\""
        )));
    }
    Ok(Some(text))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::health::Health;
    use crate::tests::inventory_of;

    fn parse_driver_version(json: &str) -> Option<String> {
        let entry = format!(r#"{{"match": "gpu", "driver_version": {json}}}"#);
        serde_json::from_str::<Expectation>(&entry)
            .ok()?
            .driver_version
    }

    #[test]
    fn a_version_may_be_a_whole_number_and_no_comparison() {
        assert_eq!(parse_driver_version("570").as_deref(), Some("570"));
        for json in [r#"">=570""#, r#""""#, r#""570.*""#, "570.10"] {
            assert_eq!(parse_driver_version(json), None, "{json}");
        }
    }

    #[test]
    fn every_built_in_machine_meets_its_own_entries() {
        for demo in crate::demo::all() {
            let inventory = inventory_of(demo.name);
            for entry in Expectation::of(&inventory, Versions::Pinned) {
                assert!(entry.count > Some(0), "{}", demo.name);
                assert_eq!(entry.check(&inventory), None, "{}", demo.name);
            }
        }
    }

    #[test]
    fn an_upgrade_fails_only_entries_that_pin_versions() {
        let before = inventory_of("h100");
        let mut after = before.clone();
        for device in &mut after.devices {
            device.driver_version = Some("999.1".to_owned());
            device.vitals.vbios_version = Some("99.0".to_owned());
        }

        for (versions, is_met) in [(Versions::Any, true), (Versions::Pinned, false)] {
            let entries = Expectation::of(&before, versions);
            assert_eq!(
                entries.iter().all(|entry| entry.check(&after).is_none()),
                is_met
            );
        }
    }

    #[test]
    fn the_message_names_the_devices_and_a_cordon_is_told_apart() {
        let mut inventory = inventory_of("h100");
        let entry = Expectation::of(&inventory, Versions::Any).remove(0);
        inventory.devices[1].set_health(Health::new(HealthState::Cordoned, "fan", ""));
        assert!(entry.check(&inventory).unwrap().is_due_to_cordons);

        inventory.devices[3].vitals.pcie[1].width = 4;
        let unmet = entry.check(&inventory).unwrap();
        assert_eq!(
            unmet.message,
            "expected 8 of gpu, found 6: gpu1 is cordoned; gpu3 is at PCIe x4, not x16"
        );
        assert!(!unmet.is_due_to_cordons);
    }

    #[test]
    fn a_version_matches_only_in_whole_parts() {
        assert!(matches_version("570.86.15", "570"));
        assert!(matches_version("570.86.15", "570.86.15"));
        assert!(!matches_version("570.86.15", "57"));
        assert!(!matches_version("570.86.15", "570.8"));
    }
}
