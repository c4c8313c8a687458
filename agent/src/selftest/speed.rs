//! Judges a speed by the link's own rate and by like devices, so that no table of models is needed.

use std::str::FromStr;

use devagent_catalog::{BuiltInTest, Device, NicForm, PcieHop, RATED_SPEED};
use itertools::Itertools;

use crate::protocol::selftest::{LIKE_SPEED, TestResult, describe_speed};

/// A sound link gives two thirds of its rate or more, and one at half its width less than half.
const LEAST_OF_RATE: f64 = 0.5;
const LEAST_OF_LIKE_DEVICES: f64 = 0.75;

/// Adds to each result the speeds that it is compared with, and a warning if it is slow.
pub(super) fn judge(results: &mut [(&Device, TestResult)]) {
    for index in 0..results.len() {
        let like = speed_of_like_devices(index, results);
        let (device, result) = &mut results[index];
        let Some(speed) = result.speed() else {
            continue;
        };
        if is_software(device) {
            continue;
        }

        if let Some(rate) = link_rate(device, &result.test) {
            result.figures.insert(RATED_SPEED.to_owned(), rate);
        }
        if let Some(like) = like {
            result.figures.insert(LIKE_SPEED.to_owned(), like);
        }

        let rate = result.figures.get(RATED_SPEED).copied();
        let comparison = match (like, rate) {
            (Some(like), _) if speed < like * LEAST_OF_LIKE_DEVICES => {
                format!("like devices give {}", describe_speed(like))
            }
            (_, Some(rate)) if speed < rate * LEAST_OF_RATE => {
                format!("it is rated at {}", describe_speed(rate))
            }
            _ => continue,
        };
        let (test, speed) = (&result.test, describe_speed(speed));
        result.warning = Some(format!("{test} gave {speed}, where {comparison}"));
    }
}

fn is_software(device: &Device) -> bool {
    let nic = device.nic.as_ref();
    nic.is_some_and(|nic| nic.form == NicForm::Software)
}

/// The median of the other devices of the same design, or the higher of the two in the middle.
fn speed_of_like_devices(index: usize, results: &[(&Device, TestResult)]) -> Option<f64> {
    let (device, result) = &results[index];
    let speeds = results
        .iter()
        .filter(|(other, its)| other.id != device.id && its.test == result.test)
        .filter(|(other, _)| is_like(device, other, &result.test))
        .filter_map(|(_, its)| its.speed())
        .sorted_by(f64::total_cmp)
        .collect_vec();
    speeds.get(speeds.len() / 2).copied()
}

/// One model may sit in a narrow slot, or lack a bridge to a peer, on purpose.
fn is_like(device: &Device, other: &Device, test: &str) -> bool {
    let has_like_links = match BuiltInTest::from_str(test) {
        Ok(BuiltInTest::PeerCopy) => {
            device.links.is_empty() == other.links.is_empty()
                && pcie_rate(device) == pcie_rate(other)
        }
        _ => link_rate(device, test) == link_rate(other, test),
    };
    has_like_links
        && device.pci_id == other.pci_id
        && device.model == other.model
        && device
            .partition
            .as_ref()
            .map(|partition| &partition.profile)
            == other.partition.as_ref().map(|partition| &partition.profile)
}

/// The most GB/s that the links in a test's way can carry. A device that has only a share of its
/// card's links has no rate.
fn link_rate(device: &Device, test: &str) -> Option<f64> {
    if device.partition.is_some() || !device.is_physical() {
        return None;
    }
    match BuiltInTest::from_str(test) {
        Ok(BuiltInTest::HostCopy) => pcie_rate(device),
        Ok(BuiltInTest::Transfer | BuiltInTest::PeerTransfer) => {
            let port = device.nic.as_ref()?.rate_gbps()? / 8.0;
            Some(pcie_rate(device).map_or(port, |pcie| pcie.min(port)))
        }
        _ => None,
    }
}

/// What the narrowest link to the host could carry at its best.
fn pcie_rate(device: &Device) -> Option<f64> {
    let rates: Option<Vec<f64>> = device.vitals.pcie.iter().map(hop_rate).collect();
    rates?.into_iter().reduce(f64::min)
}

fn hop_rate(hop: &PcieHop) -> Option<f64> {
    let gigatransfers = hop.best_speed_gts?;
    // The first two generations send 10 bits for 8, and the later ones about 130 for 128.
    let payload = if gigatransfers < 8.0 {
        0.8
    } else {
        128.0 / 130.0
    };
    Some(gigatransfers * payload * f64::from(hop.best_width) / 8.0)
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{Inventory, Root, SPEED};

    use super::*;

    /// The warnings of the first GPUs, if they give these speeds.
    fn warnings(inventory: &Inventory, test: &str, speeds: &[f64]) -> Vec<String> {
        let mut results = Vec::new();
        for (device, speed) in inventory.devices.iter().zip(speeds) {
            let figures = [(SPEED.to_owned(), *speed)].into();
            results.push((device, TestResult::new(&device.name, test, Ok(figures))));
        }
        judge(&mut results);

        let mut warnings = Vec::new();
        for (device, result) in results {
            if let Some(warning) = result.warning {
                warnings.push(format!("{}: {warning}", device.name));
            }
        }
        warnings
    }

    fn eight_gpus() -> Inventory {
        let tree = devagent_catalog::demo::tree("h100").unwrap();
        let mut inventory = devagent_catalog::scan(&Root::from(tree), None);
        for device in &mut inventory.devices {
            device.vitals.pcie = vec![PcieHop {
                from: "0000:01:00.0".parse().unwrap(),
                width: 16,
                best_width: 16,
                speed_gts: None,
                best_speed_gts: Some(32.0),
            }];
        }
        inventory
    }

    #[test]
    fn a_device_is_slow_beside_its_fellows_or_beside_its_link() {
        let node = eight_gpus();
        assert_eq!(
            warnings(&node, "bandwidth", &[3000.0, 1500.0, 2900.0]),
            ["gpu1: bandwidth gave 1500 GB/s, where like devices give 3000 GB/s"]
        );
        assert_eq!(
            warnings(&node, "host-copy", &[26.0]),
            ["gpu0: host-copy gave 26.0 GB/s, where it is rated at 63.0 GB/s"]
        );
        assert!(warnings(&node, "host-copy", &[55.0, 48.0, 52.0]).is_empty());
        assert!(warnings(&node, "bandwidth", &[1.0]).is_empty());
    }

    #[test]
    fn a_card_in_a_narrow_slot_is_not_compared_with_the_others() {
        let mut node = eight_gpus();
        node.devices[1].vitals.pcie[0].best_width = 4;
        assert!(warnings(&node, "host-copy", &[55.0, 13.0, 55.0]).is_empty());
    }
}
