//! A port's subnet, MTU and GIDs.

use std::net::Ipv6Addr;

use itertools::Itertools;

use crate::family::verbs::ports;
use crate::model::nic::{Fabric, Nic};
use crate::model::settings::PortSettings;
use crate::root::Entry;

/// A GID table has hundreds of entries, and is filled from its start. This many empty ones in a row
/// are taken for its end.
const LONGEST_GAP: u32 = 8;
const MAX_GIDS: u32 = 256;

pub(super) fn read(directory: &Entry<'_>, nic: &mut Nic) {
    for port in &mut nic.ports {
        port.settings = PortSettings::default();
        if port.active != Some(true) {
            continue;
        }

        let port_directory = ports::directory(directory, port);
        match nic.fabric {
            Some(Fabric::InfiniBand) => port.settings.subnet = subnet(&port_directory),
            Some(Fabric::Roce) if !has_virtual_functions(directory) => {
                port.settings.routable_gids = routable_gids(&port_directory);
            }
            _ => {}
        }
        if let Some(netdev) = &port.netdev {
            port.settings.mtu = mtu(directory, netdev);
        }
    }
}

/// The addresses of such a card belong to its virtual functions.
fn has_virtual_functions(directory: &Entry<'_>) -> bool {
    let count = directory.join("device/sriov_numvfs").parse::<u32>();
    count.is_some_and(|count| count > 0)
}

/// A bond is no child of its cards.
fn mtu(directory: &Entry<'_>, netdev: &str) -> Option<u32> {
    let own = directory.join(format_args!("device/net/{netdev}/mtu"));
    if let Some(mtu) = own.parse() {
        return Some(mtu);
    }
    directory
        .join("device/net")
        .list()
        .first()?
        .join("mtu")
        .parse()
}

/// Most sites leave each subnet's prefix at `fe80::`, so the manager's LID is part of the name.
fn subnet(port: &Entry<'_>) -> Option<String> {
    let mut parts = Vec::new();
    if let Some(gid) = gid(port, 0) {
        let prefix = Ipv6Addr::from_bits(gid.to_bits() >> 64 << 64);
        parts.push(prefix.to_string());
    }
    if let Some(lid @ 1..0xffff) = port.join("sm_lid").hex::<u32>() {
        parts.push(format!("SM LID {lid}"));
    }

    if parts.is_empty() {
        None
    } else {
        Some(parts.join(" "))
    }
}

/// An empty entry reads as zeros.
fn gid(port: &Entry<'_>, index: u32) -> Option<Ipv6Addr> {
    let gid: Ipv6Addr = port.join(format_args!("gids/{index}")).parse()?;
    if gid.is_unspecified() {
        None
    } else {
        Some(gid)
    }
}

/// `None` if the table shows nothing, as it does from another network namespace.
fn routable_gids(port: &Entry<'_>) -> Option<Vec<u32>> {
    let mut routable = Vec::new();
    let mut last_used = None;
    for index in 0..MAX_GIDS {
        if index > last_used.unwrap_or(0) + LONGEST_GAP {
            break;
        }
        let Some(gid) = gid(port, index) else {
            continue;
        };

        last_used = Some(index);
        if gid.is_unicast_link_local() {
            continue;
        }
        if port.join(format_args!("gid_attrs/types/{index}")).text()? == "RoCE v2" {
            routable.push(index);
        }
    }
    last_used.map(|_| routable)
}

/// Replaces all of a GID but what makes it link-local, or names an InfiniBand site's own subnet.
/// `None` for a text that is no GID.
pub(super) fn anonymise_gid(text: &str, alias: &mut dyn FnMut(&str) -> usize) -> Option<String> {
    let gid: Ipv6Addr = text.trim().parse().ok()?;
    if gid.is_unspecified() {
        return None;
    }

    let mut words = gid.segments();
    let is_local = gid.is_unicast_link_local() || words[0] == 0xfec0;
    if !is_local {
        let prefix = alias(&format!("{:?}", &words[..4]));
        words[..4].copy_from_slice(&[0x2001, 0xdb8, 0, u16::try_from(prefix).unwrap_or(0)]);
    }
    words[4..].copy_from_slice(&[0, 0, 0, u16::try_from(alias(text)).unwrap_or(0)]);
    Some(words.iter().map(|word| format!("{word:04x}")).join(":") + "\n")
}
