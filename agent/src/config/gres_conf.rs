//! Where a gres.conf may be. Any that is found makes Slurm the default owner.

use std::env;
use std::path::{Path, PathBuf};

use devagent_catalog::Root;
use devagent_exporters::Format;

use crate::config::keys::Config;

/// Where packages put gres.conf, and where a node without config files has it while slurmd runs.
pub const USUAL_PATHS: [&str; 3] = [
    "/etc/slurm/gres.conf",
    "/run/slurm/conf/gres.conf",
    "/etc/slurm-llnl/gres.conf",
];
/// Where a build from source puts gres.conf, and where a node without config files caches it.
pub const RARE_PATHS: [&str; 4] = [
    "/usr/local/etc/gres.conf",
    "/opt/slurm/etc/gres.conf",
    "/var/spool/slurmd/conf-cache/gres.conf",
    "/var/lib/slurm/slurmd/conf-cache/gres.conf",
];

impl Config {
    /// Whether the config mentions a gres.conf, or the machine has one.
    pub fn has_slurm(&self, root: &Root) -> bool {
        let exports_gres = self
            .export
            .iter()
            .any(|export| export.format == Format::Gres);
        self.slurm.gres_conf.is_some() || exports_gres || has_gres_conf(root)
    }
}

fn has_gres_conf(root: &Root) -> bool {
    let mut known_paths = USUAL_PATHS.iter().chain(&RARE_PATHS);
    known_paths.any(|path| root.exists(path))
        || (!root.is_replay() && has_gres_conf_beside_slurm_conf())
        || (root.is_host() && has_gres_conf_in_install_prefix())
}

fn has_gres_conf_beside_slurm_conf() -> bool {
    let Some(slurm_conf) = env::var_os("SLURM_CONF") else {
        return false;
    };
    Path::new(&slurm_conf).with_file_name("gres.conf").exists()
}

fn has_gres_conf_in_install_prefix() -> bool {
    let Some(scontrol) = find_scontrol() else {
        return false;
    };
    // The program is `PREFIX/bin/scontrol`.
    let Some(prefix) = scontrol.ancestors().nth(2) else {
        return false;
    };
    prefix.join("etc/gres.conf").exists() || prefix.join("etc/slurm/gres.conf").exists()
}

/// The real path of the first `scontrol` on the `PATH`.
fn find_scontrol() -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).find_map(|folder| folder.join("scontrol").canonicalize().ok())
}
