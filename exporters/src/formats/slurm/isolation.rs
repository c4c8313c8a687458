//! Before 23.02, Slurm confines a job only to devices that are called `gpu`.

use crate::formats::slurm::entries::{GPU, NPU, SLICE};

/// Devices that the installed Slurm would not isolate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IsolationGap {
    pub problem: String,
    pub next_step: String,
    /// The lines that the next step adds to the config.
    pub config: String,
}

impl IsolationGap {
    /// `version` is as `slurmd -V` prints it, and `gres` is any of the three Slurm formats.
    pub fn find(version: &str, gres: &str) -> Option<Self> {
        if confines_every_name(version)? {
            return None;
        }

        let release = release_of(version)?;
        let name = first_name_other_than_gpu(gres)?;
        let (selector, flag) = if name == NPU {
            (NPU, " with no_gpu_env")
        } else {
            (GPU, "")
        };
        Some(Self {
            problem: format!(
                "Slurm {release} does not isolate `{name}` devices; only `gpu` is isolated before \
                 23.02"
            ),
            next_step: format!("To list them as `gpu`{flag}, add to devagent's config:"),
            config: format!("[[devices]]\nmatch = \"{selector}\"\ngres_name = \"gpu\""),
        })
    }
}

/// Finds `npu` or `slice` among the devices. `GresTypes=` and `Feature=` can have these words on
/// any node, so they do not count.
fn first_name_other_than_gpu(gres: &str) -> Option<&str> {
    gres.split_whitespace()
        .filter(|word| !word.starts_with("GresTypes=") && !word.starts_with("Feature="))
        .flat_map(|word| word.split([',', '=', ':']))
        .find(|word| [NPU, SLICE].contains(word))
}

/// Whether this Slurm confines jobs to their devices whatever the gres is called. `version` is as
/// `slurmd -V` prints it.
pub fn confines_every_name(version: &str) -> Option<bool> {
    is_at_least(version, (23, 2))
}

/// `release` is a year and a month.
pub(super) fn is_at_least(version: &str, release: (u32, u32)) -> Option<bool> {
    let mut parts = release_of(version)?.split('.');
    let year: u32 = parts.next()?.parse().ok()?;
    let month: u32 = parts.next()?.parse().ok()?;
    Some((year, month) >= release)
}

/// `22.05.8` for `slurm-wlm 22.05.8`.
fn release_of(version: &str) -> Option<&str> {
    version.split_whitespace().last()
}
