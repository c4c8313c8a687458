//! Where a waiter with no agent stands in the queue, and so what it has to look out for.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::client::local::presence::Peer;
use crate::leases::ledger::lease::Waiter;
use crate::leases::service::LeaseService;

/// A waiter that is held back scans less often in a long queue. Every so many waiters add one
/// `health.poll` to its interval.
const WAITERS_PER_SCAN: usize = 10;

pub(super) struct Place {
    /// The nearest earlier waiters whose leaving may let this one in.
    pub blockers: Vec<Peer>,
    /// Nobody holds it back, so the end of a lease may let it in.
    pub is_first: bool,
    /// A new device may let it in, so it scans after this many times `health.poll`. `None` if an
    /// earlier waiter with the same request would get that device.
    scan_factor: Option<u32>,
}

impl Place {
    /// `None` if the request must be tried again at once, as when an earlier waiter has gone.
    pub fn find(service: &mut LeaseService, folder: &Path, ticket: &str) -> Option<Self> {
        let own = service.ledger().queue.get(ticket)?.clone();
        let blockers = find_blockers(service, folder, &own)?;

        let ledger = service.ledger();
        let has_identical = ledger.queue.previous_identical(&own).is_some();
        if !has_identical && !ledger.is_stuck(&own) {
            return Some(Self {
                blockers,
                is_first: true,
                scan_factor: Some(1),
            });
        }

        let scan_factor =
            u32::try_from(1 + ledger.queue.len() / WAITERS_PER_SCAN).unwrap_or(u32::MAX);
        Some(Self {
            blockers,
            is_first: false,
            scan_factor: if has_identical {
                None
            } else {
                Some(scan_factor)
            },
        })
    }

    pub fn next_scan(&self, last_scan: Instant, interval: Duration) -> Option<Instant> {
        Some(last_scan + interval * self.scan_factor?)
    }
}

/// The nearest earlier waiter with the same request, or else the nearest for each wanted device.
/// If some of these have gone, they are taken out of the queue and the result is `None`.
fn find_blockers(service: &mut LeaseService, folder: &Path, own: &Waiter) -> Option<Vec<Peer>> {
    let queue = &service.ledger().queue;
    let waiters = match queue.previous_identical(own) {
        Some(twin) => vec![twin],
        None => queue.predecessors(own),
    };

    let mut blockers = Vec::new();
    let mut absent = Vec::new();
    for waiter in waiters {
        match Peer::find(folder, &waiter.ticket) {
            Some(peer) => blockers.push(peer),
            None => absent.push(waiter.ticket.clone()),
        }
    }
    if absent.is_empty() {
        return Some(blockers);
    }

    for ticket in &absent {
        service.leave_queue(ticket);
    }
    None
}
