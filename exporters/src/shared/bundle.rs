//! All that a container needs for some devices. Every engine gets the same bundle, in its own
//! words.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{
    Device, Environment, Held, Inventory, Mount, Preferences, Site, nvidia, text,
};
use itertools::Itertools;

use crate::settings::Settings;
use crate::settings::containers::DriverFiles;

/// The library without which nothing works. Whoever mounts it has taken care of the others too.
const MAIN_LIBRARY: &str = "libcuda.so";

impl DriverFiles {
    /// Whether a container needs the host's libraries for this device, and would get them neither
    /// from devagent, nor from the vendor's tools, nor from a mount in the config.
    pub fn lacks_libraries(self, inventory: &Inventory, device: &Device) -> bool {
        let is_left_to_vendor = self != Self::Mounts && device.vendor_id().is_some();
        let mut configured = device.policy.extras.mounts.iter();
        if is_left_to_vendor || configured.any(|mount| mount.container.contains(MAIN_LIBRARY)) {
            return false;
        }

        let found = inventory.node.driver_files.get(&device.family);
        found.is_some_and(Vec::is_empty)
    }
}

/// All that makes some devices work in a container.
#[derive(Debug, Default)]
pub(crate) struct Bundle {
    /// The device files, in the order of [`nodes`].
    pub nodes: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// The variables in `env` whose values are the same for any set of the node's devices.
    pub constant: BTreeSet<String>,
    pub groups: Vec<u32>,
    pub mounts: Vec<Mount>,
    pub locks_memory: bool,
    /// The vendor's runtime, where the config leaves the driver's files to it.
    pub runtime: Option<String>,
    /// The vendor's CDI device names, where its spec supplies the driver's files.
    pub cdi_names: Vec<String>,
    pub warnings: Vec<String>,
}

impl Bundle {
    pub fn new(
        inventory: &Inventory,
        held: &[Held<'_>],
        driver_files: DriverFiles,
        preferences: &Preferences,
    ) -> Self {
        let devices = held.iter().map(|held| held.device).collect_vec();
        let groups = devices
            .iter()
            .flat_map(|device| device.groups.iter().copied());
        let mut bundle = Self {
            nodes: nodes(held),
            groups: groups.sorted().dedup().collect(),
            locks_memory: devices.iter().any(|device| device.locks_memory()),
            ..Self::default()
        };

        let site = bundle.add_driver_files(inventory, &devices, driver_files);
        bundle.add_configured_mounts(&devices);

        let environment = Environment::new(inventory, held, held, site, preferences);
        bundle.env.extend(environment.set);
        bundle.constant.extend(environment.constant);
        bundle.warnings.extend(environment.warnings);
        bundle
    }

    /// The bundle of a pod's container. Pods of different tenants would share an IMEX channel, so
    /// they get none unless the site asks.
    pub fn for_pod(inventory: &Inventory, held: &[Held<'_>], settings: &Settings) -> Self {
        let driver_files = settings.containers.driver_files;
        let mut bundle = Self::new(inventory, held, driver_files, &Preferences::default());
        if !settings.kubernetes.imex_channels {
            bundle.nodes.retain(|node| !nvidia::is_imex_channel(node));
        }
        bundle
    }

    /// Arranges for the container to get the host's driver libraries. The result says whether that
    /// is left to a vendor's runtime, which the variables must then address.
    fn add_driver_files(
        &mut self,
        inventory: &Inventory,
        devices: &[&Device],
        driver_files: DriverFiles,
    ) -> Site<'static> {
        let mut vendor_runtime = false;
        for device in devices {
            let Some(files) = inventory.node.driver_files.get(&device.family) else {
                continue;
            };
            let Some(vendor) = device.vendor else {
                continue;
            };

            let vendor_id = device.vendor_id();
            if driver_files == DriverFiles::VendorRuntime && vendor_id.is_some() {
                self.runtime = Some(vendor.to_string());
                vendor_runtime = true;
            } else if driver_files == DriverFiles::VendorCdi
                && let Some(id) = vendor_id
            {
                self.cdi_names
                    .push(format!("{vendor}.com/{}={id}", device.kind));
            } else if files.is_empty() {
                // A vendor's runtime can still supply the libraries, if it is the engine's default.
                vendor_runtime = true;
                let version = device
                    .driver_version
                    .as_deref()
                    .unwrap_or("of unknown version");
                self.warnings = vec![format!(
                    "the libraries of {vendor} driver {version} were not found, so only the \
                     vendor's own container tools can supply them"
                )];
            } else {
                self.mount_driver_files(device, files);
            }
        }
        Site::Container { vendor_runtime }
    }

    fn mount_driver_files(&mut self, device: &Device, files: &[Mount]) {
        self.mounts.extend_from_slice(files);
        for &(name, value) in device.driver_file_variables() {
            self.env.insert(name.to_owned(), value.to_owned());
            self.constant.insert(name.to_owned());
        }
    }

    fn add_configured_mounts(&mut self, devices: &[&Device]) {
        for device in devices {
            self.mounts.extend_from_slice(&device.policy.extras.mounts);
        }

        // An engine refuses two mounts at one place. The last one is kept, so the config's wins.
        let last_first = self.mounts.drain(..).rev();
        self.mounts = last_first
            .unique_by(|mount| mount.container.clone())
            .collect();
        self.mounts.reverse();
    }

    /// `NAME=VALUE` for each variable.
    pub(crate) fn env_entries(&self) -> Vec<String> {
        self.env
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect()
    }
}

struct DeviceFile<'a> {
    is_accelerator: bool,
    is_shared: bool,
    path: &'a str,
}

/// The files of these devices, each one once. The NICs' files come before the accelerators'. Within
/// each of the two, the devices' own files come before the shared ones, in numeric order.
pub(crate) fn nodes(held: &[Held<'_>]) -> Vec<String> {
    let mut files = Vec::new();
    for Held { device, .. } in held {
        let is_accelerator = !device.is_nic();
        for path in &device.nodes {
            files.push(DeviceFile {
                is_accelerator,
                is_shared: false,
                path,
            });
        }
        for path in device
            .shared_nodes
            .iter()
            .chain(&device.policy.extras.nodes)
        {
            files.push(DeviceFile {
                is_accelerator,
                is_shared: true,
                path,
            });
        }
    }

    files.sort_by(|a, b| {
        a.is_accelerator
            .cmp(&b.is_accelerator)
            .then(a.is_shared.cmp(&b.is_shared))
            .then_with(|| text::natural(a.path, b.path))
    });
    files
        .iter()
        .map(|file| file.path)
        .unique()
        .map(str::to_owned)
        .collect()
}

/// The mount option that says whether the container may write.
pub(crate) fn access(mount: &Mount) -> &'static str {
    if mount.writable { "rw" } else { "ro" }
}
