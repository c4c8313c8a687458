//! Devices that a plain request does not ask for.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What a device is, where that is not an ordinary card, partition or NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DeviceForm {
    /// A small card that drives a screen, beside cards that compute.
    #[strum(to_string = "display adapter")]
    Display,
    /// Part of a CPU.
    #[strum(to_string = "integrated GPU")]
    Integrated,
    /// A NIC on another InfiniBand subnet than those that carry the jobs' traffic.
    #[strum(to_string = "storage NIC")]
    Storage,
    /// A card that is set to be divided, and has no partition yet.
    #[strum(to_string = "partitioned card")]
    Partitioned,
    /// An SR-IOV or vGPU function of an accelerator, as its host sees it.
    #[strum(to_string = "virtual function")]
    VirtualFunction,
    /// A card that serves only its virtual functions.
    #[strum(to_string = "host of virtual GPUs")]
    VirtualHost,
    /// A function that looks like a NIC, and only manages the switches between accelerators.
    #[strum(to_string = "switch manager")]
    SwitchManager,
    /// One that only a newer release knows.
    #[serde(other)]
    #[strum(to_string = "unrecognised")]
    Unrecognised,
}
