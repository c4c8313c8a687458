//! Why Slurm should start no job on this node.

use devagent_catalog::{
    Device, FaultPolicy, HealthState, Inventory, Obstacle, Occupancy, Owner, text,
};

use crate::base::process::Variables;
use crate::config::keys::Pattern;
use crate::protocol::agent::{Requirement, SlurmPolicy};
use crate::slurm::gres::{self, Gres};
use crate::slurm::lost_links;
use crate::slurm::node::SlurmNode;

/// Whether a driver's library has yet to answer, so that the inventory is not complete.
pub fn is_settling(inventory: &Inventory) -> bool {
    inventory
        .devices
        .iter()
        .any(|device| device.health().awaits_first_answer)
}

/// Every reason to drain the node. `inventory` is as users see it, with its holders.
pub fn all(
    inventory: &Inventory,
    node: &SlurmNode,
    policy: &SlurmPolicy,
    variables: &Variables,
) -> Vec<String> {
    let gres = node.gres(inventory, variables);
    let mut faults = faulty_devices(inventory, node, &gres, policy);
    for gres in lost(inventory, node, &gres) {
        faults.push(describe_lost(gres, inventory));
    }
    faults.extend(
        inventory
            .node
            .unmet
            .iter()
            .map(|unmet| unmet.message.clone()),
    );
    for rule in &policy.requirements {
        if rule.required && matching(rule, inventory).is_empty() {
            faults.push(format!("no device matches the required {}", rule.selector));
        }
    }
    faults.extend(other_owners(inventory, node));
    faults
}

/// The accelerators that gres.conf lists though the config, or `--kubernetes`, gives them to
/// another owner.
pub fn given_away<'a>(inventory: &'a Inventory, node: &SlurmNode) -> Vec<&'a Device> {
    let mut devices = node.accelerators(inventory);
    devices.retain(|device| device.configured_owner() != Owner::Slurm);
    devices
}

/// Whether Slurm could start a job on a device that has, or may get, a holder from another owner.
pub fn has_contest(inventory: &Inventory, node: &SlurmNode) -> bool {
    if !given_away(inventory, node).is_empty() {
        return true;
    }
    let occupancy = Occupancy::from_inventory(inventory);
    node.accelerators(inventory)
        .into_iter()
        .any(|device| is_held_outside_slurm(device, &occupancy))
}

pub(super) fn is_held_outside_slurm(device: &Device, occupancy: &Occupancy) -> bool {
    let obstacles = occupancy.obstacles(device, Owner::Slurm);
    obstacles
        .iter()
        .any(|obstacle| matches!(obstacle, Obstacle::Holder(_)))
}

/// What is wrong with the devices that the node's jobs need.
fn faulty_devices(
    inventory: &Inventory,
    node: &SlurmNode,
    gres: &[Gres<'_>],
    policy: &SlurmPolicy,
) -> Vec<String> {
    let lost_links = lost_links::overdue(inventory, node);
    let mut remarks = Vec::new();
    for device in &inventory.devices {
        if !device.is_faulty(FaultPolicy::MUST_BE_USABLE) {
            continue;
        }
        let is_required = required_by_rule(device, inventory, policy)
            .unwrap_or_else(|| lost_links.contains(&device.id));
        if gres::lists(gres, device) || (is_required && !device.is_set_aside()) {
            let health = device.health();
            let reason = health.reason.as_deref().unwrap_or_default();
            remarks.push((format!("{}: {reason}", health.state), device.name.as_str()));
        }
    }
    fold(remarks)
}

/// The last rule that matches the device decides. `None` if no rule does.
fn required_by_rule(device: &Device, inventory: &Inventory, policy: &SlurmPolicy) -> Option<bool> {
    for rule in policy.requirements.iter().rev() {
        if matching(rule, inventory)
            .iter()
            .any(|other| other.id == device.id)
        {
            return Some(rule.required);
        }
    }
    None
}

fn matching<'a>(rule: &Requirement, inventory: &'a Inventory) -> Vec<&'a Device> {
    Pattern(rule.selector.clone()).matches(inventory)
}

/// A gres may be anything, such as a scratch disk. So one that has no device is lost only if its
/// name is one for devices, or if its files are gone.
pub(super) fn lost<'a, 'd>(
    inventory: &Inventory,
    node: &SlurmNode,
    all: &'a [Gres<'d>],
) -> Vec<&'a Gres<'d>> {
    let mut lost = Vec::new();
    for gres in all.iter().filter(|gres| gres.device.is_none()) {
        if is_name_for_devices(&gres.name, all, inventory)
            || !gres
                .files
                .iter()
                .all(|file| node.host().has_device_file(file))
        {
            lost.push(gres);
        }
    }
    lost
}

pub(super) fn describe_lost(gres: &Gres<'_>, inventory: &Inventory) -> String {
    let files = gres.files.join(",");
    format!("no device has {files}{}", missing_devices(inventory))
}

fn is_name_for_devices(name: &str, all: &[Gres<'_>], inventory: &Inventory) -> bool {
    if all
        .iter()
        .any(|gres| gres.name == name && gres.device.is_some())
    {
        return true;
    }
    // Where no gres has a device, any of them may stand for an accelerator that has no files.
    all.iter().all(|gres| gres.device.is_none())
        && inventory.devices.iter().any(is_slurms_without_files)
}

fn is_slurms_without_files(device: &Device) -> bool {
    !device.is_nic()
        && !device.is_set_aside()
        && device.nodes.is_empty()
        && device.policy.owner == Owner::Slurm
}

/// ` (missing: gpu0-3)`, or nothing if no device is missing.
fn missing_devices(inventory: &Inventory) -> String {
    let missing = inventory
        .devices
        .iter()
        .filter(|device| device.health().state == HealthState::Missing);
    let names = text::folded(missing.map(|device| device.name.as_str()));
    if names.is_empty() {
        return String::new();
    }
    format!(" (missing: {names})")
}

/// The accelerators in gres.conf that are not Slurm's to give.
fn other_owners(inventory: &Inventory, node: &SlurmNode) -> Vec<String> {
    let occupancy = Occupancy::from_inventory(inventory);
    let mut remarks = Vec::new();
    for device in node.accelerators(inventory) {
        if let Some(remark) = why_not_slurms(device, &occupancy) {
            remarks.push((remark, device.name.as_str()));
        }
    }
    fold(remarks)
}

/// Every user can read a drain's reason, so this names no holder.
fn why_not_slurms(device: &Device, occupancy: &Occupancy) -> Option<String> {
    let owner = device.configured_owner();
    if owner != Owner::Slurm {
        return Some(format!("in gres.conf, but the owner is {owner}"));
    }

    let obstacles = occupancy.obstacles(device, Owner::Slurm);
    let remark = match obstacles.first()?.owner() {
        Some(former) => format!("still in use under the last owner, {former}"),
        None => "withheld, because the state of the agent cannot be read; see devagent doctor"
            .to_owned(),
    };
    Some(remark)
}

/// Turns remarks, each with a device's name, into lines such as `gpu0-3 cordoned: fans`.
fn fold(remarks: Vec<(String, &str)>) -> Vec<String> {
    let lines = text::by_remark(remarks.into_iter());
    lines
        .into_iter()
        .map(|(names, remark)| format!("{names} {remark}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use devagent_catalog::{
        Doubt, Fabric, FaultCode, Health, Holder, HolderKind, LostLink, Remedy, UnmetExpectation,
    };

    use super::*;
    use crate::slurm::host::Host;
    use crate::slurm::testing::Bench;

    const NONE: [&str; 0] = [];

    fn faults(bench: &Bench, rules: &[(&str, bool)]) -> Vec<String> {
        let mut policy = SlurmPolicy::default();
        for &(selector, required) in rules {
            policy.requirements.push(Requirement {
                selector: selector.to_owned(),
                required,
            });
        }
        all(&bench.inventory, &bench.node(), &policy, &Variables::new())
    }

    fn set_state(bench: &mut Bench, name: &str, state: HealthState) {
        bench
            .device(name)
            .set_health(Health::new(state, "fans", "a repair"));
    }

    #[test]
    fn a_listed_device_counts_unless_its_health_is_merely_unknown() {
        let mut bench = Bench::gpus();
        set_state(&mut bench, "gpu7", HealthState::Unknown);
        assert_eq!(faults(&bench, &[]), NONE);

        for name in ["gpu0", "gpu1", "gpu2"] {
            set_state(&mut bench, name, HealthState::Unhealthy);
        }
        set_state(&mut bench, "gpu5", HealthState::Cordoned);
        assert_eq!(
            faults(&bench, &[]),
            ["gpu0-2 unhealthy: fans", "gpu5 cordoned: fans"]
        );
    }

    #[test]
    fn an_unlisted_device_counts_only_if_the_last_rule_for_it_requires_it() {
        let mut bench = Bench::gpus();
        set_state(&mut bench, "mlx5_0", HealthState::Unhealthy);
        assert_eq!(faults(&bench, &[]), NONE);
        assert_eq!(
            faults(&bench, &[("rdma", true)]),
            ["mlx5_0 unhealthy: fans"]
        );
        assert_eq!(faults(&bench, &[("rdma", true), ("mlx5_0", false)]), NONE);
    }

    /// Takes a link down that was up until now.
    fn lose_link(bench: &mut Bench, name: &str) {
        let since = Some(bench.host.now().time);
        bench.break_device(name, FaultCode::LinkDown, Remedy::Inspect);
        let nic = bench.device(name).nic.as_mut().unwrap();
        nic.lost_link = Some(LostLink {
            rate_gbps: nic.rate_gbps(),
            since,
        });
        nic.ports[0].active = Some(false);
    }

    #[test]
    fn a_link_that_stays_down_counts_unless_a_rule_says_otherwise() {
        let mut bench = Bench::gpus();
        lose_link(&mut bench, "mlx5_0");
        bench.host.wait(29);
        assert_eq!(faults(&bench, &[]), NONE);

        bench.host.wait(16);
        assert_eq!(faults(&bench, &[]), ["mlx5_0 unhealthy: it broke"]);
        assert_eq!(faults(&bench, &[("rdma", false)]), NONE);

        for name in [
            "mlx5_1", "mlx5_2", "mlx5_3", "mlx5_4", "mlx5_5", "mlx5_6", "mlx5_7",
        ] {
            lose_link(&mut bench, name);
        }
        bench.host.wait(45);
        assert_eq!(faults(&bench, &[]), ["mlx5_0-7 unhealthy: it broke"]);
    }

    #[test]
    fn a_link_that_no_job_is_granted_does_not_count() {
        let mut bench = Bench::gpus();
        bench.device("mlx5_0").policy.owner = Owner::None;
        bench.device("mlx5_1").nic.as_mut().unwrap().fabric = Some(Fabric::Roce);
        // A slow port of the same model as the others would be a degraded one of them.
        bench.device("mlx5_2").pci_id = None;
        bench.device("mlx5_2").nic.as_mut().unwrap().ports[0].rate_gbps = Some(100.0);
        for name in ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"] {
            lose_link(&mut bench, name);
        }
        bench.device("mlx5_3").nic.as_mut().unwrap().lost_link = None;

        bench.host.wait(600);
        assert_eq!(faults(&bench, &[]), NONE);
    }

    #[test]
    fn what_the_config_expects_or_requires_must_be_there() {
        let mut bench = Bench::gpus();
        let unmet = UnmetExpectation::new("gpu".to_owned(), "8 of 9 GPUs".to_owned(), false);
        bench.inventory.node.unmet.push(unmet);
        assert_eq!(
            faults(&bench, &[("npu", true), ("amd", false)]),
            ["8 of 9 GPUs", "no device matches the required npu"]
        );
    }

    #[test]
    fn a_gres_without_a_device_is_lost_unless_it_is_something_else() {
        let bench = Bench::new(
            "h100",
            "Name=gpu File=/dev/nvidia[0-8]\nName=disk File=/dev/sdb",
        );
        assert_eq!(faults(&bench, &[]), ["no device has /dev/nvidia8"]);

        bench.host.facts().absent.push("/dev/sdb".to_owned());
        assert_eq!(
            faults(&bench, &[]),
            ["no device has /dev/nvidia8", "no device has /dev/sdb"]
        );
    }

    #[test]
    fn a_listed_device_of_another_owner_is_contested() {
        let mut bench = Bench::new("h100", "Name=gpu File=/dev/nvidia[0-3]");
        bench.device("gpu7").policy.owner = Owner::Local;
        assert!(!has_contest(&bench.inventory, &bench.node()));

        bench.device("gpu2").policy.owner = Owner::Local;
        assert!(has_contest(&bench.inventory, &bench.node()));
        assert_eq!(
            faults(&bench, &[]),
            ["gpu2 in gres.conf, but the owner is local"]
        );
    }

    #[test]
    fn a_device_that_is_given_back_is_contested_while_it_has_a_holder() {
        let mut bench = Bench::gpus();
        let mut occupancy = Occupancy::default();
        occupancy.add_holder(
            &bench.device("gpu0").id,
            Holder::new(HolderKind::Job, "7".into()),
        );
        occupancy.add_holder(
            &bench.device("gpu2").id,
            Holder::new(HolderKind::Lease, "1f".into()),
        );
        occupancy.join(&mut bench.inventory);

        assert!(has_contest(&bench.inventory, &bench.node()));
        assert_eq!(
            faults(&bench, &[]),
            ["gpu2 still in use under the last owner, local"]
        );
    }

    #[test]
    fn unreadable_state_is_a_fault_but_no_contest() {
        let mut bench = Bench::gpus();
        let mut occupancy = Occupancy::default();
        occupancy.add_doubt(
            &bench.device("gpu2").id,
            Doubt {
                owner: None,
                reason: "damage".to_owned(),
            },
        );
        occupancy.join(&mut bench.inventory);

        assert!(!has_contest(&bench.inventory, &bench.node()));
        assert!(faults(&bench, &[])[0].starts_with("gpu2 withheld, because"));
    }
}
