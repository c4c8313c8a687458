//! The list of families. The rest of devagent learns what is particular to a family only through
//! this file.

use std::path::Path;

use itertools::Itertools;

use crate::family::rules::{Labelling, Rules};
use crate::family::selftest::Tester;
use crate::family::{
    accel, amd, habana, intel, neuron, nvidia, slingshot, tenstorrent, tpu, unrecognised, verbs,
};
use crate::kernel::recording::Answers;
use crate::model::device::Device;
use crate::model::family::{DeviceRole, Family, FamilySpec, Grouping, Kind, Tenancy};
use crate::model::inventory::Node;
use crate::model::selftest::{TestSuite, Tested};

/// Every family, in the order in which devices are discovered.
pub(crate) const FAMILIES: &[&dyn Rules] = &[
    &nvidia::Nvidia,
    &amd::Amd,
    &intel::Intel,
    &neuron::Neuron,
    &habana::Habana,
    &tenstorrent::Tenstorrent,
    &tpu::Tpu,
    &accel::Accel,
    &verbs::Verbs,
    &slingshot::Slingshot,
];

/// Turns an NVML report into the section of `probes.json` that the NVIDIA family reads.
pub(crate) fn nvml_answers(report: Option<&nvidia::report::NvmlReport>) -> Answers {
    let mut answers = Answers::default();
    if let Some(report) = report {
        answers.set_section(nvidia::report::SECTION, report);
    }
    answers
}

pub(crate) fn specs() -> impl Iterator<Item = &'static FamilySpec> + Clone {
    FAMILIES.iter().map(|rules| rules.spec())
}

/// The folders in which the families' device files appear.
pub fn node_folders() -> Vec<&'static str> {
    let mut folders = vec!["/dev"];
    for spec in specs() {
        folders.extend(spec.node_folders);
    }
    folders.into_iter().unique().collect()
}

/// The udev subsystems whose events can change an inventory.
pub fn udev_subsystems() -> Vec<&'static str> {
    let mut subsystems = vec!["pci"];
    for spec in specs() {
        subsystems.extend(spec.udev_subsystems);
    }
    subsystems.into_iter().unique().collect()
}

/// The labels that the vendors' own labellers would give a node with these devices. `is_card` says
/// whether a partition is offered under the name of a whole card.
pub fn vendor_labels(
    node: &Node,
    devices: &[&Device],
    has_single_strategy: bool,
    is_card: &dyn Fn(&Device) -> bool,
) -> Vec<(String, String)> {
    let driven = devices
        .iter()
        .copied()
        .filter(|device| device.sysfs.is_some());

    let mut labels = Vec::new();
    for (family, devices) in driven.into_group_map_by(|device| device.family) {
        let counts_partitions_as_cards = devices
            .iter()
            .all(|device| device.partition.is_some() && is_card(device));
        let labelling = Labelling {
            node,
            devices,
            counts_partitions_as_cards,
            has_single_strategy,
        };
        for (key, value) in family.rules().vendor_labels(&labelling) {
            if let Some(value) = value {
                labels.push((key, value));
            }
        }
    }
    labels
}

impl Kind {
    /// Whether parts of such a device can be leased one by one.
    pub fn has_units(self) -> bool {
        specs().any(|spec| spec.kind == self && spec.unit_word.is_some())
    }
}

impl Family {
    /// Opens devices of this family for their self-tests. It can hang or crash, so only a child
    /// process should call it.
    pub fn open_for_tests(
        self,
        devices: &[Device],
        library: Option<&Path>,
    ) -> Tested<Box<dyn Tester>> {
        self.rules().open_for_tests(devices, library)
    }

    pub(crate) fn rules(self) -> &'static dyn Rules {
        FAMILIES
            .iter()
            .copied()
            .find(|rules| rules.spec().family == self)
            .unwrap_or(&unrecognised::Unrecognised)
    }
}

impl Device {
    /// The vendor's own command for a report, with its arguments.
    pub fn vendor_report(&self) -> Option<&'static [&'static str]> {
        self.family.rules().vendor_report(self)
    }

    pub fn test_suite(&self) -> Option<TestSuite> {
        self.family.rules().test_suite(self)
    }

    pub fn role(&self) -> DeviceRole {
        self.family.rules().spec().role
    }

    /// Whether consumers that have only a count of GPUs, such as AWS Batch, count this device.
    pub fn is_plain_gpu(&self) -> bool {
        self.family.rules().spec().is_plain_gpu && self.partition.is_none()
    }

    /// Whether the device's runtime locks more memory than a container may by default.
    pub fn locks_memory(&self) -> bool {
        self.is_nic() || self.rdma_device.is_some() || self.family.rules().spec().locks_memory
    }

    /// The name of the group of devices, on this node and others, to which direct links join this
    /// device.
    pub fn clique(&self) -> Option<String> {
        self.family.rules().clique(self)
    }

    /// The flag in gres.conf that makes Slurm set the device's index variable.
    pub fn slurm_env_flag(&self) -> Option<&'static str> {
        self.family.rules().spec().slurm_env_flag
    }

    /// The name of the vendor's own DRA driver.
    pub fn dra_driver(&self) -> Option<&'static str> {
        self.family.rules().spec().dra_driver
    }

    /// What an operator can do about the device while it is incomplete, where that is not simply to
    /// load its driver.
    pub fn repair_advice(&self) -> Option<String> {
        self.family.rules().repair_advice(self)
    }

    /// The vendor's own resource name for such a device, as in `amd.com/gpu`.
    pub fn resource_name(&self) -> String {
        self.family.rules().resource_name(self)
    }

    /// The vendor's own resource name for one of the device's units, as in
    /// `aws.amazon.com/neuroncore`.
    pub fn unit_resource_name(&self) -> Option<&'static str> {
        self.family.rules().unit_resource_name()
    }

    /// What the vendor's own tools call the device, where that is known.
    pub fn vendor_id(&self) -> Option<String> {
        self.family.rules().vendor_id(self)
    }

    /// The variables that lead programs in a container to the mounts of the family's
    /// `driver_files`.
    pub fn driver_file_variables(&self) -> &'static [(&'static str, &'static str)] {
        self.family.rules().driver_file_variables()
    }

    /// The variable and value that keep the vendor's container runtime from adding devices.
    pub fn runtime_switch(&self) -> Option<(&'static str, &'static str)> {
        self.family.rules().runtime_switch()
    }

    /// Whether the family's collectives need each rank to see all of the job's devices.
    pub fn ranks_see_job(&self) -> bool {
        self.family.rules().ranks_see_job()
    }

    pub fn tenancy(&self) -> Tenancy {
        self.family.rules().tenancy()
    }

    pub fn grouping(&self) -> Grouping {
        self.family.rules().grouping(self)
    }

    /// Where the device stands in its grouping.
    pub fn position(&self) -> Option<u32> {
        self.family.rules().position(self)
    }

    /// A key that sorts a family's devices as its runtime numbers them.
    pub fn runtime_order(&self) -> impl Ord + use<> {
        let runtime_key = self.family.rules().runtime_key(self);
        let partition_index = self.partition.as_ref().map(|partition| partition.index);
        (runtime_key, self.pci, partition_index)
    }

    /// The variable that selects such devices by their place in the runtime's order.
    pub fn index_variable(&self) -> Option<&'static str> {
        self.family.rules().index_variable()
    }

    /// The variables that make the runtime count in the order that [`Self::index_variable`] relies
    /// on.
    pub fn order_variables(&self) -> &'static [(&'static str, &'static str)] {
        self.family.rules().order_variables()
    }

    /// Fills in the lasting facts that a failed probe left unknown. They are taken from `earlier`,
    /// which is the same device as an earlier scan saw it.
    pub fn fill_unknown_from(&mut self, earlier: &Self) {
        self.fill_label_facts_from(earlier);
        fill_if_unknown(&mut self.model, &earlier.model);
        fill_if_unknown(&mut self.memory_bytes, &earlier.memory_bytes);
        fill_if_unknown(&mut self.uuid, &earlier.uuid);
        fill_if_unknown(&mut self.serial, &earlier.serial);
        fill_if_unknown(&mut self.module_id, &earlier.module_id);

        if self.vendor_id().is_none() && earlier.vendor_id().is_some() {
            self.uuid.clone_from(&earlier.uuid);
            self.model.clone_from(&earlier.model);
            self.partition.clone_from(&earlier.partition);
        }

        if self.pci.is_none() {
            self.pci = earlier.pci;
            self.pci_id = earlier.pci_id;
            self.pci_path.clone_from(&earlier.pci_path);
            self.numa_node = earlier.numa_node;
            self.cpus.clone_from(&earlier.cpus);
        }
    }
}

fn fill_if_unknown<T: Clone>(fact: &mut Option<T>, earlier: &Option<T>) {
    if fact.is_none() {
        fact.clone_from(earlier);
    }
}
