//! Habana Gaudi and Goya: `/sys/class/accel/accelN`, or `/sys/class/habanalabs/hlN` on old drivers.

mod card;
pub(crate) mod ioctl;
mod labels;
mod log;
mod readings;

use itertools::Itertools;

use crate::family::environment::{Environment, Inherited, Site, View, Visibility};
use crate::family::reset::{ResetMethod, ResetScope};
use crate::family::rules::{Labelling, Labels, Rules, SampleSource, Sampling, Scan, unreadable};
use crate::kernel::log::counts::PrintedCounts;
use crate::kernel::log::line::Line;
use crate::kernel::pci;
use crate::model::announcement::Announcement;
use crate::model::device::{Device, Numbering};
use crate::model::family::{DeviceRole, Family, FamilySpec, Grouping, Kind, Tenancy, Vendor};
use crate::model::fault::{Fault, Remedy};
use crate::model::fault_code::FaultCode;
use crate::model::health::Health;
use crate::model::mount::Mount;
use crate::model::sample::Sample;
use crate::root::Entry;

const VENDOR: u16 = 0x1da3;
const DRIVER: &str = "habanalabs";
const VISIBLE_DEVICES: &str = "HABANA_VISIBLE_DEVICES";
const VISIBLE_MODULES: &str = "HABANA_VISIBLE_MODULES";
const MODULE_ID: &str = "HLS_MODULE_ID";
/// The gateways of a routed scale-out network, in the places where HCL looks for them.
const NETWORK_FILES: [&str; 2] = ["/etc/habanalabs/gaudinet.json", "/etc/gaudinet.json"];
/// The PCI device ids of the HL-288 and the HL-338. Only modules 0 to 3, and 4 to 7, have links to
/// each other.
const PCIE_CARDS: [u16; 2] = [0x1021, 0x1063];
const GROUP_SIZES: &[u32] = &[1, 2, 4, 8];
/// The files that may hold the firmware's version. The first that has a value counts.
const FIRMWARE_FILES: [&str; 3] = ["fw_os_ver", "cpucp_ver", "armcp_ver"];

const SPEC: FamilySpec = FamilySpec {
    selector_words: &["gaudi"],
    node_folders: &["/dev/accel", "/dev/infiniband"],
    udev_subsystems: &["accel", "habanalabs"],
    dra_driver: Some("gaudi.intel.com"),
    ..FamilySpec::new(
        Family::Habana,
        Kind::Habana,
        Some(Vendor::Habana),
        DeviceRole::Npu,
    )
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

        let cards = card::list(scan);
        let network_files = NETWORK_FILES
            .into_iter()
            .filter(|path| scan.root.exists(path))
            .map(Mount::in_place)
            .collect_vec();

        let mut devices = Vec::new();
        for function in &functions {
            let mut device = scan.pci.device(&SPEC, function);
            device.architecture = device
                .pci_id
                .and_then(|id| architecture(id.device))
                .map(str::to_owned);
            if let Some(card) = cards.iter().find(|card| card.address == function.address) {
                card.describe(scan, function, &mut device);
                device.policy.extras.mounts.clone_from(&network_files);
            } else {
                device.name = function.address.to_string();
                device.set_health(pci::health_without_driver(&device, &[DRIVER]));
            }
            devices.push(device);
        }
        devices
    }

    fn check(&self, directory: &Entry<'_>, _device: &mut Device) -> Option<Health> {
        let status = directory.join("status").read();
        if let Ok(status) = &status
            && let Some(health) = parse_status(status)
        {
            return Some(health);
        }
        Some(unreadable("its status", &status))
    }

    fn read_vitals(&self, directory: &Entry<'_>, device: &mut Device) {
        device.vitals.firmware_version = FIRMWARE_FILES
            .into_iter()
            .find_map(|file| directory.join(file).text());
    }

    fn sample(
        &self,
        sampling: &Sampling<'_>,
        _directory: &Entry<'_>,
        devices: &[&Device],
    ) -> Vec<Sample> {
        devices
            .iter()
            .map(|device| readings::sample(sampling, device))
            .collect()
    }

    fn sample_source(&self) -> SampleSource {
        SampleSource::OpenFiles
    }

    fn vendor_labels(&self, labelling: &Labelling<'_>) -> Labels {
        labels::of(labelling)
    }

    fn read_log(&self, line: &Line<'_>, _counts: &mut PrintedCounts) -> Vec<Announcement> {
        log::read(line)
    }

    fn vendor_report(&self, _device: &Device) -> Option<&'static [&'static str]> {
        Some(&["hl-smi", "-q"])
    }

    fn reset_methods(&self, device: &Device, _scope: &ResetScope) -> Vec<ResetMethod> {
        let Some(folder) = &device.sysfs else {
            return Vec::new();
        };
        vec![ResetMethod::Write {
            file: format!("{folder}/hard_reset"),
            ready: Some((format!("{folder}/status"), "operational")),
        }]
    }

    fn resource_name(&self, device: &Device) -> String {
        match device.architecture.as_deref() {
            Some(name) if !name.starts_with("gaudi") => format!("habana.ai/{name}"),
            _ => "habana.ai/gaudi".to_owned(),
        }
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Single("the driver lets one process open a card")
    }

    fn grouping(&self, device: &Device) -> Grouping {
        if matches!(device.architecture.as_deref(), Some("goya" | "greco")) {
            return Grouping::Any;
        }

        let is_pcie_card = device
            .pci_id
            .is_some_and(|id| PCIE_CARDS.contains(&id.device));
        if is_pcie_card && device.module_id.is_some() {
            Grouping::Aligned(GROUP_SIZES)
        } else {
            Grouping::PreferAligned(GROUP_SIZES)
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
        let cards = view
            .devices()
            .sorted_by_key(|card| card.module_id)
            .collect_vec();

        // Indices and module ids are the host's, in a container too.
        let indices = cards
            .iter()
            .filter_map(|card| card.number(Numbering::Index));
        environment.set_list(VISIBLE_DEVICES, indices);

        let module_ids: Option<Vec<u32>> = cards.iter().map(|card| card.module_id).collect();
        match module_ids {
            Some(module_ids) => environment.set_list(VISIBLE_MODULES, module_ids),
            None => environment.unset(VISIBLE_MODULES),
        }

        if let Ok(card) = view.own_devices().exactly_one()
            && let Some(module_id) = card.module_id
        {
            environment.set(MODULE_ID, module_id);
        } else {
            environment.unset(MODULE_ID);
        }

        if let Site::Container { .. } = view.site {
            let main_nodes = cards.iter().filter_map(|card| card.nodes.first());
            environment.set_list("HL_VISIBLE_DEVICES", main_nodes);
        }
    }

    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        let mut visible = Vec::new();
        for device in &inherited.accessible {
            if allows(inherited, VISIBLE_DEVICES, device.number(Numbering::Index))
                && allows(inherited, VISIBLE_MODULES, device.module_id)
                && allows(inherited, MODULE_ID, device.module_id)
            {
                visible.push(Visibility::whole(device));
            }
        }
        Some(visible)
    }
}

/// Whether an inherited list of numbers allows the card that has this number.
fn allows(inherited: &Inherited<'_>, variable: &str, number: Option<u32>) -> bool {
    let Some(list) = inherited.variable(variable) else {
        return true;
    };
    if list == "all" {
        return true;
    }

    let Some(number) = number else { return false };
    list.split(',')
        .any(|item| item.trim().parse() == Ok(number))
}

/// Returns `None` for a status that the driver would not write.
fn parse_status(status: &str) -> Option<Health> {
    let status = status.to_ascii_lowercase();
    let (code, remedy) = match status.as_str() {
        "operational" => return Some(Health::healthy()),
        "in reset after device release" => return Some(Health::routine("resetting after a job")),
        "in reset" | "in device creation" => (FaultCode::Resetting, Remedy::Wait),
        "needs reset" => (FaultCode::DriverStatus, Remedy::Reset),
        "disabled" | "malfunction" => (FaultCode::DriverStatus, Remedy::Reboot),
        _ => return None,
    };

    let reason = format!("the driver reports: {status}");
    let clears = "its status is Operational again";
    Some(Health::faulty(Fault::new(code, remedy, reason, clears)))
}

fn architecture(product: u16) -> Option<&'static str> {
    Some(match product {
        0x0001 => "goya",
        0x0020 | 0x0030 => "greco",
        0x1000 | 0x1001 | 0x1010 | 0x1011 => "gaudi1",
        0x1020 | 0x1021 => "gaudi2",
        0x1030 | 0x1060..=0x1063 => "gaudi3",
        _ => return None,
    })
}
