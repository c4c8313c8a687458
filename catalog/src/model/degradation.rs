//! Which devices are degraded. Each is compared with its own best, and with the like devices beside it.

use itertools::Itertools;

use crate::model::device::{Device, LinkKind};
use crate::model::nic::{Nic, NicForm};
use crate::model::pci::PciAddress;
use crate::model::problem::{Problem, ProblemCode};
use crate::model::vitals::PcieHop;

/// The count from which each counter is worth a warning. Healthy links gather a few errors over the months.
const ERROR_LIMITS: [(&str, u64); 7] = [
    ("aer_fatal", 1),
    ("aer_nonfatal", 1),
    ("aer_correctable", 1000),
    ("symbol_error", 100),
    ("port_rcv_errors", 100),
    ("link_error_recovery", 10),
    (FLAPS, 5),
];
const FLAPS: &str = "link_downed";

/// Sets every device's warnings.
pub(crate) fn judge(devices: &mut [Device]) {
    // A card counts once, however many partitions it has.
    let cards = devices.iter().filter(|device| device.usable()).unique_by(|device| device.pci.ok_or(&device.id));
    let designs = cards.into_group_map_by(|card| (card.pci_id, card.family));
    let of_device = |device: &Device| {
        let Some(like) = designs.get(&(device.pci_id, device.family)).filter(|_| device.usable()) else {
            return Vec::new();
        };
        let found = [
            (ProblemCode::PcieLink, pcie_link(device, like)),
            (ProblemCode::LinkRate, link_rate(device, like, devices)),
            (ProblemCode::PeerLinks, peer_links(device, like)),
            (ProblemCode::Errors, errors(device, like)),
            (ProblemCode::Slowdown, device.vitals.slowdown.as_ref().map(|cause| format!("{cause} is slowing it"))),
        ];
        found.into_iter().filter_map(|(code, message)| Some(Problem::warning(code, message?))).collect()
    };
    let warnings = devices.iter().map(of_device).collect_vec();
    devices.iter_mut().zip(warnings).for_each(|(device, warnings)| device.warnings = warnings);
}

/// The most common value, the higher of two that are as common, and how many have it.
fn most_common(values: impl Iterator<Item = f64>) -> Option<(f64, usize)> {
    let runs = values.sorted_by(f64::total_cmp).dedup_with_count();
    runs.max_by_key(|(count, _)| *count).map(|(count, value)| (value, count))
}

fn pcie_link(device: &Device, like: &[&Device]) -> Option<String> {
    let describe = |(level, hop): (usize, &PcieHop)| {
        let same_level = || like.iter().filter_map(|card| card.vitals.pcie.get(level)).unique_by(|hop| hop.from);
        // Several links that are all held back alike, and not by much, are the board's design.
        let is_design = |value: fn(&PcieHop) -> Option<f64>, best: f64| {
            same_level().count() > 1
                && same_level().all(|other| value(other) == value(hop))
                && value(hop) >= Some(best / 2.0)
        };
        let is_narrow = hop.width < hop.best_width && !is_design(|hop| Some(hop.width.into()), hop.best_width.into());
        let speeds = hop
            .speed_gts
            .zip(hop.best_speed_gts)
            .filter(|&(speed, best)| speed < best && !is_design(|hop| hop.speed_gts, best));
        let faults = [
            is_narrow.then(|| format!("x{} of x{}", hop.width, hop.best_width)),
            speeds.map(|(speed, best)| format!("{speed} of {best} GT/s")),
        ];
        let faults = Some(faults.into_iter().flatten().join(", ")).filter(|faults| !faults.is_empty())?;
        Some(match Some(hop.from) == device.pci {
            true => format!("its PCIe link is degraded: {faults}"),
            false => format!("the PCIe link of the bridge {} above it is degraded: {faults}", hop.from),
        })
    };
    device.vitals.pcie.iter().enumerate().find_map(describe)
}

/// Whether a PCIe switch joins the NIC to an accelerator, as it does those that carry the jobs' traffic.
fn is_beside_accelerator(nic: &Device, all: &[Device]) -> bool {
    fn switch(device: &Device) -> Option<&str> {
        let path = device.pci_path.as_deref()?;
        Some(&path[..path.match_indices('/').nth(2)?.0])
    }
    switch(nic).is_some_and(|own| all.iter().any(|other| !other.is_nic() && switch(other) == Some(own)))
}

fn link_rate(device: &Device, like: &[&Device], all: &[Device]) -> Option<String> {
    let rate = |nic: &Device| nic.nic.as_ref().filter(|nic| nic.form == NicForm::Physical).and_then(Nic::rate_gbps);
    let own = rate(device).filter(|&own| like.iter().any(|other| rate(other) > Some(own)))?;
    // A NIC for storage may have the same chip. It is on another board, fabric or switch, or has a second function.
    let role = |nic: &Device| {
        let has_twin = all.iter().any(|other| {
            other.is_physical()
                && other.pci.zip(nic.pci).is_some_and(|(a, b)| a != b && PciAddress { function: b.function, ..a } == b)
        });
        (
            nic.vitals.board_id.clone(),
            nic.nic.as_ref().and_then(|nic| nic.fabric),
            has_twin,
            is_beside_accelerator(nic, all),
        )
    };
    let rates = like.iter().filter(|other| role(other) == role(device)).filter_map(|other| rate(other)).collect_vec();
    let (usual, count) = most_common(rates.iter().copied())?;
    let best = rates.iter().copied().reduce(f64::max)?;
    // The NICs that carry the jobs' traffic are all meant to be alike, so two fast ones are proof enough.
    let is_best_usual = is_beside_accelerator(device, all) && rates.iter().filter(|&&rate| rate >= best).count() > 1;
    let usual = if is_best_usual { best } else { Some(usual).filter(|_| 2 * count > rates.len())? };
    (own < usual).then(|| format!("its link runs at {own} Gb/s, and those of like NICs at {usual}"))
}

fn peer_links(device: &Device, like: &[&Device]) -> Option<String> {
    let own = device.vitals.live_links?;
    let counts = like.iter().filter_map(|card| card.vitals.live_links).collect_vec();
    let (usual, count) = most_common(counts.iter().filter(|&&count| count > 0).map(|&count| count.into()))?;
    let kind = like.iter().find_map(|card| card.links.first())?.kind;
    // A PCIe card may have no bridge on purpose.
    let should_have_links = own > 0 || kind == LinkKind::NvSwitch || (kind == LinkKind::Xgmi && count > 4);
    let links = if kind == LinkKind::Xgmi { "XGMI links" } else { "NVLinks" };
    (f64::from(own) < usual && should_have_links)
        .then(|| format!("{own} of its {links} are up, and a like card has {usual}"))
}

fn errors(device: &Device, like: &[&Device]) -> Option<String> {
    let count = |device: &Device, name: &str| device.vitals.errors.get(name).copied().unwrap_or(0);
    // Each restart of a switch takes all links down once.
    let shared_flaps =
        || like.iter().filter(|other| other.pci != device.pci).map(|other| count(other, FLAPS)).min().unwrap_or(0);
    let is_high = |&&(name, limit): &&(&str, u64)| {
        count(device, name) >= limit && (name != FLAPS || count(device, name).saturating_sub(shared_flaps()) >= limit)
    };
    let high =
        ERROR_LIMITS.iter().filter(is_high).map(|(name, _)| format!("{name} {}", count(device, name))).join(", ");
    (!high.is_empty()).then(|| format!("its link has counted errors: {high}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::inventory_of;

    fn warned(change: impl Fn(usize, &mut Device)) -> String {
        let mut devices = inventory_of("h100").devices;
        devices.iter_mut().enumerate().for_each(|(at, device)| change(at, device));
        judge(&mut devices);
        devices
            .iter()
            .flat_map(|device| device.warnings.iter().map(|warning| format!("{} {}", device.name, warning.code)))
            .join(", ")
    }

    #[test]
    fn a_narrow_link_is_a_design_only_if_all_are_alike() {
        assert_eq!(warned(|at, device| device.vitals.pcie[0].width = if at == 3 { 8 } else { 16 }), "gpu3 pcie_link");
        assert_eq!(warned(|_, device| device.vitals.pcie[0].width = 8), "");
        assert_eq!(
            warned(|at, device| device.vitals.pcie[0].width = if at < 8 { 2 } else { 16 }).matches("gpu").count(),
            8
        );
    }

    #[test]
    fn a_slow_nic_is_compared_only_with_those_of_its_role() {
        let slow = |at: usize, device: &mut Device| {
            device.nic.iter_mut().filter(|_| at == 9).for_each(|nic| nic.ports[0].rate_gbps = Some(100.0))
        };
        assert_eq!(warned(slow), "mlx5_1 link_rate");
        assert_eq!(warned(|at, device| slow(at.min(9), device)).matches("link_rate").count(), 0);
        assert_eq!(warned(|at, device| slow(if at > 10 { 9 } else { 0 }, device)).matches("link_rate").count(), 5);
        let for_storage = |at: usize, device: &mut Device| {
            slow(at, device);
            device.vitals.board_id = (at == 9).then(|| "other".to_owned());
        };
        assert_eq!(warned(for_storage), "");
    }

    #[test]
    fn flaps_that_all_links_share_are_no_warning() {
        let flapped = |most: u64| {
            warned(|at, device| {
                device
                    .vitals
                    .errors
                    .extend(device.is_nic().then(|| (FLAPS.to_owned(), if at == 8 { most } else { 20 })))
            })
        };
        assert_eq!([flapped(22), flapped(25)], ["", "mlx5_0 errors"]);
    }
}
