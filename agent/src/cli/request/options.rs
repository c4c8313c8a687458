//! The options that `alloc` and `run` have in common.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use clap::Args;
use devagent_catalog::{Inventory, Preferences};

use crate::base::failure::{Code, Result};
use crate::base::process::Variables;
use crate::base::time::parse_time;
use crate::caller::launcher::{Ancestors, DetectedLauncher};
use crate::caller::roll_call::RollCall;
use crate::cli::terminal;
use crate::cli::values::{parse_count, parse_size};
use crate::config::keys::Config;
use crate::protocol::leases::{LeaseRequest, Shared, Visible};
use crate::protocol::limits::FOREVER;

const NEURON_VARIABLE: &str = "DEVAGENT_NEURON_VARIABLE";

#[derive(Debug, Args)]
pub struct RequestOptions {
    /// Share the least loaded devices with other holders; with N, at most N on each
    #[arg(
        long,
        value_name = "N",
        num_args = 0..=1,
        require_equals = true,
        value_parser = parse_count
    )]
    shared: Option<Option<NonZeroU32>>,
    /// Share each device, and set this much of its memory aside, as in 10G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<NonZeroU64>,
    /// Say what the devices are for; other users see it
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
    /// Queue if the devices are busy; with TIME, as in 30s or 2h, for at most that long
    #[arg(
        long,
        value_name = "TIME",
        num_args = 0..=1,
        require_equals = true,
        value_parser = parse_time
    )]
    wait: Option<Option<Duration>>,
    /// What a rank sees [default: job for Gaudi and under torchrun and Horovod, else rank]
    #[arg(long, value_name = "WHAT")]
    pub(super) visible: Option<Visible>,
    /// Write indices in the visibility variables, for programs that cannot read UUIDs
    #[arg(long)]
    indices: bool,
    /// The variable that lists NeuronCores; AWS's vLLM plugin needs the second
    #[arg(
        long,
        value_name = "NAME",
        env = NEURON_VARIABLE,
        value_parser = ["NEURON_RT_VISIBLE_CORES", "NEURON_VISIBLE_DEVICES"]
    )]
    neuron_variable: Option<String>,
    /// The launcher that started this process, in place of detecting it; or none
    #[arg(long, value_name = "NAME", env = "DEVAGENT_LAUNCHER")]
    launcher: Option<String>,
    /// How many ranks on this node ask, where the launcher does not say or also starts other
    /// programs
    #[arg(long, value_name = "N", value_parser = parse_count)]
    local_size: Option<NonZeroU32>,
    /// Grant each rank alone, as for ranks that already have devices of their own
    #[arg(long)]
    pub(super) no_gang: bool,
}

impl RequestOptions {
    /// Whether an option is given that means nothing without a request for devices.
    pub fn need_devices(&self) -> bool {
        self.shared.is_some()
            || self.wait.is_some()
            || self.visible.is_some()
            || self.indices
            || self.memory.is_some()
            || self.note.is_some()
    }

    /// Detects the launcher, as far as `--launcher` and `--local-size` leave that open.
    pub fn detect_launcher<'a>(
        &self,
        config: &Config,
        variables: &'a Variables,
    ) -> Result<DetectedLauncher<'a>> {
        let mut launcher = DetectedLauncher::detect(
            &config.launchers,
            self.launcher.as_deref(),
            variables,
            Ancestors::of_this_process(),
        )?;

        if let Some(size) = self.local_size {
            if size.get() > 1 && launcher.ranks.rank.is_none() {
                terminal::warn(
                    "--local-size has no effect, since no known launcher started this process \
                     (see `devagent rank`)",
                );
            }
            launcher.set_local_size(size, RollCall::list_ranks);
        }
        Ok(launcher)
    }

    /// In `--wait 30s` and `--shared 3`, the value is taken for a term of the request.
    pub(super) fn check_for_stray_value(&self, terms: &[String]) -> Result<()> {
        let has_option_without_value = self.shared == Some(None) || self.wait == Some(None);
        if has_option_without_value
            && let Some(value) = terms.iter().find(|term| parse_time(term).is_ok())
        {
            return Err(Code::Usage.because(format!(
                "{value:?} is no device; an option's value needs `=`, as in --wait=30s or \
                 --shared=3"
            )));
        }
        Ok(())
    }

    pub(super) fn add_to(
        &self,
        request: &mut LeaseRequest,
        inventory: &Inventory,
        variables: &Variables,
    ) {
        request.shared = match self.shared {
            None => None,
            Some(None) => Some(Shared::Flag(true)),
            Some(Some(cap)) => Some(Shared::Cap(cap)),
        };
        request.memory_bytes = self.memory;
        request.note = self.note.clone();
        request.preferences = self.preferences(inventory, variables);
    }

    fn preferences(&self, inventory: &Inventory, variables: &Variables) -> Preferences {
        let inherited = Preferences::of_caller(inventory, &|name| match name {
            NEURON_VARIABLE => self.neuron_variable.clone(),
            _ => variables.get(name).cloned(),
        });
        Preferences {
            indices: self.indices,
            ..inherited
        }
    }

    /// How long the request may queue. A request that only counts the free devices never does.
    pub(super) fn queue_timeout(&self, request: &LeaseRequest) -> Option<Duration> {
        if request.count_fits {
            return None;
        }
        let timeout = self.wait?.unwrap_or(FOREVER);
        Some(timeout.min(FOREVER))
    }
}
