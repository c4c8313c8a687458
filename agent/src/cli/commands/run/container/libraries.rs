//! Whether anything will give a container the driver's libraries, if devagent has not found them.

use std::process::Command;
use std::time::Duration;

use devagent_catalog::{Device, Inventory};
use devagent_exporters::{DriverFiles, HpcRuntime};

use crate::base::failure::{Code, Failure, Result};
use crate::base::process::Variables;
use crate::base::program;
use crate::cli::commands::run::container::line::{Line, Runtime, assignment, file_name};
use crate::cli::commands::run::container::review::is_vendor_domain;

const ENGINE_TIMEOUT: Duration = Duration::from_secs(30);
/// The library without which nothing works. Whoever mounts it has taken care of the others too.
const MAIN_LIBRARY: &str = "libcuda.so";
/// The program that enroot's own hook runs.
const VENDOR_TOOL: &str = "nvidia-container-cli";

/// Whether a container needs files of the host for this device, and devagent has none to mount.
pub fn are_missing(
    inventory: &Inventory,
    device: &Device,
    driver_files: DriverFiles,
    runtime: Runtime,
) -> bool {
    match runtime {
        Runtime::Engine => driver_files.lacks_libraries(inventory, device),
        Runtime::Hpc(_) => DriverFiles::Mounts.lacks_libraries(inventory, device),
    }
}

/// Fails unless the line, the engine or a hook supplies the libraries.
pub fn require_supplier(device: &Device, line: &Line, variables: &Variables) -> Result<()> {
    let mut mounts = line
        .options
        .named(&["-v", "--volume", "-B", "--bind", "-m", "--mount"]);
    if mounts.any(|mount| mount.text().contains(MAIN_LIBRARY)) {
        return Ok(());
    }

    // A device can be named to the vendor's tools only by its UUID.
    let can_be_named = device.vendor_id().is_some();
    let is_supplied = match line.runtime {
        Runtime::Engine => can_be_named && engine_supplies(device, line)?,
        Runtime::Hpc(HpcRuntime::Enroot) => can_be_named && has_vendor_tool(variables),
        Runtime::Hpc(HpcRuntime::Apptainer) => false,
    };
    if is_supplied {
        return Ok(());
    }
    Err(refuse_without_libraries(device, line.runtime))
}

fn refuse_without_libraries(device: &Device, runtime: Runtime) -> Failure {
    let vendor = vendor_name(device);
    let version = device
        .driver_version
        .as_deref()
        .unwrap_or("of unknown version");
    let other_way = match runtime {
        Runtime::Engine => {
            ", or install the vendor's container toolkit and set `containers.driver_files` in the \
             config"
        }
        Runtime::Hpc(HpcRuntime::Enroot) => ", or install nvidia-container-cli for enroot's hook",
        Runtime::Hpc(HpcRuntime::Apptainer) => "",
    };
    Code::Never.because(format!(
        "the libraries of {vendor} driver {version} were not found, and nothing else would give \
         them to the container; install them or list their folder in /etc/ld.so.conf.d{other_way}"
    ))
}

fn vendor_name(device: &Device) -> String {
    device
        .vendor
        .map(|vendor| vendor.to_string())
        .unwrap_or_default()
}

fn has_vendor_tool(variables: &Variables) -> bool {
    let own_path = variables.get("PATH").map_or("", String::as_str);
    let search_path = format!("{own_path}:/usr/sbin:/sbin");
    std::env::split_paths(&search_path).any(|folder| folder.join(VENDOR_TOOL).is_file())
}

fn engine_supplies(device: &Device, line: &Line) -> Result<bool> {
    if line.options.has(&["--gpus"]) || names_vendor_cdi_device(line, device) {
        return Ok(true);
    }

    let vendor = vendor_name(device);
    if let Some(runtime) = line
        .options
        .value(&["--runtime"])
        .or(line.global.value(&["--runtime"]))
    {
        return Ok(runtime.contains(&vendor));
    }

    let template = match file_name(line.program()) {
        "nvidia-docker" => return Ok(true),
        "docker" => "{{.DefaultRuntime}}",
        "podman" | "podman-remote" => "{{.Host.OCIRuntime.Path}}",
        _ => return Ok(false),
    };
    match query_engine(line, template) {
        Ok(default_runtime) => Ok(file_name(&default_runtime).starts_with(&vendor)),
        Err(cause) => Err(Code::Failed.because(format!(
            "the libraries of the {vendor} driver were not found, and {} cannot say whether its \
             runtime supplies them: {cause}",
            line.program()
        ))),
    }
}

/// Whether the line has an option such as `--device nvidia.com/gpu=all` for this device's vendor.
fn names_vendor_cdi_device(line: &Line, device: &Device) -> bool {
    line.options
        .named(&["--device"])
        .filter_map(|option| option.text().split_once('/'))
        .any(|(domain, _)| is_vendor_domain(domain, device))
}

/// What the engine's `info` prints for this template, or why it printed nothing.
fn query_engine(line: &Line, template: &str) -> Result<String, String> {
    // With the line's own wrappers and options, the query reaches the same engine. Only a shell can
    // run a leading assignment or `exec`.
    let words = &line.words;
    let first = words
        .iter()
        .position(|word| assignment(word).is_none() && word != "exec")
        .unwrap_or(line.program_position);
    let mut command = Command::new(&words[first]);
    command.args(&words[first + 1..line.global.end]);
    command.args(["info", "--format", template]);

    let output = program::run(&mut command, ENGINE_TIMEOUT).map_err(|error| error.to_string())?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).trim().to_owned());
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
