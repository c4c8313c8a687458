//! The door of a command that has no agent: its own scan, and the user's own ledger under a lock.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::private_folder;
use crate::cli::Global;
use crate::config::Config;
use crate::desk::protocol::{Grant, LeaseRequest};
use crate::desk::{Desk, Peer, Stock, Ticket};
use crate::failure::{Code, Result};
use crate::ledger::store::Store;
use crate::machine::{Machine, Purpose};
use crate::process::Process;
use crate::{digest, files, ledger, terminal};

/// How often the first in the queue looks. Those behind it look less often.
const TURN: Duration = Duration::from_millis(15);
const SLOW_LOCK: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Local {
    pub machine: Machine,
    pub config: Config,
    stock: Stock,
}

fn stock(machine: &Machine, config: &Config, purpose: Purpose) -> Stock {
    Stock::new(machine.scan(config, purpose).0, Arc::new(config.settings()))
}

impl Local {
    pub fn open(global: &Global, purpose: Purpose) -> Result<Self> {
        let (machine, config) = (Machine::open(global)?, global.config_file().load()?);
        Ok(Self { stock: stock(&machine, &config, purpose), machine, config })
    }

    /// Leaves nothing behind for a user who has never taken a lease.
    pub fn look<T>(&self, work: impl FnOnce(&mut Desk) -> Result<T>) -> Result<T> {
        work(&mut match private_folder::find(&digest::of(&self.machine.key))
            .inspect_err(|failure| terminal::warn(failure))
        {
            Ok(Some(folder)) => Desk::new(self.stock.clone(), Store::read_only(&folder, self.machine.boot())),
            _ => Desk::without_leases(self.stock.clone()),
        })
    }

    pub fn change<T>(&self, work: impl FnOnce(&mut Desk) -> Result<T>) -> Result<T> {
        let folder = private_folder::make(&digest::of(&self.machine.key))?;
        let (store, path, (locked, signal)) =
            (Store::new(&folder, self.machine.boot()), folder.join("lock"), mpsc::channel::<()>());
        let note = format!("waiting for another command of yours, which may be stopped, to unlock {}", path.display());
        let remind =
            move || (signal.recv_timeout(SLOW_LOCK) == Err(RecvTimeoutError::Timeout)).then(|| terminal::note(note));
        let _lock = files::lock(&path, || drop(thread::Builder::new().spawn(remind)))?;
        drop(locked);
        let mut desk = Desk::new(self.stock.clone(), store);
        let result = work(&mut desk);
        desk.settle();
        result
    }

    pub fn lease(&mut self, request: &LeaseRequest, deadline: Option<Instant>) -> Result<Grant> {
        let ticket = deadline.map(|_| Ticket { id: ledger::new_id(), process: Process::own() });
        let mut scanned = Instant::now();
        loop {
            let mut ahead = 0;
            let ask = |desk: &mut Desk| {
                let queue = &desk.refresh()?.queue;
                ahead =
                    queue.iter().take_while(|waiter| ticket.as_ref().is_none_or(|own| own.id != waiter.ticket)).count();
                desk.lease(Peer::own(), request, ticket.as_ref())
            };
            let answer = if request.dry_run && ticket.is_none() { self.look(ask) } else { self.change(ask) };
            let left = deadline.and_then(|deadline| deadline.checked_duration_since(Instant::now()));
            match (&answer, left) {
                (Err(failure), Some(left)) if failure.code == Code::Busy => {
                    thread::sleep(
                        TURN.saturating_mul(u32::try_from(ahead + 1).unwrap_or(u32::MAX)).min(LONGEST_PAUSE).min(left),
                    );
                }
                (Err(_), _) => {
                    return ticket.map_or(Ok(()), |ticket| self.change(|desk| desk.leave_queue(&ticket))).and(answer);
                }
                (Ok(_), _) => return answer,
            }
            if scanned.elapsed() > self.config.health.poll.0 {
                (self.stock, scanned) = (stock(&self.machine, &self.config, Purpose::Use), Instant::now());
            }
        }
    }
}
