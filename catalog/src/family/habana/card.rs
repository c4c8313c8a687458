//! The class devices that Habana's driver makes, and what they say about a card.

use crate::family::habana::ioctl;
use crate::family::rules::Scan;
use crate::kernel::pci;
use crate::model::device::{Device, Numbering};
use crate::model::pci::PciAddress;
use crate::model::problem::Problem;
use crate::root::Entry;

/// A sysfs class in which the driver may list its cards.
struct Class {
    name: &'static str,
    /// What comes before the number in a class device's name.
    entry_prefix: &'static str,
    /// What comes before the number in a device file's path under `/dev`.
    node_prefix: &'static str,
}

/// A card that is in both classes is taken from the first.
const CLASSES: [Class; 2] = [
    Class {
        name: "accel",
        entry_prefix: "accel",
        node_prefix: "accel/accel",
    },
    Class {
        name: "habanalabs",
        entry_prefix: "hl",
        node_prefix: "hl",
    },
];

/// A class device. Other vendors' accelerators share the `accel` class, but their addresses match
/// no Habana function.
pub(super) struct Card<'r> {
    pub address: PciAddress,
    number: u32,
    name: String,
    attributes: Entry<'r>,
    node_prefix: &'static str,
}

pub(super) fn list<'r>(scan: &Scan<'r>) -> Vec<Card<'r>> {
    let mut cards = Vec::new();
    for class in &CLASSES {
        let directory = scan.root.sys(format_args!("class/{}", class.name));
        for (number, entry) in directory.numbered(class.entry_prefix) {
            if let Some(card) = Card::read(scan, class, number, &entry) {
                cards.push(card);
            }
        }
    }
    cards
}

impl<'r> Card<'r> {
    fn read(scan: &Scan<'r>, class: &Class, number: u32, entry: &Entry<'r>) -> Option<Self> {
        // The attributes are in the class device itself on old drivers, and under `device` on newer
        // ones.
        let attributes = [entry.clone(), entry.join("device")]
            .into_iter()
            .find(has_attributes)?;

        let stated_address = attributes
            .join("pci_addr")
            .parse()
            .filter(|&address| scan.pci.has(address));
        let address = match scan.pci.above(entry) {
            Some(function) => function.address,
            None => stated_address?,
        };

        Some(Self {
            address,
            number,
            name: entry.name().to_owned(),
            attributes,
            node_prefix: class.node_prefix,
        })
    }

    /// Fills in what the driver says about the card at `function`.
    pub fn describe(&self, scan: &Scan<'_>, function: &pci::Function<'_>, device: &mut Device) {
        let Self {
            number,
            node_prefix,
            ..
        } = self;
        let main_node = scan.root.dev(format_args!("{node_prefix}{number}"));
        let control_node = scan
            .root
            .dev(format_args!("{node_prefix}_controlD{number}"));

        device.name.clone_from(&self.name);
        device.numbers.insert(Numbering::Index, *number);
        device.sysfs = Some(self.attributes.path().to_owned());
        device.module_id = self.attributes.join("module_id").parse();
        if device.driver_version.is_none() {
            device.driver_version = self.attributes.join("driver_ver").text();
        }
        self.add_ioctl_facts(scan, &control_node, device);

        device.nodes = vec![main_node.into_path(), control_node.into_path()];
        add_rdma_device(scan, function, device);
    }

    fn add_ioctl_facts(&self, scan: &Scan<'_>, control_node: &Entry<'_>, device: &mut Device) {
        let key = self.address.to_string();
        let answer = scan.recording.ask(ioctl::SECTION, &key, control_node, || {
            ioctl::read_facts(scan.root, control_node)
        });

        match answer {
            Ok(facts) => {
                device.model = facts.card_name;
                device.memory_bytes = facts.memory_bytes;
                device.module_id = device.module_id.or(facts.module_id);
            }
            Err(error) => device.notes.push(Problem::note(
                format!("product name and memory are unknown: {error}"),
                "run as a user who may read the card's control node, or set `model` in the config",
            )),
        }
    }
}

fn has_attributes(directory: &Entry<'_>) -> bool {
    directory.join("pci_addr").exists() || directory.join("status").exists()
}

/// Adds the RDMA device that is part of the card, or a note if the card should have one.
fn add_rdma_device(scan: &Scan<'_>, function: &pci::Function<'_>, device: &mut Device) {
    let uverbs = function
        .directory
        .join("infiniband_verbs")
        .numbered("uverbs");
    if let Some(&(number, _)) = uverbs.first() {
        let node = scan.root.dev(format_args!("infiniband/uverbs{number}"));
        device.numbers.insert(Numbering::Uverbs, number);
        device.nodes.push(node.into_path());

        let rdma_devices = function.directory.join("infiniband").list();
        device.rdma_device = rdma_devices.first().map(|entry| entry.name().to_owned());
    } else if matches!(device.architecture.as_deref(), Some("gaudi2" | "gaudi3")) {
        // Old software stacks have no such device and need none, so the card stays usable.
        device.notes.push(Problem::note(
            "it has no RDMA device, without which current frameworks cannot set it up",
            "load the habanalabs_ib and ib_uverbs modules",
        ));
    }
}
