//! What the verbs family declares to the registry.

use crate::model::family::{DeviceRole, Family, FamilySpec, Kind};
use crate::model::nic::Fabric;

pub(super) const SPEC: FamilySpec = FamilySpec {
    fabric_words: &[
        ("infiniband", Fabric::InfiniBand),
        ("efa", Fabric::Efa),
        ("roce", Fabric::Roce),
    ],
    node_folders: &["/dev/infiniband"],
    udev_subsystems: &["hfi1_user", "infiniband", "infiniband_verbs", "misc", "net"],
    nic_drivers: &["efa", "mlx5_core"],
    ..FamilySpec::new(Family::Verbs, Kind::Rdma, None, DeviceRole::Nic)
};
