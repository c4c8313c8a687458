//! HPE Slingshot NICs: `/sys/class/cxi`. They are not verbs devices.

use super::{Rules, Tenancy, unreadable};
use crate::discover::Scan;
use crate::environment::{Environment, View};
use crate::root::Entry;
use crate::{Device, Fabric, Family, Health, Kind, Nic, NicForm, Numbering, Port, Vendor};

pub(super) struct Slingshot;

impl Rules for Slingshot {
    fn kind(&self) -> Kind {
        Kind::Rdma
    }

    fn vendor(&self) -> Option<Vendor> {
        Some(Vendor::Hpe)
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let describe = |(number, entry): (u32, Entry<'_>)| {
            let mut device = match scan.pci.above(&entry) {
                Some(function) => scan.pci.device(Family::Slingshot, &function),
                None => Device::new(Family::Slingshot, entry.name()),
            };
            let netdev = entry.join("device/net").list().into_iter().next();
            let megabits = netdev.as_ref().and_then(|netdev| netdev.join("speed").parse::<u32>());
            let port = Port {
                number: 1,
                active: None,
                rate_gbps: megabits.map(|megabits| f64::from(megabits) / 1000.0),
                netdev: netdev.map(|netdev| netdev.name().to_owned()),
            };
            let form = if entry.join("device/physfn").exists() { NicForm::Vf } else { NicForm::Physical };
            device.nic = Some(Nic { fabric: Some(Fabric::Slingshot), form, ports: vec![port] });
            device.model = Some("Cassini".to_owned());
            entry.name().clone_into(&mut device.name);
            device.numbers.insert(Numbering::Index, number);
            device.nodes.push(scan.root.dev(entry.name()).into_path());
            device.sysfs = Some(entry.into_path());
            device
        };
        scan.root.sys("class/cxi").numbered("cxi").into_iter().map(describe).collect()
    }

    /// The link's state shows only through the netdev.
    fn check(&self, directory: &Entry<'_>, device: &mut Device) -> Option<Health> {
        let port = device.nic.as_mut()?.ports.first_mut()?;
        let netdev = port.netdev.as_ref()?;
        let state = directory.join(format_args!("device/net/{netdev}/operstate")).read();
        let health;
        (port.active, health) = match state.as_deref() {
            Ok("up") => (Some(true), Health::healthy()),
            Ok("unknown") => (None, Health::healthy()),
            Ok("down" | "lowerlayerdown" | "dormant" | "notpresent" | "testing") => {
                (Some(false), Health::unhealthy(format!("{netdev} is down"), "its link is up again"))
            }
            _ => (None, unreadable(&format!("the state of {netdev}"), &state)),
        };
        Some(health)
    }

    fn class(&self, _device: &Device) -> String {
        "rdma/slingshot".to_owned()
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Shared
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        device.number(Numbering::Index).map(u64::from)
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        environment.set_list(
            "FI_CXI_DEVICE_NAME",
            view.devices().filter(|device| view.is_own(device)).map(|device| &device.name),
        );
    }
}
