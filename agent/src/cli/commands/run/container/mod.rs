//! Gives the container that a command starts exactly the leased devices, or refuses the command.

mod check;
mod edits;
mod libraries;
mod line;
mod nested;
pub mod restarts;
mod review;
mod share;
mod shell;

use std::ffi::OsString;

use devagent_catalog::{CpuList, Device, Inventory, Request};
use devagent_exporters::{DriverFiles, HpcRuntime};
use itertools::Itertools;

use self::edits::Edits;
pub(super) use self::line::Runtime;
use self::line::{Line, Start};
use self::share::Share;
use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::caller::container::apptainer;
use crate::caller::container::options::{Options, ParsedOption};
use crate::client::backend::Backend;
use crate::protocol::leases::Grant;

/// What `run` is about to ask for.
pub(super) struct PlannedRequest<'a> {
    pub terms: &'a [String],
    /// The lease that `--join` names.
    pub join: Option<&'a str>,
    pub driver_files: DriverFiles,
    pub checks_scripts: bool,
}

/// The containers that a command starts.
pub(super) struct Containers {
    /// The command, as text.
    words: Vec<String>,
    /// The caller's variables, and those that the command's wrappers set.
    variables: Variables,
    /// How the command itself starts a container, if it does.
    start: Option<Start>,
    /// The lines in the command's scripts that take their devices from `devagent export`. They are
    /// looked for only if the command starts no container itself.
    script_lines: Vec<Line>,
    /// Set once a command with containers has passed its checks.
    checked: Option<Checked>,
}

/// What the checks before the lease have found out.
struct Checked {
    inventory: Inventory,
    driver_files: DriverFiles,
    /// Whether the check of the driver's libraries holds for any grant, and so need not be
    /// repeated.
    has_checked_libraries: bool,
    site_options: Vec<String>,
}

impl Containers {
    pub fn find(command: &[OsString], inherited: &Variables) -> Self {
        let words = command
            .iter()
            .map(|word| word.to_string_lossy().into_owned())
            .collect_vec();

        let mut variables = inherited.clone();
        for word in &words[..line::program_position(&words)] {
            if let Some((name, value)) = line::assignment(word) {
                variables.insert(name.to_owned(), value.to_owned());
            }
        }

        Self {
            start: line::recognise(&words),
            words,
            variables,
            script_lines: Vec::new(),
            checked: None,
        }
    }

    /// The command itself, if it is a line that can be completed.
    fn own_line(&self) -> Option<&Line> {
        match &self.start {
            Some(Start::Line(line)) => Some(line),
            _ => None,
        }
    }

    /// The command's own line, or else the lines in its scripts.
    fn lines(&self) -> &[Line] {
        match self.own_line() {
            Some(line) => std::slice::from_ref(line),
            None => &self.script_lines,
        }
    }

    /// The runtime, if the command is a line that can be completed.
    pub fn runtime(&self) -> Option<Runtime> {
        self.own_line().map(|line| line.runtime)
    }

    /// Whether a script starts enroot with the options of an export, which cannot hide the other
    /// device files.
    pub fn has_enroot_in_script(&self) -> bool {
        self.script_lines
            .iter()
            .any(|line| line.runtime == Runtime::Hpc(HpcRuntime::Enroot))
    }

    /// Whether an engine's container may hold the lease after the command has ended.
    pub fn has_engine(&self) -> bool {
        self.lines()
            .iter()
            .any(|line| line.runtime == Runtime::Engine)
    }

    /// Makes sure that a container still has the lease when its engine starts it again.
    pub fn keep_lease_over_restarts(&self, lease: &str) -> Result<()> {
        let Some(line) = self.lines().iter().find(|line| restarts::may_restart(line)) else {
            return Ok(());
        };
        restarts::spawn_waiter(lease, &restarts::engine_command(line), &self.variables)
    }

    /// Refuses the command for any reason that is known before a lease is taken.
    pub fn check_request(&mut self, backend: &Backend, request: &PlannedRequest<'_>) -> Result<()> {
        if let Some(start) = &self.start {
            check::check_start(&self.words, start, request.join)?;
        } else if request.checks_scripts {
            self.script_lines = check::check_nested(&self.words, request.join)?;
        }
        if self.lines().is_empty() {
            return Ok(());
        }

        let inventory = backend.devices()?;
        let share = planned_share(backend, request, &inventory)?;
        self.review(&share)?;

        // If only some of the possible accelerators lack their libraries, the check must wait for
        // the grant.
        let accelerators = share
            .possible
            .iter()
            .copied()
            .filter(|device| !device.is_nic())
            .collect_vec();
        let without_libraries =
            self.without_libraries(&inventory, &accelerators, request.driver_files);
        let has_checked_libraries = without_libraries.len() == accelerators.len();
        if has_checked_libraries {
            self.require_library_supplier(&without_libraries)?;
        }

        let site_options = self.check_site(&inventory)?;
        self.checked = Some(Checked {
            inventory,
            driver_files: request.driver_files,
            has_checked_libraries,
            site_options,
        });
        Ok(())
    }

    /// A line's options, with those that its runtime takes from variables.
    fn effective_options(&self, line: &Line) -> Options {
        if line.runtime == Runtime::Hpc(HpcRuntime::Apptainer) {
            apptainer::with_variables(&line.options, &self.variables)
        } else {
            line.options.clone()
        }
    }

    /// Fails if a line has an option that would add other devices. Returns the options of the
    /// command's own line that the lease's options must replace.
    fn review(&self, share: &Share<'_>) -> Result<Vec<ParsedOption>> {
        if let Some(line) = self.own_line() {
            return review::review(line.runtime, &self.effective_options(line), share);
        }

        // A script cannot be edited, so none of its options can be replaced.
        for line in &self.script_lines {
            let to_replace = review::review(line.runtime, &self.effective_options(line), share)?;
            if let Some(option) = to_replace.first() {
                return Err(Code::Usage.because(format!(
                    "`{option}` in the script would give the container every such device, whether \
                     leased or not; leave it out, since the export adds the leased ones"
                )));
            }
        }
        Ok(Vec::new())
    }

    /// Those of the devices whose driver's libraries are missing for some line.
    fn without_libraries<'a>(
        &self,
        inventory: &Inventory,
        devices: &[&'a Device],
        driver_files: DriverFiles,
    ) -> Vec<&'a Device> {
        let mut found = Vec::new();
        for &device in devices {
            let mut runtimes = self.lines().iter().map(|line| line.runtime);
            if runtimes
                .any(|runtime| libraries::are_missing(inventory, device, driver_files, runtime))
            {
                found.push(device);
            }
        }
        found
    }

    fn require_library_supplier(&self, without_libraries: &[&Device]) -> Result<()> {
        let Some(device) = without_libraries.first() else {
            return Ok(());
        };
        let is_in_script = self.own_line().is_none();
        for line in self.lines() {
            // A script's wrappers and options may hold what only its shell can expand.
            let up_to_verb = &line.words[..line.options_start];
            if is_in_script && up_to_verb.iter().any(|word| word.contains('$')) {
                continue;
            }
            libraries::require_supplier(device, line, &self.variables)?;
        }
        Ok(())
    }

    /// Checks how the runtime is set up at this site, and returns the options that its config calls
    /// for.
    fn check_site(&self, inventory: &Inventory) -> Result<Vec<String>> {
        let Some(line) = self.own_line() else {
            return Ok(Vec::new());
        };
        match line.runtime {
            Runtime::Engine => {
                check::require_local_engine(line, &self.variables)?;
                Ok(Vec::new())
            }
            Runtime::Hpc(HpcRuntime::Apptainer) => apptainer::site_options(
                line.program(),
                line.global.value(&["-c", "--config"]),
                &self.effective_options(line),
                inventory,
                &self.variables,
            ),
            Runtime::Hpc(HpcRuntime::Enroot) => Ok(Vec::new()),
        }
    }

    /// Inserts the grant's options into the command, and options for the `passed` variables and the
    /// `cpus`, which the container would not inherit.
    ///
    /// This fails if the grant is less than the request promised, as when `gpu:all` has left out a
    /// faulty GPU.
    pub fn complete(
        &self,
        command: &mut Vec<OsString>,
        grant: Option<&Grant>,
        passed: &[(String, String)],
        cpus: Option<&CpuList>,
    ) -> Result<()> {
        let mut edits = match (&self.checked, grant) {
            (Some(checked), Some(grant)) => self.edits_for_grant(checked, grant)?,
            _ => Edits::default(),
        };
        if let Some(line) = self.own_line() {
            edits.pass_on(line.runtime, passed, cpus);
            edits.apply(command, line);
        }
        Ok(())
    }

    /// Repeats the checks with the devices that were granted, and works out how the command's own
    /// line must change.
    fn edits_for_grant(&self, checked: &Checked, grant: &Grant) -> Result<Edits> {
        let inventory = &checked.inventory;
        let ids = grant
            .devices
            .iter()
            .map(|device| device.id.clone())
            .collect_vec();
        let share = Share::of_lease(inventory, &ids);

        let replaced = self.review(&share)?;
        let without_libraries = self.without_libraries(inventory, &share.own, checked.driver_files);
        if !checked.has_checked_libraries {
            self.require_library_supplier(&without_libraries)?;
        }
        let Some(line) = self.own_line() else {
            return Ok(Edits::default());
        };
        review::check_cuda_indices(line.runtime, &line.options, &share)?;

        let mut edits = Edits::for_grant(line, grant, &checked.site_options, replaced);
        match line.runtime {
            Runtime::Engine => edits.confine_engine(line, &share, &without_libraries),
            Runtime::Hpc(HpcRuntime::Enroot) => edits.confine_enroot(grant, &share),
            Runtime::Hpc(HpcRuntime::Apptainer) => edits.confine_apptainer(line),
        }
        Ok(edits)
    }
}

/// The devices that the request will or may get.
fn planned_share<'a>(
    backend: &Backend,
    request: &PlannedRequest<'_>,
    inventory: &'a Inventory,
) -> Result<Share<'a>> {
    let Some(id) = request.join else {
        let parsed = Request::parse(request.terms, inventory)?;
        return Ok(Share::of_request(inventory, &parsed));
    };

    let leases = backend.leases()?.leases;
    match leases.iter().find(|lease| lease.id == id) {
        Some(lease) => Ok(Share::of_lease(inventory, &lease.devices)),
        None => Err(Code::Unknown.because(format!("there is no lease {id:?}"))),
    }
}
