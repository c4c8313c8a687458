//! What the formats of Docker, Podman and Compose have in common.

use devagent_catalog::Mount;

use crate::render::RenderContext;
use crate::shared::bundle::{Bundle, access};

/// RDMA pins memory. This capability lifts the limit on that, and unlike a raised `memlock` any
/// engine may grant it.
const LOCK_MEMORY: &str = "IPC_LOCK";

impl Bundle {
    /// The bundle for the devices that are being rendered. Its warnings move to the context.
    pub(super) fn for_engine(context: &mut RenderContext<'_>) -> Self {
        let held = context.usable_together();
        let mut bundle = Self::new(
            context.subject.inventory,
            &held,
            context.settings.containers.driver_files,
            context.subject.preferences,
        );
        context.warnings.append(&mut bundle.warnings);
        bundle
    }

    /// The values for `--device`: the device files, and then the vendor's CDI names.
    pub(super) fn devices(&self) -> Vec<String> {
        let files = self.nodes.iter().map(|node| mapping(node));
        files.chain(self.cdi_names.iter().cloned()).collect()
    }

    /// `HOST:CONTAINER:ro`, or `:rw`, for each mount that this short form can express.
    pub(super) fn binds(&self) -> Vec<String> {
        self.mounts
            .iter()
            .filter(|mount| !has_colon(mount))
            .map(|mount| format!("{}:{}:{}", mount.host, mount.container, access(mount)))
            .collect()
    }

    /// The mounts that need an engine's long form.
    pub(super) fn long_mounts(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.iter().filter(|mount| has_colon(mount))
    }

    pub(super) fn group_ids(&self) -> Vec<String> {
        self.groups.iter().map(u32::to_string).collect()
    }

    pub(super) fn capabilities(&self) -> Vec<String> {
        if self.locks_memory {
            vec![LOCK_MEMORY.to_owned()]
        } else {
            Vec::new()
        }
    }
}

fn has_colon(mount: &Mount) -> bool {
    mount.host.contains(':') || mount.container.contains(':')
}

/// `HOST:CONTAINER:rwm`. A device file keeps its name in the container, since libraries look it up
/// by the host's numbers in sysfs.
pub(super) fn mapping(node: &str) -> String {
    format!("{node}:{node}:rwm")
}
