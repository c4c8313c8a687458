//! Says when to rescan. udev and inotify only announce that something has changed; the scan finds
//! out what. Only the uevents of a PCIe error tell something that no scan can, and are passed on.

use std::path::{self, Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;
use std::{io, thread};

use devagent_catalog::{RecoveryStep, RecoveryWatch, Root};
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::base::sync::lock;
use crate::daemon::input::Input;
use crate::daemon::monitor::debouncer::Debouncer;
use crate::daemon::monitor::uevent::{Sender, Uevent, UeventSocket};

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

/// Listens to the kernel, which needs no udevd, and to udevd, whose events come after its rules
/// have run.
fn start_udev_thread(root: Root, handle: TriggerHandle) -> io::Result<()> {
    let mut sockets = vec![UeventSocket::open(Sender::Kernel)?];
    match UeventSocket::open(Sender::Udevd) {
        Ok(socket) => sockets.push(socket),
        Err(error) => tracing::debug!("cannot listen to udevd: {error}"),
    }

    let mut recovery = RecoveryWatch::new(root);
    thread::Builder::new()
        .name("udev".to_owned())
        .spawn(move || {
            if let Err(error) = follow_udev(&sockets, &mut recovery, &handle) {
                tracing::warn!("cannot listen to udev any longer: {error}");
            }
        })?;
    Ok(())
}

fn follow_udev(
    sockets: &[UeventSocket],
    recovery: &mut RecoveryWatch,
    handle: &TriggerHandle,
) -> Result<(), Errno> {
    let subsystems = devagent_catalog::udev_subsystems();
    let mut polled: Vec<PollFd<'_>> = sockets
        .iter()
        .map(|socket| PollFd::new(socket, PollFlags::IN))
        .collect();

    loop {
        rustix::io::retry_on_intr(|| poll(&mut polled, None))?;

        for socket in sockets {
            let event = match socket.receive() {
                Ok(Some(event)) if subsystems.contains(&event.subsystem.as_str()) => event,
                Ok(_) => continue,
                // The events that were lost may have told of any change.
                Err(Errno::NOBUFS) => {
                    handle.fire();
                    continue;
                }
                Err(error) => return Err(error),
            };

            // udevd only repeats what the kernel has said.
            if socket.sender == Sender::Kernel {
                report_pcie_error(&event, recovery, handle);
            }
            if !is_virtual_network_device(&event) {
                handle.fire();
            }
        }
    }
}

fn report_pcie_error(event: &Uevent, recovery: &mut RecoveryWatch, handle: &TriggerHandle) {
    let Some(step) = &event.error_event else {
        return;
    };
    let devpath = &event.devpath;
    let Ok(step) = step.parse::<RecoveryStep>() else {
        tracing::debug!("{devpath:?} has had the unknown error event {step:?}");
        return;
    };

    tracing::debug!(?step, "the kernel tells of a PCIe error at {devpath:?}");
    if let Some(announcement) = recovery.judge(devpath, step, Instant::now()) {
        // This fails only while the agent is stopping.
        let _ = handle.monitor.send(Input::PcieRecovery(announcement));
    }
}

/// Every pod brings one of these, and none of them changes the inventory.
fn is_virtual_network_device(event: &Uevent) -> bool {
    event.devpath.starts_with("/devices/virtual/net/")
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
