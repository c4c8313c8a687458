//! Waits in the queue with no agent.
//!
//! Only a waiter that nobody holds back polls the holders, by their files' time stamps and their
//! processes. The others sleep until a waiter before them has gone, so that hundreds of them cost
//! next to nothing. Only a try of the request takes the ledger's lock.

use std::time::{Duration, Instant};

use crate::base::failure::{Code, Result};
use crate::client::local::leases::back_off;
use crate::client::local::place::Place;
use crate::client::local::presence::{self, HEARTBEAT, Presence};
use crate::client::local::{Answer, Local};
use crate::client::other_users::{ChangeTime, OtherUsers};
use crate::leases::credentials::Credentials;
use crate::leases::ledger::request::Caller;
use crate::leases::service::LeaseService;
use crate::protocol::leases::LeaseRequest;

/// The first waiter's pause between two polls is a tenth of its wait so far, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Waits in the queue until the request is granted, or until `deadline`.
pub(in crate::client) fn wait(
    local: &mut Local,
    request: &LeaseRequest,
    caller: &Caller,
    deadline: Instant,
) -> Result<Answer> {
    let ticket = Credentials::own().ticket(request);
    let folder = local.folder()?;
    let mut presence = Presence::new(&folder, &ticket)?;
    let mut last_scan = Instant::now();

    loop {
        if presence.is_removed() {
            return Err(Code::Busy.because("this wait has been ended with `devagent release`"));
        }
        presence.send_heartbeat()?;
        if let Some(socket) = local.new_agent() {
            return Ok(Answer::AskAgent(socket));
        }

        // The stamps are taken before the other users' files are read, and before this ledger is
        // unlocked, so that the poll misses no write.
        let others = OtherUsers::find(&local.machine);
        let others_stamp = others.stamp();
        let mut ledger = local.lock_ledger()?;
        // The lock may have been long in coming.
        presence.send_heartbeat()?;
        let answer = local.try_lease(&mut ledger, request, caller, Some(&ticket));
        let place = Place::find(&mut ledger.service, &folder, &ticket);
        ledger.publish_standing();
        let own_stamp = ledger.service.store.stamp();
        let service = ledger.unlock()?;

        let has_time = Instant::now() < deadline;
        match answer {
            Ok(Answer::Overtaken) if has_time => {
                // The grant has cost this waiter its place, so it comes back at the end of the
                // queue.
                presence.wake_followers()?;
                back_off(1);
                continue;
            }
            Err(failure) if failure.code == Code::Busy && has_time => {}
            answer => return answer,
        }
        let Some(place) = place else { continue };

        let scan_interval = local.config.health.poll.0;
        let until = match place.next_scan(last_scan, scan_interval) {
            Some(next_scan) => deadline.min(next_scan),
            None => deadline,
        };
        let running_processes = service.published.running_processes();
        let holders = Holders {
            service,
            own_stamp,
            others,
            others_stamp,
            running_processes,
        };
        wait_for_change(local, &mut presence, &place, holders, until)?;

        if last_scan.elapsed() >= scan_interval {
            local.rescan()?;
            last_scan = Instant::now();
        }
    }
}

/// Returns once another try may have another result, and at the latest at `until`.
fn wait_for_change(
    local: &Local,
    presence: &mut Presence,
    place: &Place,
    mut holders: Holders,
    until: Instant,
) -> Result<()> {
    let start = Instant::now();
    let mut last_heartbeat = start;
    while let Some(left) = until.checked_duration_since(Instant::now()) {
        let pause = if place.is_first {
            (start.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
        } else {
            HEARTBEAT
        };
        if presence::wait_for_departure(&place.blockers, pause.min(left))
            || local.new_agent().is_some()
            || presence.is_removed()
            || presence.is_overdue()
            || (place.is_first && holders.have_changed())
        {
            break;
        }

        if last_heartbeat.elapsed() >= HEARTBEAT {
            presence.send_heartbeat()?;
            last_heartbeat = Instant::now();
        }
    }
    Ok(())
}

/// What the last try saw of those who hold the devices.
struct Holders {
    service: LeaseService,
    own_stamp: Option<[u64; 2]>,
    others: OtherUsers,
    others_stamp: Vec<Option<ChangeTime>>,
    running_processes: usize,
}

impl Holders {
    /// Whether a ledger has been written, a lease has run out or a process has exited since.
    fn have_changed(&mut self) -> bool {
        self.service.store.stamp() != self.own_stamp
            || self.others.stamp() != self.others_stamp
            || self.service.is_outdated()
            || self.service.neighbours().has_lost_waiter()
            || self.service.published.running_processes() != self.running_processes
    }
}
