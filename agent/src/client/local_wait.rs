//! Waits in the queue with no agent. Only a waiter that nobody holds back looks at the holders. The others sleep until a
//! waiter before them has gone, so that hundreds of them cost next to nothing.

use std::path::Path;
use std::time::{Duration, Instant};

use itertools::Itertools;

use crate::base::failure::{Code, Result};
use crate::client::local::{self, Answer, Local};
use crate::client::other_users::OtherUsers;
use crate::client::presence::{self, HEARTBEAT, Presence, Watch};
use crate::leases::ledger::request::Caller;
use crate::leases::service::LeaseService;
use crate::protocol::leases::LeaseRequest;

const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// For every so many waiters, one that is held back waits one more poll between two scans.
const WAITERS_PER_SCAN: usize = 10;

/// What can end a wait.
struct Standing {
    /// The waiters whose going may let this one in.
    watches: Vec<Watch>,
    /// So may the end of a lease.
    watches_leases: bool,
    /// So may a new device, which it looks for after this many polls.
    polls_between_scans: Option<u32>,
}

/// `None` if a waiter before it has turned out to be gone, so that it must try again.
fn standing(service: &mut LeaseService, folder: &Path, ticket: &str) -> Option<Standing> {
    let ledger = service.ledger();
    let own = ledger.queue.get(ticket)?;
    let twin = ledger.queue.twin_of(own);
    let before = twin.map_or_else(|| ledger.queue.predecessors(own), |twin| vec![twin]);
    let watches_leases = twin.is_none() && !ledger.is_stuck(own);
    let polls = if watches_leases { 1 } else { 1 + ledger.queue.len() / WAITERS_PER_SCAN };
    let polls_between_scans = twin.is_none().then(|| polls.try_into().unwrap_or(u32::MAX));
    let watch = |ticket: &String| Watch::new(folder, ticket).ok_or_else(|| ticket.clone());
    let (watches, absent): (Vec<_>, Vec<_>) = before.into_iter().map(|waiter| watch(&waiter.ticket)).partition_result();
    absent.iter().for_each(|ticket| service.leave_queue(ticket));
    absent.is_empty().then_some(Standing { watches, watches_leases, polls_between_scans })
}

/// Waits in the queue until the request is granted, or until `deadline`.
pub(super) fn wait(
    local: &mut Local,
    request: &LeaseRequest,
    caller: &Caller,
    ticket: &str,
    deadline: Instant,
) -> Result<Answer> {
    let folder = local.folder()?;
    let mut presence = Presence::new(&folder, ticket)?;
    let mut scanned = Instant::now();
    loop {
        if !presence.is_in_place() {
            return Err(Code::Busy.because("this wait has been ended with `devagent release`"));
        }
        presence.beat()?;
        if let Some(answer) = local.new_agent() {
            return Ok(answer);
        }
        let others = OtherUsers::find(&local.machine);
        let others_stamp = others.stamp();
        let ((answer, standing, stamp), mut service) = local.write(|service| {
            // The lock may have been long in coming.
            let answer = presence.beat().and_then(|()| local.grant(service, request, caller, Some(ticket)));
            (answer, standing(service, &folder, ticket), service.store.stamp())
        })?;
        match answer {
            Ok(Answer::Overtaken) if Instant::now() < deadline => {
                local::back_off(1);
                continue;
            }
            Ok(answer) => return Ok(answer),
            Err(failure) if failure.code != Code::Busy || Instant::now() >= deadline => return Err(failure),
            Err(_) => {}
        }
        let Some(standing) = standing else { continue };
        let poll = local.config.health.poll.0;
        let until = standing.polls_between_scans.map_or(deadline, |polls| deadline.min(scanned + poll * polls));
        let start = Instant::now();
        let mut beaten = start;
        let processes = service.published.running_processes();
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            let pause = if standing.watches_leases {
                (start.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
            } else {
                HEARTBEAT
            };
            if presence::sleep(&standing.watches, pause.min(left))
                || local.new_agent().is_some()
                || !presence.is_in_place()
                || presence.is_late()
            {
                break;
            }
            if beaten.elapsed() >= HEARTBEAT {
                presence.beat()?;
                beaten = Instant::now();
            }
            if standing.watches_leases
                && (service.store.stamp() != stamp
                    || others.stamp() != others_stamp
                    || service.has_news()
                    || service.published.running_processes() != processes)
            {
                break;
            }
        }
        if scanned.elapsed() >= poll {
            local.rescan()?;
            scanned = Instant::now();
        }
    }
}
