//! When NVML is asked and its device files are made, and what it last said.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use devagent_catalog::nvidia::{NvmlReport, NvmlStatus};
use devagent_catalog::{Fault, FaultCode, Inventory, PciAddress, Problem, nvidia};

use crate::config::keys::Config;
use crate::machine::host::Machine;
use crate::machine::nvidia::dcgm::CardFacts;
use crate::machine::nvidia::device_files;
use crate::machine::probe_process::message::Deliver;
use crate::machine::probe_process::parent::{self, Follower, FollowerSettings};
use crate::machine::probe_process::sample_line::SampleLine;

/// What a scan is told of NVML before it has been asked. `None` leaves the answer to a recording.
pub fn first_report(machine: &Machine, config: &Config) -> Option<NvmlReport> {
    if !config.nvidia.nvml {
        return Some(NvmlReport::empty(NvmlStatus::Off));
    }
    (machine.root.is_live() || machine.library.is_some()).then(|| NvmlReport::empty(NvmlStatus::Pending))
}

pub fn awaits_answer(report: Option<&NvmlReport>, inventory: &Inventory) -> bool {
    report.is_some_and(|report| report.status == NvmlStatus::Pending) && nvidia::is_present(inventory)
}

/// The library to load. `None` leaves the search to the loader.
fn library(machine: &Machine, inventory: &Inventory) -> Option<PathBuf> {
    let of_host = || machine.root.locate(nvidia::nvml_path(inventory).filter(|_| !machine.root.is_host())?);
    machine.library.clone().or_else(of_host)
}

pub fn ask_once(machine: &Machine, config: &Config, inventory: &Inventory) -> NvmlReport {
    parent::ask_once(library(machine, inventory).as_deref(), config.nvidia.nvml_timeout.0)
}

/// Returns whether any missing device file may have been made.
pub fn create_files(machine: &Machine, config: &Config, inventory: &Inventory) -> bool {
    config.nvidia.modprobe && device_files::create(&machine.root, &nvidia::modprobe_calls(inventory))
}

pub fn keep_links(machine: &Machine, config: &Config, inventory: &Inventory) -> Option<Problem> {
    if !config.nvidia.char_links {
        return None;
    }
    let error = device_files::link(&machine.root, inventory).err()?;
    let message = format!("cannot keep NVIDIA's links in /dev/char: {error}");
    Some(Problem::of_agent(message, "let the agent write there, or set nvidia.char_links = false"))
}

/// The agent's hold on the driver.
pub struct DriverWatch {
    /// `None` leaves the answer to a recording.
    pub report: Option<NvmlReport>,
    pub paused_until: Option<Instant>,
    follower: Option<Follower>,
    /// When the follower was last started.
    started: Instant,
    deliver: Deliver,
    pub line: Arc<SampleLine>,
    /// The last XID of each card.
    last_xids: BTreeMap<PciAddress, u32>,
    /// The `nvidia-modprobe` calls that were tried, and when.
    last_modprobe: Option<(Vec<Vec<String>>, Instant)>,
}

impl DriverWatch {
    pub fn new(machine: &Machine, config: &Config, deliver: Deliver) -> Self {
        let report = first_report(machine, config);
        Self {
            report,
            paused_until: None,
            follower: None,
            started: Instant::now(),
            deliver,
            line: Arc::default(),
            last_xids: BTreeMap::new(),
            last_modprobe: None,
        }
    }

    /// Starts or stops the child as the config, a pause and the devices require. Returns whether the report changed.
    pub fn adjust(&mut self, machine: &Machine, config: &Config, inventory: &Inventory) -> bool {
        self.paused_until.take_if(|until| *until <= Instant::now());
        let Some(first) = first_report(machine, config) else {
            self.follower = None;
            return self.report.take().is_some();
        };
        let is_off = first.status == NvmlStatus::Off || self.paused_until.is_some();
        let wanted = (!is_off && nvidia::is_present(inventory)).then(|| FollowerSettings {
            library: library(machine, inventory),
            interval: config.health.poll.0,
            timeout: config.nvidia.nvml_timeout.0,
        });
        if self.follower.as_ref().map(|follower| &follower.settings) != wanted.as_ref()
            || self.should_look_again(config, inventory)
        {
            // The old child must have let go of the driver before a new one starts.
            self.follower = None;
            self.follower = wanted.map(|settings| Follower::start(settings, self.deliver.clone(), self.line.clone()));
            self.started = Instant::now();
        }
        if is_off {
            return self.update(NvmlReport::empty(NvmlStatus::Off));
        }
        // A driver that loads later starts afresh.
        self.follower.is_none() && self.report.replace(first.clone()) != Some(first)
    }

    /// A card that was bound or repaired after NVML started is found only by a new child.
    fn should_look_again(&self, config: &Config, inventory: &Inventory) -> bool {
        self.started.elapsed() >= config.health.rescan.0
            && self.report.as_ref().is_some_and(|report| nvidia::has_unopened_card(&inventory.devices, report))
    }

    /// Returns whether a scan would now find something else than before.
    pub fn take_report(&mut self, report: NvmlReport) -> bool {
        self.follower.is_some() && self.update(report)
    }

    /// Notes the card's last XID, and gives the fault the remedy of the site's own class for it.
    pub fn classify(&mut self, fault: &mut Fault, config: &Config) {
        let FaultCode::Xid(xid) = fault.code;
        self.last_xids.insert(fault.pci, xid);
        if let Some(class) = config.health.xid.get(&xid) {
            fault.remedy = class.remedy();
        }
    }

    pub fn card_facts(&self) -> CardFacts {
        CardFacts {
            uuids: self.report.as_ref().map(NvmlReport::card_uuids).unwrap_or_default(),
            last_xids: self.last_xids.clone(),
        }
    }

    /// Returns whether the report says anything new.
    fn update(&mut self, new: NvmlReport) -> bool {
        let before = self.report.clone();
        self.report.get_or_insert_default().update(new);
        self.report != before
    }

    /// As [`create_files`], but calls that did not help are not repeated at once. `nvidia-modprobe` loads modules too,
    /// so it does not run during a pause.
    pub fn create_files(&mut self, machine: &Machine, config: &Config, inventory: &Inventory) -> bool {
        let calls = nvidia::modprobe_calls(inventory);
        let is_repeat = self
            .last_modprobe
            .as_ref()
            .is_some_and(|(last, at)| *last == calls && at.elapsed() < config.health.rescan.0);
        if is_repeat || !config.nvidia.modprobe || self.paused_until.is_some() {
            return false;
        }
        self.last_modprobe = Some((calls, Instant::now()));
        create_files(machine, config, inventory)
    }
}
