//! `/v1/export`.

use std::num::NonZeroU32;

use devagent_exporters::kubernetes::Allocatable;
use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExportQuery {
    pub lease: Option<String>,
    /// Selectors, separated by commas.
    pub select: Option<String>,
    /// The ids of the caller's devices, separated by commas, in the order in which its runtimes
    /// number them. `ID:0:1` is some of a device's units.
    pub within: Option<String>,
    /// The ids of the devices that the caller cannot open.
    pub hidden: Option<String>,
    /// A lease request's `preferences`, as JSON.
    pub preferences: Option<String>,
    pub node_name: Option<String>,
    pub prefix: bool,
    #[param(value_type = Option<u32>, minimum = 1)]
    pub slots: Option<NonZeroU32>,
    pub service: Option<String>,
    /// What the kubelet leaves to pods, for `pod`.
    pub allocatable_millicpu: Option<u64>,
    pub allocatable_bytes: Option<u64>,
    /// Answers with JSON that also has the warnings, and the names of a folder's files.
    pub details: bool,
}

impl ExportQuery {
    pub fn set_allocatable(&mut self, allocatable: Option<Allocatable>) {
        self.allocatable_millicpu = allocatable.map(|left| left.millicpu);
        self.allocatable_bytes = allocatable.map(|left| left.memory_bytes);
    }
}
