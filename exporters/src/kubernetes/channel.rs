//! Watch channels that wake nobody for a value that is as it was.

use tokio::sync::watch;

pub(super) fn send_if_changed<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    let has_changed = *sender.borrow() != value;
    if has_changed {
        sender.send_replace(value);
    }
}
