//! What pods hold: the kubelet's list, and the allocations that are too new to be in it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::kubernetes::api_server::ApiServer;
use crate::kubernetes::kubelet::allocation::PodAllocation;
use crate::kubernetes::kubelet::pod_resources::PodLister;
use crate::kubernetes::source::Source;

/// How long an allocation counts as a pod's while the kubelet does not list that pod.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon the kubelet is asked again while something waits for its list.
const FAST_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The kubelet allocates a pod's resources one by one, in any order. A group's token must outlast
/// the allocation of that group's devices, so the groups on offer are frozen for this long.
const GROUP_FREEZE: Duration = Duration::from_secs(2);

pub(super) struct PodTracker {
    lister: PodLister,
    pending: Vec<PendingAllocation>,
    /// When the last allocation was made. It is cleared once [`GROUP_FREEZE`] has passed.
    groups_frozen_at: Option<Instant>,
    next_poll: Instant,
}

/// An allocation that the kubelet does not list yet.
struct PendingAllocation {
    allocation: PodAllocation,
    made_at: Instant,
}

impl PendingAllocation {
    fn has_timed_out(&self) -> bool {
        self.made_at.elapsed() >= ADMISSION_TIMEOUT
    }
}

impl PodTracker {
    pub fn new(source: &dyn Source, api: Arc<ApiServer>) -> Self {
        Self {
            lister: PodLister::new(source, api),
            pending: Vec::new(),
            groups_frozen_at: None,
            next_poll: Instant::now(),
        }
    }

    /// Whether anything is known of what pods hold.
    pub fn has_list(&self) -> bool {
        self.lister.allocations().is_some()
    }

    /// Whether the kubelet has just listed all of its pods.
    pub fn is_current(&self) -> bool {
        self.lister.is_current()
    }

    pub fn are_groups_frozen(&self) -> bool {
        self.groups_frozen_at.is_some()
    }

    /// The listed and the pending allocations. `None` for as long as there is no list.
    pub fn allocations(&self) -> Option<Vec<PodAllocation>> {
        let mut allocations = self.lister.allocations()?.to_vec();
        for pending in &self.pending {
            allocations.push(pending.allocation.clone());
        }
        Some(allocations)
    }

    pub fn add_pending(&mut self, allocation: PodAllocation) {
        let now = Instant::now();
        self.pending.push(PendingAllocation {
            allocation,
            made_at: now,
        });
        self.groups_frozen_at = Some(now);
        self.poll_soon();
    }

    pub fn next_poll(&self) -> Instant {
        self.next_poll
    }

    pub fn poll_now(&mut self) {
        self.next_poll = Instant::now();
    }

    pub fn poll_soon(&mut self) {
        self.next_poll = self.next_poll.min(Instant::now() + FAST_POLL_INTERVAL);
    }

    /// Asks the kubelet again, and schedules the next poll. Returns whether anything has changed
    /// that the offer or the report depends on.
    pub async fn poll(&mut self, source: &dyn Source) -> bool {
        let old_allocations = self.allocations();
        let was_current = self.is_current();

        self.lister.poll(source).await;
        self.prune_pending();
        let has_thawed = self
            .groups_frozen_at
            .take_if(|time| time.elapsed() > GROUP_FREEZE)
            .is_some();
        self.next_poll = Instant::now() + self.poll_interval();

        has_thawed || old_allocations != self.allocations() || was_current != self.is_current()
    }

    fn prune_pending(&mut self) {
        let listed = self.lister.allocations().unwrap_or_default();
        self.pending.retain(|pending| {
            !listed
                .iter()
                .any(|other| other.is_same_token(&pending.allocation))
        });

        // Only a complete list shows that the pod was never admitted.
        if self.is_current() {
            self.pending.retain(|pending| !pending.has_timed_out());
        }
    }

    fn poll_interval(&self) -> Duration {
        let is_admitting = self.pending.iter().any(|pending| !pending.has_timed_out());
        if is_admitting || self.are_groups_frozen() {
            return FAST_POLL_INTERVAL;
        }
        self.lister.time_to_next_poll()
    }
}
