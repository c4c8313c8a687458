//! Serves a request term by term.

use itertools::Itertools;

use crate::model::device::DeviceId;
use crate::model::family::Tenancy;
use crate::model::held::Held;
use crate::model::inventory::Inventory;
use crate::place::attempt::{Attempt, Index, NodeState, Taken};
use crate::place::offer::Offer;
use crate::place::outcome::{Outlook, Placement, PlacementOptions, Refusal};
use crate::place::rule::broken_rule;
use crate::place::shortage::Shortage;
use crate::select::request::{Count, Request, Term};

/// Chooses devices. `offers` has one entry for each of the inventory's devices.
pub fn place<'a>(
    inventory: &'a Inventory,
    offers: &[Offer],
    request: &Request,
    wish: PlacementOptions<'_>,
) -> Result<Placement<'a>, Refusal> {
    place_or_refuse(offers, |offers, node_state| {
        Attempt::run(inventory, offers, request, wish, node_state)
    })
}

/// Makes an attempt with the offers as they are. If that fails, a second attempt with everything
/// free and healthy shows whether the refusal is for now or for good.
pub(super) fn place_or_refuse<T>(
    offers: &[Offer],
    attempt: impl Fn(&[Offer], NodeState) -> Result<T, FailedAttempt>,
) -> Result<T, Refusal> {
    let actual = match attempt(offers, NodeState::Actual) {
        Ok(placed) => return Ok(placed),
        Err(failure) => failure,
    };

    let ideal_offers = offers.iter().map(Offer::ideal).collect_vec();
    match attempt(&ideal_offers, NodeState::Ideal) {
        Ok(_) => Err(Refusal {
            why: actual.why,
            outlook: Outlook::NotNow {
                wanted: actual.wanted,
            },
            term_index: actual.term_index,
        }),
        Err(ideal) => Err(Refusal {
            why: ideal.why,
            outlook: Outlook::Never,
            term_index: ideal.term_index,
        }),
    }
}

/// Why one attempt at a request failed.
pub(super) struct FailedAttempt {
    pub(super) why: String,
    /// The devices that the request could use.
    pub(super) wanted: Vec<DeviceId>,
    /// The position of the term that failed. `None` if the terms fail only together.
    pub(super) term_index: Option<usize>,
}

/// A term, with whether it is served as a term for NICs.
struct Step<'r> {
    term: &'r Term,
    is_for_nics: bool,
}

/// The order in which terms are served. The term with the least choice goes first, so that no other
/// takes what only it can use. Compared field by field.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ServingOrder {
    is_unnamed: bool,
    is_for_nics: bool,
    wants_all: bool,
    wants_units: bool,
    candidates: usize,
}

impl<'a, 'w> Attempt<'a, 'w> {
    pub(super) fn run(
        inventory: &'a Inventory,
        offers: &'w [Offer],
        request: &Request,
        wish: PlacementOptions<'w>,
        node_state: NodeState,
    ) -> Result<Placement<'a>, FailedAttempt> {
        let mut attempt = Self {
            inventory,
            offers,
            wish,
            node_state,
            taken: Vec::new(),
            reasons: Vec::new(),
            warnings: Vec::new(),
        };

        let steps = attempt.steps(request);
        let nic_terms = steps
            .iter()
            .filter(|step| step.is_for_nics)
            .map(|step| step.term)
            .collect_vec();
        for step in &steps {
            match attempt.serve(step, &nic_terms) {
                Ok(reason) => attempt.reasons.push(reason),
                Err(shortage) => return Err(attempt.failure(request, step.term, &shortage)),
            }
        }
        attempt.finish(request)
    }

    /// The request's terms, in the order in which they are served.
    fn steps<'r>(&self, request: &'r Request) -> Vec<Step<'r>> {
        let mut steps = Vec::new();
        for term in &request.terms {
            steps.push(Step {
                term,
                is_for_nics: self.is_for_nics(term),
            });
        }

        steps.sort_by_cached_key(|step| ServingOrder {
            is_unnamed: !step.term.selector.is_named(),
            is_for_nics: step.is_for_nics,
            wants_all: step.term.count == Count::All,
            wants_units: step.term.selector.wants_units(),
            candidates: self.in_scope(step.term).len(),
        });
        steps
    }

    fn is_for_nics(&self, term: &Term) -> bool {
        if term.selector.is_everything() {
            return false;
        }
        self.in_scope(term)
            .first()
            .is_some_and(|&index| self.device(index).is_nic())
    }

    /// Takes the devices for one term, and returns the reason for that choice.
    fn serve(&mut self, step: &Step<'_>, nic_terms: &[&Term]) -> Result<String, Shortage> {
        let term = step.term;
        let mut candidates = self.in_scope(term);
        candidates.retain(|index| !self.taken_indices().contains(index));
        if candidates.is_empty() {
            return Err(Shortage::NoneMatches(self.why_none(term)));
        }
        if self.wish.shared {
            self.check_shareable(&candidates)?;
        }

        let Count::Exactly(count) = term.count else {
            return self.take_all(term, &candidates);
        };
        if term.selector.is_named() {
            self.take_named(&candidates, count as usize)
        } else if term.selector.wants_units() {
            self.take_units(&candidates, count, nic_terms)
        } else if step.is_for_nics {
            self.take_nics(&candidates, count as usize)
        } else {
            self.take_devices(&candidates, count as usize, nic_terms)
        }
    }

    fn check_shareable(&self, candidates: &[Index]) -> Result<(), Shortage> {
        for &index in candidates {
            let device = self.device(index);
            if let Tenancy::Single(why) = device.tenancy() {
                return Err(Shortage::Unshareable {
                    kind: device.kind,
                    why,
                });
            }
        }
        Ok(())
    }

    fn take_named(&mut self, candidates: &[Index], count: usize) -> Result<String, Shortage> {
        let are_wholly_in_scope = candidates
            .iter()
            .all(|&index| self.is_wholly_in_scope(index));
        if candidates.len() < count || !are_wholly_in_scope {
            return Err(Shortage::PartlyInScope);
        }
        if !candidates.iter().all(|&index| self.is_free(index)) {
            return Err(Shortage::NotFree);
        }

        self.take_whole(candidates);
        Ok("as named".to_owned())
    }

    fn take_all(&mut self, term: &Term, candidates: &[Index]) -> Result<String, Shortage> {
        self.check_fabric(candidates, 1)?;
        let usable = self.usable_among(candidates);

        let vendors = usable
            .iter()
            .filter_map(|&index| self.device(index).vendor)
            .unique()
            .collect_vec();
        if vendors.len() > 1 && !term.selector.is_everything() {
            let example = format!("{}:{}:all", self.device(usable[0]).kind, vendors[0]);
            return Err(Shortage::MixedVendors { vendors, example });
        }

        let free = usable
            .iter()
            .map(|&index| &self.offers[index])
            .filter(|offer| offer.available() == offer.scope)
            .count();
        if usable.is_empty() || free < usable.len() {
            return Err(Shortage::NotAllFree {
                free,
                usable: usable.len(),
            });
        }

        for index in usable {
            let units = if self.is_wholly_in_scope(index) && !term.selector.wants_units() {
                None
            } else {
                Some(self.offers[index].scope.indices())
            };
            self.taken.push(Taken { index, units });
        }
        Ok("every usable one".to_owned())
    }

    fn failure(&self, request: &Request, term: &Term, shortage: &Shortage) -> FailedAttempt {
        let why = match self.why_passed_over(term) {
            Some(passed_over) => format!("{term}: {shortage}; {passed_over}"),
            None => format!("{term}: {shortage}"),
        };
        FailedAttempt {
            why,
            wanted: self.wanted(request, term),
            term_index: request.terms.iter().position(|other| other == term),
        }
    }

    /// The devices that a waiting request must keep from others.
    ///
    /// If it kept only those of the term that failed, the other terms' devices would be gone by the
    /// time that these are free. Devices that any number of holders share never run short, so they
    /// count only for the term that failed.
    fn wanted(&self, request: &Request, failed: &Term) -> Vec<DeviceId> {
        let mut indices = request
            .terms
            .iter()
            .flat_map(|term| self.in_scope(term))
            .filter(|&index| self.device(index).tenancy() != Tenancy::Shared)
            .collect_vec();
        indices.extend(self.in_scope(failed));
        indices.sort_unstable();
        indices.dedup();

        indices
            .into_iter()
            .map(|index| self.device(index).id.clone())
            .collect()
    }

    /// Checks the devices of all terms together against the grouping rules.
    fn finish(mut self, request: &Request) -> Result<Placement<'a>, FailedAttempt> {
        self.taken.sort_by_key(|taken| taken.index);
        let mut held = Vec::new();
        for Taken { index, units } in self.taken {
            held.push(Held {
                device: &self.inventory.devices[index],
                units,
            });
        }

        if let Some(why) = broken_rule(&held) {
            // `all` asks for whatever is there, so with it a broken rule is only a warning.
            if request.terms.iter().all(|term| term.count != Count::All) {
                return Err(FailedAttempt {
                    why,
                    wanted: held.iter().map(|held| held.device.id.clone()).collect(),
                    term_index: None,
                });
            }
            self.warnings.insert(0, why);
        }

        Ok(Placement {
            held,
            reason: self.reasons.iter().unique().join("; "),
            warnings: self.warnings,
        })
    }
}
