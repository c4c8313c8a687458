//! One lease for all the ranks that a launcher is about to start. They are placed as a gang is.

use devagent_catalog::place;
use devagent_catalog::{Inventory, Request};
use itertools::Itertools;

use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::lease::Hold;
use crate::leases::ledger::request::{Decision, Refused};

/// The limit on a plan's ranks times the devices of each. The answer describes every one of them.
pub(super) const MAX_PLAN_HOLDS: usize = 2048;

impl Availability<'_> {
    pub fn place_plan(&self, request: &Request) -> Result<Decision, Refused> {
        let context = self.context;
        let ranks = context.rank_count();
        if ranks == 1 {
            let mut decision = self.place_alone(request)?;
            decision.lease.shares = vec![decision.lease.holds.clone()];
            return Ok(decision);
        }

        self.check_size(request, "plan", MAX_PLAN_HOLDS)?;
        let wish = context.placement_options();
        let placements = self.try_place(request, |offers| {
            place::place_plan(context.inventory, offers, request, wish, ranks)
        })?;

        let mut shares = Vec::new();
        let mut reasons = Vec::new();
        let mut warnings = Vec::new();
        for placement in placements {
            shares.push(placement.held.iter().map(Hold::of).collect());
            reasons.push(placement.reason);
            warnings.extend(placement.warnings);
        }

        let holds = union(&shares, context.inventory);
        let reason = reasons.iter().unique().join("; ");
        let mut lease = context.new_lease(&request.to_string(), self.parent, holds, reason);
        let counts = shares
            .iter()
            .map(|share| Hold::count_accelerators(share, context.inventory));
        lease.accelerators = Some(counts.sum());
        lease.shares = shares;
        Ok(Decision {
            warnings: warnings.into_iter().unique().collect(),
            ..Decision::of(lease)
        })
    }
}

/// One hold for each device of the shares, in the order of the inventory.
fn union(shares: &[Vec<Hold>], inventory: &Inventory) -> Vec<Hold> {
    let all_holds = shares.iter().flatten();
    let by_device = all_holds.into_group_map_by(|hold| &hold.device);

    let mut holds = Vec::new();
    for device in &inventory.devices {
        let Some(parts) = by_device.get(&device.id) else {
            continue;
        };
        let mut hold = parts[0].clone();
        hold.units = union_of_units(parts);
        holds.push(hold);
    }
    holds
}

/// `None` if one of the holds is on the whole device.
fn union_of_units(holds: &[&Hold]) -> Option<Vec<u32>> {
    let mut units = Vec::new();
    for hold in holds {
        units.extend(hold.units.as_ref()?);
    }
    Some(units.into_iter().sorted().dedup().collect())
}
