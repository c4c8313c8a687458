//! HPE Slingshot NICs: `/sys/class/cxi`. They are not verbs devices.
//!
//! libfabric takes a NIC's fabric address from its netdev, and passes over a NIC that has none.

mod readings;

use std::io;

use crate::family::environment::{Environment, Site, View};
use crate::family::rules::{Rules, Sampling, Scan, unreadable};
use crate::kernel::pci;
use crate::model::device::{Device, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Tenancy, Vendor};
use crate::model::fault::{Fault, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::health::Health;
use crate::model::nic::{Fabric, LostLink, Nic, NicForm, Port};
use crate::model::pci::PciId;
use crate::model::sample::{Effort, Sample};
use crate::model::settings::PortSettings;
use crate::root::Entry;

const DRIVER: &str = "cxi_ss1";
const MODEL: &str = "Cassini";
const CARDS: [PciId; 2] = [
    PciId {
        vendor: 0x17db,
        device: 0x0501,
    },
    PciId {
        vendor: 0x1590,
        device: 0x0371,
    },
];
/// `NET_ADDR_SET`, which says that a program has set the netdev's address. That is how a netdev
/// gets its fabric address.
const ADDRESS_WAS_SET: u32 = 3;

const SPEC: FamilySpec = FamilySpec {
    selector_words: &["slingshot"],
    udev_subsystems: &["cxi", "cxi_user", "net"],
    ..FamilySpec::new(
        Family::Slingshot,
        Kind::Rdma,
        Some(Vendor::Hpe),
        DeviceRole::Nic,
    )
};

pub(super) struct Slingshot;

impl Rules for Slingshot {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let mut devices = Vec::new();
        for (number, entry) in scan.root.sys("class/cxi").numbered("cxi") {
            devices.push(describe_driven(scan, number, entry));
        }

        for function in scan.pci.network_functions(&devices, is_slingshot_card) {
            let mut device = scan.pci.undriven_nic(&SPEC, &function, Fabric::Slingshot);
            device.model = Some(MODEL.to_owned());
            device.set_health(pci::health_without_driver(&device, &[DRIVER]));
            devices.push(device);
        }
        devices
    }

    fn has_changed(&self, directory: &Entry<'_>, device: &Device) -> bool {
        let netdev = find_netdev(directory);
        netdev.as_ref().map(Entry::name) != known_netdev(device)
    }

    fn check(&self, directory: &Entry<'_>, device: &mut Device) -> Option<Health> {
        let port = device.nic.as_mut()?.ports.first_mut()?;
        let netdev = directory.join(format_args!("device/net/{}", port.netdev.as_ref()?));
        let name = netdev.name();

        port.active = match read_link_state(directory, &netdev) {
            LinkState::Up => Some(true),
            LinkState::Down => Some(false),
            LinkState::Unknown => None,
            LinkState::Unreadable(operstate) => {
                port.active = None;
                return Some(unreadable(&format!("the state of {name}"), &operstate));
            }
        };

        let health = if port.active == Some(false) {
            Health::faulty(Fault::new(
                FaultCode::LinkDown,
                Remedy::Inspect,
                format!("{name} is down"),
                "its link is up again",
            ))
        } else if is_without_fabric_address(&netdev) {
            Health::faulty(Fault::new(
                FaultCode::FabricAddress,
                Remedy::Inspect,
                format!("{name} has no fabric address"),
                "its algorithmic MAC address is set",
            ))
        } else {
            Health::healthy()
        };
        Some(health)
    }

    fn read_vitals(&self, directory: &Entry<'_>, device: &mut Device) {
        let Some(netdev) = find_netdev(directory) else {
            return;
        };

        if let Some(nic) = &mut device.nic
            && !nic.has_active_port()
            && let Some(times_up) = netdev.join("carrier_up_count").parse::<u64>()
            && times_up > 0
        {
            nic.lost_link = Some(LostLink::new(None));
        }

        if let Some(times_down) = netdev.join("carrier_down_count").parse::<u64>()
            && times_down > 0
        {
            device
                .vitals
                .errors
                .insert("link_downed".to_owned(), times_down);
        }
    }

    fn sample(
        &self,
        sampling: &Sampling<'_>,
        directory: &Entry<'_>,
        devices: &[&Device],
    ) -> Vec<Sample> {
        if sampling.effort < Effort::Full {
            return Vec::new();
        }
        vec![readings::sample(directory); devices.len()]
    }

    fn resource_name(&self, _device: &Device) -> String {
        "rdma/slingshot".to_owned()
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Shared
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        device.number(Numbering::Index).map(u64::from)
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        let names = view.own_devices().map(|device| &device.name);
        environment.set_list("FI_CXI_DEVICE_NAME", names);

        if let Site::Container { .. } = view.site {
            environment.warn(
                "libfabric finds a Slingshot NIC only in a container that has the host's network",
            );
        }
    }
}

fn is_slingshot_card(function: &pci::Function<'_>) -> bool {
    CARDS.iter().any(|card| {
        function.product() == Some(card.device) && function.vendor() == Some(card.vendor)
    })
}

fn find_netdev<'r>(directory: &Entry<'r>) -> Option<Entry<'r>> {
    directory.join("device/net").list().into_iter().next()
}

/// The name of the netdev that the last scan found.
fn known_netdev(device: &Device) -> Option<&str> {
    let nic = device.nic.as_ref()?;
    nic.ports.iter().find_map(|port| port.netdev.as_deref())
}

fn describe_driven(scan: &Scan<'_>, number: u32, entry: Entry<'_>) -> Device {
    let mut device = match scan.pci.above(&entry) {
        Some(function) => scan.pci.device(&SPEC, &function),
        None => Device::new(&SPEC, entry.name()),
    };

    let mut port = Port {
        number: 1,
        active: None,
        rate_gbps: None,
        netdev: None,
        settings: PortSettings::default(),
        neighbour: None,
    };
    if let Some(netdev) = find_netdev(&entry) {
        let megabits = netdev.join("speed").parse::<u32>();
        port.rate_gbps = megabits.map(|megabits| f64::from(megabits) / 1000.0);
        port.netdev = Some(netdev.name().to_owned());
    } else {
        device.set_health(Health::incomplete(
            "it has no netdev, which libfabric needs",
            "the cxi_eth module is loaded",
        ));
    }

    let form = if entry.join("device/physfn").exists() {
        NicForm::Vf
    } else {
        NicForm::Physical
    };
    device.nic = Some(Nic::new(Some(Fabric::Slingshot), form, vec![port]));
    device.model = Some(MODEL.to_owned());
    device.name = entry.name().to_owned();
    device.numbers.insert(Numbering::Index, number);
    device.nodes.push(scan.root.dev(entry.name()).into_path());
    device.sysfs = Some(entry.into_path());
    device
}

enum LinkState {
    Up,
    Down,
    /// The netdev does not know its state, and its carrier cannot be read.
    Unknown,
    /// Reading the netdev's `operstate` gave this error, or this garbled text.
    Unreadable(io::Result<String>),
}

fn read_link_state(directory: &Entry<'_>, netdev: &Entry<'_>) -> LinkState {
    let operstate = netdev.join("operstate").read();
    if is_phy_down(&directory.join("device")) {
        return LinkState::Down;
    }

    match operstate.as_deref() {
        Ok("up") => LinkState::Up,
        Ok("down" | "lowerlayerdown" | "dormant" | "notpresent" | "testing") => LinkState::Down,
        Ok("unknown") => match netdev.join("carrier").text().as_deref() {
            Some("0") => LinkState::Down,
            Some(_) => LinkState::Up,
            None => LinkState::Unknown,
        },
        _ => LinkState::Unreadable(operstate),
    }
}

/// The driver runs the PHY only for a physical function, so a virtual function's is always down. In
/// a guest, that one has no `physfn`, but only a physical function can have virtual ones.
fn is_phy_down(function: &Entry<'_>) -> bool {
    function.join("properties/link").text().as_deref() == Some("0")
        && function.join("sriov_totalvfs").exists()
}

/// A fabric address is one that a program has set, and that is unicast and locally administered. A
/// file that cannot be read does not count against the address.
fn is_without_fabric_address(netdev: &Entry<'_>) -> bool {
    const MULTICAST: u8 = 0b01;
    const LOCALLY_ADMINISTERED: u8 = 0b10;

    if let Some(assign_type) = netdev.join("addr_assign_type").parse::<u32>()
        && assign_type != ADDRESS_WAS_SET
    {
        return true;
    }

    let Some(byte) = first_address_byte(netdev) else {
        return false;
    };
    byte & MULTICAST != 0 || byte & LOCALLY_ADMINISTERED == 0
}

fn first_address_byte(netdev: &Entry<'_>) -> Option<u8> {
    let address = netdev.join("address").text()?;
    u8::from_str_radix(address.split(':').next()?, 16).ok()
}
