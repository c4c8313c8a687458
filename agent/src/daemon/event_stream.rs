//! The one way by which an event reaches all who follow it: the log, the history, the API's clients and the kubelet's side.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::watch;

use crate::daemon::recorder::{self, RecorderHandle};
use crate::protocol::events::Event;

/// Publishing never waits for a follower. One that only needs the present state gets a wake-up, in which the events that
/// it was too slow for are merged.
pub(super) struct EventStream {
    pub recorder: RecorderHandle,
    devices: watch::Sender<()>,
    leases: watch::Sender<()>,
    any: watch::Sender<()>,
    generation: AtomicU64,
}

impl EventStream {
    pub fn new(recorder: RecorderHandle) -> Self {
        Self {
            recorder,
            devices: watch::Sender::new(()),
            leases: watch::Sender::new(()),
            any: watch::Sender::new(()),
            generation: AtomicU64::new(0),
        }
    }

    pub fn publish(&self, event: Event) {
        event.log();
        match event {
            Event::LedgerChanged => self.wake(&self.leases),
            Event::LedgerFollowed => self.any.send_replace(()),
            Event::DevicesChanged { .. } => {
                self.wake(&self.devices);
                self.recorder.send(recorder::Input::Event(Box::new(event)));
            }
            _ => self.recorder.send(recorder::Input::Event(Box::new(event))),
        }
    }

    pub fn publish_all(&self, events: impl IntoIterator<Item = Event>) {
        for event in events {
            self.publish(event);
        }
    }

    fn wake(&self, followers: &watch::Sender<()>) {
        self.generation.fetch_add(1, Ordering::Relaxed);
        followers.send_replace(());
        self.any.send_replace(());
    }

    pub fn device_changes(&self) -> watch::Receiver<()> {
        self.devices.subscribe()
    }

    pub fn lease_changes(&self) -> watch::Receiver<()> {
        self.leases.subscribe()
    }

    /// Fires whenever the devices or their holders may have changed.
    pub fn all_changes(&self) -> watch::Receiver<()> {
        self.any.subscribe()
    }

    /// Counts the changes of the devices and of the leases.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Relaxed)
    }
}
