//! `repair`: has the agent repair the faulty devices, and follows it.

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use clap::Args;
use devagent_catalog::{Device, Inventory, Selector, text};
use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::cli::{terminal, values};
use crate::client::agent::Client;
use crate::client::backend::{self, Backend};
use crate::config::global::Global;
use crate::health::card::card_of;
use crate::health::fences::is_untested;
use crate::machine::scanner::Purpose;
use crate::protocol::repairs::{
    Outcome, RepairEntry, RepairList, RepairProgress, RepairRequest, Step,
};
use crate::repair::plan::{self, Bans, Card};

const ROUTE: &str = "/v1/repairs";
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Args)]
pub struct Repair {
    /// Names, ids or UUIDs; a range such as gpu0-3; or a kind or model [default: every faulty
    /// device that is not cordoned]
    #[arg(value_name = "SELECTOR")]
    selectors: Vec<String>,
    /// Print the steps, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Allow a reboot of a node that is not Slurm's, though repair.allow does not
    #[arg(long)]
    reboot: bool,
    /// Let the cluster's agents go on after repairs have failed
    #[arg(long, conflicts_with_all = ["selectors", "dry_run", "reboot", "json"])]
    resume: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Repair {
    pub fn execute(self, global: &Global) -> Result<ExitCode> {
        if self.resume {
            let agent = backend::need_agent(global, "repair")?;
            agent.ask_for_repair("/v1/repairs/resume", &())?;
            terminal::print("The failed repairs are forgotten, and the agents go on.\n")?;
            return Ok(ExitCode::SUCCESS);
        }

        let (backend, inventory) = Backend::for_reading(global, Purpose::List, terminal::notify)?;
        let devices = self.select(&inventory)?;
        let repairs = if self.dry_run || devices.is_empty() {
            dry_run(&devices, &inventory, &backend)
        } else {
            // The agent would wait for as long as its config is bad.
            global.config_file().load()?;
            self.follow(&backend::need_agent(global, "repair")?, &devices)?
        };

        let has_failed = repairs.iter().any(|entry| {
            matches!(
                entry.progress.outcome,
                Outcome::Failed | Outcome::Refused | Outcome::Unrecognised
            )
        });
        if self.json {
            terminal::print_json(&RepairList { schema: 1, repairs })?;
        } else if repairs.is_empty() {
            terminal::print("There is nothing to repair.\n")?;
        } else {
            terminal::print(&describe(&repairs))?;
        }
        Ok(ExitCode::from(u8::from(has_failed && !self.dry_run)))
    }

    /// The selected devices that need a repair. A cordoned one must be named.
    fn select<'a>(&self, inventory: &'a Inventory) -> Result<Vec<&'a Device>> {
        let selected = if self.selectors.is_empty() {
            inventory.devices.iter().collect()
        } else {
            values::select(&self.selectors, inventory, "changed")?
        };
        let mut named = Selector::parse_all(&self.selectors, inventory)?;
        named.retain(Selector::is_named);

        let mut devices = Vec::new();
        for device in selected {
            if device.faults().is_empty() && !is_untested(device) {
                continue;
            }

            if named.iter().any(|selector| selector.matches(device)) {
                devices.push(device);
            } else if device.cordon.is_some() {
                let name = &device.name;
                terminal::note(format!(
                    "{name} is cordoned, so it is left alone unless named"
                ));
            } else if !device.is_nic() || device.faults().iter().any(|it| it.remedy.is_restart()) {
                // Many ports have no cable on purpose.
                devices.push(device);
            }
        }
        Ok(devices)
    }

    /// Asks for the repairs, and returns once each is over or has the node reboot.
    fn follow(&self, agent: &Client, devices: &[&Device]) -> Result<Vec<RepairEntry>> {
        let request = RepairRequest {
            devices: devices.iter().map(|device| device.id.clone()).collect(),
            reboot: self.reboot,
        };
        agent.ask_for_repair(ROUTE, &request)?;
        terminal::note("the agent makes the repairs, and goes on if you interrupt this");

        let mut last = Vec::new();
        loop {
            let list: RepairList = agent.get(ROUTE)?;
            let mut entries = Vec::new();
            for device in devices {
                let Some(entry) = entry_of(device, &list.repairs) else {
                    let message = "the agent has restarted before it took the request; ask again";
                    return Err(Code::Failed.because(message));
                };
                entries.push(entry);
            }

            let outcomes = entries.iter().map(|it| it.progress.outcome).collect_vec();
            if outcomes.contains(&Outcome::Rebooting)
                || !outcomes.iter().any(|it| it.is_under_way())
            {
                return Ok(entries);
            }
            for entry in entries.iter().filter(|it| is_news(it, &last)) {
                terminal::note(line(entry));
            }
            last = entries;
            thread::sleep(POLL_INTERVAL);
        }
    }
}

fn is_news(entry: &RepairEntry, last: &[RepairEntry]) -> bool {
    let outcome = entry.progress.outcome;
    let says_nothing = outcome == Outcome::Waiting && entry.reason.is_none();
    outcome.is_under_way() && !says_nothing && !last.contains(entry)
}

/// The entry of a device's card, under the device's own name.
fn entry_of(device: &Device, entries: &[RepairEntry]) -> Option<RepairEntry> {
    let entry = entries.iter().find(|entry| entry.card == card_of(device))?;
    Some(RepairEntry {
        device: device.name.clone(),
        ..entry.clone()
    })
}

fn dry_run(devices: &[&Device], inventory: &Inventory, backend: &Backend) -> Vec<RepairEntry> {
    let mut under_way = Vec::new();
    if let Backend::Agent(agent) = backend {
        match agent.get::<RepairList>(ROUTE) {
            Ok(list) => under_way = list.repairs,
            Err(failure) => tracing::debug!("the agent's own repairs are unknown: {failure}"),
        }
    }
    under_way.retain(|entry| entry.progress.outcome.is_under_way());

    let mut entries = Vec::new();
    for device in devices {
        let Some(card) = Card::find(&card_of(device), inventory) else {
            continue;
        };
        let (progress, mut remarks) = plan_for(&card, inventory);
        if let Some(entry) = entry_of(device, &under_way) {
            remarks.push(format!(
                "in the agent's own repair, it {}",
                entry.describe()
            ));
        }
        entries.push(RepairEntry {
            device: device.name.clone(),
            card: card.id,
            progress,
            reason: Some(remarks.join("; ")).filter(|reason| !reason.is_empty()),
        });
    }
    entries
}

/// The steps of a repair whose first cure works, and what else a person should know of them.
fn plan_for(card: &Card<'_>, inventory: &Inventory) -> (RepairProgress, Vec<String>) {
    let mut progress = RepairProgress {
        steps: Vec::new(),
        outcome: Outcome::Planned,
    };
    let mut remarks = Vec::new();
    let mut hits = card.devices.clone();

    if let Some(remedy) = plan::remedy_of(&card.faults(true)) {
        let treatment = match card.treatment(remedy, Bans::default(), inventory) {
            Ok(treatment) => treatment,
            Err(reason) => {
                progress.outcome = Outcome::Refused;
                return (progress, vec![reason]);
            }
        };
        progress.steps.push(treatment.step());
        hits = treatment.hits(inventory);
        if treatment.step() == Step::Reset && hits.len() > 1 {
            let names = text::folded(hits.iter().map(|device| device.name.as_str()));
            remarks.push(format!("the reset hits {names}"));
        }
    }

    progress.steps.push(Step::Test);
    if let Some(holder) = plan::first_holder(&hits) {
        remarks.push(format!("it would wait, since {holder}"));
    }
    (progress, remarks)
}

fn line(entry: &RepairEntry) -> String {
    text::printable(&format!("{} {}", entry.device, entry.describe()))
}

fn describe(entries: &[RepairEntry]) -> String {
    let lines = entries.iter().map(line);
    lines.map(|line| terminal::wrapped("", 2, &line)).collect()
}
