//! RDMA NICs: `/sys/class/infiniband` (`Documentation/ABI/stable/sysfs-class-infiniband`).
//!
//! `umad` and `issm` are never handed out: they manage the fabric, and opening `issm` declares a
//! subnet manager.

mod driven;
mod hca_list;
mod log;
mod ports;
mod products;
mod readings;
mod selftest;
mod settings;
mod spec;
mod switch_manager;
mod undriven;
mod variables;

use std::path::Path;

use itertools::Itertools;

use self::spec::SPEC;
use crate::family::environment::{Environment, Inherited, View, Visibility};
use crate::family::rules::{Rules, Sampling, Scan};
use crate::family::selftest::Tester;
use crate::kernel::log::counts::PrintedCounts;
use crate::kernel::log::line::Line;
use crate::model::announcement::Announcement;
use crate::model::device::{Device, Numbering};
use crate::model::family::{FamilySpec, Tenancy};
use crate::model::health::Health;
use crate::model::nic::{Fabric, LostLink, NicForm};
use crate::model::sample::{Effort, Sample};
use crate::model::selftest::{TestSuite, Tested};
use crate::root::{Entry, Root};
use crate::text;

pub(super) struct Verbs;

impl Rules for Verbs {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, scan: &Scan<'_>) -> Vec<Device> {
        let mut devices = driven::discover(scan);
        devices.extend(undriven::discover(scan, &devices));
        switch_manager::set_aside(scan, &mut devices);
        devices
    }

    fn check(&self, directory: &Entry<'_>, device: &mut Device) -> Option<Health> {
        let nic = device.nic.as_mut()?;
        Some(ports::check(directory, nic))
    }

    fn read_vitals(&self, directory: &Entry<'_>, device: &mut Device) {
        let Some(nic) = &mut device.nic else { return };
        if !nic.has_active_port()
            && nic
                .ports
                .iter()
                .any(|port| ports::has_had_link(&ports::directory(directory, port)))
        {
            nic.lost_link = Some(LostLink::new(None));
        }

        // The rest is read only of a physical NIC. An EFA has none of these files.
        if nic.form != NicForm::Physical || nic.fabric == Some(Fabric::Efa) {
            return;
        }
        device.vitals.firmware_version = directory.join("fw_ver").text();
        device.vitals.board_id = directory.join("board_id").text();
        readings::add_link_errors(directory, nic, &mut device.vitals.errors);
    }

    fn read_settings(&self, _root: &Root, directory: &Entry<'_>, device: &mut Device) {
        if let Some(nic) = &mut device.nic
            && nic.form == NicForm::Physical
        {
            settings::read(directory, nic);
        }
    }

    fn health_shows_presence(&self) -> bool {
        true
    }

    /// Only the words that discovery looks for are kept. The rest of `node_desc` has the host's
    /// name, and the rest of `vpd` has the card's serial number. A GID has the card's GUID, or an
    /// address.
    fn anonymise(
        &self,
        file_name: &str,
        text: &str,
        alias: &mut dyn FnMut(&str) -> usize,
    ) -> Option<String> {
        match file_name {
            "node_desc" => {
                let words = text.split_whitespace();
                Some(
                    words
                        .filter(|word| word.starts_with(driven::OMNI_PATH_PREFIX))
                        .join(" "),
                )
            }
            _ if file_name.parse::<u32>().is_ok() => settings::anonymise_gid(text, alias),
            "vpd" => Some(text.matches(switch_manager::MARKER).collect()),
            _ => None,
        }
    }

    fn sample(
        &self,
        sampling: &Sampling<'_>,
        directory: &Entry<'_>,
        devices: &[&Device],
    ) -> Vec<Sample> {
        // Each read may be a query to the NIC's firmware, so readings are taken only for someone
        // who watches.
        if sampling.effort < Effort::Full {
            return Vec::new();
        }
        devices
            .iter()
            .map(|device| readings::sample(directory, device))
            .collect()
    }

    fn read_log(&self, line: &Line<'_>, _counts: &mut PrintedCounts) -> Vec<Announcement> {
        log::read(line)
    }

    fn test_suite(&self, device: &Device) -> Option<TestSuite> {
        selftest::suite(device)
    }

    fn open_for_tests(
        &self,
        devices: &[Device],
        library: Option<&Path>,
    ) -> Tested<Box<dyn Tester>> {
        selftest::open(devices, library)
    }

    fn vendor_report(&self, _device: &Device) -> Option<&'static [&'static str]> {
        Some(&["ibv_devinfo", "-v"])
    }

    fn resource_name(&self, device: &Device) -> String {
        match device.fabric() {
            Some(Fabric::Efa) => "vpc.amazonaws.com/efa".to_owned(),
            Some(fabric) => format!("rdma/{}", text::words(&fabric.to_string()).join("")),
            None => "rdma/other".to_owned(),
        }
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Shared
    }

    fn runtime_key(&self, device: &Device) -> Option<u64> {
        device.number(Numbering::Uverbs).map(u64::from)
    }

    fn preferences(&self, inherited: &Inherited<'_>) -> Vec<(&'static str, String)> {
        variables::preferences(inherited)
    }

    fn expose(&self, view: &View<'_>, environment: &mut Environment) {
        variables::expose(view, environment);
    }

    fn inherit(&self, inherited: &Inherited<'_>) -> Option<Vec<Visibility>> {
        variables::inherit(inherited)
    }
}
