//! Whether a PCI function still answers. A read that nothing answers gives all ones.

use std::time::Duration;

use crate::kernel::power::is_awake;
use crate::model::bus_faults::Presence;
use crate::root::Entry;

/// The ids, the command and the status, and then the revision and the class. A serial number is far
/// beyond these, and any user may read them.
const HEADER_LENGTH: usize = 12;
/// A reset or a recovery takes a card off the bus too, but for less than this.
const RESET_TIME: Duration = Duration::from_secs(5);

/// Reads the config space of a function that may be suspended, unless it is. The read would wake it.
pub(crate) fn read_if_awake(function: &Entry<'_>) -> Presence {
    if is_awake(function) {
        read(function)
    } else {
        Presence::Unknown
    }
}

pub(crate) fn read(function: &Entry<'_>) -> Presence {
    let config = function.join("config");
    let Ok(header) = config.head(HEADER_LENGTH) else {
        return Presence::Unknown;
    };

    // The ids tell nothing: a virtual function's are all ones, and a hypervisor supplies its own.
    let is_silent = header.ends_with(&[0xff; 4]);
    let outage = config.outage(is_silent);
    if !is_silent {
        Presence::Answering
    } else if outage.is_some_and(|time| time < RESET_TIME) {
        Presence::JustSilent
    } else {
        Presence::OffBus
    }
}
