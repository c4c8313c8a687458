//! This node as slurmd sees it: its name, its config files and its gres.

use std::fs;
use std::path::{Path, PathBuf};

use devagent_catalog::{Device, DeviceRole, Inventory, Owner};
use devagent_exporters::slurm::{self, GresConf};
use itertools::Itertools;

use crate::base::process::{self, Variables};
use crate::config::gres_conf::{RARE_PATHS, USUAL_PATHS};
use crate::slurm::tools::Tools;

pub const GPU: &str = "gpu";

pub struct SlurmNode {
    pub name: String,
    /// `None` if there is no gres.conf.
    pub gres_path: Option<PathBuf>,
    pub tools: Tools,
    conf: GresConf,
}

/// One device that Slurm gives out.
pub struct Gres<'a> {
    pub name: String,
    pub gres_type: Option<String>,
    pub files: Vec<String>,
    /// `None` if no device has its files.
    pub device: Option<&'a Device>,
    /// Slurm puts its own index of this device into the variable that the device's runtime reads.
    pub has_index_variable: bool,
}

fn read(path: &Path) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

pub fn is_slurmd(pid: u32) -> bool {
    process::name(pid).as_deref() == Some("slurmd") && process::uids(pid).first() == Some(&0)
}

/// Whether Slurm has given the caller's job something under the name `gpu`.
pub fn has_gpu_variables(variables: &Variables) -> bool {
    variables.contains_key("SLURM_JOB_GPUS") || variables.contains_key("SLURM_STEP_GPUS")
}

impl SlurmNode {
    /// `configured` is the gres.conf that the config names.
    pub fn find(root: Option<&Path>, configured: Option<&Path>, hostname: Option<&str>, variables: &Variables) -> Self {
        let tools = Tools::new(configured);
        let slurm_conf = variables.get("SLURM_CONF").map(PathBuf::from).or(tools.slurm_conf.clone());
        let named =
            configured.map(Path::to_owned).into_iter().chain(slurm_conf.map(|path| path.with_file_name("gres.conf")));
        let paths = USUAL_PATHS.iter().chain(&RARE_PATHS);
        let under_root = root.filter(|root| *root != Path::new("/")).into_iter().cartesian_product(paths);
        let under_root = under_root.map(|(root, path)| root.join(path.trim_start_matches('/')));
        let in_prefix = tools.conf_folders().into_iter().map(|folder| folder.join("gres.conf"));
        let of_host = USUAL_PATHS.map(PathBuf::from).into_iter().chain(in_prefix).chain(RARE_PATHS.map(PathBuf::from));
        let found = named.chain(under_root).chain(of_host).find_map(|path| Some((read(&path)?, path)));
        let (text, gres_path) = found.unzip();
        let own_host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let host = hostname.unwrap_or(&own_host).split('.').next();
        let name = variables.get("SLURMD_NODENAME").map(String::as_str).or(host).unwrap_or_default().to_owned();
        tracing::debug!("Slurm's name for this node is {name:?}, and its gres.conf is {gres_path:?}");
        let mut node = Self { name, gres_path, tools, conf: GresConf::default() };
        let mut conf = GresConf::parse(&text.unwrap_or_default(), &|file| node.read(file));
        if let Some(slurm_conf) = conf.has_several_types(&node.name).then(|| node.read("slurm.conf")).flatten() {
            conf.order_by(&slurm_conf, &|file| node.read(file), &node.name);
        }
        node.conf = conf;
        node
    }

    /// The same for a process that slurmd did not start, and so was not told the node's name. slurmd has it after `-N`, or
    /// else slurm.conf maps the host's name to it.
    pub fn of_slurmd(root: Option<&Path>, configured: Option<&Path>, hostname: Option<&str>) -> Self {
        let slurmd = process::all().and_then(|mut all| all.find(|&pid| is_slurmd(pid)));
        Self::of_this_slurmd(slurmd, root, configured, hostname)
    }

    /// The same, where it is known which process slurmd is, if any.
    pub fn of_this_slurmd(
        slurmd: Option<u32>,
        root: Option<&Path>,
        configured: Option<&Path>,
        hostname: Option<&str>,
    ) -> Self {
        let option = |flag: &str| {
            process::arguments(slurmd?)
                .into_iter()
                .tuple_windows()
                .find(|(other, _)| other == flag)
                .map(|(_, value)| value)
        };
        let conf = option("-f").or_else(|| process::environment(slurmd?)?.remove("SLURM_CONF"));
        let mut variables: Variables = conf.into_iter().map(|conf| ("SLURM_CONF".to_owned(), conf)).collect();
        // A running slurmd is on this very host, whatever root is being read.
        let hostname = hostname.filter(|_| slurmd.is_none());
        let by_host = Self::find(root, configured, hostname, &variables);
        let mapped = || slurm::node_of_host(&by_host.read("slurm.conf")?, &|file| by_host.read(file), &by_host.name);
        let Some(name) = option("-N").or_else(mapped).filter(|name| *name != by_host.name) else { return by_host };
        variables.insert("SLURMD_NODENAME".to_owned(), name);
        Self::find(root, configured, hostname, &variables)
    }

    /// A config file, by its path from the folder of gres.conf.
    pub fn read(&self, file: &str) -> Option<String> {
        read(&self.gres_path.as_ref()?.parent()?.join(file))
    }

    pub fn setting(&self, file: &str, key: &str) -> Option<String> {
        slurm::setting(&self.read(file)?, &|file| self.read(file), key)
    }

    pub fn constrains_devices(&self) -> bool {
        self.setting("cgroup.conf", "ConstrainDevices").is_some_and(|value| value.eq_ignore_ascii_case("yes"))
            && self.setting("slurm.conf", "TaskPlugin").is_some_and(|plugins| plugins.contains("cgroup"))
    }

    /// Whether slurmd finds GPUs by itself.
    pub fn has_autodetect(&self) -> bool {
        self.conf.autodetect(&self.name).is_some()
    }

    /// What gres.conf lists for this node, each with the one of `devices` that has its files.
    pub fn listed<'a>(&self, devices: &'a [Device]) -> Vec<Gres<'a>> {
        let gres = |listed: &slurm::GresDevice| {
            let device = devices.iter().find(|device| device.nodes.iter().any(|file| listed.files.contains(file)));
            let flag = device.and_then(Device::slurm_env_flag).filter(|_| listed.name == GPU);
            Gres {
                name: listed.name.clone(),
                gres_type: listed.gres_type.clone(),
                files: listed.files.clone(),
                device,
                has_index_variable: flag.is_some_and(|flag| listed.has_env_flag(flag)),
            }
        };
        self.conf.devices_of(&self.name).into_iter().map(gres).collect()
    }

    /// The accelerators that gres.conf gives to Slurm, by their files or by `AutoDetect`.
    pub fn accelerators<'a>(&self, inventory: &'a Inventory) -> Vec<&'a Device> {
        let gres = if self.has_autodetect() {
            self.gres(inventory, &Variables::new())
        } else {
            self.listed(&inventory.devices)
        };
        gres.into_iter().filter_map(|gres| gres.device).filter(|device| !device.is_nic()).collect()
    }

    /// The node's gres in the order of Slurm's indices. What slurmd detects, or no file lists, is in the runtime's order.
    pub fn gres<'a>(&self, inventory: &'a Inventory, variables: &Variables) -> Vec<Gres<'a>> {
        let mut all = self.listed(&inventory.devices);
        let has_autodetect = self.has_autodetect();
        if all.is_empty() || (has_autodetect && all.iter().all(|gres| gres.name != GPU)) {
            let has_gpus = inventory.devices.iter().any(|device| device.role() == DeviceRole::Gpu);
            let is_gpu = |device: &Device| {
                device.role() == DeviceRole::Gpu || (!has_gpus && (has_autodetect || has_gpu_variables(variables)))
            };
            // A plugin finds one vendor's GPUs, and so not the graphics of another vendor's CPU.
            let is_of_main_family = |device: &Device| {
                inventory
                    .devices
                    .iter()
                    .any(|other| other.family == device.family && !other.is_passed_over(&inventory.devices))
            };
            let is_slurms = |device: &Device| match has_autodetect {
                true => is_gpu(device) && device.policy.owner != Owner::None && is_of_main_family(device),
                false => device.policy.owner == Owner::Slurm,
            };
            let unlisted =
                |device: &&Device| all.iter().all(|gres| gres.device.is_none_or(|other| other.id != device.id));
            let found = inventory
                .devices
                .iter()
                .filter(|device| !device.is_nic() && !device.is_set_aside() && is_slurms(device))
                .filter(unlisted);
            let gres = |device: &'a Device| Gres {
                name: if is_gpu(device) { GPU } else { "npu" }.to_owned(),
                gres_type: None,
                files: device.nodes.clone(),
                device: Some(device),
                has_index_variable: device.slurm_env_flag().is_some(),
            };
            let found = found.map(gres).collect_vec();
            all.extend(found);
        } else if !has_autodetect {
            return all;
        }
        let is_detected = |gres: &Gres<'_>| gres.name == GPU || !has_autodetect;
        all.sort_by_key(|gres| {
            gres.device
                .filter(|_| is_detected(gres))
                .map(|device| (device.nodes.is_empty(), device.family, device.runtime_order()))
        });
        all
    }
}
