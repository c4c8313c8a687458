//! Decides when NVML is asked and when the driver's device files are made, and keeps NVML's last
//! report.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use devagent_catalog::nvidia::{NvmlReport, NvmlStatus};
use devagent_catalog::{Announcement, Inventory, PciAddress, Problem, nvidia};

use crate::config::keys::Config;
use crate::machine::host::Machine;
use crate::machine::nvidia::dcgm::CardFacts;
use crate::machine::nvidia::device_files;
use crate::machine::nvidia::maintenance::Maintenance;
use crate::machine::probe_process::message::{Deliver, Gaps};
use crate::machine::probe_process::parent::{self, Follower, FollowerSettings};
use crate::machine::probe_process::sample_channel::SampleChannel;

/// The report that a scan is given before NVML has been asked. `None` leaves the answer to a
/// recording.
pub fn first_report(machine: &Machine, config: &Config) -> Option<NvmlReport> {
    if !config.nvidia.nvml {
        return Some(NvmlReport::empty(NvmlStatus::Off));
    }
    if !machine.root.is_live() && machine.library.is_none() {
        return None;
    }
    Some(NvmlReport::empty(NvmlStatus::Pending))
}

/// Whether the machine has an NVIDIA card that NVML has yet to describe.
pub fn awaits_answer(report: Option<&NvmlReport>, inventory: &Inventory) -> bool {
    let is_pending = report.is_some_and(|report| report.status == NvmlStatus::Pending);
    is_pending && nvidia::is_present(inventory)
}

/// The library to load. `None` leaves the search to the loader.
fn library(machine: &Machine, inventory: &Inventory) -> Option<PathBuf> {
    if let Some(library) = &machine.library {
        return Some(library.clone());
    }
    if machine.root.is_host() {
        return None;
    }
    machine.root.locate(nvidia::nvml_path(inventory)?)
}

pub fn ask_once(machine: &Machine, config: &Config, inventory: &Inventory) -> NvmlReport {
    let library = library(machine, inventory);
    parent::ask_once(library.as_deref(), config.nvidia.nvml_timeout.0)
}

/// Makes the missing device files. Returns whether any may have been made.
pub fn create_files(machine: &Machine, config: &Config, inventory: &Inventory) -> bool {
    if !config.nvidia.modprobe {
        return false;
    }
    device_files::create(&machine.root, &nvidia::modprobe_calls(inventory))
}

pub fn keep_links(machine: &Machine, config: &Config, inventory: &Inventory) -> Option<Problem> {
    if !config.nvidia.char_links {
        return None;
    }
    let Err(error) = device_files::link(&machine.root, inventory) else {
        return None;
    };
    let message = format!("cannot keep NVIDIA's links in /dev/char: {error}");
    Some(Problem::of_agent(
        message,
        "let the agent write there, or set nvidia.char_links = false",
    ))
}

/// The agent's use of the driver over time: the probe process, and what that has reported.
pub struct DriverWatch {
    /// `None` leaves the answer to a recording.
    pub report: Option<NvmlReport>,
    pub paused_until: Option<Instant>,
    pub is_resetting: bool,
    pub maintenance: Maintenance,
    follower: Option<Follower>,
    follower_started: Instant,
    deliver: Deliver,
    pub sample_channel: Arc<SampleChannel>,
    /// The last XID of each card.
    last_xids: BTreeMap<PciAddress, u32>,
    gaps: Gaps,
    last_modprobe: Option<ModprobeAttempt>,
}

struct ModprobeAttempt {
    /// The arguments of each call of `nvidia-modprobe`.
    calls: Vec<Vec<String>>,
    time: Instant,
}

impl DriverWatch {
    pub fn new(machine: &Machine, config: &Config, deliver: Deliver) -> Self {
        Self {
            report: first_report(machine, config),
            paused_until: None,
            is_resetting: false,
            maintenance: Maintenance::None,
            follower: None,
            follower_started: Instant::now(),
            deliver,
            sample_channel: Arc::default(),
            last_xids: BTreeMap::new(),
            gaps: Gaps::default(),
            last_modprobe: None,
        }
    }

    fn is_paused(&self) -> bool {
        self.paused_until.is_some() || self.is_resetting
    }

    pub fn take_gaps(&mut self, gaps: Gaps) {
        self.gaps = gaps;
    }

    /// `None` while no child answers. The devices' health then says that NVML is not asked.
    pub fn gaps(&self) -> Option<&Gaps> {
        let has_answer = self.report.as_ref()?.status == NvmlStatus::Answered;
        if has_answer && self.follower.is_some() {
            Some(&self.gaps)
        } else {
            None
        }
    }

    pub fn xid_problems(&self) -> Vec<Problem> {
        let next_step = "only the kernel log tells of them meanwhile; the agent keeps trying, and \
                         `devagent nvml release` and then `resume` start NVML afresh";
        let failures = self.gaps().into_iter().flat_map(|gaps| &gaps.xid_failures);
        failures
            .map(|failure| Problem::of_agent(failure, next_step))
            .collect()
    }

    /// Starts or stops the child as the config, a pause and the devices require. Returns whether
    /// the report changed.
    pub fn adjust(&mut self, machine: &Machine, config: &Config, inventory: &Inventory) -> bool {
        if self
            .paused_until
            .is_some_and(|until| until <= Instant::now())
        {
            self.paused_until = None;
        }

        let Some(first) = first_report(machine, config) else {
            self.follower = None;
            return self.report.take().is_some();
        };

        let is_off = first.status == NvmlStatus::Off || self.is_paused();
        if is_off {
            self.follower = None;
            return self.update(NvmlReport::empty(NvmlStatus::Off));
        }

        if self.maintenance.is_requested() {
            self.follower = None;
            // What NVML has said may no longer be true when the operator is done.
            return self.update(first);
        }

        if !nvidia::is_present(inventory) {
            self.follower = None;
            // A driver that loads later starts afresh.
            let has_changed = self.report.as_ref() != Some(&first);
            self.report = Some(first);
            return has_changed;
        }

        let settings = FollowerSettings {
            library: library(machine, inventory),
            interval: config.health.poll.0,
            timeout: config.nvidia.nvml_timeout.0,
        };
        let is_running = self
            .follower
            .as_ref()
            .is_some_and(|follower| follower.settings == settings);
        if !is_running || self.should_look_again(config, inventory) {
            self.restart_follower(settings);
        }
        false
    }

    /// Holds back the GPUs of a scan until the GPU Operator is done and NVML has been asked anew.
    pub fn follow_maintenance(&mut self, inventory: &mut Inventory) {
        let is_back =
            nvidia::is_present(inventory) && !awaits_answer(self.report.as_ref(), inventory);
        self.maintenance.advance(is_back, Instant::now());
        self.maintenance.mark(inventory);
    }

    fn restart_follower(&mut self, settings: FollowerSettings) {
        // The old child must have let go of the driver before a new one starts.
        self.follower = None;
        self.follower = Some(Follower::start(
            settings,
            self.deliver.clone(),
            self.sample_channel.clone(),
        ));
        self.follower_started = Instant::now();
    }

    /// A card that was bound or repaired after NVML started is found only by a new child.
    fn should_look_again(&self, config: &Config, inventory: &Inventory) -> bool {
        let Some(report) = &self.report else {
            return false;
        };
        self.follower_started.elapsed() >= config.health.rescan.0
            && nvidia::has_unopened_card(&inventory.devices, report)
    }

    /// Takes a report of the probe process. Returns whether a scan would now find something new.
    pub fn take_report(&mut self, report: NvmlReport) -> bool {
        if self.follower.is_none() {
            return false;
        }
        self.update(report)
    }

    /// Notes the card's last XID, and gives an XID the verdict of the site's own class for it.
    pub fn classify(&mut self, announcement: &mut Announcement, config: &Config) {
        let (Some(xid), Some(card)) = (announcement.code.xid(), announcement.subject.card()) else {
            return;
        };
        self.last_xids.insert(card, xid);
        if let Some(class) = config.health.xid.get(&xid) {
            announcement.verdict = class.apply(announcement.verdict);
        }
    }

    pub fn card_facts(&self) -> CardFacts {
        CardFacts {
            uuids: self
                .report
                .as_ref()
                .map(NvmlReport::card_uuids)
                .unwrap_or_default(),
            last_xids: self.last_xids.clone(),
        }
    }

    /// Returns whether the report says anything new.
    fn update(&mut self, new: NvmlReport) -> bool {
        let before = self.report.clone();
        self.report.get_or_insert_default().update(new);
        self.report != before
    }

    /// Like [`create_files`], but calls that did not help are not repeated at once.
    /// `nvidia-modprobe` loads modules too, so it does not run during a pause.
    pub fn create_files(
        &mut self,
        machine: &Machine,
        config: &Config,
        inventory: &Inventory,
    ) -> bool {
        let is_paused = self.is_paused() || self.maintenance.is_requested();
        if !config.nvidia.modprobe || is_paused {
            return false;
        }

        let calls = nvidia::modprobe_calls(inventory);
        if let Some(last) = &self.last_modprobe
            && last.calls == calls
            && last.time.elapsed() < config.health.rescan.0
        {
            return false;
        }

        self.last_modprobe = Some(ModprobeAttempt {
            calls,
            time: Instant::now(),
        });
        create_files(machine, config, inventory)
    }
}
