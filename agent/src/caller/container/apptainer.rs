//! Fits Apptainer to `--contain`, which is the only way to hide device files, and which also hides
//! folders.

use devagent_catalog::Inventory;
use devagent_exporters::{Body, HpcRuntime, Output};
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::caller::container::apptainer_conf::{self, SiteConfig};
use crate::caller::container::apptainer_folders::{self, CallerFolders};
use crate::caller::container::options::{Options, ParsedOption};

/// Each variable below is read with either of these prefixes.
const PREFIXES: [&str; 2] = ["APPTAINER_", "SINGULARITY_"];

/// The variables that stand for an option that adds every device of a vendor.
const DEVICE_VARIABLES: [&str; 4] = ["NV", "NVCCLI", "ROCM", "INTEL_HPU"];

/// The variables that bear on mounts, each with the option that it stands for.
const MOUNT_VARIABLES: [(&str, &str); 16] = [
    ("BIND", "--bind"),
    ("BINDPATH", "--bind"),
    ("COMPAT", "--compat"),
    ("CONTAIN", "--contain"),
    ("CONTAINALL", "--containall"),
    ("CWD", "--cwd"),
    ("FAKEROOT", "--fakeroot"),
    ("HOME", "--home"),
    ("MOUNT", "--mount"),
    ("NO_HOME", "--no-home"),
    ("NO_MOUNT", "--no-mount"),
    ("PWD", "--pwd"),
    ("SCRATCH", "--scratch"),
    ("SCRATCHDIR", "--scratch"),
    ("TARGET_CWD", "--cwd"),
    ("TARGET_PWD", "--pwd"),
];

/// The value of one of Apptainer's variables, whose name is given without a prefix.
fn variable<'a>(variables: &'a Variables, name: &str) -> Option<&'a str> {
    let value = PREFIXES
        .iter()
        .find_map(|prefix| variables.get(&format!("{prefix}{name}")))?
        .trim();
    if value.is_empty() { None } else { Some(value) }
}

/// The full names of the variables that would add devices to a container.
pub fn device_variables() -> impl Iterator<Item = String> {
    PREFIXES
        .into_iter()
        .cartesian_product(DEVICE_VARIABLES)
        .map(|(prefix, name)| format!("{prefix}{name}"))
}

/// The options that Apptainer takes from variables, followed by those of its command line.
pub fn with_variables(options: &Options, variables: &Variables) -> Options {
    let mut list = Vec::new();
    for (name, option) in MOUNT_VARIABLES {
        if let Some(value) = variable(variables, name) {
            list.push(ParsedOption::from_variable(option, value));
        }
    }
    list.extend_from_slice(&options.list);
    Options {
        list,
        end: options.end,
    }
}

/// The options that must stand beside `--contain`, so that a container has the folders that it
/// would have had without that option, and no more devices. `config_file` is the value of the
/// program's own `--config`.
pub fn site_options(
    program: &str,
    config_file: Option<&str>,
    options: &Options,
    inventory: &Inventory,
    variables: &Variables,
) -> Result<Vec<String>> {
    let config_file = config_file.or(variable(variables, "CONFIG_FILE"));
    let site = SiteConfig::find(program, config_file, variables)?;
    require_devices_allowed(&site)?;

    // A user who asks for a contained container wants it without the folders.
    let wants_folders = !options.has(&["-c", "--contain", "-C", "--containall", "--compat"]);
    if wants_folders || !inventory.node.driver_files.is_empty() {
        require_binds_allowed(&site)?;
    }

    let mut arguments = Vec::new();
    if site.says("always use nv", "yes") {
        arguments.push("--no-nv".to_owned());
    }
    if site.says("always use rocm", "yes") {
        arguments.push("--no-rocm".to_owned());
    }
    if wants_folders {
        let device_files = inventory
            .devices
            .iter()
            .flat_map(|device| device.all_nodes())
            .collect_vec();
        let caller = CallerFolders::find(variables)?;
        arguments.extend(apptainer_folders::restore(
            &site,
            options,
            &caller,
            &device_files,
        ));
    }
    Ok(arguments)
}

fn require_devices_allowed(site: &SiteConfig) -> Result<()> {
    if site.says("mount dev", "no") {
        return Err(Code::Never.because(format!(
            "a container can get no device: {} has `mount dev = no`",
            site.path.display()
        )));
    }
    Ok(())
}

fn require_binds_allowed(site: &SiteConfig) -> Result<()> {
    if site.says("user bind control", "no") {
        return Err(Code::Never.because(format!(
            "a container that hides other devices would lose your folders and the driver's files: \
             {} has `user bind control = no`; ask the administrator to allow binds",
            site.path.display()
        )));
    }
    Ok(())
}

/// The options that `export apptainer` needs beside those for the devices. Only the caller can know
/// them.
pub struct ExportSupplement {
    arguments: Vec<String>,
}

impl ExportSupplement {
    pub fn find(inventory: &Inventory, variables: &Variables) -> Result<Self> {
        let program = match apptainer_conf::find_on_path("apptainer", variables) {
            Some(_) => "apptainer",
            None => "singularity",
        };
        let options = with_variables(&Options::default(), variables);
        let mut arguments = site_options(program, None, &options, inventory, variables)?;

        // An option overrules its variable.
        for name in DEVICE_VARIABLES {
            if variable(variables, name).is_some() {
                let option = name.to_ascii_lowercase().replace('_', "-");
                arguments.push(format!("--{option}=false"));
            }
        }
        Ok(Self { arguments })
    }

    pub fn add_to(&self, output: &mut Output) {
        if let Body::Text(line) = &mut output.body {
            *line = HpcRuntime::extend_line(line, &self.arguments);
        }
    }
}
