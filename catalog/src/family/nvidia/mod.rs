//! NVIDIA GPUs: `/proc/driver/nvidia`, with NVML's answer merged in field by field.

mod card;
mod dcgm;
mod files;
mod health;
mod labels;
mod libraries;
pub(crate) mod library;
mod loader;
mod mig;
mod readings;
pub(crate) mod report;
mod variables;
mod xid;

use itertools::Itertools;

use self::card::{DRIVER, SPEC, from_procfs, is_driven, match_answers, merge};
pub use self::dcgm::{DCGM_SERIES, dcgm_labels, dcgm_value};
pub use self::files::{is_present, modprobe_calls, modprobe_path, nvml_path, unannounced_nodes};
use self::health::Evidence;
pub use self::health::has_unopened_card;
use self::libraries::Libraries;
pub use self::library::NvmlLibrary;
pub use self::library::sampler::NvmlSampler;
pub use self::report::{NvmlReport, NvmlStatus};
pub use self::xid::XidClass;
use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::rules::{Labelling, Labels, Rules, SampleSource, Sampling, Scan, process_holder};
use crate::model::device::{Device, Numbering};
use crate::model::family::{Family, FamilySpec, Tenancy};
use crate::model::form::DeviceForm;
use crate::model::mount::Mount;
use crate::model::problem::Problem;
use crate::model::sample::Sample;
use crate::root::{Entry, Root};

const VENDOR: u16 = 0x10de;

pub(super) struct Nvidia;

impl Rules for Nvidia {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        // NVSwitches have the same vendor and class 0x0680.
        let functions = scan.pci.find(VENDOR, &[DRIVER], |function| matches!(function.class(), Some(0x0300 | 0x0302)));
        if functions.is_empty() {
            return Vec::new();
        }
        let report: Option<NvmlReport> = scan.nvml.cloned().or_else(|| scan.recording.section(report::SECTION));
        let cards = functions.iter().map(|function| from_procfs(scan, function)).collect_vec();
        let answers = report.as_ref().map_or_else(Vec::new, |report| match_answers(report, &cards));
        let version = cards.iter().filter(|card| is_driven(card)).find_map(|card| card.driver_version.as_deref());
        let other_libraries = version.and_then(|version| Libraries::find(scan.root, version).other_version);
        let extras = version.map(|_| files::extras(scan.root)).unwrap_or_default();
        let shared_nodes = card::shared_nodes(scan.root);
        let mut devices = Vec::new();
        for (position, mut card) in cards.into_iter().enumerate() {
            let answer = answers.iter().find(|(card, ..)| *card == position).map(|&(_, index, gpu)| (index, gpu));
            if let Some((index, gpu)) = answer {
                merge(&mut card, index, gpu);
            }
            let gpu = answer.map(|(_, gpu)| gpu);
            if is_driven(&card) {
                card.nodes.extend(card.number(Numbering::Minor).map(|minor| format!("/dev/nvidia{minor}")));
                card.shared_nodes.clone_from(&shared_nodes);
                let evidence = Evidence { report: report.as_ref(), gpu, other_libraries: other_libraries.as_deref() };
                health::judge(scan.root, &mut card, &evidence);
                card.policy.extras = extras.clone();
            }
            if gpu.is_some_and(|gpu| gpu.hosts_vgpus) {
                card.set_aside(DeviceForm::VirtualHost, "it hosts vGPUs for virtual machines, and runs no job itself");
            }
            for mut device in mig::divide(scan.root, card, gpu) {
                let instance =
                    [Numbering::GpuInstance, Numbering::ComputeInstance].map(|numbering| device.number(numbering));
                let processes = gpu.iter().flat_map(|gpu| &gpu.processes);
                let own = processes
                    .filter(|p| device.partition.is_none() || [p.gpu_instance, p.compute_instance] == instance);
                device.processes =
                    own.map(|process| process.pid).unique().map(|pid| process_holder(scan.root, pid)).collect();
                devices.push(device);
            }
        }
        devices
    }

    /// Up to Orin, a Jetson's GPU is a platform device with a driver of its own.
    fn unlisted(&self, root: &Root, found: &[Device]) -> Option<Problem> {
        let has_card = found.iter().any(|device| device.family == Family::Nvidia);
        let is_jetson = root.sys("module/nvgpu").exists() || (!has_card && root.exists("/etc/nv_tegra_release"));
        is_jetson.then(|| {
            Problem::note(
                "this Jetson's GPU is not listed, because it is no PCI device and its driver, nvgpu, is not supported",
                "start programs without devagent, and containers with NVIDIA's runtime",
            )
        })
    }

    /// The comments in the loader's config can name the site and its hosts.
    fn anonymise(&self, file_name: &str, text: &str, _alias: &mut dyn FnMut(&str) -> usize) -> Option<String> {
        file_name.ends_with(".conf").then(|| text.lines().map(loader::without_comment).join("\n"))
    }

    fn repair_advice(&self, device: &Device) -> Option<String> {
        let calls = files::calls_for(device).unique().map(|call| format!("run `nvidia-modprobe {call}`"));
        Some(calls.collect_vec().join(", and ")).filter(|advice| !advice.is_empty())
    }

    fn sample(&self, sampling: &Sampling<'_>, directory: &Entry<'_>, devices: &[&Device]) -> Vec<Sample> {
        readings::take(sampling, directory, devices)
    }

    fn sample_source(&self) -> SampleSource {
        SampleSource::Library
    }

    fn vendor_labels(&self, labelling: &Labelling<'_>) -> Labels {
        labels::of(labelling)
    }

    fn class(&self, device: &Device) -> String {
        match &device.partition {
            Some(partition) => {
                format!("nvidia.com/mig-{}", partition.profile.as_deref().unwrap_or("unknown").replace('+', "."))
            }
            None => "nvidia.com/gpu".to_owned(),
        }
    }

    fn vendor_id(&self, device: &Device) -> Option<String> {
        // The older form of a MIG UUID is only a stand-in until NVML answers.
        device.uuid.clone().filter(|uuid| !uuid.contains('/'))
    }

    fn driver_files(&self, root: &Root, device: &Device) -> Option<Vec<Mount>> {
        Some(device.driver_version.as_deref().map(|version| files::mounts(root, version)).unwrap_or_default())
    }

    fn driver_file_variables(&self) -> &'static [(&'static str, &'static str)] {
        &files::VARIABLES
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
