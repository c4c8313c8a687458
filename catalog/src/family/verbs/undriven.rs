//! RDMA cards that are on the PCI bus, but for which no driver has made an RDMA device.

use crate::family::rules::{Scan, first_function};
use crate::family::verbs::products::{self, AMAZON, INTEL, MELLANOX};
use crate::family::verbs::spec::SPEC;
use crate::kernel::pci;
use crate::model::device::Device;
use crate::model::health::Health;
use crate::model::nic::Fabric;
use crate::model::pci::PciId;

const BROADCOM: u16 = 0x14e4;
const PENSANDO: u16 = 0x1dd8;
const INFINIBAND_CLASS: u32 = 0x0207;

/// The fabric of a card that is made for RDMA, and the driver that the card needs.
struct CardType {
    fabric: Fabric,
    driver: &'static str,
}

pub(super) fn discover(scan: &Scan<'_>, driven: &[Device]) -> Vec<Device> {
    let functions = scan
        .pci
        .network_functions(driven, |function| identify(function).is_some());

    let mut devices = Vec::new();
    for function in &functions {
        let Some(CardType { fabric, driver }) = identify(function) else {
            continue;
        };
        // The ports of a bond share one RDMA device, which is on the card's first function.
        if fabric == Fabric::Roce
            && has_driven_sibling(function, driven)
            && function.driver().is_some()
        {
            continue;
        }

        let mut device = scan.pci.undriven_nic(&SPEC, function, fabric);
        device.model = device.pci_id.and_then(products::name).map(str::to_owned);
        device.set_health(health(&device, driver));
        devices.push(device);
    }
    devices
}

/// Whether another function of the same card has an RDMA device.
fn has_driven_sibling(function: &pci::Function<'_>, driven: &[Device]) -> bool {
    let card = first_function(function.address);
    driven
        .iter()
        .filter_map(|device| device.pci)
        .any(|address| first_function(address) == card)
}

/// Says what is missing: the card's `driver`, or the module that makes its RDMA device.
fn health(device: &Device, driver: &str) -> Health {
    if device.driver.as_deref() == Some(driver)
        && let Some(module) = rdma_module(driver)
    {
        let reason = format!("it has no RDMA device; it needs {module}");
        return Health::incomplete(reason, "that module has set it up");
    }
    pci::health_without_driver(device, &[driver])
}

/// The second module to which a driver leaves the RDMA device, if there is one.
fn rdma_module(driver: &str) -> Option<&'static str> {
    match driver {
        "mlx4_core" => Some("mlx4_ib"),
        "mlx5_core" => Some("mlx5_ib"),
        "bnxt_en" => Some("bnxt_re"),
        "ionic" => Some("ionic_rdma"),
        _ => None,
    }
}

/// Recognises a card that is made for RDMA. Other vendors' Ethernet cards can do RDMA too, but most
/// are not meant to.
///
/// The product id rules out most cards, so the vendor is read only where the product id matches.
fn identify(function: &pci::Function<'_>) -> Option<CardType> {
    let product = function.product()?;
    let is_infiniband = matches!(
        function.class(),
        Some(INFINIBAND_CLASS | pci::INFINIBAND_BUS)
    );
    let fabric = if is_infiniband {
        Fabric::InfiniBand
    } else {
        Fabric::Roce
    };

    let (fabric, driver) = match product {
        0xefa0..=0xefaf if function.vendor() == Some(AMAZON) => (Fabric::Efa, "efa"),
        0x24f0 | 0x24f1 if function.vendor() == Some(INTEL) => (Fabric::OmniPath, "hfi1"),
        0x1003..=0x1010 if function.vendor() == Some(MELLANOX) => (fabric, "mlx4_core"),
        // Thor 2 and AMD's Pollara are the RoCE cards of GPU servers.
        0x1760 if function.vendor() == Some(BROADCOM) => (fabric, "bnxt_en"),
        0x1002 if function.vendor() == Some(PENSANDO) => (fabric, "ionic"),
        _ => {
            if is_mellanox_product(product) && function.vendor() == Some(MELLANOX) {
                (fabric, "mlx5_core")
            } else if is_infiniband {
                (fabric, "an InfiniBand driver")
            } else {
                return None;
            }
        }
    };
    Some(CardType { fabric, driver })
}

fn is_mellanox_product(product: u16) -> bool {
    let id = PciId {
        vendor: MELLANOX,
        device: product,
    };
    products::name(id).is_some()
}
