//! What only a NIC has.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::settings::PortSettings;

use crate::model::neighbour::Neighbour;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Fabric {
    InfiniBand,
    #[strum(to_string = "RoCE")]
    Roce,
    #[strum(to_string = "iWARP")]
    Iwarp,
    #[strum(to_string = "EFA")]
    Efa,
    #[strum(to_string = "Omni-Path")]
    OmniPath,
    Slingshot,
    /// One that only a newer release knows.
    #[serde(other)]
    #[strum(to_string = "unrecognised")]
    Unrecognised,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum NicForm {
    Physical,
    /// An SR-IOV virtual function.
    Vf,
    /// A sub-function, which shares its parent's PCI address.
    Sf,
    /// Soft-RoCE or Soft-iWARP.
    Software,
    /// One that only a newer release knows.
    #[serde(other)]
    Unrecognised,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Nic {
    pub fabric: Option<Fabric>,
    pub form: NicForm,
    pub ports: Vec<Port>,
    /// It has had a link, so it is not merely without a cable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lost_link: Option<LostLink>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LostLink {
    /// Known only to an agent that saw the link up.
    pub rate_gbps: Option<f64>,
    /// When an agent first found the link down. That may have been before a reboot.
    #[schema(value_type = Option<String>, format = DateTime)]
    #[serde(default, with = "humantime_serde")]
    pub since: Option<SystemTime>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Port {
    pub number: u32,
    pub active: Option<bool>,
    pub rate_gbps: Option<f64>,
    pub netdev: Option<String>,
    #[serde(flatten)]
    #[schema(inline)]
    pub settings: PortSettings,
    /// While the link is down, this is the last one that an agent knew.
    pub neighbour: Option<Neighbour>,
}

impl LostLink {
    pub fn new(rate_gbps: Option<f64>) -> Self {
        Self {
            rate_gbps,
            since: None,
        }
    }
}

impl Nic {
    pub(crate) fn new(fabric: Option<Fabric>, form: NicForm, ports: Vec<Port>) -> Self {
        Self {
            fabric,
            form,
            ports,
            lost_link: None,
        }
    }

    pub fn has_active_port(&self) -> bool {
        self.ports.iter().any(|port| port.active == Some(true))
    }

    /// The rate of the fastest port that is not known to be down.
    pub fn rate_gbps(&self) -> Option<f64> {
        self.live_ports()
            .filter_map(|port| port.rate_gbps)
            .reduce(f64::max)
    }

    pub(crate) fn live_ports(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| port.active != Some(false))
    }
}
