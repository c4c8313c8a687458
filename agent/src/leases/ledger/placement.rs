//! Runs a placement on what is on offer, and turns its result into a decision or a refusal.

use devagent_catalog::place::{self, Offer, Outlook, Placement, Refusal};
use devagent_catalog::{DeviceId, Request};
use itertools::Itertools;

use crate::base::failure::{Code, Failure};
use crate::leases::ledger::availability::Availability;
use crate::leases::ledger::job::Job;
use crate::leases::ledger::lease::{Hold, is_owned_by_slurm};
use crate::leases::ledger::request::{Decision, Refused};

impl Availability<'_> {
    /// Places a request for the caller alone, with no regard to its gang.
    pub fn place_alone(&self, request: &Request) -> Result<Decision, Refused> {
        let context = self.context;
        let placement = self.try_place(request, |offers| {
            place::place(
                context.inventory,
                offers,
                request,
                context.placement_options(),
            )
        })?;
        if tracing::enabled!(tracing::Level::DEBUG) {
            self.log_unchosen(request, &placement.held);
        }
        Ok(self.decision(request, placement))
    }

    /// Refuses ranks that would be slow to place and to save, before any of that work is done.
    /// `what` is the noun for them all.
    pub fn check_size(
        &self,
        request: &Request,
        what: &str,
        max_holds: usize,
    ) -> Result<(), Failure> {
        let context = self.context;
        let ranks = context.rank_count() as usize;
        if ranks * context.inventory.devices.len() <= max_holds {
            return Ok(());
        }

        // If not even one rank can be placed, the placement of them all will say why.
        let Ok(share) = place::place(
            context.inventory,
            &self.offers_when_idle(),
            request,
            context.placement_options(),
        ) else {
            return Ok(());
        };
        let per_rank = share.held.len();
        if ranks * per_rank > max_holds {
            return Err(Code::Limit.because(format!(
                "a {what}'s ranks times the devices of each may come to {max_holds}, and {ranks} \
                 ranks ask for {per_rank} each"
            )));
        }
        Ok(())
    }

    /// The decision that grants a placement to the caller.
    pub fn decision(&self, request: &Request, placement: Placement<'_>) -> Decision {
        let holds = placement.held.iter().map(Hold::of).collect();
        let lease =
            self.context
                .new_lease(&request.to_string(), self.parent, holds, placement.reason);
        Decision {
            warnings: placement.warnings,
            ..Decision::of(lease)
        }
    }

    /// Runs `place` on the present offers. If it refuses, this adds what the ledger knows of the
    /// cause.
    pub fn try_place<T>(
        &self,
        request: &Request,
        place: impl Fn(&[Offer]) -> Result<T, Refusal>,
    ) -> Result<T, Refused> {
        if tracing::enabled!(tracing::Level::DEBUG) {
            self.log_passed_over(request);
        }
        let Refusal {
            why,
            outlook,
            term_index,
        } = match place(&self.offers()) {
            Ok(placed) => return Ok(placed),
            Err(refusal) => refusal,
        };

        match outlook {
            Outlook::Never => {
                let mut reasons = vec![why];
                reasons.extend(self.explain_exclusions(request));
                reasons.extend(self.explain_memory_shortfall(request));
                let failure = Code::Never.because(reasons.join("; "));
                Err(Failure {
                    term_index,
                    ..failure
                }
                .into())
            }
            Outlook::NotNow { wanted } => {
                let failure = self.refuse_as_busy(why, &wanted);
                // A request that waits for a repair must not hold up those that can be served.
                let awaits_repair = place(&self.offers_when_idle()).is_err();
                Err(Refused {
                    failure: Failure {
                        term_index,
                        ..failure
                    },
                    audience: self.audience(&wanted),
                    wanted: if awaits_repair { Vec::new() } else { wanted },
                    is_capped: false,
                })
            }
        }
    }

    /// The job from whose later requests a waiter keeps these devices. A device that only the
    /// waiter's own job blocks is free for other jobs.
    fn audience(&self, wanted: &[DeviceId]) -> Job {
        let inventory = self.context.inventory;
        let devices = wanted
            .iter()
            .filter_map(|id| inventory.device(id))
            .collect_vec();

        let job = &self.context.caller.job;
        if job.is_slurm() && devices.iter().any(|device| is_owned_by_slurm(device)) {
            return job.clone();
        }
        for device in devices {
            for competitor in self.competitors_on(device) {
                if let Some(own_job) = competitor.claim.taken_in.only_blocks() {
                    return Job::Named(own_job.clone());
                }
            }
        }
        Job::None
    }
}
