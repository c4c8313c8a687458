//! Which leases a request competes with.

use std::collections::HashMap;

use devagent_catalog::DeviceId;

use crate::leases::ledger::lease::{HeldDevices, Lease, is_slurms};
use crate::leases::ledger::request::RequestContext;
use crate::leases::ledger::table::{Claim, LeaseTable, Numbers};
use crate::protocol::leases::BatchJob;

/// The leases that make one claim.
pub(super) type Competitor<'a> = (&'a Claim, &'a Numbers);

/// How the children of one lease stand to a request.
#[derive(Clone, Copy)]
enum Relation<'a> {
    Siblings,
    /// They run under another job's unbound lease, which does not compete itself.
    Cousins,
    /// They were granted beside this ancestor of the request. It is a job's unbound lease, which kept nobody away.
    Beside(&'a Lease),
}

impl RequestContext<'_> {
    /// Whether a lease was taken in another job than the caller's with no process, and so does not stand in its way.
    pub(super) fn is_other_job(&self, job: Option<&BatchJob>) -> bool {
        job.is_some() && job != self.caller.job.name()
    }
}

/// `above` is the parent of some leases, and `level` that of others.
fn meets(table: &LeaseTable, context: &RequestContext<'_>, above: Option<&str>, level: Option<&str>) -> bool {
    let mut skipped = table.lineage(above).take_while(|lease| context.is_other_job(lease.only_blocks()));
    above == level || skipped.any(|lease| lease.parent.as_deref() == level)
}

fn relation<'a>(
    table: &'a LeaseTable,
    context: &RequestContext<'_>,
    parent: Option<&Lease>,
    above: Option<&str>,
) -> Option<Relation<'a>> {
    let level = parent.map(|parent| parent.id.as_str());
    if above == level {
        return Some(Relation::Siblings);
    }
    if meets(table, context, above, level) {
        return Some(Relation::Cousins);
    }
    let mut open_ancestors = table.lineage(level).take_while(|lease| lease.only_blocks().is_some());
    let beside = open_ancestors.find(|ancestor| meets(table, context, above, ancestor.parent.as_deref()));
    beside.map(|ancestor| Relation::Beside(ancestor))
}

/// The competitors on each device of a request inside `parent`. A child competes only with its siblings, for as long as
/// its parent keeps all others away.
pub(super) fn of<'a>(
    table: &'a LeaseTable,
    context: &RequestContext<'a>,
    parent: Option<&Lease>,
    counts_siblings: bool,
) -> HashMap<&'a DeviceId, Vec<Competitor<'a>>> {
    let devices = HeldDevices::new(context.inventory);
    let mut competitors = HashMap::<_, Vec<_>>::new();
    for (above, claims) in table.claims_by_parent() {
        // A lease whose parent is in no ledger that is at hand stands on its own.
        let above = above.as_deref().filter(|id| table.get(id).is_some());
        let Some(relation) = relation(table, context, parent, above) else { continue };
        for (claim, leases) in claims {
            let competes = match relation {
                Relation::Siblings => {
                    counts_siblings && !claim.is_joined && !context.is_other_job(claim.taken_in.only_blocks())
                }
                Relation::Cousins => counts_siblings && !context.is_other_job(claim.taken_in.only_blocks()),
                Relation::Beside(ancestor) => {
                    claim.taken_in.only_blocks().is_none()
                        && !(ancestor.sharing.is_shared() && claim.sharing.is_shared())
                }
            };
            if !competes {
                continue;
            }
            let is_outermost = parent.is_none() || matches!(relation, Relation::Beside(_));
            let is_other_slurm_job =
                is_outermost && claim.taken_in.job.is_slurm() && claim.taken_in.job != context.caller.job;
            for device in devices.of(&claim.hold) {
                if !(is_slurms(device) && is_other_slurm_job) {
                    competitors.entry(&device.id).or_default().push((claim, leases));
                }
            }
        }
    }
    competitors
}
