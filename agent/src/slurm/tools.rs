//! Finds and runs Slurm's own programs. Its hooks start with no `PATH`, and a health check with no `SLURM_CONF`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use devagent_exporters::slurm::IsolationGap;
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::{process, program};

const FOLDERS: &str = "/usr/bin:/usr/sbin:/usr/local/bin:/usr/local/sbin:/opt/slurm/bin:/opt/slurm/sbin";
/// Longer than the 10 s for which these wait for the controller, and shorter than the 60 s that Slurm gives a hook.
pub const DEADLINE: Duration = Duration::from_secs(20);

/// One installation of Slurm.
#[derive(Default)]
pub struct Tools {
    /// Where its programs may be, beside the usual places.
    prefixes: Vec<PathBuf>,
    /// The slurm.conf that its programs would not find by themselves.
    pub(super) slurm_conf: Option<PathBuf>,
}

/// `/opt/slurm` for `/opt/slurm/sbin/slurmd`.
fn prefix_of(program: &Path) -> Option<PathBuf> {
    program.canonicalize().ok()?.ancestors().nth(2).map(Path::to_owned)
}

impl Tools {
    /// `gres_conf` is the file that the config names. A hook learns the rest from the slurmd that started it.
    pub fn new(gres_conf: Option<&Path>) -> Self {
        let slurmd = process::lineage(std::process::id()).find(|&pid| process::name(pid).as_deref() == Some("slurmd"));
        let of_slurmd = slurmd.and_then(|pid| {
            let option = process::arguments(pid)
                .into_iter()
                .tuple_windows()
                .find(|(flag, _)| flag == "-f")
                .map(|(_, path)| path);
            option.or_else(|| process::environment(pid)?.remove("SLURM_CONF")).map(PathBuf::from)
        });
        let beside = gres_conf.map(|path| path.with_file_name("slurm.conf"));
        let slurmds = slurmd.and_then(|pid| prefix_of(&fs::read_link(format!("/proc/{pid}/exe")).ok()?));
        let above = gres_conf.into_iter().flat_map(|path| path.ancestors().skip(2).take(2)).map(Path::to_owned);
        Self {
            prefixes: slurmds.into_iter().chain(above).collect(),
            slurm_conf: of_slurmd.into_iter().chain(beside).find(|path| path.is_file()),
        }
    }

    fn find(&self, program: &str) -> Option<PathBuf> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let own = self.prefixes.iter().flat_map(|prefix| [prefix.join("bin"), prefix.join("sbin")]);
        let folders = std::env::split_paths(&path).chain(own).chain(std::env::split_paths(FOLDERS));
        folders.filter(|folder| folder.is_absolute()).map(|folder| folder.join(program)).find(|path| path.is_file())
    }

    /// The folders in which a build from source keeps its config.
    pub(super) fn conf_folders(&self) -> Vec<PathBuf> {
        let prefixes = self.prefixes.iter().cloned().chain(self.find("scontrol").and_then(|path| prefix_of(&path)));
        prefixes.flat_map(|prefix| [prefix.join("etc"), prefix.join("etc/slurm")]).collect()
    }

    /// What the program prints.
    pub fn run(&self, program: &str, arguments: &[&str], deadline: Duration) -> Result<String> {
        let path = self
            .find(program)
            .ok_or_else(|| Code::Failed.because(format!("{program} is neither on the PATH nor in {FOLDERS}")))?;
        let mut command = Command::new(&path);
        // A user's defaults for these programs would filter or reshape the answer.
        let defaults = process::own_environment()
            .into_keys()
            .filter(|name| ["SQUEUE_", "SINFO_", "SCONTROL_"].iter().any(|start| name.starts_with(start)));
        for name in defaults {
            command.env_remove(name);
        }
        command.envs(self.slurm_conf.iter().map(|conf| ("SLURM_CONF", conf)));
        let output = program::run(command.args(arguments), deadline)
            .map_err(|error| Code::Failed.because(format!("cannot run {}: {error}", path.display())))?;
        let [out, error] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        match error.lines().chain(out.lines()).next() {
            _ if output.status.success() => Ok(out.into_owned()),
            why => Err(Code::Failed.because(format!("{program} failed: {}", why.unwrap_or("it gave no reason")))),
        }
    }

    /// As `slurmd -V` prints it, which asks the controller nothing.
    pub(super) fn version(&self, deadline: Duration) -> Option<String> {
        self.run("slurmd", &["-V"], deadline).ok()
    }

    /// Those of these gres that this Slurm would not isolate.
    pub fn isolation_gap(&self, gres: &str) -> Option<IsolationGap> {
        IsolationGap::find(&self.version(DEADLINE)?, gres)
    }
}
