//! Counts a cluster's repairs by Leases in the agent's namespace, where only one can have a name.
//!
//! A node in repair holds `devagent-repair-N`, where N is at most `repair.max_nodes`. None expires,
//! since a node that is silent may still be rebooting.

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};

use crate::kubernetes::api_server::{ApiError, ApiServer, with_timeout};
use crate::shared::turns::{Count, Decision, Entry, FAILURE_PREFIX, Limits};

/// Its value is `TURN` or `FAILURE`.
const LABEL: &str = "devagent.io/repair";
const TURN: &str = "turn";
const FAILURE: &str = "failure";

fn holder(lease: &Lease) -> &str {
    match &lease.spec {
        Some(spec) => spec.holder_identity.as_deref().unwrap_or_default(),
        None => "",
    }
}

fn is_failure(lease: &Lease) -> bool {
    lease.labels().get(LABEL).is_some_and(|it| it == FAILURE)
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
            let entry = Entry {
                name: lease.name_any(),
                node: holder(&lease).to_owned(),
            };
            if is_failure(&lease) {
                count.failures.push(entry);
            } else {
                count.turns.push(entry);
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
        for lease in list(&self.api).await? {
            if !is_failure(&lease) && holder(&lease) == self.node {
                delete(&self.api, &lease).await?;
            }
        }
        Ok(())
    }

    /// A failure outlives its Node. The server names it, since a Node's name may be too long.
    pub async fn count_failure(&self) -> Result<(), ApiError> {
        let failures = self.count().await?.failures;
        if failures.iter().any(|failure| failure.node == self.node) {
            return Ok(());
        }
        let mut failure = new_lease(FAILURE, self.node);
        failure.metadata.generate_name = Some(FAILURE_PREFIX.to_owned());
        with_timeout(self.api.create(&PostParams::default(), &failure)).await?;
        Ok(())
    }

    pub async fn forget_failures(&self) -> Result<(), ApiError> {
        for lease in list(&self.api).await? {
            if is_failure(&lease) {
                delete(&self.api, &lease).await?;
            }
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
