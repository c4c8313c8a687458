//! Puts a comparison together from the nodes' groups, differences, faults and warnings.

use itertools::Itertools;

use crate::fleet::comparison::{Comparison, Fault, FaultState, Group, NodeWarning};
use crate::fleet::design::{Design, designs};
use crate::fleet::differences::differences;
use crate::fleet::report::{DeviceReport, Report};
use crate::fleet::stragglers::stragglers;
use crate::fleet::versions::{Rollout, VersionGroup};
use crate::model::health::HealthState;
use crate::text;

pub fn compare(reports: &[Report]) -> Comparison {
    let mut comparison = Comparison::default();

    for design in designs(reports) {
        let batches = design.batches();
        let rollout = Rollout::of(&batches);
        comparison
            .groups
            .push(group(&design, rollout.groups(&batches)));
        comparison
            .differences
            .extend(differences(&design, &batches, &rollout));
    }
    comparison.stragglers = stragglers(reports);
    comparison
        .differences
        .sort_by(|a, b| text::natural(&a.node, &b.node));

    for report in reports
        .iter()
        .sorted_by(|a, b| text::natural(a.name(), b.name()))
    {
        comparison.faults.extend(faults(report));
        comparison.warnings.extend(warnings(report));
    }

    comparison
}

fn group(design: &Design<'_>, versions: Vec<VersionGroup>) -> Group {
    let nodes = design
        .nodes
        .iter()
        .map(|report| report.name().to_owned())
        .sorted_by(|a, b| text::natural(a, b))
        .collect();

    Group {
        summary: summary(design),
        product: design.product.map(str::to_owned),
        nodes,
        versions,
    }
}

/// How many cards of each type the design has, with the NICs last.
fn summary(design: &Design<'_>) -> String {
    let mut parts = Vec::new();
    for card_type in design
        .cards
        .types()
        .sorted_by_key(|card_type| card_type.is_nic())
    {
        let count = design.cards.count(card_type);
        parts.push(format!("{count} {}", card_type.label(&design.nodes)));
    }

    if parts.is_empty() {
        return "no devices".to_owned();
    }
    parts.join(", ")
}

fn faults(report: &Report) -> Vec<Fault> {
    let mut faults = Vec::new();
    for device in report.devices.iter().filter(|device| device.is_faulty()) {
        faults.extend(faults_of_device(report.name(), device));
    }
    for unmet in &report.unmet {
        let reason = Some(unmet.message.clone());
        faults.push(Fault::new(
            report.name(),
            &unmet.selector,
            FaultState::Unmet,
            reason,
        ));
    }
    faults
}

/// Each of the device's faults, and then its state if none of those explains it, as with a cordon.
fn faults_of_device(node: &str, device: &DeviceReport) -> Vec<Fault> {
    let mut faults = Vec::new();
    for fault in &device.faults {
        let state = FaultState::Health(HealthState::of_fault(&fault.code));
        faults.push(Fault {
            code: Some(fault.code.clone()),
            remedy: Some(fault.remedy),
            ..Fault::new(node, &device.name, state, fault.reason.clone())
        });
    }

    let state = FaultState::Health(device.state);
    if faults.iter().all(|fault| fault.state != state) {
        faults.push(Fault::new(node, &device.name, state, device.reason.clone()));
    }
    faults
}

fn warnings(report: &Report) -> Vec<NodeWarning> {
    let mut warnings = Vec::new();
    for device in &report.devices {
        for warning in &device.warnings {
            warnings.push(NodeWarning {
                node: report.name().to_owned(),
                device: device.name.clone(),
                code: warning.code,
                message: warning.message.clone(),
            });
        }
    }
    warnings
}
