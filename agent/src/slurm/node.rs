//! This node as slurmd sees it: its name and its config files.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use devagent_catalog::text;
use devagent_exporters::slurm::{self, GresConf};

use crate::base::process::Variables;
use crate::config::gres_conf::{RARE_PATHS, USUAL_PATHS};
use crate::slurm::host::{self, Host};
use crate::slurm::slurmd;
use crate::slurm::tools::Tools;

/// slurmd gives the node's name to every process that it starts in this variable.
pub(super) const SLURMD_NODENAME: &str = "SLURMD_NODENAME";
const SLURM_CONF: &str = "SLURM_CONF";

pub struct SlurmNode {
    pub name: String,
    /// `None` if there is no gres.conf.
    pub gres_path: Option<PathBuf>,
    pub tools: Tools,
    pub(super) gres_conf: GresConf,
}

/// Where to look for the node's name and its files.
pub(super) struct NodeSearch<'a> {
    pub host: Arc<dyn Host>,
    /// The folder from which the machine is read.
    pub root: Option<&'a Path>,
    /// The gres.conf that the config names.
    pub configured: Option<&'a Path>,
    /// The machine's name. Without one, the kernel's counts.
    pub hostname: Option<&'a str>,
}

impl NodeSearch<'_> {
    /// Finds the node for a process that has these variables.
    pub fn find(&self, variables: &Variables) -> SlurmNode {
        let tools = Tools::new(self.host.clone(), self.configured);
        let mut gres_path = None;
        let mut gres_text = String::new();
        for path in self.gres_paths(&tools, variables) {
            if let Some(text) = read_conf(&path) {
                gres_path = Some(path);
                gres_text = text;
                break;
            }
        }

        let name = self.node_name(variables);
        tracing::debug!(
            "Slurm's name for this node is {name:?}, and its gres.conf is {gres_path:?}"
        );
        let mut node = SlurmNode {
            name,
            gres_path,
            tools,
            gres_conf: GresConf::default(),
        };
        node.gres_conf = node.parse_gres_conf(&gres_text);
        node
    }

    /// Finds the node for a process that slurmd did not start, and so was not told the node's
    /// name. slurmd has that name after `-N`, or else slurm.conf maps the host's name to it.
    pub fn of_slurmd(mut self, slurmd: Option<u32>) -> SlurmNode {
        let mut variables = Variables::new();
        if let Some(slurmd) = slurmd {
            if let Some(path) = slurmd::slurm_conf(&*self.host, slurmd) {
                variables.insert(SLURM_CONF.to_owned(), path);
            }
            // A running slurmd is on this very host, whatever root is being read.
            self.hostname = None;
        }
        let by_hostname = self.find(&variables);

        let in_option = slurmd.and_then(|slurmd| slurmd::option(&*self.host, slurmd, "-N"));
        match in_option.or_else(|| by_hostname.name_in_slurm_conf()) {
            Some(name) if name != by_hostname.name => {
                variables.insert(SLURMD_NODENAME.to_owned(), name);
                self.find(&variables)
            }
            _ => by_hostname,
        }
    }

    /// The places where gres.conf may be, in the order in which they are tried.
    fn gres_paths(&self, tools: &Tools, variables: &Variables) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        if let Some(configured) = self.configured {
            paths.push(configured.to_owned());
        }
        if let Some(slurm_conf) = variables
            .get(SLURM_CONF)
            .map(Path::new)
            .or(tools.slurm_conf.as_deref())
        {
            paths.push(slurm_conf.with_file_name("gres.conf"));
        }
        if let Some(root) = self.root
            && root != Path::new("/")
        {
            for path in USUAL_PATHS.iter().chain(&RARE_PATHS) {
                paths.push(root.join(path.trim_start_matches('/')));
            }
        }

        paths.extend(USUAL_PATHS.map(PathBuf::from));
        paths.extend(
            tools
                .conf_folders()
                .iter()
                .map(|folder| folder.join("gres.conf")),
        );
        paths.extend(RARE_PATHS.map(PathBuf::from));
        paths
    }

    fn node_name(&self, variables: &Variables) -> String {
        if let Some(name) = variables.get(SLURMD_NODENAME) {
            return name.clone();
        }
        let hostname = match self.hostname {
            Some(hostname) => hostname.to_owned(),
            None => rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned(),
        };
        hostname.split('.').next().unwrap_or_default().to_owned()
    }
}

pub(super) fn read_conf(path: &Path) -> Option<String> {
    match fs::read(path) {
        Ok(bytes) => Some(text::decode(&bytes)),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => {
            tracing::debug!("cannot read {path:?}: {error}");
            None
        }
    }
}

impl SlurmNode {
    /// Finds the node for a process that has these variables. `configured` is the gres.conf that
    /// the config names.
    pub fn find(
        root: Option<&Path>,
        configured: Option<&Path>,
        hostname: Option<&str>,
        variables: &Variables,
    ) -> Self {
        NodeSearch {
            host: host::real(),
            root,
            configured,
            hostname,
        }
        .find(variables)
    }

    /// Finds the node of the running slurmd, for a process that slurmd did not start.
    pub fn of_slurmd(
        root: Option<&Path>,
        configured: Option<&Path>,
        hostname: Option<&str>,
    ) -> Self {
        let host = host::real();
        let slurmd = slurmd::find(&*host);
        NodeSearch {
            host,
            root,
            configured,
            hostname,
        }
        .of_slurmd(slurmd)
    }

    pub(super) fn host(&self) -> &dyn Host {
        self.tools.host()
    }

    fn parse_gres_conf(&self, text: &str) -> GresConf {
        let mut conf = GresConf::parse(text, &|file| self.read(file));
        if conf.has_several_types(&self.name)
            && let Some(slurm_conf) = self.read("slurm.conf")
        {
            conf.order_by(&slurm_conf, &|file| self.read(file), &self.name);
        }
        conf
    }

    /// The `NodeName` that slurm.conf gives a host which has this node's name.
    fn name_in_slurm_conf(&self) -> Option<String> {
        slurm::node_of_host(
            &self.read("slurm.conf")?,
            &|file| self.read(file),
            &self.name,
        )
    }

    /// Reads a config file, by its path from the folder of gres.conf.
    pub fn read(&self, file: &str) -> Option<String> {
        let folder = self.gres_path.as_ref()?.parent()?;
        read_conf(&folder.join(file))
    }

    pub fn setting(&self, file: &str, key: &str) -> Option<String> {
        slurm::setting(&self.read(file)?, &|file| self.read(file), key)
    }

    /// Whether Slurm puts each job into a device cgroup.
    pub fn constrains_devices(&self) -> bool {
        let constrain = self.setting("cgroup.conf", "ConstrainDevices");
        if !constrain.is_some_and(|value| value.eq_ignore_ascii_case("yes")) {
            return false;
        }
        self.setting("slurm.conf", "TaskPlugin")
            .is_some_and(|plugins| plugins.contains("cgroup"))
    }

    /// Whether slurmd finds GPUs by itself.
    pub fn has_autodetect(&self) -> bool {
        self.gres_conf.autodetect(&self.name).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slurm::testing::{Bench, MadeUpProcess, OWN_PID, SLURMD, variables};

    fn search<'a>(bench: &Bench, configured: Option<&'a Path>) -> NodeSearch<'a> {
        NodeSearch {
            host: bench.host.clone(),
            root: None,
            configured,
            hostname: Some("h8.example.org"),
        }
    }

    #[test]
    fn the_name_is_slurmds_or_else_follows_from_the_hosts() {
        let bench = Bench::gpus();
        let path = bench.path("gres.conf");
        assert_eq!(search(&bench, Some(&path)).find(&variables("")).name, "h8");
        assert_eq!(
            search(&bench, Some(&path))
                .find(&variables("SLURMD_NODENAME=n5"))
                .name,
            "n5"
        );

        bench.write("slurm.conf", "NodeName=n[1-3] NodeHostname=h[7-9]");
        assert_eq!(search(&bench, Some(&path)).of_slurmd(None).name, "n2");

        bench.host.start(SLURMD, MadeUpProcess::slurmd("-D -N n7"));
        assert_eq!(
            search(&bench, Some(&path)).of_slurmd(Some(SLURMD)).name,
            "n7"
        );
    }

    #[test]
    fn a_hook_finds_the_files_beside_the_slurm_conf_of_its_slurmd() {
        let bench = Bench::gpus();
        bench.write("slurm.conf", "");
        let options = format!("-f {}", bench.path("slurm.conf").display());
        bench.host.start(SLURMD, MadeUpProcess::slurmd(&options));
        bench
            .host
            .start(OWN_PID, MadeUpProcess::of_user(SLURMD, ""));

        let node = search(&bench, None).find(&Variables::new());
        assert_eq!(node.gres_path, Some(bench.path("gres.conf")));
        assert_eq!(node.tools.slurm_conf, Some(bench.path("slurm.conf")));
    }

    #[test]
    fn files_are_read_as_editors_save_them() {
        let bench = Bench::gpus();
        bench.write("gres.conf", "\u{feff}Include more.conf\r\n");
        let utf16 = "\u{feff}AutoDetect=nvml\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes);
        bench.write("more.conf", utf16.collect::<Vec<u8>>());
        assert!(bench.node().has_autodetect());
    }
}
