//! All that a container needs for some devices. Every engine gets the same bundle, in its own words.

use std::collections::{BTreeMap, BTreeSet};

use devagent_catalog::{Device, Environment, Held, Inventory, Mount, Preferences, Site, text};
use itertools::Itertools;

use crate::settings::containers::DriverFiles;

/// All that makes some devices work in a container.
#[derive(Debug, Default)]
pub(crate) struct Bundle {
    /// The NICs' first, each part in numeric order.
    pub nodes: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Those in `env` that are the same for any set of the node's devices.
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
    pub fn new(inventory: &Inventory, held: &[Held<'_>], driver_files: DriverFiles, preferences: &Preferences) -> Self {
        let devices = || held.iter().map(|held| held.device);
        let mut bundle = Self {
            nodes: nodes(devices()),
            groups: devices().flat_map(|device| device.groups.iter().copied()).sorted().dedup().collect(),
            locks_memory: devices().any(Device::locks_memory),
            ..Self::default()
        };
        let mut vendor_runtime = false;
        for device in devices() {
            let (Some(files), Some(vendor)) = (inventory.node.driver_files.get(&device.family), device.vendor) else {
                continue;
            };
            match (driver_files, device.vendor_id()) {
                (DriverFiles::VendorRuntime, Some(_)) => {
                    bundle.runtime = Some(vendor.to_string());
                    vendor_runtime = true;
                }
                (DriverFiles::VendorCdi, Some(id)) => {
                    bundle.cdi_names.push(format!("{vendor}.com/{}={id}", device.kind))
                }
                _ if files.is_empty() => {
                    // A vendor runtime that is the engine's default can still supply them.
                    vendor_runtime = true;
                    let version = device.driver_version.as_deref().unwrap_or("of unknown version");
                    bundle.warnings = vec![format!(
                        "the libraries of {vendor} driver {version} were not found, so only the vendor's own container tools can supply them"
                    )];
                }
                _ => {
                    bundle.mounts.extend_from_slice(files);
                    for &(name, value) in device.driver_file_variables() {
                        bundle.env.insert(name.to_owned(), value.to_owned());
                        bundle.constant.insert(name.to_owned());
                    }
                }
            }
        }
        bundle.mounts.extend(devices().flat_map(|device| device.policy.extras.mounts.iter().cloned()));
        // An engine refuses two mounts at one place. The last is the config's, which wins.
        bundle.mounts = bundle.mounts.into_iter().rev().unique_by(|mount| mount.container.clone()).collect();
        bundle.mounts.reverse();
        let site = Site::Container { vendor_runtime };
        let environment = Environment::new(inventory, held, held, site, preferences);
        bundle.env.extend(environment.set);
        bundle.constant.extend(environment.constant);
        bundle.warnings.extend(environment.warnings);
        bundle
    }

    pub(crate) fn env_entries(&self) -> Vec<String> {
        self.env.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }
}

pub(crate) fn nodes<'a>(devices: impl Iterator<Item = &'a Device>) -> Vec<String> {
    let files = devices.flat_map(|device| {
        let order = |is_shared: bool| FileOrder { is_accelerator: !device.is_nic(), is_shared };
        let own = device.nodes.iter().map(move |file| (order(false), file));
        own.chain(device.shared_nodes.iter().chain(&device.policy.extras.nodes).map(move |file| (order(true), file)))
    });
    let sorted = files.sorted_by(|(a_order, a), (b_order, b)| a_order.cmp(b_order).then_with(|| text::natural(a, b)));
    sorted.map(|(_, file)| file.clone()).unique().collect()
}

/// NICs' files come first, and each kind's own files before the shared ones.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FileOrder {
    is_accelerator: bool,
    is_shared: bool,
}

pub(crate) fn access(mount: &Mount) -> &'static str {
    if mount.writable { "rw" } else { "ro" }
}
