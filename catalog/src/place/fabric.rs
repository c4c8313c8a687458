//! Works out a node's usual fabric: the one that it would choose if the NICs that once worked were
//! still healthy. Like nodes choose that fabric, so a fault must not move a job off it.

use itertools::Itertools;

use crate::model::degradation;
use crate::model::device::{Device, DeviceId};
use crate::model::health::Health;
use crate::model::nic::{Fabric, Nic, Port};
use crate::model::nic_rank::{NicRanking, SLOWER_BY, is_ethernet};
use crate::model::owner::Owner;
use crate::model::problem::ProblemCode;
use crate::model::settings::PortSettings;
use crate::text;

/// A port's rate for each lane and GT/s of its card's PCIe link. 16 lanes at 32 GT/s are made for
/// 400 Gb/s.
const GBPS_PER_LANE_GTS: f64 = 400.0 / (16.0 * 32.0);
const FASTEST_PORT_GBPS: f64 = 800.0;

/// Whether a NIC cannot be used, although it has had a link.
fn has_failed(device: &Device) -> bool {
    let Some(nic) = &device.nic else {
        return false;
    };
    !device.usable() && (nic.lost_link.is_some() || nic.has_active_port())
}

fn has_slowed(device: &Device) -> bool {
    device
        .warnings
        .iter()
        .any(|warning| warning.code == ProblemCode::LinkRate)
}

/// The usual fabric for a job that needs `count` of `candidates`. `None` if no fault bears on the
/// choice.
pub(super) fn usual_fabric(
    candidates: &[&Device],
    installed: &[Device],
    count: usize,
) -> Option<Fabric> {
    let has_fault = candidates
        .iter()
        .any(|nic| has_failed(nic) || has_slowed(nic));
    if !has_fault || candidates.iter().map(|nic| nic.fabric()).all_equal() {
        return None;
    }

    let restored = without_faults(installed);
    let usable = restored
        .iter()
        .filter(|nic| nic.usable() && candidates.iter().any(|candidate| candidate.id == nic.id))
        .collect_vec();
    let ranking = NicRanking::among(usable.iter().copied());
    best_pool(&usable, &ranking, &restored, count)?[0].fabric()
}

/// The devices as they were before any NIC failed or slowed.
fn without_faults(installed: &[Device]) -> Vec<Device> {
    // A port is judged slow by comparison with others, and those may be the ones that have failed.
    // So the failed ports are restored first, and then all are judged again.
    let mut restored = restore(installed, has_failed);
    degradation::judge(&mut restored);
    restore(&restored, has_slowed)
}

/// The `usable` NICs of the best fabric that has `count` of them.
fn best_pool<'a>(
    usable: &[&'a Device],
    ranking: &NicRanking,
    installed: &[Device],
    count: usize,
) -> Option<Vec<&'a Device>> {
    let mut pools = Vec::new();
    for fabric in usable.iter().map(|nic| nic.fabric()).unique() {
        let pool = usable
            .iter()
            .copied()
            .filter(|nic| nic.fabric() == fabric)
            .collect_vec();
        if pool.len() >= count {
            pools.push(pool);
        }
    }
    pools
        .into_iter()
        .min_by_key(|pool| ranking.fabric(pool, installed, count))
}

/// The NICs that `rdma:N` would grant first if those that once worked were still healthy: the best
/// of the best fabric.
pub fn usual_nics(installed: &[Device]) -> Vec<DeviceId> {
    let restored = without_faults(installed);
    let usable = restored
        .iter()
        .filter(|device| device.is_nic() && device.usable() && device.policy.owner != Owner::None)
        .collect_vec();
    let ranking = NicRanking::among(usable.iter().copied());
    let Some(pool) = best_pool(&usable, &ranking, &restored, 1) else {
        return Vec::new();
    };

    let best = ranking.worst_needed(&pool, 1);
    pool.iter()
        .filter(|nic| Some(ranking.handicap(nic)) == best)
        .map(|nic| nic.id.clone())
        .collect()
}

/// A copy of the devices in which each NIC that has this fault is as it was before the fault.
fn restore(installed: &[Device], has_fault: fn(&Device) -> bool) -> Vec<Device> {
    let mut restored = installed.to_vec();
    for device in restored.iter_mut().filter(|device| has_fault(device)) {
        let port = Port {
            number: 1,
            active: Some(true),
            rate_gbps: usual_rate(device, installed),
            netdev: None,
            settings: PortSettings::default(),
            neighbour: None,
        };
        if let Some(nic) = &mut device.nic {
            nic.ports = vec![port];
        }
        device.set_health(Health::healthy());
    }
    restored
}

/// The rate of the fastest usable NIC.
fn fastest_rate<'a>(nics: impl Iterator<Item = &'a Device>) -> Option<f64> {
    nics.filter(|device| device.usable())
        .filter_map(|device| device.nic.as_ref()?.rate_gbps())
        .reduce(f64::max)
}

/// The rate that a NIC had before its fault. Unless its own is known, that of like cards is used,
/// and failing that, an estimate.
fn usual_rate(device: &Device, installed: &[Device]) -> Option<f64> {
    let nic = device.nic.as_ref()?;
    let own_rate = nic
        .rate_gbps()
        .or(nic.lost_link.and_then(|link| link.rate_gbps));
    if own_rate.is_some() && !has_slowed(device) {
        return own_rate;
    }

    let like_cards = installed
        .iter()
        .filter(|other| other.pci_id == device.pci_id && other.fabric() == nic.fabric);
    Some(fastest_rate(like_cards).unwrap_or_else(|| estimated_rate(device, nic, installed)))
}

/// A port that is down may not report its rate, and not knowing must not move a job.
fn estimated_rate(device: &Device, nic: &Nic, installed: &[Device]) -> f64 {
    let designed = designed_rate(device);
    let mut rate = designed.unwrap_or(FASTEST_PORT_GBPS);

    // An Ethernet port is often for storage or management, so it is taken to be faster than the
    // ports that are up only if its card is made for much more.
    if is_ethernet(nic.fabric)
        && let Some(fastest) = fastest_rate(installed.iter())
        && designed.is_none_or(|designed| designed <= fastest * SLOWER_BY)
    {
        rate = rate.min(fastest);
    }

    nic.ports
        .iter()
        .filter_map(|port| port.rate_gbps)
        .fold(rate, f64::max)
}

/// The rate that a card is made for, to judge by its PCIe link.
fn designed_rate(device: &Device) -> Option<f64> {
    let hop = device.vitals.pcie.first()?;
    Some(f64::from(hop.best_width) * hop.best_speed_gts? * GBPS_PER_LANE_GTS)
}

/// Says why a job that needs `count` of `candidates` must wait, although another fabric has that
/// many to offer.
pub fn lost_fabric(candidates: &[&Device], installed: &[Device], count: usize) -> Option<String> {
    let nics = candidates
        .iter()
        .copied()
        .filter(|device| device.is_nic() && !device.is_set_aside())
        .collect_vec();
    let fabric = usual_fabric(&nics, installed, count)?;

    let (on_usual, on_others): (Vec<&Device>, Vec<&Device>) = nics
        .into_iter()
        .partition(|nic| nic.fabric() == Some(fabric));
    let usable = on_usual.iter().filter(|nic| nic.usable()).count();
    let usable_on_others = on_others
        .into_iter()
        .filter(|nic| nic.usable())
        .counts_by(Device::fabric);
    if usable >= count || usable_on_others.values().all(|&other| other < count) {
        return None;
    }

    let failed = text::folded(
        on_usual
            .iter()
            .filter(|nic| has_failed(nic))
            .map(|nic| nic.name.as_str()),
    );
    let left = text::counted(usable, "NIC");
    Some(format!(
        "{failed} had worked and cannot be used now, which leaves {left} on {fabric}, with \
         {count} needed; like nodes choose {fabric}, so a job gets another fabric only if it \
         names that one"
    ))
}
