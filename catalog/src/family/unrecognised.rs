//! Stands in for a family that only a newer release knows, so that its devices can still be listed.

use crate::family::environment::{Environment, View};
use crate::family::rules::{Rules, Scan};
use crate::model::device::Device;
use crate::model::family::{DeviceRole, Family, FamilySpec, Kind, Tenancy};

const SPEC: FamilySpec = FamilySpec::new(
    Family::Unrecognised,
    Kind::Unrecognised,
    None,
    DeviceRole::Npu,
);

pub(super) struct Unrecognised;

impl Rules for Unrecognised {
    fn spec(&self) -> &'static FamilySpec {
        &SPEC
    }

    fn discover(&self, _scan: &Scan<'_>) -> Vec<Device> {
        Vec::new()
    }

    fn resource_name(&self, _device: &Device) -> String {
        "devagent.io/unrecognised".to_owned()
    }

    fn tenancy(&self) -> Tenancy {
        Tenancy::Single("this release does not know its family")
    }

    fn expose(&self, _view: &View<'_>, _environment: &mut Environment) {}
}
