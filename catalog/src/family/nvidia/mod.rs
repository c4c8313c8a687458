//! NVIDIA GPUs: `/proc/driver/nvidia`, with NVML's answer merged in field by field.

mod card;
mod dcgm;
mod discovery;
mod health;
mod labels;
mod libraries;
mod library;
mod loader;
mod log;
mod mig;
mod mounts;
mod nodes;
mod peer_memory;
mod readings;
pub(crate) mod report;
mod reset;
mod selftest;
mod signs;
mod sleep;
pub(crate) mod switches;
mod variables;
mod warnings;
mod xid;

use std::path::Path;

use itertools::Itertools;

use self::card::SPEC;
pub use self::card::{OLDEST_DRIVER, has_unsupported_driver, is_present};
pub use self::dcgm::{DCGM_SERIES, dcgm_labels, dcgm_value, is_first_of_its_gpu_instance};
pub use self::health::has_unopened_card;
pub use self::library::NvmlLibrary;
pub use self::library::events::NvmlEvents;
pub use self::library::sampler::NvmlSampler;
pub(crate) use self::mounts::has_library_folder;
pub use self::mounts::{is_imex_channel, nvml_path};
pub use self::nodes::{modprobe_calls, modprobe_path, unannounced_nodes};
pub use self::report::{NvmlReport, NvmlStatus};
pub use self::reset::SMI;
pub use self::sleep::SleepWatch;
pub use self::xid::{XidClass, is_judged_by_log};
use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::reset::{ResetMethod, ResetScope};
use crate::family::rules::{Labelling, Labels, Rules, SampleSource, Sampling, Scan};
use crate::family::selftest::Tester;
use crate::kernel::log::counts::PrintedCounts;
use crate::kernel::log::line::Line;
use crate::model::announcement::Announcement;
use crate::model::device::Device;
use crate::model::family::{Family, FamilySpec, Tenancy};
use crate::model::inventory::Inventory;
use crate::model::mount::Mount;
use crate::model::problem::Problem;
use crate::model::sample::Sample;
use crate::model::selftest::{TestSuite, Tested};
use crate::root::{Entry, Root};

pub(super) struct Nvidia;

impl Rules for Nvidia {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        discovery::discover(scan)
    }

    /// Up to Orin, a Jetson's GPU is a platform device with a driver of its own.
    fn unlisted(&self, root: &Root, found: &[Device]) -> Option<Problem> {
        let has_card = found.iter().any(|device| device.family == Family::Nvidia);
        let is_jetson = root.sys("module/nvgpu").exists()
            || (!has_card && root.exists("/etc/nv_tegra_release"));
        if !is_jetson {
            return None;
        }

        Some(Problem::note(
            "this Jetson's GPU is not listed, because it is no PCI device and its driver, nvgpu, \
             is not supported",
            "start programs without devagent, and containers with NVIDIA's runtime",
        ))
    }

    /// The comments in the loader's config can name the site and its hosts.
    fn anonymise(
        &self,
        file_name: &str,
        text: &str,
        _alias: &mut dyn FnMut(&str) -> usize,
    ) -> Option<String> {
        if !file_name.ends_with(".conf") {
            return None;
        }
        Some(text.lines().map(loader::without_comment).join("\n"))
    }

    fn repair_advice(&self, device: &Device) -> Option<String> {
        nodes::repair_advice(device)
    }

    fn sample(
        &self,
        sampling: &Sampling<'_>,
        _directory: &Entry<'_>,
        devices: &[&Device],
    ) -> Vec<Sample> {
        readings::take(sampling, devices)
    }

    fn sample_source(&self) -> SampleSource {
        SampleSource::Library
    }

    fn vendor_labels(&self, labelling: &Labelling<'_>) -> Labels {
        labels::node_labels(labelling)
    }

    fn read_log(&self, line: &Line<'_>, _counts: &mut PrintedCounts) -> Vec<Announcement> {
        Vec::from_iter(log::read(line))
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
        Some(&["nvidia-bug-report.sh"])
    }

    fn reset_methods(&self, _device: &Device, scope: &ResetScope) -> Vec<ResetMethod> {
        reset::methods(scope)
    }

    fn widen_reset(&self, device: &Device, inventory: &Inventory, scope: &mut ResetScope) {
        reset::widen(device, inventory, scope);
    }

    fn vendor_daemons(&self) -> &'static [&'static str] {
        &reset::DAEMONS
    }

    fn resource_name(&self, device: &Device) -> String {
        if device.partition.is_none() {
            return "nvidia.com/gpu".to_owned();
        }
        let profile = labels::profile(device);
        format!("nvidia.com/mig-{}", profile.as_deref().unwrap_or("unknown"))
    }

    fn vendor_id(&self, device: &Device) -> Option<String> {
        // The older form of a MIG UUID, which has slashes, is only a stand-in until NVML answers.
        device.uuid.clone().filter(|uuid| !uuid.contains('/'))
    }

    fn driver_files(&self, root: &Root, device: &Device) -> Option<Vec<Mount>> {
        match &device.driver_version {
            Some(version) => Some(mounts::driver_files(root, version)),
            None => Some(Vec::new()),
        }
    }

    fn driver_file_variables(&self) -> &'static [(&'static str, &'static str)] {
        &mounts::VARIABLES
    }

    fn clique(&self, device: &Device) -> Option<String> {
        device.vendor_fact(labels::CLIQUE)
    }

    fn runtime_switch(&self) -> Option<(&'static str, &'static str)> {
        Some((variables::RUNTIME_VISIBLE, "void"))
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Shareable
    }

    fn index_variable(&self) -> Option<&'static str> {
        Some(variables::VISIBLE)
    }

    fn order_variables(&self) -> &'static [(&'static str, &'static str)] {
        &variables::ORDER
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        variables::expose(view, environment);
    }

    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        variables::inherit(inherited)
    }

    fn ambiguity(&self, inherited: &Inherited<'_>) -> Option<String> {
        variables::ambiguity(inherited)
    }
}
