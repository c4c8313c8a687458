//! The warnings that a user gets with a grant.

use crate::base::process::Variables;
use crate::caller::scope::{Scope, User};
use crate::cli::request::gang::Grouping;
use crate::cli::request::requester::Requester;
use crate::cli::terminal;
use crate::protocol::leases::{Grant, LeaseRequest, Visible};

pub(super) fn print(
    requester: &Requester<'_>,
    request: &LeaseRequest,
    grouping: &Grouping,
    scope: &Scope,
    grant: &Grant,
) {
    // Only the node's first rank prints them, or each would appear once for every rank.
    let is_first_rank = requester
        .launcher
        .ranks
        .local_rank
        .is_none_or(|rank| rank == 0);
    if !is_first_rank || request.count_fits {
        return;
    }

    if grouping.visible == Some(Visible::Job) && request.gang.is_none() && request.ranks.is_none() {
        warn_of_missing_gang(grouping);
    }
    for warning in &grant.warnings {
        terminal::warn(warning);
    }
    // The values that an outer lease has set are meant to be replaced.
    if requester.user == User::Caller && request.parent.is_none() {
        warn_of_replaced_variables(requester.variables, scope, grant);
    }
}

/// Only the ranks of a gang can see each other's devices.
fn warn_of_missing_gang(grouping: &Grouping) {
    if grouping.is_one_by_one {
        terminal::warn("the ranks are granted one by one, so each sees only its own devices");
    } else {
        terminal::warn(
            "the node's number of ranks is unknown, so each sees only its own devices; pass \
             --local-size, or --no-gang if that is right",
        );
    }
}

/// A variable that was obeyed as a limit needs no warning, since the grant only narrows it.
fn warn_of_replaced_variables(inherited: &Variables, scope: &Scope, grant: &Grant) {
    for (name, new) in &grant.env {
        if let Some(old) = inherited.get(name)
            && old != new
            && !scope.obeyed.contains(name)
        {
            terminal::warn(format_args!("{name}={old} is replaced with {new}"));
        }
    }
}
