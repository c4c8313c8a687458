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

/// The resource for groups of `size` tokens like this one, which is one of the device's.
pub(super) fn name(device: &Device, token: &Token, size: usize) -> String {
    let of_units = if token.unit.is_some() { "core" } else { "" };
    format!("{DOMAIN}/{}{of_units}{INFIX}{size}", device.kind)
}

/// A device that works only in certain sets.
struct Member<'a> {
    device: &'a Device,
    /// For each of its tokens, in the order of its units, whether a pod could get it.
    is_free: Vec<bool>,
}

/// The tokens of each group resource, given those of the other resources.
pub(super) fn resources(
    devices: &[Device],
    other_resources: &BTreeMap<String, Vec<Token>>,
    report: &PodReport,
) -> BTreeMap<String, Vec<Token>> {
    let counted = other_resources
        .values()
        .flatten()
        .filter(|token| has_grouping_rule(&devices[token.device]))
        .collect_vec();
    let Some(first) = counted.first() else {
        return BTreeMap::new();
    };

    let mut members = Vec::new();
    for tokens in counted.chunk_by(|a, b| a.device == b.device) {
        let device = &devices[tokens[0].device];
        let is_free = tokens
            .iter()
            .map(|token| token.is_offered && !is_held(device, token, report))
            .collect();
        members.push(Member { device, is_free });
    }

    let mut resources = BTreeMap::new();
    for (size, free_groups) in count_free_groups(&members) {
        // Any one token is a valid group, and so are all of them, so those need no resource.
        if size == 1 || size == counted.len() {
            continue;
        }

        let resource = name(&devices[first.device], first, size);
        let mut tokens = (0..counted.len() / size)
            .map(|number| Token::new(number.to_string(), first.device))
            .collect_vec();
        offer_tokens(&mut tokens, &resource, free_groups, report);
        resources.insert(resource, tokens);
    }
    resources
}

fn is_held(device: &Device, token: &Token, report: &PodReport) -> bool {
    let mut holds = report.holds.iter().filter(|hold| hold.device == device.id);
    holds.any(|hold| match (&hold.units, token.unit) {
        (Some(units), Some(unit)) => units.contains(&unit),
        _ => true,
    })
}

/// How many groups are free at once, by the number of tokens in a group. A group is consecutive
/// units of one device, or whole devices that work together.
fn count_free_groups(members: &[Member<'_>]) -> BTreeMap<usize, usize> {
    let per_device = members[0].is_free.len();
    let mut counts = BTreeMap::new();

    let free_runs = members
        .iter()
        .flat_map(|member| member.is_free.split(|is_free| !is_free))
        .map(<[bool]>::len)
        .collect_vec();
    for size in 1..per_device {
        counts.insert(size, free_runs.iter().map(|run| run / size).sum());
    }

    let all = members.iter().map(|member| member.device).collect_vec();
    let wholly_free = members
        .iter()
        .filter(|member| !member.is_free.contains(&false))
        .map(|member| member.device)
        .collect_vec();
    for size in grouping::sizes(&all) {
        counts.insert(
            size as usize * per_device,
            grouping::count(&wholly_free, size),
        );
    }
    counts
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
