//! `apptainer` and `enroot`. Both show all of the host's `/dev` unless told otherwise, and neither
//! has a device cgroup.

use std::collections::BTreeMap;

use devagent_catalog::{Environment, Held, Mount, Site};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::quote;
use crate::render::{Options, RenderContext, Subject};
use crate::settings::Settings;
use crate::settings::containers::DriverFiles;
use crate::shared::bundle::{Bundle, access};

/// A container runtime that runs in its caller's own process tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum HpcRuntime {
    /// Singularity takes the same.
    Apptainer,
    Enroot,
}

/// What gives a container of an [`HpcRuntime`] some devices, and no others.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HpcLaunch {
    /// The runtime's options, including those that set the variables of `env`.
    pub arguments: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

impl HpcRuntime {
    /// enroot shows every device file unless this variable is set. It has no option for that.
    pub const RESTRICT_DEV: &str = "ENROOT_RESTRICT_DEV";

    pub fn launch(self, subject: &Subject<'_>, settings: &Settings) -> HpcLaunch {
        let options = Options::default();
        let mut context = RenderContext::new(subject, settings, &options);
        let held = context.usable_together();
        let mut warnings = context.warnings;

        // Neither runtime can call on a vendor's runtime or CDI spec.
        let bundle = Bundle::new(
            subject.inventory,
            &held,
            DriverFiles::Mounts,
            subject.preferences,
        );
        warnings.extend(bundle.warnings);

        let mut env = host_variables(subject, &held);
        env.extend(bundle.env);

        let mut arguments = Vec::new();
        if self == Self::Apptainer {
            arguments.push("--contain".to_owned());
        }
        let device_files = bundle.nodes.iter().map(|node| device_mount(node));
        for mount in device_files.chain(bundle.mounts) {
            match self.mount(&mount) {
                Some(option) => arguments.extend(option),
                None => warnings.push(format!(
                    "{} is left out: enroot cannot take its path",
                    mount.host
                )),
            }
        }
        for (name, value) in &env {
            arguments.extend(self.variable(name, value));
        }

        HpcLaunch {
            arguments,
            env,
            warnings,
        }
    }

    /// The runtime's options, quoted for a shell.
    pub(crate) fn command_line(self, context: &mut RenderContext<'_>) -> String {
        let launch = self.launch(context.subject, context.settings);
        context.warnings.extend(launch.warnings);
        quote::shell_line(&launch.arguments)
    }

    /// Adds more options to the end of an exported line.
    pub fn extend_line(line: &str, arguments: &[String]) -> String {
        let mut line = line.trim_end_matches('\n').to_owned();
        for argument in arguments {
            line.push(' ');
            line += &quote::shell(argument);
        }
        line + "\n"
    }

    /// The option that sets one variable in the container.
    pub fn variable(self, name: &str, value: &str) -> [String; 2] {
        let entry = match self {
            Self::Apptainer => apptainer_variable(name, value),
            Self::Enroot => format!("{name}={value}"),
        };
        ["--env".to_owned(), entry]
    }

    /// The option that binds a file or folder. `None` if the runtime has no way to write its path.
    pub fn mount(self, mount: &Mount) -> Option<[String; 2]> {
        match self {
            Self::Apptainer => Some(apptainer_mount(mount)),
            Self::Enroot => enroot_mount(mount),
        }
    }
}

/// The variables that a process on the host would get if it could open only these devices. The
/// caller's variables pass into the container, so they must be right there too.
fn host_variables(subject: &Subject<'_>, held: &[Held<'_>]) -> BTreeMap<String, String> {
    let inventory = subject.inventory;
    let mut hidden = Vec::new();
    for device in &inventory.devices {
        if !held.iter().any(|held| held.device.id == device.id) {
            hidden.push(device.id.clone());
        }
    }

    let site = Site::Host { hidden: &hidden };
    let mut env = Environment::new(inventory, held, held, site, subject.preferences).set;
    for (name, value) in inventory
        .devices
        .iter()
        .filter_map(|device| device.runtime_switch())
    {
        env.insert(name.to_owned(), value.to_owned());
    }
    env
}

fn device_mount(node: &str) -> Mount {
    let mut mount = Mount::in_place(node);
    mount.writable = true;
    mount
}

/// Apptainer expands a value as a shell would, and reads an entry with a second `=` as CSV.
fn apptainer_variable(name: &str, value: &str) -> String {
    let escaped = value
        .replace('\\', r"\\")
        .replace('$', r"\$")
        .replace('`', r"\`");
    let entry = format!("{name}={escaped}");
    if value.contains('=') {
        csv_field(&entry)
    } else {
        entry
    }
}

fn apptainer_mount(mount: &Mount) -> [String; 2] {
    let Mount {
        host, container, ..
    } = mount;
    if paths_contain(mount, &[':', ',']) {
        let source = csv_field(&format!("source={host}"));
        let destination = csv_field(&format!("destination={container}"));
        let flag = if mount.writable { "" } else { ",ro" };
        return [
            "--mount".to_owned(),
            format!("type=bind,{source},{destination}{flag}"),
        ];
    }

    let bind = if host == container && mount.writable {
        host.clone()
    } else {
        format!("{host}:{container}:{}", access(mount))
    };
    ["--bind".to_owned(), bind]
}

fn enroot_mount(mount: &Mount) -> Option<[String; 2]> {
    if paths_contain(mount, &[':', ' ', '\t', '\n']) {
        return None;
    }

    let flags = format!("x-create=auto,rbind,{},nosuid,private", access(mount));
    let entry = format!("{}:{}:none:{flags}", mount.host, mount.container);
    Some(["--mount".to_owned(), entry])
}

fn paths_contain(mount: &Mount, characters: &[char]) -> bool {
    mount.host.contains(characters) || mount.container.contains(characters)
}

fn csv_field(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_and_paths_stay_text() {
        for (value, entry) in [("0,1", "A=0,1"), ("=a,b", "\"A==a,b\""), ("$x", r"A=\$x")] {
            assert_eq!(HpcRuntime::Apptainer.variable("A", value)[1], entry);
        }

        let mount = Mount::new("/a:b", "/c");
        assert_eq!(
            HpcRuntime::Apptainer.mount(&mount).unwrap()[1],
            r#"type=bind,"source=/a:b","destination=/c",ro"#
        );
        assert_eq!(HpcRuntime::Enroot.mount(&mount), None);
    }
}
