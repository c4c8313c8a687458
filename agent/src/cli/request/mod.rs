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
use crate::caller::container::apptainer::ExportSupplement;
use crate::caller::ctest::Groups;
use crate::caller::limits::Limits;
use crate::caller::scope::{Leased, Scope};
use crate::cli::terminal;
use crate::client::backend::Backend;
use crate::protocol::leases::{Grant, LEASE_VARIABLE, LeaseRequest};

/// A grant, and what it was chosen from.
pub struct Allocation {
    pub grant: Grant,
    pub inventory: Inventory,
    pub ctest: Option<Groups>,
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
    // The indices that a parent lease has written count only the devices that its holder can open.
    let leased = if variables.contains_key(LEASE_VARIABLE) {
        Leased::Hidden
    } else {
        Leased::Busy
    };
    let scope = Scope::of(
        requester.global,
        inventory,
        variables,
        requester.user,
        leased,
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
