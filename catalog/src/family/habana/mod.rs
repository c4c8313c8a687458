//! Habana Gaudi and Goya: `/sys/class/accel/accelN`, or `/sys/class/habanalabs/hlN` on old drivers.

pub(crate) mod ioctl;
mod labels;
mod readings;

use itertools::Itertools;

use crate::family::environment::{Environment, Inherited, Site, View, Visibility};
use crate::family::rules::{Labelling, Labels, Rules, SampleSource, Sampling, Scan, unreadable};
use crate::kernel::pci;
use crate::model::device::{Device, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Grouping, Kind, Tenancy, Vendor};
use crate::model::health::Health;
use crate::model::mount::Mount;
use crate::model::pci::PciAddress;
use crate::model::problem::Problem;
use crate::model::sample::Sample;
use crate::root::Entry;

const VENDOR: u16 = 0x1da3;
const DRIVER: &str = "habanalabs";
const VISIBLE_DEVICES: &str = "HABANA_VISIBLE_DEVICES";
const VISIBLE_MODULES: &str = "HABANA_VISIBLE_MODULES";
const MODULE_ID: &str = "HLS_MODULE_ID";
/// The gateways of a routed scale-out network, in the places where HCL looks for them.
const NETWORK_FILES: [&str; 2] = ["/etc/habanalabs/gaudinet.json", "/etc/gaudinet.json"];
/// HL-288 and HL-338. Only modules 0 to 3, and 4 to 7, have links to each other.
const PCIE_CARDS: [u16; 2] = [0x1021, 0x1063];
const GROUP_SIZES: &[u32] = &[1, 2, 4, 8];

/// Each class, with the stem of its names and its folder under `/dev`. A card that is in both takes the first.
const CLASSES: [(&str, &str, &str); 2] = [("accel", "accel", "accel/"), ("habanalabs", "hl", "")];

const SPEC: FamilySpec = FamilySpec {
    selector_words: &["gaudi"],
    node_folders: &["/dev/accel", "/dev/infiniband"],
    udev_subsystems: &["accel", "habanalabs"],
    dra_driver: Some("gaudi.intel.com"),
    ..FamilySpec::new(Family::Habana, Kind::Habana, Some(Vendor::Habana), DeviceRole::Npu)
};

pub(super) struct Habana;

impl Rules for Habana {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let functions = scan.pci.find(VENDOR, &[DRIVER], |_| true);
        if functions.is_empty() {
            return Vec::new();
        }
        let cards = CLASSES.iter().flat_map(|&(class, stem, folder)| {
            let entries = scan.root.sys(format_args!("class/{class}")).numbered(stem);
            entries
                .into_iter()
                .filter_map(move |(number, entry)| Card::read(scan, number, entry, format!("{folder}{stem}")))
        });
        let cards = cards.collect_vec();
        let network_files = NETWORK_FILES.into_iter().filter(|path| scan.root.exists(path));
        let network_files = network_files.map(Mount::in_place).collect_vec();
        let describe = |function: &pci::Function<'_>| {
            let mut device = scan.pci.device(&SPEC, function);
            device.architecture = device.pci_id.and_then(|id| generation(id.device)).map(str::to_owned);
            if let Some(card) = cards.iter().find(|card| card.address == function.address) {
                card.describe(scan, function, &mut device);
                device.policy.extras.mounts.clone_from(&network_files);
            } else {
                device.name = function.address.to_string();
                device.set_health(pci::unclaimed(&device, &[DRIVER]));
            }
            device
        };
        functions.iter().map(describe).collect()
    }

    fn check(&self, directory: &Entry<'_>, _device: &mut Device) -> Option<Health> {
        let status = directory.join("status").read();
        Some(match status.as_deref().map(str::to_ascii_lowercase).as_deref() {
            Ok("operational") => Health::healthy(),
            Ok("in reset after device release") => Health::routine("resetting after a job"),
            Ok(state @ ("in reset" | "in device creation" | "needs reset" | "disabled" | "malfunction")) => {
                Health::unhealthy(format!("the driver reports: {state}"), "its status is Operational again")
            }
            _ => unreadable("its status", &status),
        })
    }

    fn read_vitals(&self, directory: &Entry<'_>, device: &mut Device) {
        device.vitals.firmware_version =
            ["fw_os_ver", "cpucp_ver", "armcp_ver"].into_iter().find_map(|file| directory.join(file).text());
    }

    fn sample(&self, sampling: &Sampling<'_>, directory: &Entry<'_>, devices: &[&Device]) -> Vec<Sample> {
        readings::take(sampling, directory, devices)
    }

    fn sample_source(&self) -> SampleSource {
        SampleSource::OpenFiles
    }

    fn vendor_labels(&self, labelling: &Labelling<'_>) -> Labels {
        labels::of(labelling)
    }

    fn class(&self, device: &Device) -> String {
        let product = device.architecture.as_deref().filter(|name| !name.starts_with("gaudi"));
        format!("habana.ai/{}", product.unwrap_or("gaudi"))
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Single("the driver lets one process open a card")
    }

    fn grouping(&self, device: &Device) -> Grouping {
        let is_pcie_card = device.pci_id.is_some_and(|id| PCIE_CARDS.contains(&id.device));
        match device.architecture.as_deref() {
            Some("goya" | "greco") => Grouping::Any,
            _ if is_pcie_card && device.module_id.is_some() => Grouping::Aligned(GROUP_SIZES),
            _ => Grouping::PreferAligned(GROUP_SIZES),
        }
    }

    fn position(&self, device: &Device) -> Option<u32> {
        device.module_id
    }

    fn ranks_see_job(&self) -> bool {
        true
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        device.number(Numbering::Index).map(u64::from)
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        // Local rank N takes entry N, and peers on other nodes must be on the same module.
        let cards = view.devices().sorted_by_key(|card| card.module_id).collect_vec();
        // Both numbers are the host's, in a container too.
        environment.set_list(VISIBLE_DEVICES, cards.iter().filter_map(|card| card.number(Numbering::Index)));
        let modules: Vec<u32> = cards.iter().map(|card| card.module_id).collect::<Option<_>>().unwrap_or_default();
        environment.set_list(VISIBLE_MODULES, &modules);
        let own = view.devices().filter(|device| view.is_own(device)).exactly_one().ok();
        environment.set_list(MODULE_ID, own.and_then(|device| device.module_id));
        if let Site::Container { .. } = view.site {
            environment.set_list("HL_VISIBLE_DEVICES", cards.iter().filter_map(|card| card.nodes.first()));
        }
    }

    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        let allows = |variable: &str, number: Option<u32>| {
            inherited.variable(variable).is_none_or(|list| {
                list == "all"
                    || number.is_some_and(|number| list.split(',').any(|item| item.trim().parse() == Ok(number)))
            })
        };
        let visible = inherited.accessible.iter().filter(|device| {
            allows(VISIBLE_DEVICES, device.number(Numbering::Index))
                && allows(VISIBLE_MODULES, device.module_id)
                && allows(MODULE_ID, device.module_id)
        });
        Some(visible.map(|device| Visibility::whole(device)).collect())
    }
}

fn generation(pci_device: u16) -> Option<&'static str> {
    Some(match pci_device {
        0x0001 => "goya",
        0x0020 | 0x0030 => "greco",
        0x1000 | 0x1001 | 0x1010 | 0x1011 => "gaudi1",
        0x1020 | 0x1021 => "gaudi2",
        0x1030 | 0x1060..=0x1063 => "gaudi3",
        _ => return None,
    })
}

/// A class device. Other vendors' accelerators share the `accel` class; their addresses match no Habana function.
struct Card<'r> {
    number: u32,
    name: String,
    address: PciAddress,
    attributes: Entry<'r>,
    /// `accel/accel` or `hl`.
    node_stem: String,
}

impl<'r> Card<'r> {
    fn read(scan: &Scan<'r>, number: u32, entry: Entry<'r>, node_stem: String) -> Option<Self> {
        // The attributes are in the class device itself on old drivers, and under `device` on newer ones.
        let has_attributes =
            |directory: &Entry<'_>| ["pci_addr", "status"].iter().any(|name| directory.join(name).exists());
        let attributes = [entry.clone(), entry.join("device")].into_iter().find(has_attributes)?;
        let stated = attributes.join("pci_addr").parse().filter(|&address| scan.pci.has(address));
        let address = scan.pci.above(&entry).map(|function| function.address).or(stated)?;
        Some(Self { number, name: entry.name().to_owned(), address, attributes, node_stem })
    }

    fn describe(&self, scan: &Scan<'_>, function: &pci::Function<'_>, device: &mut Device) {
        let Self { number, node_stem, .. } = self;
        let control = scan.root.dev(format_args!("{node_stem}_controlD{number}"));
        device.name.clone_from(&self.name);
        device.numbers.insert(Numbering::Index, *number);
        device.sysfs = Some(self.attributes.path().to_owned());
        device.module_id = self.attributes.join("module_id").parse();
        device.driver_version = device.driver_version.take().or_else(|| self.attributes.join("driver_ver").text());
        let ask = || ioctl::habana_info(scan.root, &control);
        match scan.recording.ask(ioctl::SECTION, &self.address.to_string(), &control, ask) {
            Ok(facts) => {
                device.model = facts.card_name;
                device.memory_bytes = facts.memory_bytes;
                device.module_id = device.module_id.or(facts.module_id);
            }
            Err(why) => device.notes.push(Problem::note(
                format!("product name and memory are unknown: {why}"),
                "run as a user who may read the card's control node, or set `model` in the config",
            )),
        }
        device.nodes = vec![scan.root.dev(format_args!("{node_stem}{number}")).into_path(), control.into_path()];
        if let Some((uverbs, _)) = function.directory.join("infiniband_verbs").numbered("uverbs").first() {
            device.numbers.insert(Numbering::Uverbs, *uverbs);
            device.nodes.push(scan.root.dev(format_args!("infiniband/uverbs{uverbs}")).into_path());
            device.rdma_device =
                function.directory.join("infiniband").list().first().map(|entry| entry.name().to_owned());
        } else if matches!(device.architecture.as_deref(), Some("gaudi2" | "gaudi3")) {
            // Old software stacks have no such device and need none, so the card stays usable.
            device.notes.push(Problem::note(
                "it has no RDMA device, without which current frameworks cannot set it up",
                "load the habanalabs_ib and ib_uverbs modules",
            ));
        }
    }
}
