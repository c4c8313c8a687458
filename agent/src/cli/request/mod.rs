//! What `alloc` and `run` share: the way from a request and the caller's surroundings to a grant.

mod gang;
mod options;
mod requester;
mod warnings;

use devagent_catalog::Inventory;
use devagent_exporters::Format;

use self::gang::Grouping;
pub use self::options::RequestOptions;
pub use self::requester::Requester;
use crate::base::failure::Result;
use crate::base::id::new_id;
use crate::base::process::Variables;
use crate::caller::container::apptainer::ExportSupplement;
use crate::caller::container::vendor_runtime;
use crate::caller::ctest::{Groups, KOKKOS_TYPE};
use crate::caller::limits::Limits;
use crate::caller::scope::{Leased, Scope};
use crate::cli::terminal;
use crate::client::backend::Backend;
use crate::protocol::leases::{Grant, LeaseRequest};

/// A grant, and what it was chosen from.
pub struct Allocation {
    pub grant: Grant,
    pub inventory: Inventory,
    pub ctest: Option<Groups>,
}

impl Allocation {
    /// The grant, with the changes that the caller's own variables call for.
    pub fn grant_under(&self, inherited: &Variables) -> Grant {
        let mut grant = self.grant.clone();
        for (name, value) in vendor_runtime::narrowed(&self.inventory, &grant.devices, inherited) {
            if !grant.unset.contains(name) {
                grant.env.entry(name.to_owned()).or_insert(value);
            }
        }
        if let Some(groups) = &self.ctest {
            grant.env.extend(groups.renumbered(&grant.devices));
            grant.unset.insert(KOKKOS_TYPE.to_owned());
        }
        grant
    }
}

/// Completes `request` with the options, the caller's limits and its gang, and makes the request.
pub fn take(
    backend: &mut Backend,
    requester: &Requester<'_>,
    options: &RequestOptions,
    mut request: LeaseRequest,
) -> Result<Allocation> {
    options.check_for_stray_value(&request.terms)?;
    let inventory = backend.devices_for(&request.terms)?;
    let limits = find_limits(requester, &request, &inventory)?;
    let supplement = find_supplement(backend, requester, &request)?;
    let grouping = Grouping::choose(requester, options, &request, &limits);

    options.add_to(&mut request, &inventory, requester.variables);
    limits.add_to(&mut request, &inventory);
    grouping.add_to(&mut request, requester, &inventory);
    request.token = Some(new_id());

    let timeout = options.queue_timeout(&request);
    let mut grant = backend
        .take(requester.global, &request, timeout, terminal::notify)
        .map_err(|failure| limits.explain(failure, &request.terms, &inventory))?;

    if let (Some(supplement), Some(output)) = (supplement, &mut grant.output) {
        supplement.add_to(output);
    }
    warnings::print(requester, &request, &grouping, &limits.scope, &grant);
    Ok(Allocation {
        grant,
        inventory,
        ctest: limits.ctest,
    })
}

fn find_limits(
    requester: &Requester<'_>,
    request: &LeaseRequest,
    inventory: &Inventory,
) -> Result<Limits> {
    let variables = requester.variables;
    let scope = Scope::of(
        requester.global,
        inventory,
        variables,
        requester.user,
        Leased::under(variables),
    );
    Limits::new(
        scope,
        request,
        inventory,
        variables,
        &requester.launcher.ranks,
    )
}

/// The site's config may refuse a grant in Apptainer's format, so it is read before a lease is
/// taken.
fn find_supplement(
    backend: &Backend,
    requester: &Requester<'_>,
    request: &LeaseRequest,
) -> Result<Option<ExportSupplement>> {
    if request.format != Some(Format::Apptainer) {
        return Ok(None);
    }
    let supplement = ExportSupplement::find(&backend.devices()?, requester.variables)?;
    Ok(Some(supplement))
}
