//! The first page of a ticket.

use std::time::SystemTime;

use devagent_catalog::{Device, Fault, Inventory, PciAddress, PciId, Vitals, text};
use itertools::Itertools;
use serde::Serialize;

use crate::cli::{terminal, words};
use crate::machine::kernel_log::kept::KeptLine;

/// A device's facts, without its holders and its cordon, which name people.
#[derive(Serialize)]
pub(super) struct Summary<'a> {
    #[serde(with = "humantime_serde")]
    time: SystemTime,
    node: Option<&'a str>,
    product: Option<&'a str>,
    instance_type: Option<&'a str>,
    kernel: Option<String>,
    devagent: &'static str,
    name: &'a str,
    model: Option<&'a str>,
    serial: Option<&'a str>,
    uuid: Option<&'a str>,
    pci: Option<PciAddress>,
    pci_id: Option<PciId>,
    driver: Option<String>,
    vitals: &'a Vitals,
    faults: &'a [Fault],
    warnings: Vec<&'a str>,
}

impl<'a> Summary<'a> {
    pub fn new(device: &'a Device, inventory: &'a Inventory, time: SystemTime) -> Self {
        let node = &inventory.node;
        Self {
            time,
            node: node.hostname.as_deref(),
            product: node.product.as_deref(),
            instance_type: node.instance_type.as_deref(),
            kernel: node.kernel.clone(),
            devagent: env!("DEVAGENT_VERSION"),
            name: &device.name,
            model: device.model.as_deref(),
            serial: device.serial.as_deref(),
            uuid: device.uuid.as_deref(),
            pci: device.pci,
            pci_id: device.pci_id,
            driver: words::driver(device),
            vitals: &device.vitals,
            faults: device.faults(),
            warnings: device
                .warnings
                .iter()
                .map(|warning| warning.message.as_str())
                .collect(),
        }
    }

    /// `history` is the card's events, as `history` prints them.
    pub fn render(&self, history: &str, lines: &[KeptLine], gaps: &[String]) -> String {
        let faults = self.faults.iter().map(|fault| match fault.since {
            Some(since) => format!("{}, since {}", words::fault(fault), terminal::time(since)),
            None => words::fault(fault),
        });
        let lines = lines
            .iter()
            .map(|line| format!("{} {}", terminal::time(line.time), line.text));

        let mut page = anstream::adapter::strip_str(&self.facts()).to_string();
        page += &section("Faults", faults);
        page += &section("Warnings", &self.warnings);
        page += &section("The kernel's lines", lines);
        page += &section("Faults, tests and repairs so far", history.lines());
        page + &section("What this ticket lacks", gaps)
    }

    fn facts(&self) -> String {
        let owned = |text: Option<&str>| text.map(str::to_owned);
        words::rows([
            ("device", owned(Some(self.name))),
            ("model", owned(self.model)),
            ("serial", owned(self.serial.or(Some("unknown")))),
            ("uuid", owned(self.uuid)),
            ("pci", self.pci.map(|pci| pci.to_string())),
            ("pci id", self.pci_id.map(|id| id.to_string())),
            ("board", self.vitals.board_id.clone()),
            ("firmware", self.vitals.firmware_version.clone()),
            ("vbios", self.vitals.vbios_version.clone()),
            ("driver", self.driver.clone()),
            ("node", owned(self.node)),
            ("product", owned(self.instance_type.or(self.product))),
            ("kernel", self.kernel.clone()),
            ("devagent", owned(Some(self.devagent))),
            ("written", Some(terminal::time(self.time))),
        ])
    }
}

/// Nothing, if there are no lines.
fn section(title: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let body = lines
        .into_iter()
        .map(|line| format!("  {}\n", text::printable(line.as_ref())))
        .join("");
    if body.is_empty() {
        return body;
    }
    format!("\n{title}\n{body}")
}
