//! NVLink: which links are up, and where they lead.

use std::collections::HashMap;

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::NVML_NVLINK_STATE_SLEEP;
use nvml_wrapper_sys::bindings::field_id::NVML_FI_DEV_NVLINK_GET_STATE;

use crate::family::nvidia::library::call::{OpenGpu, field_u32, supported, value_or_record};
use crate::family::nvidia::library::link_errors::LinkErrorWatch;
use crate::family::nvidia::report::{NvmlGpu, Query};
use crate::model::device::{Link, LinkKind, Peer};
use crate::model::pci::PciAddress;

/// This is `NVML_NVLINK_MAX_LINKS` in the newest header. The crate stops at 18.
const MAX_LINKS: u32 = 36;
const NVML_NVLINK_DEVICE_TYPE_SWITCH: u32 = 2;

/// Finding a GPU's peers takes calls for every link and every other GPU, so it is repeated only
/// after a change.
#[derive(Debug, Default)]
pub(super) struct LinkCache {
    by_gpu: HashMap<PciAddress, CachedLinks>,
    errors: HashMap<PciAddress, LinkErrorWatch>,
}

#[derive(Debug)]
struct CachedLinks {
    wiring: Wiring,
    links: Vec<Link>,
}

/// All that a GPU's peers depend on.
#[derive(Debug, PartialEq)]
struct Wiring {
    links_up: Vec<u32>,
    gpus: Vec<PciAddress>,
    is_registered: bool,
}

#[derive(Default)]
struct LinkStates {
    /// The indices of the links that are up.
    up: Vec<u32>,
    down_count: usize,
}

/// How many of a GPU's links lead to a switch, and how many lead straight to each other device.
#[derive(Default)]
struct RemoteEnds {
    switched: u32,
    direct: HashMap<PciAddress, u32>,
}

impl LinkCache {
    /// Fills in the GPU's links. Its fabric state must be in `gpu` already.
    pub fn read(&mut self, own: &OpenGpu, all: &[&OpenGpu], gpu: &mut NvmlGpu) {
        let Some(states) = value_or_record(gpu, Query::Links, link_states(&own.device)) else {
            return;
        };
        gpu.links_up = states.up.len();
        gpu.links_down = states.down_count;
        let errors = self.errors.entry(own.pci).or_default();
        errors.read(&own.device, &states.up, gpu);

        let wiring = Wiring {
            links_up: states.up,
            gpus: all.iter().map(|other| other.pci).collect(),
            is_registered: gpu.fabric_fault.is_none(),
        };
        if let Some(cached) = self.by_gpu.get(&own.pci)
            && cached.wiring == wiring
        {
            gpu.links.clone_from(&cached.links);
            return;
        }

        match links_to_peers(own, &wiring.links_up, all) {
            Ok(links) => {
                gpu.links.clone_from(&links);
                self.by_gpu.insert(own.pci, CachedLinks { wiring, links });
            }
            Err(error) => {
                // The error may be a peer's, so it must not mark this GPU as lost or unreachable.
                gpu.failed.insert(Query::Peers, error.to_string());
            }
        }
    }
}

/// A link that sleeps to save power counts as up.
fn link_states(device: &Device<'_>) -> Result<LinkStates, NvmlError> {
    let mut states = LinkStates::default();
    for link in 0..MAX_LINKS {
        let Some(is_active) = supported(device.link_wrapper_for(link).is_active())? else {
            continue;
        };
        if is_active || is_asleep(device, link)? {
            states.up.push(link);
        } else {
            states.down_count += 1;
        }
    }
    Ok(states)
}

fn is_asleep(device: &Device<'_>, link: u32) -> Result<bool, NvmlError> {
    let state = supported(field_u32(device, NVML_FI_DEV_NVLINK_GET_STATE, link))?;
    Ok(state == Some(NVML_NVLINK_STATE_SLEEP))
}

fn links_to_peers(
    own: &OpenGpu,
    links_up: &[u32],
    all: &[&OpenGpu],
) -> Result<Vec<Link>, NvmlError> {
    let ends = remote_ends(&own.device, links_up)?;

    let mut links = Vec::new();
    for other in all {
        if other.pci == own.pci {
            continue;
        }
        let to = Peer::Pci(other.pci);
        if let Some(&count) = ends.direct.get(&other.pci) {
            links.push(Link {
                kind: LinkKind::NvLink,
                to,
                count,
            });
        } else if ends.switched > 0 && can_reach(&own.device, &other.device)? {
            links.push(Link {
                kind: LinkKind::NvSwitch,
                to,
                count: ends.switched,
            });
        }
    }
    Ok(links)
}

fn remote_ends(device: &Device<'_>, links_up: &[u32]) -> Result<RemoteEnds, NvmlError> {
    let mut ends = RemoteEnds::default();
    for &link in links_up {
        if supported(leads_to_switch(device, link))? == Some(true) {
            ends.switched += 1;
        } else if let Some(remote) = supported(device.link_wrapper_for(link).remote_pci_info())?
            && let Ok(address) = remote.bus_id.parse()
        {
            *ends.direct.entry(address).or_default() += 1;
        }
    }
    Ok(ends)
}

/// The crate's own call for the type of the remote device always answers "unknown".
fn leads_to_switch(device: &Device<'_>, link: u32) -> Result<bool, NvmlError> {
    let get_remote_type = nvml_sym(
        device
            .nvml()
            .lib()
            .nvmlDeviceGetNvLinkRemoteDeviceType
            .as_ref(),
    )?;
    let mut remote_type = 0;
    // SAFETY: the handle is live and `remote_type` is writable.
    let status = unsafe { get_remote_type(device.handle(), link, &raw mut remote_type) };
    nvml_try(status)?;
    Ok(remote_type == NVML_NVLINK_DEVICE_TYPE_SWITCH)
}

fn can_reach(device: &Device<'_>, other: &Device<'_>) -> Result<bool, NvmlError> {
    let status = supported(device.p2p_status(other, P2pCapabilitiesIndex::NvLink))?;
    Ok(status == Some(P2pStatus::Ok))
}
