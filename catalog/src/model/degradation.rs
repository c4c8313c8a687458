//! Which devices are degraded.
//!
//! Each device is compared with its own best and with its peers, which are the node's usable cards
//! of the same family and PCI id. A card is among its own peers.

use itertools::Itertools;

use crate::model::device::{Device, LinkKind};
use crate::model::gpudirect;
use crate::model::health::HealthState;
use crate::model::nic::NicForm;
use crate::model::nic_role::NicRole;
use crate::model::problem::{Problem, ProblemCode};
use crate::model::vitals::{AER_CORRECTABLE, AER_FATAL, AER_FATAL_BELOW, AER_NONFATAL, PcieHop};

/// The count from which each counter is worth a warning. Healthy links gather a few errors over the
/// months.
const ERROR_LIMITS: [(&str, u64); 8] = [
    (AER_FATAL, 1),
    (AER_FATAL_BELOW, 1),
    (AER_NONFATAL, 1),
    (AER_CORRECTABLE, 1000),
    ("symbol_error", 100),
    ("port_rcv_errors", 100),
    ("link_error_recovery", 10),
    (FLAPS, 5),
];
const FLAPS: &str = "link_downed";

/// Sets every device's warnings.
pub(crate) fn judge(devices: &mut [Device]) {
    // A card counts once, however many partitions it has. One with no address goes by its id.
    let cards_by_model = devices
        .iter()
        .filter(|device| can_serve(device))
        .unique_by(|device| device.pci.ok_or(&device.id))
        .into_group_map_by(|card| (card.pci_id, card.family));

    let mut all_warnings = Vec::with_capacity(devices.len());
    for device in devices.iter() {
        let warnings = match cards_by_model.get(&(device.pci_id, device.family)) {
            Some(peers) if can_serve(device) => warnings_of(device, peers, devices),
            _ => Vec::new(),
        };
        all_warnings.push(warnings);
    }

    for (device, warnings) in devices.iter_mut().zip(all_warnings) {
        (device.warnings, device.vitals.hidden_warnings) = if device.usable() {
            (warnings, Vec::new())
        } else {
            (Vec::new(), warnings)
        };
    }
}

/// Whether the device is usable, or will be once its faults are acknowledged.
fn can_serve(device: &Device) -> bool {
    let is_unhealthy = device.health().state == HealthState::Unhealthy;
    device.usable() || (is_unhealthy && device.faults().iter().all(|fault| fault.latched))
}

fn warnings_of(device: &Device, peers: &[&Device], all: &[Device]) -> Vec<Problem> {
    let mut warnings = Vec::new();
    if let Some(message) = check_pcie_links(device, peers) {
        warnings.push(Problem::warning(ProblemCode::PcieLink, message));
    }
    if let Some(message) = check_busy_speed(device, peers) {
        warnings.push(Problem::warning(ProblemCode::PcieLink, message));
    }
    if let Some(message) = check_link_rate(device, peers, all) {
        warnings.push(Problem::warning(ProblemCode::LinkRate, message));
    }
    if let Some(message) = check_peer_links(device, peers) {
        warnings.push(Problem::warning(ProblemCode::PeerLinks, message));
    }
    if let Some(message) = check_error_counters(device, peers) {
        warnings.push(Problem::warning(ProblemCode::Errors, message));
    }
    for message in check_bridge_errors(device) {
        warnings.push(Problem::warning(ProblemCode::Errors, message));
    }
    if let Some(cause) = &device.vitals.slowdown {
        let message = format!("{cause} is slowing it");
        warnings.push(Problem::warning(ProblemCode::Slowdown, message));
    }
    warnings.extend(gpudirect::warnings(device, all));
    warnings.extend_from_slice(&device.driver_warnings);
    one_for_each_code(warnings)
}

/// The metrics and the history tell a device's warnings apart by their codes alone.
fn one_for_each_code(warnings: Vec<Problem>) -> Vec<Problem> {
    let mut merged: Vec<Problem> = Vec::new();
    for warning in warnings {
        match merged.iter_mut().find(|other| other.code == warning.code) {
            Some(same) => same.message = format!("{}; {}", same.message, warning.message),
            None => merged.push(warning),
        }
    }
    merged
}

/// Describes a GPU's own link if it stays slow while the GPU is busy.
fn check_busy_speed(device: &Device, peers: &[&Device]) -> Option<String> {
    let own = device.vitals.busy_speed?;
    let (speed, best) = (own.speed_gts, own.best_speed_gts);
    let is_link_known = device.vitals.pcie.first().map(|hop| hop.from) == device.pci;
    if !own.is_current || !is_link_known || speed >= best {
        return None;
    }

    let speeds = peers
        .iter()
        .filter_map(|peer| peer.vitals.busy_speed)
        .map(|other| Some(other.speed_gts))
        .collect_vec();
    if is_by_design(speed, best, &speeds) {
        return None;
    }
    Some(format!(
        "its PCIe link is degraded: {speed} of {best} GT/s under load"
    ))
}

/// Describes the first degraded link on the way from the device up to the root.
fn check_pcie_links(device: &Device, peers: &[&Device]) -> Option<String> {
    for (level, hop) in device.vitals.pcie.iter().enumerate() {
        let shortfalls = pcie_shortfalls(hop, level, peers);
        if shortfalls.is_empty() {
            continue;
        }

        let link = if device.pci == Some(hop.from) {
            "its PCIe link".to_owned()
        } else {
            format!("the PCIe link of the bridge {} above it", hop.from)
        };
        return Some(format!("{link} is degraded: {}", shortfalls.join(", ")));
    }
    None
}

/// The ways in which a link falls short of its best: `x8 of x16`, `8 of 16 GT/s`.
fn pcie_shortfalls(hop: &PcieHop, level: usize, peers: &[&Device]) -> Vec<String> {
    let mut shortfalls = Vec::new();

    if hop.width < hop.best_width {
        let widths = hops_at(level, peers)
            .map(|other| Some(f64::from(other.width)))
            .collect_vec();
        if !is_by_design(hop.width.into(), hop.best_width.into(), &widths) {
            shortfalls.push(format!("x{} of x{}", hop.width, hop.best_width));
        }
    }

    if let (Some(speed), Some(best)) = (hop.speed_gts, hop.best_speed_gts)
        && speed < best
    {
        let speeds = hops_at(level, peers)
            .map(|other| other.speed_gts)
            .collect_vec();
        if !is_by_design(speed, best, &speeds) {
            shortfalls.push(format!("{speed} of {best} GT/s"));
        }
    }

    shortfalls
}

/// The distinct links that are `level` hops above these cards.
fn hops_at<'a>(level: usize, cards: &'a [&Device]) -> impl Iterator<Item = &'a PcieHop> {
    cards
        .iter()
        .filter_map(move |card| card.vitals.pcie.get(level))
        .unique_by(|hop| hop.from)
}

/// Several links that are all held back alike, and not by much, are the board's design.
fn is_by_design(value: f64, best: f64, peer_values: &[Option<f64>]) -> bool {
    peer_values.len() > 1
        && peer_values.iter().all(|&other| other == Some(value))
        && value >= best / 2.0
}

/// Describes a NIC's link if it is slower than is usual among the peers that have the same role.
fn check_link_rate(device: &Device, peers: &[&Device], all: &[Device]) -> Option<String> {
    let own = physical_rate(device)?;
    if !peers.iter().any(|peer| physical_rate(peer) > Some(own)) {
        return None;
    }

    let role = NicRole::of(device, all);
    let rates = peers
        .iter()
        .filter(|peer| NicRole::of(peer, all) == role)
        .filter_map(|peer| physical_rate(peer))
        .collect_vec();
    let usual = usual_rate(&rates, &role)?;
    if own < usual {
        Some(format!(
            "its link runs at {own} Gb/s, and those of like NICs at {usual}"
        ))
    } else {
        None
    }
}

/// The rate of a physical NIC, in Gb/s.
fn physical_rate(device: &Device) -> Option<f64> {
    match &device.nic {
        Some(nic) if nic.form == NicForm::Physical => nic.rate_gbps(),
        _ => None,
    }
}

/// The rate that the NICs of one role are meant to have, if their actual rates show it.
fn usual_rate(rates: &[f64], role: &NicRole<'_>) -> Option<f64> {
    // The NICs that carry the jobs' traffic are all meant to be alike, so two fast ones are proof
    // enough.
    let best = rates.iter().copied().reduce(f64::max)?;
    let at_best = rates.iter().filter(|&&rate| rate >= best).count();
    if role.is_beside_accelerator && at_best > 1 {
        return Some(best);
    }

    let mode = Mode::of(rates.iter().copied())?;
    let is_majority = 2 * mode.count > rates.len();
    if is_majority { Some(mode.value) } else { None }
}

/// Describes a card's NVLinks or XGMI links if fewer of them are up than on its peers.
fn check_peer_links(device: &Device, peers: &[&Device]) -> Option<String> {
    let own = device.vitals.live_links?;
    let counts = peers.iter().filter_map(|peer| peer.vitals.live_links);
    let usual = Mode::of(counts.filter(|&count| count > 0).map(f64::from))?;
    let kind = peers.iter().find_map(|peer| peer.links.first())?.kind;

    // A PCIe card may have no bridge on purpose.
    let should_have_links =
        own > 0 || kind == LinkKind::NvSwitch || (kind == LinkKind::Xgmi && usual.count > 4);
    if !should_have_links || f64::from(own) >= usual.value {
        return None;
    }

    let links = if kind == LinkKind::Xgmi {
        "XGMI links"
    } else {
        "NVLinks"
    };
    Some(format!(
        "{own} of its {links} are up, and a like card has {}",
        usual.value
    ))
}

/// Lists the error counters that have reached their limits.
fn check_error_counters(device: &Device, peers: &[&Device]) -> Option<String> {
    let mut high = Vec::new();
    for (name, limit) in ERROR_LIMITS {
        let count = error_count(device, name);
        if count < limit {
            continue;
        }
        if name == FLAPS && count.saturating_sub(shared_flaps(device, peers)) < limit {
            continue;
        }
        high.push(format!("{name} {count}"));
    }

    if high.is_empty() {
        return None;
    }
    Some(format!("its link has counted errors: {}", high.join(", ")))
}

/// Describes each bridge above the device whose counters have reached their limits.
fn check_bridge_errors(device: &Device) -> Vec<String> {
    let mut messages = Vec::new();
    for (bridge, errors) in &device.vitals.bridge_errors {
        let mut high = Vec::new();
        for (name, limit) in ERROR_LIMITS {
            if let Some(count) = errors.get(name).filter(|&&count| count >= limit) {
                high.push(format!("{name} {count}"));
            }
        }
        if !high.is_empty() {
            let high = high.join(", ");
            messages.push(format!(
                "the bridge {bridge} above it has counted errors: {high}"
            ));
        }
    }
    messages
}

fn error_count(device: &Device, name: &str) -> u64 {
    device.vitals.errors.get(name).copied().unwrap_or(0)
}

/// How often every other peer's link has gone down. Each restart of a switch takes all links down
/// once, which is not this device's fault.
fn shared_flaps(device: &Device, peers: &[&Device]) -> u64 {
    peers
        .iter()
        .filter(|peer| peer.pci != device.pci)
        .map(|peer| error_count(peer, FLAPS))
        .min()
        .unwrap_or(0)
}

/// The most common of some values, and how many have it.
struct Mode {
    value: f64,
    count: usize,
}

impl Mode {
    /// Of two values that are equally common, the higher one wins.
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let runs = values.sorted_by(f64::total_cmp).dedup_with_count();
        let (count, value) = runs.max_by_key(|(count, _)| *count)?;
        Some(Self { value, count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::vitals::BusySpeed;
    use crate::tests::inventory_of;

    /// The warnings of a node with 8 GPUs and then 8 NICs, after a change to each device.
    fn warned(change: impl Fn(usize, &mut Device)) -> String {
        let mut devices = inventory_of("h100").devices;
        for (at, device) in devices.iter_mut().enumerate() {
            change(at, device);
        }
        judge(&mut devices);

        let mut warnings = Vec::new();
        for device in &devices {
            for warning in &device.warnings {
                warnings.push(format!("{} {}", device.name, warning.code));
            }
        }
        warnings.join(", ")
    }

    fn with_widths(width: fn(usize) -> u32) -> String {
        warned(|at, device| device.vitals.pcie[0].width = width(at))
    }

    fn slow_down(device: &mut Device) {
        if let Some(nic) = &mut device.nic {
            nic.ports[0].rate_gbps = Some(100.0);
        }
    }

    fn with_slow_nics(is_slow: fn(usize) -> bool) -> String {
        warned(|at, device| {
            if is_slow(at) {
                slow_down(device);
            }
        })
    }

    /// Every NIC but the first has flapped 20 times.
    fn with_flaps_of_first_nic(count: u64) -> String {
        warned(|at, device| {
            if device.is_nic() {
                let flaps = if at == 8 { count } else { 20 };
                device.vitals.errors.insert(FLAPS.to_owned(), flaps);
            }
        })
    }

    #[test]
    fn a_narrow_link_is_a_design_only_if_all_are_alike() {
        assert_eq!(
            with_widths(|at| if at == 3 { 8 } else { 16 }),
            "gpu3 pcie_link"
        );
        assert_eq!(with_widths(|_| 8), "");

        let all_gpus_far_below = with_widths(|at| if at < 8 { 2 } else { 16 });
        assert_eq!(all_gpus_far_below.matches("gpu").count(), 8);
    }

    /// The first GPUs were last busy at these speeds, and the first of them may still be.
    fn with_busy_speeds(speeds: &[f64], is_current: bool) -> String {
        warned(|at, device| {
            device.vitals.busy_speed = speeds.get(at).map(|&speed_gts| BusySpeed {
                speed_gts,
                best_speed_gts: 32.0,
                is_current: is_current && at == 0,
            });
        })
    }

    #[test]
    fn a_gpus_slow_link_counts_only_under_load_and_unless_it_is_the_design() {
        assert_eq!(with_busy_speeds(&[16.0, 32.0], true), "gpu0 pcie_link");
        assert_eq!(with_busy_speeds(&[16.0, 32.0], false), "");
        assert_eq!(with_busy_speeds(&[16.0, 16.0], true), "");
        assert_eq!(with_busy_speeds(&[5.0, 5.0], true), "gpu0 pcie_link");
    }

    #[test]
    fn two_findings_with_one_code_are_one_warning() {
        let both = warned(|at, device| {
            if at == 0 {
                device.vitals.errors.insert("aer_fatal".to_owned(), 1);
                device.driver_warnings = vec![Problem::warning(ProblemCode::Errors, "replays")];
            }
        });
        assert_eq!(both, "gpu0 errors");
    }

    #[test]
    fn a_slow_nic_is_compared_only_with_those_of_its_role() {
        assert_eq!(with_slow_nics(|at| at == 9), "mlx5_1 link_rate");
        assert_eq!(with_slow_nics(|at| at >= 9).matches("link_rate").count(), 0);
        assert_eq!(with_slow_nics(|at| at > 10).matches("link_rate").count(), 5);

        let for_storage = warned(|at, device| {
            device.vitals.board_id = None;
            if at == 9 {
                slow_down(device);
                device.vitals.board_id = Some("other".to_owned());
            }
        });
        assert_eq!(for_storage, "");
    }

    #[test]
    fn flaps_that_all_links_share_are_no_warning() {
        assert_eq!(with_flaps_of_first_nic(22), "");
        assert_eq!(with_flaps_of_first_nic(25), "mlx5_0 errors");
    }
}
