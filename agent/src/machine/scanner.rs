//! Scans the machine, once or over time, together with the work that drivers need beyond reading
//! their files.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use devagent_catalog::nvidia::NvmlReport;
use devagent_catalog::{DeviceId, Inventory, PciAddress, Problem};

use crate::base::failure::{Code, Result};
use crate::config::keys::Config;
use crate::machine::host::Machine;
use crate::machine::neighbours;
use crate::machine::nvidia::dcgm::CardFacts;
use crate::machine::nvidia::driver::{self, DriverWatch};
use crate::machine::nvidia::rest::{RestKeeper, RestingCards};
use crate::machine::probe_process::message::Deliver;
use crate::machine::probe_process::sample_channel::SampleChannel;

/// The least time between two readings of the PCIe links, however short `health.poll` is.
const LINK_INTERVAL: Duration = Duration::from_millis(2500);

/// What a scan is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A list of the devices, which needs nothing of the CPUs.
    List,
    /// A full inventory, for a command that only looks at it.
    Inspect,
    /// The same, and the switches that the NICs are cabled to.
    Survey,
    /// The start of a watch, which asks the vendor's library by itself.
    Watch,
    /// The devices are about to be used, so the files that a driver makes only on first use are
    /// made.
    Use,
}

/// One scan, for a command that has no agent. The probe's answer comes with it, for a snapshot.
pub fn scan_once(
    machine: &Machine,
    config: &Config,
    purpose: Purpose,
) -> Result<(Inventory, Option<NvmlReport>)> {
    let (mut inventory, report) = read_once(machine, config, purpose)?;
    machine.configure(&mut inventory, config, None);
    Ok((inventory, report))
}

/// Like [`scan_once`], but the config's rules are not applied to the inventory.
pub fn read_once(
    machine: &Machine,
    config: &Config,
    purpose: Purpose,
) -> Result<(Inventory, Option<NvmlReport>)> {
    let failed_opens = machine.root.descriptor_shortages();
    let scan = if purpose == Purpose::List {
        devagent_catalog::scan_devices
    } else {
        devagent_catalog::scan
    };

    let mut report = driver::first_report(machine, config);
    let mut inventory = scan(&machine.root, report.as_ref());
    if purpose != Purpose::Watch && driver::awaits_answer(report.as_ref(), &inventory) {
        report = Some(driver::ask_once(machine, config, &inventory));
        inventory = scan(&machine.root, report.as_ref());
    }
    if let Some(report) = &report {
        tracing::debug!("NVML's status is {:?}", report.status);
    }

    if purpose == Purpose::Use && driver::create_files(machine, config, &inventory) {
        inventory = scan(&machine.root, report.as_ref());
    }

    if purpose == Purpose::Survey {
        neighbours::ask_once(&machine.root, config, &mut inventory);
    }

    if machine.root.descriptor_shortages() != failed_opens {
        return Err(Code::Failed.because(
            "the devices cannot be read, because no more files can be opened; see `ulimit -n`",
        ));
    }
    Ok((inventory, report))
}

/// The agent's view of the machine over time.
pub struct Scanner {
    pub machine: Machine,
    pub driver: DriverWatch,
    rest: RestKeeper,
    /// When the PCIe links were last read.
    links_read: Instant,
}

impl Scanner {
    /// `deliver` is called from another thread with each message of the probe process.
    pub fn new(machine: Machine, config: &Config, deliver: Deliver) -> Self {
        Self {
            driver: DriverWatch::new(&machine, config, deliver),
            machine,
            rest: RestKeeper::default(),
            links_read: Instant::now(),
        }
    }

    pub fn scan(&mut self, config: &Config) -> Inventory {
        self.links_read = Instant::now();
        let mut inventory = devagent_catalog::scan(&self.machine.root, self.driver.report.as_ref());

        let has_new_report = self.driver.adjust(&self.machine, config, &inventory);
        let has_new_files = self.driver.create_files(&self.machine, config, &inventory);
        if has_new_report || has_new_files {
            inventory = devagent_catalog::scan(&self.machine.root, self.driver.report.as_ref());
        }
        self.driver.follow_maintenance(&mut inventory);
        inventory
    }

    /// Reads only the health of the last scan's devices. `None` if a full scan is needed instead.
    pub fn poll(&mut self, config: &Config, last: &Inventory) -> Option<Inventory> {
        if self.driver.adjust(&self.machine, config, last)
            || self.driver.maintenance.holds_back(last)
        {
            return None;
        }
        let inventory = devagent_catalog::poll(&self.machine.root, last)?;

        if self.links_read.elapsed() < LINK_INTERVAL {
            return Some(inventory);
        }
        self.links_read = Instant::now();
        Some(devagent_catalog::poll_links(&self.machine.root, inventory))
    }

    /// Keeps the vendor's library from waking the cards that can sleep, but for the `held` ones.
    pub fn let_cards_sleep(
        &mut self,
        config: &Config,
        last: &Inventory,
        held: &HashSet<&DeviceId>,
    ) {
        if let Some(report) = &mut self.driver.report {
            let (root, channel) = (&self.machine.root, &self.driver.sample_channel);
            self.rest
                .adjust(root, last, held, config.health.poll.0, channel, report);
        }
    }

    /// Has the next [`Self::let_cards_sleep`] end the rest of these cards.
    pub fn rouse(&mut self, cards: &BTreeSet<PciAddress>) {
        self.rest.watch.rouse(cards);
    }

    /// The cards that the vendor's library was not asked about for its last report.
    pub fn resting_cards(&self) -> RestingCards {
        let cards = self
            .driver
            .gaps()
            .into_iter()
            .flat_map(|gaps| &gaps.resting);
        cards.map(|&pci| (pci, self.rest.rest_of(pci))).collect()
    }

    /// Keeps the links in `/dev/char` that udev does not make for some drivers.
    pub fn keep_links(&self, config: &Config, inventory: &Inventory) -> Option<Problem> {
        driver::keep_links(&self.machine, config, inventory)
    }

    /// The channel by which the probe process is asked for samples, whenever one runs.
    pub fn sample_channel(&self) -> Arc<SampleChannel> {
        self.driver.sample_channel.clone()
    }

    pub fn vendor_facts(&self) -> CardFacts {
        self.driver.card_facts()
    }

    /// Lets go of the vendor's driver for this long. `None` ends the pause.
    pub fn pause(&mut self, time: Option<Duration>) {
        self.driver.paused_until = time.map(|time| Instant::now() + time);
    }

    /// Lets go of the vendor's driver during a reset.
    pub fn set_resetting(&mut self, is_resetting: bool) {
        self.driver.is_resetting = is_resetting;
    }

    /// Whether the devices found so far may yet turn out to be partitioned.
    pub fn is_settling(&self, inventory: &Inventory) -> bool {
        driver::awaits_answer(self.driver.report.as_ref(), inventory)
            || self.driver.maintenance.holds_back(inventory)
    }
}
