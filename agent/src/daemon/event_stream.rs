//! The one way by which an event goes out. The log and the history get the event itself, and the
//! hooks its record. The API's clients and the kubelet's side are woken, and then read the present
//! state.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::watch;

use crate::daemon::recorder::RecorderHandle;
use crate::protocol::events::Event;

/// Publishing never waits for a follower. A follower that only needs the present state gets a
/// wake-up, and one wake-up stands for all the events that it was too slow for.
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
            Event::HealthChanged { .. } => {}
            Event::LedgerCaughtUp => self.any.send_replace(()),
            Event::DevicesChanged { .. } => {
                self.wake(&self.devices);
                self.recorder.record(event);
            }
            Event::Sampled(_)
            | Event::LeaseBegan(_)
            | Event::LeaseEnded(..)
            | Event::FaultBegan { .. }
            | Event::Recovered(_)
            | Event::OperatorActed { .. }
            | Event::Tested { .. }
            | Event::Repair { .. }
            | Event::Notice { .. }
            | Event::Degraded { .. }
            | Event::Trespass { .. } => self.recorder.record(event),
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

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use super::*;
    use crate::base::testing::{inventory_of, xid};
    use crate::daemon::recorder::{self, Recorder};

    /// The recorder does not run, so it touches no file.
    fn new_stream() -> (EventStream, Recorder) {
        let (handle, recorder) = recorder::channel(Path::new("unused"), "boot".to_owned());
        (EventStream::new(handle), recorder)
    }

    fn reached_by(event: Event) -> Vec<&'static str> {
        let (stream, recorder) = new_stream();
        let devices = stream.device_changes();
        let leases = stream.lease_changes();
        let all = stream.all_changes();
        stream.publish(event);

        let followers = [
            ("devices", devices.has_changed().unwrap()),
            ("leases", leases.has_changed().unwrap()),
            ("all", all.has_changed().unwrap()),
            ("generation", stream.generation() == 1),
            ("history", recorder.discard_inputs() == 1),
        ];
        followers
            .into_iter()
            .filter(|&(_, is_reached)| is_reached)
            .map(|(name, _)| name)
            .collect()
    }

    #[test]
    fn each_event_reaches_only_those_who_need_it() {
        let inventory = Arc::new(inventory_of("goya"));
        let new_inventory = Event::DevicesChanged {
            inventory,
            is_settling: false,
        };
        let notice = Event::Notice {
            devices: Vec::new(),
            announcement: xid(13, devagent_catalog::Verdict::Notice),
        };

        assert_eq!(
            reached_by(new_inventory),
            ["devices", "all", "generation", "history"]
        );
        assert_eq!(
            reached_by(Event::LedgerChanged),
            ["leases", "all", "generation"]
        );
        assert_eq!(reached_by(Event::LedgerCaughtUp), ["all"]);
        assert_eq!(reached_by(notice), ["history"]);
    }

    #[test]
    fn a_slow_follower_is_woken_once_for_all_that_it_has_missed() {
        let (stream, _recorder) = new_stream();
        let mut leases = stream.lease_changes();
        stream.publish_all(vec![Event::LedgerChanged; 3]);

        assert!(leases.borrow_and_update().has_changed());
        assert!(!leases.borrow_and_update().has_changed());
        assert_eq!(stream.generation(), 3);
    }
}
