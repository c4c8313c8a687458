//! Learns which holders have exited. A pidfd reports that at no cost. Where there is none, as on
//! RHEL 8 or without an agent, the process is looked for in `/proc`.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::base::process::Process;

/// How many processes a quick check looks for in `/proc`.
const SAMPLE_SIZE: usize = 64;
const EVENTS_AT_ONCE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// Takes the same time however many holders there are, unless it finds that one has exited.
    Quick,
    Thorough,
}

#[derive(Default)]
pub struct ExitWatch {
    epoll: Option<Arc<OwnedFd>>,
    most_pidfds: usize,
    /// The processes that have a pidfd, by their pid, which is also their key in the epoll set.
    watched: HashMap<u64, Watched>,
    /// The processes that have none.
    polled: HashSet<Process>,
}

struct Watched {
    process: Process,
    pidfd: OwnedFd,
}

impl ExitWatch {
    pub fn with_pidfds(most_pidfds: usize) -> Self {
        match epoll::create(epoll::CreateFlags::CLOEXEC) {
            Ok(epoll) => Self {
                epoll: Some(Arc::new(epoll)),
                most_pidfds,
                ..Self::default()
            },
            Err(error) => {
                tracing::debug!("cannot create an epoll set, so holders are polled: {error}");
                Self::default()
            }
        }
    }

    /// A descriptor that is readable once a process with a pidfd has exited.
    pub fn signal(&self) -> Option<Arc<OwnedFd>> {
        self.epoll.clone()
    }

    /// Whether some process can exit without that signal.
    pub fn needs_polling(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Whether a quick check may miss an exit.
    pub fn is_sampled(&self) -> bool {
        self.polled.len() > SAMPLE_SIZE
    }

    pub fn add(&mut self, process: Process) {
        let key = u64::from(process.pid);
        let same_pid = self.watched.get(&key).map(|watched| watched.process);
        if same_pid == Some(process) || self.polled.contains(&process) {
            return;
        }

        if same_pid.is_none()
            && let Some(pidfd) = self.open_pidfd(process)
        {
            self.watched.insert(key, Watched { process, pidfd });
        } else {
            self.polled.insert(process);
        }
    }

    /// Opens a pidfd and adds it to the epoll set. `None` if the process has to be polled.
    fn open_pidfd(&self, process: Process) -> Option<OwnedFd> {
        let epoll = self.epoll.as_ref()?;
        if self.watched.len() >= self.most_pidfds || !process.is_in_own_namespace() {
            return None;
        }

        match register(epoll, process) {
            Ok(pidfd) => Some(pidfd),
            Err(error) => {
                tracing::debug!(
                    "process {} gets no pidfd, so it is polled: {error}",
                    process.pid
                );
                None
            }
        }
    }

    pub fn retain(&mut self, is_holder: impl Fn(Process) -> bool) {
        let former_holders: Vec<u64> = self
            .watched
            .iter()
            .filter(|(_, watched)| !is_holder(watched.process))
            .map(|(key, _)| *key)
            .collect();
        for key in former_holders {
            self.unwatch(key);
        }
        self.polled.retain(|process| is_holder(*process));
    }

    fn unwatch(&mut self, key: u64) -> Option<Process> {
        let Watched { process, pidfd } = self.watched.remove(&key)?;
        // Closing the pidfd is not enough. A child that is just being started has a copy, which
        // would keep it in the set.
        if let Err(error) = epoll::delete(self.epoll.as_ref()?, &pidfd) {
            tracing::debug!("cannot stop watching process {}: {error}", process.pid);
        }
        Some(process)
    }

    /// The processes that have exited since the last call.
    pub fn take_exited(&mut self, depth: Depth) -> Vec<Process> {
        let mut exited = Vec::new();
        loop {
            let keys = self.ready_keys();
            if keys.is_empty() {
                break;
            }
            exited.extend(keys.into_iter().filter_map(|key| self.unwatch(key)));
        }

        if depth == Depth::Thorough || self.sample_has_exit() {
            exited.extend(self.polled.extract_if(|process| !process.is_alive()));
        }
        exited
    }

    /// The order of a set differs in each command, so each command checks another sample.
    fn sample_has_exit(&self) -> bool {
        self.polled
            .iter()
            .take(SAMPLE_SIZE)
            .any(|process| !process.is_alive())
    }

    /// The keys of some watched processes that have exited. This does not block.
    fn ready_keys(&self) -> Vec<u64> {
        let Some(epoll) = &self.epoll else {
            return Vec::new();
        };
        let mut events = Vec::<epoll::Event>::with_capacity(EVENTS_AT_ONCE);
        if let Err(error) = epoll::wait(
            epoll,
            spare_capacity(&mut events),
            Some(&Timespec::default()),
        ) {
            tracing::debug!("cannot ask which holders have exited: {error}");
        }
        events
            .iter()
            .map(|event| event.data.u64())
            .filter(|key| self.watched.contains_key(key))
            .collect()
    }
}

fn register(epoll: &OwnedFd, process: Process) -> Result<OwnedFd, Errno> {
    let pid = i32::try_from(process.pid)
        .ok()
        .and_then(Pid::from_raw)
        .ok_or(Errno::SRCH)?;
    let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
    // The pid may have gone to another process.
    if Process::of(process.pid) != Some(process) {
        return Err(Errno::SRCH);
    }

    let key = epoll::EventData::new_u64(process.pid.into());
    epoll::add(epoll, &pidfd, key, epoll::EventFlags::IN)?;
    Ok(pidfd)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn an_exit_is_found_once_with_a_pidfd_or_without() {
        for most_pidfds in [0, 1, 8] {
            let mut watch = ExitWatch::with_pidfds(most_pidfds);
            let mut child = Command::new("sleep").arg("600").spawn().unwrap();
            let process = Process::of(child.id()).unwrap();
            watch.add(Process::of(std::process::id()).unwrap());
            watch.add(process);
            assert_eq!(watch.take_exited(Depth::Quick), []);

            child.kill().unwrap();
            child.wait().unwrap();
            assert_eq!(watch.take_exited(Depth::Quick), [process]);
            assert_eq!(watch.take_exited(Depth::Thorough), []);
        }
    }
}
