//! Says when to rescan. udev and inotify only announce that something has changed; the scan finds
//! out what. Only the uevents of a PCIe error tell something that no scan can, and are passed on.

use std::os::fd::AsFd;
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;
use std::{io, thread};

use devagent_catalog::{RecoveryStep, RecoveryWatch, Root};
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use udev::{MonitorBuilder, MonitorSocket};

use crate::base::sync::lock;
use crate::daemon::input::Input;
use crate::daemon::monitor::debouncer::Debouncer;

pub(super) struct RescanTrigger {
    handle: TriggerHandle,
    paths: WatchedPaths,
    watcher: Option<RecommendedWatcher>,
    udev_error: Option<String>,
    inotify_error: Option<String>,
}

/// How the threads of udev and inotify report an event.
#[derive(Clone)]
struct TriggerHandle {
    debouncer: Arc<Mutex<Debouncer>>,
    monitor: mpsc::Sender<Input>,
}

#[derive(Clone)]
struct WatchedPaths {
    /// The folders in which device files appear.
    node_folders: Vec<PathBuf>,
    config: PathBuf,
}

impl TriggerHandle {
    fn fire(&self) {
        let begins_burst = lock(&self.debouncer).note_event(Instant::now());
        if begins_burst {
            // This fails only while the agent is stopping.
            let _ = self.monitor.send(Input::Wake);
        }
    }
}

impl WatchedPaths {
    fn new(root: &Root, config: &Path) -> Self {
        let node_folders = devagent_catalog::node_folders()
            .into_iter()
            .filter_map(|folder| root.locate(folder))
            .filter_map(|folder| path::absolute(folder).ok())
            .collect();
        Self {
            node_folders,
            config: path::absolute(config).unwrap_or_default(),
        }
    }

    fn folders(&self) -> impl Iterator<Item = &Path> {
        self.node_folders
            .iter()
            .map(PathBuf::as_path)
            .chain(self.config.parent())
    }

    /// Of the files in the config's folder, only the config itself matters.
    fn includes(&self, path: &Path) -> bool {
        path == self.config
            || self
                .node_folders
                .iter()
                .any(|folder| path.starts_with(folder))
    }

    /// An error, or an overflow of the kernel's queue, which has no path, may hide any change.
    fn calls_for_scan(&self, event: &notify::Result<notify::Event>) -> bool {
        match event {
            Ok(event) => {
                event.paths.is_empty() || event.paths.iter().any(|path| self.includes(path))
            }
            Err(_) => true,
        }
    }
}

impl RescanTrigger {
    pub fn new(root: &Root, config: &Path, monitor: mpsc::Sender<Input>) -> Self {
        let debouncer = Arc::new(Mutex::new(Debouncer::new(Instant::now())));
        let handle = TriggerHandle { debouncer, monitor };

        let mut udev_error = None;
        if root.is_live()
            && let Err(error) = start_udev_thread(root.clone(), handle.clone())
        {
            udev_error = Some(format!("cannot listen to udev: {error}"));
        }

        Self {
            handle,
            paths: WatchedPaths::new(root, config),
            watcher: None,
            udev_error,
            inotify_error: None,
        }
    }

    /// Watches the folders that exist by now. Call this before each scan, so that every device file
    /// is either found by the scan or announced.
    pub fn listen(&mut self) {
        self.inotify_error = match self.watch_folders() {
            Ok(()) => None,
            Err(error) => Some(format!(
                "cannot watch for new device files, so each poll is a full scan: {error}"
            )),
        };
    }

    fn watch_folders(&mut self) -> notify::Result<()> {
        let watcher = match &mut self.watcher {
            Some(watcher) => watcher,
            None => self
                .watcher
                .insert(new_watcher(self.handle.clone(), self.paths.clone())?),
        };

        for folder in self.paths.folders().filter(|folder| folder.is_dir()) {
            // It is no failure if the folder has been removed meanwhile.
            if let Err(error) = watcher.watch(folder, RecursiveMode::NonRecursive)
                && folder.is_dir()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Whether each new device file causes an event.
    pub fn sees_new_files(&self) -> bool {
        self.inotify_error.is_none()
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.udev_error.iter().chain(&self.inotify_error).cloned()
    }

    /// When the events so far call for a scan. `None` if there are none.
    pub fn due(&self) -> Option<Instant> {
        lock(&self.handle.debouncer).due()
    }

    /// Hands the events so far to a scan that begins now. Returns whether there were any.
    pub fn take_events(&self) -> bool {
        lock(&self.handle.debouncer).take_events(Instant::now())
    }
}

fn new_watcher(handle: TriggerHandle, paths: WatchedPaths) -> notify::Result<RecommendedWatcher> {
    // Writes are not watched, since `/dev/null` gets many.
    let kinds = EventKindMask::CREATE | EventKindMask::REMOVE | EventKindMask::MODIFY_NAME;
    RecommendedWatcher::new(
        move |event: notify::Result<notify::Event>| {
            if paths.calls_for_scan(&event) {
                handle.fire();
            }
        },
        notify::Config::default().with_event_kinds(kinds),
    )
}

/// Returns once the thread is listening.
fn start_udev_thread(root: Root, handle: TriggerHandle) -> io::Result<()> {
    let (started, outcome) = mpsc::channel();
    // A udev socket cannot move between threads, so the thread opens its own.
    thread::Builder::new()
        .name("udev".to_owned())
        .spawn(move || match open_udev_sockets() {
            Ok(sockets) => {
                let recovery = RecoveryWatch::new(root);
                if started.send(Ok(())).is_ok() {
                    follow_udev(&sockets, recovery, &handle);
                }
            }
            Err(error) => {
                // The receiver is waiting below.
                let _ = started.send(Err(error));
            }
        })?;
    outcome.recv().map_err(io::Error::other)?
}

/// Listens to the kernel, which needs no udevd, and to udevd, whose events come after its rules
/// have run. The kernel's socket is the first.
fn open_udev_sockets() -> io::Result<Vec<MonitorSocket>> {
    let mut sockets = vec![listen_to_subsystems(MonitorBuilder::new_kernel()?)?];
    match MonitorBuilder::new().and_then(listen_to_subsystems) {
        Ok(socket) => sockets.push(socket),
        Err(error) => tracing::debug!("cannot listen to udevd: {error}"),
    }
    Ok(sockets)
}

fn listen_to_subsystems(mut builder: MonitorBuilder) -> io::Result<MonitorSocket> {
    for subsystem in devagent_catalog::udev_subsystems() {
        builder = builder.match_subsystem(subsystem)?;
    }
    builder.listen()
}

fn follow_udev(sockets: &[MonitorSocket], mut recovery: RecoveryWatch, handle: &TriggerHandle) {
    let mut polled: Vec<PollFd<'_>> = sockets
        .iter()
        .map(|socket| PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::IN))
        .collect();

    loop {
        if let Err(error) = poll(&mut polled, None)
            && error != Errno::INTR
        {
            tracing::warn!("cannot listen to udev any longer: {error}");
            return;
        }

        let has_overflowed = polled
            .iter()
            .any(|socket| socket.revents().contains(PollFlags::ERR));
        let mut has_relevant_event = false;
        for (position, socket) in sockets.iter().enumerate() {
            for event in socket.iter() {
                // udevd only repeats what the kernel has said.
                if position == 0 {
                    report_pcie_error(&event, &mut recovery, handle);
                }
                has_relevant_event |= !is_virtual_network_device(&event);
            }
        }
        if has_relevant_event || has_overflowed {
            handle.fire();
        }
    }
}

fn report_pcie_error(event: &udev::Event, recovery: &mut RecoveryWatch, handle: &TriggerHandle) {
    let Some(step) = event.property_value("ERROR_EVENT") else {
        return;
    };
    let devpath = event.devpath().to_string_lossy();
    let Ok(step) = step.to_string_lossy().parse::<RecoveryStep>() else {
        tracing::debug!("{devpath:?} has had the unknown error event {step:?}");
        return;
    };

    tracing::debug!(?step, "the kernel tells of a PCIe error at {devpath:?}");
    if let Some(announcement) = recovery.judge(&devpath, step, Instant::now()) {
        // This fails only while the agent is stopping.
        let _ = handle.monitor.send(Input::PcieRecovery(announcement));
    }
}

/// Every pod brings one of these, and none of them changes the inventory.
fn is_virtual_network_device(event: &udev::Event) -> bool {
    event
        .devpath()
        .to_string_lossy()
        .starts_with("/devices/virtual/net/")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_files_the_config_and_lost_events_call_for_a_scan() {
        let paths = WatchedPaths {
            node_folders: vec!["/dev".into()],
            config: "/etc/devagent/config.toml".into(),
        };

        for (path, expected) in [
            ("/dev/nvidia0", true),
            ("/dev/dri/card1", true),
            ("/etc/devagent/config.toml", true),
            ("/etc/devagent/config.toml.swp", false),
            ("/devices", false),
        ] {
            let event = notify::Event::default().add_path(path.into());
            assert_eq!(paths.calls_for_scan(&Ok(event)), expected, "{path}");
        }
        assert!(paths.calls_for_scan(&Ok(notify::Event::default())));
        assert!(paths.calls_for_scan(&Err(notify::Error::generic("lost"))));
    }
}
