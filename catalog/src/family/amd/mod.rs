//! AMD GPUs under amdgpu. KFD says which GPUs and partitions are real; spare render nodes exist
//! beside them.

mod bad_pages;
mod discovery;
mod kfd;
mod labels;
mod log;
mod metrics;
mod ras;
mod readings;
mod selftest;
mod throttling;
mod variables;

use std::path::Path;

use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::reset::{ResetMethod, ResetScope};
use crate::family::rules::{Labelling, Labels, Rules, Sampling, Scan, process_holder};
use crate::family::selftest::Tester;
use crate::kernel::hwmon::Hwmon;
use crate::kernel::log::counts::PrintedCounts;
use crate::kernel::log::line::Line;
use crate::kernel::power::may_sleep;
use crate::model::announcement::Announcement;
use crate::model::device::{Device, Numbering};
use crate::model::family::{Family, FamilySpec, Tenancy};
use crate::model::health::Health;
use crate::model::inventory::Inventory;
use crate::model::sample::Sample;
use crate::model::selftest::{TestSuite, Tested};
use crate::root::{Entry, Root};

pub(super) struct Amd;

impl Rules for Amd {
    fn spec(&self) -> &'static FamilySpec {
        &discovery::SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let mut devices = discovery::discover(scan);
        for device in devices.iter_mut().filter(|device| device.sysfs.is_some()) {
            bad_pages::note_driver_release(scan.root, device);
        }
        devices
    }

    fn check(&self, directory: &Entry<'_>, device: &mut Device) -> Option<Health> {
        Some(ras::check(directory, device))
    }

    fn read_vitals(&self, directory: &Entry<'_>, device: &mut Device) {
        device.vitals.vbios_version = directory.join("vbios_version").text();
        if let Some(note) = bad_pages::doubt(directory, device) {
            device.notes.push(note);
        }

        // Only KFD's topology tells of a card's links.
        let is_in_topology = device.number(Numbering::KfdNode).is_some();
        device.vitals.live_links = if is_in_topology {
            Some(device.links.iter().map(|link| link.count).sum())
        } else {
            None
        };
    }

    fn read_settings(&self, _root: &Root, directory: &Entry<'_>, device: &mut Device) {
        // The read would wake a card, or keep it awake.
        if !may_sleep(directory) {
            device.vitals.settings.power_limit_watts = Hwmon::of(directory).limit_watts();
        }
    }

    fn find_users(&self, root: &Root, devices: &mut [Device]) {
        if !devices.iter().any(|device| device.family == Family::Amd) {
            return;
        }

        let users = kfd::users(root);
        for gpu in devices
            .iter_mut()
            .filter(|device| device.family == Family::Amd)
        {
            let gpu_id = gpu.number(Numbering::KfdGpuId);
            gpu.processes = users
                .iter()
                .filter(|user| Some(user.gpu_id) == gpu_id)
                .map(|user| process_holder(root, user.pid))
                .collect();
        }
    }

    fn anonymise(
        &self,
        file_name: &str,
        text: &str,
        alias: &mut dyn FnMut(&str) -> usize,
    ) -> Option<String> {
        if file_name != "properties" {
            return None;
        }
        Some(kfd::anonymise_properties(text, alias))
    }

    fn sample(
        &self,
        sampling: &Sampling<'_>,
        directory: &Entry<'_>,
        devices: &[&Device],
    ) -> Vec<Sample> {
        readings::take(sampling, directory, devices)
    }

    fn vendor_labels(&self, labelling: &Labelling<'_>) -> Labels {
        labels::node_labels(labelling)
    }

    fn read_log(&self, line: &Line<'_>, counts: &mut PrintedCounts) -> Vec<Announcement> {
        log::read(line, counts)
    }

    fn test_suite(&self, _device: &Device) -> Option<TestSuite> {
        Some(selftest::SUITE)
    }

    fn open_for_tests(
        &self,
        devices: &[Device],
        library: Option<&Path>,
    ) -> Tested<Box<dyn Tester>> {
        selftest::open(devices, library)
    }

    fn vendor_report(&self, _device: &Device) -> Option<&'static [&'static str]> {
        Some(&["amd-smi", "metric"])
    }

    /// The driver does not expect the PCI core to reset a card, so that is no method.
    fn reset_methods(&self, device: &Device, scope: &ResetScope) -> Vec<ResetMethod> {
        let address = scope.card.to_string();
        let arguments = ["reset", "--gpureset", "--gpu", &address];
        let mut methods = vec![ResetMethod::Program {
            name: "amd-smi",
            arguments: arguments.map(str::to_owned).to_vec(),
        }];
        if let Some(card) = device.number(Numbering::Card) {
            let file = format!("/sys/kernel/debug/dri/{card}/amdgpu_gpu_recover");
            methods.push(ResetMethod::Read { file });
        }
        methods
    }

    /// A reset takes the card's whole XGMI hive, and ends every process that has `/dev/kfd` open,
    /// whichever card it uses.
    fn widen_reset(&self, device: &Device, inventory: &Inventory, scope: &mut ResetScope) {
        scope.add_family(device, inventory);
    }

    fn resource_name(&self, _device: &Device) -> String {
        "amd.com/gpu".to_owned()
    }

    fn vendor_id(&self, device: &Device) -> Option<String> {
        if device.partition.is_some() {
            return None;
        }
        device.pci.map(|address| address.to_string())
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Shareable
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        device.number(Numbering::KfdNode).map(u64::from)
    }

    fn index_variable(&self) -> Option<&'static str> {
        Some(variables::ROCR)
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        variables::expose(view, environment);
    }

    fn complete_indices(&self, inherited: &Inherited<'_>, environment: &mut Environment) {
        variables::complete_indices(inherited, environment);
    }

    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        Some(variables::inherit(inherited))
    }
}
