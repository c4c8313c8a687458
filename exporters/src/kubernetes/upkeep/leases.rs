//! Counts a cluster's repairs by Leases in the agent's namespace, where only one can have a name.
//!
//! A node in repair holds `devagent-repair-N`, where N is at most `repair.max_nodes`. None expires,
//! since a node that is silent may still be rebooting.

use devagent_catalog::text;
use itertools::Itertools;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};

/// Its value is `TURN` or `FAILURE`.
const LABEL: &str = "devagent.io/repair";
const TURN: &str = "turn";
const FAILURE: &str = "failure";

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_nodes: u16,
    /// `None` for a repair that a person has asked for.
    pub max_failures: Option<u16>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Go,
    /// The turn of this name is free.
    Take(String),
    Wait(String),
    /// Too many repairs have failed.
    Stop(String),
}

#[derive(Default)]
struct Count {
    turns: Vec<Lease>,
    failures: Vec<Lease>,
}

impl Count {
    fn why_stopped(&self, limits: Limits) -> Option<String> {
        let failed = self.failures.iter().map(holder).unique().count();
        if failed < usize::from(limits.max_failures?) {
            return None;
        }
        Some(format!(
            "repairs have failed on {}, so all have stopped until `devagent repair --resume`",
            holders(&self.failures)
        ))
    }

    fn decide(&self, node: &str, limits: Limits) -> Decision {
        if self.turns.iter().any(|turn| holder(turn) == node) {
            return Decision::Go;
        }
        if let Some(reason) = self.why_stopped(limits) {
            return Decision::Stop(reason);
        }

        let max_nodes = limits.max_nodes;
        if self.turns.len() < usize::from(max_nodes) {
            for number in 1..=max_nodes {
                let name = format!("devagent-repair-{number}");
                if self.turns.iter().all(|turn| turn.name_any() != name) {
                    return Decision::Take(name);
                }
            }
        }
        let nodes = holders(&self.turns);
        Decision::Wait(format!(
            "repair.max_nodes is {max_nodes}, and it is the turn of {nodes}"
        ))
    }
}

fn holder(lease: &Lease) -> &str {
    match &lease.spec {
        Some(spec) => spec.holder_identity.as_deref().unwrap_or_default(),
        None => "",
    }
}

fn holders(leases: &[Lease]) -> String {
    text::printable(&text::folded(leases.iter().map(holder).unique()))
}

fn new_lease(kind: &str, node: &str) -> Lease {
    let mut lease = Lease::default();
    lease.labels_mut().insert(LABEL.to_owned(), kind.to_owned());
    lease.spec = Some(LeaseSpec {
        holder_identity: Some(node.to_owned()),
        acquire_time: Some(MicroTime(Timestamp::now())),
        ..LeaseSpec::default()
    });
    lease
}

/// The Leases, as one node sees them.
pub(super) struct Leases<'a> {
    api: Api<Lease>,
    node: &'a str,
}

impl<'a> Leases<'a> {
    pub async fn new(server: &'a ApiServer) -> Result<Self, ApiError> {
        Ok(Self {
            api: Api::default_namespaced(server.client().await?),
            node: &server.node_name,
        })
    }

    async fn count(&self) -> Result<Count, ApiError> {
        let mut count = Count::default();
        for lease in list(&self.api).await? {
            if lease.labels().get(LABEL).is_some_and(|it| it == FAILURE) {
                count.failures.push(lease);
            } else {
                count.turns.push(lease);
            }
        }
        Ok(count)
    }

    pub async fn decide(&self, limits: Limits) -> Result<Decision, ApiError> {
        Ok(self.count().await?.decide(self.node, limits))
    }

    /// Returns why the node has to wait after all. The turn goes with the Node, if a cloud replaces
    /// that.
    pub async fn take(
        &self,
        name: &str,
        node: &Node,
        limits: Limits,
    ) -> Result<Option<String>, ApiError> {
        let mut turn = new_lease(TURN, self.node);
        turn.metadata.name = Some(name.to_owned());
        turn.owner_references_mut().extend(node.owner_ref(&()));
        let turn = match with_timeout(self.api.create(&PostParams::default(), &turn)).await {
            Ok(stored) => stored,
            Err(ApiError::Conflict(_)) => return Ok(Some(format!("another node has {name}"))),
            Err(error) => return Err(error),
        };

        // Another node may have had the turn and failed since the first look.
        let reason = self.count().await?.why_stopped(limits);
        if reason.is_some() {
            delete(&self.api, &turn).await?;
        }
        Ok(reason)
    }

    pub async fn end_turn(&self) -> Result<(), ApiError> {
        for turn in self.count().await?.turns {
            if holder(&turn) == self.node {
                delete(&self.api, &turn).await?;
            }
        }
        Ok(())
    }

    /// A failure outlives its Node. The server names it, since a Node's name may be too long.
    pub async fn count_failure(&self) -> Result<(), ApiError> {
        let failures = self.count().await?.failures;
        if failures.iter().any(|failure| holder(failure) == self.node) {
            return Ok(());
        }
        let mut failure = new_lease(FAILURE, self.node);
        failure.metadata.generate_name = Some("devagent-failed-".to_owned());
        with_timeout(self.api.create(&PostParams::default(), &failure)).await?;
        Ok(())
    }

    pub async fn forget_failures(&self) -> Result<(), ApiError> {
        for failure in self.count().await?.failures {
            delete(&self.api, &failure).await?;
        }
        Ok(())
    }
}

async fn list(api: &Api<Lease>) -> Result<Vec<Lease>, ApiError> {
    let parameters = ListParams::default().labels(LABEL);
    Ok(with_timeout(api.list(&parameters)).await?.items)
}

/// Leaves alone a newer Lease of the same name.
async fn delete(api: &Api<Lease>, lease: &Lease) -> Result<(), ApiError> {
    let parameters = DeleteParams::default().preconditions(Preconditions {
        uid: lease.uid(),
        resource_version: None,
    });
    let deletion = async {
        match api.delete(&lease.name_any(), &parameters).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            outcome => outcome.map(drop),
        }
    };
    with_timeout(deletion).await
}

/// Removes the turns and the failures of the nodes that `is_cleaned` picks, in every namespace.
pub(crate) async fn remove_leases(
    client: Client,
    is_cleaned: impl Fn(&str) -> bool,
) -> Result<(), ApiError> {
    for lease in list(&Api::all(client.clone())).await? {
        if is_cleaned(holder(&lease)) {
            let namespace = lease.namespace().unwrap_or_default();
            delete(&Api::namespaced(client.clone(), &namespace), &lease).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decide(turns: &[(u8, &str)], failed: &[&str], max_nodes: u16) -> Decision {
        let mut count = Count::default();
        for (number, node) in turns {
            let mut turn = new_lease(TURN, node);
            turn.metadata.name = Some(format!("devagent-repair-{number}"));
            count.turns.push(turn);
        }
        count.failures = failed.iter().map(|it| new_lease(FAILURE, it)).collect();
        let limits = Limits {
            max_nodes,
            max_failures: Some(2),
        };
        count.decide("n1", limits)
    }

    #[test]
    fn a_turn_is_the_lowest_free_name_while_few_enough_nodes_have_one() {
        let take = |number| Decision::Take(format!("devagent-repair-{number}"));
        assert_eq!(decide(&[], &[], 1), take(1));
        assert_eq!(decide(&[(1, "n2"), (3, "n3")], &[], 3), take(2));

        let wait = "repair.max_nodes is 1, and it is the turn of n2".to_owned();
        assert_eq!(decide(&[(4, "n2")], &[], 1), Decision::Wait(wait));
    }

    #[test]
    fn failures_count_once_a_node_and_stop_no_repair_that_has_begun() {
        assert!(matches!(decide(&[], &["n2", "n2"], 1), Decision::Take(_)));
        assert!(matches!(decide(&[], &["n2", "n3"], 1), Decision::Stop(_)));
        assert_eq!(decide(&[(1, "n1")], &["n2", "n3"], 1), Decision::Go);
    }
}
