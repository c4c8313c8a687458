//! What lldpd has heard on each Ethernet interface, as `lldpcli -f json0 show neighbors` prints it.

use std::collections::HashMap;

use itertools::Itertools;
use serde::Deserialize;

use crate::model::neighbour::Neighbour;
use crate::root::Root;

/// The neighbour of each interface that has one.
#[derive(Debug, Default)]
pub struct LldpTable(HashMap<String, Neighbour>);

/// In `json0`, every element is a list, however many there are.
#[derive(Deserialize)]
struct Listing {
    lldp: Vec<Interfaces>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Interfaces {
    interface: Vec<Sighting>,
}

/// One neighbour on one interface.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Sighting {
    name: String,
    chassis: Vec<Element>,
    port: Vec<Element>,
}

/// A chassis or a port.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Element {
    id: Vec<Field>,
    name: Vec<Field>,
    descr: Vec<Field>,
    capability: Vec<Field>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Field {
    r#type: String,
    value: String,
    enabled: bool,
}

impl LldpTable {
    /// A switch's text need not be UTF-8.
    pub fn parse(output: &[u8]) -> serde_json::Result<Self> {
        let listing: Listing = serde_json::from_str(&String::from_utf8_lossy(output))?;
        let by_interface = listing
            .lldp
            .iter()
            .flat_map(|interfaces| &interfaces.interface)
            .into_group_map_by(|sighting| &sighting.name);

        let mut table = HashMap::new();
        for (interface, sightings) in by_interface {
            if let Some(neighbour) = only_switch(sightings) {
                table.insert(interface.clone(), neighbour);
            }
        }
        Ok(Self(table))
    }

    /// lldpd listens on the members of a bond, and the first that hears a switch stands for it.
    /// None stands in for a member that is down, since that would look like a moved cable.
    pub fn neighbour_of(&self, root: &Root, netdev: &str) -> Option<Neighbour> {
        if let Some(neighbour) = self.0.get(netdev) {
            return Some(neighbour.clone());
        }

        let interfaces = root.sys("class/net");
        let members = interfaces.join(netdev).join("bonding/slaves").text()?;
        for member in members.split_whitespace().sorted() {
            if let Some(neighbour) = self.0.get(member) {
                return Some(neighbour.clone());
            }
            if interfaces.join(member).join("operstate").text().as_deref() == Some("down") {
                break;
            }
        }
        None
    }
}

/// A NIC's firmware and other hosts may be heard beside the switch. If several switches are heard,
/// the nearest is unknown.
fn only_switch(mut sightings: Vec<&Sighting>) -> Option<Neighbour> {
    if sightings.iter().any(|sighting| sighting.forwards()) {
        sightings.retain(|sighting| sighting.forwards());
    }

    let mut neighbours = sightings.into_iter().filter_map(Sighting::neighbour);
    let first = neighbours.next()?;
    if neighbours.any(|other| other.switch != first.switch) {
        return None;
    }
    Some(first)
}

impl Sighting {
    fn forwards(&self) -> bool {
        self.chassis
            .iter()
            .flat_map(|chassis| &chassis.capability)
            .any(|role| role.enabled && matches!(role.r#type.as_str(), "Bridge" | "Router"))
    }

    fn neighbour(&self) -> Option<Neighbour> {
        let chassis = self.chassis.first()?;
        let port = self.port.first().and_then(port_name);
        Neighbour::new(value(&chassis.id)?, value(&chassis.name), port)
    }
}

/// A switch that identifies a port by its MAC address has the port's name in the description.
fn port_name(port: &Element) -> Option<&str> {
    match port.id.first() {
        Some(id) if id.r#type != "mac" => Some(&id.value),
        _ => value(&port.descr).or(value(&port.id)),
    }
}

fn value(fields: &[Field]) -> Option<&str> {
    Some(&fields.first()?.value)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::root::tree::{Item, Tree};

    fn sighting(interface: &str, id: &str, role: &str) -> Value {
        json!({
            "name": interface,
            "chassis": [{"id": [{"value": id}], "capability": [{"type": role, "enabled": true}]}],
            "port": [{"id": [{"type": "mac", "value": "02:00"}], "descr": [{"value": "swp1"}]}],
        })
    }

    fn table(sightings: &[Value]) -> LldpTable {
        let listing = json!({"lldp": [{"interface": sightings}]});
        LldpTable::parse(listing.to_string().as_bytes()).unwrap()
    }

    #[test]
    fn a_switch_is_told_from_hosts_but_not_from_another_switch() {
        let heard = table(&[
            sighting("eth0", "firmware", "Station"),
            sighting("eth0", "a", "Bridge"),
            sighting("eth1", "a", "Bridge"),
            sighting("eth1", "b", "Router"),
        ]);
        assert_eq!(heard.0["eth0"].to_string(), "port swp1 of a");
        assert!(!heard.0.contains_key("eth1"));

        assert!(LldpTable::parse(br#"{"lldp": [{}]}"#).unwrap().0.is_empty());
        assert!(LldpTable::parse(b"lldpcli: no socket").is_err());
    }

    #[test]
    fn a_bond_has_the_neighbour_of_its_first_member() {
        let mut tree = Tree::default();
        tree.insert(
            "/sys/class/net/bond0/bonding/slaves",
            Item::File("eth1 eth0\n".into()),
        );
        let both = [
            sighting("eth0", "a", "Bridge"),
            sighting("eth1", "b", "Bridge"),
        ];
        let root = tree.clone().into();
        assert_eq!(
            table(&both).neighbour_of(&root, "bond0").unwrap().switch,
            "a"
        );
        assert_eq!(
            table(&both[1..])
                .neighbour_of(&root, "bond0")
                .unwrap()
                .switch,
            "b"
        );

        tree.insert("/sys/class/net/eth0/operstate", Item::File("down\n".into()));
        assert_eq!(table(&both[1..]).neighbour_of(&tree.into(), "bond0"), None);
    }
}
