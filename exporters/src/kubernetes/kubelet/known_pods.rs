//! Tracks what pods hold, from one answer of the kubelet to the next. This module does no I/O.
//!
//! A kubelet answers as soon as it has started, and only then learns of its pods: of the static
//! ones from its files, and of the others from the API server. Until it has, a pod that it does not
//! list may well be running.

use std::time::{Duration, SystemTime};

use crate::kubernetes::kubelet::allocation::PodAllocation;

/// How long a kubelet takes from the first pod that it gets from the API server to the last.
const SYNC_DURATION: Duration = Duration::from_secs(2);
/// How long a new kubelet that lists no scheduled pod is given to learn of one.
const GRACE_PERIOD: Duration = Duration::from_secs(30);
/// The grace period where no earlier list is known. It is short, because nothing can be offered
/// until it ends.
const FIRST_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// One answer of the kubelet.
#[derive(Debug)]
pub struct PodList {
    /// When this kubelet made its socket. The time distinguishes it from the kubelet before.
    pub kubelet: SystemTime,
    /// How long ago the kubelet made its socket.
    pub age: Duration,
    pub allocations: Vec<PodAllocation>,
    /// The kubelet lists a pod that is not static, so it has reached the API server.
    pub has_scheduled_pod: bool,
    /// The API server does not answer the agent, so the kubelet may not have reached it either.
    pub is_cut_off: bool,
}

#[derive(Debug)]
pub struct KnownPods {
    allocations: Option<Vec<PodAllocation>>,
    /// The [`PodList::kubelet`] of the last answer.
    kubelet: Option<SystemTime>,
    state: SyncState,
}

/// How far the kubelet has come in learning of its pods.
#[derive(Clone, Copy, Debug, PartialEq)]
enum SyncState {
    Starting,
    Syncing {
        /// The kubelet's age when it first listed a scheduled pod.
        since_age: Duration,
    },
    Synced,
}

impl KnownPods {
    /// `last` is what an earlier agent knew.
    pub fn new(last: Option<Vec<PodAllocation>>) -> Self {
        Self {
            allocations: last,
            kubelet: None,
            state: SyncState::Starting,
        }
    }

    /// `None` for as long as nothing is known.
    pub fn allocations(&self) -> Option<&[PodAllocation]> {
        self.allocations.as_deref()
    }

    /// Whether the last answer had all the pods that there are.
    pub fn is_complete(&self) -> bool {
        self.state == SyncState::Synced
    }

    /// Whether accepting this list would end holds only because the grace period is over.
    pub(crate) fn would_end_holds_by_timeout(&self, list: &PodList) -> bool {
        let is_synced = self.is_complete() && self.kubelet == Some(list.kubelet);
        let has_holds = self.allocations().is_some_and(|known| !known.is_empty());
        has_holds && !is_synced && !list.has_scheduled_pod && list.age >= GRACE_PERIOD
    }

    /// Records that this node has no kubelet. What is already known stays.
    pub(crate) fn assume_no_kubelet(&mut self) {
        if self.allocations.is_none() {
            self.allocations = Some(Vec::new());
        }
    }

    /// Applies one answer. A list that may be incomplete adds holds, and frees no token.
    pub fn take(&mut self, list: PodList) {
        if self.kubelet != Some(list.kubelet) {
            self.kubelet = Some(list.kubelet);
            self.state = SyncState::Starting;
        }
        self.state = self.state_after(&list);

        if self.is_complete() {
            self.allocations = Some(list.allocations);
        } else if let Some(known) = &mut self.allocations {
            known.retain(|old| !list.allocations.iter().any(|new| new.is_same_token(old)));
            known.extend(list.allocations);
            known.sort();
        }
    }

    fn state_after(&self, list: &PodList) -> SyncState {
        let grace_period = if self.allocations.is_some() {
            GRACE_PERIOD
        } else {
            FIRST_GRACE_PERIOD
        };
        match self.state {
            SyncState::Starting if list.age >= grace_period && !list.is_cut_off => {
                SyncState::Synced
            }
            SyncState::Starting if list.has_scheduled_pod => SyncState::Syncing {
                since_age: list.age,
            },
            SyncState::Syncing { since_age } if list.age.abs_diff(since_age) >= SYNC_DURATION => {
                SyncState::Synced
            }
            unchanged => unchanged,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocation(id: &str) -> PodAllocation {
        PodAllocation {
            pod: format!("default/{id}"),
            resource: "gpu".to_owned(),
            id: id.to_owned(),
            container: String::new(),
        }
    }

    fn allocations(ids: &str) -> Vec<PodAllocation> {
        ids.split_whitespace().map(allocation).collect()
    }

    fn list(kubelet: u64, age: u64, ids: &str) -> PodList {
        PodList {
            kubelet: SystemTime::UNIX_EPOCH + Duration::from_secs(kubelet),
            age: Duration::from_secs(age),
            allocations: allocations(ids),
            has_scheduled_pod: !ids.is_empty(),
            is_cut_off: false,
        }
    }

    #[track_caller]
    fn check(known: &mut KnownPods, list: PodList, expected: &str) {
        known.take(list);
        assert_eq!(known.allocations(), Some(&allocations(expected)[..]));
    }

    #[test]
    fn a_new_kubelet_ends_no_hold_until_it_has_heard_of_its_pods() {
        let mut known = KnownPods::new(None);
        check(&mut known, list(1, 600, "a b c"), "a b c");
        check(&mut known, list(1, 605, "a b"), "a b");
        check(&mut known, list(2, 0, ""), "a b");
        check(&mut known, list(2, 1, "d"), "a b d");
        check(&mut known, list(2, 3, "a d"), "a d");
    }

    #[test]
    fn a_kubelet_with_no_pods_is_believed_in_the_end_unless_the_api_server_is_away() {
        let mut known = KnownPods::new(Some(allocations("a")));
        check(&mut known, list(1, 29, ""), "a");
        assert!(known.would_end_holds_by_timeout(&list(1, 30, "")));
        let cut_off = PodList {
            is_cut_off: true,
            ..list(1, 3600, "")
        };
        check(&mut known, cut_off, "a");
        check(&mut known, list(1, 3605, ""), "");
    }

    #[test]
    fn with_no_earlier_list_nothing_is_known_of_a_new_kubelet() {
        let mut known = KnownPods::new(None);
        known.take(list(1, 0, ""));
        assert_eq!(known.allocations(), None);
        check(&mut known, list(1, 5, ""), "");
    }
}
