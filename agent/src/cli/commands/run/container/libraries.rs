//! Whether anything will give a container the driver's libraries, where devagent has not found them.

use std::process::Command;
use std::time::Duration;

use devagent_catalog::{Device, Inventory};
use devagent_exporters::{DriverFiles, HpcRuntime};

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::base::program;
use crate::cli::commands::run::container::line::{Line, Runtime, assignment, file_name};
use crate::cli::commands::run::container::review::is_vendors;

const DEADLINE: Duration = Duration::from_secs(30);
/// The library without which nothing works. Whoever mounts it has taken care of the others.
const MAIN_LIBRARY: &str = "libcuda.so";
/// enroot's own hook runs this.
const VENDOR_TOOL: &str = "nvidia-container-cli";

/// Whether a container needs files of the host for this device, and devagent has none to mount.
pub fn are_missing(inventory: &Inventory, device: &Device, setting: DriverFiles, runtime: Runtime) -> bool {
    let is_left_to_vendor =
        runtime == Runtime::Engine && setting != DriverFiles::Mounts && device.vendor_id().is_some();
    let is_configured = device.policy.extras.mounts.iter().any(|mount| mount.container.contains(MAIN_LIBRARY));
    !is_left_to_vendor && !is_configured && inventory.node.driver_files.get(&device.family).is_some_and(Vec::is_empty)
}

/// Fails unless the line, the engine or a hook supplies them.
pub fn require_supplier(device: &Device, line: &Line, words: &[String], variables: &Variables) -> Result<()> {
    let mut mounts = line.options.named(&["-v", "--volume", "-B", "--bind", "-m", "--mount"]);
    if mounts.any(|mount| mount.text().contains(MAIN_LIBRARY)) {
        return Ok(());
    }

    let vendor = device.vendor.map(|vendor| vendor.to_string()).unwrap_or_default();
    // The vendor's tools can be told only a UUID.
    let can_be_named = device.vendor_id().is_some();
    let (is_supplied, other_way) = match line.runtime {
        Runtime::Engine => (
            can_be_named && engine_supplies(device, &vendor, line, words)?,
            ", or install the vendor's container toolkit and set `containers.driver_files` in the config",
        ),
        Runtime::Hpc(HpcRuntime::Enroot) => {
            (can_be_named && has_vendor_tool(variables), ", or install nvidia-container-cli for enroot's hook")
        }
        Runtime::Hpc(_) => (false, ""),
    };
    if is_supplied {
        return Ok(());
    }
    let version = device.driver_version.as_deref().unwrap_or("of unknown version");
    Err(Code::Never.because(format!(
        "the libraries of {vendor} driver {version} were not found, and nothing else would give them to the \
         container; install them or list their folder in /etc/ld.so.conf.d{other_way}"
    )))
}

fn has_vendor_tool(variables: &Variables) -> bool {
    let search_path = format!("{}:/usr/sbin:/sbin", variables.get("PATH").map_or("", String::as_str));
    std::env::split_paths(&search_path).any(|folder| folder.join(VENDOR_TOOL).is_file())
}

fn engine_supplies(device: &Device, vendor: &str, line: &Line, words: &[String]) -> Result<bool> {
    let mut cdi_domains = line.options.named(&["--device"]).filter_map(|option| option.text().split_once('/'));
    if line.options.has(&["--gpus"]) || cdi_domains.any(|(domain, _)| is_vendors(domain, device)) {
        return Ok(true);
    }
    if let Some(runtime) = line.options.value(&["--runtime"]).or(line.global.value(&["--runtime"])) {
        return Ok(runtime.contains(vendor));
    }

    let template = match file_name(&words[line.program]) {
        "nvidia-docker" => return Ok(true),
        "docker" => "{{.DefaultRuntime}}",
        "podman" | "podman-remote" => "{{.Host.OCIRuntime.Path}}",
        _ => return Ok(false),
    };
    // With the line's own wrappers and options, this reaches the same engine.
    let first = words.iter().position(|word| assignment(word).is_none() && word != "exec").unwrap_or(line.program);
    let mut command = Command::new(&words[first]);
    command.args(&words[first + 1..line.global.end]).args(["info", "--format", template]);
    let cause = match program::run(&mut command, DEADLINE) {
        Ok(output) if output.status.success() => {
            return Ok(file_name(String::from_utf8_lossy(&output.stdout).trim()).starts_with(vendor));
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Code::Failed.because(format!(
        "the libraries of the {vendor} driver were not found, and {} cannot say whether its runtime supplies them: {cause}",
        words[line.program]
    )))
}
