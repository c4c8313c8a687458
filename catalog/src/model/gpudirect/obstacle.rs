//! What hinders GPUDirect, and what to change.

use std::fmt;

use crate::model::pci::PciAddress;
use crate::text;

/// `nic` is a NIC's name. An obstacle that the whole node has names none, so that its GPUs have the
/// same warning.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Obstacle {
    Acs {
        nic: String,
        bridges: Vec<PciAddress>,
    },
    Iommu,
    NoPeerMemory,
    ReadRequest {
        nic: String,
        address: PciAddress,
        bytes: u32,
        wanted: u32,
    },
    Mtu {
        nic: String,
        mtu: u32,
        wanted: u32,
    },
    NoGid {
        nic: String,
    },
}

impl Obstacle {
    /// The setting that is wrong, in a word or two.
    pub fn setting(&self) -> &'static str {
        match self {
            Self::Acs { .. } => "ACS",
            Self::Iommu => "IOMMU",
            Self::NoPeerMemory => "peer memory",
            Self::ReadRequest { .. } => "MaxReadReq",
            Self::Mtu { .. } => "MTU",
            Self::NoGid { .. } => "GID",
        }
    }

    pub fn next_step(&self) -> &'static str {
        match self {
            Self::Acs { .. } => "turn ACS off in the BIOS, or run this now and at each boot:",
            Self::Iommu => "add iommu=pt to the kernel's command line, and reboot",
            Self::NoPeerMemory => {
                "run `modprobe nvidia_peermem`, now and at each boot, or use NVIDIA's open kernel \
                 module on Linux 5.12 or newer"
            }
            Self::ReadRequest { .. } => {
                "raise MaxReadReq in the BIOS, or run this now and at each boot:"
            }
            Self::Mtu { .. } => "give its interface, and its switch's port, the others' MTU",
            Self::NoGid { .. } => "give its interface an IP address, and leave RoCE v2 turned on",
        }
    }

    /// The lines that follow the next step.
    pub fn commands(&self) -> Vec<String> {
        match self {
            Self::Acs { bridges, .. } => bridges
                .iter()
                .map(|bridge| format!("setpci -s {bridge} ECAP_ACS+6.w=0"))
                .collect(),
            Self::ReadRequest {
                address, wanted, ..
            } => {
                // Bits 12 to 14 of Device Control say how often 128 bytes are doubled.
                let doublings = (wanted / 128).trailing_zeros();
                vec![format!(
                    "setpci -s {address} CAP_EXP+8.w={doublings}000:7000"
                )]
            }
            Self::Iommu | Self::NoPeerMemory | Self::Mtu { .. } | Self::NoGid { .. } => Vec::new(),
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Acs { nic, bridges } => write!(
                f,
                "ACS on {} redirects GPUDirect traffic with {nic} through the CPU",
                text::listed(bridges, "and")
            ),
            Self::Iommu => {
                f.write_str("the IOMMU translates addresses, which slows or breaks GPUDirect")
            }
            Self::NoPeerMemory => f.write_str(
                "GPUDirect has neither nvidia_peermem nor dma-buf, so data is copied through the \
                 host's memory",
            ),
            Self::ReadRequest {
                nic, bytes, wanted, ..
            } => write!(
                f,
                "{nic} has a read request size (MaxReadReq) of {bytes} bytes and not {wanted}, \
                 which slows GPUDirect"
            ),
            Self::Mtu { nic, mtu, wanted } => write!(
                f,
                "{nic} has an MTU of {mtu} and like NICs have {wanted}, which slows GPUDirect"
            ),
            Self::NoGid { nic } => write!(
                f,
                "{nic} has no RoCE v2 GID with an IP address, so its GPUDirect traffic cannot be \
                 routed"
            ),
        }
    }
}
