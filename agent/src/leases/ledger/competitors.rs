//! Which leases a request competes with.
//!
//! A child competes only with its siblings, for as long as its parent keeps all others away. A
//! job's unbound lease keeps away only that job's callers, so its children also compete with the
//! leases beside it.

use std::collections::HashMap;

use devagent_catalog::DeviceId;

use crate::leases::ledger::lease::{HeldDevices, Lease, is_owned_by_slurm};
use crate::leases::ledger::request::RequestContext;
use crate::leases::ledger::table::{Claim, LeaseNumbers, LeaseTable};

/// One claim, and the leases that make it.
#[derive(Clone, Copy)]
pub(super) struct Competitor<'a> {
    pub claim: &'a Claim,
    pub leases: &'a LeaseNumbers,
}

/// The competitors on each device that has any.
pub(super) type Competitors<'a> = HashMap<&'a DeviceId, Vec<Competitor<'a>>>;

/// Which of a request's competitors to look for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Search {
    All,
    /// Only those that are not inside the request's parent.
    OutsideParent,
}

/// How the children of one lease are related to a request.
#[derive(Clone, Copy)]
enum Relation<'a> {
    /// They have the same parent as the request.
    Siblings,
    /// They run under another job's unbound lease, which does not compete itself.
    Cousins,
    /// They were granted beside this ancestor of the request. The ancestor is a job's unbound
    /// lease, which did not keep them away.
    Beside(&'a Lease),
}

/// Finds the competitors of a request inside `parent`.
pub(super) fn find<'a>(
    table: &'a LeaseTable,
    context: &RequestContext<'a>,
    parent: Option<&Lease>,
    search: Search,
) -> Competitors<'a> {
    let devices = HeldDevices::new(context.inventory);
    let own_parent = parent.map(|parent| parent.id.as_str());
    let mut competitors = Competitors::new();
    for (their_parent, claims) in table.claims_by_parent() {
        // A lease whose parent is not in this ledger counts as having no parent.
        let their_parent = their_parent.as_deref().filter(|id| table.get(id).is_some());
        let Some(relation) = relation(table, context, their_parent, own_parent) else {
            continue;
        };
        let is_outside_parent = matches!(relation, Relation::Beside(_));
        if search == Search::OutsideParent && !is_outside_parent {
            continue;
        }

        let is_outermost = parent.is_none() || is_outside_parent;
        for (claim, leases) in claims {
            if !competes(context, relation, claim) {
                continue;
            }
            let job = &claim.taken_in.job;
            let is_other_slurm_job = is_outermost && job.is_slurm() && *job != context.caller.job;
            for device in devices.of(&claim.hold) {
                // Slurm itself keeps its jobs apart on the devices that it owns.
                if is_other_slurm_job && is_owned_by_slurm(device) {
                    continue;
                }
                let on_device = competitors.entry(&device.id).or_default();
                on_device.push(Competitor { claim, leases });
            }
        }
    }
    competitors
}

/// How the children of `their_parent` are related to a request inside `own_parent`. `None` if some
/// lease keeps the two apart.
fn relation<'a>(
    table: &'a LeaseTable,
    context: &RequestContext<'_>,
    their_parent: Option<&str>,
    own_parent: Option<&str>,
) -> Option<Relation<'a>> {
    if their_parent == own_parent {
        return Some(Relation::Siblings);
    }
    if count_as_children_of(table, context, their_parent, own_parent) {
        return Some(Relation::Cousins);
    }

    let unbound_ancestors = table
        .lineage(own_parent)
        .take_while(|lease| lease.only_blocks().is_some());
    for ancestor in unbound_ancestors {
        if count_as_children_of(table, context, their_parent, ancestor.parent.as_deref()) {
            return Some(Relation::Beside(ancestor));
        }
    }
    None
}

/// Whether the children of `their_parent` lie directly inside `outer`, once the unbound leases of
/// other jobs are skipped.
fn count_as_children_of(
    table: &LeaseTable,
    context: &RequestContext<'_>,
    their_parent: Option<&str>,
    outer: Option<&str>,
) -> bool {
    if their_parent == outer {
        return true;
    }
    let mut skipped = table
        .lineage(their_parent)
        .take_while(|lease| context.is_other_job(lease.only_blocks()));
    skipped.any(|lease| lease.parent.as_deref() == outer)
}

fn competes(context: &RequestContext<'_>, relation: Relation<'_>, claim: &Claim) -> bool {
    let only_blocks = claim.taken_in.only_blocks();
    match relation {
        Relation::Siblings => !claim.is_joined && !context.is_other_job(only_blocks),
        Relation::Cousins => !context.is_other_job(only_blocks),
        Relation::Beside(ancestor) => {
            let both_share = ancestor.sharing.is_shared() && claim.sharing.is_shared();
            only_blocks.is_none() && !both_share
        }
    }
}
