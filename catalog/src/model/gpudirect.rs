//! Whether data can go straight between a GPU and its nearest NIC, and what is in the way.

mod obstacle;
#[cfg(test)]
mod tests;

use itertools::Itertools;

pub use self::obstacle::Obstacle;
use crate::model::device::Device;
use crate::model::family::Kind;
use crate::model::grade::Grade;
use crate::model::nic::{Fabric, Port};
use crate::model::nic_role::pcie_switch;
use crate::model::pci::PciAddress;
use crate::model::problem::{Problem, ProblemCode};
use crate::model::settings::{Iommu, PathSettings};

/// A PCI path starts with the host bridge, the root port and the topmost switch's upstream port.
const STEPS_TO_SWITCH: usize = 3;
/// What PCIe sets after a reset.
const DEFAULT_READ_REQUEST_BYTES: u32 = 512;
/// A RoCE packet's Ethernet payload is longer than its own by up to this many bytes of headers.
const ROCE_HEADER_BYTES: u32 = 96;
const LARGEST_ROCE_PAYLOAD: u32 = 4096;

/// A GPU and one of its nearest NICs, which a PCIe switch joins.
#[derive(Debug)]
pub struct Path<'a> {
    pub gpu: &'a Device,
    pub nic: &'a Device,
    pub obstacles: Vec<Obstacle>,
    pub unknowns: Vec<Unknown>,
}

/// What a path could not be checked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum Unknown {
    #[strum(to_string = "the bridges' ACS")]
    Acs,
    #[strum(to_string = "the NIC's read request size")]
    ReadRequest,
    #[strum(to_string = "the IOMMU's mode")]
    Iommu,
    #[strum(to_string = "dma-buf support")]
    DmaBuf,
}

/// Whether the device is a GPU that jobs are given.
pub fn is_gpu_end(device: &Device) -> bool {
    device.kind == Kind::Gpu && is_for_jobs(device)
}

/// Whether the device is an RDMA card that jobs are given.
pub fn is_nic_end(device: &Device) -> bool {
    device.is_nic() && device.is_physical() && is_for_jobs(device)
}

fn is_for_jobs(device: &Device) -> bool {
    device.sysfs.is_some() && matches!(device.grade(), Some(Grade::Whole | Grade::Partition))
}

/// Whether the device may be an end of a path, whatever its health.
pub(crate) fn may_have_path(device: &Device, all: &[Device]) -> bool {
    let is_other_end = if is_gpu_end(device) {
        is_nic_end
    } else if is_nic_end(device) {
        is_gpu_end
    } else {
        return false;
    };
    all.iter()
        .any(|other| is_other_end(other) && share_switch(device, other))
}

pub fn share_switch(a: &Device, b: &Device) -> bool {
    let switch = pcie_switch(a);
    switch.is_some() && switch == pcie_switch(b)
}

/// The bridges between a device and its topmost switch's upstream port.
pub(crate) fn bridges_in_switch(device: &Device) -> Vec<PciAddress> {
    bridges_after(device, STEPS_TO_SWITCH)
}

/// The bridges on the way down to a device, after the first `count` steps.
fn bridges_after(device: &Device, count: usize) -> Vec<PciAddress> {
    let steps = steps(device).skip(count);
    steps
        .filter_map(|step| step.parse().ok())
        .filter(|&address| Some(address) != device.pci)
        .collect()
}

fn steps(device: &Device) -> impl Iterator<Item = &str> {
    device.pci_path.as_deref().unwrap_or_default().split('/')
}

fn shared_steps(a: &Device, b: &Device) -> usize {
    steps(a).zip(steps(b)).take_while(|(a, b)| a == b).count()
}

fn path_settings(device: &Device) -> Option<&PathSettings> {
    device.vitals.settings.path.as_ref()
}

/// A GPU's paths to the nearest usable NICs under its PCIe switch. It has none in a virtual machine,
/// or on the host of one.
pub fn paths<'a>(gpu: &'a Device, all: &'a [Device]) -> Vec<Path<'a>> {
    if path_settings(gpu).is_none() || !is_gpu_end(gpu) {
        return Vec::new();
    }

    all.iter()
        .filter(|nic| is_nic_end(nic) && nic.usable() && share_switch(gpu, nic))
        .max_set_by_key(|nic| shared_steps(gpu, nic))
        .into_iter()
        .map(|nic| Path::judge(gpu, nic, all))
        .collect()
}

/// The GPU has the warning, so that the choice of a fabric stays as it is.
pub(super) fn warnings(gpu: &Device, all: &[Device]) -> Vec<Problem> {
    paths(gpu, all)
        .into_iter()
        .flat_map(|path| path.obstacles)
        .unique()
        .map(|obstacle| Problem::warning(ProblemCode::Gpudirect, obstacle.to_string()))
        .collect()
}

impl<'a> Path<'a> {
    fn judge(gpu: &'a Device, nic: &'a Device, all: &[Device]) -> Self {
        let mut path = Self {
            gpu,
            nic,
            obstacles: Vec::new(),
            unknowns: Vec::new(),
        };
        path.check_acs();
        path.check_iommu();

        // The other fabrics' drivers reach a GPU's memory by themselves, and tune their own cards.
        if matches!(nic.fabric(), Some(Fabric::InfiniBand | Fabric::Roce)) {
            let like_nics = all
                .iter()
                .filter(|other| path_settings(other).is_some() && other.usable())
                .filter(|other| other.pci_id == nic.pci_id && other.fabric() == nic.fabric())
                .collect_vec();
            path.check_peer_memory();
            path.check_read_request(&like_nics);
            path.check_roce(&like_nics);
        }
        path
    }

    fn check_acs(&mut self) {
        let fork = shared_steps(self.gpu, self.nic);
        let mut bridges = Vec::new();
        let mut is_any_unread = false;
        for end in [self.gpu, self.nic] {
            for bridge in bridges_after(end, fork) {
                match path_settings(end).and_then(|path| path.acs_redirects.get(&bridge)) {
                    Some(true) => bridges.push(bridge),
                    Some(false) => {}
                    None => is_any_unread = true,
                }
            }
        }

        if !bridges.is_empty() {
            let nic = self.nic.name.clone();
            self.obstacles.push(Obstacle::Acs { nic, bridges });
        } else if is_any_unread {
            self.unknowns.push(Unknown::Acs);
        }
    }

    fn check_iommu(&mut self) {
        let modes = [self.gpu, self.nic].map(|end| end.vitals.settings.iommu);
        if modes.contains(&Some(Iommu::Translating)) {
            self.obstacles.push(Obstacle::Iommu);
        } else if modes.contains(&None) {
            self.unknowns.push(Unknown::Iommu);
        }
    }

    fn check_peer_memory(&mut self) {
        let settings = &self.gpu.vitals.settings;
        match (settings.has_peer_memory, settings.has_dma_buf) {
            (Some(false), Some(false)) => self.obstacles.push(Obstacle::NoPeerMemory),
            (Some(false), None) => self.unknowns.push(Unknown::DmaBuf),
            _ => {}
        }
    }

    fn check_read_request(&mut self, like_nics: &[&Device]) {
        let (Some(address), Some(bytes)) = (self.nic.pci, read_request_bytes(self.nic)) else {
            self.unknowns.push(Unknown::ReadRequest);
            return;
        };

        let sizes = like_nics.iter().filter_map(|nic| read_request_bytes(nic));
        let wanted = sizes.fold(DEFAULT_READ_REQUEST_BYTES, u32::max);
        if bytes < wanted {
            let nic = self.nic.name.clone();
            self.obstacles.push(Obstacle::ReadRequest {
                nic,
                address,
                bytes,
                wanted,
            });
        }
    }

    /// A fabric that has one MTU throughout is meant to be so.
    fn check_roce(&mut self, like_nics: &[&Device]) {
        if self.nic.fabric() != Some(Fabric::Roce) {
            return;
        }

        if let Some(mtu) = largest_mtu(self.nic)
            && let Some(wanted) = like_nics.iter().filter_map(|nic| largest_mtu(nic)).max()
            && roce_payload(mtu) < roce_payload(wanted)
        {
            let nic = self.nic.name.clone();
            self.obstacles.push(Obstacle::Mtu { nic, mtu, wanted });
        }
        if self.routable_gids().is_some_and(|gids| gids.is_empty()) {
            let nic = self.nic.name.clone();
            self.obstacles.push(Obstacle::NoGid { nic });
        }
    }

    /// The indices that a job can use on a RoCE NIC, if they are known.
    pub fn routable_gids(&self) -> Option<Vec<u32>> {
        live_ports(self.nic)
            .filter_map(|port| port.settings.routable_gids.clone())
            .reduce(|all, more| [all, more].concat())
    }
}

fn live_ports(device: &Device) -> impl Iterator<Item = &Port> {
    device.nic.iter().flat_map(|nic| nic.live_ports())
}

fn read_request_bytes(nic: &Device) -> Option<u32> {
    path_settings(nic)?.read_request_bytes
}

fn largest_mtu(nic: &Device) -> Option<u32> {
    live_ports(nic).filter_map(|port| port.settings.mtu).max()
}

/// RoCE's own MTU is the largest power of two that fits into the interface's.
fn roce_payload(mtu: u32) -> u32 {
    let room = mtu.saturating_sub(ROCE_HEADER_BYTES);
    1 << room.clamp(256, LARGEST_ROCE_PAYLOAD).ilog2()
}
