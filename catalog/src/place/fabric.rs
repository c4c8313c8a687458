//! The fabric that a node's NICs would offer if those that had worked were still well. Like nodes choose that one, so a
//! job must not be moved off it.

use itertools::Itertools;

use crate::model::degradation;
use crate::model::device::{Device, DeviceId};
use crate::model::health::Health;
use crate::model::nic::{Fabric, Nic, Port};
use crate::model::nic_rank::{NicRanking, SLOWER_BY, is_ethernet};
use crate::model::problem::ProblemCode;
use crate::text;

/// A port's rate for each lane and GT/s of its card's PCIe link. 16 lanes at 32 GT/s are made for 400 Gb/s.
const GBPS_PER_LANE_GTS: f64 = 400.0 / (16.0 * 32.0);
const FASTEST_PORT_GBPS: f64 = 800.0;

pub(super) fn fabric_of(device: &Device) -> Option<Fabric> {
    device.nic.as_ref()?.fabric
}

/// Whether a NIC cannot be used, although it has had a link.
fn is_out(device: &Device) -> bool {
    let Some(nic) = &device.nic else { return false };
    !device.usable() && (nic.lost_link.is_some() || nic.has_active_port())
}

fn has_slowed(device: &Device) -> bool {
    device.warnings.iter().any(|warning| warning.code == ProblemCode::LinkRate)
}

/// The fabric for a job that needs `count` of `candidates`. `None` if no fault bears on the choice.
pub(super) fn usual_fabric(candidates: &[&Device], installed: &[Device], count: usize) -> Option<Fabric> {
    let has_fault = candidates.iter().any(|nic| is_out(nic) || has_slowed(nic));
    if !has_fault || candidates.iter().map(|nic| fabric_of(nic)).all_equal() {
        return None;
    }

    // A port is slow only beside others, and those may be the ones that are out.
    let mut restored = restore(installed, is_out);
    degradation::judge(&mut restored);
    let restored = restore(&restored, has_slowed);

    let ids: Vec<&DeviceId> = candidates.iter().map(|nic| &nic.id).collect();
    let usable = restored.iter().filter(|nic| nic.usable() && ids.contains(&&nic.id)).collect_vec();
    let ranking = NicRanking::among(usable.iter().copied());

    let fabrics = usable.iter().map(|nic| fabric_of(nic)).unique();
    let pools = fabrics.map(|fabric| usable.iter().copied().filter(|nic| fabric_of(nic) == fabric).collect_vec());
    let best = pools.filter(|pool| pool.len() >= count).min_by_key(|pool| ranking.fabric(pool, &restored, count))?;
    fabric_of(best.first()?)
}

/// The devices, with each NIC that has this fault as it was before.
fn restore(installed: &[Device], has_fault: fn(&Device) -> bool) -> Vec<Device> {
    let mut restored = installed.to_vec();
    for device in restored.iter_mut().filter(|device| has_fault(device)) {
        let port = Port { number: 1, active: Some(true), rate_gbps: usual_rate(device, installed), netdev: None };
        if let Some(nic) = &mut device.nic {
            nic.ports = vec![port];
        }
        device.set_health(Health::healthy());
    }
    restored
}

fn fastest<'a>(nics: impl Iterator<Item = &'a Device>) -> Option<f64> {
    nics.filter(|device| device.usable()).filter_map(|device| device.nic.as_ref()?.rate_gbps()).reduce(f64::max)
}

fn usual_rate(device: &Device, installed: &[Device]) -> Option<f64> {
    let nic = device.nic.as_ref()?;
    let own = nic.rate_gbps().or(nic.lost_link.and_then(|link| link.rate_gbps));
    let like = installed.iter().filter(|other| other.pci_id == device.pci_id && fabric_of(other) == nic.fabric);
    match own {
        Some(own) if !has_slowed(device) => Some(own),
        _ => fastest(like).or_else(|| Some(likely_rate(device, nic, installed))),
    }
}

/// A port that is down may not tell its rate, and not knowing must not move a job. An Ethernet port is often for storage
/// or management, so it is taken to be faster than the ports that are up only if its card is made for much more.
fn likely_rate(device: &Device, nic: &Nic, installed: &[Device]) -> f64 {
    let hop = device.vitals.pcie.first();
    let made_for = hop.and_then(|hop| Some(f64::from(hop.best_width) * hop.best_speed_gts? * GBPS_PER_LANE_GTS));
    let mut rate = made_for.unwrap_or(FASTEST_PORT_GBPS);
    if is_ethernet(nic.fabric)
        && let Some(fastest) = fastest(installed.iter())
        && made_for <= Some(fastest * SLOWER_BY)
    {
        rate = rate.min(fastest);
    }
    nic.ports.iter().filter_map(|port| port.rate_gbps).fold(rate, f64::max)
}

/// Why a job that needs `count` of `candidates` must wait, although another fabric has that many to offer.
pub fn lost_fabric(candidates: &[&Device], installed: &[Device], count: usize) -> Option<String> {
    let nics = candidates.iter().copied().filter(|device| device.is_nic() && !device.is_set_aside()).collect_vec();
    let fabric = usual_fabric(&nics, installed, count)?;
    let (own, others): (Vec<&Device>, Vec<&Device>) = nics.into_iter().partition(|nic| fabric_of(nic) == Some(fabric));
    let usable = own.iter().filter(|nic| nic.usable()).count();
    let others = others.into_iter().filter(|nic| nic.usable()).counts_by(fabric_of);
    if usable >= count || others.values().all(|&other| other < count) {
        return None;
    }

    let out = text::folded(own.iter().filter(|nic| is_out(nic)).map(|nic| nic.name.as_str()));
    Some(format!(
        "{out} had worked and cannot be used now, which leaves {} on {fabric}, with {count} needed; \
         like nodes choose {fabric}, so a job gets another fabric only if it names that one",
        text::counted(usable, "NIC")
    ))
}
