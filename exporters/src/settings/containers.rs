//! The config's `[containers]` section.

use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ContainerSettings {
    pub driver_files: DriverFiles,
}

/// Who puts the driver's libraries into a container, for the families that need the host's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DriverFiles {
    /// devagent does, with bind mounts.
    #[default]
    Mounts,
    VendorRuntime,
    VendorCdi,
}
