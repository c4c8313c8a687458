//! Refuses a command whose containers devagent cannot give exactly the leased devices, and says
//! what to do instead.

use devagent_catalog::text;
use devagent_exporters::Format;
use itertools::Itertools;

use crate::base::failure::{Code, Failure, Result};
use crate::base::process::Variables;
use crate::cli::commands::run::container::line::{self, Line, Runtime, Start, file_name};
use crate::cli::commands::run::container::nested;

/// Refuses a command that starts a container by other means than a line that can be completed. A
/// command that joins a lease may enter that lease's container.
pub fn check_start(words: &[String], start: &Start, joined_lease: Option<&str>) -> Result<()> {
    match start {
        Start::Line(_) => Ok(()),
        Start::Existing if joined_lease.is_some() => Ok(()),
        Start::Existing => Err(refuse_existing_container(words)),
        Start::NeedsExport(format) => Err(refuse_without_export(words, *format)),
    }
}

/// Checks the commands that a shell or a launcher would run. Returns the containers' lines among
/// them, which all take their devices from `devagent export`.
pub fn check_nested(words: &[String], joined_lease: Option<&str>) -> Result<Vec<Line>> {
    let commands = nested::commands(words);
    let devagent_calls = commands
        .iter()
        .filter_map(|command| devagent_arguments(command))
        .collect_vec();

    let mut lines = Vec::new();
    for command in &commands {
        let Some(start) = line::recognise(command) else {
            continue;
        };
        match start {
            Start::Line(line) if has_export(&devagent_calls, line.runtime.format()) => {
                lines.push(line)
            }
            Start::Line(line) => return Err(with_way_out(refuse_out_of_reach(&line))),
            Start::NeedsExport(format) if has_export(&devagent_calls, format) => {}
            // The script enters a container to which it has given devices itself.
            Start::Existing if !devagent_calls.is_empty() => {}
            other => check_start(command, &other, joined_lease).map_err(with_way_out)?,
        }
    }
    Ok(lines)
}

/// The command's arguments, if its program is devagent.
fn devagent_arguments(words: &[String]) -> Option<&[String]> {
    let (program, arguments) = line::without_wrappers(words).split_first()?;
    if file_name(program) == "devagent" {
        Some(arguments)
    } else {
        None
    }
}

/// Whether one of the calls is `devagent export` with this format, or with one that serves as well.
fn has_export(devagent_calls: &[&[String]], format: Format) -> bool {
    let mut formats = vec![format.to_string()];
    if format == Format::DockerArgs {
        formats.extend([Format::Docker.to_string(), Format::Cdi.to_string()]);
    }

    devagent_calls.iter().any(|arguments| {
        arguments.iter().any(|word| word == "export")
            && arguments.iter().any(|word| formats.contains(word))
    })
}

fn refuse_existing_container(words: &[String]) -> Failure {
    Code::Usage.because(format!(
        "`{}` uses a container whose devices were fixed when it was made, so it cannot get the \
         leased ones; make a new one, as in `devagent run gpu:1 -- docker run IMAGE`, or run this \
         command without devagent",
        abbreviated(words)
    ))
}

fn refuse_without_export(words: &[String], format: Format) -> Failure {
    let program = file_name(&words[line::program_position(words)]);
    if program.ends_with(".sif") {
        return Code::Usage.because(format!(
            "an image that is run as a program would get every device; start it with `apptainer \
             run {program}`"
        ));
    }

    let (options, next_step) = match format {
        Format::Compose => (
            " --service NAME -o devices.yaml",
            "give Compose that file with a second -f",
        ),
        Format::Cdi => (" -o /var/run/cdi", "name the lease as a CDI device"),
        _ => ("", "add its output to the command's options"),
    };
    Code::Usage.because(format!(
        "`{}` cannot be given the leased devices; take a lease with `devagent alloc`, run \
         `devagent export {format} --lease ID{options}`, and {next_step}",
        abbreviated(words)
    ))
}

fn refuse_out_of_reach(line: &Line) -> Failure {
    let through = match line.runtime {
        Runtime::Engine => "",
        Runtime::Hpc(_) => ", through eval",
    };
    Code::Usage.because(format!(
        "`{}` is started by a shell or a launcher, where devagent cannot add the leased devices; \
         put `devagent run` directly in front of it, or add $(devagent export {}) to its \
         options{through}",
        abbreviated(&line.words),
        line.runtime.format()
    ))
}

fn with_way_out(failure: Failure) -> Failure {
    failure.code.because(format!(
        "{failure}. If that container needs no device, pass --no-script-check"
    ))
}

/// The start of a command, by which its user can find it. The rest may hold a secret.
fn abbreviated(words: &[String]) -> String {
    let start = line::without_wrappers(words)
        .iter()
        .take_while(|word| !word.starts_with('-'))
        .take(3)
        .join(" ");
    text::printable(&start)
}

/// An engine on another machine would hand out that machine's devices.
pub fn require_local_engine(line: &Line, variables: &Variables) -> Result<()> {
    let Some(address) = engine_address(line, variables) else {
        return Ok(());
    };
    if is_local_address(address) {
        return Ok(());
    }
    Err(Code::Usage.because(format!(
        "the engine at {address} is not known to be on this node, where the lease would be; run \
         devagent on its node, or reach it by a socket or as localhost"
    )))
}

fn engine_address<'a>(line: &'a Line, variables: &'a Variables) -> Option<&'a str> {
    if let Some(address) = line.global.value(&["-H", "--host", "--url"]) {
        return Some(address);
    }
    // A context or a connection overrides the variables.
    if line.global.has(&["-c", "--context", "--connection"]) {
        return None;
    }
    let address = variables
        .get("DOCKER_HOST")
        .or(variables.get("CONTAINER_HOST"))?;
    Some(address)
}

fn is_local_address(address: &str) -> bool {
    let Some(("ssh" | "tcp", authority)) = address.split_once("://") else {
        return true;
    };
    let host_and_port = authority.rsplit('@').next().unwrap_or(authority);
    let host = host_and_port.split([':', '/']).next().unwrap_or_default();

    let own_host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    let is_own_name = host.split('.').next() == own_host.split('.').next();
    is_own_name
        || ["", "localhost", "0.0.0.0"].contains(&host)
        || host.starts_with("127.")
        || authority.contains("[::1]")
}
