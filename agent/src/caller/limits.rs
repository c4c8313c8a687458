//! Keeps a request within the limits that the caller has inherited.

use devagent_catalog::{Device, Inventory, Request, text};
use devagent_exporters::Format;
use itertools::Itertools;

use crate::base::failure::{Code, Failure, Result};
use crate::base::process::Variables;
use crate::caller::container::vendor_runtime;
use crate::caller::ctest::Groups;
use crate::caller::launcher::Ranks;
use crate::caller::scope::Scope;
use crate::protocol::leases::{LEASE_VARIABLE, LeaseRequest};

pub struct Limits {
    pub scope: Scope,
    pub ctest: Option<Groups>,
    /// The lease that the caller runs under.
    parent: Option<String>,
}

impl Limits {
    /// Fails if the caller's variables are ambiguous, or would undo the format that is asked for.
    pub fn new(
        mut scope: Scope,
        request: &LeaseRequest,
        inventory: &Inventory,
        variables: &Variables,
        ranks: &Ranks,
    ) -> Result<Self> {
        scope.require_unambiguous(inventory, |device| is_asked_for(device, request, inventory))?;
        if request.format == Some(Format::Enroot) {
            vendor_runtime::check_for_enroot(inventory, &[], &scope.hidden, variables)?;
        }

        let ctest = scope.keep_to_ctest(inventory, variables, ranks);
        if tracing::enabled!(tracing::Level::DEBUG) {
            for limit in scope.explain(inventory, |_| true) {
                tracing::debug!("passed over {}", text::printable(&limit));
            }
        }
        Ok(Self {
            scope,
            ctest,
            parent: variables.get(LEASE_VARIABLE).cloned(),
        })
    }

    /// The limits that the request has already stay in force too.
    pub fn add_to(&self, request: &mut LeaseRequest, inventory: &Inventory) {
        let scope = &self.scope;
        let mut ids = scope
            .within
            .iter()
            .map(|one| one.device.clone())
            .collect_vec();
        if let Some(given) = &request.within {
            ids.retain(|id| given.contains(id));
        }
        // A caller without limits gets no list, so that a device which appears during a wait is in
        // scope too.
        if ids.len() < inventory.devices.len() || scope.job.is_some() {
            request.within = Some(ids);
        }

        for visible in &scope.within {
            if let Some(units) = &visible.units {
                request
                    .within_units
                    .entry(visible.device.clone())
                    .and_modify(|given| given.retain(|unit| units.contains(unit)))
                    .or_insert_with(|| units.clone());
            }
        }

        request.hidden.extend_from_slice(&scope.hidden);
        if request.job.is_none() {
            request.job.clone_from(&scope.job);
        }
        if request.parent.is_none() {
            request.parent.clone_from(&self.parent);
        }
    }

    /// If a request can never be granted, adds to its refusal the limits that have taken matching
    /// devices away.
    pub fn explain(
        &self,
        mut failure: Failure,
        terms: &[String],
        inventory: &Inventory,
    ) -> Failure {
        if failure.code != Code::Never {
            return failure;
        }
        let Ok(parsed) = Request::parse(terms, inventory) else {
            return failure;
        };

        let unmet_terms = match failure
            .term_index
            .and_then(|index| parsed.terms().get(index))
        {
            Some(term) => std::slice::from_ref(term),
            None => parsed.terms(),
        };
        let limits = self.scope.explain(inventory, |device| {
            unmet_terms.iter().any(|term| term.selector.matches(device))
        });
        for limit in limits {
            failure.message.push_str("; ");
            failure.message.push_str(&limit);
        }
        failure
    }
}

/// A request that cannot be parsed asks for nothing. It gets its own error when it is made.
fn is_asked_for(device: &Device, request: &LeaseRequest, inventory: &Inventory) -> bool {
    let Ok(parsed) = Request::parse(&request.terms, inventory) else {
        return false;
    };
    parsed
        .terms()
        .iter()
        .any(|term| term.selector.matches(device))
}
