//! Whether the plugin has the node to itself, or serves one resource beside the DRA driver.

use tokio::sync::watch;

use crate::kubernetes::kubelet::allocation::PodAllocation;

pub(crate) enum Role {
    Alone,
    /// The driver then reports to the agent. Each of the two tells the other what it has given out,
    /// since the kubelet's list comes too late to keep them apart.
    BesideDriver {
        resource: String,
        claims: watch::Receiver<Vec<PodAllocation>>,
        tokens: watch::Sender<Vec<PodAllocation>>,
    },
}

impl Role {
    pub fn serves(&self, name: &str) -> bool {
        match self {
            Self::Alone => true,
            Self::BesideDriver { resource, .. } => resource == name,
        }
    }

    /// Puts the driver's own knowledge of the claims in place of the kubelet's.
    pub fn with_claims(&mut self, mut allocations: Vec<PodAllocation>) -> Vec<PodAllocation> {
        if let Self::BesideDriver { claims, .. } = self {
            allocations.retain(|allocation| !allocation.is_claim());
            allocations.extend_from_slice(&claims.borrow_and_update());
        }
        allocations
    }

    pub async fn claims_changed(&mut self) {
        if let Self::BesideDriver { claims, .. } = self
            && claims.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }
}
