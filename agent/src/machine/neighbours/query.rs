//! Which links have a neighbour to find, and one round of asking.

use std::thread;

use devagent_catalog::{
    Device, DeviceId, Fabric, Inventory, LldpTable, Neighbour, Port, Problem, Root, SwitchError,
    ask_switch,
};

use crate::config::keys::Config;
use crate::machine::neighbours::lldpd;

/// A port whose link is up.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Link {
    pub device: DeviceId,
    pub port: u32,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    /// The switch itself. `flaps` counts the NIC's lost links, so that one which went and came
    /// between two polls is a new link too.
    Switch {
        nic: String,
        flaps: u64,
    },
    Lldp {
        netdev: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Answer {
    pub neighbour: Option<Neighbour>,
    pub note: Option<Problem>,
    /// A packet has gone to the switch, and no other may while the link lasts. A switch that wants
    /// a key can report each one to the subnet manager.
    pub is_final: bool,
}

/// Gives a command that has no agent the neighbours of its scan.
pub fn ask_once(root: &Root, config: &Config, inventory: &mut Inventory) {
    for (link, answer) in ask(root, links(root, config, inventory)) {
        answer.apply(&link, inventory);
    }
}

pub(super) fn links(root: &Root, config: &Config, inventory: &Inventory) -> Vec<Link> {
    let mut links = Vec::new();
    if !root.is_live() {
        return links;
    }

    for device in inventory
        .devices
        .iter()
        .filter(|device| !device.is_set_aside())
    {
        for port in device.ports() {
            if port.active == Some(true)
                && let Some(source) = source(device, port, config)
            {
                links.push(Link {
                    device: device.id.clone(),
                    port: port.number,
                    source,
                });
            }
        }
    }
    links
}

fn source(device: &Device, port: &Port, config: &Config) -> Option<Source> {
    match device.fabric()? {
        Fabric::InfiniBand if config.network.ask_switches && device.is_physical() => {
            let flaps = device.vitals.errors.get("link_downed");
            Some(Source::Switch {
                nic: device.name.clone(),
                flaps: flaps.copied().unwrap_or(0),
            })
        }
        Fabric::Roce | Fabric::Iwarp | Fabric::Slingshot => Some(Source::Lldp {
            netdev: port.netdev.clone()?,
        }),
        Fabric::InfiniBand | Fabric::Efa | Fabric::OmniPath | Fabric::Unrecognised => None,
    }
}

/// The switches are asked at the same time, so that silent ones share one timeout.
pub(super) fn ask(root: &Root, links: Vec<Link>) -> Vec<(Link, Answer)> {
    let needs_lldp = links
        .iter()
        .any(|link| matches!(link.source, Source::Lldp { .. }));
    let table = if needs_lldp {
        lldp_table(root)
    } else {
        LldpTable::default()
    };

    let mut answers = vec![Answer::default(); links.len()];
    thread::scope(|scope| {
        for (link, answer) in links.iter().zip(&mut answers) {
            match &link.source {
                Source::Lldp { netdev } => answer.neighbour = table.neighbour_of(root, netdev),
                Source::Switch { nic, .. } => {
                    let started = thread::Builder::new().spawn_scoped(scope, move || {
                        *answer = Answer::of_switch(link.port, ask_switch(root, nic, link.port));
                    });
                    if let Err(error) = started {
                        tracing::debug!("cannot start a thread to ask a switch: {error}");
                    }
                }
            }
        }
    });
    links.into_iter().zip(answers).collect()
}

/// Most nodes have no lldpd, and most users may not ask it, so neither is a problem.
fn lldp_table(root: &Root) -> LldpTable {
    match lldpd::read_table(root) {
        Ok(table) => table,
        Err(error) => {
            tracing::debug!("the Ethernet ports' neighbours are unknown: {error}");
            LldpTable::default()
        }
    }
}

impl Answer {
    fn of_switch(port: u32, result: Result<Neighbour, SwitchError>) -> Self {
        let error = match result {
            Ok(neighbour) => {
                tracing::debug!("asked a switch, and found {:?}", neighbour.to_string());
                return Self {
                    neighbour: Some(neighbour),
                    note: None,
                    is_final: true,
                };
            }
            Err(error) => error,
        };

        let next_step = if error.was_sent() {
            "a fabric that has an M_Key does not answer; restart the agent to ask again"
        } else {
            "asking needs root and the module ib_umad"
        };
        let message = format!("the neighbour of port {port} is unknown: {error}");
        Self {
            neighbour: None,
            note: Some(Problem::note(message, next_step)),
            is_final: error.was_sent(),
        }
    }

    pub fn apply(&self, link: &Link, inventory: &mut Inventory) {
        let mut devices = inventory.devices.iter_mut();
        let Some(device) = devices.find(|device| device.id == link.device) else {
            return;
        };

        device.notes.extend(self.note.clone());
        for port in device.nic.iter_mut().flat_map(|nic| &mut nic.ports) {
            if port.number == link.port {
                port.neighbour.clone_from(&self.neighbour);
            }
        }
    }
}
