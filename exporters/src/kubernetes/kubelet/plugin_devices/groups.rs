//! Resources such as `devagent.io/neuron-group-4`, which count the groups of devices that are free.
//!
//! The scheduler only counts devices, and may choose a node whose free ones do not work together. A
//! pod that also asks for one such group stays away from that node. The token gives a container
//! nothing. A label could not do this, since a kubelet that restarts ends the pods whose node
//! affinity no longer holds.

use std::collections::BTreeMap;

use devagent_catalog::Device;
use itertools::Itertools;

use crate::kubernetes::kubelet::plugin_devices::token::Token;
use crate::kubernetes::source::PodReport;
use crate::shared::domain::DOMAIN;
use crate::shared::grouping;

const INFIX: &str = "-group-";

pub(super) fn is_resource(resource: &str) -> bool {
    resource
        .split_once('/')
        .is_some_and(|(domain, name)| domain == DOMAIN && name.contains(INFIX))
}

/// The tokens of each group resource, given those of the other resources.
pub(super) fn resources(
    devices: &[Device],
    other_resources: &BTreeMap<String, Vec<Token>>,
    report: &PodReport,
) -> BTreeMap<String, Vec<Token>> {
    let members = other_resources
        .values()
        .flatten()
        .filter(|token| token.unit.is_none() && has_grouping_rule(&devices[token.device]))
        .collect_vec();
    let Some(first) = members.first() else {
        return BTreeMap::new();
    };

    let mut all = Vec::new();
    let mut free = Vec::new();
    for token in &members {
        let device = &devices[token.device];
        all.push(device);
        if token.is_offered && !report.holds.iter().any(|hold| hold.device == device.id) {
            free.push(device);
        }
    }

    let mut resources = BTreeMap::new();
    for size in grouping::sizes(&all) {
        // Any one device is a valid group, and so are all of them, so those need no resource.
        if size == 1 || size as usize == all.len() {
            continue;
        }

        let resource = format!("{DOMAIN}/{}{INFIX}{size}", devices[first.device].kind);
        let mut tokens = (0..all.len() / size as usize)
            .map(|number| Token::new(number.to_string(), first.device))
            .collect_vec();
        offer_tokens(&mut tokens, &resource, grouping::count(&free, size), report);
        resources.insert(resource, tokens);
    }
    resources
}

/// Whether a pod can fail because of which devices of this sort are free.
fn has_grouping_rule(device: &Device) -> bool {
    device.kind.has_units() && device.position().is_some()
}

/// Offers one token for each free group. The scheduler subtracts the tokens that pods hold, so
/// those are offered as well.
fn offer_tokens(tokens: &mut [Token], resource: &str, mut free_groups: usize, report: &PodReport) {
    for token in tokens {
        let is_held = report
            .allocations
            .iter()
            .any(|allocation| allocation.resource == resource && allocation.id == token.id);
        if is_held {
            token.is_offered = true;
        } else if free_groups > 0 {
            token.is_offered = true;
            free_groups -= 1;
        }
    }
}
