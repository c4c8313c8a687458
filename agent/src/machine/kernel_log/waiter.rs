//! Sleeps until the log may have changed.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use crate::machine::kernel_log::source::{Kind, Source};

/// How often a log that cannot be read is tried again.
const RETRY: Duration = Duration::from_secs(2);
/// How often a file is looked at where there is no inotify.
const INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Waiter {
    path: PathBuf,
    /// Only a log that is not the kernel's own needs this.
    inotify: Option<OwnedFd>,
    is_watching: bool,
}

impl Waiter {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            inotify: None,
            is_watching: false,
        }
    }

    /// Call this before the file is looked at, so that no change is missed.
    pub fn watch(&mut self) {
        let result = self.add_watches();
        if let Err(error) = result
            && self.is_watching
        {
            tracing::debug!("cannot watch {}: {error}", self.path.display());
        }
        self.is_watching = result.is_ok();
    }

    fn add_watches(&mut self) -> Result<(), Errno> {
        let inotify = match &self.inotify {
            Some(inotify) => inotify,
            None => {
                let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
                self.inotify.insert(inotify::init(flags)?)
            }
        };
        // The events only end the wait.
        while rustix::io::read(inotify, &mut [0; 4096]).is_ok() {}

        let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let content = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::DONT_FOLLOW;
        let dev = self.path.parent().unwrap_or(Path::new("."));
        let root = dev.parent().unwrap_or(Path::new("."));
        for (path, flags) in [(root, names), (dev, names), (&self.path, content)] {
            match inotify::add_watch(inotify, path, flags) {
                Ok(_) | Err(Errno::NOENT | Errno::NOTDIR) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn wait(&self, source: Option<&Source>, has_failed: bool) {
        let is_kernel = source.is_some_and(|source| source.kind == Kind::Kernel);
        let mut polled = Vec::new();
        if let Some(fd) = source.and_then(Source::pollable) {
            polled.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
        }
        if let Some(inotify) = &self.inotify
            && !is_kernel
        {
            polled.push(PollFd::from_borrowed_fd(inotify.as_fd(), PollFlags::IN));
        }

        let timeout = if has_failed {
            Some(RETRY)
        } else if is_kernel || self.is_watching {
            None
        } else {
            Some(INTERVAL)
        };
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        if let Err(error) = poll(&mut polled, timeout.as_ref())
            && error != Errno::INTR
        {
            tracing::debug!("cannot wait for the kernel's log: {error}");
            thread::sleep(INTERVAL);
        }
    }
}
