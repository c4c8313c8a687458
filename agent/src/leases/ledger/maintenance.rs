//! An operator's lease on a device that no job can be given, so that it can be tested.

use devagent_catalog::{Held, Owner, Selector};
use itertools::Itertools;

use crate::base::failure::{Code, Failure};
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::lease::Hold;
use crate::leases::ledger::request::{Decision, RequestContext};
use crate::leases::ledger::state::Ledger;

impl Ledger {
    /// Grants one device whatever its health and its owner, if it certainly has no holder. Only the
    /// controller knows whether Slurm can hand a device out, so the operator answers for that.
    pub(super) fn lend_for_maintenance(
        &self,
        context: &RequestContext<'_>,
    ) -> Result<Decision, Failure> {
        let Ok(term) = context.request.terms.iter().exactly_one() else {
            return Err(Code::Usage.because("maintenance takes one device"));
        };
        let device = Selector::one(term, context.inventory)?;
        let owner = device.policy.owner;
        if owner == Owner::Kubernetes && device.policy.dedicated && device.usable() {
            return Err(Code::Never.because("Kubernetes can hand it out; cordon it first"));
        }

        let availability = Availability::new(self, context, None);
        let occupancy = context.occupancy;
        let mut holders = occupancy.holders(&device.id).iter();
        let has_holder = !availability.competitors_on(device).is_empty()
            || holders.any(|holder| holder.pid.is_none_or(context.is_running));
        if has_holder {
            return Err(Code::Busy.because("it has a holder"));
        }
        if let Some(obstacle) = occupancy.obstacles(device, owner).first() {
            return Err(Code::Busy.because(format!("it is {obstacle}")));
        }

        let holds = vec![Hold::of(&Held::whole(device))];
        let reason = "for maintenance".to_owned();
        let lease = context.new_lease(&device.name, None, holds, reason);
        Ok(Decision::of(lease))
    }
}
