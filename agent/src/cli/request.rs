//! What `alloc` and `run` share: from a request and the caller's surroundings to a grant.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use clap::Args;
use devagent_catalog::{Device, Inventory, Preferences, Request};
use devagent_exporters::Format;
use itertools::Itertools;

use crate::base::failure::{Code, Failure, Result};
use crate::base::id::new_id;
use crate::base::process::Variables;
use crate::base::time::parse_time;
use crate::caller::container::apptainer::ExportSupplement;
use crate::caller::container::vendor_runtime;
use crate::caller::cpus::{CpuUse, RankCpus};
use crate::caller::ctest::Groups;
use crate::caller::launcher::DetectedLauncher;
use crate::caller::scope::{Leased, Scope, User};
use crate::cli::terminal;
use crate::cli::values::{parse_count, parse_size};
use crate::client::backend::Backend;
use crate::config::global::Global;
use crate::config::keys::Config;
use crate::protocol::leases::LEASE_VARIABLE;
use crate::protocol::leases::{GangRequest, Grant, LeaseRequest, Shared, Visible};
use crate::protocol::limits::FOREVER;

const NEURON_VARIABLE: &str = "DEVAGENT_NEURON_VARIABLE";

#[derive(Debug, Args)]
pub struct Terms {
    /// Share the least loaded devices with other holders; with N, at most N on each
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, value_parser = parse_count)]
    shared: Option<Option<NonZeroU32>>,
    /// Share each device, and set this much of its memory aside, as in 10G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<NonZeroU64>,
    /// Say what the devices are for; other users see it
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    /// Queue if the devices are busy; with TIME, as in 30s or 2h, for at most that long
    #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, value_parser = parse_time)]
    wait: Option<Option<Duration>>,
    /// What a rank sees [default: job for Gaudi and under torchrun and Horovod, else rank]
    #[arg(long, value_name = "WHAT")]
    visible: Option<Visible>,
    /// Write indices in the visibility variables, for programs that cannot read UUIDs
    #[arg(long)]
    indices: bool,
    /// The variable that lists NeuronCores; AWS's vLLM plugin needs the second
    #[arg(long, value_name = "NAME", env = NEURON_VARIABLE, value_parser = ["NEURON_RT_VISIBLE_CORES", "NEURON_VISIBLE_DEVICES"])]
    neuron_variable: Option<String>,
    /// The launcher that started this process, in place of detecting it; or none
    #[arg(long, value_name = "NAME", env = "DEVAGENT_LAUNCHER")]
    launcher: Option<String>,
    /// How many ranks on this node ask, where the launcher does not say or also starts other programs
    #[arg(long, value_name = "N", value_parser = parse_count)]
    local_size: Option<NonZeroU32>,
    /// Grant each rank alone, as for ranks that already have devices of their own
    #[arg(long)]
    no_gang: bool,
}

/// Where a request is made.
pub struct Setting<'a> {
    pub global: &'a Global,
    pub variables: &'a Variables,
    pub launcher: &'a DetectedLauncher,
    pub user: User,
    /// Cores are to be chosen too.
    pub binds_cores: bool,
}

pub struct Taken {
    pub grant: Grant,
    pub inventory: Inventory,
    pub ctest: Option<Groups>,
}

impl Terms {
    pub fn is_given(&self) -> bool {
        self.shared.is_some()
            || self.wait.is_some()
            || self.visible.is_some()
            || self.indices
            || self.memory.is_some()
            || self.note.is_some()
    }

    pub fn launcher(&self, config: &Config, variables: &Variables) -> Result<DetectedLauncher> {
        let launcher = DetectedLauncher::detect(&config.launchers, self.launcher.as_deref(), variables)?;
        if self.local_size.is_some_and(|size| size.get() > 1) && launcher.ranks.rank.is_none() {
            terminal::warn(
                "--local-size has no effect, since no known launcher started this process (see `devagent rank`)",
            );
        }
        Ok(launcher.with_askers(self.local_size, variables))
    }

    fn preferences(&self, inventory: &Inventory, variables: &Variables) -> Preferences {
        let variable = |name: &str| match name {
            NEURON_VARIABLE => self.neuron_variable.clone(),
            _ => variables.get(name).cloned(),
        };
        let mut preferences = Preferences::of_caller(inventory, &variable);
        preferences.indices = self.indices;
        preferences
    }

    /// Completes `request` with these terms and the caller's limits, and makes it.
    pub fn take(&self, backend: &mut Backend, setting: &Setting<'_>, request: LeaseRequest) -> Result<Taken> {
        let is_bare = self.shared == Some(None) || self.wait == Some(None);
        if let Some(value) = request.terms.iter().find(|term| is_bare && parse_time(term).is_ok()) {
            return Err(Code::Usage.because(format!(
                "{value:?} is no device; an option's value needs `=`, as in --wait=30s or --shared=3"
            )));
        }
        let inventory = backend.devices_for(&request.terms)?;
        let variables = setting.variables;
        let launcher = setting.launcher;
        // A parent's indices count only the devices that it can open.
        let leased = if variables.contains_key(LEASE_VARIABLE) { Leased::Hidden } else { Leased::Busy };
        let mut scope = Scope::of(setting.global, &inventory, variables, setting.user, leased);
        scope.require_unambiguous(&inventory, |device| is_asked_for(device, &request, &inventory))?;
        if request.format == Some(Format::Enroot) {
            vendor_runtime::check_for_enroot(&inventory, &[], &scope.hidden, variables)?;
        }
        let supplement = match request.format {
            Some(Format::Apptainer) => Some(ExportSupplement::find(&backend.devices()?, variables)?),
            _ => None,
        };
        let ctest = scope.keep_to_ctest(&inventory, variables, &setting.launcher.ranks);
        if tracing::enabled!(tracing::Level::DEBUG) {
            for limit in scope.explain(&inventory, |_| true) {
                tracing::debug!("passed over {}", devagent_catalog::text::printable(&limit));
            }
        }
        let is_alone = self.no_gang
            || request.join.is_some()
            || request.count_fits
            || launcher.binds_devices(variables)
            || ctest.as_ref().is_some_and(|groups| groups.is_per_rank);
        let launch = launcher.launch(variables);
        let purpose = match setting.binds_cores {
            true => CpuUse::Divide,
            false if is_alone || inventory.devices.iter().map(|device| &device.cpus).all_equal() => CpuUse::Ignore,
            false => CpuUse::Keep,
        };
        let cpus = RankCpus::find(launcher, launch.as_ref(), variables, purpose);
        let bind = setting.binds_cores.then(|| cpus.to_divide(launcher, launch.as_ref()));
        let gang = launch.filter(|_| !is_alone).map(|launch| GangRequest {
            key: launch.key,
            local_rank: launch.rank,
            local_size: launch.size,
            visible: self.visible.or(launcher.visible()),
            rank_cpus: cpus.of_ranks,
            launcher_rank: launcher.original_local_rank,
        });
        let job = scope.job.clone();
        let request = LeaseRequest {
            shared: self.shared.map(|cap| cap.map_or(Shared::Flag(true), Shared::Cap)),
            // Without limits, a device that appears during a wait is in scope too.
            within: (scope.within.len() < inventory.devices.len() || job.is_some())
                .then(|| scope.within.iter().map(|one| one.device.clone()).collect()),
            within_units: scope
                .within
                .iter()
                .filter_map(|one| Some((one.device.clone(), one.units.clone()?)))
                .collect(),
            hidden: scope.hidden.clone(),
            near_cpus: cpus.bound,
            bind,
            note: self.note.clone(),
            memory_bytes: self.memory,
            parent: variables.get(LEASE_VARIABLE).cloned(),
            gang,
            job,
            preferences: self.preferences(&inventory, variables),
            token: Some(new_id()),
            ..request
        };
        let explain = |failure: Failure| match Request::parse(&request.terms, &inventory) {
            Ok(parsed) if failure.code == Code::Never => {
                let short = failure.term_index.and_then(|index| parsed.terms().get(index));
                let terms = short.map_or(parsed.terms(), std::slice::from_ref);
                let limits = scope.explain(&inventory, |device| terms.iter().any(|term| term.selector.matches(device)));
                Failure { message: [vec![failure.message], limits].concat().join("; "), ..failure }
            }
            _ => failure,
        };
        let wait = self.wait.filter(|_| !request.count_fits);
        let mut grant = backend
            .take(setting.global, &request, wait.map(|time| time.unwrap_or(FOREVER).min(FOREVER)), terminal::notify)
            .map_err(explain)?;
        if let Some((supplement, output)) = supplement.zip(grant.output.as_mut()) {
            supplement.add_to(output);
        }

        // One rank speaks for the node.
        if launcher.ranks.local_rank.is_none_or(|rank| rank == 0) && !request.count_fits {
            if request.gang.is_none()
                && (self.visible == Some(Visible::Job)
                    || (!is_alone && self.visible.or(launcher.visible()) == Some(Visible::Job)))
            {
                terminal::warn(match is_alone {
                    true => "the ranks are granted one by one, so each sees only its own devices",
                    false => {
                        "the node's number of ranks is unknown, so each sees only its own devices; pass --local-size, or --no-gang if that is right"
                    }
                });
            }
            grant.warnings.iter().for_each(terminal::warn);
            // An outer lease's own values are meant to be replaced.
            let is_own = |name: &String| {
                setting.user == User::Caller && request.parent.is_none() && !scope.obeyed.contains(name)
            };
            for (name, new) in grant.env.iter().filter(|(name, _)| is_own(name)) {
                if let Some(old) = variables.get(name).filter(|old| *old != new) {
                    terminal::warn(format_args!("{name}={old} is replaced with {new}"));
                }
            }
        }
        Ok(Taken { grant, inventory, ctest })
    }
}

/// A bad request asks for nothing, and gets its own error when it is made.
fn is_asked_for(device: &Device, request: &LeaseRequest, inventory: &Inventory) -> bool {
    let parsed = Request::parse(&request.terms, inventory);
    parsed.is_ok_and(|parsed| parsed.terms().iter().any(|term| term.selector.matches(device)))
}
