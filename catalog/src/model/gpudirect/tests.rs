use super::*;
use crate::tests::inventory_of;

/// The settings that hinder each GPU of a demo, after a change to each of its NICs.
fn hindered(demo: &str, change: impl Fn(usize, &mut Device)) -> String {
    let mut devices = inventory_of(demo).devices;
    for (number, nic) in devices[8..].iter_mut().enumerate() {
        change(number, nic);
    }

    let mut found = Vec::new();
    for path in devices.iter().flat_map(|gpu| paths(gpu, &devices)) {
        for obstacle in &path.obstacles {
            found.push(format!("{} {}", path.gpu.name, obstacle.setting()));
        }
    }
    found.join(", ")
}

/// NIC 2 has the first of the MTUs, and the others have the second.
fn with_mtus(demo: &str, odd: u32, usual: u32) -> String {
    hindered(demo, |number, nic| {
        let port = &mut nic.nic.as_mut().unwrap().ports[0];
        port.settings.mtu = Some(if number == 2 { odd } else { usual });
    })
}

fn with_read_requests(odd: u32, usual: u32) -> String {
    hindered("h100", |number, nic| {
        let path = nic.vitals.settings.path.as_mut().unwrap();
        path.read_request_bytes = Some(if number == 2 { odd } else { usual });
    })
}

#[test]
fn an_mtu_counts_on_roce_where_it_makes_packets_smaller_than_the_others() {
    assert_eq!(with_mtus("mi300x", 1500, 9000), "gpu2 MTU");
    assert_eq!(with_mtus("mi300x", 4096, 9000), "gpu2 MTU");
    assert_eq!(with_mtus("mi300x", 4200, 9000), "");
    assert_eq!(with_mtus("mi300x", 1500, 1500), "");
    assert_eq!(with_mtus("h100", 2044, 4092), "");
}

#[test]
fn a_read_request_size_counts_below_the_others_or_below_the_default() {
    assert_eq!(with_read_requests(512, 4096), "gpu2 MaxReadReq");
    assert_eq!(with_read_requests(512, 512), "");
    assert_eq!(with_read_requests(128, 128).matches("gpu").count(), 8);
}

#[test]
fn a_bridge_above_the_fork_is_off_the_path() {
    let mut devices = inventory_of("h100").devices;
    let above: PciAddress = "0001:02:00.0".parse().unwrap();
    for index in [0, 8] {
        let device = &mut devices[index];
        let path = device.pci_path.take().unwrap();
        let outer_switch = format!("0000:15:01.0/0001:01:00.0/{above}");
        device.pci_path = Some(path.replace("0000:15:01.0", &outer_switch));
        let settings = device.vitals.settings.path.as_mut().unwrap();
        settings.acs_redirects.insert(above, true);
    }

    let found = paths(&devices[0], &devices);
    assert!(found[0].obstacles.is_empty() && found[0].unknowns.is_empty());
}
