//! Judges the user's own options on a container's line: would one of them add a device that is not
//! leased?

#[cfg(test)]
mod tests;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use devagent_catalog::{Device, Family, text};
use devagent_exporters::HpcRuntime;
use itertools::Itertools;

use crate::base::failure::{Code, Failure, Result};
use crate::caller::container::options::{Options, ParsedOption};
use crate::caller::container::vendor_runtime;
use crate::cli::commands::run::container::line::Runtime;
use crate::cli::commands::run::container::share::Share;

/// The domain of the CDI names that devagent writes.
const OWN_CDI_DOMAIN: &str = "devagent.io";
/// The values of `--gpus` that ask for every GPU.
const ALL_GPUS: [&str; 5] = ["all", "-1", "count=all", "count=-1", "device=all"];

/// What an option does to the container's devices.
enum Effect<'a> {
    Nothing,
    /// The option adds these devices that are not the lease's. The list may be empty.
    Adds(Vec<&'a Device>),
    /// The option asks for all devices of these families. Under a lease, that can only mean the
    /// leased ones.
    AsksForAll(Vec<Family>),
    /// The option chooses among a family's devices, which is the lease's job.
    Chooses,
    /// The option keeps the container from having its own set of device files.
    UndoesIsolation,
}

/// Fails if an option would give the container other devices than the lease's. Returns the options
/// that ask for all devices, which the lease's own options must replace.
pub fn review(runtime: Runtime, options: &Options, share: &Share<'_>) -> Result<Vec<ParsedOption>> {
    let mut to_replace = Vec::new();
    for option in &options.list {
        let effect = match runtime {
            Runtime::Engine => effect_in_engine(option, share),
            Runtime::Hpc(HpcRuntime::Enroot) => effect_in_enroot(option, share),
            Runtime::Hpc(HpcRuntime::Apptainer) => effect_in_apptainer(option, share),
        };

        match effect {
            Effect::Nothing => {}
            Effect::Adds(others) => require_no_others(option, &others)?,
            Effect::AsksForAll(families) => {
                // A lease with no accelerator has none that could take the place of these.
                if share.possible.iter().all(|device| device.is_nic()) {
                    let mut others = share.others();
                    others.retain(|device| families.contains(&device.family));
                    require_no_others(option, &others)?;
                }
                to_replace.push(option.clone());
            }
            Effect::Chooses => return Err(refuse_choice(option)),
            Effect::UndoesIsolation => return Err(refuse_loss_of_isolation(option)),
        }
    }
    Ok(to_replace)
}

/// Fails if there are any `others` that the option would add.
fn require_no_others(option: &ParsedOption, others: &[&Device]) -> Result<()> {
    if others.is_empty() {
        return Ok(());
    }

    let names = text::folded(others.iter().map(|device| device.name.as_str()));
    let origin = if option.is_from_variable() {
        ", from a variable of Apptainer's,"
    } else {
        ""
    };
    let instead = if option.name == "--privileged" {
        " (--cap-add gives single rights)"
    } else {
        ""
    };
    Err(Code::Usage.because(format!(
        "`{option}`{origin} would give the container {names}, whether leased or not; leave it \
         out{instead}, since devagent adds the leased devices itself, or name those devices in \
         the request"
    )))
}

fn refuse_choice(option: &ParsedOption) -> Failure {
    Code::Usage.because(format!(
        "`{option}` chooses devices apart from the lease; leave it out, and say in the request \
         which you want, as in gpu:2 or gpu3"
    ))
}

fn refuse_loss_of_isolation(option: &ParsedOption) -> Failure {
    Code::Usage.because(format!(
        "with `{option}`, the container cannot get exactly the leased devices; leave it out"
    ))
}

fn effect_in_engine<'a>(option: &ParsedOption, share: &Share<'a>) -> Effect<'a> {
    let value = option.text();
    match option.name.as_str() {
        "--privileged" if option.is_on() => Effect::Adds(share.others()),
        "--gpus" if ALL_GPUS.contains(&value.trim_matches('"')) => {
            Effect::AsksForAll(vec![Family::Nvidia, Family::Amd])
        }
        "--gpus" => Effect::Chooses,
        "--device" => Effect::Adds(added_by_device(value, share)),
        "--device-cgroup-rule" => {
            Effect::Adds(share.others_with_file(|file| rule_allows(value, file)))
        }
        "-v" | "--volume" => Effect::Adds(added_by_bind(value, share)),
        "--mount" => Effect::Adds(added_by_mount(option, share)),
        "-e" | "--env" => effect_of_variable(value, share),
        _ => Effect::Nothing,
    }
}

fn effect_in_apptainer<'a>(option: &ParsedOption, share: &Share<'a>) -> Effect<'a> {
    let entries = option.text().split(',').map(str::trim).collect_vec();
    match option.name.as_str() {
        "--nv" | "--nvccli" if option.is_on() => Effect::AsksForAll(vec![Family::Nvidia]),
        "--rocm" if option.is_on() => Effect::AsksForAll(vec![Family::Amd]),
        "--intel-hpu" if option.is_on() => Effect::AsksForAll(vec![Family::Habana]),
        "-c" | "--contain" if !option.is_on() && !option.is_from_variable() => {
            Effect::UndoesIsolation
        }
        "--no-mount" if entries.contains(&"dev") => Effect::UndoesIsolation,
        "--device" => {
            let added = entries.iter().flat_map(|name| added_by_device(name, share));
            Effect::Adds(added.collect())
        }
        "-B" | "--bind" => {
            let added = entries.iter().flat_map(|bind| added_by_bind(bind, share));
            Effect::Adds(added.collect())
        }
        "--mount" => Effect::Adds(added_by_mount(option, share)),
        _ => Effect::Nothing,
    }
}

fn effect_in_enroot<'a>(option: &ParsedOption, share: &Share<'a>) -> Effect<'a> {
    match option.name.as_str() {
        "-m" | "--mount" => Effect::Adds(added_by_bind(&option.text().replace(' ', ":"), share)),
        "-e" | "--env" => effect_of_variable(option.text(), share),
        _ => Effect::Nothing,
    }
}

fn effect_of_variable<'a>(entry: &str, share: &Share<'a>) -> Effect<'a> {
    let variable = UserVariable::parse(entry);
    let Some(family) = family_of_vendor_variable(variable.name) else {
        return Effect::Nothing;
    };

    // A name alone passes on the caller's own value, which counts as a wish for all devices.
    let value = variable.value.unwrap_or("all");
    if value == "all" {
        Effect::AsksForAll(vec![family])
    } else if vendor_runtime::is_off(value) || vendor_runtime::names_only(value, &share.own) {
        Effect::Nothing
    } else {
        Effect::Chooses
    }
}

/// The family whose devices a vendor's runtime or hook adds by this variable.
pub fn family_of_vendor_variable(name: &str) -> Option<Family> {
    match name {
        "NVIDIA_VISIBLE_DEVICES" => Some(Family::Nvidia),
        "AMD_VISIBLE_DEVICES" => Some(Family::Amd),
        "HABANA_VISIBLE_DEVICES" => Some(Family::Habana),
        "AWS_NEURON_VISIBLE_DEVICES" => Some(Family::Neuron),
        _ => None,
    }
}

/// A variable that one of the user's own options sets in the container.
pub struct UserVariable<'a> {
    pub name: &'a str,
    /// `None` if the option passes on the caller's own value.
    pub value: Option<&'a str>,
}

impl<'a> UserVariable<'a> {
    /// Parses `NAME=VALUE` or `NAME`.
    fn parse(entry: &'a str) -> Self {
        match entry.split_once('=') {
            Some((name, value)) => Self {
                name,
                value: Some(value),
            },
            None => Self {
                name: entry,
                value: None,
            },
        }
    }
}

pub fn user_variables(runtime: Runtime, options: &Options) -> Vec<UserVariable<'_>> {
    // Only Apptainer takes several variables in one option.
    if runtime == Runtime::Hpc(HpcRuntime::Apptainer) {
        return options
            .entries(&["--env"])
            .map(UserVariable::parse)
            .collect();
    }
    options
        .named(&["-e", "--env"])
        .map(|option| UserVariable::parse(option.text()))
        .collect()
}

/// A container numbers its own GPUs from 0, so an index of the host's may name none of them.
pub fn check_cuda_indices(runtime: Runtime, options: &Options, share: &Share<'_>) -> Result<()> {
    let gpus = share
        .own
        .iter()
        .filter(|device| device.family == Family::Nvidia)
        .count();
    if gpus == 0 {
        return Ok(());
    }

    for UserVariable { name, value } in user_variables(runtime, options) {
        if name != "CUDA_VISIBLE_DEVICES" {
            continue;
        }
        for entry in value.unwrap_or_default().split(',') {
            if let Ok(index) = entry.parse::<usize>()
                && index >= gpus
            {
                return Err(Code::Usage.because(format!(
                    "{name} names GPU {index}, but the container has only the leased {}, numbered \
                     from 0; leave it out",
                    text::counted(gpus, "GPU")
                )));
            }
        }
    }
    Ok(())
}

/// A name such as `nvidia.com/gpu=0`.
struct CdiName<'a> {
    domain: &'a str,
    class: &'a str,
    name: &'a str,
}

impl<'a> CdiName<'a> {
    /// `None` for a path.
    fn parse(text: &'a str) -> Option<Self> {
        if text.starts_with('/') {
            return None;
        }
        let (kind, name) = text.split_once('=')?;
        let (domain, class) = kind.split_once('/')?;
        Some(Self {
            domain,
            class,
            name,
        })
    }

    /// Whether the device is of this name's domain and class.
    fn has_kind_of(&self, device: &Device) -> bool {
        if self.domain == OWN_CDI_DOMAIN {
            device.kind.to_string() == self.class
        } else {
            is_vendor_domain(self.domain, device)
        }
    }

    /// Whether the part behind the `=` can mean only this device.
    fn identifies(&self, device: &Device) -> bool {
        let is_own_name = device.name == self.name || device.id.as_str() == self.name;
        (self.domain == OWN_CDI_DOMAIN && is_own_name)
            || device.vendor_id().as_deref() == Some(self.name)
    }
}

/// Whether the domain of a CDI name is that of the device's vendor, as `k8s.gpu.nvidia.com` is.
pub fn is_vendor_domain(domain: &str, device: &Device) -> bool {
    if device.is_nic() {
        return false;
    }

    let vendor = device.vendor.map(|vendor| vendor.to_string());
    let kind = device.kind.to_string();
    // The label `gpu` says nothing about the vendor.
    let mut labels = domain.split('.').filter(|&label| label != "gpu");
    labels.any(|label| vendor.as_deref() == Some(label) || kind == label)
        || device.resource_name().split('/').next() == Some(domain)
}

/// `value` is a path or a CDI name.
fn added_by_device<'a>(value: &str, share: &Share<'a>) -> Vec<&'a Device> {
    let Some(cdi) = CdiName::parse(value) else {
        return added_by_bind(value, share);
    };

    let mut others = share.others();
    let mut of_kind = share
        .inventory
        .devices
        .iter()
        .filter(|device| cdi.has_kind_of(device));
    match of_kind.find(|device| cdi.identifies(device)) {
        Some(named) => others.retain(|other| other.id == named.id),
        // A vendor's index, like `all`, could be any of the vendor's devices.
        None => others.retain(|other| cdi.has_kind_of(other)),
    }
    others
}

/// The option's value is a list such as `type=bind,source=/a`.
fn added_by_mount<'a>(option: &ParsedOption, share: &Share<'a>) -> Vec<&'a Device> {
    added_by_path(option.field(&["source", "src"]).unwrap_or_default(), share)
}

/// `bind` is `HOST[:CONTAINER…]`.
fn added_by_bind<'a>(bind: &str, share: &Share<'a>) -> Vec<&'a Device> {
    // The links in `/dev/dri/by-path` have colons in their names.
    if Path::new(bind).exists() {
        return added_by_path(bind, share);
    }
    added_by_path(bind.split(':').next().unwrap_or_default(), share)
}

fn added_by_path<'a>(path: &str, share: &Share<'a>) -> Vec<&'a Device> {
    // A path that does not exist here can only be judged by its name.
    let path = std::fs::canonicalize(path).unwrap_or_else(|_| PathBuf::from(path));
    if !path.starts_with("/dev") {
        return Vec::new();
    }
    share.others_with_file(|file| Path::new(file).starts_with(&path))
}

/// Whether a device cgroup's rule, such as `c 195:* rwm`, lets a container make and open the file.
fn rule_allows(rule: &str, file: &str) -> bool {
    let fields = rule.split([' ', ':']).collect_vec();
    match fields[..] {
        ["a", ..] | ["c", "*", ..] => true,
        ["c", major, minor, ..] => has_device_number(file, major, minor),
        _ => false,
    }
}

/// `minor` may be `*`.
fn has_device_number(file: &str, major: &str, minor: &str) -> bool {
    let Ok(metadata) = std::fs::metadata(file) else {
        return false;
    };
    let number = metadata.rdev();
    major == rustix::fs::major(number).to_string()
        && (minor == "*" || minor == rustix::fs::minor(number).to_string())
}
