//! The changes that give a container's line the leased devices, and no others.

use std::ffi::OsString;

use devagent_catalog::{CpuList, Device};
use devagent_exporters::HpcRuntime;
use itertools::Itertools;

use crate::caller::container::options::ParsedOption;
use crate::caller::container::{apptainer, vendor_runtime};
use crate::cli::commands::run::container::line::{self, Line, Runtime};
use crate::cli::commands::run::container::review;
use crate::cli::commands::run::container::share::Share;
use crate::cli::terminal;
use crate::protocol::leases::Grant;

/// With this variable, enroot's hook would add every NIC.
const ENROOT_NICS: &str = "MELLANOX_VISIBLE_DEVICES";

#[derive(Default)]
pub struct Edits {
    /// These options go before the user's own.
    first_options: Vec<String>,
    /// These options go behind the user's own, and so win.
    last_options: Vec<String>,
    /// These options of the user's are taken out.
    replaced: Vec<ParsedOption>,
    /// Assignments of variables for the runtime itself. They go behind any wrapper, since `sudo` or
    /// `env` could undo them.
    assignments: Vec<String>,
}

impl Edits {
    /// The edits that every runtime needs. The user is told which of the line's own options lose
    /// their effect.
    pub fn for_grant(
        line: &Line,
        grant: &Grant,
        site_options: &[String],
        replaced: Vec<ParsedOption>,
    ) -> Self {
        let last_options = overriding_options(line, grant);
        for option in &replaced {
            terminal::note(format_args!(
                "{option} is dropped: the lease's own options take its place"
            ));
        }
        Self {
            first_options: [&grant.container_args, site_options].concat(),
            last_options,
            replaced,
            assignments: Vec::new(),
        }
    }

    /// `without_libraries` are the leased devices for which devagent has found no libraries to
    /// mount.
    pub fn confine_engine(
        &mut self,
        line: &Line,
        share: &Share<'_>,
        without_libraries: &[&Device],
    ) {
        // The user's `--gpus` is dropped, but the engine needs such an option to supply the
        // libraries.
        if line.options.has(&["--gpus"]) && !without_libraries.is_empty() {
            let ids = without_libraries
                .iter()
                .filter_map(|device| device.vendor_id())
                .join(",");
            self.first_options.push(format!("--gpus=\"device={ids}\""));
        }

        // An image can preset a vendor's variable, even if the lease has none of that vendor's
        // devices.
        for (name, off) in vendor_runtime::switches(share.inventory) {
            let is_leased = share
                .own
                .iter()
                .any(|device| device.runtime_switch() == Some((name, off)));
            if !is_leased {
                self.first_options.push(format!("--env={name}={off}"));
            }
        }
    }

    /// enroot and its hooks take their orders from variables.
    pub fn confine_enroot(&mut self, grant: &Grant, share: &Share<'_>) {
        self.assignments
            .push(format!("{}=y", HpcRuntime::RESTRICT_DEV));
        for (name, off) in vendor_runtime::switches(share.inventory) {
            let value = grant.env.get(name).map_or(off, String::as_str);
            self.assignments.push(format!("{name}={value}"));
        }
        if share.own.iter().any(|device| device.is_nic()) {
            self.assignments.push(format!("{ENROOT_NICS}=void"));
        }
    }

    /// Empties the variables that the line's wrappers set, and by which Apptainer would add
    /// devices.
    pub fn confine_apptainer(&mut self, line: &Line) {
        for word in line.wrappers() {
            if let Some((name, _)) = line::assignment(word)
                && apptainer::device_variables().any(|variable| variable == name)
            {
                self.assignments.push(format!("{name}="));
            }
        }
    }

    /// Adds options for variables and CPUs. Only an engine's container does not inherit the CPUs.
    pub fn pass_on(
        &mut self,
        runtime: Runtime,
        variables: &[(String, String)],
        cpus: Option<&CpuList>,
    ) {
        if runtime == Runtime::Engine
            && let Some(cpus) = cpus
        {
            self.first_options.push(format!("--cpuset-cpus={cpus}"));
        }
        for (name, value) in variables {
            match runtime {
                Runtime::Engine => self.first_options.push(format!("--env={name}={value}")),
                Runtime::Hpc(runtime) => self.first_options.extend(runtime.variable(name, value)),
            }
        }
    }

    /// The edits are made from the end of the command backwards, so that the line's positions stay
    /// valid.
    pub fn apply(self, command: &mut Vec<OsString>, line: &Line) {
        let options_end = match line.options.list.last() {
            Some(option) => option.positions.end,
            None => line.options_start,
        };
        insert(command, options_end, self.last_options);

        for option in self.replaced.into_iter().rev() {
            // The switches before the option in its cluster stay.
            let mut kept = Vec::new();
            if !option.cluster.is_empty() {
                kept.push(OsString::from(format!("-{}", option.cluster)));
            }
            command.splice(option.positions, kept);
        }
        insert(command, line.options_start, self.first_options);

        if !self.assignments.is_empty() {
            insert(command, line.program_position, self.assignments);
            command.insert(line.program_position, OsString::from("env"));
        }
    }
}

fn insert(command: &mut Vec<OsString>, position: usize, words: Vec<String>) {
    command.splice(position..position, words.into_iter().map(OsString::from));
}

/// Those of the grant's `--env` options that the user's own options would override. They must be
/// repeated behind those.
fn overriding_options(line: &Line, grant: &Grant) -> Vec<String> {
    let user_variables = review::user_variables(line.runtime, &line.options);
    let mut options = Vec::new();
    for (option, entry) in grant.container_args.iter().tuple_windows() {
        if option != "--env" {
            continue;
        }
        let Some((name, value)) = entry.trim_start_matches('"').split_once('=') else {
            continue;
        };
        // The review has already judged the variables by which a vendor's runtime adds devices.
        if review::family_of_vendor_variable(name).is_some() {
            continue;
        }

        if user_variables
            .iter()
            .any(|variable| variable.name == name && variable.value != Some(value))
        {
            terminal::warn(format_args!(
                "the container's {name} is replaced by the lease's value"
            ));
            options.extend([option.clone(), entry.clone()]);
        }
    }
    options
}
