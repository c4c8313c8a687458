//! Keeps a request within the limits that the caller has inherited.

use devagent_catalog::{Device, Inventory, Request, text};
use devagent_exporters::Format;

use crate::base::failure::{Code, Failure, Result};
use crate::caller::container::vendor_runtime;
use crate::caller::ctest::Groups;
use crate::caller::scope::{Leased, Scope};
use crate::cli::request::requester::Requester;
use crate::protocol::leases::{LEASE_VARIABLE, LeaseRequest};

pub(super) struct Limits {
    pub scope: Scope,
    pub ctest: Option<Groups>,
    /// The lease that the caller runs under.
    parent: Option<String>,
}

impl Limits {
    /// Fails if the caller's variables are ambiguous, or would undo the format that is asked for.
    pub fn find(
        requester: &Requester<'_>,
        request: &LeaseRequest,
        inventory: &Inventory,
    ) -> Result<Self> {
        let variables = requester.variables;
        let parent = variables.get(LEASE_VARIABLE).cloned();
        // The indices that a parent lease has written count only the devices that its holder can
        // open.
        let leased = if parent.is_some() {
            Leased::Hidden
        } else {
            Leased::Busy
        };
        let mut scope = Scope::of(
            requester.global,
            inventory,
            variables,
            requester.user,
            leased,
        );

        scope.require_unambiguous(inventory, |device| is_asked_for(device, request, inventory))?;
        if request.format == Some(Format::Enroot) {
            vendor_runtime::check_for_enroot(inventory, &[], &scope.hidden, variables)?;
        }

        let ctest = scope.keep_to_ctest(inventory, variables, &requester.launcher.ranks);
        if tracing::enabled!(tracing::Level::DEBUG) {
            for limit in scope.explain(inventory, |_| true) {
                tracing::debug!("passed over {}", text::printable(&limit));
            }
        }
        Ok(Self {
            scope,
            ctest,
            parent,
        })
    }

    pub fn add_to(&self, request: &mut LeaseRequest, inventory: &Inventory) {
        let scope = &self.scope;
        // A caller without limits sends no list, so that a device which appears during a wait is in
        // scope too.
        if scope.within.len() < inventory.devices.len() || scope.job.is_some() {
            let ids = scope.within.iter().map(|visible| visible.device.clone());
            request.within = Some(ids.collect());
        }
        for visible in &scope.within {
            if let Some(units) = &visible.units {
                request
                    .within_units
                    .insert(visible.device.clone(), units.clone());
            }
        }

        request.hidden = scope.hidden.clone();
        request.job = scope.job.clone();
        request.parent = self.parent.clone();
    }

    /// If a request can never be granted, adds to its refusal the limits that have taken matching
    /// devices away.
    pub fn explain(
        &self,
        mut failure: Failure,
        request: &LeaseRequest,
        inventory: &Inventory,
    ) -> Failure {
        if failure.code != Code::Never {
            return failure;
        }
        let Ok(parsed) = Request::parse(&request.terms, inventory) else {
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
