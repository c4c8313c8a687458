//! Finds and runs Slurm's own programs. Its hooks start with no `PATH`, and a health check starts
//! with no `SLURM_CONF`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use devagent_exporters::Output;
use devagent_exporters::slurm::IsolationGap;

use crate::base::failure::{Code, Result};
use crate::base::process;
use crate::slurm::host::{self, Host};
use crate::slurm::slurmd;

const USUAL_FOLDERS: &str =
    "/usr/bin:/usr/sbin:/usr/local/bin:/usr/local/sbin:/opt/slurm/bin:/opt/slurm/sbin";
/// Variables that start like this hold a user's defaults, which would filter or reshape an answer.
const DEFAULTS_PREFIXES: [&str; 3] = ["SQUEUE_", "SINFO_", "SCONTROL_"];
/// This is longer than the 10 s for which the programs wait for the controller, and shorter than
/// the 60 s that Slurm gives a hook.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// One installation of Slurm.
pub struct Tools {
    host: Arc<dyn Host>,
    /// Where its programs may be, beside the usual places.
    prefixes: Vec<PathBuf>,
    /// The slurm.conf that its programs would not find by themselves.
    pub(super) slurm_conf: Option<PathBuf>,
    /// The uptime by which all of its programs must have ended.
    deadline: Option<Duration>,
}

impl Default for Tools {
    fn default() -> Self {
        Self {
            host: host::real(),
            prefixes: Vec::new(),
            slurm_conf: None,
            deadline: None,
        }
    }
}

/// `/opt/slurm` for `/opt/slurm/sbin/slurmd`.
fn prefix_of(program: &Path) -> Option<PathBuf> {
    let program = program.canonicalize().ok()?;
    program.ancestors().nth(2).map(Path::to_owned)
}

impl Tools {
    /// `gres_conf` is the file that the config names. A hook learns the rest from the slurmd that
    /// started it.
    pub(super) fn new(host: Arc<dyn Host>, gres_conf: Option<&Path>) -> Self {
        let mut prefixes = Vec::new();
        let mut slurm_confs = Vec::new();

        if let Some(slurmd) = slurmd::ancestors(&*host).next() {
            if let Some(path) = slurmd::slurm_conf(&*host, slurmd) {
                slurm_confs.push(PathBuf::from(path));
            }
            if let Some(prefix) = host.executable(slurmd).and_then(|path| prefix_of(&path)) {
                prefixes.push(prefix);
            }
        }

        if let Some(gres_conf) = gres_conf {
            slurm_confs.push(gres_conf.with_file_name("slurm.conf"));
            // The file may be in PREFIX/etc or in PREFIX/etc/slurm.
            prefixes.extend(gres_conf.ancestors().skip(2).take(2).map(Path::to_owned));
        }

        let slurm_conf = slurm_confs.into_iter().find(|path| path.is_file());
        Self {
            host,
            prefixes,
            slurm_conf,
            deadline: None,
        }
    }

    /// Gives all further programs this much time together.
    pub fn limit_time(&mut self, time: Duration) {
        self.deadline = Some(self.host.now().uptime + time);
    }

    pub(super) fn host(&self) -> &dyn Host {
        &*self.host
    }

    fn find(&self, program: &str) -> Option<PathBuf> {
        let path = env::var_os("PATH").unwrap_or_default();
        let mut folders: Vec<PathBuf> = env::split_paths(&path).collect();
        for prefix in &self.prefixes {
            folders.extend([prefix.join("bin"), prefix.join("sbin")]);
        }
        folders.extend(env::split_paths(USUAL_FOLDERS));

        folders
            .iter()
            .filter(|folder| folder.is_absolute())
            .map(|folder| folder.join(program))
            .find(|path| self.host.has_program(path))
    }

    /// The folders in which a build from source keeps its config.
    pub(super) fn conf_folders(&self) -> Vec<PathBuf> {
        let mut prefixes = self.prefixes.clone();
        if let Some(prefix) = self.find("scontrol").and_then(|path| prefix_of(&path)) {
            prefixes.push(prefix);
        }
        prefixes
            .iter()
            .flat_map(|prefix| [prefix.join("etc"), prefix.join("etc/slurm")])
            .collect()
    }

    /// Returns what the program prints.
    pub(super) fn run(
        &self,
        program: &str,
        arguments: &[&str],
        timeout: Duration,
    ) -> Result<String> {
        let Some(path) = self.find(program) else {
            let message = format!("{program} is neither on the PATH nor in {USUAL_FOLDERS}");
            return Err(Code::Failed.because(message));
        };

        let timeout = match self.deadline {
            Some(deadline) => timeout.min(deadline.saturating_sub(self.host.now().uptime)),
            None => timeout,
        };
        if timeout.is_zero() {
            return Err(Code::Failed.because(format!("there is no time left to run {program}")));
        }

        let output = self
            .host
            .run(&mut self.command(&path, arguments), timeout)
            .map_err(|failure| {
                Code::Failed.because(format!("cannot run {}: {failure}", path.display()))
            })?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        if output.status.success() {
            return Ok(stdout.into_owned());
        }

        let stderr = String::from_utf8_lossy(&output.stderr);
        let reason = stderr
            .lines()
            .chain(stdout.lines())
            .next()
            .unwrap_or("it gave no reason");
        Err(Code::Failed.because(format!("{program} failed: {reason}")))
    }

    fn command(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments);
        for name in process::own_environment().into_keys() {
            if DEFAULTS_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix))
            {
                command.env_remove(name);
            }
        }
        if let Some(slurm_conf) = &self.slurm_conf {
            command.env("SLURM_CONF", slurm_conf);
        }
        command
    }

    /// Returns sinfo's `format` for one node, once for each of its partitions. sinfo fetches only
    /// that node from the controller, where scontrol would fetch all.
    pub(super) fn node_info(&self, node: &str, format: &str) -> Result<String> {
        let arguments = [
            "--noheader",
            "--all",
            "--Node",
            "--nodes",
            node,
            "--Format",
            format,
        ];
        self.run("sinfo", &arguments, TIMEOUT)
    }

    /// Changes a node at the controller. Each setting is like `state=drain`.
    pub(super) fn update_node(&self, node: &str, settings: &[&str]) -> Result<()> {
        let name = format!("nodename={node}");
        let arguments = [&["update", name.as_str()], settings].concat();
        self.run("scontrol", &arguments, TIMEOUT)?;
        Ok(())
    }

    /// What `slurmd -V` prints. That asks the controller nothing.
    pub(super) fn version(&self, timeout: Duration) -> Option<String> {
        match self.run("slurmd", &["-V"], timeout) {
            Ok(version) => Some(version),
            Err(failure) => {
                tracing::debug!("Slurm's version is unknown: {:?}", failure.message);
                None
            }
        }
    }

    /// Gives `slurm-dynamic` its `Topology=`, if this Slurm takes that.
    pub fn add_topology(&self, output: &mut Output) {
        if output.topology.is_some()
            && let Some(version) = self.version(TIMEOUT)
        {
            output.add_topology(&version);
        }
    }

    /// Those of these gres that this Slurm would not isolate.
    pub fn isolation_gap(&self, gres: &str) -> Option<IsolationGap> {
        IsolationGap::find(&self.version(TIMEOUT)?, gres)
    }
}
