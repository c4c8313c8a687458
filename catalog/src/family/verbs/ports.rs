//! The state of an RDMA NIC's ports, and the health that follows from it.

use crate::family::rules::unreadable;
use crate::model::fault::{Fault, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::health::Health;
use crate::model::nic::{Nic, Port};
use crate::root::Entry;

/// The counters that are above 0 only if a port has had a link.
const LINK_COUNTERS: [&str; 4] = [
    "counters/link_downed",
    "counters/port_rcv_data",
    "counters/port_xmit_data",
    "hw_counters/rx_bytes",
];
/// A longer name of a physical state is taken for garbage, and left out of messages.
const MAX_PHYSICAL_STATE_LENGTH: usize = 31;

/// A port's logical state.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
enum PortState {
    Nop,
    Down,
    Init,
    Armed,
    Active,
    ActiveDefer,
}

impl PortState {
    /// Parses a `state` file, such as `4: ACTIVE`.
    fn parse(text: &str) -> Option<Self> {
        let (_, name) = text.split_once(": ")?;
        name.parse().ok()
    }

    fn is_active(self) -> bool {
        matches!(self, Self::Active | Self::ActiveDefer)
    }

    fn has_link(self) -> bool {
        !matches!(self, Self::Nop | Self::Down)
    }
}

/// The directory that has a port's files.
pub(super) fn directory<'r>(nic_directory: &Entry<'r>, port: &Port) -> Entry<'r> {
    nic_directory.join(format_args!("ports/{}", port.number))
}

/// Brings each port's state and rate up to date, and returns the NIC's health.
pub(super) fn check(nic_directory: &Entry<'_>, nic: &mut Nic) -> Health {
    let mut reasons_down = Vec::new();
    let mut unknown = None;
    for port in &mut nic.ports {
        let port_directory = directory(nic_directory, port);
        let text = port_directory.join("state").read();
        let state = text.as_deref().ok().and_then(PortState::parse);
        update(port, state, &port_directory);

        match state {
            Some(state) if state.is_active() => {}
            Some(state) => reasons_down.push(describe_down(port.number, state, &port_directory)),
            None => {
                let what = format!("the state of port {}", port.number);
                unknown = Some(unreadable(&what, &text));
            }
        }
    }

    // One active port is enough, because many cards have a second one with no cable.
    if nic.has_active_port() {
        return Health::healthy();
    }
    if let Some(unknown) = unknown {
        return unknown;
    }
    if reasons_down.is_empty() {
        return Health::unknown("it lists no ports");
    }
    Health::faulty(Fault::new(
        FaultCode::LinkDown,
        Remedy::Inspect,
        reasons_down.join("; "),
        "a port is ACTIVE again",
    ))
}

/// Each read is a firmware query, so the rate is read only when the link has changed.
fn update(port: &mut Port, state: Option<PortState>, port_directory: &Entry<'_>) {
    let active = state.map(PortState::is_active);
    if active == port.active {
        return;
    }

    port.active = active;
    port.rate_gbps = match state {
        Some(_) => read_rate_gbps(port_directory),
        None => None,
    };
}

/// Reads a `rate` file, such as `2.5 Gb/sec (1X SDR)`.
fn read_rate_gbps(port_directory: &Entry<'_>) -> Option<f64> {
    let text = port_directory.join("rate").text()?;
    let (number, _) = text.split_once(" Gb/sec")?;
    match number.parse::<f64>() {
        Ok(rate) if rate.is_finite() && rate > 0.0 => Some(rate),
        _ => None,
    }
}

fn describe_down(number: u32, state: PortState, port_directory: &Entry<'_>) -> String {
    let physical_state = port_directory.join("phys_state").text().unwrap_or_default();

    if state == PortState::Init {
        return format!("port {number} is {state} (no subnet manager has set it up)");
    }
    if state == PortState::Down
        && let Some((_, name)) = physical_state.split_once(": ")
        && name != "LinkUp"
        && name.len() <= MAX_PHYSICAL_STATE_LENGTH
    {
        return format!("port {number} is {state} ({name})");
    }
    format!("port {number} is {state}")
}

/// Whether a port has a link, even one that no subnet manager has set up, or has had one since its
/// driver was loaded.
pub(super) fn has_had_link(port_directory: &Entry<'_>) -> bool {
    let text = port_directory.join("state").text().unwrap_or_default();
    if PortState::parse(&text).is_some_and(PortState::has_link) {
        return true;
    }

    LINK_COUNTERS
        .iter()
        .filter_map(|counter| port_directory.join(counter).parse::<u64>())
        .any(|count| count > 0)
}
